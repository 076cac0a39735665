"""A run's loss, gradient norm and learning rate, and the steps at which something happened, in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

MOST_POINTS = 2_000
MOST_MARKS = 200
"""For each incident and outcome."""
MOST_ROWS = 120
MOST_ROLLBACKS = 100
NAMES = ("loss", "norm", "highest_lr", "lowest_lr")


@dataclass(frozen=True, eq=False)
class Curve:
    """When it is full, only the lowest and the highest value of neighbouring steps stay, so no spike is lost.

    >>> curve = Curve().extended(range(10**5), [9.0 if step == 777 else 1.0 for step in range(10**5)])
    >>> len(curve.steps) <= MOST_POINTS, curve.steps[curve.values.argmax()].item()
    (True, 777)
    """

    steps: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    values: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def extended(self, steps: Sequence[int], values: Sequence[float]) -> "Curve":
        is_finite = np.isfinite(new := np.asarray(values, np.float64))
        all_steps = np.concatenate([self.steps, np.asarray(steps, np.int64)[is_finite]])
        all_values = np.concatenate([self.values, new[is_finite]])
        if len(all_steps) <= MOST_POINTS:
            return Curve(all_steps, all_values)
        buckets = all_steps // _width(int(np.ptp(all_steps)), MOST_POINTS // 3)
        order = np.lexsort((all_values, buckets))
        starts = np.flatnonzero(np.diff(buckets[order])) + 1
        kept = np.unique([0, len(order) - 1, order[0], order[-1], *order[starts], *order[starts - 1]])
        return Curve(all_steps[kept], all_values[kept])

    def before(self, step: int) -> "Curve":
        return Curve(self.steps[self.steps < step], self.values[self.steps < step])


@dataclass(frozen=True)
class Marks:
    """The steps at which one incident had one outcome. Of close neighbours in a long run, the first stays."""

    steps: tuple[int, ...] = ()
    count: int = 0

    def adding(self, step: int) -> "Marks":
        steps = (*self.steps, step)
        if len(steps) > MOST_MARKS:
            width = _width(max(steps) - min(steps), 3 * MOST_MARKS // 4)
            steps = tuple(sorted({other // width: other for other in reversed(steps)}.values()))
        return Marks(steps, self.count + 1)


@dataclass(frozen=True)
class RunCurves:
    """It is never changed, so another thread may draw it."""

    curves: Mapping[str, Curve] = field(default_factory=lambda: dict.fromkeys(NAMES, Curve()))
    marks: Mapping[tuple[str, str], Marks] = field(default_factory=dict)
    """By an incident's id and the outcome."""
    rollbacks: tuple[tuple[int, int], ...] = ()
    """The first and the last step that each took back."""

    def extended(self, steps: Sequence[int], **values: Sequence[float]) -> "RunCurves":
        longer = {name: self.curves[name].extended(steps, own) for name, own in values.items()}
        return replace(self, curves={**self.curves, **longer})

    def marked(self, incident_id: str, outcome: str, step: int) -> "RunCurves":
        key = incident_id, outcome
        if key not in self.marks and len(self.marks) >= MOST_ROWS:
            return self
        return replace(self, marks={**self.marks, key: self.marks.get(key, Marks()).adding(step)})

    def rolled_back(self, first: int, last: int) -> "RunCurves":
        return replace(self, rollbacks=(*self.rollbacks, (first, last))[-MOST_ROLLBACKS:])

    def before(self, step: int) -> "RunCurves":
        """For a run that resumes at this step."""
        marks = {}
        for key, own in self.marks.items():
            if steps := tuple(other for other in own.steps if other <= step):
                marks[key] = Marks(steps, round(own.count * len(steps) / len(own.steps)))
        curves = {name: curve.before(step) for name, curve in self.curves.items()}
        return RunCurves(curves, marks, tuple(span for span in self.rollbacks if span[1] <= step))

    def to_primitives(self) -> dict[str, Any]:
        return {
            "curves": {name: [curve.steps.tolist(), curve.values.tolist()] for name, curve in self.curves.items()},
            "marks": [[*key, marks.steps, marks.count] for key, marks in self.marks.items()],
            "rollbacks": self.rollbacks,
        }

    @classmethod
    def from_primitives(cls, stored: Mapping[str, Any]) -> "RunCurves":
        curves = {name: Curve().extended(*stored["curves"][name]) for name in NAMES}
        marks = {(name, outcome): Marks(tuple(steps), count) for name, outcome, steps, count in stored["marks"]}
        return cls(curves, marks, tuple((first, last) for first, last in stored["rollbacks"]))


def _width(span: int, most_buckets: int) -> int:
    """A power of two, so that a wider bucket is made of whole narrower ones."""
    return 2 ** math.ceil(math.log2(max(span / most_buckets, 1)))
