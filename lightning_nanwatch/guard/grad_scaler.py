"""Tell a GradScaler's routine overflows from a fault that hides behind them."""

from collections import deque
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from lightning_nanwatch.guard.clock import RecentEvents
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.state.recorded_batch import RecordedBatch

LOWEST_SCALE = 2.0**-14
"""A GradScaler has no floor of its own, and at a scale of 0 the next healthy step writes NaN weights."""
MOST_FRUITLESS = 6
"""Probes that may find nothing within ``WINDOW`` steps."""
_REMEMBERED = 24
_SCALE_MAY_CURE = ("overflow", "unknown")


class ScalerOverflows:
    """An overflow is routine until the scale is down to 1, so that a healthy step is never replayed.

    Once a fault has hidden behind the GradScaler, a replay at scale 1 tells the next from a routine overflow at once.
    """

    def __init__(self, diagnoser: Diagnoser) -> None:
        self._diagnoser = diagnoser
        self._streak = self._last = 0
        self._fruitless = RecentEvents()
        self._has_hidden_a_fault = False
        self._states: deque[dict[str, Any]] = deque(maxlen=_REMEMBERED)
        """The GradScaler's, at the overflows since the scale was last put back."""

    def is_fault(self, state: dict[str, Any], batches: Sequence[RecordedBatch]) -> bool:
        now = self._diagnoser.now
        if now > self._last + 1:
            self._streak = 0
        self._last = now
        self._states.append(state)
        if state["scale"] <= 1 or not self._has_hidden_a_fault:
            return bool(state["scale"] <= 1)
        self._streak += 1
        # A run may begin with a dozen routine overflows: look at the 1st, 2nd, 4th, 8th...
        if self._streak.bit_count() != 1 or len(self._fruitless.steps(now)) >= MOST_FRUITLESS:
            return False
        replay = self._diagnoser.replay_of(batches)
        if replay is not None and replay.run(looking_for="gradient").symptom is not None:
            self._streak = 0
            return True
        self._fruitless.add(now)
        return False

    def state_to_restore(self, kind: str, state: dict[str, Any]) -> dict[str, Any] | None:
        """If no scale cures a fault of this kind, the fall to 1 was for nothing, and would lose small gradients."""
        if kind in _SCALE_MAY_CURE:
            return state if state["scale"] <= LOWEST_SCALE else None
        highest = state if state["scale"] > 1 else max([state, *self._states], key=itemgetter("scale"))
        self._has_hidden_a_fault = True
        self._states.clear()
        return highest
