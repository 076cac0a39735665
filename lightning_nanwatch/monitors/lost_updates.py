"""Notice 16-bit weights whose updates are smaller than their rounding. Nothing is NaN, and the model learns little."""

import math

import torch
from torch import Tensor

from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.numerics.spans import HALVES, dtype_name, real_values
from lightning_nanwatch.reporting.reporter import Reporter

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
            halves = [each for each in parameters_in(update.optimizer) if each.dtype in HALVES and each.dim() > 1]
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
