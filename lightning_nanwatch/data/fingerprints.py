"""Recognise samples by their values: an index is only a label, and a loop may sort, skip or convert its batches."""

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import neg
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in, tensors_in, unexpanded
from lightning_nanwatch.data.fetching import BatchIndices
from lightning_nanwatch.numerics.value_range import non_finite_kind

EXTREME = 1000
"""A sample's own values are at fault if they are this many times larger than the other samples'."""

Sample = list[Tensor]
"""One row of each tensor of a batch."""


class Pattern(NamedTuple):
    """Something about a sample's finite values that can be seen without running the step."""

    field: str
    constant: float | None = None
    """The one value that the field holds. ``None`` says that it is extreme instead."""


@dataclass(slots=True)
class LoadedBatch:
    """A batch as it left its loader."""

    batch: Any
    indices: BatchIndices | None
    tensors: Sequence[Tensor] = ()
    """If ``default_collate`` has made it, so that their rows are the samples."""
    versions: Sequence[int] = ()

    def samples(self) -> list[Sample]:
        """If something has written to its tensors since, they are fetched again."""
        if self.indices is None or torch_internals.versions(self.tensors) == self.versions:
            return samples_in(self.tensors)
        return samples_in(stacked_tensors(self.indices.collate()))


def stacked_tensors(batch: Any) -> list[Tensor]:
    """The tensors of a batch. A flat one is not given to pytree, which is slow for a call on every step."""
    if type(batch) is Tensor:
        return [batch]
    items = batch.values() if type(batch) is dict else batch
    if type(batch) in (dict, list, tuple) and set(map(type, items)) == {Tensor}:
        return list(items)
    return list(filter(torch.is_tensor, torch_internals.leaves(batch)))


def samples_in(tensors: Sequence[Tensor], rows: Iterable[int] | None = None) -> list[Sample]:
    with_rows = [tensor.detach() for tensor in tensors if _has_rows(tensor)]
    count = len(with_rows[0]) if with_rows else 0
    return [[tensor[row] for tensor in with_rows if len(tensor) == count] for row in rows or range(count)]


def is_non_finite(sample: Sample) -> bool:
    return any(map(non_finite_kind, sample))


def matches(sample: Sample, candidates: Sequence[Sample]) -> list[int]:
    """The candidates that are this sample, after a move, a cast or a reshape. None, if it could be a different one.

    The tensor that decides is one that is not finite, or else the largest. A sample that has been scaled is still known
    by where it is not finite.

    >>> x, y = torch.tensor([[1.0, 2.0], [3.0, torch.nan], [1.0, 2.0]]), torch.tensor([7, 8, 9])
    >>> [matches(sample, samples_in([x, y])) for sample in samples_in([x.flip(0), y.flip(0)])]
    [[2], [1], [0]]
    >>> [matches(sample, samples_in([x, y])) for sample in samples_in([x * 2, y])]
    [[], [1], []]
    """
    decisive, *others = sorted(
        (values.cpu() for values in sample), key=lambda tensor: (not non_finite_kind(tensor), -tensor.numel())
    )
    found = _containing(decisive, candidates)
    if not found and non_finite_kind(decisive):
        found = _containing(~decisive.isfinite(), [[~values.isfinite() for values in other] for other in candidates])
    for values in others if len(found) > 1 else ():
        found = found & _containing(values, candidates) or found
    are_alike = len(found) < 2 or non_finite_kind(decisive) or len({fingerprint(candidates[at]) for at in found}) == 1
    return sorted(found) if are_alike else []


def fingerprint(sample: Any) -> int:
    """64 bits for what a sample holds."""
    digest = hashlib.blake2b(digest_size=8)
    for _, leaf in leaves_in(sample, most=None):
        if isinstance(leaf, Tensor):
            for values in leaf.unbind() if leaf.is_nested else [leaf.to_dense()]:
                stored = unexpanded(values.detach()).cpu().flatten().clone(memory_format=torch.contiguous_format)
                digest.update(stored.view(torch.uint8).numpy().data)
        elif isinstance(leaf, np.ndarray):
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            digest.update(repr(leaf).encode(errors="backslashreplace"))
    return int.from_bytes(digest.digest(), "big", signed=True)


def row_peaks(batch: Any, path: str = "batch", size: int | None = None) -> dict[str, Tensor]:
    """For each floating-point tensor, or each with ``size`` rows, the largest magnitude in each. It does not wait."""
    peaks = {}
    for name, tensor in tensors_in(batch, path):
        if _has_float_rows(tensor) and size in (None, len(tensor)):
            stored = unexpanded(tensor.detach()).unsqueeze(-1)
            within = tuple(range(1, stored.dim()))
            peaks[name] = torch.maximum(stored.amax(within), -stored.amin(within)).expand(len(tensor))
    return peaks


def patterns_in(
    batch: Any, path: str, size: int | None, fields: Collection[str] | None
) -> Iterator[tuple[int, Pattern]]:
    """The rows of floating-point tensors that are extreme, or hold one value throughout, as a blank image does.

    >>> list(patterns_in([torch.tensor([[1.0, 2], [0, 0], [2, 3], [1, 1e9]])], "batch", 4, None))
    [(3, Pattern(field='batch[0]', constant=None)), (1, Pattern(field='batch[0]', constant=0.0))]
    """
    for name, tensor in tensors_in(batch, path):
        is_wanted = (fields is None or name in fields) and _has_float_rows(tensor) and len(tensor) == size
        if is_wanted and unexpanded(tensor) is tensor:
            lows, highs = torch.stack(tensor.detach().reshape(len(tensor), -1).aminmax(dim=1)).tolist()
            yield from ((row, Pattern(name)) for row in extreme_rows(list(map(max, highs, map(neg, lows)))))
            if tensor.numel() > len(tensor):
                yield from ((row, Pattern(name, low)) for row, low in enumerate(lows) if low == highs[row])


def extreme_rows(peaks: Sequence[float], usual: float = 0.0) -> list[int]:
    """Those far above all the others, which are the majority, and far above ``usual``, as in other batches.

    >>> extreme_rows([1, 2, 99999, 3]), extreme_rows([1, 200, 99999, 3]), extreme_rows([0, 0, 5, 0])
    ([2], [], [])
    >>> extreme_rows([99999]), extreme_rows([99999], usual=3)
    ([], [0])
    """
    ordered = sorted(filter(math.isfinite, peaks))
    if not ordered or ordered[-1] <= EXTREME * max(usual or ordered[(len(ordered) - 1) // 2], 0):
        return []
    start = 0 if usual else max((len(ordered) + 1) // 2, 2)
    for at in range(start, len(ordered)):
        if ordered[at] > EXTREME * max(ordered[at - 1] if at else 0, usual) > 0:
            return [row for row, peak in enumerate(peaks) if ordered[at] <= peak < np.inf]
    return []


def _has_rows(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() > 0 and tensor.numel() > 0


def _has_float_rows(tensor: Tensor) -> bool:
    return _has_rows(tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _containing(values: Tensor, candidates: Sequence[Sample]) -> set[int]:
    def is_equal(other: Tensor) -> bool:
        same_size = other.numel() == values.numel()
        return same_size and torch.allclose(other.to(values).flatten(), values.flatten(), 0, 0, equal_nan=True)

    return {at for at, candidate in enumerate(candidates) if any(map(is_equal, candidate))}
