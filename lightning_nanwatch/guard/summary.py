"""The summary that ends a fit in which anything has happened."""

import math
from collections.abc import Sequence

from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.history import TrainingHistory, margin_above
from lightning_nanwatch.guard.plugins import Finding
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.numerics.value_range import number


class RunTotals:
    def __init__(self, history: TrainingHistory, clock: Clock) -> None:
        self._history, self._clock = history, clock
        self._lost_updates = 0
        self._damage: str | None = None
        self._has_diverged = self._gave_up = False

    def add(self, failure: Failure, plan: Plan | None, *, gave_up: bool) -> None:
        self._lost_updates += failure.is_dropped and not (plan is not None and plan.retries)
        self._has_diverged |= failure.onset is not None
        self._gave_up |= gave_up
        if plan is not None and plan.removes_cause:
            self._damage = None
        elif failure.is_damaged or failure.onset is not None and failure.fault is not None:
            self._damage = "its weights have diverged, or are not finite"

    def add_rollback(self, updates: int) -> None:
        self._lost_updates += updates

    def lines(self, findings: Sequence[Finding], error: BaseException | None) -> list[str]:
        def texts(kind: str) -> list[str]:
            return [finding.text for finding in findings if finding.kind == kind]

        history, steps = self._history, self._clock.step + 1
        lost = min(self._lost_updates, steps)
        lines = [", and ".join([f"{lost} of {steps} updates were lost ({lost / max(steps, 1):.1%})", *texts("lost")])]
        if not math.isnan(level := history.level):
            first, best = number(history.first), number(min(level, history.best, history.first))
            lines.append(f"the loss ended at {number(level)}, after {first} at first and {best} at best")
        lines.append(f"changed: {'; '.join(texts('changed'))}" if texts("changed") else "no setting was changed")
        if self._gave_up:
            lines.append("NanWatch ended the run")
        else:
            lines.append(f"the run ended with {type(error).__name__}" if error else "training finished")
        if ruin := self._damage or self._why_ruined(texts("stalled")):
            lines.append(f"THE MODEL IS RUINED: {ruin}")
        return lines

    def _why_ruined(self, stalls: list[str]) -> str | None:
        """A high loss alone is no reason: the task may have changed."""
        if not self._has_diverged and not stalls:
            return None
        first, level = self._history.first, self._history.level
        best, has_learnt = min(self._history.best, first), level < first - 0.25 * abs(first)
        if level > best + 2 * margin_above(best, first) or not has_learnt and not self._gave_up:
            return "; ".join(stalls) or "it diverged, and the loss has not come back down"
        return None
