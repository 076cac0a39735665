"""Take the logarithm of a probability or an exponential without going through it.

The call that made the value is usually on another line than its ``log``, with an index or a sum in between. So each
tensor that descends from it gets a ``LazyLog``, which can compute its logarithm from the logits.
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
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

SOURCES = frozenset({"softmax", "sigmoid", "exp", "expm1", "tanh"})
BASES = {"log": 1.0, "log1p": 1.0, "log2": math.log(2), "log10": math.log(10)}  # what the natural log is divided by
CASTS = frozenset({"to", "float", "double", "half", "bfloat16", "type", "type_as"})
MOVES = {"index", "gather", "index_select", "masked_select", "take_along_dim", "select", "narrow", "diagonal"}
MOVES |= {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "t"}
MOVES |= {"expand", "expand_as", "repeat", "contiguous", "clone", "detach"}
FOLLOWED = CASTS | MOVES | {"add", "sub", "mul", "div", "sum", "mean", "prod", "pow", "square", "neg"}
BELOW_ZERO = -1e-7
"""Stands in for a log-probability of exactly 0, which is what float32 has left of one about this near to it."""

Lazy = Callable[[], Tensor | None]


@dataclass(frozen=True)
class LazyLog:
    """How to compute ``log(x)`` and ``log(1 - x)``, where there is a way, and the same for ``x**2`` and ``-x``."""

    log: Lazy | None
    complement: Lazy | None = None
    squared: "LazyLog | None" = None
    negated: "LazyLog | None" = None


class LogSpace:
    """The lazy logarithms of one batch. Each goes when its tensor does."""

    def __init__(self) -> None:
        self._logs = WeakIdKeyDictionary()

    @torch_internals.never_compiled
    def knows(self, args: tuple[Any, ...]) -> bool:
        return bool(self._logs) and any(isinstance(arg, Tensor) and arg in self._logs for arg in args[:2])

    def note(self, call: Invocation, result: Any) -> None:
        """``call`` is one of ``SOURCES`` or ``FOLLOWED``."""
        if call.is_in_place or result is call.x or not is_real(result):
            return
        lazy = _of_source(call) if call.op in SOURCES else _derived(call, list(map(self._get, call.args[:2])))
        if lazy is not None:
            self._logs[result] = lazy, torch_internals.version(result)

    def log(self, call: Invocation) -> Tensor | None:
        """``call`` is one of ``BASES``. ``None`` if its argument is not known."""
        lazy = self._get(call.x)
        is_complement = call.op == "log1p" and lazy is not None and lazy.negated is not None
        compute = lazy and (lazy.negated.complement if is_complement and lazy.negated else lazy.log)
        value = compute() if compute else None
        # Reentrant checkpointing gives its outputs a history that the lazy logarithm knows nothing of.
        if value is None or torch.is_grad_enabled() and call.x.requires_grad and not value.requires_grad:
            return None
        value = torch.logaddexp(value, value.new_zeros(())) if call.op == "log1p" and not is_complement else value
        value = value if BASES[call.op] == 1 else value / BASES[call.op]
        return value.to(call(call.x.new_ones(())).dtype)

    def _get(self, value: Any) -> LazyLog | None:
        lazy, version = self._logs.get(value, (None, 0)) if isinstance(value, Tensor) else (None, 0)
        return lazy if lazy is not None and torch_internals.version(value) == version else None


def _lazy(compute: Callable[..., Tensor], *parts: Lazy | None) -> Lazy | None:
    """``compute`` of the parts' values, in the gradient mode that holds now."""
    grad_enabled = torch.is_grad_enabled()

    def evaluate() -> Tensor | None:
        values = [part() for part in parts if part]
        with torch.set_grad_enabled(grad_enabled and torch.is_grad_enabled()):
            return None if any(value is None for value in values) else compute(*values)

    return evaluate if all(parts) else None


def _unchanged(tensor: Tensor) -> Lazy:
    """The tensor in at least 32 bits, unless it has been written to since."""
    version = torch_internals.version(tensor)
    is_narrow = tensor.dtype in HALF_DTYPES or not tensor.is_floating_point()
    return lambda: None if torch_internals.version(tensor) != version else tensor.float() if is_narrow else tensor


def _of_source(call: Invocation) -> LazyLog | None:
    dim = call.argument(1, "dim", "axis")
    if not is_real(call.x) or call.op == "softmax" and dim is None:
        return None
    logits = _unchanged(call.x)
    if call.op == "exp":
        return LazyLog(_lazy(torch.clone, logits), _lazy(_log1mexp, logits))
    if call.op == "expm1":
        return LazyLog(None, negated=LazyLog(_lazy(_log1mexp, logits)))
    if call.op == "sigmoid":
        return LazyLog(_lazy(F.logsigmoid, logits), _lazy(lambda x: F.logsigmoid(-x), logits))
    if call.op == "tanh":
        log_derivative = _lazy(lambda x: math.log(4) + F.logsigmoid(2 * x) + F.logsigmoid(-2 * x), logits)
        return LazyLog(None, squared=LazyLog(None, log_derivative))
    return LazyLog(_lazy(lambda x: x.log_softmax(dim), logits), _lazy(lambda x: _log1m_softmax(x, dim), logits))


def _log1mexp(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, BELOW_ZERO).expm1().neg().log()


def _log1m_softmax(logits: Tensor, dim: int) -> Tensor:
    """Only the largest probability of a row can be near 1."""
    log_p = logits.log_softmax(dim)
    is_top = torch.zeros_like(log_p, dtype=torch.bool).scatter(dim, log_p.argmax(dim, keepdim=True), True)
    others = log_p.masked_fill(is_top, -math.inf)
    return torch.where(is_top, others.logsumexp(dim, keepdim=True), others.exp().neg().log1p())


def _derived(call: Invocation, known: list[LazyLog | None]) -> LazyLog | None:
    if call.op in ("add", "sub", "mul", "div"):
        return _of_arithmetic(call, known) if any(known) and len(call.args) == 2 and not call.kwargs else None
    if not known or (first := known[0]) is None:
        return None
    if call.op == "neg":
        return first.negated or LazyLog(None, negated=first)
    if call.op in CASTS:
        return first if all(tensor.device == call.x.device for tensor in call.tensors) else None
    if call.op in MOVES:
        func, rest, kwargs = call.func, call.args[1:], call.kwargs  # not the call, which would keep its tensor alive
        log, complement = (_lazy(lambda x: func(x, *rest, **kwargs), part) for part in (first.log, first.complement))
        return LazyLog(log, complement)
    if call.op in ("sum", "mean", "prod"):
        dim, keepdim = call.argument(1, "dim", "axis"), bool(call.argument(2, "keepdim", "keepdims"))
        op, dims = call.op, tuple(range(call.x.dim())) if dim is None else dim
        return LazyLog(_lazy(lambda logs: _reduce_logs(op, logs, dims, keepdim), first.log))
    exponent = 2 if call.op == "square" else call.argument(1, "exponent")
    if call.is_reflected or not isinstance(exponent, int | float):
        return None
    return first.squared if first.squared and exponent == 2 else LazyLog(_lazy(lambda x: x * exponent, first.log))


def _reduce_logs(op: str, logs: Tensor, dims: Any, keepdim: bool) -> Tensor:
    total = logs.sum(dims, keepdim) if op == "prod" else logs.logsumexp(dims, keepdim)
    return total - math.log(logs.numel() / total.numel()) if op == "mean" and logs.numel() else total


def _of_arithmetic(call: Invocation, known: list[LazyLog | None]) -> LazyLog | None:
    sides = list(zip(call.args, known, strict=True))[:: -1 if call.is_reflected else 1]
    (left, left_log), (right, right_log) = sides
    if call.op == "sub":
        is_one = isinstance(left, int | float) and left == 1
        return LazyLog(right_log.complement, right_log.log) if is_one and right_log else None
    if call.op == "mul" and left is right and left_log and left_log.squared:
        return left_log.squared
    in_log_space: dict[str, Any] = {"add": _logaddexp, "mul": torch.add, "div": torch.sub}
    return LazyLog(_lazy(in_log_space[call.op], *(lazy.log if lazy else _log_of_constant(x) for x, lazy in sides)))


def _logaddexp(one: Tensor, other: Tensor) -> Tensor:
    like = one if one.dim() >= other.dim() else other
    return torch.logaddexp(one.to(like), other.to(like))


def _log_of_constant(value: Any) -> Lazy | None:
    """Of a positive number, or of weights. Only those that need no gradient may be 0, as a mask is."""
    if isinstance(value, int | float):
        return (lambda: torch.tensor(math.log(value), dtype=torch.float64)) if value > 0 else None
    if not isinstance(value, Tensor) or value.is_complex():
        return None
    weights, is_unfit = _unchanged(value), torch.le if value.requires_grad else torch.lt
    return lambda: None if (x := weights()) is None or bool(is_unfit(x, 0).any()) else x.log()
