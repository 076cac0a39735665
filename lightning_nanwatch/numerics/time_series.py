"""Whether a layer's headroom is running out, and how soon.

What is usual for a series of numbers, robustly.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

LEAST_VALUES = 12
_WINDOW = 64
_REFRESH = 4
_LEAST_SPREAD = 0.1


class Baseline:
    """The median and spread of the recent values that it was given. It takes no NaN.

    >>> usual = Baseline([1.0, 1.1, 0.9] * 5)
    >>> round(usual.sigmas(1.1)), round(usual.sigmas(4.0))
    (1, 20)
    """

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.median = self.spread = math.nan
        self._values: deque[float] = deque(maxlen=_WINDOW)
        self._added = 0
        for value in values:
            self.add(value)

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        self._values.append(value)
        self._added += 1
        if self._added >= LEAST_VALUES and self._added % _REFRESH == 0:
            ordered = sorted(self._values)
            self.median = ordered[len(ordered) // 2]
            deviation = _median_distance(ordered, self.median)
            # Both estimate a normal's sigma. The second also covers the long upper tail of a converged loss.
            tail = (ordered[int(0.95 * (len(ordered) - 1))] - self.median) / 1.645
            self.spread = max(1.4826 * deviation, tail, _LEAST_SPREAD * abs(self.median), 1e-30)

    def sigmas(self, value: float) -> float:
        """How far ``value`` is above the median. 0 until there are enough values to tell."""
        return 0.0 if math.isnan(self.median) else (value - self.median) / self.spread


def _median_distance(ordered: list[float], centre: float) -> float:
    """The values that are nearest to the centre lie side by side, so bisection finds where that half begins.

    >>> _median_distance([0.0, 4.0, 5.0, 7.0, 100.0], 5.0)
    2.0
    """
    half = len(ordered) // 2
    low, high = 0, len(ordered) - half - 1
    while low < high:
        middle = (low + high) // 2
        if centre - ordered[middle] > ordered[middle + half + 1] - centre:
            low = middle + 1
        else:
            high = middle
    return max(centre - ordered[low], ordered[low + half] - centre)


class Outliers:
    """Tells a spike from a change of level, in a few series that move together. Only upward outliers count."""

    def __init__(self, sigma: float, longest: int) -> None:
        """When more than ``longest`` of twice as many recent points are outliers, they are the new level."""
        self._sigma, self._longest = sigma, longest
        self.usual: defaultdict[str, Baseline] = defaultdict(Baseline)
        self._recent: deque[Mapping[str, float] | None] = deque(maxlen=2 * longest)

    def is_far(self, name: str, value: float) -> bool:
        return self.usual[name].sigmas(value) > self._sigma

    def add(self, values: Mapping[str, float]) -> str | None:
        """The first series in which this point is an outlier. It then stays out of the baselines.

        >>> outliers = Outliers(sigma=6, longest=2)
        >>> [outliers.add({"loss": value}) for value in [1.0] * 12 + [9.0] * 4][-4:]
        ['loss', 'loss', None, None]
        """
        for far, value in values.items():
            usual = self.usual[far]
            if value - usual.median > self._sigma * usual.spread:  # never while those are NaN
                break
        else:
            self._recent.append(None)
            for name, value in values.items():
                self.usual[name].add(value)
            return None
        self._recent.append(values)
        if len(outliers := [each for each in self._recent if each]) <= self._longest:
            return far
        self.usual.clear()
        self._recent.clear()
        for point in outliers:
            for name, value in point.items():
                self.usual[name].add(value)
        return None


LOW_HEADROOM = 2.0
WATCHED_HEADROOM = 8.0
"""With more bits than this to spare, growth is taken for the usual growth of early training."""
LEAST_DROP = 1.5
WINDOWS = 4, 8, 16, 32, 64
_STRAIGHT = -0.95
_SUSTAINED = 0.6


@dataclass(frozen=True)
class Forecast:
    headroom: float
    steps_left: float | None
    """``None`` if the headroom is low but not shrinking steadily."""


def forecast(steps: Sequence[int], headrooms: Sequence[float]) -> Forecast | None:
    """``None`` if there is nothing to warn of.

    >>> forecast([0, 10, 20, 30], [9.0, 8.0, 7.0, 6.0])
    Forecast(headroom=6.0, steps_left=60.0)
    >>> forecast([0, 10, 20, 30], [9.0, 7.0, 6.2, 6.0]) is None
    True
    """
    now = headrooms[-1]
    if now >= WATCHED_HEADROOM:
        return None
    least_drop = LEAST_DROP if now >= LOW_HEADROOM else LEAST_DROP / 3
    slopes = (_steady_slope(steps[-size:], headrooms[-size:], least_drop) for size in WINDOWS if size <= len(steps))
    slope = next(filter(None, slopes), None)
    if slope is None:
        return Forecast(now, None) if now < LOW_HEADROOM else None
    return Forecast(now, max(now, 0) / -slope)


def _steady_slope(steps: Sequence[int], headrooms: Sequence[float], least_drop: float) -> float | None:
    """Bits per step, if the fall is large, close to a straight line, and not levelling off."""
    if not least_drop <= headrooms[0] - headrooms[-1] < 1000 or len(set(steps)) < len(steps):
        return None
    half = len(steps) // 2
    slope = statistics.linear_regression(steps, headrooms).slope
    recent = statistics.linear_regression(steps[half:], headrooms[half:]).slope
    return slope if statistics.correlation(steps, headrooms) <= _STRAIGHT and recent <= _SUSTAINED * slope else None
