"""Tell a loss scaler's routine overflows from a fault that hides behind it."""

from collections.abc import Callable

from lightning_nanwatch.diagnosis.budget import WINDOW

LOWEST_SCALE = 2.0**-14
"""The scaler has no floor of its own, and at a scale of 0 the next healthy step writes NaN weights."""
MOST_FRUITLESS = 6
"""Probes that may find nothing within ``WINDOW`` steps."""


class OverflowProbe:
    """An overflow is routine unless the gradients are non-finite at scale 1, which one plain replay can show."""

    def __init__(self) -> None:
        self._streak = self._last = 0
        self._fruitless: list[int] = []

    def is_fault(self, scale: float, now: int, fails_unscaled: Callable[[], bool]) -> bool:
        self._streak, self._last = self._streak if now <= self._last + 1 else 0, now
        if scale <= 1:
            return True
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


def backoff_is_useless(kind: str, scale: float) -> bool:
    """Whether the scaler's reaction to a fault of this kind is to be taken back."""
    return kind not in ("overflow", "unknown") or scale <= LOWEST_SCALE
