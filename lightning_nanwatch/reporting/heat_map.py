"""A value for each layer and step, in bounded memory."""

import copy
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MOST_COLUMNS = 128
_FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 600.0


@dataclass(frozen=True)
class Scale:
    """From the calm end of the colours to the alarming one."""

    title: str
    calm: float
    alarming: float
    unit: str = "{:.0f}"
    is_all_well: bool = False
    """Whether even the alarming end is far from any danger."""


class HeatMap:
    """When it is full, neighbouring columns are merged, and the worse value stays."""

    def __init__(self, names: Sequence[str], *, worst_is_high: bool) -> None:
        self.names = list(names)
        self.worst = np.fmax if worst_is_high else np.fmin
        self.steps: list[int] = []
        self.columns: list[np.ndarray] = []
        self._per_column = 1
        self._in_last = 1
        self._pause = _FIRST_PAUSE
        self._drawn_at = time.monotonic()
        self._has_new_values = False

    def add(self, step: int, values: Mapping[str, float]) -> None:
        column = np.array([values.get(name, math.nan) for name in self.names], dtype=np.float32)
        self._has_new_values = True
        if self.columns and self._in_last < self._per_column:
            self.columns[-1] = self.worst(self.columns[-1], column)
            self.steps[-1] = step
            self._in_last += 1
            return
        if len(self.columns) == MOST_COLUMNS:
            self.columns = [self.worst(*pair) for pair in zip(self.columns[::2], self.columns[1::2], strict=True)]
            self.steps, self._per_column = self.steps[1::2], self._per_column * 2
        self.columns.append(column)
        self.steps.append(step)
        self._in_last = 1

    def frozen(self) -> "HeatMap":
        """A copy that later values do not change."""
        other = copy.copy(self)
        other.steps, other.columns = list(self.steps), list(self.columns)
        return other

    def smallest(self) -> float:
        values = np.concatenate(self.columns)
        return min(values[np.isfinite(values)].tolist(), default=0.0)

    def usual_peak(self) -> float:
        """The largest value of the median column. One blow-up would set a scale on which all else is blank."""
        peaks = [finite.max() for column in self.columns if (finite := column[np.isfinite(column)]).size]
        return float(np.median(peaks)) if peaks else 0.0

    def is_due(self, *, last: bool) -> bool:
        """Pictures are large and slow, so they come by the clock, ever more rarely, and once at the end."""
        if not self._has_new_values or not last and time.monotonic() - self._drawn_at < self._pause:
            return False
        self._pause, self._drawn_at, self._has_new_values = (
            min(2 * self._pause, _LONGEST_PAUSE),
            time.monotonic(),
            False,
        )
        return True
