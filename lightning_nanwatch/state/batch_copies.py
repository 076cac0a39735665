"""Copy each batch before its step can change it, within a limit, and without what all batches share."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import copy_nested, stored_bytes

MOST_BYTES = 256 * 2**20
"""For the copies of one step's batches together."""
_WORTH_SHARING = 2**16
_LONG = 1024
_SAMPLED = 64


@dataclass(frozen=True)
class BatchCopy:
    batch: Any
    copied_bytes: int = 0
    borrowed: tuple[tuple[Any, object], ...] = ()
    """The parts that are the batch's own, each with a mark of its content."""
    is_over_limit: bool = False
    """Whether some of those are borrowed for lack of room, so that keeping this would keep the batch alive."""

    def is_intact(self) -> bool:
        return all(_mark(part) == mark for part, mark in self.borrowed)

    def fresh(self, convert: Callable[[Tensor], Tensor] | None = None, *, whole: bool = False) -> Any:
        """Another copy, for a step to change. Only a ``whole`` one may be edited beforehand."""
        borrowed = {id(part) for part, _ in self.borrowed if not (isinstance(part, Tensor) and (whole or convert))}
        return copy_nested(self.batch, convert, (lambda value: id(value) in borrowed) if borrowed else None)


class BatchCopier:
    def __init__(self) -> None:
        self._last: dict[int, tuple[Callable[[], Any], object]] = {}
        """The large parts of the batch before, by id, with their marks."""

    def copy(self, batch: Any, room: int) -> BatchCopy:
        seen, borrowed, copied, over = {}, [], 0, False

        def shares(value: Any) -> bool:
            nonlocal copied, over
            size = stored_bytes(value) if isinstance(value, Tensor | np.ndarray) else 0
            if size < _WORTH_SHARING and not (isinstance(value, list | tuple | dict) and len(value) > _LONG):
                copied += size
                return False
            find, mark = seen[id(value)] = (weakref.ref(value) if size else lambda: value), _mark(value)
            earlier = self._last.get(id(value))
            if earlier is None or earlier[0]() is not value or earlier[1] != mark:
                if copied + size <= room:
                    copied += size
                    return False
                over = True
            borrowed.append((value, mark))
            return True

        made = copy_nested(batch, shares=shares)
        self._last = seen
        return BatchCopy(made, copied, tuple(borrowed), over)


def _mark(part: Any) -> object:
    """It differs once the part has been refilled, as a loader's reused buffer is."""
    if isinstance(part, Tensor):
        return torch_internals.version(part)
    if isinstance(part, np.ndarray):
        return part.flat[:: max(part.size // _SAMPLED, 1)].tobytes()
    return len(part), id(next(iter(part.values() if isinstance(part, dict) else part), None))
