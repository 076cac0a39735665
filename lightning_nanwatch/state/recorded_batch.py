"""What is kept of a batch, so that its step can be undone and run again.

Each batch is copied before its step can change it, within a limit, and without the parts that all batches share.
"""

import dataclasses
import socket
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import copy_nested, leaves_in, stored_bytes
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.base.rng import RngState
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.state.redraw import Redraw
from lightning_nanwatch.state.undo_point import UndoPoint
from lightning_nanwatch.state.write_journal import is_dense

MOST_BYTES = 256 * 2**20
"""For the copies of one step's batches together."""
ON_DEVICE = 2**20
"""A step's first batch is kept on its accelerator, and so are later ones up to this much in all."""
_WORTH_SHARING = 2**16
_LONG = 1024
_SAMPLED = 64
StepArgs = tuple[Any, ...]
"""A step's arguments after the batch."""


@dataclass(frozen=True)
class BatchPosition:
    """Where in the run a batch stands. It is all that outlives the batch's step."""

    stage: str
    """``"train"``, ``"validate"``, ``"test"``, ``"predict"`` or ``"sanity_check"``."""
    step: int
    epoch: int = 0
    batch_idx: int = 0
    dataloader_idx: int = 0
    batches_ready: int = 0
    """How many training batches of this epoch have begun."""
    is_last_batch: bool = False
    """Of the training epoch."""

    def blank_incident(self, ranks: Ranks, symptom: object, step: int | None = None) -> Incident:
        return Incident(
            step=self.step if step is None else step,
            stage=self.stage,
            rank=ranks.rank,
            ranks=ranks.world_size,
            epoch=self.epoch,
            batch_idx=self.batch_idx,
            dataloader_idx=self.dataloader_idx,
            host=socket.gethostname(),
            device=str(ranks.device),
            symptom=str(symptom),
        )


@dataclass(frozen=True)
class MicroBatch:
    """A batch as it goes into a step."""

    batch: Any
    samples: Any = None
    """Which of the dataset's samples it holds."""
    is_placeholder: bool = False
    """Whether it only replaces one whose samples were all dropped: its loss counts zero, and all else is undone."""
    redraw: Redraw | None = None
    """If it is to run with other random numbers."""


@dataclass  # not frozen, which would slow its construction on every step
class BatchCopy:
    """A batch as it was before its step."""

    kept: Any
    """The copy, of which a part may still be on its way to the host."""
    copied_bytes: int = 0
    borrowed: tuple[tuple[Any, object], ...] = ()
    """The parts that are the batch's own, each with a signature of its content."""
    is_over_limit: bool = False
    """Whether some of those are borrowed for lack of room, so that keeping this would keep the batch alive."""
    devices: Mapping[int, torch.device] | None = None
    """By id, the devices of the tensors that have been moved to the host."""

    @property
    def batch(self) -> Any:
        """To look at. Its tensors may be on the host."""
        for device in set((self.devices or {}).values()):
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        return self.kept

    @property
    def device_bytes(self) -> int:
        return self.copied_bytes if self.devices is None else 0

    def is_intact(self) -> bool:
        return all(_signature(part) == signature for part, signature in self.borrowed)

    def fresh(self, convert: Callable[[Tensor], Tensor] | None = None, *, whole: bool = False) -> Any:
        """Another copy, for a step to change. Only a ``whole`` one may be edited beforehand."""
        borrowed = {id(part) for part, _ in self.borrowed if not (isinstance(part, Tensor) and (whole or convert))}
        shares = (lambda value: id(value) in borrowed) if borrowed else None
        devices = self.devices or {}
        return copy_nested(
            self.batch, convert, shares, lambda original, values: _copy_to(devices.get(id(original)), values)
        )

    def offloaded(self) -> "BatchCopy":
        """It does not wait for a GPU, whose stream puts the transfer before any later write."""
        if self.devices is not None:
            return self
        borrowed = {id(part) for part, _ in self.borrowed}
        moved = {}

        def stays(value: Any) -> bool:
            if isinstance(value, Tensor) and (value.is_cpu or not _is_movable(value)):
                return True
            return id(value) in borrowed or isinstance(value, np.ndarray)

        def move(original: Tensor, values: Tensor) -> Tensor:
            on_host = values.to("cpu", non_blocking=values.is_cuda)
            moved[on_host.untyped_storage().data_ptr()] = original.device
            return on_host

        kept = copy_nested(self.kept, None, stays, move)
        tensors = [leaf for _, leaf in leaves_in(kept, most=None) if _is_movable(leaf)]
        devices = {id(leaf): device for leaf in tensors if (device := moved.get(leaf.untyped_storage().data_ptr()))}
        return dataclasses.replace(self, kept=kept, devices=devices)


@dataclass  # likewise not frozen
class RecordedBatch:
    """A micro-batch, and the state from which it ran."""

    position: BatchPosition
    copy: BatchCopy
    args: StepArgs
    randomness: RngState
    undo_point: UndoPoint
    grad_enabled: bool = True
    inference_mode: bool = False
    samples: Any = None
    is_placeholder: bool = False
    obstacle: str | None = None
    """Why it cannot be run again."""
    batch_id: int | None = None
    """The ``id`` of the batch itself, to which ``undo_point`` may refer."""
    number: int = 0
    """How many training steps this run had begun before the batch's own."""
    outside: UndoPoint | None = None
    """Of the objects outside the model that steps change. They go back for a replay or a retry, but not for a skip."""
    redraw: Redraw | None = None

    def offloaded(self) -> "RecordedBatch":
        """The same, with its batch off the accelerator until it is run again."""
        moved = dataclasses.replace(self, copy=self.copy.offloaded())
        moved.release_batch()
        moved.undo_point.replace_references(id(self.copy.kept), moved.copy.kept)
        return moved

    def release_batch(self) -> None:
        """Once the batch has run, the undo point can refer to its copy instead."""
        if self.batch_id is not None and self.copy.kept is not None:
            self.undo_point.replace_references(self.batch_id, self.copy.kept)

    def again(self, convert: Callable[[Tensor], Tensor] | None = None) -> MicroBatch:
        return MicroBatch(self.copy.fresh(convert), self.samples, self.is_placeholder, self.redraw)

    def rewind(self) -> None:
        self.undo_point.restore()
        if self.outside is not None:
            self.outside.restore()
        self.randomness.restore()


class BatchCopier:
    def __init__(self) -> None:
        self._last: dict[int, tuple[Callable[[], Any], object]] = {}
        """The large parts of the batch before, by id, with their signatures."""

    def copy(self, batch: Any, room: int) -> BatchCopy:
        kind = type(batch)
        tensors = [batch] if kind is Tensor else batch.values() if kind is dict else batch
        if kind in (Tensor, dict, tuple, list) and (size := _bytes_if_simple(tensors)) is not None:
            self._last = {}
            copies = map(Tensor.clone, tensors)
            made = next(copies) if kind is Tensor else kind(zip(batch, copies, strict=True) if kind is dict else copies)
            return BatchCopy(made, size)
        seen: dict[int, tuple[Callable[[], Any], object]] = {}
        borrowed = []
        copied = 0
        over = False

        def shares(value: Any) -> bool:
            nonlocal copied, over
            size = stored_bytes(value) if isinstance(value, Tensor | np.ndarray) else 0
            if size < _WORTH_SHARING and not (isinstance(value, list | tuple | dict) and len(value) > _LONG):
                copied += size
                return False
            signature = _signature(value)
            seen[id(value)] = (weakref.ref(value) if size else lambda: value), signature
            earlier = self._last.get(id(value))
            if earlier is None or earlier[0]() is not value or earlier[1] != signature:
                if copied + size <= room:
                    copied += size
                    return False
                over = True
            borrowed.append((value, signature))
            return True

        made = copy_nested(batch, shares=shares)
        self._last = seen
        return BatchCopy(made, copied, tuple(borrowed), over)


def _is_movable(value: Any) -> bool:
    return is_dense(value) and value.numel() > 0


def _copy_to(device: torch.device | None, values: Tensor) -> Tensor:
    return values.clone() if device is None else values.to(device)


def _bytes_if_simple(batch: Collection[Any]) -> int | None:
    """For the usual batch of a small model, whose step a search would slow: a few small, distinct, dense tensors."""
    total = 0
    for tensor in batch:
        if type(tensor) is not Tensor or tensor.requires_grad or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if not tensor.is_contiguous() or (size := tensor.nbytes) >= _WORTH_SHARING:
            return None
        total += size
    return total if len(set(map(id, batch))) == len(batch) <= _LONG else None


def _signature(part: Any) -> object:
    """It differs once the part has been refilled, as a loader's reused buffer is."""
    if isinstance(part, Tensor):
        return torch_internals.version(part)
    if isinstance(part, np.ndarray):
        return part.flat[:: max(part.size // _SAMPLED, 1)].tobytes()
    return len(part), id(next(iter(part.values() if isinstance(part, dict) else part), None))
