"""Notice 16-bit weights whose updates are smaller than their rounding. Nothing is NaN, and the model learns little.

Say when a run has stopped learning, at any step, with the reason that was observed.
"""

import math

import torch
from torch import Tensor

from lightning_nanwatch.base.optimizers import gradients_in, parameters_in
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.numerics.norms import norm, partial_norms
from lightning_nanwatch.numerics.value_range import HALF_DTYPES, dtype_name, number, real_values
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.mutable_state import MutableStateTracker

INTERVAL = 100
"""Between two looks at the gradients of each parameter."""
LOOKS, BETWEEN_LOOKS = 4, 5
"""They have to be zero on so many looks, so many updates apart."""
_LEAST_OVERFLOWING_NORM = 6e4


class StallWatch(Listener):
    def __init__(self, loop: Loop, survey: MutableStateTracker, reporter: Reporter, stalls: dict[str, str]) -> None:
        """``stalls`` holds the reasons that apply at present."""
        self._loop, self._survey, self._reporter, self._stalls = loop, survey, reporter, stalls
        self._updates, self._next_look, self._zero_looks = 0, INTERVAL // 4, 0
        self._clipped_away = 0

    def before_update(self, update: Update) -> None:
        for position, group in enumerate(update.optimizer.param_groups):
            rate, topic = group.get("lr"), f"rate {update.index}.{position}"
            if isinstance(rate, float) and not rate >= 0:
                state = "NaN" if math.isnan(rate) else f"negative ({rate:.3g}), so updates climb the loss"
                reason = f"the learning rate of {type(update.optimizer).__name__}'s group {position} is {state}"
                self._tell(topic, reason, "Check the scheduler, which may have run past the end of its schedule")
            elif self._stalls:
                self._stalls.pop(topic, None)
        self._updates += update.index == 0
        if update.index == 0 and self._updates >= self._next_look and update.has_gradients and update.finite:
            self._next_look = self._updates + INTERVAL
            self._loop.ranks.all_ranks(self._look_at_gradients, update)

    def after_update(self, update: Update) -> None:
        clipping = self._loop.clipping if update.norm > _LEAST_OVERFLOWING_NORM and update.has_gradients else None
        if clipping is None or not (clipping.limit or clipping.is_opaque):
            self._clipped_away = 0
        elif self._loop.ranks.all_ranks(norm, gradients_in(update.optimizer), self._loop.ranks) == 0:
            self._clipped_away += 1
            reason = (
                f"clipping has made every gradient zero: their norm, {number(update.norm)}, "
                "overflows where it is computed, and they are divided by that infinity"
            )
            self._tell("clipping", reason, "Scale the loss or the inputs down, or clip by value")
        if not self._clipped_away and self._stalls:
            self._stalls.pop("clipping", None)

    def _look_at_gradients(self, update: Update) -> None:
        owned = {id(each) for group in update.optimizer.param_groups for each in group["params"]}
        named = {
            name: each for name, each in self._survey.parameters.items() if id(each) in owned and each.requires_grad
        }
        if self._loop.traits.keeps_weights or not named:
            return
        gradients = [each.new_zeros(0) if each.grad is None else each.grad for each in named.values()]
        norms = self._loop.ranks.whole_norms(partial_norms(gradients, math.inf, self._loop.ranks.device), math.inf)
        reached = [name for name, each in named.items() if each.grad is not None]
        is_zero = {name: norm == 0 for name, norm in zip(named, norms, strict=True)}
        dead = next((at for at, name in enumerate(reached) if not is_zero[name]), len(reached))
        # A loss that is zero has nothing left to teach.
        if not self._loop.ranks.gather(2 * dead > len(reached) and update.loss != 0)[0]:
            self._zero_looks = 0
            self._stalls.pop("zero", None)
            return
        self._zero_looks += 1
        if self._zero_looks < LOOKS:
            self._next_look = self._updates + BETWEEN_LOOKS
        elif dead:
            where = "every parameter" if dead == len(reached) else f"{reached[dead - 1]} and everything before it"
            advice = "Look there for dead or saturated activations, which a high learning rate can leave behind"
            self._tell("zero", f"the gradients of {where} are all zero", advice)

    def _tell(self, topic: str, reason: str, advice: str) -> None:
        if topic not in self._stalls:
            self._stalls[topic] = reason
            self._reporter.warn_once(
                f"stall {topic}", f"learning has stopped by step {self._loop.step}: {reason}. {advice}."
            )


FIRST_STEP, WINDOW, PAUSE = 20, 100, 400
"""Weights are compared over a window of steps. One that lies in a warm-up does not count, and another follows."""
_TENSORS, _ELEMENTS = 16, 2048
_STILL, _OF_THE_LARGEST = 0.5, 0.99
"""The shares that have not moved. Stochastic rounding moves the largest weights too, now and then."""


class LostUpdates(Listener):
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._number, self._due = 0, float(FIRST_STEP)
        self._before: tuple[Update, list[Tensor], Tensor, float] | None = None

    def idle_for(self, number: int) -> float:
        self._number = number
        return max(self._due - number, 0)

    def after_update(self, update: Update) -> None:
        if self._number < self._due or self._before is not None and self._before[0].optimizer is not update.optimizer:
            return
        before, self._before, self._due = self._before, None, math.inf
        rate = max(float(group.get("lr") or 0) for group in update.optimizer.param_groups)
        if before is None:
            halves = [each for each in parameters_in(update.optimizer) if each.dtype in HALF_DTYPES and each.dim() > 1]
            halves = [each for each in halves if each.grad is not None and not each.grad.is_sparse]
            chosen = halves[:: math.ceil(len(halves) / _TENSORS) or 1]
            if chosen and not _keeps_the_remainder(update, chosen[0]):
                self._before, self._due = (update, chosen, _sampled(chosen), rate), self._number + WINDOW
        elif not 0 < rate <= 1.05 * before[3]:
            self._due = self._number + PAUSE
        elif rate >= before[3] / 2:  # the end of a decay loses little
            self._compare(before[2], _sampled(before[1]), before[1][0].dtype)

    def _compare(self, before: Tensor, now: Tensor, dtype: torch.dtype) -> None:
        pulled = (before[1] != 0) & (now[1] != 0)
        size, is_still = before[0, pulled].abs(), (before[0] == now[0])[pulled].float()
        if len(size) and is_still.mean() > _STILL and is_still[size >= size.quantile(0.75)].mean() > _OF_THE_LARGEST:
            self._reporter.warn_once(
                "lost updates",
                f"{is_still.mean():.0%} of the {dtype_name(dtype)} weights that have a gradient did not change in "
                f"{WINDOW} steps: their updates are rounded away. Keep the weights in float32, as mixed precision "
                "does, or use an optimizer with stochastic rounding or Kahan summation.",
            )


def _keeps_the_remainder(update: Update, parameter: Tensor) -> bool:
    state = update.optimizer.state.get(parameter)
    words = ("comp", "kahan", "master", "shift")
    return isinstance(state, dict) and any(word in str(key).lower() for key in state for word in words)


def _sampled(parameters: list[Tensor]) -> Tensor:
    """Some weights in the first row and their gradients in the second, on the host."""

    def of(tensor: Tensor) -> Tensor:
        values = real_values(tensor)
        flat = torch.zeros(0) if values is None else values.flatten()
        return flat[:: len(flat) // _ELEMENTS | 1].to("cpu", torch.float32)

    pairs = [(of(each), None if each.grad is None else of(each.grad)) for each in parameters]
    return torch.cat([torch.stack([own, own * 0 if pull is None else pull]) for own, pull in pairs], 1)
