"""Tell a loss scaler's routine overflows from a fault that hides behind it."""

from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.replay.budget import WINDOW

LOWEST_SCALE = 2.0**-14
"""The scaler has no floor of its own, and at a scale of 0 the next healthy step writes NaN weights."""
MOST_FRUITLESS = 6
"""Probes that may find nothing within ``WINDOW`` steps."""
_REMEMBERED = 24
_SCALE_MAY_CURE = ("overflow", "unknown")


class OverflowProbe:
    """An overflow is routine until the scale is down to 1, so that a healthy step is never replayed.

    Once a fault has hidden behind the scaler, a replay at scale 1 tells the next from a routine overflow at once.
    """

    def __init__(self) -> None:
        self._streak = self._last = 0
        self._fruitless: list[int] = []
        self._has_hidden_a_fault = False
        self._states: deque[dict[str, Any]] = deque(maxlen=_REMEMBERED)
        """The scaler's, at the overflows since the scale was last put back."""

    def is_fault(self, state: dict[str, Any], now: int, fails_unscaled: Callable[[], bool]) -> bool:
        self._streak, self._last = self._streak if now <= self._last + 1 else 0, now
        self._states.append(state)
        scale: float = state["scale"]
        if scale <= 1 or not self._has_hidden_a_fault:
            return scale <= 1
        self._streak += 1
        self._fruitless = [then for then in self._fruitless if now - then < WINDOW]
        # A run may begin with a dozen routine overflows: look at the 1st, 2nd, 4th, 8th...
        if self._streak.bit_count() != 1 or len(self._fruitless) >= MOST_FRUITLESS:
            return False
        found = fails_unscaled()
        if found:
            self._streak = 0
        else:
            self._fruitless.append(now)
        return found

    def state_to_go_back_to(self, kind: str, state: dict[str, Any]) -> dict[str, Any]:
        """If no scale cures a fault of this kind, the fall to 1 was for nothing, and would lose small gradients."""
        if kind in _SCALE_MAY_CURE:
            return state
        highest = state if state["scale"] > 1 else max([state, *self._states], key=lambda each: each["scale"])
        self._has_hidden_a_fault = True
        self._states.clear()
        return highest


def backoff_is_useless(kind: str, scale: float) -> bool:
    """Whether the scaler's reaction to a fault of this kind is to be taken back."""
    return kind not in _SCALE_MAY_CURE or scale <= LOWEST_SCALE
