"""Notice a divergence that stays finite. Numbers only raise the question, and a replay with earlier weights answers."""

import statistics
from collections import deque
from collections.abc import Callable, Sequence

from lightning_nanwatch.guard.flight import RECENT, Point, TrainingHistory
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.root_cause import DivergenceAnalyzer
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.numerics.time_series import SMOOTHING, Rise, margin_above, rise_in
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.recorded_batch import RecordedBatch

LASTING, LASTING_ON_PROBATION = 24, 8
"""For so many steps the loss has to stay high. A spike that heals by itself is none of our business."""
TRIAL = 40
"""So many steps after a cut, weights that have leapt must have lowered the loss."""
_LEAST_GAIN = 0.25
SUDDEN = 64
"""And the weights have to grow within so many. Bootstrapped targets raise a loss and the weights too, but slowly."""
_INTERVAL = 4
_LONGEST_PAUSE = 400
_EXPLOSION = 40  # in margins, which is ten times a level that has not fallen


class LossWatch:
    def __init__(
        self, loop: Loop, flight: TrainingHistory, root_cause: DivergenceAnalyzer, investigator: Diagnoser
    ) -> None:
        self.is_on = False
        self.is_on_probation: Callable[[], bool] = lambda: False
        self._loop, self._flight, self._root_cause, self._investigator = loop, flight, root_cause, investigator
        self._levels: deque[float] = deque(maxlen=RECENT // _INTERVAL)
        self._steps = self._pause = self._quiet_until = 0
        self._told_until = self._trial_ends = -1

    def start_afresh(self) -> None:
        self._root_cause.start_afresh()
        self._trial_ends = self._steps + TRIAL
        self._levels.clear()
        self._levels.extend(point.loss for point in list(self._flight.points)[-SMOOTHING:])
        self._pause = self._quiet_until = 0
        self._told_until = -1

    def is_suspicious(self) -> bool:
        """After each step that was applied. It is the same on all ranks, and holds no collective."""
        self._steps += 1
        if self._steps == self._trial_ends and self.is_on_probation():
            return True
        if self._levels and self._steps % _INTERVAL or not (self.is_on or self.is_on_probation()):
            return False
        self._levels.append(level := self._flight.level)
        calm = min(self._levels)
        if level <= calm + margin_above(calm, self._flight.first):
            self._pause = 0
            return False
        return self._steps >= self._quiet_until

    def look(self, records: Sequence[RecordedBatch]) -> Failure | None:
        points, on_probation = list(self._flight.points), self.is_on_probation()
        blank = records[-1].place.blank_incident(self._loop.ranks, "Rising loss")
        if self._steps == self._trial_ends and on_probation and len(points) >= TRIAL:
            began = min(point.loss for point in points[-TRIAL:][:3])
            if self._flight.level > began - _LEAST_GAIN * abs(began):
                return self._root_cause.of_a_dead_end(Failure(blank, records=records), len(points) - TRIAL)
        rise = rise_in([point.loss for point in points], self._flight.first)
        if rise is None or len(points) - rise.begins_at < (LASTING_ON_PROBATION if on_probation else LASTING):
            return None
        if points[rise.calm_at].step <= self._told_until or len(points) - rise.begins_at > SUDDEN:
            return None
        if statistics.median_low(point.loss for point in points[-SMOOTHING:]) <= rise.calm + rise.margin:
            return None
        self._pause = min(max(2 * self._pause, _INTERVAL), _LONGEST_PAUSE)
        self._quiet_until = self._steps + self._pause
        failure = Failure(blank, records=records, replay=self._investigator.replay_of(records))
        found = self._root_cause.of_a_rise(failure, rise, _growth_needed(points, rise, on_probation))
        self._told_until = points[-1].step if found else self._told_until
        return found


def _growth_needed(points: Sequence[Point], rise: Rise, on_probation: bool) -> float:
    """Warm restarts raise a loss too, and adversaries each other's. Neither makes the weights leap."""
    has_exploded = max(point.loss for point in points[rise.begins_at :]) > rise.calm + _EXPLOSION * rise.margin
    has_adversaries = any(optimizer for optimizer, _ in points[-1].rates)
    if has_exploded:
        return 0 if on_probation else 1.5
    if has_adversaries:
        return 10
    return 1.25 if on_probation else 3
