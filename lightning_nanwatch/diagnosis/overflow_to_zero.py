"""See an infinity go into a root or a denominator, and so come out as a zero that no check of the step would notice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.replay_protocol import Outcome
from lightning_nanwatch.diagnosis.source_location import op_name, users_frame
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation, OnError, call_with_mode, is_real

_OPS = frozenset({"sqrt", "rsqrt", "pow", "div", "normalize", "backward", "grad"})
_SMALL_NUMERATOR = 16.0  # over more than 65,504 it is next to nothing anyway, as in 1 / (1 + exp(x))
_LOSS_SHARE = 0.01
_GRADIENT_SHARE = 0.25
_NEGLIGIBLE_SHARE = 1e-3

OpLocation = tuple[str, str, int]  # the operator, file and line of a call
_OnCall = Callable[[OpLocation, Tensor, Tensor], None]  # also its argument, and whether an infinity there matters


@dataclass(frozen=True)
class OverflowProbe:
    """What the replays of one step are to do at the calls that turn an infinity into a zero."""

    locations: frozenset[OpLocation]
    bounds: bool = False  # give them float16's largest number instead; the true result lies between that one and 0
    fails: bool = True  # take an infinity there for a symptom


class OverflowToZeroMode(TorchFunctionMode):
    """It reads nothing from the device, and changes nothing unless a probe asks for ``bounds``."""

    def __init__(self, on_call: _OnCall, probe: OverflowProbe | None = None, on_error: OnError | None = None) -> None:
        super().__init__()
        self._on_call, self._probe, self._on_error = on_call, probe, on_error

    @torch_internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (op := op_name(getattr(func, "__name__", ""))) not in _OPS:
            return func(*args, **kwargs)
        if torch_internals.in_compiled_code() or torch_internals.is_transforming():
            return func(*args, **kwargs)
        bounds = self._probe is not None and self._probe.bounds
        if op == "normalize" or bounds and op in ("backward", "grad"):
            return call_with_mode(self, func, types, args, kwargs)
        call = Invocation(func, op, args, kwargs)
        if op in ("backward", "grad") or (index := _watched_argument(call)) is None or not (frame := users_frame()):
            return func(*args, **kwargs)
        location = op, frame.f_code.co_filename, frame.f_lineno
        if self._probe is not None and location not in self._probe.locations:
            return func(*args, **kwargs)
        if bounds:
            argument = call.args[index]
            fill = argument.masked_fill_ if call.is_in_place and not index else argument.masked_fill
            return call(*call.args[:index], fill(argument.isposinf(), torch.finfo(torch.float16).max))
        # Afterwards if possible, so that a trace has the call that hides the infinity.
        result = None if call.is_in_place else func(*args, **kwargs)
        self._report(location, call, index)
        return func(*args, **kwargs) if call.is_in_place else result

    def _report(self, location: OpLocation, call: Invocation, index: int) -> None:
        try:
            with torch_internals.no_modes(), torch.no_grad():
                matters = call.args[index].isposinf()
                if call.op == "div":
                    matters = matters & (abs(call.args[1 - index]) > _SMALL_NUMERATOR)
                is_there = matters.any()
            self._on_call(location, call.args[index], is_there)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)


def _watched_argument(call: Invocation) -> int | None:
    """The index of the argument whose infinity would end as a zero, at once or in a division by the root."""
    index = int(call.op == "div" and not call.is_reflected)
    if len(call.args) < (2 if call.op == "div" else 1) or type(call.args[index]) is not Tensor:
        return None
    exponent = call.argument(1, "exponent") if call.op == "pow" else 0.5
    is_root = isinstance(exponent, float) and abs(exponent) < 1 and not (call.op == "pow" and call.is_reflected)
    return index if is_root and is_real(call.args[index]) and not call.args[index].is_meta else None


def outcomes_differ(one: Outcome, other: Outcome) -> bool:
    """Whether two finite replays give a loss or a gradient of another size."""
    floor = _NEGLIGIBLE_SHARE * max([*one.norms.values(), *other.norms.values()], default=0.0)
    norms = [(one.norms[name], other.norms[name]) for name in one.norms.keys() & other.norms.keys()]
    pairs = [(a, b, _GRADIENT_SHARE) for a, b in norms if max(a, b) > floor]
    pairs += [(a, b, _LOSS_SHARE) for a, b in zip(one.losses, other.losses, strict=False)]
    return one.finite and other.finite and any(abs(a - b) > share * max(abs(a), abs(b)) for a, b, share in pairs)
