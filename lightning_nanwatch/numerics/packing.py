"""Many small tensors as the rows of a few matrices, since a call for each would cost more than the arithmetic."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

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
