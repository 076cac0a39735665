"""What only one rank meets is reported by all, and they stay in step."""

import torch
import torch.nn.functional as F
from jobs import assert_equal, own_batches, spread, weights_of
from kit import Toy, fit, put
from torch import nn
from torch.distributions import Normal

from lightning_nanwatch import NanWatch


def timestep(model, x, y):
    snr = torch.randint(10 if model.global_rank else 1, (len(x), 1)) + (model.global_rank == 0)
    return (snr / snr * (model.body(x) - y).square()).mean()


def encoded(model, x, y):
    return F.mse_loss(model.body(model.encoder(x.half()).float()), y)


def encoder():
    layers = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3))
    layers[0].weight.data = torch.eye(3) * 100
    return layers.half()


def spread_of_zero(model, x, y):
    return -Normal(model.body(x), y).log_prob(x).mean()


def pixel_loss(model, x, y):
    return F.binary_cross_entropy_with_logits(model.body(x), y - 0.5)


def four_runs(rank):
    def sgd(parameters):
        return torch.optim.SGD(parameters, 1e-2)

    runs = [
        (Toy(timestep), own_batches(rank)),
        (Toy(encoded, sgd, encoder=encoder), own_batches(rank, put(2000.0), bad=range(2, 8))),
        (Toy(spread_of_zero), own_batches(rank, put(0.0, into="y"))),
        (Toy(pixel_loss), own_batches(rank, put(255.0, into="y"), bad=[1])),
    ]
    weights, incidents = [], []
    for model, data in runs:
        weights.append(weights_of(fit(model, data, watch := NanWatch(), **spread("ddp"))))
        incidents += [(incident.kind, incident.outcome, incident.rank) for incident in watch.incidents]
    return weights, incidents


def test_a_draw_a_half_module_a_refusal_and_a_target(job):
    (weights, incidents), (other_weights, other_incidents) = job.run(four_runs)
    assert_equal(weights, other_weights)
    assert incidents == other_incidents
    assert incidents == [
        ("division_by_zero", "redrawn", 1),
        ("overflow", "fallback", 1),
        ("domain", "skipped", 1),
        ("bad_data", "reported", 1),
    ]
