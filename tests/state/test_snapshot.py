"""A rollback reaches whatever has learnt from the weights, wherever it is kept, or says what it has missed."""

import collections
import copy
import time
import types

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, is_finite, put
from torch import nn

from lightning_nanwatch import NanWatch, Rollback
from lightning_nanwatch.base.nesting import tensors_in

DATA = batches(count=12)
WITHOUT_THE_LOST_STEPS = DATA[:5] + DATA[9:]


class Spoiling(Toy):
    """The update of the batch at ``at`` writes NaN. The next step shows it, and both go back to step 5."""

    at = 7

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.trainer.fit_loop.epoch_loop.batch_idx == self.at:
            self.body[0].weight.grad.mul_(NAN)


def rolled_back_and_clean(make, *callbacks):
    """The run with a rollback, and the one that never had the lost batches."""
    watched = fit(make(), DATA, *copy.deepcopy(callbacks), watch := NanWatch(), Rollback(every_n_steps=5))
    assert [incident.outcome for incident in watch.incidents] == ["rolled_back"]
    assert "could not" not in watch.incidents[0].action
    (model := make()).at = None
    return watched, fit(model, WITHOUT_THE_LOST_STEPS, *copy.deepcopy(callbacks))


def assert_equal(one, other):
    tensors = [dict(tensors_in(state)) for state in (one, other)]
    assert tensors[0]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


class Slow(torch.optim.Optimizer):
    """Lookahead, with its slow weights in a list and its inner optimizers in a dict."""

    def __init__(self, parameters):
        weights = list(parameters)
        super().__init__(weights, {})
        self.inner = {"first": torch.optim.Adam(weights[:2], 1e-2), "rest": torch.optim.RMSprop(weights[2:], 1e-2)}
        self.slow = [tensor.detach().clone() for tensor in weights]

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for inner in self.inner.values():
            inner.step()
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            fast.lerp_(slow.lerp_(fast, 0.5), 0.5)


Factors = collections.namedtuple("Factors", "rows total")


class OddlyShaped(torch.optim.Optimizer):
    """Its state is a deque, a named tuple, an object, a number, and an entry that belongs to no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.state["energy"] = torch.zeros(())

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad
            state.setdefault("recent", collections.deque(maxlen=2)).append(gradient.clone())
            state.setdefault("factors", Factors(torch.zeros(len(gradient)), torch.zeros(()))).total.add_(
                gradient.norm()
            )
            state.setdefault("held", types.SimpleNamespace(mean=torch.zeros_like(gradient))).mean.lerp_(gradient, 0.5)
            state["sum"] = state.get("sum", 1.0) + gradient.norm().item()
            self.state["energy"] += gradient.square().sum()
            direction = (sum(state["recent"]) + state["held"].mean) / (state["factors"].total + state["sum"])
            parameter.sub_(direction / (1 + self.state["energy"]), alpha=0.1)


@pytest.mark.parametrize("optimizer", [Slow, OddlyShaped])
def test_optimizer_state_goes_back_whatever_its_shape_and_whoever_holds_it(optimizer):
    watched, clean = rolled_back_and_clean(lambda: Spoiling(optimizer=optimizer))
    assert_equal(watched.lightning_module.state_dict(), clean.lightning_module.state_dict())


class Average:
    """A plain object, as torch_ema's is."""

    def __init__(self, form):
        self.form, self.kept = form, None

    def update(self, module):
        now = {name: tensor.detach().clone() for name, tensor in module.body.named_parameters()}
        if self.form == "flat":
            now = torch.cat([tensor.flatten() for tensor in now.values()])
            self.kept = now if self.kept is None else self.kept.lerp(now, 0.5)
        elif self.form == "rebound dict":
            self.kept = {name: tensor.lerp((self.kept or now)[name], 0.5) for name, tensor in now.items()}
        else:
            self.kept = self.kept or list(now.values())
            torch._foreach_lerp_(self.kept, list(now.values()), 0.5)


class Averaging(pl.Callback):
    def __init__(self, form, after=0):
        self.average, self.after = Average(form), after

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step >= self.after:
            self.average.update(module)


@pytest.mark.parametrize("form", ["flat", "rebound dict", "list"])
def test_an_average_that_a_callback_keeps_as_plain_tensors_goes_back(form):
    runs = rolled_back_and_clean(Spoiling, Averaging(form))
    assert_equal(*(run.callbacks[0].average.kept for run in runs))


@pytest.mark.parametrize("form", ["flat", "rebound dict", "list"])
def test_an_average_that_began_after_the_snapshot_begins_again(form):
    fit(Spoiling(), DATA, averaging := Averaging(form, after=6), watch := NanWatch(), Rollback(every_n_steps=5))
    assert all(tensor.isfinite().all() for _, tensor in tensors_in(averaging.average.kept))
    assert "could not" not in watch.incidents[0].action


def test_an_average_that_the_module_keeps_as_plain_tensors_goes_back():
    class Averaged(Spoiling):
        def __init__(self):
            super().__init__(average=lambda: Average("list"))

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            self.average.update(self)

    assert_equal(*(run.lightning_module.average.kept for run in rolled_back_and_clean(Averaged)))


def test_a_tensor_whose_shape_has_changed_since_the_snapshot_is_named():
    def grow(trainer, module, batch, batch_idx):
        if batch_idx == 6:
            module.table.weight.data = torch.ones(7, 3)

    model, growing = Spoiling(table=lambda: nn.Embedding(5, 3)), pl.callbacks.LambdaCallback(on_train_batch_start=grow)
    fit(model, DATA, growing, watch := NanWatch(), Rollback(every_n_steps=5))
    assert watch.incidents[0].action.endswith("it could not restore table.weight, whose shape has changed")
    assert is_finite(model)


def test_a_non_finite_buffer_that_came_after_the_snapshot_is_named():
    def note(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 7:
            module.register_buffer("late", module.body[0].weight.detach().sum())

    noting = pl.callbacks.LambdaCallback(on_train_batch_end=note)
    fit(Spoiling(), DATA, noting, watch := NanWatch(), Rollback(every_n_steps=5))
    assert watch.incidents[0].action.endswith("it could not restore late")


def test_a_tensor_that_has_gone_since_the_snapshot_is_named():
    def prune(trainer, module, batch, batch_idx):
        if batch_idx == 6:
            del module.spare

    model, pruning = (
        Spoiling(spare=lambda: nn.Linear(3, 1, bias=False)),
        pl.callbacks.LambdaCallback(on_train_batch_start=prune),
    )
    fit(model, DATA, pruning, watch := NanWatch(), Rollback(every_n_steps=5))
    assert watch.incidents[0].action.endswith("it could not restore spare.weight, which the model no longer has")


class Frozen(dict):
    def _refuse(self, *args, **kwargs):
        raise TypeError("frozen")

    __setitem__ = __delitem__ = clear = update = pop = _refuse


class FrozenList(list):
    clear = extend = Frozen._refuse


def test_frozen_containers_survive_a_skip_a_replay_and_a_rollback():
    model = Spoiling(config=lambda: Frozen(sizes=FrozenList([3, 10]), inner=Frozen(floor=-torch.inf)))
    model.body.config = Frozen(scale=torch.ones(2))
    fit(model, batches(put(NAN), bad=[2], count=12), watch := NanWatch())
    assert [(incident.phase, incident.outcome) for incident in watch.incidents] == [
        ("input", "skipped"),
        ("optimizer", "rolled_back"),
    ]


def test_a_key_that_a_skipped_step_has_renamed_gets_its_name_back():
    def objective(model, x, y):
        model.last[model.trainer.fit_loop.epoch_loop.batch_idx] = model.last.popitem()[1]
        return F.mse_loss(model.body(x), y)

    fit(model := Toy(objective, last=lambda: {None: "the same value"}), batches(put(NAN), bad=[7]), NanWatch())
    assert list(model.last) == [6]


@pytest.mark.parametrize(("ballast", "tick"), [(1, 0.0), (1, 100.0), (700, 1e-6)])
def test_where_a_rollback_leads_depends_on_neither_the_clock_nor_the_models_size(ballast, tick, monkeypatch):
    ticks = iter(range(10**9))
    for clock in ("perf_counter", "monotonic", "process_time"):
        monkeypatch.setattr(time, clock, lambda: next(ticks) * tick)
    model = Spoiling(ballast=lambda: nn.Linear(ballast, ballast))
    model.at = 85
    fit(model, batches(count=88), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.step, incident.phase) == (85, "optimizer")
    assert "rolled back to step 80 " in incident.action
