"""Weights and optimizer state that go bad while loss and gradients are finite."""

import pytest
import torch
from kit import BAD, NAN, Toy, batches, diagnose, fit
from lightning.pytorch import Callback
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch


class At(Callback):
    def __init__(self, batch_idx, act):
        self.batch_idx, self.act = batch_idx, act

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == self.batch_idx:
            self.act(trainer, module)


def set_rate(value):
    return lambda trainer, module: trainer.optimizers[0].param_groups[0].update(lr=value)


def large():
    return Toy(ballast=lambda: nn.Linear(400, 400))


def incident_after(model, callback, count=8):
    fit(model, batches(count=count), callback, detector := NanDetector(on_incident="stop"))
    (incident,) = detector.incidents
    return incident


def test_an_eps_that_float16_cannot_hold_is_explained():
    incident = diagnose(Toy(lambda model, x, y: model.body(x)[:, 0].mean()), batches(), precision="16-true")
    assert (incident.step, incident.phase, incident.kind, incident.op) == (0, "optimizer", "eps_underflow", "adam")


@pytest.mark.parametrize("at", [1, BAD, 7])
def test_the_update_that_wrote_nan_is_named_with_its_step(at):
    incident = incident_after(Toy(), At(at, set_rate(NAN)))
    assert (incident.step, incident.phase, incident.module) == (at, "optimizer", "body.0")
    assert "lr is nan" in incident.cause


def test_the_size_of_the_model_does_not_change_the_report():
    small, big = (incident_after(make(), At(BAD, set_rate(NAN))) for make in (Toy, large))
    assert (big.step, big.phase) == (BAD, "optimizer")
    assert str(big) == str(small)


@pytest.mark.parametrize("make", [Toy, large])
def test_a_weight_written_by_someone_else_is_not_the_optimizers_fault(make):
    incident = incident_after(make(), At(BAD, lambda trainer, module: module.body[2].bias.data.fill_(NAN)))
    assert (incident.step, incident.phase, incident.tensor) == (BAD, "parameter", "body.2.bias")


def test_a_nan_that_no_step_reads_is_found_by_the_end():
    incident = incident_after(large(), At(BAD, lambda trainer, module: module.ballast.bias.data.fill_(NAN)))
    assert (incident.phase, incident.tensor) == ("parameter", "ballast.bias")


def test_an_overflowed_second_moment_is_reported_and_does_not_end_a_watched_run():
    finished = fit(Toy(lambda model, x, y: model.body(x).sum() * 1e25), batches(), watch := NanWatch())
    assert {(each.phase, each.kind) for each in watch.incidents} == {("optimizer", "overflow")}
    assert finished.global_step == 8


def test_clipping_that_writes_nan_is_pointed_at():
    class Clipping(Toy):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            self.body[0].bias.grad.mul_(0).div_(0)

    assert "configure_gradient_clipping" in diagnose(Clipping(), batches()).advice


def test_minus_infinity_in_a_parameter_from_the_start_is_a_mask():
    def objective(model, x, y):
        return (model.body(x) + model.forbidden).softmax(1)[:, 0].mean()

    fit(
        Toy(objective, forbidden=lambda: nn.Parameter(torch.tensor([0, 1, -torch.inf]))), batches(), watch := NanWatch()
    )
    assert not watch.incidents
