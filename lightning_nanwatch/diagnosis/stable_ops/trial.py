"""What the forms do in a replay: which calls they take, and whether they leave finite values as they were."""

import itertools
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.diagnosis.stable_ops.source import Replaced
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.numerics.value_range import pieces_of, worst_of

_ROUNDINGS = 16


@dataclass
class Trial:
    replaced: dict[tuple[object, ...], set[Replaced]] = field(default_factory=dict)
    """By the key of each repair."""
    disagrees: set[tuple[object, ...]] = field(default_factory=set)
    """The keys of those that changed a finite value by more than rounding."""

    def note(self, call: Invocation, new: Tensor, repair: Repair, spot: CallSite, frame: FrameType) -> None:
        """Run the call as it was written, and compare."""
        with torch_internals.unobserved(), torch.no_grad():
            old = call()
            if not all(_agree(old[piece], new[piece], call.op, repair) for piece in pieces_of(old.shape)):
                self.disagrees.add(repair.key)
            facts = len(call.tensors), call.tensors[0].dtype, call.is_reflected, bool(worst_of(old))
            operands = _tensor_positions(call, old.dtype)
            non_finite = tuple(position for position in operands if worst_of(call.args[position]))
        replaced = Replaced(spot, call.op, _end_of_the_call(frame), *facts, operands, non_finite)
        self.replaced.setdefault(repair.key, set()).add(replaced)


def _tensor_positions(call: Invocation, result: torch.dtype) -> tuple[int, ...]:
    """But for a single number of another dtype: broadcast by an edit, it would change the dtype of the result."""
    tensors = {position: arg for position, arg in enumerate(call.args) if isinstance(arg, Tensor)}
    return tuple(at for at, arg in tensors.items() if arg.dim() or not arg.is_floating_point() or arg.dtype == result)


def _agree(old: Tensor, new: Tensor, op: str, repair: Repair) -> bool:
    """Whether what was finite is the same but for rounding, in the result or in a logarithm's argument."""
    tolerance = _ROUNDINGS * max(torch.finfo(each).eps for each in (old.dtype, repair.narrow))
    old, new = old.cpu().double(), new.cpu().double()
    close = ~old.isfinite() | ((new - old).abs() <= tolerance * old.abs().clamp_min(1))
    if base := log_space.BASES.get(op):
        close |= ((new * base).exp() - (old * base).exp()).abs() <= tolerance
    if FORMS[repair.form].compute is functions.widen:
        close |= old == 0  # what an overflow inside the call has left
    return bool(close.all())


def _end_of_the_call(frame: FrameType) -> tuple[int, int] | None:
    """Its line and column, which Python knows from 3.11 on."""
    positions: Any = getattr(frame.f_code, "co_positions", tuple)()
    _, line, _, column = next(itertools.islice(positions, frame.f_lasti // 2, None), (None,) * 4)
    return None if line is None or column is None else (line, column)
