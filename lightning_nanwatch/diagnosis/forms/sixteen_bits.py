"""The form for an eps or a square that 16 bits cannot hold: that call computes in float32."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.diagnosis.forms.invocation import Invocation
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.numerics.spans import HALVES


def widen(call: Invocation, repair: Repair) -> Tensor | None:
    """The result stays float32, and type promotion carries that on."""
    floats = [each for each in call.tensors if each.is_floating_point()]
    if not floats or any(each.dtype not in HALVES for each in floats if each.dim()) or not _holds_the_risk(call):
        return None
    return _in_float32(call) if any(each.dtype in HALVES for each in floats) else None


def narrow_again(call: Invocation, repair: Repair) -> Tensor | None:
    """For a model in true 16 bits, whose next layer takes no float32: the call that brings the value back in range."""
    if not any(each.dtype == torch.float32 for each in call.tensors):
        return None
    return _in_float32(call).to(repair.narrow)


def _holds_the_risk(call: Invocation) -> bool:
    """A line may have other sums and products than the one with the eps or the square."""
    if call.op in ("add", "sub"):
        return any(isinstance(each, float) for each in call.args)
    return call.op != "mul" or len(call.tensors) == 2


def _in_float32(call: Invocation) -> Any:
    with torch.autocast(call.tensors[0].device.type, enabled=False):
        return call.mapped(lambda each: each.float() if each.dtype in HALVES else each)
