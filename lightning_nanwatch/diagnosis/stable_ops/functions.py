"""The form for an eps or a square that 16 bits cannot hold: that call computes in float32.

Forms that give the elements at an edge their value and no slope, and leave every other element's bits alone.

Each returns ``None`` for a call that it has nothing to do with, which then runs as it was written.

One call of a torch function as a function mode sees it, which can be made again with other arguments.
"""

import dataclasses
import functools
import math
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.numerics.value_range import HALVES

_REFLECTED = frozenset({"__rsub__", "rsub", "__rpow__", "__rdiv__", "__rtruediv__"})
_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__ipow__", "__idiv__", "__itruediv__"})
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@dataclass(frozen=True)
class Invocation:
    func: Callable[..., Any]
    op: str
    """As a site spells it."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Callable[..., Any], op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Invocation":
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {name: each for name, each in kwargs.items() if name != "input"}
        return cls(func, op, tuple(args), kwargs)

    def __call__(self, *first: Any) -> Any:
        """The result with these in place of the first arguments."""
        return self.func(*first, *self.args[len(first) :], **self.kwargs)

    @property
    def x(self) -> Tensor:
        return self.args[0]

    @property
    def takes_reals(self) -> bool:
        """Whether the first argument is an ordinary tensor of floats."""
        return bool(self.args) and is_real(self.args[0])

    @property
    def is_reflected(self) -> bool:
        """Whether the first argument is the right-hand side, as in ``1 - x``."""
        return self.func.__name__ in _REFLECTED

    @property
    def is_in_place(self) -> bool:
        name = self.func.__name__
        return name in _AUGMENTED or name.endswith("_") and not name.endswith("__")

    def out_of_place(self) -> "Invocation":
        return dataclasses.replace(self, func=getattr(Tensor, self.op), args=(self.x.clone(), *self.args[1:]))

    def argument(self, position: int, *names: str) -> Any:
        """``None`` if it was not given."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> Any:
        """The result when each tensor among the arguments goes through ``convert``."""

        def converted(value: Any) -> Any:
            return convert(value) if isinstance(value, Tensor) else value

        return self.func(*map(converted, self.args), **{name: converted(each) for name, each in self.kwargs.items()})

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]


def is_real(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not value.is_nested
    )


def opened(mode: TorchFunctionMode, func: Any, kinds: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of torch's Python functions so that ``mode`` sees the calls inside, which it otherwise does not."""
    if not isinstance(func, types.FunctionType) or any(each is not Tensor for each in kinds):
        return func(*args, **kwargs)
    with mode:
        if redispatch := getattr(torch.overrides, "redispatch_function", None):
            return redispatch(func, kinds, args, kwargs)
        return _without_override_checks(func)(*args, **kwargs)


@functools.lru_cache(maxsize=64)
def _without_override_checks(func: types.FunctionType) -> Callable[..., Any]:
    """For releases of torch that cannot redispatch: a copy that does not hand itself to the mode again."""
    names = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    copy = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy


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
