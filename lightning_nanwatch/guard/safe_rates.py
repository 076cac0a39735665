"""The rates to go on with after a divergence."""

import math
import statistics
from collections.abc import Sequence

from torch.optim import Optimizer

from lightning_nanwatch.guard.flight import Point, Rates
from lightning_nanwatch.guard.growth import Growth
from lightning_nanwatch.numerics.onset import SMOOTHING

CUT = 0.1
"""A timid cut often ends finite and dead, with no second NaN to tell."""
LARGEST_MOVE = 0.1
"""Of the weights' norm, for all that one gradient of the usual size does."""


def safe_rates(
    optimizers: Sequence[Optimizer], calm: Sequence[Point], onset: Point, usual_norm: float, growth: Growth
) -> Rates:
    """A tenth of each rate at the onset, but no more than it was while ``calm``, nor than the weights can bear."""
    rates = {}
    for key, rate in onset.rates.items():
        group = optimizers[key[0]].param_groups[key[1]]
        reach = math.sqrt(growth.size) if "eps" in group else usual_norm / (1 - min(group.get("momentum", 0), 0.99))
        bearable = LARGEST_MOVE * growth.norm / (onset.rate * reach) if onset.rate * reach * growth.norm > 0 else 1
        earlier = statistics.median_high(point.rates.get(key, 0) for point in calm[-SMOOTHING:])
        rates[key] = float(f"{min(rate * min(CUT, bearable), earlier or math.inf):.2g}")
    return {key: rate for key, rate in rates.items() if rate > 0}
