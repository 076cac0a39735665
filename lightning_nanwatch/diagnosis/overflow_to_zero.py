"""See an infinity go into a root or a denominator, and so come out as a zero that no check of the step would notice."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.protocols import Outcome
from lightning_nanwatch.diagnosis.source_location import spelling_of, users_frame
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation, is_real, opened

_OPS = frozenset({"sqrt", "rsqrt", "pow", "div", "normalize", "backward", "grad"})
_SMALL_NUMERATOR = 16.0
"""Over more than 65,504 it is next to nothing anyway, as in ``1 / (1 + exp(x))``."""
_LOSS_SHARE = 0.01
_GRADIENT_SHARE = 0.25
_NEGLIGIBLE_SHARE = 1e-3

Sink = tuple[str, str, int]
"""The operator, file and line of a call that swallows an infinity."""


@dataclass(frozen=True)
class Suspicion:
    """What the replays of one step are to do at some such calls."""

    sinks: frozenset[Sink]
    bounds: bool = False
    """Give them float16's largest number in place of the infinity. The true result lies between that one and 0."""
    fails: bool = True
    """Take an infinity there for a symptom."""


class Vanishing(TorchFunctionMode):
    """It reads nothing from the device, and changes nothing unless it is asked for ``bounds``."""

    def __init__(
        self,
        on_call: Callable[[Sink, Tensor, Tensor], None],
        suspicion: Suspicion | None = None,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        """``on_call`` gets each such call, its argument, and whether that has an infinity that matters."""
        super().__init__()
        self._on_call, self._suspicion, self._on_error = on_call, suspicion, on_error

    @torch_internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (op := spelling_of(func)) not in _OPS:
            return func(*args, **kwargs)
        if torch_internals.in_compiled_code() or torch_internals.is_transforming():
            return func(*args, **kwargs)
        bounds = self._suspicion is not None and self._suspicion.bounds
        if op in ("backward", "grad", "normalize"):
            return opened(self, func, types, args, kwargs) if bounds or op == "normalize" else func(*args, **kwargs)
        call = Invocation.of(func, op, args, kwargs)
        position, frame = _swallowed(call), users_frame()
        sink = frame and (op, frame.f_code.co_filename, frame.f_lineno)
        if position is None or not sink or self._suspicion is not None and sink not in self._suspicion.sinks:
            return func(*args, **kwargs)
        if bounds:
            argument, largest = call.args[position], torch.finfo(torch.float16).max
            fill = argument.masked_fill_ if call.is_in_place and not position else argument.masked_fill
            return call(*call.args[:position], fill(argument.isposinf(), largest))
        if call.is_in_place:
            self._look(sink, call, position)
        result = func(*args, **kwargs)
        if not call.is_in_place:  # afterwards, so that a trace has the call that hides the infinity
            self._look(sink, call, position)
        return result

    def _look(self, sink: Sink, call: Invocation, position: int) -> None:
        try:
            with torch_internals.unobserved(), torch.no_grad():
                matters = call.args[position].isposinf()
                if call.op == "div":
                    matters = matters & (abs(call.args[1 - position]) > _SMALL_NUMERATOR)
                is_there = matters.any()
            self._on_call(sink, call.args[position], is_there)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)


def differ(one: Outcome, other: Outcome) -> bool:
    """Whether two finite replays give a loss or a gradient of another size."""
    if not one.finite or not other.finite:
        return False
    losses = zip(one.losses, other.losses, strict=False)
    return any(_apart(a, b, _LOSS_SHARE) for a, b in losses) or _gradients_differ(one.norms, other.norms)


def _gradients_differ(one: Mapping[str, float], other: Mapping[str, float]) -> bool:
    floor = _NEGLIGIBLE_SHARE * max([*one.values(), *other.values()], default=0.0)
    pairs = [(one[name], other[name]) for name in one.keys() & other.keys()]
    return any(max(pair) > floor and _apart(*pair, _GRADIENT_SHARE) for pair in pairs)


def _apart(one: float, other: float, share: float) -> bool:
    return abs(one - other) > share * max(abs(one), abs(other))


def _swallowed(call: Invocation) -> int | None:
    """The position of the argument whose infinity would end as a zero, at once or in a division by the root."""
    position = int(call.op == "div" and not call.is_reflected)
    if len(call.args) <= max(position, call.op == "div") or type(call.args[position]) is not Tensor:
        return None
    exponent = call.argument(1, "exponent") if call.op == "pow" else 0.5
    is_root = isinstance(exponent, float) and abs(exponent) < 1 and not (call.op == "pow" and call.is_reflected)
    return position if is_root and is_real(call.args[position]) and not call.args[position].is_meta else None
