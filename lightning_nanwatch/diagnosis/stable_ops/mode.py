"""Put repairs in force, for a live batch or a replay: a function mode that knows the line from which it is called."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.diagnosis.source_location import op_name, users_frame
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation, OnError, call_with_mode
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.diagnosis.stable_ops.source import ReplacedCall
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.numerics.value_range import non_finite_kind, pieces_of

_RUNS_AUTOGRAD = frozenset({"backward", "grad"})
ROUNDINGS = 16
ATTENTION = "multi_head_attention_forward"  # the fused path would miss a repair inside it


@dataclass
class Trial:
    """What the forms do in a replay, by the key of each repair."""

    replaced: dict[tuple[object, ...], set[ReplacedCall]] = field(default_factory=dict)
    repairs: dict[tuple[object, ...], Repair] = field(default_factory=dict)
    disagrees: set[tuple[object, ...]] = field(default_factory=set)  # changed a finite value by more than rounding

    def compare(self, call: Invocation, new: Tensor, repair: Repair, site: CallSite, frame: FrameType) -> None:
        with torch_internals.no_modes(), torch.no_grad():
            old = call()
            if not all(_agree(old[piece], new[piece], call.op, repair) for piece in pieces_of(old.shape)):
                self.disagrees.add(repair.key)
            tensors = {index: arg for index, arg in enumerate(call.args) if isinstance(arg, Tensor)}
            # Broadcast by an edit, a single number of another dtype would change the dtype of the result.
            fixed = [i for i, x in tensors.items() if not x.dim() and x.is_floating_point() and x.dtype != old.dtype]
            operands = tuple(index for index in tensors if index not in fixed)
            non_finite = tuple(index for index in operands if non_finite_kind(tensors[index]))
            facts = len(call.tensors), call.tensors[0].dtype, call.is_reflected, bool(non_finite_kind(old))
        replaced = ReplacedCall(site, call.op, _end_of_the_call(frame), *facts, operands, non_finite)
        self.replaced.setdefault(repair.key, set()).add(replaced)
        self.repairs[repair.key] = repair


def _agree(old: Tensor, new: Tensor, op: str, repair: Repair) -> bool:
    """Whether what was finite is the same but for rounding, in the result or in a logarithm's argument."""
    tolerance = ROUNDINGS * max(torch.finfo(old.dtype).eps, torch.finfo(getattr(torch, repair.dtype)).eps)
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


class RepairMode(TorchFunctionMode):
    """For one batch. In a ``trial``, each replaced call also runs as it was written, to be compared."""

    def __init__(self, repairs: Sequence[Repair], trial: Trial | None = None, on_error: OnError | None = None) -> None:
        """With ``on_error``, a form that raises gives way to the call as it was written."""
        super().__init__()
        self.on_line: Callable[[FrameType], None] | None = None  # gets the frame of each call from a repair's line
        self._trial, self._on_error = trial, on_error
        self._logs = log_space.LogSpace()
        self._entered: list[contextlib.AbstractContextManager[None]] = []
        self._by_line: dict[tuple[str, int], list[tuple[Repair, CallSite]]] = {}
        self._located_ops = set(_RUNS_AUTOGRAD)  # those for which the line matters; reading it off the stack is slow
        for repair in repairs:
            for site in repair.spots:
                self._by_line.setdefault((site.file, site.line), []).append((repair, site))
                self._located_ops |= {site.op, *_own_ops(repair, site)}
        has_logs = any(FORMS[repair.form].compute is None for repair in repairs)
        self._ops = self._located_ops | (log_space.FOLLOWED if has_logs else set())

    def __enter__(self) -> "RepairMode":
        self._entered.append(shared("fast paths", _fast_paths_kept()))
        self._entered[-1].__enter__()
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._entered.pop().__exit__(None, None, None)

    @torch_internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (op := op_name(getattr(func, "__name__", ""))) not in self._ops:
            return func(*args, **kwargs)
        if op not in self._located_ops and not self._logs.knows(args):
            return func(*args, **kwargs)
        if torch_internals.in_compiled_code() or torch_internals.is_exporting() or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if op in _RUNS_AUTOGRAD:  # a checkpoint's recomputation has to be repaired as its first pass was
            return call_with_mode(self, func, types, args, kwargs)
        frame = users_frame() if op in self._located_ops else None
        if not (here := self.repairs_at(frame)) and not self._logs.knows(args):
            return func(*args, **kwargs)
        if here and frame and self.on_line:
            self.on_line(frame)
        call = Invocation(func, op, args, kwargs)
        for repair, site in here:
            if (result := self._attempt(self._replace, call, repair, site, frame)) is not None:
                return result
        if any(site.op == op and op not in _own_ops(repair, site) for repair, site in here):
            return call_with_mode(self, func, types, args, kwargs)
        result = func(*args, **kwargs)
        is_source = op in log_space.SOURCES and any(FORMS[repair.form].compute is None for repair, _ in here)
        if is_source or op in log_space.FOLLOWED:
            self._attempt(self._logs.note, call, result)
        return result

    def follows(self, args: tuple[Any, ...]) -> bool:
        """Whether one of these may be on its way from a probability to a repaired logarithm."""
        return self._logs.knows(args)

    def repairs_at(self, frame: FrameType | None) -> list[tuple[Repair, CallSite]]:
        return self._by_line.get((frame.f_code.co_filename, frame.f_lineno), []) if frame else []

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            # Checkpointing ends a recomputation with an exception of its own.
            if self._on_error is None or type(error).__module__ == "torch.utils.checkpoint":
                raise
            self._on_error(error)
            return None

    def _replace(self, given: Invocation, repair: Repair, site: CallSite, frame: FrameType) -> Tensor | None:
        compute = FORMS[repair.form].compute
        if given.op not in (FORMS[repair.form].ops or [site.op]):
            return None
        call = given
        if given.is_in_place:
            call = Invocation(getattr(Tensor, given.op), given.op, (given.x.clone(), *given.args[1:]), given.kwargs)
        if compute is functions.widen and site is not repair.spots[0]:
            compute = functions.narrow_again
        result = self._logs.log(call) if compute is None else compute(call, repair)
        if not isinstance(result, Tensor):
            return None
        if self._trial is not None:
            self._trial.compare(call, result, repair, site, frame)
        return given.x.copy_(result) if given.is_in_place else result


def _own_ops(repair: Repair, site: CallSite) -> set[str]:
    """The calls that the form takes itself. Any other that a site names has one of these inside."""
    form = FORMS[repair.form]
    return {*form.ops, *(log_space.SOURCES if form.compute is None else ())} or {site.op}


@contextlib.contextmanager
def _fast_paths_kept() -> Iterator[None]:
    """Under any function mode, torch's transformer layers leave their fused path, and padded positions are not zero.

    Only their own two files get another ``has_torch_function``: dynamo knows the real one by its identity.
    """
    with Patches() as patches:
        for module in (torch.nn.modules.activation, torch.nn.modules.transformer):
            patches.set(module, "torch", _TORCH_VIEW)
        yield


def _has_override(args: Any) -> bool:
    """``has_torch_function``, as it would answer without a repair. TorchScript compiles only the last line."""
    if not torch.jit.is_scripting():
        return _has_another_override(args)
    return False


@torch_internals.never_compiled
def _has_another_override(args: Any) -> bool:
    mode = None if torch.compiler.is_compiling() else torch_internals.innermost_function_mode()
    if not isinstance(mode, RepairMode) or any(site.op == ATTENTION for _, site in mode.repairs_at(users_frame())):
        return has_torch_function(args)
    with torch_internals.without_function_mode(mode):
        return has_torch_function(args)


def _view_of(module: ModuleType, **replaced: Any) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=functools.partial(getattr, module))
    return view


_TORCH_VIEW = _view_of(torch, overrides=_view_of(torch.overrides, has_torch_function=_has_override))
