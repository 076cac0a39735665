"""Warn when a run has stopped learning although nothing is NaN.

The causes are a NaN or negative learning rate, clipping that zeroes every gradient, gradients that stay zero, and
updates that 16-bit weights round away.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import gradients_in, parameters_in
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Detector, Finding, Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Update
from lightning_nanwatch.numerics.norms import norm, partial_norms
from lightning_nanwatch.numerics.value_range import HALF_DTYPES, dtype_name, number, real_values
from lightning_nanwatch.replay.change import Change, random_weights
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

INTERVAL = 100
"""Steps between two checks of the gradients of each parameter."""
ZERO_CHECKS, RECHECK_INTERVAL = 4, 5
"""They have to be zero in so many checks, so many updates apart."""
_LEAST_OVERFLOWING_NORM = 6e4
FIRST_STEP, WINDOW, PAUSE = 20, 100, 400
"""Weights are compared over a window of steps. One that lies in a warm-up does not count, and another follows."""
_TENSORS, _ELEMENTS = 16, 2048
_UNCHANGED, _LARGEST_UNCHANGED = 0.5, 0.99
"""The shares that have not moved. Stochastic rounding moves the largest weights too, now and then."""


class StalledTraining(Findings):
    """It keeps the reasons that apply at present, and itself looks for those that show after an update."""

    def __init__(self, loop: Loop, reporter: Reporter, on_change: Callable[[], None]) -> None:
        self._loop, self._reporter, self._on_change = loop, reporter, on_change
        self._reasons: dict[str, Finding] = {}

    def after_update(self, update: Update) -> None:
        for position, group in enumerate(update.optimizer.param_groups):
            lr = group.get("lr")
            if isinstance(lr, float) and not lr >= 0:
                state = "NaN" if math.isnan(lr) else f"negative ({lr:.3g}), so updates climb the loss"
                reason = f"the learning rate of {type(update.optimizer).__name__}'s group {position} is {state}"
                advice = "Check the scheduler, which may have run past the end of its schedule"
                self.add(f"lr {update.index}.{position}", reason, advice)
            elif self._reasons:
                self.discard(f"lr {update.index}.{position}")
        clipping = self._loop.clipping if update.norm > _LEAST_OVERFLOWING_NORM and update.has_gradients else None
        if clipping is None or not (clipping.limit or clipping.is_opaque):
            self._reasons.pop("clipping", None)
        elif self._loop.ranks.all_ranks(norm, gradients_in(update.optimizer), self._loop.ranks) == 0:
            reason = (
                f"clipping has made every gradient zero: their norm, {number(update.norm)}, "
                "overflows where it is computed, and they are divided by that infinity"
            )
            self.add("clipping", reason, "Scale the loss or the inputs down, or clip by value")

    def add(self, topic: str, reason: str, advice: str, *, is_dead: bool = False) -> None:
        if topic not in self._reasons:
            text = f"learning has stopped by step {self._loop.step}: {reason}"
            since = 0 if is_dead else self._loop.step  # a model dies some time before that is seen
            self._reasons[topic] = Finding("failed" if is_dead else "doubt", text, f"stall {topic}", since, advice)
            self._reporter.warn_once(f"stall {topic}", f"{text}. {advice}.")
            self._on_change()

    def rolled_back(self) -> None:
        self._reasons.clear()

    def discard(self, topic: str) -> None:
        self._reasons.pop(topic, None)

    def findings(self) -> list[Finding]:
        return list(self._reasons.values())


class ZeroGradients(Detector):
    def __init__(self, loop: Loop, tracker: MutableStateTracker, diagnoser: Diagnoser, stalls: StalledTraining) -> None:
        self._loop, self._tracker, self._diagnoser, self._stalls = loop, tracker, diagnoser, stalls
        self._step, self._next_check, self._zero_checks = 0, INTERVAL // 4 - 1, 0
        self._unconfirmed: dict[str, Tensor] = {}
        """Parameters whose gradients stay zero, in the present step."""
        self._switched_off: set[str] = set()

    def idle_for(self, step: int) -> float:
        return self._next_check - step

    def before_step(self, recorded: RecordedBatch) -> None:
        self._step = recorded.number

    def before_update(self, update: Update) -> None:
        if update.index == 0 and self._step >= self._next_check and update.has_gradients and update.finite:
            self._next_check = self._step + INTERVAL
            self._loop.ranks.all_ranks(self._check, update)

    def detect(self, step: OpenStep) -> None:
        zero, self._unconfirmed = self._unconfirmed, {}
        if not zero or (replay := self._diagnoser.replay_of(step.batches)) is None:
            return
        if self._loop.traits.shards_the_model or self._loop.ranks.all_ranks(_have_influence, replay, zero.values()):
            self._report(f"{list(zero)[-1]} and everything before it")
        else:
            self._switched_off.update(zero)
            self._zero_checks = 0

    def _report(self, where: str) -> None:
        advice = "Look for dead or saturated activations after those layers, and try a lower learning rate"
        self._stalls.add("zero", f"the gradients of {where} are all zero", advice, is_dead=True)

    def _check(self, update: Update) -> None:
        ranks, owned = self._loop.ranks, set(map(id, parameters_in(update.optimizer)))
        named = {
            name: param
            for name, param in self._tracker.parameters.items()
            if id(param) in owned and param.requires_grad and name not in self._switched_off
        }
        if self._loop.traits.keeps_weights or not named:
            return
        gradients = [param.new_zeros(0) if param.grad is None else param.grad for param in named.values()]
        norms = ranks.whole_norms(partial_norms(gradients, math.inf, ranks.device), math.inf)
        peaks = dict(zip(named, norms, strict=True))
        reached = [name for name, param in named.items() if param.grad is not None]
        dead = next((at for at, name in enumerate(reached) if peaks[name] != 0), len(reached))
        # A loss that is zero has nothing left to teach.
        if not ranks.gather(2 * dead > len(reached) and update.loss != 0)[0]:
            self._zero_checks = 0
            self._stalls.discard("zero")
            return
        self._zero_checks += 1
        if self._zero_checks < ZERO_CHECKS:
            self._next_check = self._step + RECHECK_INTERVAL
        elif dead == len(reached):
            self._report("every parameter")
        elif self._zero_checks == ZERO_CHECKS:
            self._unconfirmed = {name: named[name] for name in reached[:dead]}


def _have_influence(replay: Replay, params: Iterable[Tensor]) -> bool:
    """Whether other values for them change the loss. They do behind dead units, and not where a term's weight is 0."""
    sizes = {param: float(param.detach().float().square().mean().sqrt()) or 1.0 for param in params}
    other = Change(weights=random_weights(sizes, torch.Generator().manual_seed(0)))
    return replay.ranks.any(
        replay.run(looking_for="loss").losses != replay.run(looking_for="loss", change=other).losses
    )


class _WindowStart(NamedTuple):
    optimizer: Optimizer
    parameters: list[Tensor]
    values: Tensor
    lr: float


class LostUpdates(Findings):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._found: list[Finding] = []
        self._step, self._due = 0, float(FIRST_STEP)
        self._start: _WindowStart | None = None

    def idle_for(self, step: int) -> float:
        self._step = step
        return max(self._due - step, 0)

    def after_update(self, update: Update) -> None:
        start = self._start
        if self._step < self._due or start is not None and start.optimizer is not update.optimizer:
            return
        self._start, self._due = None, math.inf
        lr = max(float(group.get("lr") or 0) for group in update.optimizer.param_groups)
        if start is None:
            halves = [
                param for param in parameters_in(update.optimizer) if param.dtype in HALF_DTYPES and param.dim() > 1
            ]
            halves = [param for param in halves if param.grad is not None and not param.grad.is_sparse]
            chosen = halves[:: math.ceil(len(halves) / _TENSORS) or 1]
            if chosen and not _compensates_rounding(update, chosen[0]):
                self._start = _WindowStart(update.optimizer, chosen, _sampled(chosen), lr)
                self._due = self._step + WINDOW
        elif not 0 < lr <= 1.05 * start.lr:
            self._due = self._step + PAUSE
        elif lr >= start.lr / 2:  # the end of a decay loses little
            self._compare(start.values, _sampled(start.parameters), start.parameters[0].dtype)

    def findings(self) -> list[Finding]:
        return self._found

    def _compare(self, before: Tensor, now: Tensor, dtype: torch.dtype) -> None:
        has_gradient = (before[1] != 0) & (now[1] != 0)
        size = before[0, has_gradient].abs()
        unchanged = (before[0] == now[0])[has_gradient].float()
        most_are_stuck = len(size) and unchanged.mean() > _UNCHANGED
        if most_are_stuck and unchanged[size >= size.quantile(0.75)].mean() > _LARGEST_UNCHANGED:
            text = (
                f"{unchanged.mean():.0%} of the {dtype_name(dtype)} weights that have a gradient did not change in "
                f"{WINDOW} steps: their updates are rounded away"
            )
            advice = (
                "Keep the weights in float32, as mixed precision does, or use an optimizer with stochastic rounding "
                "or Kahan summation"
            )
            self._found = [Finding("doubt", text, "rounded updates", advice=advice)]
            self._reporter.warn_once("rounded updates", f"{text}. {advice}.")


def _compensates_rounding(update: Update, parameter: Tensor) -> bool:
    state = update.optimizer.state.get(parameter)
    words = ("comp", "kahan", "master", "shift")
    return isinstance(state, dict) and any(word in str(key).lower() for key in state for word in words)


def _sampled(parameters: list[Tensor]) -> Tensor:
    """Some weights in the first row and their gradients in the second, on the host."""

    def of(tensor: Tensor) -> Tensor:
        values = real_values(tensor)
        flat = torch.zeros(0) if values is None else values.flatten()
        return flat[:: len(flat) // _ELEMENTS | 1].to("cpu", torch.float32)

    pairs = [(of(param), None if param.grad is None else of(param.grad)) for param in parameters]
    return torch.cat([torch.stack([weight, weight * 0 if grad is None else grad]) for weight, grad in pairs], 1)
