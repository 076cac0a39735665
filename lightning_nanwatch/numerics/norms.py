"""Sums and norms of many tensors, in few kernel launches and without a host read."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.value_range import FLOAT_DTYPES, floats_in, pieces_of

_SMALL = 16_384  # up to this many elements, a call costs a CPU more than a copy does
_MANY = 8  # so many tensors of one shape are joined sooner than they are flattened
_SHRINK = 2.0**-80
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Dense, real, and all on this rank."""
    return type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided and tensor.dtype in FLOAT_DTYPES


class Packing:
    """The indices of a list's tensors: ``groups`` of small ones of one shape, ``large`` ones, and those not plain."""

    def __init__(self, tensors: Sequence[Tensor], largest: float, *, on_host_only: bool = False) -> None:
        """``on_host_only`` is for norms: an accelerator's fused norm is faster than any packing."""
        alike = defaultdict(list)
        for index, tensor in enumerate(tensors):
            alike[tensor.shape, tensor.dtype, tensor.device, tensor.layout, type(tensor)].append(index)
        self.groups: list[list[int]] = []
        self.large: list[int] = []
        self.unusual: list[int] = []
        for indices in alike.values():
            first = tensors[indices[0]]
            if not is_plain(first):
                self.unusual += indices
            elif 0 < first.numel() <= largest and (first.is_cpu or not on_host_only):
                self.groups.append(indices)
            else:
                self.large += indices

    def matrices(self, tensors: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
        """For each group, its indices and a new matrix with one row for each. Any list of the same shapes will do."""
        for indices in self.groups:
            members = [tensors[index] for index in indices]
            yield indices, (torch.cat if members[0].dim() else torch.stack)(members).reshape(len(indices), -1)


class SumOfSquares:
    """Call it with similar lists again and again: it keeps their layout, and so need not look at each tensor."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._layouts: dict[int, _Layout] = {}

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """A float32 scalar, finite only if every element is. It also overflows beyond 1e19, so confirm before blaming.

        A DTensor's shard is weighted so that the mean over the ranks is the whole tensor's sum.
        """
        if layout := self._layouts.get(len(tensors)):
            try:
                return layout.total(tensors, self._device)
            except (RuntimeError, TypeError):  # as many tensors as last time, but not the same
                pass
        if len(self._layouts) > 8:
            self._layouts.clear()
        self._layouts[len(tensors)] = layout = _Layout(tensors)
        return layout.total(tensors, self._device)


class _Layout:
    """The indices of a list's tensors, by the way in which each is summed."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        packing = Packing(tensors, _SMALL, on_host_only=True)
        self._joined = [group for group in packing.groups if len(group) >= _MANY and tensors[group[0]].dim()]
        self._flattened = [index for group in packing.groups if group not in self._joined for index in group]
        self._unusual = packing.unusual
        self._dotted = []
        self._fused = defaultdict(list)
        for index in packing.large:
            tensor = tensors[index]
            if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
                self._dotted.append(index)
            else:
                self._fused[tensor.device, tensor.dtype].append(index)

    @torch.no_grad()
    def total(self, tensors: Sequence[Tensor], device: torch.device) -> Tensor:
        sums = []
        vectors = list(map(tensors.__getitem__, self._dotted))
        if self._flattened or self._joined:
            small = list(map(tensors.__getitem__, self._flattened))
            for group in self._joined:
                small.append(torch.cat(list(map(tensors.__getitem__, group))))
            vectors.append(torch_internals.concatenated(small))
        for values in vectors:
            vector = (values if values.dtype.itemsize >= 4 else values.float()).view(-1)
            sums.append(torch.dot(vector, vector))
        for group in self._fused.values():
            sums.append(_fused_squares(list(map(tensors.__getitem__, group))))
        if self._unusual:
            alike = defaultdict(list)
            for shards, values in _shards(map(tensors.__getitem__, self._unusual)):
                alike[shards, values.device, values.dtype].append(values)
            sums += [_fused_squares(group) * shards for (shards, _, _), group in alike.items()]
        is_ready = len(sums) == 1 and sums[0].dtype is torch.float32 and sums[0].device == device
        return sums[0] if is_ready else plain_sum(sums, device)


def _fused_squares(tensors: list[Tensor]) -> Tensor:
    wide = torch.float32 if tensors[0].dtype.itemsize < 4 else None
    norms = torch.stack(torch_internals.foreach_norm(tensors, 2, wide))
    return torch.dot(norms, norms)


def _shards(tensors: Iterable[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """This rank's floats, each with the number of shards of its tensor."""
    for tensor in tensors:
        for values in floats_in(tensor.coalesce() if tensor.is_sparse else tensor):
            yield torch_internals.shard_count(tensor), values


def sum_of_squares(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    return SumOfSquares(device)(list(tensors))


def norm(tensors: Iterable[Tensor], ranks: Ranks) -> float:
    return math.sqrt(ranks.mean(sum_of_squares(tensors, ranks.device).view(1)).item())


def may_be_non_finite(tensors: Iterable[Tensor], ranks: Ranks) -> bool:
    return not math.isfinite(norm(tensors, ranks))


def exact_norm(tensors: Sequence[Tensor], mean_over_ranks: Callable[[Tensor], Tensor]) -> float:
    """The 2-norm of finite tensors whose sum of squares overflows float32. It copies one piece at a time."""
    device = tensors[0].device if tensors else torch.device("cpu")
    sums = []
    for shards, values in _shards(tensors):
        for piece in pieces_of(values.shape):
            shrunk = values[piece].to(torch.promote_types(values.dtype, torch.float32)) * _SHRINK
            sums.append(sum_of_squares([shrunk], device) * shards)
    return math.sqrt(mean_over_ranks(plain_sum(sums, device)).item()) / _SHRINK


def plain_sum(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.float32, device=device)
    totals = []
    for tensor in tensors:
        total = tensor if type(tensor) is Tensor else torch_internals.local(tensor)
        total = total.sum() if total.dim() else total
        is_ready = total.dtype is torch.float32 and total.device == device
        totals.append(total if is_ready else total.to(device, torch.float32))
    return totals[0] if len(totals) == 1 else torch.stack(totals).sum()


def total_of(tensor: Tensor) -> float:
    """The sum of this rank's elements, taken on the host, since not every device has float64."""
    return torch_internals.local(tensor).detach().cpu().double().sum().item()


def widest_float(device: torch.device) -> torch.dtype:
    if device.type in ("cpu", "cuda"):
        return torch.float64
    if device.type in ("mps", "xpu"):  # some of Intel's cards can hold a float64, and not compute with it
        return torch.float32
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


@torch.no_grad()
def partial_norms(tensors: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """For each tensor, this rank's part of its norm to the power of ``order``, or of its largest magnitude."""
    wide = widest_float(device)
    packing = Packing(tensors, _SMALL, on_host_only=True)
    unpacked = {index: tensors[index] for index in packing.large}
    unpacked |= {index: _stored_magnitudes(tensors[index], order) for index in packing.unusual}
    found = _norms({index: values for index, values in unpacked.items() if values.numel()}, order)
    if packing.groups:
        norms = torch.zeros(len(tensors), dtype=wide, device=device)
        rows = [_row_norms(matrix, order) for _, matrix in packing.matrices(tensors)]
        rows += [single.to(rows[0]).view(1) for single in found.values()]
        norms[[index for group in packing.groups for index in group] + list(found)] = torch.cat(rows).to(device, wide)
    else:  # an index tensor would have to be uploaded
        if empty := unpacked.keys() - found.keys():
            found |= dict.fromkeys(empty, torch.zeros((), dtype=wide, device=device))
        is_uniform = len({(single.device, single.dtype) for single in found.values()}) == 1
        ordered = [found[index] if is_uniform else found[index].to(device, wide) for index in range(len(tensors))]
        norms = (torch.stack(ordered) if ordered else torch.zeros(0, device=device)).to(device, wide)
    return norms if order in (1, math.inf) else norms**order


def combine_norms(parts: Tensor, order: float) -> Tensor:
    return parts.max() if order == math.inf and len(parts) else parts.sum()


def _stored_magnitudes(whole: Tensor, order: float) -> Tensor:
    """Of a tensor that is not plain, weighted so that the mean over the ranks counts each shard once."""
    whole = torch_internals.summed_over_ranks(whole)
    tensor = torch_internals.local(whole)
    if tensor.is_sparse or tensor.is_complex():
        tensor = (tensor.coalesce().values() if tensor.is_sparse else tensor).abs()
    floats = [values if is_plain(values) else values.as_subclass(Tensor) for values in floats_in(tensor)]
    if len(floats) != 1:
        return torch.cat([values.flatten().float() for values in floats]) if floats else torch.zeros(0)
    if order != math.inf and (shards := torch_internals.shard_count(whole)) > 1 and floats[0].numel():
        return _norms({0: floats[0]}, order)[0] * shards ** (1 / order)
    return floats[0]


def _norms(tensors: dict[int, Tensor], order: float) -> dict[int, Tensor]:
    found = {index: _host_norm(tensor, order) for index, tensor in tensors.items() if tensor.is_cpu}
    alike: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for index, tensor in tensors.items():
        if not tensor.is_cpu:
            alike[tensor.device, tensor.dtype][index] = tensor
    for (device, dtype), group in alike.items():
        # Only the fused kernel widens as it reads. The others widen 16 bits to 32, and would copy for anything more.
        wide = widest_float(device) if order in (1, 2) else torch.promote_types(dtype, torch.float32)
        norms = torch_internals.foreach_norm(list(group.values()), order, None if order == math.inf else wide)
        found.update(zip(group, norms, strict=True))
    return found


def _host_norm(tensor: Tensor, order: float) -> Tensor:
    """A CPU's float32 norm loses digits over many elements, and its float64 norm is slow. So rows are summed first."""
    if order == math.inf:
        return torch.stack(tensor.aminmax()).abs().max().double()
    rows = tensor.reshape(len(tensor) if tensor.dim() > 1 else 1, -1)
    if tensor.dtype == torch.float32 and rows.shape[1] <= _SMALL:
        parts = torch.linalg.vector_norm(rows, order, 1)
        if 1e-15 < parts.max().item() < math.inf:
            rows = parts
    return _row_norms(rows.reshape(1, -1), order)[0]


def _row_norms(rows: Tensor, order: float) -> Tensor:
    return rows.abs().amax(1).double() if order == math.inf else torch.linalg.vector_norm(rows.double(), order, 1)
