"""Cut a large tensor up, so that the temporaries of an elementwise job stay small beside it."""

import math
from collections.abc import Sequence

MOST_ELEMENTS = 2**21

Piece = tuple[slice, ...]


def pieces_of(shape: Sequence[int], most: int = MOST_ELEMENTS) -> list[Piece]:
    """Indices that together cover a tensor of this shape. They cut the outermost dimension that is long enough.

    >>> pieces_of([1, 4, 2**20]) == [(slice(None), slice(0, 2)), (slice(None), slice(2, 4))], pieces_of([3, 5])
    (True, [()])
    """
    count = math.ceil(math.prod(shape) / most)
    if count <= 1:
        return [()]
    dim = next(dim for dim, length in enumerate(shape) if length >= min(count, max(shape)))
    step = math.ceil(shape[dim] / count)
    return [(*[slice(None)] * dim, slice(start, start + step)) for start in range(0, shape[dim], step)]
