"""Blame follows the value, so that what is non-finite but harmless is never accused."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, INF, IS_THOROUGH, NAN, Toy, batches, diagnose, fit, marked_line, put
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch


def two_suspects_in_one_tensor(model, x, y):
    spare = (-y.abs()).sqrt()
    needed = y.log()  # here
    return F.mse_loss(model.body(x), torch.stack([spare, needed]).mul(2).transpose(0, 1)[:, 1])


def born_beside_an_inherited_nan(model, x, y):
    both = torch.cat([(-y.abs()).sqrt(), y], 1)
    logs = both.log()  # here
    return F.mse_loss(model.body(x), logs[:, 3:])


def written_into_one_buffer(model, x, y):
    both = torch.zeros(6, 6)
    both[:, :3] = (-y.abs()).sqrt()
    both[:, 3:] = y.log()  # here
    both[:, :1] = NAN
    return F.mse_loss(model.body(x), both.flip(1)[:, :3])


def born_in_place_with_a_broadcast_operand(model, x, y):
    both = torch.cat([(-y.abs()).sqrt(), y], 1)
    both = both.add_(torch.zeros(6, 1)).log_()  # here
    return F.mse_loss(model.body(x), both[:, 3:])


def after_a_nan_that_was_repaired(model, x, y):
    repaired = (-y.abs()).sqrt().nan_to_num(1.0)
    return F.mse_loss(model.body(x) * repaired, y.log())  # here


def in_one_row_of_a_product(model, x, y):
    spare = (-y.abs()).sqrt()
    needed = y.log()  # here
    return F.mse_loss(model.body(x), (torch.cat([spare, needed]) @ torch.eye(3))[6:])


def beside_a_causal_mask(model, x, y):
    h = y.log()  # here
    return F.mse_loss((h @ h.T + torch.full((6, 6), -INF).triu(1)).softmax(1) @ model.body(x), x)


def beside_a_finfo_min_mask(model, x, y):
    h = model.body(x)
    mask = torch.full((6, 6), torch.finfo(torch.float32).min).triu(1)
    return F.mse_loss((h @ h.T + mask + mask).softmax(1) @ h, y.log())  # here


def through_dropout_and_a_fourier_transform(model, x, y):
    spare = F.dropout((-y.abs()).sqrt(), 0.5)
    needed = y.log()  # here
    return F.mse_loss(model.body(x), torch.fft.fft(torch.cat([spare, needed])).abs()[6:])


@pytest.mark.parametrize(
    "objective",
    [
        two_suspects_in_one_tensor,
        born_beside_an_inherited_nan,
        written_into_one_buffer,
        born_in_place_with_a_broadcast_operand,
        after_a_nan_that_was_repaired,
        in_one_row_of_a_product,
        beside_a_causal_mask,
        beside_a_finfo_min_mask,
        through_dropout_and_a_fourier_transform,
    ],
)
def test_the_harmful_origin_is_blamed_and_not_the_first(objective):
    incident = diagnose(Toy(objective), batches(put(-1.0, into="y")))
    assert (incident.step, incident.op, incident.line) == (BAD, "log", marked_line(objective))


Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    parts: list
    name: str = "a"


@pytest.mark.parametrize(
    ("pack", "unpack", "path"),
    [
        (lambda x, y: {"a": [{"b": (x, y)}]}, lambda b: b["a"][0]["b"], 'batch["a"][0]["b"][0]'),
        (Pair, lambda b: b, "batch.x"),
        (lambda x, y: Slotted([x, y]), lambda b: b.parts, "batch.parts[0]"),
        (lambda x, y: collections.UserDict(x=x, y=y), lambda b: (b["x"], b["y"]), 'batch["x"]'),
        (lambda x, y: [x.numpy(), y], lambda b: (torch.from_numpy(b[0]), b[1]), "batch[0]"),
    ],
)
@pytest.mark.parametrize("replay", [True, False])
def test_bad_input_is_named_by_path_and_rows(pack, unpack, path, replay):
    class Nested(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*unpack(batch))

        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

    data = [pack(*batch) for batch in batches(put(NAN, at=([1, 4], 0)))]
    fit(Nested(), data, detector := NanDetector(on_incident="stop", replay=replay))
    (incident,) = detector.incidents
    assert (incident.phase, incident.tensor, incident.samples, incident.kind) == ("input", path, (1, 4), "bad_data")


@pytest.mark.parametrize("padding", [INF, NAN])
def test_harmless_values_at_padded_positions_are_left_out_of_the_samples(padding):
    def objective(model, x, y):
        return F.mse_loss(model.body(torch.where(y > 0, x, 0)), y)

    data = batches(put(NAN, at=(3, 0)))
    for x, y in data:
        x[:5, 2], y[:5, 2] = padding, 0
    incident = diagnose(Toy(objective), data)
    assert (incident.step, incident.tensor, incident.samples) == (BAD, "batch[0]", (3,))


def test_missing_labels_masked_too_late_name_both_the_data_and_the_operator():
    def objective(model, x, y):
        error = (model.body(x) - y) ** 2  # here
        return error[~y.isnan()].mean()

    incident = diagnose(Toy(objective), batches(put(NAN, into="y")))
    assert (incident.phase, incident.tensor, incident.samples) == ("input", "batch[1]", (2,))
    assert (incident.op, incident.line) == ("pow", marked_line(objective))
    assert "mask before the operator" in incident.advice


def test_a_mask_kept_in_a_buffer_is_not_accused():
    def objective(model, x, y):
        return F.softmax(model.body(x).masked_fill(y == 0, -INF) + model.mask, 1)[:, 0].mean()

    model = Toy(objective)
    model.register_buffer("mask", torch.tensor([0, -INF, -INF]))
    incident = diagnose(model, batches(put(0.0, into="y", at=(2, 0))))
    assert (incident.op, incident.kind) == ("softmax", "masked_softmax")


def test_a_sparse_input_is_named():
    model = Toy(lambda model, x, y: torch.sparse.mm(x, model.body[0].weight.T).mean())
    incident = diagnose(model, [(x.to_sparse(), y) for x, y in batches(put(NAN))])
    assert (incident.phase, incident.tensor, incident.samples) == ("input", "batch[0]", ())


def test_a_bad_buffer_is_named():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x) * model.body.weights, y))
    model.body.register_buffer("weights", torch.tensor([1, INF, 1]))
    incident = diagnose(model, batches())
    assert (incident.phase, incident.tensor, incident.module) == ("buffer", "body.weights", "body")


def test_a_buffer_made_non_finite_while_the_loss_is_finite_is_traced_to_its_operator():
    def objective(model, x, y):
        model.level.lerp_(y.log().mean(), 0.1)  # here
        return F.mse_loss(model.body(x), y)

    model = Toy(objective)
    model.register_buffer("level", torch.zeros(()))
    incident = diagnose(model, batches(put(-1.0, into="y")))
    assert (incident.symptom, incident.op, incident.line) == ("NaN level", "log", marked_line(objective))
    assert model.level.isfinite()


def test_a_nan_embedding_row_is_reported_at_once_and_skipped_when_read():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(model.table(x)), y), table=lambda: nn.Embedding(9, 3))
    model.table.weight.data[7] = NAN
    data = [(torch.arange(6) + 2 * (index == BAD), y) for index, (_, y) in enumerate(batches())]
    fit(model, data, watch := NanWatch())
    assert [(found.step, found.phase, found.tensor, found.module, found.outcome) for found in watch.incidents] == [
        (0, "parameter", "table.weight", "table", "reported"),
        (BAD, "parameter", "table.weight", "table", "skipped"),
    ]
    assert "row 7" in watch.incidents[1].cause
    assert model.body[0].weight.isfinite().all()


def test_a_parameter_that_the_step_itself_makes_non_finite_is_not_blamed():
    def objective(model, x, y):
        centred = x - model.centre
        model.centre.data.lerp_(y.log().mean(0), 0.1)
        return F.mse_loss(model.body(centred), y.log())

    model = Toy(objective, centre=lambda: nn.Parameter(torch.zeros(3), requires_grad=False))
    fit(model, batches(put(-1.0, into="y")), detector := NanDetector(on_incident="stop"))
    assert detector.incidents[0].op == "log"
    assert model.centre.isfinite().all()


class Planted(nn.Module):
    """The identity, until it is armed."""

    KINDS = {
        "log": ("forward", lambda h, spot: h + torch.log(1 - 2 * spot)),
        "div": ("forward", lambda h, spot: h / (1 - spot)),
        "exp": ("forward", lambda h, spot: h * torch.exp(200 * spot)),
        "acos": ("forward", lambda h, spot: h + torch.acos(2 * spot)),
        "sqrt": ("backward", lambda h, spot: h + torch.sqrt((h * h + 1) * (1 - spot))),
    }

    def __init__(self, op, armed):
        super().__init__()
        self.op, self.armed = op, armed

    def forward(self, h):
        spot = torch.zeros_like(h)
        spot[self.armed["row"], 0] = float(self.armed["now"] and self.armed["layer"] is self)
        return self.KINDS[self.op][1](h, spot)


class Decoy(nn.Module):
    """Makes non-finite values and drops them."""

    def forward(self, h):
        junk = torch.cat([(-1 - h.detach().abs()).sqrt(), h], 1)[:, h.shape[1] :]
        return junk * h.masked_fill(torch.arange(h.shape[1]) == 1, -INF).softmax(1).amax(1, keepdim=True)


class Residual(nn.Sequential):
    def forward(self, h):
        return h + super().forward(h)


@pytest.mark.parametrize("seed", range(40 if IS_THOROUGH else 12))
def test_a_fault_planted_anywhere_in_a_random_network_is_found_there(seed):
    rng, armed = random.Random(seed), {"row": seed % 6, "now": False}
    plain = [lambda: nn.Linear(5, 5), nn.Tanh, nn.GELU, lambda: nn.LayerNorm(5), lambda: nn.BatchNorm1d(5), Decoy]
    plain.append(lambda: nn.Dropout(0.1))

    def block(depth):
        layers = [rng.choice(plain)() for _ in range(rng.randint(1, 3))]
        layers += [Planted(rng.choice(list(Planted.KINDS)), armed)] + [block(depth - 1) for _ in range(depth)]
        rng.shuffle(layers)
        return rng.choice([nn.Sequential, Residual])(*layers, nn.Linear(5, 5))

    class Random(Toy):
        def training_step(self, batch, batch_idx):
            armed["now"] = batch_idx == BAD
            return F.mse_loss(self.net(batch[0]), batch[1])

    np.random.seed(seed)
    model = Random(net=lambda: nn.Sequential(nn.Linear(3, 5), block(2), nn.Linear(5, 3)))
    name, armed["layer"] = rng.choice([pair for pair in model.named_modules() if isinstance(pair[1], Planted)])
    phase, code = Planted.KINDS[armed["layer"].op]
    incident = diagnose(model, batches(), accumulate_grad_batches=rng.choice([1, 1, 3]))
    assert (incident.module, incident.op) == (name, armed["layer"].op)
    # A tanh further on can hide an infinity from the loss. It then comes back in either pass.
    assert incident.phase == phase or phase == "forward" and incident.symptom.endswith("gradient")
    assert (incident.line, incident.batch_idx, incident.samples) == (code.__code__.co_firstlineno, BAD, (seed % 6,))


@pytest.mark.parametrize("value", [NAN, INF])
def test_an_overflow_is_not_blamed_for_what_it_was_given_in_another_row(value):
    def overflows_beside_bad_data(model, x, y):
        gain = 1e6 if model.global_step == BAD else 1.0
        return F.cross_entropy(model.body((x.half() * gain / gain).float()), y.argmax(1))

    incident = diagnose(Toy(overflows_beside_bad_data), batches(put(value, at=2)))
    assert (incident.kind, incident.samples) == ("bad_data", (2,))
