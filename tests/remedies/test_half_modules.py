"""A submodule that the user has in 16 bits, and that overflows, gets float32 weights."""

import pytest
import torch
import torch.nn.functional as F
from kit import Toy, batches, diagnose, fit, fp16, is_finite, put, trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, PrecisionFallback


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.norm = nn.Linear(3, 3, bias=False), nn.LayerNorm(3)
        self.grow.weight.data = torch.eye(3) * 100

    def encode(self, x):
        return self.norm(self.grow(x))


class Latent(Toy):
    def __init__(self, trains=False):
        super().__init__(optimizer=lambda parameters: torch.optim.SGD(parameters, 1e-2, momentum=0.9))
        self.vae, self.text = Encoder().requires_grad_(trains).half(), nn.Linear(3, 3).requires_grad_(False).half()

    def loss(self, x, y):
        return F.mse_loss(self.body(self.vae.encode(x.half()).float() + self.text(y.half()).float()).float(), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


def bright(bad=range(2, 10)):
    return batches(put(2000.0), bad=bad, count=10)


def dtypes(model):
    return model.vae.grow.weight.dtype, model.text.weight.dtype


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("callback", [NanWatch, PrecisionFallback])
def test_that_module_is_widened_and_no_other(callback, trains):
    finished = fit(model := Latent(trains), bright(), callback(), detector := NanDetector())
    (incident,) = detector.incidents
    assert (incident.widened, incident.count, incident.outcome, incident.records) == (("vae",), 2, "fallback", ())
    assert (dtypes(model), finished.precision) == ((torch.float32, torch.float16), "32-true")
    assert "keep vae in float32" in detector.summary.next_steps[0]
    assert is_finite(model)


def test_a_module_that_takes_its_result_is_widened_with_it():
    class Chained(Latent):
        def loss(self, x, y):
            return F.mse_loss(self.body(self.text(self.vae.encode(x.half())).float()), y)

    fit(model := Chained(), bright(), watch := NanWatch())
    assert (watch.incidents[0].count, dtypes(model)) == (2, (torch.float32, torch.float32))


def test_under_float16_autocast_it_is_widened_where_bfloat16_is_not_wanted():
    finished = fit(model := Latent(), bright(), PrecisionFallback(to="layers"), **fp16(1.0))
    assert (dtypes(model), finished.precision) == ((torch.float32, torch.float16), "16-mixed")


def test_a_resumed_run_has_it_widened_from_the_start_with_unrounded_weights():
    fit(first := Latent(trains=True), bright(), NanWatch()).save_checkpoint("run.ckpt")
    at_start = []
    look = LambdaCallback(on_train_start=lambda _, model: at_start.append(model.vae.grow.weight.detach().clone()))
    fit(Latent(trains=True), bright(), watch := NanWatch(), look, ckpt_path="run.ckpt", max_epochs=2)
    assert watch.incidents[0].count == 2
    torch.testing.assert_close(at_start[0].cpu(), first.vae.grow.weight.cpu(), rtol=0, atol=0)


def test_a_hook_that_casts_it_again_does_not_break_the_run():
    cast = LambdaCallback(on_train_epoch_start=lambda _, model: model.vae.half())
    finished = fit(Latent(), bright(), watch := NanWatch(), cast, max_epochs=2)
    assert (finished.global_step, watch.incidents[0].count) == (20, 2)


def test_if_only_validation_overflows_training_keeps_its_16_bits():
    finished = fit(model := Latent(), bright(bad=()), watch := NanWatch(), validation=bright(), max_epochs=2)
    assert [(incident.stage, incident.count) for incident in watch.incidents] == [("validate", 1)]
    assert finished.callback_metrics["val_loss"].isfinite()
    assert dtypes(model) == (torch.float16, torch.float16)


def test_a_plain_loop_widens_it_too():
    model = Latent()
    with LoopWatch(model, model.configure_optimizers()) as watch:
        for batch in bright():
            watch.step(lambda batch: model.loss(*batch), batch)
    assert (watch.incidents[0].count, dtypes(model)) == (2, (torch.float32, torch.float16))


def test_an_overflow_of_ordinary_samples_is_not_called_a_fault_of_the_data():
    model = Toy(lambda model, x, y: F.mse_loss(model.body((y * 1000).half().float() / 1000), x))
    incident = diagnose(model, batches(put(70.0, into="y")))
    assert (incident.kind, incident.records, incident.sample_values) == ("overflow", (), None)


def test_data_that_only_the_cast_to_true_float16_makes_infinite_is_not_called_bad():
    x = torch.rand(48, 3, generator=torch.Generator().manual_seed(0)) * 1e5
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x / 1e5), y), lambda weights: torch.optim.SGD(weights, 1e-2))
    finished = trainer(watch := NanWatch(), precision="16-true")
    finished.fit(model, DataLoader(TensorDataset(x, x / 1e5), 6))
    (incident,) = watch.incidents
    assert (incident.kind, incident.records, incident.count, incident.outcome) == ("overflow", (), 2, "fallback")
    assert "the loader gave batch[0] finite" in incident.cause
