"""Sums that tell whether many tensors are finite, in one collective and one host read.

Norms of many tensors, in few calls and without a host read.

Many small tensors as the rows of a few matrices, since a call for each would cost more than the arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.value_range import floats_in, pieces_of

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Dense, real, and all on this rank."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and tensor.dtype in FLOATS


class Packing:
    """Made from one list of tensors, and good for any list of the same shapes."""

    def __init__(self, tensors: Sequence[Tensor], largest: int, *, on_host_only: bool = False) -> None:
        groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            groups[tensor.shape, tensor.dtype, tensor.device, tensor.layout, type(tensor)].append(index)
        self.size = len(tensors)
        self.groups: list[list[int]] = []
        self.large: list[int] = []
        """The positions of the plain tensors that are left as they are."""
        self.unusual: list[int] = []
        for indices in groups.values():
            first = tensors[indices[0]]
            if not is_plain(first):
                self.unusual += indices
            elif 0 < first.numel() <= largest and (first.is_cpu or not on_host_only):
                self.groups.append(indices)
            else:
                self.large += indices

    def matrices(self, tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
        """For each group, its positions and a new matrix with one row for each."""
        for indices in self.groups:
            members = [tensors[index] for index in indices]
            yield indices, (torch.cat if members[0].dim() else torch.stack)(members).reshape(len(indices), -1)


_SMALL = 16_384  # up to this many elements, a call costs a CPU more than a copy does
_MANY = 8  # so many tensors of one shape are joined sooner than they are flattened
_SHRINK = 2.0**-80


class SumOfSquares:
    """Call it with similar lists again and again: it keeps their layout, and so need not look at each tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._layouts: dict[int, _Layout] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """The sum of all squared magnitudes, as a float32 scalar.

        It is finite only if every element is. It also overflows on elements beyond 1e19, so confirm before blaming.
        A DTensor's shard is weighted so that the mean over the ranks is the whole tensor's sum.
        """
        if layout := self._layouts.get(len(tensors)):
            try:
                return layout.total(tensors)
            except (RuntimeError, TypeError):  # as many tensors as last time, but not the same
                pass
        if len(self._layouts) > 8:
            self._layouts.clear()
        self._layouts[len(tensors)] = layout = _Layout(tensors, self._device)
        return layout.total(tensors)


class _Layout:
    """The positions in a list of tensors, by the way in which each is summed."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._device, packing = device, _packing(tensors)
        self._joined = [group for group in packing.groups if len(group) >= _MANY and tensors[group[0]].dim()]
        self._loose = [index for group in packing.groups if group not in self._joined for index in group]
        self._unusual, self._dotted = packing.unusual, []
        alike = defaultdict(list)
        for index in packing.large:
            tensor = tensors[index]
            if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
                self._dotted.append(index)
            else:
                alike[tensor.device, tensor.dtype].append(index)
        self._fused = list(alike.values())

    @torch.no_grad()
    def total(self, tensors: Sequence[Tensor]) -> Tensor:
        sums, vectors = [], list(map(tensors.__getitem__, self._dotted))
        if self._loose or self._joined:
            small = list(map(tensors.__getitem__, self._loose))
            for group in self._joined:
                small.append(torch.cat(list(map(tensors.__getitem__, group))))
            vectors.append(torch_internals.concatenated(small))
        for values in vectors:
            vector = (values if values.dtype.itemsize >= 4 else values.float()).view(-1)
            sums.append(torch.dot(vector, vector))
        for group in self._fused:
            sums.append(_squares(list(map(tensors.__getitem__, group))))
        if self._unusual:
            sums += _unusual_sums([tensors[index] for index in self._unusual])
        is_ready = len(sums) == 1 and sums[0].dtype is torch.float32 and sums[0].device == self._device
        return sums[0] if is_ready else plain_sum(sums, self._device)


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
    totals = []
    for tensor in tensors:
        total = tensor if type(tensor) is Tensor else torch_internals.local(tensor)
        if total.dim():
            total = total.sum()
        is_ready = total.dtype is torch.float32 and total.device == device
        totals.append(total if is_ready else total.to(device, torch.float32))
    return totals[0] if len(totals) == 1 else torch.stack(totals).sum()


def exact_norm(tensors: Sequence[Tensor], mean_over_ranks: Callable[[Tensor], Tensor]) -> float:
    """The 2-norm of finite tensors whose sum of squares is past float32. It copies one piece at a time."""
    device, sums = tensors[0].device if tensors else torch.device("cpu"), []
    for tensor in tensors:
        for values in floats_in(tensor.coalesce() if tensor.is_sparse else tensor):
            for piece in pieces_of(values.shape):
                shrunk = values[piece].to(torch.promote_types(values.dtype, torch.float32)) * _SHRINK
                sums.append(sum_of_squares([shrunk], device) * torch_internals.shard_count(tensor))
    return math.sqrt(mean_over_ranks(plain_sum(sums, device)).item()) / _SHRINK


def widest_float(device: torch.device) -> torch.dtype:
    if device.type in ("cpu", "cuda"):
        return torch.float64
    if device.type in ("mps", "xpu"):  # some of Intel's cards can hold a float64, and not compute with it
        return torch.float32
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def total_of(tensor: Tensor) -> float:
    """The sum of this rank's elements, taken on the host, since not every device has float64."""
    return torch_internals.local(tensor).detach().cpu().double().sum().item()


@torch.no_grad()
def partial_norms(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """For each tensor, this rank's part of its norm to the power of ``order``, or of its largest magnitude.

    On an accelerator it copies no plain tensor, and waits for nothing.
    """
    wide, packing = widest_float(device), _packing(tensors)
    values = {index: tensors[index] for index in packing.large}
    for index in packing.unusual:
        values[index] = _stored_magnitudes(torch_internals.summed_over_ranks(tensors[index]), order)
    found = _norms({index: each for index, each in values.items() if each.numel()}, order)
    if packing.groups:
        norms = torch.zeros(len(tensors), dtype=wide, device=device)
        positions, rows = zip(*((at, _row_norms(each, order)) for at, each in packing.matrices(tensors)), strict=True)
        joined = [*rows, *(each.to(rows[0]).view(1) for each in found.values())]
        norms[[index for at in positions for index in at] + list(found)] = torch.cat(joined).to(device, wide)
    elif tensors:
        zero = torch.zeros((), dtype=wide, device=device) if len(found) < len(tensors) else None
        ordered = [found.get(index, zero) for index in range(len(tensors))]
        is_uniform = len({(each.device, each.dtype) for each in ordered if each is not None}) == 1
        norms = torch.stack([each if is_uniform else each.to(device, wide) for each in ordered if each is not None])
    else:
        norms = torch.zeros(0, device=device)
    norms = norms.to(device, wide)
    return norms if order in (1, math.inf) else norms**order


def combined(parts: Tensor, order: float) -> Tensor:
    """The partial norm of several tensors taken as one."""
    return parts.max() if order == math.inf and len(parts) else parts.sum()


def _packing(tensors: Sequence[Tensor]) -> Packing:
    """An accelerator's fused norm is faster than any packing."""
    return Packing(tensors, _SMALL, on_host_only=True)


def _squares(tensors: list[Tensor]) -> Tensor:
    """Of one dtype, on one device."""
    norms = torch.stack(
        torch_internals.foreach_norm(tensors, 2, torch.float32 if tensors[0].dtype.itemsize < 4 else None)
    )
    return torch.dot(norms, norms)


def _unusual_sums(tensors: list[Tensor]) -> list[Tensor]:
    alike = defaultdict(list)
    for tensor in tensors:
        for values in floats_in(tensor.coalesce() if tensor.is_sparse else tensor):
            alike[torch_internals.shard_count(tensor), values.device, values.dtype].append(values)
    return [_squares(group) * shards for (shards, _, _), group in alike.items()]


def _stored_magnitudes(whole: Tensor, order: float) -> Tensor:
    """Of a tensor that is not plain, weighted so that the mean over the ranks counts each shard once."""
    tensor = torch_internals.local(whole)
    if tensor.is_sparse or tensor.is_complex():
        tensor = (tensor.coalesce().values() if tensor.is_sparse else tensor).abs()
    floats = [each if is_plain(each) else each.as_subclass(Tensor) for each in floats_in(tensor)]
    if len(floats) != 1:
        return torch.cat([each.flatten().float() for each in floats]) if floats else torch.zeros(0)
    if order != math.inf and (shards := torch_internals.shard_count(whole)) > 1 and floats[0].numel():
        return _norms({0: floats[0]}, order)[0] * shards ** (1 / order)
    return floats[0]


def _norms(tensors: dict[int, Tensor], order: float) -> dict[int, Tensor]:
    found, alike = {}, defaultdict(list)
    for index, tensor in tensors.items():
        if tensor.is_cpu:
            found[index] = _large_norm(tensor, order)
        else:
            alike[tensor.device, tensor.dtype].append(index)
    for (device, dtype), indices in alike.items():
        # Only the fused kernel widens as it reads. The others widen 16 bits to 32, and would copy for anything more.
        wide = widest_float(device) if order in (1, 2) else torch.promote_types(dtype, torch.float32)
        norms = torch_internals.foreach_norm(
            [tensors[at] for at in indices], order, None if order == math.inf else wide
        )
        found.update(zip(indices, norms, strict=True))
    return found


def _row_norms(rows: Tensor, order: float) -> Tensor:
    return rows.abs().amax(1).double() if order == math.inf else torch.linalg.vector_norm(rows.double(), order, 1)


def _large_norm(tensor: Tensor, order: float) -> Tensor:
    """A CPU's float32 norm loses digits over many elements, and its float64 norm is slow. So rows are summed first."""
    if order == math.inf:
        return torch.stack(tensor.aminmax()).abs().max().double()
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    if tensor.dtype == torch.float32 and rows.shape[1] <= _SMALL:
        parts = torch.linalg.vector_norm(rows, order, 1)
        if 1e-15 < parts.max().item() < math.inf:
            return _row_norms(parts[None], order)[0]
    return _row_norms(rows.reshape(1, -1), order)[0]


def norm(tensors: Iterable[Tensor], ranks: Ranks) -> float:
    return math.sqrt(ranks.mean(sum_of_squares(tensors, ranks.device).view(1)).item())


def any_suspicious(tensors: Iterable[Tensor], ranks: Ranks) -> bool:
    return not math.isfinite(norm(tensors, ranks))
