"""A step that fails on what it has drawn is taken again with other numbers, and no sample is accused."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import Toy, is_finite, marked_line, seed, trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanDetector, NanWatch

STEPS = 12


def run(model, *callbacks, size=8, blank=(), validates=False, **options):
    generator = torch.Generator().manual_seed(0)
    count = size * STEPS * options.get("accumulate_grad_batches", 1)
    x, y = torch.randn(count, 3, generator=generator), torch.rand(count, 3, generator=generator) + 0.5
    y[list(blank)] = 0
    data, made = DataLoader(TensorDataset(x, y), size), trainer(*callbacks, **options)
    seed()
    made.fit(model, data, data if validates else None)
    return made


def updates(finished):
    return int(next(iter(finished.optimizers[0].state.values()))["step"])


def weighted(model, x, y, snr):
    return (snr.clamp(max=5) / snr * (model.body(x) - y / y.amax(1, keepdim=True)).square()).mean()


def timestep(model, x, y):
    step = torch.randint(10, (len(x), 1), device=x.device)  # here
    return weighted(model, x, y, step.float())


@pytest.mark.parametrize(("size", "options"), [(8, {}), (128, {}), (8, {"accumulate_grad_batches": 3})])
def test_no_update_is_lost_to_a_timestep_even_if_every_batch_draws_it(size, options):
    finished = run(model := Toy(timestep), watch := NanWatch(), size=size, **options)
    (incident,) = watch.incidents
    assert (incident.outcome, incident.records, updates(finished)) == ("redrawn", (), STEPS)
    assert incident.draw == f"randint (test_redraw.py:{marked_line(timestep)})"
    assert is_finite(model)


def from_python(model, x, y):
    return weighted(model, x, y, torch.tensor(float(random.randrange(3))))


def from_numpy(model, x, y):
    return weighted(model, x, y, torch.tensor(float(np.random.randint(3))))


def from_its_own_generator(model, x, y):
    return weighted(model, x, y, torch.randint(3, (), generator=model.generator).float())


@pytest.mark.parametrize(
    ("objective", "named"), [(from_python, "random"), (from_numpy, "numpy.random"), (from_its_own_generator, "randint")]
)
def test_any_generator_is_drawn_from_again(objective, named):
    finished = run(Toy(objective, generator=lambda: torch.Generator().manual_seed(0)), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.draw.partition(" ")[0], incident.records, updates(finished)) == (named, (), STEPS)


def test_a_detector_alone_points_to_the_draw():
    run(Toy(timestep), detector := NanDetector(on_incident="stop"))
    assert "is rid of this fault with other random numbers" in str(detector.incidents[0])
    assert detector.incidents[0].about_records.startswith("none is named")


def test_a_bad_sample_beside_the_draw_gets_its_own_incident():
    def objective(model, x, y):
        snr = torch.randint(10, (len(x), 1), device=x.device).float()
        weight = snr.clamp(max=5) / snr
        return (weight * (model.body(x) - y / y.amax(1, keepdim=True)).square()).mean()

    run(Toy(objective), watch := NanWatch(), blank=[11, 30, 52, 77], max_epochs=2)
    found = {incident.outcome: incident.records for incident in watch.incidents}
    assert found == {"redrawn": (), "filtered": (11, 30, 52, 77)}


def test_a_fault_that_every_draw_has_is_not_blamed_on_dropout():
    model = Toy(lambda model, x, y: (F.dropout(model.body(x), 0.1).square().sum(1) * y[:, 0]).log().mean())
    run(model, detector := NanDetector(on_incident="stop"), blank=[11])
    assert (detector.incidents[0].draw, detector.incidents[0].samples) == (None, (3,))


def test_validation_draws_again_too():
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch))

    finished = run(Validated(timestep), watch := NanWatch(), validates=True)
    assert finished.callback_metrics["val_loss"].isfinite()
    assert {(incident.stage, incident.outcome) for incident in watch.incidents} == {
        ("train", "redrawn"),
        ("validate", "redrawn"),
    }
