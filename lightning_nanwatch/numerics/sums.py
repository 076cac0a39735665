"""Sums that tell whether many tensors are finite, in one collective and one host read."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.norms import sum_of_squares


def read(sums: Mapping[str, Tensor], ranks: Ranks) -> dict[str, float]:
    """The means over the ranks."""
    return dict(zip(sums, ranks.mean(torch.stack(list(sums.values()))).tolist(), strict=True))


def suspicious(read: Mapping[str, float]) -> set[str]:
    """A sum overflows on finite values too, so a non-finite one is not yet a symptom."""
    if math.isfinite(sum(read.values())):
        return set()
    return {name for name, value in read.items() if not math.isfinite(value)}


def norm(tensors: Iterable[Tensor], ranks: Ranks) -> float:
    return math.sqrt(read({"all": sum_of_squares(tensors, ranks.device)}, ranks)["all"])


def any_suspicious(tensors: Iterable[Tensor], ranks: Ranks) -> bool:
    return not math.isfinite(norm(tensors, ranks))
