"""Copies of tensors in host memory, for snapshots.

They go into pinned memory on a stream of their own, so that the accelerator does not stall. A frozen weight is copied
once, however many snapshots hold it.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, unexpanded
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.layer_statistics import sample
from lightning_nanwatch.state.undo_point import SMALL
from lightning_nanwatch.state.write_journal import overwrite

_BLOCK_BYTES = 256 * 2**20
"""Torch rounds each pinned allocation up to a power of two, so tensors are packed into blocks of such a size."""
_ALIGNMENT = 256
_MOST_SUMS = 1024


class Staging:
    """The host memory of one snapshot, and the copies into it. ``reuse`` gives the same memory to a later snapshot."""

    def __init__(self, *, pinned: bool) -> None:
        self._pinned = pinned
        self._blocks: list[Tensor] = []
        self._used: list[int] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._in_flight: list[Tensor] = []
        """The sources of the copies on side streams, whose memory must not be given to another tensor meanwhile."""
        self._devices: set[torch.device] = set()
        """Those that may still be writing to the blocks."""

    def reserve(self, size: int) -> None:
        """Pinning takes far longer than copying, and holds up the device's driver. So it is done before training."""
        while (missing := size - sum(map(len, self._blocks))) > 0:
            self._add_block(min(missing, _BLOCK_BYTES))

    def reuse(self) -> None:
        self.wait()
        self._used = [0] * len(self._blocks)

    def copy(self, tensor: Tensor) -> Tensor:
        """Its values are there after ``wait``. The device runs the copy before whatever is queued later."""
        if tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor.to("cpu", copy=True)
        # With the source's own strides, as for channels_last, the device needs no temporary.
        strides = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        memory = self._allocate(tensor.nbytes).view(tensor.dtype)
        target = memory.view(tensor.shape) if strides is None else memory.as_strided(tensor.shape, strides)
        self._devices.add(tensor.device)
        return target.copy_(tensor, non_blocking=True)

    @contextlib.contextmanager
    def on_side_streams(self, sources: list[Tensor]) -> Iterator[None]:
        """Copies that are made inside overlap the work that follows. Nothing may write to them before ``join``."""
        self._in_flight += sources
        with contextlib.ExitStack() as stack:
            for device in {source.device for source in sources if source.is_cuda}:
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device)
                self._streams[device].wait_stream(torch.cuda.current_stream(device))
                stack.enter_context(torch.cuda.stream(self._streams[device]))
            yield

    def join(self) -> None:
        """Whatever is queued from now on runs after the copies. The host does not wait."""
        for device, stream in self._streams.items():
            torch.cuda.current_stream(device).wait_stream(stream)
        self._in_flight.clear()

    def wait(self) -> None:
        """Before the host reads the copies."""
        self.join()
        while self._devices:
            device = self._devices.pop()
            synchronize = torch.get_device_module(device).synchronize
            synchronize(*([] if device.type == "mps" else [device]))

    def _allocate(self, size: int) -> Tensor:
        index = next((at for at, block in enumerate(self._blocks) if self._used[at] + size <= len(block)), None)
        if index is None:
            index = len(self._blocks)
            self._add_block(size)
        start = self._used[index]
        self._used[index] = start + size + -size % _ALIGNMENT
        return self._blocks[index][start : start + size]

    def _add_block(self, size: int) -> None:
        size = 1 << (size - 1).bit_length() if self._pinned else size
        self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned))
        self._used.append(0)


@dataclass(frozen=True, eq=False)
class HostCopy:
    """Of this rank's part of one tensor. A quantised tensor is copied as its codes and scales."""

    parts: tuple[Tensor, ...]
    checksum: bytes | None = None
    """For a frozen weight, its ``checksums_of`` at the time."""

    @classmethod
    def of(cls, tensor: Tensor, staging: Staging | None = None, checksum: bytes | None = None) -> "HostCopy":
        """Without ``staging`` it waits for the device."""
        copy = staging.copy if staging else lambda part: part.to("cpu", copy=True)
        return cls(tuple(map_stored(part, copy) for part in _memory_of(tensor)), checksum)

    def fits(self, tensor: Tensor) -> bool:
        return [part.shape for part in _memory_of(tensor)] == [part.shape for part in self.parts]

    def equals(self, tensor: Tensor) -> bool:
        return self.fits(tensor) and all(map(same_bits, _memory_of(tensor), self.parts))

    def write_to(self, tensor: Tensor) -> None:
        """In place, so that it takes no memory on the device. An expanded tensor cannot be written, nor have been."""
        for live, old in zip(_memory_of(tensor), self.parts, strict=True):
            if live.layout == torch.strided and (live.is_contiguous() or 0 not in live.stride()):
                overwrite(live, old)


def same_bits(live: Tensor, saved: Tensor) -> bool:
    """In the dtype of ``live``, and on the host. What has no dense values passes."""
    if any(side.layout != torch.strided or side.is_quantized or side.is_meta for side in (live, saved)):
        return True
    if unexpanded(live).shape == unexpanded(saved).shape:
        live, saved = unexpanded(live), unexpanded(saved)
    pair = (side.detach().cpu().to(live.dtype).clone(memory_format=torch.contiguous_format) for side in (live, saved))
    return torch.equal(*(side.view(-1).view(torch.uint8) for side in pair))


def copies_of(tensors: Mapping[str, Tensor], earlier: Mapping[str, HostCopy], staging: Staging) -> dict[str, HostCopy]:
    """The ``earlier`` copies are known to hold still, and are used again."""
    checksums = checksums_of({name: tensor for name, tensor in tensors.items() if name not in earlier})
    copies = {}
    lasting = Staging(pinned=False)  # a frozen weight's copy outlives its snapshot, and is made once
    for name, tensor in tensors.items():
        if name in earlier:
            copies[name] = earlier[name]
        elif tensor.layout == torch.strided:
            copies[name] = HostCopy.of(tensor, lasting if name in checksums else staging, checksums.get(name))
    lasting.wait()
    return copies


def changed_since(tensors: Mapping[str, Tensor], copies: Mapping[str, HostCopy]) -> dict[str, Tensor]:
    """The tensors that have a copy, less the frozen weights that are still as their copy is."""
    copied = [name for name in tensors if name in copies]
    now = checksums_of({name: tensors[name] for name in copied if copies[name].checksum is not None})
    return {name: tensors[name] for name in copied if name not in now or now[name] != copies[name].checksum}


def is_frozen(tensor: Tensor) -> bool:
    """Whether it is a frozen weight that is large enough to be worth sharing."""
    is_dense = tensor.layout == torch.strided and not tensor.is_meta
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad and is_dense and tensor.numel() > SMALL


def bytes_of(tensor: Tensor) -> int:
    return sum(unexpanded(part).numel() * part.element_size() for part in torch_internals.parts_of(tensor))


def checksums_of(tensors: Mapping[str, Tensor]) -> dict[str, bytes]:
    """Of the frozen weights' bits. A version counter would miss an average that is kept through ``.data``."""
    frozen = {name: _memory_of(tensor) for name, tensor in tensors.items() if is_frozen(tensor)}
    frozen = {name: parts for name, parts in frozen.items() if all(part.is_contiguous() for part in parts)}
    sums = {name: [total for part in parts for total in _partial_sums(part)] for name, parts in frozen.items()}
    on_host = iter(to_host([total for totals in sums.values() for total in totals]))
    layouts = {name: repr([(part.shape, part.dtype) for part in parts]).encode() for name, parts in frozen.items()}
    return {name: layouts[name] + b"".join(next(on_host).numpy().tobytes() for _ in sums[name]) for name in sums}


def _partial_sums(tensor: Tensor) -> list[Tensor]:
    """Sums along both sides, so that values which have changed places show too. They wrap around, and copy nothing."""
    if not tensor.numel():
        return []
    alignment = tensor.nbytes | int(tensor.storage_offset()) * tensor.element_size()
    dtype = next(dtype for dtype in (torch.int32, torch.int16, torch.uint8) if not alignment % dtype.itemsize)
    bits = tensor.view(-1).view(dtype)
    side = math.gcd(len(bits), _MOST_SUMS)
    return [bits.view(side, -1).sum(1, dtype=dtype), bits.view(-1, side).sum(0, dtype=dtype), sample(bits).clone()]


def _memory_of(tensor: Tensor) -> list[Tensor]:
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return [tensor.detach()]
    with torch_internals.no_function_modes():  # a 4-bit parameter's own ``to`` would quantise it again
        return [part.detach() for part in torch_internals.parts_of(tensor)]
