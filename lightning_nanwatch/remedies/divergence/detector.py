"""Notice a divergence that stays finite. Numbers only raise the question, and a replay with earlier weights answers."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_nanwatch.guard.clock import Backoff
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import RECENT_STEPS, SMOOTHING, StepStats, margin_above
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.remedies.divergence.analyzer import DivergenceAnalyzer
from lightning_nanwatch.remedies.divergence.loss_rise import Rise, rise_in
from lightning_nanwatch.remedies.divergence.lr_cap import LrCap
from lightning_nanwatch.state.recorded_batch import RecordedBatch

LASTING, LASTING_ON_PROBATION = 24, 8
"""For so many steps the loss has to stay high. A spike that heals by itself is none of our business."""
SUDDEN = 64
"""And the weights have to grow within so many. Bootstrapped targets raise a loss and the weights too, but slowly."""
TRIAL = 40
"""So many steps after a cut, weights that have leapt must have lowered the loss."""
_LEAST_GAIN = 0.25
_INTERVAL = 4
_LONGEST_PAUSE = 400
_EXPLOSION = 40  # in margins, which is ten times a level that has not fallen
_REPORTED = Plan("reported", "reported only, since every number is finite; Rollback can go back and recover")


@dataclass(eq=False)
class DivergenceDetector(Detector):
    analyzer: DivergenceAnalyzer
    diagnoser: Diagnoser
    cap: LrCap
    is_on: bool
    """If not, it still watches while the cap is on probation."""

    def __post_init__(self) -> None:
        self._history = self.analyzer.history
        self._levels: deque[float] = deque(maxlen=RECENT_STEPS // _INTERVAL)
        self._looks = Backoff(_INTERVAL, _LONGEST_PAUSE)
        self._steps = 0
        self._told_until = self._trial_ends = -1

    def rolled_back(self) -> None:
        self._trial_ends, self._told_until = self._steps + TRIAL, -1
        self._levels.clear()
        self._levels.extend(stats.loss for stats in self._history.last(SMOOTHING)[::-1])
        self._looks = Backoff(_INTERVAL, _LONGEST_PAUSE)

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        """All ranks have the same history, and so look together."""
        if not step.is_in_history:
            return None
        self._steps += 1
        ends_the_trial = self._steps == self._trial_ends and self.cap.is_on_probation
        if ends_the_trial or not (self._levels and self._steps % _INTERVAL) and self._is_high():
            return [found] if (found := self.diagnoser.ranks.all_ranks(self._look, step.batches)) else None
        return None

    def _is_high(self) -> bool:
        if not self.is_on and not self.cap.is_on_probation:
            return False
        self._levels.append(level := self._history.level)
        best = min(self._levels)
        if level <= best + margin_above(best, self._history.first):
            self._looks.shorten()
            return False
        return self._steps >= self._looks.due_at

    def _look(self, batches: Sequence[RecordedBatch]) -> Failure | None:
        history, on_probation = self._history, self.cap.is_on_probation
        steps, blank = list(history.steps), batches[-1].position.blank_incident(self.diagnoser.ranks, "Rising loss")
        failure = Failure(blank, None, batches, default_plan=_REPORTED)
        if self._steps == self._trial_ends and on_probation and len(steps) >= TRIAL:
            began = min(stats.loss for stats in steps[-TRIAL:][:3])
            if history.level > began - _LEAST_GAIN * abs(began):
                return self.analyzer.of_a_dead_end(failure, len(steps) - TRIAL)
        rise = rise_in([stats.loss for stats in steps], history.first)
        if (
            rise is None
            or not (LASTING_ON_PROBATION if on_probation else LASTING) <= len(steps) - rise.begins_at <= SUDDEN
        ):
            return None
        if steps[rise.best_at].step <= self._told_until or history.level <= rise.best + rise.margin:
            return None
        self._looks.postpone(self._steps)
        failure = replace(failure, replay=self.diagnoser.replay_of(batches))
        found = self.analyzer.of_a_rise(failure, rise, _growth_needed(steps, rise, on_probation))
        if found is not None:
            self._told_until = steps[-1].step
        return found


def _growth_needed(steps: Sequence[StepStats], rise: Rise, on_probation: bool) -> float:
    """Warm restarts raise a loss too, and adversaries each other's. Neither makes the weights leap."""
    if max(stats.loss for stats in steps[rise.begins_at :]) > rise.best + _EXPLOSION * rise.margin:
        return 0 if on_probation else 1.5
    if any(optimizer for optimizer, _ in steps[-1].lrs):  # a second optimizer may be an adversary's
        return 10
    return 1.25 if on_probation else 3
