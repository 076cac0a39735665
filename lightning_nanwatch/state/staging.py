"""Copy tensors from an accelerator to the host without stalling it: into pinned memory, on a stream of their own."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

_BLOCK_BYTES = 256 * 2**20
"""Torch rounds each pinned allocation up to a power of two, so tensors are packed into blocks of such a size."""
_ALIGNMENT = 256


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
        memory = self._take(tensor.nbytes).view(tensor.dtype)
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

    def _take(self, size: int) -> Tensor:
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
