"""Robust statistics of a series: its usual level, its outliers, and a headroom's trend."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

LOW_HEADROOM = 2.0
WATCHED_HEADROOM = 8.0  # with more bits to spare, growth is taken for the usual growth of early training
WINDOWS = 4, 8, 16, 32, 64
_MIN_VALUES = 12
_REFRESH_EVERY = 4
_MIN_SPREAD = 0.1
_MIN_DROP = 1.5
_STRAIGHT = -0.95
_SUSTAINED = 0.6


class Baseline:
    """The median and spread of the last 64 finite values that it was given."""

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.median = self.spread = math.nan
        self._values: deque[float] = deque(maxlen=64)
        self._added = 0
        for value in values:
            self.add(value)

    def add(self, value: float) -> None:
        if not math.isfinite(value):
            return
        self._values.append(value)
        self._added += 1
        if self._added >= _MIN_VALUES and self._added % _REFRESH_EVERY == 0:
            ordered = sorted(self._values)
            self.median = median = ordered[len(ordered) // 2]
            deviation = statistics.median_high([abs(other - median) for other in ordered])
            # Both estimate a normal's sigma. The second also covers the long upper tail of a converged loss.
            tail = (ordered[int(0.95 * (len(ordered) - 1))] - median) / 1.645
            self.spread = max(1.4826 * deviation, tail, _MIN_SPREAD * abs(median), 1e-30)

    def sigmas(self, value: float) -> float:
        """How far ``value`` is above the median. 0 until there are enough values to tell."""
        return 0.0 if math.isnan(self.median) else (value - self.median) / self.spread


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
        """The first series in which this point is an outlier. It then stays out of the baselines."""
        accepted = [values]
        for name, value in values.items():
            usual = self.usual[name]
            if value - usual.median > self._sigma * usual.spread:  # never while those are NaN
                self._recent.append(values)
                if len(accepted := list(filter(None, self._recent))) <= self._longest:
                    return name
                self.usual.clear()
                self._recent.clear()
                break
        else:
            self._recent.append(None)
        for point in accepted:
            for name, value in point.items():
                self.usual[name].add(value)
        return None


@dataclass(frozen=True)
class Forecast:
    headroom: float
    steps_left: float | None  # None if the headroom is low, but not shrinking steadily


def forecast(steps: Sequence[int], headrooms: Sequence[float]) -> Forecast | None:
    """A warning, if the headroom is low, or its fall is large, close to a straight line and not levelling off."""
    now = headrooms[-1]
    if now >= WATCHED_HEADROOM:
        return None
    min_drop = _MIN_DROP if now >= LOW_HEADROOM else _MIN_DROP / 3
    for size in WINDOWS:
        x, y = steps[-size:], headrooms[-size:]
        if len(set(x)) == size and min_drop <= y[0] - now < 1000:
            slope = statistics.linear_regression(x, y).slope
            recent = statistics.linear_regression(x[size // 2 :], y[size // 2 :]).slope
            if statistics.correlation(x, y) <= _STRAIGHT and recent <= _SUSTAINED * slope:
                return Forecast(now, max(now, 0) / -slope)
    return Forecast(now, None) if now < LOW_HEADROOM else None
