"""Sums that tell whether many tensors are finite, in one collective and one host read."""

import math
from collections.abc import Iterable

from torch import Tensor

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.norms import sum_of_squares


def norm(tensors: Iterable[Tensor], ranks: Ranks) -> float:
    return math.sqrt(ranks.mean(sum_of_squares(tensors, ranks.device).view(1)).item())


def any_suspicious(tensors: Iterable[Tensor], ranks: Ranks) -> bool:
    return not math.isfinite(norm(tensors, ranks))
