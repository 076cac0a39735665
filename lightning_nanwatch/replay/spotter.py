"""Which records go wrong at a known culprit's line, by a replay that ends there. It is a hint, and not a proof."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.spans import non_finite, real_values, worst_of
from lightning_nanwatch.replay.changes import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.take import Found

AXES = (0, 1)


def spot(replay: Replay, culprit: Incident, at: int) -> dict[int, list[int]]:
    """The positions in this rank's batch ``at``, for each axis along which the records may lie. No collective runs."""
    spotter = _Spotter(culprit, replay.records[at].contents.size)
    others = dict.fromkeys(set(range(len(replay.records))) - {at})
    dataclasses.replace(replay, ranks=replay.ranks.alone()).run(observer=spotter, change=Change(portions=others))
    return spotter.positions


def fails_at_the_line(replay: Replay, culprit: Incident, change: Change) -> bool:
    """Whether the step, so changed, has a non-finite value at the culprit's line on any rank."""
    spotter = _Spotter(culprit, None)
    replay.run(observer=spotter, change=change)
    return any(replay.gather(spotter.has_failed))


class _Spotter(torch_internals.DispatchMode):
    """An ``Observer``. It reads no tensor but those that are made at the culprit's line, or in its backward pass."""

    def __init__(self, culprit: Incident, size: int | None) -> None:
        """Given the ``size`` of the batch, it ends the replay once it has found their positions."""
        super().__init__()
        self.has_failed = False
        self.positions: dict[int, list[int]] = {}
        self._culprit, self._size = culprit, size

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self:
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        pass

    def begin_phase(self, phase: str) -> None:
        pass

    def found(self, tensor: Tensor) -> None:
        pass

    def sending(self, tensors: list[Tensor]) -> None:
        pass

    def received(self, tensors: list[Tensor], parcels: list[Any], kernel: str) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        is_there = "c10d" not in func.namespace and torch_internals.writes_values(func) and self._is_at_the_culprit()
        for tensor in results if is_there and not torch_internals.is_faking() else ():
            if isinstance(tensor, Tensor) and worst_of(tensor):
                self.has_failed = True
                self.positions = _owners(tensor, self._size) if self._size else {}
                if self.positions:
                    raise Found
        return result

    def _is_at_the_culprit(self) -> bool:
        if self._culprit.phase == "backward":
            return torch_internals.running_node() is not None
        line, file = self._culprit.line, self._culprit.file
        return any(at == line and frame.f_code.co_filename == file for frame, at in traceback.walk_stack(None))


def _owners(tensor: Tensor, size: int) -> dict[int, list[int]]:
    """An axis counts if it has some records bad and others not. The first may have tokens or heads folded into it."""
    values = real_values(tensor)
    if values is None:
        return {}
    found = {}
    for axis in AXES:
        if axis < values.dim() and (values.shape[axis] == size or axis == 0 and len(values) % size == 0):
            bad = non_finite(values).movedim(axis, 0).reshape(size, -1).any(1)
            if not bad.all():
                found[axis] = bad.nonzero().flatten().tolist()
    return found
