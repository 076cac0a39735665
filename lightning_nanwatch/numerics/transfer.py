"""Bring many small tensors to the host, for the price of one wait for each device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals

HOST = torch.device("cpu")


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors of any shapes, dtypes and devices, bit for bit. Those that are on the host stay as they are."""
    found = list(tensors)
    away: defaultdict[torch.device, defaultdict[torch.dtype, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, tensor in enumerate(found):
        if not tensor.is_cpu:
            away[tensor.device][tensor.dtype].append(index)
    for by_dtype in away.values():
        dtypes = sorted(by_dtype, key=lambda dtype: -dtype.itemsize)  # so that each begins at a multiple of its size
        vectors = [torch_internals.concatenated([found[index] for index in by_dtype[dtype]]) for dtype in dtypes]
        for dtype, vector in zip(dtypes, _fetched(vectors), strict=True):
            indices = by_dtype[dtype]
            for index, values in zip(indices, vector.split([found[each].numel() for each in indices]), strict=True):
                found[index] = values.view(found[index].shape)
    return found


def _fetched(vectors: list[Tensor]) -> list[Tensor]:
    if len(vectors) == 1:
        return [vectors[0].detach().cpu()]
    joined = torch.cat([each.detach().view(torch.uint8) for each in vectors if each.numel()] or vectors[:1]).cpu()
    parts = joined.split([each.nbytes for each in vectors])
    return [
        part.view(each.dtype) if len(part) else part.to(each.dtype) for part, each in zip(parts, vectors, strict=True)
    ]
