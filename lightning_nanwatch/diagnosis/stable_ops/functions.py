"""Stable replacements for calls of torch functions. Each returns ``None`` for a call that it does not apply to.

Those for the edge of a domain give the elements there their value and a zero gradient, and leave all others' bits
alone. Those for an eps or a square that 16 bits cannot hold compute that call in float32.
"""

import functools
import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

ROOTS = frozenset({"sqrt", "pow"})
ARCS = frozenset({"acos", "asin", "atanh"})
_REFLECTED = frozenset({"__rsub__", "rsub", "__rpow__", "__rdiv__", "__rtruediv__"})
_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__ipow__", "__idiv__", "__itruediv__"})
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
OnError = Callable[[Exception], None]


class Invocation:
    """One call of a torch function as a function mode sees it, which can be made again with other arguments."""

    def __init__(self, func: Callable[..., Any], op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        self.func, self.op, self.args, self.kwargs = func, op, tuple(args), kwargs
        self.x: Any = args[0] if args else None
        self.tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        name = func.__name__
        self.is_reflected = name in _REFLECTED  # the first argument is the right-hand side, as in 1 - x
        self.is_in_place = name in _AUGMENTED or name.endswith("_") and not name.endswith("__")

    def __call__(self, *first: Any) -> Any:
        """The result with these in place of the first arguments."""
        return self.func(*first, *self.args[len(first) :], **self.kwargs)

    def argument(self, position: int, *names: str) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> Any:
        args = [convert(value) if isinstance(value, Tensor) else value for value in self.args]
        kwargs = {name: convert(value) if isinstance(value, Tensor) else value for name, value in self.kwargs.items()}
        return self.func(*args, **kwargs)


def is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout == torch.strided and not x.is_nested


def call_with_mode(mode: TorchFunctionMode, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of torch's Python functions so that ``mode`` sees the calls inside, which it otherwise does not."""
    if not isinstance(func, FunctionType) or any(cls is not Tensor for cls in types):
        return func(*args, **kwargs)
    with mode:
        if redispatch := getattr(torch.overrides, "redispatch_function", None):
            return redispatch(func, types, args, kwargs)
        return _without_override_checks(func)(*args, **kwargs)


@functools.lru_cache(maxsize=64)
def _without_override_checks(func: FunctionType) -> Callable[..., Any]:
    """For releases of torch that cannot redispatch: a copy that does not hand itself to the mode again."""
    names = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    copy = FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


def root(call: Invocation, repair: Repair) -> Tensor | None:
    """A root or fractional power of 0, or of what rounding took below 0."""
    exponent = call.argument(1, "exponent") if call.op == "pow" else 0.5
    is_whole = not isinstance(exponent, Tensor) and (isinstance(exponent, complex) or exponent % 1 == 0)
    if not is_real(call.x) or call.is_reflected or is_whole:
        return None
    x = call.x.detach()
    at_edge = (x <= 0) & (x >= -repair.slack)
    at_edge = at_edge & (exponent % 1 != 0) if isinstance(exponent, Tensor) else at_edge
    return _constant_at_edge(call, at_edge, 1.0, x.clamp_min(0))


def arc(call: Invocation, repair: Repair) -> Tensor | None:
    """At 1 or -1, or just past. ``atanh`` has its poles there, and gets the nearest number inside."""
    if not is_real(call.x):
        return None
    x = call.x.detach()
    edge = 1 - torch.finfo(x.dtype).eps / 2 if call.op == "atanh" else 1.0
    return _constant_at_edge(call, (x.abs() >= 1) & (x.abs() - 1 <= repair.slack), 0.0, x.clamp(-edge, edge))


def _constant_at_edge(call: Invocation, at_edge: Tensor, safe: float, edge: Tensor) -> Tensor:
    with torch.no_grad():
        constant = call(edge)
    return torch.where(at_edge, constant, call(torch.where(at_edge, safe, call.x)).to(constant.dtype))


def norm(call: Invocation, repair: Repair) -> Tensor | None:
    """A norm or a standard deviation that is 0, or whose square is. Torch guards only their first derivatives."""
    x, dim = call.x, call.argument(1 if call.op == "std" else 2, "dim", "axis")
    if not is_real(x) or not x.numel() or not x.dim():
        return None
    given = [] if dim is None or isinstance(dim, bool) else [dim] if isinstance(dim, int) else dim
    dims = [axis % x.dim() for axis in given] or list(range(x.dim()))
    with torch.no_grad():
        constant = call()
        is_zero = constant <= math.sqrt(torch.finfo(torch.promote_types(constant.dtype, torch.float32)).tiny)
    uneven = torch.ones_like(x)
    uneven.narrow(max(dims, key=x.size), 0, 1).fill_(2)
    kept_shape = [1 if axis in dims else size for axis, size in enumerate(x.shape)]
    return torch.where(is_zero, constant, call(torch.where(is_zero.reshape(kept_shape), uneven, x)))


def origin(call: Invocation, repair: Repair) -> Tensor | None:
    """``atan2`` or ``hypot`` at the origin, or so near that the square in the derivative underflows."""
    if len(call.tensors) != 2 or not all(map(is_real, call.tensors)):
        return None
    y, x = (tensor.detach() for tensor in call.tensors)
    return _without_gradient(call, y * y + x * x < torch.finfo(torch.result_type(y, x)).tiny, 1.0)


def discarded(call: Invocation, repair: Repair) -> Tensor | None:
    """Non-finite results stay as they are, so that a step which does use one still fails. They pass no gradient."""
    if not call.tensors or any(tensor.is_complex() or tensor.layout != torch.strided for tensor in call.tensors):
        return None
    is_whole = isinstance(exponent := call.argument(1, "exponent"), int | float) and exponent % 1 == 0
    with torch.no_grad():
        singular = ~call().isfinite()
        if call.op in ARCS:
            singular |= call.x.abs() == 1
        elif call.op in ROOTS and is_real(call.x) and not call.is_reflected and not is_whole:
            singular |= call.x == 0
    return _without_gradient(call, singular, 1.5 if call.op == "acosh" else 0.5)


def _without_gradient(call: Invocation, where: Tensor, safe: float) -> Tensor:
    with torch.no_grad():
        constant = call()

    def harmless(operand: Tensor) -> Tensor:
        # A tensor without dimensions has no say in the result's dtype, and would get one by being broadcast.
        operand = operand if operand.dim() or not operand.is_floating_point() else operand.to(constant.dtype)
        return torch.where(where, operand.new_full((), safe if operand.is_floating_point() else 1), operand)

    return torch.where(where, constant, call.mapped(harmless).to(constant.dtype))


def masked_product(call: Invocation, repair: Repair) -> Tensor | None:
    """What a mask of 0 and 1 multiplies by 0 is 0, whatever it was. The call that made it passes no gradient there."""
    if call.op != "mul":
        return discarded(call, repair)
    return call(_masked(*call.args), _masked(*call.args[::-1])) if len(call.args) == len(call.tensors) == 2 else None


def _masked(values: Tensor, mask: Tensor) -> Tensor:
    if not is_real(values) or mask.requires_grad or mask.is_complex() or mask.layout != torch.strided:
        return values
    is_mask = ((mask == 0) | (mask == 1)).all()
    if mask.is_floating_point():  # nothing but zeros is as likely to be blank data
        is_mask = is_mask & (mask == 1).any()
    return torch.where(is_mask & (mask == 0) & ~values.isfinite(), 0, values) if values.dim() else values


def masked_row(call: Invocation, repair: Repair) -> Tensor | None:
    """A row of nothing but -inf has the weights 0, as it has in torch's fused attention."""
    if not is_real(call.x) or (dim := call.argument(1, "dim", "axis")) is None:
        return None
    empty = call.x.detach().isneginf().all(dim, keepdim=True)
    result = call(call.x.masked_fill(empty, 0))
    empty = empty.reshape(result.shape) if call.op == "logsumexp" else empty
    return result.masked_fill(empty, 0 if call.op == "softmax" else -math.inf)


def widen(call: Invocation, repair: Repair) -> Tensor | None:
    """The result stays float32, and type promotion carries that on."""
    # A line may have other sums and products than the one with the eps or the square.
    has_no_eps = call.op in ("add", "sub") and not any(isinstance(arg, float) for arg in call.args)
    if has_no_eps or call.op == "mul" and len(call.tensors) != 2:
        return None
    is_mixed = any(x.dim() and x.is_floating_point() and x.dtype not in HALF_DTYPES for x in call.tensors)
    return _in_float32(call) if not is_mixed and any(x.dtype in HALF_DTYPES for x in call.tensors) else None


def narrow_again(call: Invocation, repair: Repair) -> Tensor | None:
    """For a model in true 16 bits, whose next layer takes no float32: the call that brings the value back in range."""
    is_widened = any(tensor.dtype == torch.float32 for tensor in call.tensors)
    return _in_float32(call).to(getattr(torch, repair.dtype)) if is_widened else None


def _in_float32(call: Invocation) -> Any:
    with torch.autocast(call.tensors[0].device.type, enabled=False):
        return call.mapped(lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor)
