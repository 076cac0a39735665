"""Where a series of losses left its course."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

SMOOTHING = 8
"""A level is the median of so many losses."""
_SPREADS = 6
_SHARE_OF_PROGRESS = 0.25
_MOSTLY = 0.7


@dataclass(frozen=True)
class Rise:
    calm_at: int
    """The position at which the level was at its best."""
    begins_at: int
    """That of the first loss of the rise."""
    calm: float
    margin: float
    """How far above ``calm`` a loss has to be to count."""


def margin_above(calm: float, first: float) -> float:
    """The least that counts, before noise is looked at. ``first`` is the level at which the run began."""
    return max(_SHARE_OF_PROGRESS * (first - calm), 0.25 * abs(calm), 1e-30)


def rise_in(losses: Sequence[float], first: float) -> Rise | None:
    """If the last loss is far above the best level, and most have been since some position.

    >>> rise_in([3.0, 2.0] + [1.0] * 12 + [0.9, 4.0, 90.0], first=3.0)
    Rise(calm_at=14, begins_at=15, calm=1.0, margin=0.5)
    >>> rise_in([3.0, 2.0] + [1.0] * 12 + [50.0, 1.0, 1.1], first=3.0) is None
    True
    """
    if len(losses) < 2:
        return None
    windows = [losses[max(at + 1 - SMOOTHING, 0) : at + 1] for at in range(len(losses) - 1)]
    levels = [statistics.median_low(window) for window in windows]
    best = min(range(len(levels)), key=lambda at: (levels[at], -at))
    calm, around = levels[best], losses[max(best + 1 - 4 * SMOOTHING, 0) : best + 1]
    steps = [abs(later - earlier) for earlier, later in zip(around, around[1:], strict=False)]
    noise = statistics.median_low(steps) if len(steps) >= SMOOTHING else 0.0  # a normal's sigma, whatever the trend
    margin = max(margin_above(calm, first), _SPREADS * noise)
    is_high = [loss > calm + margin for loss in losses]
    start = max(best + 1 - SMOOTHING // 2, 1)  # a median lags
    begins = (at for at in range(start, len(losses)) if is_high[at] and statistics.fmean(is_high[at:]) >= _MOSTLY)
    begins_at = next(begins, None) if is_high[-1] else None
    return None if begins_at is None else Rise(min(best, begins_at - 1), begins_at, calm, margin)
