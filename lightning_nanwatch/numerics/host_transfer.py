"""Bring many small tensors to the host, for the price of one wait for each device."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

HOST = torch.device("cpu")


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors of any shapes, dtypes and devices, bit for bit. Those that are on the host stay as they are."""
    found = list(tensors)
    on_devices: dict[torch.device, dict[torch.dtype, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, tensor in enumerate(found):
        if not tensor.is_cpu:
            on_devices[tensor.device][tensor.dtype].append(index)
    for device, by_dtype in on_devices.items():
        dtypes = sorted(by_dtype, key=lambda dtype: -dtype.itemsize)  # so that each begins at a multiple of its size
        groups = [[found[index].detach().reshape(-1) for index in by_dtype[dtype]] for dtype in dtypes]
        sizes = [sum(flat.nbytes for flat in group) for group in groups]
        joined = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        for group, part in zip(groups, joined.split(sizes), strict=True):
            if len(part):
                torch.cat(group, out=part.view(group[0].dtype))
        for dtype, group, part in zip(dtypes, groups, joined.cpu().split(sizes), strict=True):
            vectors = (part.view(dtype) if len(part) else part.to(dtype)).split([len(flat) for flat in group])
            for index, values in zip(by_dtype[dtype], vectors, strict=True):
                found[index] = values.view(found[index].shape)
    return found
