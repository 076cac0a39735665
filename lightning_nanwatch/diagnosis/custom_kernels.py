"""Follow non-finite values through a kernel that the dispatcher never sees, such as one of Triton's.

All that shows of it is the allocation of its result. The function that allocates holds the kernel's inputs.
"""

import sys
import weakref
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor

from lightning_nanwatch.diagnosis.graph import Operand, Value
from lightning_nanwatch.diagnosis.source_location import Site, users_frame

CUSTOM_KERNEL = "custom kernel"
"""The name of such a kernel, as an operator."""
_MOST_CALLERS = 4


@dataclass(frozen=True)
class Allocation:
    site: Site
    phase: str
    derivative_of: Value | None
    operands: tuple[Operand, ...]
    origins: frozenset[int]
    """Those of the non-finite values that the allocating code had at hand."""


Allocations = weakref.WeakKeyDictionary[torch.UntypedStorage, Allocation]


def tensors_at_hand() -> list[Tensor]:
    """The tensors of the user's code that is running, and of its callers within one ``autograd.Function``."""
    frame = users_frame()
    if frame is None or not _was_called_by(frame):
        return []
    frames = [frame]
    while len(frames) <= _MOST_CALLERS and (caller := frames[-1].f_back) and not _is_torchs(caller):
        frames.append(caller)
    outer = frames[-1].f_back
    is_in_a_function = outer is not None and outer.f_globals.get("__name__") == "torch.autograd.function"
    values = [value for each in (frames if is_in_a_function else frames[:1]) for value in each.f_locals.values()]
    values += [item for value in values if type(value) in (list, tuple) for item in value]
    return list({id(value): value for value in values if isinstance(value, Tensor)}.values())


def _was_called_by(user: FrameType) -> bool:
    """And not by a function of torch's, whose kernels are all seen."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not user:
        if (frame.f_globals.get("__name__") or "").startswith(("torch.nn.", "torch.autograd.graph")):
            return False
        frame = frame.f_back
    return True


def _is_torchs(frame: FrameType) -> bool:
    return (frame.f_globals.get("__name__") or "").partition(".")[0] == "torch"
