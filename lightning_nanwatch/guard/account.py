"""Report: the verdict that ends a fit in which anything has happened."""

import math
from collections.abc import Callable

from lightning_nanwatch.guard.flight import TrainingHistory
from lightning_nanwatch.guard.remedy import Plan
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.numerics.time_series import margin_above
from lightning_nanwatch.numerics.value_range import number

Setting = Callable[[], str | None]
"""What a callback has changed, in a few words."""


class Account:
    def __init__(self, flight: TrainingHistory) -> None:
        self.steps = self.dropped = self.taken_back = 0
        self.records = self.records_lost = 0
        self.settings: list[Setting] = []
        self.stalls: dict[str, str] = {}
        """Why the run is not learning at present, by topic."""
        self.gave_up = False
        self._flight = flight
        self._damage: str | None = None
        self._has_diverged = False

    def note(self, failure: Failure, plan: Plan | None) -> None:
        is_mended = plan is not None and plan.mends
        self.dropped += failure.is_dropped and not (plan is not None and plan.retries)
        self._has_diverged |= failure.onset is not None
        if failure.is_damaged or failure.onset is not None and failure.fault is not None or is_mended:
            self._damage = None if is_mended else "its weights have diverged, or are not finite"

    def verdict(self, error: BaseException | None) -> list[str]:
        lost = min(self.dropped + self.taken_back, self.steps)
        lines = [f"{lost} of {self.steps} updates were lost ({lost / max(self.steps, 1):.1%})"]
        if self.records_lost:
            lines[0] += f", and {self.records_lost / max(self.records, self.records_lost):.1%} of the records"
        if not math.isnan(level := self._flight.level):
            first, best = number(self._flight.first), number(min(level, self._flight.best, self._flight.first))
            lines.append(f"the loss ended at {number(level)}, after {first} at first and {best} at best")
        changed = list(filter(None, (setting() for setting in self.settings)))
        lines.append(f"changed: {'; '.join(changed)}" if changed else "no setting was changed")
        if self.gave_up:
            lines.append("NanWatch ended the run")
        else:
            lines.append(f"the run ended with {type(error).__name__}" if error else "the run came to its own end")
        if ruin := self._ruin():
            lines.append(f"THE MODEL IS RUINED: {ruin}")
        return lines

    def _ruin(self) -> str | None:
        """A high loss alone is none: the task may have changed."""
        flight, level = self._flight, self._flight.level
        if self._damage or not self._has_diverged and not self.stalls:
            return self._damage
        best = min(flight.best, flight.first)
        has_learnt = level < flight.first - 0.25 * abs(flight.first)
        if level > best + 2 * margin_above(best, flight.first) or not has_learnt and not self.gave_up:
            return "; ".join(self.stalls.values()) or "it diverged, and the loss has not come back down"
        return None
