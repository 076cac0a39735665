"""A remedy that has no effect says so, and the next has its turn."""

import functools

import pytest
import torch
from kit import NAN, Toy, batches, fit, is_finite
from learning import Learner, learn
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim

from lightning_nanwatch import AdamEpsTuner, NanDetector, NanWatch, NonFiniteError, PrecisionFallback, Rollback


class WritesNan(Toy):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.global_step == 7:
            self.body[0].weight.grad.mul_(NAN)


def test_a_rollback_that_leaves_a_weight_non_finite_is_not_reported_as_one(caplog):
    def replace(trainer, module, batch, batch_idx):
        if batch_idx == 6:
            module.body[0] = nn.utils.parametrizations.weight_norm(module.body[0])
            module.body[0].parametrizations.weight.original0.data.fill_(NAN)

    with pytest.raises(NonFiniteError) as raised:
        fit(Toy(), batches(count=30), LambdaCallback(on_train_batch_start=replace), NanWatch(), rollback := Rollback())
    assert "rolled back" not in raised.value.incident.action
    assert "original0 stayed non-finite" in caplog.text
    assert rollback.rollbacks == 0


def test_after_a_checkpoint_that_cannot_be_read_an_older_one_has_its_turn(tmp_path):
    def truncate(trainer, module, batch, batch_idx):
        if batch_idx == 7:
            (tmp_path / "step=6.ckpt").write_bytes(b"")

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    callbacks = LambdaCallback(on_train_batch_start=truncate), saver, Rollback(max_host_gb=0)
    fit(model := WritesNan(), batches(count=10), watch := NanWatch(), *callbacks, enable_checkpointing=True)
    assert f"rolled back to {tmp_path / 'step=3.ckpt'} (1 of 3)" in watch.incidents[0].action
    assert "step=6.ckpt failed" in watch.incidents[0].action
    assert is_finite(model)


def test_a_checkpoint_whose_names_are_not_the_models_is_no_rollback():
    class Renames(WritesNan):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {f"old.{name}": value for name, value in checkpoint["state_dict"].items()}

    callbacks = ModelCheckpoint(every_n_train_steps=5), NanWatch(), Rollback(max_host_gb=0)
    with pytest.raises(NonFiniteError, match=r"none\s+of\s+the\s+names"):
        fit(Renames(), batches(count=20), *callbacks, enable_checkpointing=True)


class Wrapper(optim.Optimizer):
    """It gives its rate to the inner optimizer before the closure, as ZeRO does, or after it."""

    def __init__(self, parameters, *, early, hides, applied):
        parameters = list(parameters)
        super().__init__(parameters, {"lr": 9.0})
        inner = optim.SGD([{"params": parameters[:2]}, {"params": parameters[2:]}], 9.0)
        inner.register_step_post_hook(lambda *_: applied.append(max(group["lr"] for group in inner.param_groups)))
        self.early, self.inner, self.get_inner = early, None if hides else inner, lambda: inner

    def step(self, closure):
        loss = None if self.early else closure()
        for group in self.get_inner().param_groups:
            group["lr"] = 9.0
        return self.get_inner().step(closure if self.early else lambda: loss)


@pytest.mark.parametrize(("early", "hides"), [(True, False), (False, False), (True, True)])
def test_the_cap_reaches_the_innermost_optimizer(early, hides):
    applied = []
    make = functools.partial(
        Learner, lambda model: Wrapper(model.parameters(), early=early, hides=hides, applied=applied)
    )
    learn(make, NanWatch(), rollback := Rollback(), max_epochs=2)
    assert applied[-1] == rollback.state_dict()["ceiling"]["rates"][0][2] < 1


def test_a_cap_that_the_optimizer_overrules_is_taken_out_of_the_report():
    class Stubborn(optim.Optimizer):
        def step(self, closure):
            closure()
            self.param_groups[0]["lr"] = 9.0
            for param in self.param_groups[0]["params"]:
                param.data.sub_(param.grad, alpha=self.param_groups[0]["lr"])

    def stop(trainer, module, batch, batch_idx):
        trainer.should_stop = bool(watch.incidents)

    make = functools.partial(Learner, lambda model: Stubborn(model.parameters(), {"lr": 9.0}))
    learn(make, watch := NanWatch(), LambdaCallback(on_train_batch_start=stop))
    assert "held to" not in watch.incidents[0].action
    assert "Stubborn.step() sets its own" in watch.incidents[0].action


def test_eps_reaches_the_optimizer_inside_a_wrapper():
    class CopiesSettings(optim.Optimizer):
        def __init__(self, parameters):
            self.inner = optim.Adam(parameters, 1e-3)
            super().__init__(self.inner.param_groups[0]["params"], self.inner.defaults)

        def step(self, closure):
            self.inner.param_groups[0].update(self.param_groups[0])
            self.inner.step(closure)

    finished = fit(model := Toy(optimizer=CopiesSettings), batches(), tuner := AdamEpsTuner(), precision="16-true")
    assert finished.optimizers[0].inner.param_groups[0]["eps"] == tuner.changes[0]["new"]
    assert is_finite(model)


def test_an_eps_that_is_set_back_is_not_reported_as_raised():
    class Resets(optim.Adam):
        def step(self, closure):
            closure()
            self.param_groups[0]["eps"] = 1e-8

    callbacks = detector, tuner = NanDetector(), AdamEpsTuner()
    fit(Toy(optimizer=Resets), batches(), *callbacks, precision="16-true")
    assert [incident.outcome for incident in detector.incidents] == ["reported"]
    assert not tuner.changes


def test_a_plugin_that_stays_in_float16_is_replaced_by_float32():
    class AlwaysHalf(MixedPrecision):
        def autocast_context_manager(self):
            return torch.autocast("cpu", torch.float16)

    model = Toy(lambda model, x, y: (model.body(x) * 1e6).float().mean() * 1e-6)
    plugin = AlwaysHalf("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=1.0))
    callbacks = (watch := NanWatch()), PrecisionFallback(to="bf16")
    finished = fit(model, batches(), *callbacks, plugins=[plugin], accelerator="cpu")
    assert finished.precision == "32-true"
    assert "would still run in float16" in watch.incidents[0].action
