"""Forms that give the elements at an edge their value and no slope, and leave every other element's bits alone.

Each returns ``None`` for a call that it has nothing to do with, which then runs as it was written.
"""

import math

import torch
from torch import Tensor

from lightning_nanwatch.diagnosis.forms.invocation import Invocation, is_real
from lightning_nanwatch.diagnosis.forms.repair import Repair

ROOTS = frozenset({"sqrt", "pow"})
ARCS = frozenset({"acos", "asin", "atanh"})


def root(call: Invocation, repair: Repair) -> Tensor | None:
    """A root or fractional power of 0, or of what rounding took below 0."""
    exponent = call.argument(1, "exponent") if call.op == "pow" else 0.5
    is_whole = not isinstance(exponent, Tensor) and (isinstance(exponent, complex) or exponent % 1 == 0)
    if not call.takes_reals or call.is_reflected or is_whole:
        return None
    x = call.x.detach()
    at_edge = (x <= 0) & (x >= -repair.slack)
    if isinstance(exponent, Tensor):
        at_edge = at_edge & (exponent % 1 != 0)
    return _beside(call, at_edge, 1.0, x.clamp_min(0))


def arc(call: Invocation, repair: Repair) -> Tensor | None:
    """At 1 or -1, or just past. ``atanh`` has its poles there, and gets the nearest number inside."""
    if not call.takes_reals:
        return None
    x = call.x.detach()
    edge = 1 - torch.finfo(x.dtype).eps / 2 if call.op == "atanh" else 1.0
    return _beside(call, (x.abs() >= 1) & (x.abs() - 1 <= repair.slack), 0.0, x.clamp(-edge, edge))


def spread(call: Invocation, repair: Repair) -> Tensor | None:
    """A norm or a deviation that is 0, or whose square is. Torch guards only their first derivatives."""
    if not call.takes_reals or not call.x.numel() or not call.x.dim():
        return None
    x, dim = call.x, call.argument(1 if call.op == "std" else 2, "dim", "axis")
    named = () if dim is None or isinstance(dim, bool) else dim
    given = [named] if isinstance(named, int) else list(named)
    dims = [each % x.dim() for each in given] or list(range(x.dim()))
    with torch.no_grad():
        there = call()
        flat = there <= math.sqrt(torch.finfo(torch.promote_types(there.dtype, torch.float32)).tiny)
    uneven = torch.ones_like(x)
    uneven.narrow(max(dims, key=x.size), 0, 1).fill_(2)
    kept_shape = [1 if each in dims else size for each, size in enumerate(x.shape)]
    return torch.where(flat, there, call(torch.where(flat.reshape(kept_shape), uneven, x)))


def origin(call: Invocation, repair: Repair) -> Tensor | None:
    """``atan2`` or ``hypot`` at the origin, or so near that the square in the derivative underflows."""
    if len(call.tensors) != 2 or not all(map(is_real, call.tensors)):
        return None
    with torch.no_grad():
        first, second = call.tensors
        at_origin = first * first + second * second < torch.finfo(torch.result_type(first, second)).tiny
    return _apart(call, at_origin, 1.0)


def discarded(call: Invocation, repair: Repair) -> Tensor | None:
    """Non-finite results stay as they are, so that a step which does use one still fails. They pass no gradient."""
    if not call.tensors or any(each.is_complex() or each.layout != torch.strided for each in call.tensors):
        return None
    with torch.no_grad():
        dead = ~call().isfinite()
        if call.op in ROOTS and call.takes_reals and not call.is_reflected and _has_singular_slope(call):
            dead |= call.x == 0
        elif call.op in ARCS:
            dead |= call.x.abs() == 1
    return _apart(call, dead, 1.5 if call.op == "acosh" else 0.5)


def masked_product(call: Invocation, repair: Repair) -> Tensor | None:
    """What a mask of 0 and 1 multiplies by 0 is 0, whatever it was. The call that made it passes no gradient there."""
    if call.op != "mul":
        return discarded(call, repair)
    if len(call.args) != 2 or len(call.tensors) != 2:
        return None
    one, other = call.args
    return call(_emptied(one, other), _emptied(other, one))


def masked_row(call: Invocation, repair: Repair) -> Tensor | None:
    """A row of nothing but -inf has the weights 0, as it has in torch's fused attention."""
    dim = call.argument(1, "dim", "axis")
    if not call.takes_reals or dim is None:
        return None
    empty = call.x.detach().isneginf().all(dim, keepdim=True)
    result = call(call.x.masked_fill(empty, 0))
    empty = empty.reshape(result.shape) if call.op == "logsumexp" else empty
    return result.masked_fill(empty, 0 if call.op == "softmax" else -math.inf)


def _emptied(values: Tensor, mask: Tensor) -> Tensor:
    if not is_real(values) or mask.requires_grad or mask.is_complex() or mask.layout != torch.strided:
        return values
    is_mask = ((mask == 0) | (mask == 1)).all()
    if mask.is_floating_point():  # nothing but zeros is as likely to be blank data
        is_mask = is_mask & (mask == 1).any()
    return torch.where(is_mask & (mask == 0) & ~values.isfinite(), 0, values) if values.dim() else values


def _has_singular_slope(call: Invocation) -> bool:
    exponent = call.argument(1, "exponent")
    return not isinstance(exponent, int | float) or exponent % 1 != 0


def _beside(call: Invocation, at_edge: Tensor, safe: float, edge: Tensor) -> Tensor:
    with torch.no_grad():
        there = call(edge)
    return torch.where(at_edge, there, call(torch.where(at_edge, safe, call.x)).to(there.dtype))


def _apart(call: Invocation, dead: Tensor, safe: float) -> Tensor:
    with torch.no_grad():
        there = call()

    def harmless(operand: Tensor) -> Tensor:
        # A tensor without dimensions has no say in the result's dtype, and would get one by being broadcast.
        operand = operand if operand.dim() or not operand.is_floating_point() else operand.to(there.dtype)
        return torch.where(dead, operand.new_full((), safe if operand.is_floating_point() else 1), operand)

    return torch.where(dead, there, call.mapped(harmless).to(there.dtype))
