"""Tell samples by what they hold: an index is only a label, and a loop may sort, skip or convert its batches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in, tensors_in, unexpanded
from lightning_nanwatch.data.draw import Draw
from lightning_nanwatch.numerics.spans import worst_of

EXTREME = 1000
"""A sample's own values are at fault if they are this many times larger than the other samples'."""


@dataclass(frozen=True)
class Delivery:
    """A batch as it left its loader."""

    batch: Any
    draw: Draw | None
    tensors: Sequence[Tensor] = ()
    """If ``default_collate`` has made it, so that their rows are the samples."""
    versions: Sequence[int] = ()

    def reference(self) -> list[Tensor]:
        """Its tensors. If something has written to them since, its samples are fetched again."""
        if torch_internals.versions(self.tensors) == self.versions or self.draw is None:
            return list(self.tensors)
        return stacked_tensors(self.draw.collate())


def stacked_tensors(batch: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, torch_internals.leaves(batch)))


def matching_rows(tensors: Sequence[Tensor], row: int, reference: Sequence[Tensor]) -> list[int]:
    """The rows of ``reference`` that are this row of ``tensors``, after a move, a cast or a reshape.

    The tensor that decides is the one in which the row is not finite, or else the largest. A row that has been scaled
    is still known by where it is not finite.

    >>> x, y = torch.tensor([[1.0, 2.0], [3.0, torch.nan], [1.0, 2.0]]), torch.tensor([7, 8, 9])
    >>> matching_rows([x.flip(0), y.flip(0)], 0, [x, y]), [matching_rows([x * 2, y], row, [x, y]) for row in (0, 1)]
    ([2], [[], [1]])
    """
    rows = [tensor[row].detach().cpu().flatten() for tensor in tensors if _has_rows(tensor) and row < len(tensor)]
    if not rows:
        return []
    decisive, *others = sorted(rows, key=lambda values: (not worst_of(values), -len(values)))
    found = _equal_rows(decisive, reference)
    if not found and worst_of(decisive):
        found = _equal_rows(~decisive.isfinite(), [~tensor.isfinite() for tensor in reference if _has_rows(tensor)])
    for values in others if len(found) > 1 else ():
        found = found & _equal_rows(values, reference) or found
    return sorted(found)


def are_alike(rows: Sequence[int], reference: Sequence[Tensor]) -> bool:
    """Whether these rows hold the same in every tensor, so that what is true of one is true of all."""
    return len({fingerprint([tensor[row] for tensor in reference if _has_rows(tensor)]) for row in rows}) == 1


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


def row_peaks(batch: Any, path: str = "batch") -> dict[str, Tensor]:
    """For each floating-point tensor, the largest magnitude in each row. It waits for no device."""
    peaks = {}
    for name, tensor in tensors_in(batch, path):
        if _has_rows(tensor) and tensor.is_floating_point() and tensor.dtype.itemsize > 1:
            stored = unexpanded(tensor.detach()).unsqueeze(-1)
            within = tuple(range(1, stored.dim()))
            peaks[name] = torch.maximum(stored.amax(within), -stored.amin(within)).expand(len(tensor))
    return peaks


def extreme_rows(peaks: Sequence[float], usual: float = 0.0) -> list[int]:
    """Those far above all the others, which are the majority, and far above ``usual``, as in other batches.

    >>> extreme_rows([1, 2, 99999, 3]), extreme_rows([1, 200, 99999, 3]), extreme_rows([0, 0, 5, 0])
    ([2], [], [])
    >>> extreme_rows([99999]), extreme_rows([99999], usual=3)
    ([], [0])
    """
    ordered = sorted(filter(np.isfinite, peaks))
    start = 0 if usual else max((len(ordered) + 1) // 2, 2)
    for at in range(start, len(ordered)):
        if ordered[at] > EXTREME * max(ordered[at - 1] if at else 0, usual) > 0:
            return [row for row, peak in enumerate(peaks) if ordered[at] <= peak < np.inf]
    return []


def _has_rows(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() > 0 and tensor.numel() > 0


def _equal_rows(values: Tensor, reference: Sequence[Tensor]) -> set[int]:
    found: set[int] = set()
    for tensor in reference:
        if _has_rows(tensor) and tensor[0].numel() == len(values):
            for at, row in enumerate(tensor.detach()):
                if torch.allclose(row.flatten().to(values), values, 0, 0, equal_nan=True):
                    found.add(at)
    return found
