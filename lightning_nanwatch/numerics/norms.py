"""Norms of many tensors, in few calls and without a host read."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.numerics.packing import Packing
from lightning_nanwatch.numerics.spans import real_values

_SMALL = 8192  # up to this many elements, a call costs a CPU more than a copy does
_SHRINK = 2.0**-80


class SumOfSquares:
    """Call it with similar lists again and again: it keeps their layout, and so need not look at each tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._packings: dict[int, Packing] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """The sum of all squared magnitudes, as a float32 scalar.

        It is finite only if every element is. It also overflows on elements beyond 1e19, so confirm before blaming.
        A DTensor's shard is weighted so that the mean over the ranks is the whole tensor's sum.
        """
        if not tensors:
            return plain_sum([], self._device)
        if packing := self._packings.get(len(tensors)):
            try:
                return self._total(tensors, packing)
            except (RuntimeError, TypeError):  # as many tensors as last time, but not the same
                pass
        if len(self._packings) > 8:
            self._packings.clear()
        self._packings[len(tensors)] = packing = _packing(tensors)
        return self._total(tensors, packing)

    @torch.no_grad()
    def _total(self, tensors: Sequence[Tensor], packing: Packing) -> Tensor:
        dense = [tensors[index] for index in packing.large]
        for indices in packing.groups:
            members = [tensors[index] for index in indices]
            join = torch.cat if members[0].dim() else torch.stack
            dense.append(members[0] if len(members) == 1 else join(members))
        sums = [_squares(dense, self._device)] if dense else []
        shards: dict[int, list[Tensor]] = {}
        for tensor in (tensors[index] for index in packing.unusual):
            if (values := real_values(tensor.coalesce() if tensor.is_sparse else tensor)) is not None:
                shards.setdefault(torch_internals.shard_count(tensor), []).append(values)
        return plain_sum(
            sums + [_squares(group, self._device) * count for count, group in shards.items()], self._device
        )


def sum_of_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """``SumOfSquares``, for once.

    >>> sum_of_squares([torch.tensor([3.0]), torch.tensor([[300.0]]).half()], torch.device("cpu"))
    tensor(90009.)
    """
    return SumOfSquares(device)(list(tensors))


def plain_sum(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of all elements, as a float32 scalar on ``device``."""
    if not tensors:
        return torch.zeros((), dtype=torch.float32, device=device)
    sums = [torch_internals.local(each) for each in tensors]
    sums = [(each.sum() if each.dim() else each).to(device, torch.float32) for each in sums]
    return sums[0] if len(sums) == 1 else torch.stack(sums).sum()


def exact_norm(tensors: Sequence[Tensor], mean_over_ranks: Callable[[Tensor], Tensor]) -> float:
    """The 2-norm of finite tensors whose sum of squares is past float32."""
    shrunk = [each.detach().to(torch.promote_types(each.dtype, torch.float32)) * _SHRINK for each in tensors]
    device = tensors[0].device if tensors else torch.device("cpu")
    return math.sqrt(mean_over_ranks(sum_of_squares(shrunk, device)).item()) / _SHRINK


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


@torch.no_grad()
def partial_norms(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """For each tensor, this rank's part of its norm to the power of ``order``, or of its largest magnitude."""
    wide, packing = widest_float(device), _packing(tensors)
    norms = torch.zeros(len(tensors), dtype=wide, device=device)
    for indices, rows in packing.matrices(tensors):
        norms[indices] = _row_norms(rows, order).to(device)
    values = {index: tensors[index] for index in packing.large}
    for index in packing.unusual:
        tensor = torch_internals.local(whole := torch_internals.summed_over_ranks(tensors[index]))
        values[index] = (tensor.coalesce().values() if tensor.is_sparse else tensor).abs()
        if order != math.inf and (shards := torch_internals.shard_count(whole)) > 1:
            values[index] = values[index].to(torch.promote_types(values[index].dtype, torch.float32)) * shards ** (
                1 / order
            )
    values = {index: each for index, each in values.items() if each.numel()}
    if values and all(each.is_cuda for each in values.values()):
        found = torch_internals.foreach_norm(list(values.values()), order, None if order == math.inf else wide)
        norms[list(values)] = torch.stack([each.to(device, wide) for each in found])
    elif values:
        norms[list(values)] = torch.stack([_large_norm(each, order).to(device) for each in values.values()])
    return norms if order == math.inf else norms**order


def combined(parts: Tensor, order: float) -> Tensor:
    """The partial norm of several tensors taken as one."""
    return parts.max() if order == math.inf and len(parts) else parts.sum()


def _packing(tensors: Sequence[Tensor]) -> Packing:
    """An accelerator's fused norm is faster than any packing."""
    return Packing(tensors, _SMALL if tensors and tensors[0].is_cpu else 0)


def _squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    dtypes = {each.dtype for each in tensors}
    if len(dtypes) > 1:
        return plain_sum([_squares([t for t in tensors if t.dtype == dtype], device) for dtype in dtypes], device)
    norms = torch_internals.foreach_norm(tensors, 2, torch.float32 if dtypes.pop().itemsize < 4 else None)
    if len({each.device for each in norms}) > 1:
        norms = [each.to(device) for each in norms]
    return torch.stack(norms).square().sum()


def _row_norms(rows: Tensor, order: float) -> Tensor:
    wide = widest_float(rows.device)
    return rows.abs().amax(1).to(wide) if order == math.inf else torch.linalg.vector_norm(rows.to(wide), order, 1)


def _large_norm(tensor: Tensor, order: float) -> Tensor:
    """A CPU's float32 norm loses digits over many elements, and its float64 norm is slow. So rows are summed first."""
    if order == math.inf:
        return torch.stack(tensor.aminmax()).abs().max().to(widest_float(tensor.device))
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    if tensor.dtype == torch.float32 and rows.shape[1] <= _SMALL:
        parts = torch.linalg.vector_norm(rows, order, 1)
        if tensor.is_cpu and 1e-15 < parts.max().item() < math.inf:
            return _row_norms(parts[None], order)[0]
    return _row_norms(rows.reshape(1, -1), order)[0]
