"""The remedies beside SWA, the Tuner, LBFGS, fused optimizers, a logged step and 16-bit weights."""

import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, fit, fp16, is_finite, put, scalars, seed, trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.tuner import Tuner
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import GradNormLogger, NanDetector, NanWatch, Rollback, StepSkipper


def test_the_pass_that_swa_adds_loses_only_its_bad_batch():
    class Normed(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (2, BAD):
                batch[0][2, 1] = NAN

    model = Normed(body=lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    fit(model, batches(), skipper := StepSkipper(), StochasticWeightAveraging(0.01, 1), max_epochs=2)
    assert (model.body[1].num_batches_tracked, skipper.skipped_steps, is_finite(model)) == (7, 1, True)


@pytest.mark.parametrize("spoiled", [12, 18])
def test_a_rollback_to_before_swa_began_leaves_none_of_the_first_weights_in_its_average(spoiled):
    class Spoils(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if self.global_step == 0:
                self.body[2].bias.data.sub_(100)  # the average was copied before this
            if self.global_step == spoiled:
                self.body[0].weight.data[0] = NAN

    model, swa = Spoils(), StochasticWeightAveraging(1e-3, 2, 1)
    fit(model, batches(), rollback := Rollback(every_n_steps=7, max_rollbacks=1), swa, max_epochs=3)
    assert (rollback.rollbacks, model.body[2].bias.max().item() < -95) == (1, True)


def sweep(spoiled, *callbacks, batch_size=8, **options):
    x = torch.rand(40 * 8, 3, generator=torch.Generator().manual_seed(0)) + 0.1
    x[spoiled] = 0
    objective = lambda model, x, y: F.mse_loss(model.body(x / x.norm(dim=1, keepdim=True)), y)  # noqa: E731
    model, data = Toy(objective, lambda weights: optim.SGD(weights, 0.1)), DataLoader(TensorDataset(x, x), batch_size)
    found = Tuner(made := trainer(*callbacks, max_epochs=3)).lr_find(model, data, update_attr=False, **options)
    return torch.tensor(found.results["loss"]), made, model, data


def test_the_learning_rate_finder_goes_without_bad_samples_and_the_fit_starts_afresh(caplog):
    clean, *_ = sweep([], num_training=30)
    losses, made, model, data = sweep(slice(20, None, 10), watch := NanWatch(), num_training=30)
    torch.testing.assert_close(losses, clean, rtol=0.1, atol=0)
    assert "went without the bad samples 20, 30" in caplog.text
    assert not watch.incidents
    made.fit(model, data)
    assert (watch.incidents[0].outcome, is_finite(model)) == ("filtered", True)


def test_a_batch_with_nothing_left_leaves_no_gap_in_the_sweep():
    clean, *_ = sweep([], num_training=30)
    torch.testing.assert_close(sweep(slice(80, 88), NanWatch(), num_training=30)[0], clean, rtol=0.1, atol=0)


def test_a_sweep_diverges_as_it_would_without_us_and_in_silence(caplog):
    options = {"num_training": 40, "min_lr": 1e-2, "max_lr": 1e6, "early_stop_threshold": None}
    bare, watched = sweep([], **options)[0], sweep([], NanWatch(), **options)[0]
    finite = bare.isfinite()
    assert not finite.all() and torch.equal(watched.isfinite(), finite) and torch.equal(watched[finite], bare[finite])
    assert "NanWatch" not in caplog.text and "NaN" not in caplog.text


def lbfgs(line_search=None):
    return lambda weights: optim.LBFGS(weights, 0.1, max_iter=3, history_size=2, line_search_fn=line_search)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_goes_on_as_if_a_bad_batch_had_never_come(line_search):
    watched = fit(Toy(None, lbfgs(line_search)), batches(put(NAN)), watch := NanWatch())
    assert_same(watched, fit(Toy(None, lbfgs(line_search)), batches(put(NAN), without_bad=True)))
    assert watch.incidents[0].action == "step skipped, weights untouched"


def test_a_later_closure_of_lbfgs_is_diagnosed_with_its_weights_and_the_whole_step_undone():
    class FailsOnceItHasMoved(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.start = self.body[0].weight.detach().clone()

        def training_step(self, batch, batch_idx):
            moved = (self.body[0].weight - self.start).abs().sum()
            return self.loss(*batch) + (0 * (-moved).sqrt().detach() * moved if batch_idx == BAD else 0)

    watched = fit(FailsOnceItHasMoved(None, lbfgs()), batches(), watch := NanWatch())
    assert_same(watched, fit(Toy(None, lbfgs()), batches(without_bad=True)))
    assert (watch.incidents[0].op, watch.incidents[0].action) == ("sqrt", "step skipped, weights untouched")


def test_a_first_step_that_the_scaler_skips_leaves_fused_sgd_no_momentum():
    model = Toy(None, lambda weights: optim.SGD(weights, 0.1, momentum=0.9, fused=True))
    finished = fit(model, batches(count=1), NanWatch(), **fp16(2.0**40))
    assert all(state.get("momentum_buffer") is None for state in finished.optimizers[0].state.values())


def test_hooks_see_the_same_gradients_after_the_fallback_from_true_half():
    class Looks(Toy):
        def on_after_backward(self):
            self.first = getattr(self, "first", None) or self.body[0].weight.grad.float().norm().item()

    adam = lambda weights: optim.Adam(weights, fused=True)  # noqa: E731
    fit(bare := Looks(None, adam), batches(count=1), precision="16-true")
    finished = fit(model := Looks(None, adam), batches(), NanWatch(), precision="16-true", gradient_clip_val=1.0)
    assert (finished.precision, model.first) == ("16-mixed", pytest.approx(bare.first, rel=0.02))


def test_our_curves_and_reports_follow_a_logged_step():
    class CountsSamples(Toy):
        def training_step(self, batch, batch_idx):
            self.log("step", 6.0 * batch_idx + 100)
            return self.loss(*batch)

    fit(CountsSamples(), batches(put(NAN)), NanWatch(), logger=TensorBoardLogger(".", "", 0), log_every_n_steps=2)
    assert {106, 118, 130, 142} <= scalars("version_0", "nanwatch/skipped_steps").keys() <= set(range(100, 148, 6))


class RoundsAtRandom(optim.SGD):
    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for weight in self.param_groups[0]["params"]:
            bits = (weight.float() - self.param_groups[0]["lr"] * weight.grad.sign()).view(torch.int32)
            weight.copy_(((bits + torch.randint_like(bits, 2**16)) & -(2**16)).view(torch.float32))


@pytest.mark.parametrize(
    ("make", "is_warned"),
    [
        (lambda weights: optim.AdamW(weights, 1e-5), True),
        (lambda weights: optim.AdamW(weights, 3e-3), False),
        (lambda weights: RoundsAtRandom(weights, 1e-5), False),
    ],
)
def test_bfloat16_weights_that_lose_their_updates_are_told_of(make, is_warned, caplog):
    seed()
    fit(Toy(None, make), batches(count=125), NanDetector(), precision="bf16-true")
    assert ("their updates are rounded away" in caplog.text) == is_warned


def test_a_warm_up_is_not_taken_for_lost_updates(caplog):
    class WarmsUp(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            self.optimizers().param_groups[0]["lr"] = 1e-7 * batch_idx

    fit(WarmsUp(), batches(count=125), NanDetector(), precision="bf16-true")
    assert "rounded away" not in caplog.text


def test_a_logger_alone_says_once_that_a_step_is_not_finite_but_nothing_of_routine_overflows(caplog):
    fit(Toy(), batches(), GradNormLogger(), logger=True, **fp16(2.0**24))
    assert "NanWatch" not in caplog.text
    fit(Toy(), batches(put(NAN)), GradNormLogger(), logger=True)
    assert caplog.text.count("NaN loss at step 4. The curves leave such steps out") == 1
