"""Take the logarithm of a probability or an exponential without going through it.

The call that made the value is usually on another line than its ``log``, with an index or a sum in between. So each
tensor that descends from it has a twin, which can compute its logarithm from the logits.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation, is_real
from lightning_nanwatch.numerics.value_range import HALVES

SOURCES = frozenset({"softmax", "sigmoid", "exp", "tanh"})
BASES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}
"""The logarithms, with what the natural one is divided by."""
CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "type", "type_as"})
MOVES = frozenset(
    {"index", "gather", "index_select", "masked_select", "take_along_dim", "select", "narrow", "diagonal"}
    | {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "expand"}
    | {"expand_as", "repeat", "contiguous", "clone", "detach"}
)
"""They choose or arrange the elements of their first argument."""
FOLLOWED = MOVES | CASTS | {"add", "sub", "mul", "div", "sum", "mean", "prod", "pow", "square"}

Lazy = Callable[[], Tensor | None]


@dataclass(frozen=True)
class Twin:
    """How to compute the logarithm of a tensor, and that of 1 less it, where there is a way."""

    log: Lazy | None
    complement: Lazy | None = None
    squared: "Twin | None" = None


class LogSpace:
    """The twins of one batch. Each goes when its tensor does."""

    def __init__(self) -> None:
        self._twins = WeakIdKeyDictionary()

    @torch_internals.never_compiled
    def knows(self, args: tuple[Any, ...]) -> bool:
        """Whether one of a call's operands has a twin."""
        return bool(self._twins) and any(isinstance(each, Tensor) and each in self._twins for each in args[:2])

    def begin(self, call: Invocation, result: Any) -> None:
        """``call`` is one of ``SOURCES``."""
        if call.takes_reals and not call.is_in_place:
            self._keep(result, _of_source(call))

    def follow(self, call: Invocation, result: Any) -> None:
        """``call`` is one of ``FOLLOWED``."""
        twins = [self._twin_of(each) for each in call.args[:2]]
        if any(twins) and not call.is_in_place and result is not call.args[0]:
            self._keep(result, _derived(call, twins))

    def log(self, call: Invocation) -> Tensor | None:
        """``call`` is one of ``BASES``. ``None`` if its argument has no twin."""
        twin = self._twin_of(call.x)
        value = twin.log() if twin and twin.log else None
        # Reentrant checkpointing gives its outputs a history that the twin knows nothing of.
        if value is None or torch.is_grad_enabled() and call.x.requires_grad and not value.requires_grad:
            return None
        value = torch.logaddexp(value, value.new_zeros(())) if call.op == "log1p" else value
        value = value if BASES[call.op] == 1 else value / BASES[call.op]
        return value.to(call(call.x.new_ones(())).dtype)

    def _keep(self, result: Any, twin: Twin | None) -> None:
        if twin is not None and is_real(result):
            self._twins[result] = twin, torch_internals.version(result)

    def _twin_of(self, value: Any) -> Twin | None:
        twin, version = self._twins.get(value, (None, 0)) if isinstance(value, Tensor) else (None, 0)
        return twin if twin is not None and torch_internals.version(value) == version else None


def _lazy(compute: Callable[..., Tensor], *parts: Lazy | None) -> Lazy | None:
    """``compute`` of the parts' values, in the gradient mode that holds now."""
    needed, grad_enabled = [part for part in parts if part is not None], torch.is_grad_enabled()

    def evaluate() -> Tensor | None:
        values = [part() for part in needed]
        with torch.set_grad_enabled(grad_enabled and torch.is_grad_enabled()):
            return None if any(value is None for value in values) else compute(*values)

    return evaluate if len(needed) == len(parts) else None


def _unchanged(tensor: Tensor) -> Lazy:
    """The tensor in at least 32 bits, unless it has been written to since."""
    version = torch_internals.version(tensor)
    return lambda: None if torch_internals.version(tensor) != version else _wide(tensor)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES or not tensor.is_floating_point() else tensor


def _of_source(call: Invocation) -> Twin | None:
    x, dim = _unchanged(call.x), call.argument(1, "dim", "axis")
    if call.op == "exp":
        return Twin(_lazy(torch.clone, x), _lazy(lambda it: it.expm1().neg().log(), x))
    if call.op == "sigmoid":
        return Twin(_lazy(F.logsigmoid, x), _lazy(lambda it: F.logsigmoid(-it), x))
    if call.op == "tanh":
        slope = _lazy(lambda it: math.log(4) + F.logsigmoid(2 * it) + F.logsigmoid(-2 * it), x)
        return Twin(None, None, squared=Twin(None, slope))
    if dim is None:
        return None
    return Twin(_lazy(lambda it: it.log_softmax(dim), x), _lazy(lambda it: _log_of_the_others(it, dim), x))


def _log_of_the_others(logits: Tensor, dim: int) -> Tensor:
    """``log(1 - softmax)``. Only the largest probability of a row can be near 1."""
    log_p = logits.log_softmax(dim)
    is_top = torch.zeros_like(log_p, dtype=torch.bool).scatter(dim, log_p.argmax(dim, keepdim=True), True)
    others = log_p.masked_fill(is_top, -math.inf)
    return torch.where(is_top, others.logsumexp(dim, keepdim=True), others.exp().neg().log1p())


def _derived(call: Invocation, twins: list[Twin | None]) -> Twin | None:
    first = twins[0]
    if call.op in ("add", "sub", "mul", "div"):
        return _of_arithmetic(call, twins) if len(call.args) == 2 and not call.kwargs else None
    if first is None:
        return None
    if call.op in CASTS:
        return first if not any(each.device != call.x.device for each in call.tensors) else None
    if call.op in MOVES:
        func, rest, kwargs = call.func, call.args[1:], call.kwargs  # not the call, which would keep its tensor alive
        log, complement = (_lazy(lambda it: func(it, *rest, **kwargs), each) for each in (first.log, first.complement))
        return Twin(log, complement)
    if call.op in ("sum", "mean", "prod"):
        return _of_sum(call, first)
    exponent = 2 if call.op == "square" else call.argument(1, "exponent")
    if call.is_reflected or not isinstance(exponent, int | float):
        return None
    return first.squared if first.squared and exponent == 2 else Twin(_lazy(lambda it: it * exponent, first.log))


def _of_sum(call: Invocation, twin: Twin) -> Twin:
    dim, keepdim = call.argument(1, "dim", "axis"), bool(call.argument(2, "keepdim", "keepdims"))
    dims, is_mean = tuple(range(call.x.dim())) if dim is None else dim, call.op == "mean"

    if call.op == "prod":
        return Twin(_lazy(lambda logs: logs.sum(dims, keepdim), twin.log))

    def total(logs: Tensor) -> Tensor:
        summed = logs.logsumexp(dims, keepdim)
        return summed - math.log(logs.numel() / summed.numel()) if is_mean and logs.numel() else summed

    return Twin(_lazy(total, twin.log))


def _of_arithmetic(call: Invocation, twins: list[Twin | None]) -> Twin | None:
    sides = list(zip(call.args, twins, strict=True))
    (left, left_twin), (right, right_twin) = sides[::-1] if call.is_reflected else sides
    if call.op == "sub":
        is_one = isinstance(left, int | float) and left == 1
        return Twin(right_twin.complement, right_twin.log) if is_one and right_twin else None
    if call.op == "mul" and left is right and left_twin and left_twin.squared:
        return left_twin.squared
    logs = [twin.log if twin else _log_of_constant(value) for value, twin in ((left, left_twin), (right, right_twin))]
    in_log_space: dict[str, Any] = {"add": _log_of_total, "mul": torch.add}
    return Twin(_lazy(in_log_space.get(call.op, torch.sub), *logs))


def _log_of_total(one: Tensor, other: Tensor) -> Tensor:
    like = one if one.dim() >= other.dim() else other
    return torch.logaddexp(one.to(like), other.to(like))


def _log_of_constant(value: Any) -> Lazy | None:
    """Of a positive number, or of weights. Only those that need no gradient may be 0, as a mask is."""
    if isinstance(value, int | float):
        return (lambda: torch.tensor(math.log(value), dtype=torch.float64)) if value > 0 else None
    if not isinstance(value, Tensor) or value.is_complex():
        return None
    weights, is_unfit = _unchanged(value), torch.le if value.requires_grad else torch.lt
    return lambda: None if (it := weights()) is None or bool(is_unfit(it, 0).any()) else it.log()
