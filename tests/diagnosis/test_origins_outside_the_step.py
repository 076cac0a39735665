"""A value that a hook makes, or that a parameter starts with, is traced to its line or named."""

import pytest
import torch
import torch.nn.functional as F
from kit import BAD, INF, NAN, Toy, assert_same, batches, diagnose, fit, loader, marked_line, put, trainer
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch


def flat_row(x, y):
    x[2] = 1


def standardised(self, batch, dataloader_idx):
    x, y = batch
    return (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True), y  # here


def standardised_in_place(self, batch, dataloader_idx):
    batch[0].sub_(batch[0].mean(1, keepdim=True))
    batch[0].div_(batch[0].std(1, keepdim=True))  # here
    return batch


def with_hook(name, hook):
    return type("Hooked", (Toy,), {name: hook})()


@pytest.mark.parametrize("hook", [standardised, standardised_in_place])
@pytest.mark.parametrize("name", ["on_before_batch_transfer", "on_after_batch_transfer"])
def test_a_transfer_hook_is_traced_to_its_line(name, hook):
    incident = diagnose(with_hook(name, hook), batches(flat_row))
    assert (incident.op, incident.file, incident.line) == ("div", __file__, marked_line(hook))
    assert (incident.step, incident.phase, incident.kind, incident.samples) == (BAD, "input", "division_by_zero", (2,))


def test_a_large_batch_that_a_hook_overwrites_is_traced_too():
    data = [(x.repeat(2000, 1), y.repeat(2000, 1)) for x, y in batches(flat_row)]
    incident = diagnose(with_hook("on_after_batch_transfer", standardised_in_place), data)
    assert incident.line == marked_line(standardised_in_place)


def test_a_datamodules_hook_is_traced():
    class Data(LightningDataModule):
        on_after_batch_transfer = standardised

        def train_dataloader(self):
            return loader(batches(flat_row))

    trainer(detector := NanDetector(on_incident="stop")).fit(Toy(), Data())
    assert detector.incidents[0].line == marked_line(standardised)


def test_a_hook_that_draws_random_numbers_is_traced_and_leaves_no_trace():
    def noisy(self, batch, dataloader_idx):
        self.calls = getattr(self, "calls", 0) + 1
        shares = torch.rand(6, 3) < 0.5
        return batch[0] + (batch[1] - 9 * shares * (batch[0] == 1)).sqrt(), batch[1]  # here

    watched = fit(model := with_hook("on_after_batch_transfer", noisy), batches(flat_row), watch := NanWatch())
    unreplayed = with_hook("on_after_batch_transfer", noisy), batches(flat_row), NanWatch(), NanDetector(replay=False)
    assert (watch.incidents[0].line, model.calls) == (marked_line(noisy), 8)
    assert_same(watched, fit(*unreplayed))


def test_a_hook_is_not_blamed_for_what_the_loader_gave():
    incident = diagnose(with_hook("on_after_batch_transfer", standardised), batches(put(NAN)))
    assert (incident.kind, incident.op, incident.line) == ("bad_data", None, None)


def masked_softmax(model, x, y):
    return (model.body(x) + model.start).softmax(1)[:, 0].mean()


@pytest.mark.parametrize(
    ("objective", "values", "decay"),
    [
        (lambda model, x, y: F.mse_loss(model.body(x) + model.start, y), [0, 0, -INF], 0),
        (lambda model, x, y: (model.body(x).square() * torch.exp(-model.start) + model.start).mean(), [-INF], 0),
        (lambda model, x, y: (model.body(x) / model.start.exp()).square().mean(), [-INF], 0),
        (masked_softmax, [-INF, -INF, -INF], 0),
        (masked_softmax, [0, 1, -INF], 0.01),
    ],
)
def test_a_parameter_that_starts_at_minus_infinity_and_does_harm_is_named(objective, values, decay):
    def optimizer(parameters):
        return torch.optim.Adam(parameters, weight_decay=decay)

    incident = diagnose(Toy(objective, optimizer, start=lambda: nn.Parameter(torch.tensor(values))), batches())
    assert (incident.tensor, incident.patch) == ("start", None)
    assert "initialise it with a finite value" in incident.advice
