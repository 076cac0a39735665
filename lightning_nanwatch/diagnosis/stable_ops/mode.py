"""Put repairs in force, for a live batch or a replay: a function mode that knows the line from which it is called.

Keep torch's transformer layers on their fused path while a function mode of ours is active.

They leave it under any mode, and then give other bits, and values at padded positions where they gave zeros.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import activation, transformer
from torch.overrides import TorchFunctionMode, has_torch_function

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.diagnosis.source_location import spelling_of, users_frame
from lightning_nanwatch.diagnosis.stable_ops import functions, log_space
from lightning_nanwatch.diagnosis.stable_ops.functions import Invocation, opened
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.diagnosis.stable_ops.trial import Trial


@contextlib.contextmanager
def kept_by(has_override: Callable[[Any], bool]) -> Iterator[None]:
    """The layers ask ``has_override`` in place of ``has_torch_function``.

    Only their own two files get another ``torch``. Dynamo knows the real function by its identity, and remembers it.
    """
    with Patches() as patches:
        for module in (activation, transformer):
            patches.set(module, "torch", _torch_with(has_override))
        yield


@functools.cache
def _torch_with(has_override: Callable[[Any], bool]) -> types.ModuleType:
    return _view_of(torch, overrides=_view_of(torch.overrides, has_torch_function=has_override))


def _view_of(module: types.ModuleType, **replaced: Any) -> types.ModuleType:
    view = types.ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=functools.partial(getattr, module))
    return view


_RUNS_AUTOGRAD = frozenset({"backward", "grad"})


class Repairing(TorchFunctionMode):
    """For one batch. In a ``trial``, each replaced call also runs as it was written, to be compared."""

    def __init__(
        self,
        repairs: Sequence[Repair],
        trial: Trial | None = None,
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        """With ``on_error``, a form that raises gives way to the call as it was written."""
        super().__init__()
        self.on_line: Callable[[FrameType], None] | None = None
        """Is given the frame of each call that comes from a repair's line."""
        self._trial, self._on_error, self._logs = trial, on_error, log_space.LogSpace()
        self._at: dict[tuple[str, int], list[tuple[Repair, CallSite]]] = {}
        self._entries: list[contextlib.ExitStack] = []
        self._ops = set(_RUNS_AUTOGRAD)
        for repair in repairs:
            for spot in repair.spots:
                self._at.setdefault((spot.file, spot.line), []).append((repair, spot))
                self._ops |= {spot.op, *FORMS[repair.form].ops}
        self._placed = frozenset(self._ops)
        """The operators for which the line matters. Reading it off the stack is what costs."""
        if any(FORMS[repair.form].compute is None for repair in repairs):
            self._placed |= log_space.SOURCES
            self._ops |= log_space.FOLLOWED | log_space.SOURCES

    def __enter__(self) -> "Repairing":
        self._entries.append(entry := contextlib.ExitStack())
        entry.enter_context(shared("fast paths", kept_by(_has_override)))
        return super().__enter__()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        self._entries.pop().close()

    @torch_internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (op := spelling_of(func)) not in self._ops:
            return func(*args, **kwargs)
        if op not in self._placed and not self._logs.knows(args):
            return func(*args, **kwargs)
        if torch_internals.in_compiled_code() or torch_internals.is_recording() or kwargs.get("out") is not None:
            return func(*args, **kwargs)
        if op in _RUNS_AUTOGRAD:  # a checkpoint's recomputation has to be repaired as its first pass was
            return opened(self, func, types, args, kwargs)
        frame = users_frame() if op in self._placed else None
        here = self._at.get((frame.f_code.co_filename, frame.f_lineno), []) if frame else []
        if not here and not self._logs.knows(args):
            return func(*args, **kwargs)
        if here and frame and self.on_line:
            self.on_line(frame)
        call = Invocation.of(func, op, args, kwargs)
        for repair, spot in here:
            if frame and (result := self._attempt(self._replaced, call, repair, spot, frame)) is not None:
                return result
        if any(spot.op == op and op not in _own_ops(repair, spot) for repair, spot in here):
            return opened(self, func, types, args, kwargs)
        result = func(*args, **kwargs)
        if op in log_space.SOURCES and any(FORMS[repair.form].compute is None for repair, _ in here):
            self._attempt(self._logs.begin, call, result)
        elif op in log_space.FOLLOWED:
            self._attempt(self._logs.follow, call, result)
        return result

    def follows(self, args: tuple[Any, ...]) -> bool:
        """Whether one of these may be on its way from a probability to a repaired logarithm."""
        return self._logs.knows(args)

    def repairs_attention_here(self) -> bool:
        """Whether the running line has a repair inside ``nn.MultiheadAttention``, which the fused path would miss."""
        frame = users_frame()
        here = self._at.get((frame.f_code.co_filename, frame.f_lineno), []) if frame else []
        return any(spot.op == "multi_head_attention_forward" for _, spot in here)

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            # Checkpointing ends a recomputation with an exception of its own.
            if self._on_error is None or type(error).__module__ == "torch.utils.checkpoint":
                raise
            self._on_error(error)
            return None

    def _replaced(self, given: Invocation, repair: Repair, spot: CallSite, frame: FrameType) -> Tensor | None:
        form, is_first = FORMS[repair.form], spot is repair.spots[0]
        if given.op not in _own_ops(repair, spot) or given.op in log_space.SOURCES and form.compute is None:
            return None
        call = given.out_of_place() if given.is_in_place else given
        if form.compute is None:
            result = self._logs.log(given) if not given.is_in_place else None
        elif form.compute is functions.widen and not is_first:
            result = functions.narrow_again(call, repair)
        else:
            result = form.compute(call, repair)
        if not isinstance(result, Tensor):
            return None
        if self._trial is not None:
            self._trial.note(call, result, repair, spot, frame)
        return given.x.copy_(result) if given.is_in_place else result


def _has_override(args: Any) -> bool:
    """``has_torch_function``, as it would answer without a repair. TorchScript compiles only the last line."""
    if not torch.jit.is_scripting():
        return _has_another_override(args)
    return False


@torch_internals.never_compiled
def _has_another_override(args: Any) -> bool:
    mode = None if torch.compiler.is_compiling() else torch_internals.innermost_function_mode()
    if not isinstance(mode, Repairing) or mode.repairs_attention_here():
        return has_torch_function(args)
    with torch_internals.without_function_mode(mode):
        return has_torch_function(args)


def _own_ops(repair: Repair, spot: CallSite) -> frozenset[str]:
    """The calls that the form takes itself. Any other that a spot names has one of these inside."""
    form = FORMS[repair.form]
    return (form.ops | log_space.SOURCES if form.compute is None else form.ops) or frozenset({spot.op})
