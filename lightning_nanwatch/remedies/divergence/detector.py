"""Notice a divergence that stays finite. Numbers only raise the question, and a replay with earlier weights answers."""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.clock import Backoff
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import RECENT_STEPS, SMOOTHING, margin_above
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.remedies.divergence.analyzer import DivergenceAnalyzer
from lightning_nanwatch.remedies.divergence.loss_rise import Rise, levels_of, rise_in
from lightning_nanwatch.remedies.divergence.weight_growth import GROWN, LEAPT
from lightning_nanwatch.state.recorded_batch import RecordedBatch

LASTING, STAYING = 24, 64
"""A loss that is high for so many steps has diverged. If it is then not on its way back, the model is lost.

A spike that heals by itself is none of our business. Half of the first is enough if the weights are wrecked.
"""
_INTERVAL = 4
_REPORTED = Plan("reported", "reported only, since every number is finite; Rollback can go back and recover")


@dataclass(eq=False)
class DivergenceDetector(Detector):
    analyzer: DivergenceAnalyzer
    diagnoser: Diagnoser
    is_on: bool

    def __post_init__(self) -> None:
        self._history = self.analyzer.history
        self._steps = 0
        self.rolled_back()

    def rolled_back(self) -> None:
        self._levels: deque[tuple[float, float]] = deque(maxlen=RECENT_STEPS // _INTERVAL)
        """Each with the noise of that time."""
        if self._history.steps:
            self._levels.append((self._history.level, self._history.noise))
        self._looks = Backoff(_INTERVAL, LASTING)
        self._reported_at = self._lost_at = -1

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        """All ranks have the same history, and so look together."""
        if not self.is_on or not (step.is_in_history or step.has_bad_loss and self._history.steps):
            return None
        self._steps += 1
        if self._levels and self._steps % _INTERVAL or not (step.has_bad_loss or self._is_high()):
            return None
        if self._steps < self._looks.due_at:
            return None
        found = self.diagnoser.ranks.all_ranks(self._look, step.batches, step.has_bad_loss)
        return [found] if found else None

    def _is_high(self) -> bool:
        self._levels.append((level := self._history.level, noise := self._history.noise))
        best, noise_then = min(self._levels)
        if level > best + margin_above(best, self._history.first, min(noise_then, noise)):
            return True
        self._looks.shorten()
        return False

    def _look(self, batches: Sequence[RecordedBatch], has_no_loss: bool) -> Failure | None:
        steps, step = self._history.steps, batches[-1].position.step
        losses, blank = (
            [stats.loss for stats in steps],
            batches[-1].position.blank_incident(self.diagnoser.ranks, "Rising loss"),
        )
        # A model that dies is noisy at first, and then steady a little above its best.
        rise = None if has_no_loss else rise_in(losses, self._history.first, self._history.noise)
        if has_no_loss:  # steps are applied although their loss overflows, so there are only the weights to go by
            if step - steps[-1].step > RECENT_STEPS or self._lost_at >= steps[0].step:
                return None
        elif rise is None or rise.length < LASTING // 2 or steps[rise.best_at].step <= self._lost_at:
            return None
        self._looks.postpone(self._steps)
        failure = Failure(blank, None, batches, self.diagnoser.replay_of(batches), default_plan=_REPORTED)
        found = self.analyzer.of_wrecked_weights(failure, rise)
        if found is None and rise is not None and (clear := rise_in(losses, self._history.first)):
            found = self._of_a_rise(failure, losses, clear)
        if found and found.onset is not None:
            self._reported_at, self._lost_at = step, step if found.onset.is_lost else self._lost_at
        return found

    def _of_a_rise(self, failure: Failure, losses: Sequence[float], rise: Rise) -> Failure | None:
        """Warm restarts raise a loss too, and so do bootstrapped targets. Neither makes the weights leap."""
        steps = self._history.steps
        was_reported = steps[rise.best_at].step <= self._reported_at
        if steps[-1].objectives > 1:  # adversaries raise each other's loss
            return None
        if rise.length >= STAYING:
            is_lost = not _is_coming_back(losses, rise) and (was_reported or self._has_died(losses, rise))
            return self.analyzer.of_a_rise(failure, rise, 0, is_lost=True) if is_lost else None
        if rise.length < LASTING or was_reported:
            return None
        return self.analyzer.of_a_rise(failure, rise, GROWN if rise.has_exploded else LEAPT, is_lost=False)

    def _has_died(self, losses: Sequence[float], rise: Rise) -> bool:
        """It had learnt beyond the noise, lost all of that at once, and has been no better than at first since."""
        first = self._history.first
        has_learnt = rise.is_measured and rise.margin == margin_above(rise.best, first) > 0
        return has_learnt and min(levels_of(losses)[rise.begins_at + LASTING :]) > first - rise.margin


def _is_coming_back(losses: Sequence[float], rise: Rise) -> bool:
    """Whether it has come half of the way since it was half as old."""
    then, now = (statistics.median(losses[: len(losses) - ago][-SMOOTHING:]) for ago in (rise.length // 2, 0))
    return now - rise.best < (then - rise.best) / 2
