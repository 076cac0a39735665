"""Small samples of many tensors, laid out so that a few calls reduce them all."""

import sys
from collections.abc import Iterator, Sequence

from torch import Tensor

from lightning_nanwatch.numerics.packing import Packing

SAMPLE = 2048
"""A tensor with more elements is represented by this many, evenly spaced."""
_THINNING = 7


def sample(values: Tensor) -> Tensor:
    """``values`` itself, or a strided selection. Either may be a view."""
    count = values.numel()
    if count <= SAMPLE:
        return values
    if (flat := as_vector(values)) is None:
        return sample(_thinned(values).contiguous())
    stride = count // SAMPLE
    # A stride that shares a factor with the width would keep meeting the same few channels.
    while stride > 1 and (stride % 2 == 0 or stride % 3 == 0 or stride % 5 == 0):
        stride -= 1
    return flat.as_strided((SAMPLE,), (stride,))


def as_vector(values: Tensor) -> Tensor | None:
    """A view of all elements in the order of memory, if they lie there without gaps or repeats."""
    if values.is_contiguous():
        return values.view(-1)
    ordered = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else None


def as_rows(samples: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Samples of one shape and dtype as the rows of one new matrix, with their positions in ``samples``."""
    return Packing(samples, sys.maxsize).matrices(samples)


def _thinned(values: Tensor) -> Tensor:
    """A view that is small enough to copy."""
    while values.numel() > _THINNING * SAMPLE:
        longest = max(range(values.dim()), key=values.size)
        values = values[(*[slice(None)] * longest, slice(None, None, _THINNING))]
    return values
