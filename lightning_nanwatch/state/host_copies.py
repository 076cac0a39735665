"""Copies of tensors in host memory. A frozen weight is copied once, however many snapshots hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, unexpanded
from lightning_nanwatch.diagnosis.journal import overwrite
from lightning_nanwatch.numerics.sampling import sample
from lightning_nanwatch.numerics.transfer import to_host
from lightning_nanwatch.state.staging import Staging
from lightning_nanwatch.state.undo_point import SMALL

_MOST_SUMS = 1024


@dataclass(frozen=True, eq=False)
class HostCopy:
    """Of this rank's part of one tensor. A quantised tensor is copied as its codes and scales."""

    parts: tuple[Tensor, ...]
    mark: bytes | None = None
    """For a frozen weight, its ``marks_of`` at the time."""

    @classmethod
    def of(cls, tensor: Tensor, staging: Staging | None = None, mark: bytes | None = None) -> "HostCopy":
        """Without ``staging`` it waits for the device."""
        copy = staging.copy if staging else lambda part: part.to("cpu", copy=True)
        return cls(tuple(map_stored(part, copy) for part in _memory_of(tensor)), mark)

    def fits(self, tensor: Tensor) -> bool:
        return [each.shape for each in _memory_of(tensor)] == [each.shape for each in self.parts]

    def is_in(self, tensor: Tensor) -> bool:
        return self.fits(tensor) and all(map(same_bits, _memory_of(tensor), self.parts))

    def write_to(self, tensor: Tensor) -> None:
        """In place, so that it takes no memory on the device. An expanded tensor cannot be written, nor have been."""
        for live, old in zip(_memory_of(tensor), self.parts, strict=True):
            if live.layout == torch.strided and (live.is_contiguous() or 0 not in live.stride()):
                overwrite(live, old)


def same_bits(live: Tensor, saved: Tensor) -> bool:
    """In the dtype of ``live``, and on the host. What has no dense values passes."""
    if any(each.layout != torch.strided or each.is_quantized or each.is_meta for each in (live, saved)):
        return True
    if unexpanded(live).shape == unexpanded(saved).shape:
        live, saved = unexpanded(live), unexpanded(saved)
    pair = (each.detach().cpu().to(live.dtype).clone(memory_format=torch.contiguous_format) for each in (live, saved))
    return torch.equal(*(each.view(-1).view(torch.uint8) for each in pair))


def copies_of(tensors: Mapping[str, Tensor], earlier: Mapping[str, HostCopy], staging: Staging) -> dict[str, HostCopy]:
    """The ``earlier`` copies are known to hold still, and are used again."""
    marks, copies = marks_of({name: each for name, each in tensors.items() if name not in earlier}), {}
    lasting = Staging(pinned=False)  # a frozen weight's copy outlives its snapshot, and is made once
    for name, tensor in tensors.items():
        if name in earlier:
            copies[name] = earlier[name]
        elif tensor.layout == torch.strided:
            copies[name] = HostCopy.of(tensor, lasting if name in marks else staging, marks.get(name))
    lasting.wait()
    return copies


def changed_since(tensors: Mapping[str, Tensor], copies: Mapping[str, HostCopy]) -> dict[str, Tensor]:
    """The tensors that have a copy, less the frozen weights that are still as their copy is."""
    copied = {name: each for name, each in tensors.items() if name in copies}
    marks = marks_of({name: each for name, each in copied.items() if copies[name].mark is not None})
    return {name: each for name, each in copied.items() if name not in marks or marks[name] != copies[name].mark}


def is_frozen(tensor: Tensor) -> bool:
    """Whether it is a frozen weight that is large enough to be worth sharing."""
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and is_dense and tensor.numel() > SMALL


def bytes_of(tensor: Tensor) -> int:
    return sum(unexpanded(part).numel() * part.element_size() for part in torch_internals.parts_of(tensor))


def marks_of(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Checksums of the frozen weights' bits. A version counter would miss an average that is kept through ``.data``."""
    frozen = {name: _memory_of(each) for name, each in tensors.items() if is_frozen(each)}
    frozen = {name: parts for name, parts in frozen.items() if all(each.is_contiguous() for each in parts)}
    sums = {name: [each for part in parts for each in _checksums(part)] for name, parts in frozen.items()}
    arrived = iter(to_host([each for own in sums.values() for each in own]))
    forms = {name: repr([(each.shape, each.dtype) for each in parts]).encode() for name, parts in frozen.items()}
    return {name: forms[name] + b"".join(next(arrived).numpy().tobytes() for _ in own) for name, own in sums.items()}


def _checksums(tensor: Tensor) -> list[Tensor]:
    """Sums along both sides, so that values which have changed places show too. They wrap around, and copy nothing."""
    offset = int(tensor.storage_offset()) * tensor.element_size()
    dtype = next(
        each for each in (torch.int32, torch.int16, torch.uint8) if not (tensor.nbytes | offset) % each.itemsize
    )
    if not tensor.numel():
        return []
    bits = tensor.view(-1).view(dtype)
    side = math.gcd(len(bits), _MOST_SUMS)
    return [bits.view(side, -1).sum(1, dtype=dtype), bits.view(-1, side).sum(0, dtype=dtype), sample(bits).clone()]


def _memory_of(tensor: Tensor) -> list[Tensor]:
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return [tensor.detach()]
    with torch_internals.no_function_modes():  # a 4-bit parameter's own ``to`` would quantise it again
        return [each.detach() for each in torch_internals.parts_of(tensor)]
