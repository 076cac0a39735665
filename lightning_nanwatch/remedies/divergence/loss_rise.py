"""Where a series of losses left its course."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.history import SMOOTHING, margin_above, noise_in

_MOSTLY = 0.7
_EXPLOSION = 40
"""In margins."""


@dataclass(frozen=True)
class Rise:
    best_at: int
    """The position at which the level was at its best."""
    begins_at: int
    """That of the first loss of the rise."""
    best: float
    margin: float
    """How far above ``best`` a loss has to be to count."""
    is_measured: bool
    """False in a run's first steps, which tell nothing of how much its loss varies."""
    length: int
    peak: float

    @property
    def has_exploded(self) -> bool:
        return self.is_measured and self.peak > self.best + _EXPLOSION * self.margin


def rise_in(losses: Sequence[float], first: float, most_noise: float = math.inf) -> Rise | None:
    """If the last loss is far above the best level, and most have been since some position.

    >>> rise_in([3.0, 2.0] + [1.0] * 12 + [0.9, 4.0, 90.0], first=3.0)
    Rise(best_at=14, begins_at=15, best=1.0, margin=0.5, is_measured=True, length=2, peak=90.0)
    >>> rise_in([3.0, 2.0] + [1.0] * 12 + [9.0] * 6, first=3.0).begins_at
    14
    >>> rise_in([3.0, 2.0] + [1.0] * 12 + [50.0, 1.0, 1.1], first=3.0) is None
    True
    """
    if len(losses) < 2:
        return None
    levels = levels_of(losses[:-1])
    best_at = min(range(len(levels)), key=lambda at: (levels[at], -at))
    best, around = levels[best_at], losses[max(best_at + 1 - 4 * SMOOTHING, 0) : best_at + 1]
    margin = margin_above(best, first, min(noise_in(around), most_noise))
    is_high = [loss > best + margin for loss in losses]
    start = max(best_at + 1 - SMOOTHING // 2, 1)  # a median lags
    begins = (at for at in range(start, len(losses)) if is_high[at] and statistics.fmean(is_high[at:]) >= _MOSTLY)
    begins_at = next(begins, None) if is_high[-1] else None
    if begins_at is None:
        return None
    high = losses[begins_at:]
    return Rise(min(best_at, begins_at - 1), begins_at, best, margin, len(around) >= SMOOTHING, len(high), max(high))


def levels_of(losses: Sequence[float]) -> list[float]:
    return [statistics.median_low(losses[max(at + 1 - SMOOTHING, 0) : at + 1]) for at in range(len(losses))]
