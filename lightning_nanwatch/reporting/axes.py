"""Where a value lies on a chart, and which values get a label."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_nanwatch.numerics.value_range import number

_WIDE = 100
"""Values that span this factor are drawn by their logarithm."""
_MOST_TICKS = 5
_MARGIN = 0.06


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    """The two ends, as ``_scaled`` gives them."""
    ticks: tuple[tuple[float, str], ...]
    is_log: bool = False
    linear_below: float = 0.0
    """For a logarithmic axis that includes 0."""

    def percent(self, values: np.ndarray | float) -> np.ndarray:
        scaled = _scaled(np.asarray(values, np.float64), self.is_log, self.linear_below)
        return (scaled / 2 - self.low / 2) / (self.high / 2 - self.low / 2) * 100  # a whole difference may overflow


def step_axis(first: int, last: int) -> Axis:
    """
    >>> [label for _, label in step_axis(0, 10**6).ticks]
    ['0', '200k', '400k', '600k', '800k', '1M']
    """
    last = max(last, first + 1)
    ticks = [round(tick) for tick in _round_numbers(first, last) if tick == round(tick)]
    return Axis(first, last, tuple((tick, _step_label(tick)) for tick in ticks))


def value_axis(values: np.ndarray, *, may_be_log: bool = True) -> Axis:
    """
    >>> [[label for _, label in value_axis(np.array(values)).ticks] for values in ([-3, 2.0], [1e-3, 1, 1e17])]
    [['-3', '-2', '-1', '0', '1', '2'], ['1', '1e5', '1e10', '1e15']]
    """
    low, high, sizes = float(values.min()), float(values.max()), np.abs(values[values != 0])
    # A curve that crosses 0 has small values by chance.
    usual = float(np.quantile(sizes, 0.5 if low < 0 < high else 0.05, method="lower")) if len(sizes) else 0.0
    if not may_be_log or not usual or float(sizes.max()) < _WIDE * usual:
        if high - low <= 1e-9 * abs(high):
            margin = abs(high) / 2 or 1.0
            return Axis(low - margin, high + margin, ((high, number(high)),))
        ticks = _round_numbers(low, high)
        if len(ticks) < 3:
            ticks = _round_numbers(low, high, 2 * _MOST_TICKS)
        return Axis(*_padded(low, high), tuple(zip(ticks, _labels(ticks), strict=True)))
    linear_below = 0.0 if low > 0 else 10.0 ** max(math.floor(math.log10(usual)), -300)
    ends = _scaled(np.array([low, high]), True, linear_below).tolist()
    stride = max(math.ceil((ends[1] - ends[0]) / (_MOST_TICKS - 1)), 1)
    if linear_below:
        exponents = range(round(math.log10(linear_below)) + stride, 309, stride)
        ticks = [0.0, *(sign * 10.0**exponent for exponent in exponents for sign in (-1, 1))]
    else:
        ticks = [10.0**exponent for exponent in range(-320, 309) if exponent % stride == 0]
    shown = tuple((tick, number(tick).replace("10,000", "1e4")) for tick in sorted(ticks) if low <= tick <= high)
    return Axis(*_padded(*ends), shown, True, linear_below)


def _scaled(values: np.ndarray, is_log: bool, linear_below: float) -> np.ndarray:
    if not is_log:
        return values
    if not linear_below:
        return np.log10(values)
    return np.sign(values) * (np.log10(np.abs(values) + linear_below) - math.log10(linear_below))


def _padded(low: float, high: float) -> tuple[float, float]:
    margin = high * _MARGIN - low * _MARGIN
    return low - margin, high + margin


def _round_numbers(low: float, high: float, most: int = _MOST_TICKS) -> list[float]:
    least = high / most - low / most
    unit = 10.0 ** math.floor(math.log10(least))
    stride = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least * 0.999)
    return [index * stride for index in range(math.ceil(low / stride), math.floor(high / stride) + 1)]


def _labels(ticks: list[float]) -> list[str]:
    """With enough digits to tell them apart."""
    choices = [list(map(number, ticks)), *([f"{tick:.{digits}g}" for tick in ticks] for digits in range(4, 13))]
    return next((labels for labels in choices if len(set(labels)) == len(ticks)), choices[-1])


def _step_label(step: int) -> str:
    for unit, suffix in ((10**6, "M"), (1000, "k")):
        if step >= max(unit, 10_000) and step % (unit // 10) == 0:
            return f"{step / unit:g}{suffix}"
    return f"{step:,}"
