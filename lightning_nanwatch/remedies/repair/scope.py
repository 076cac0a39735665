"""Keep the repairs' function mode to the part of a training batch that needs it: it slows down every call of torch."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import LBFGS

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.replay.loop import Loop


class RepairScope:
    """It watches whole batches until each repaired line has run. From then on the mode is left for the modules in
    which no class has led to such a line, and for whatever follows the backward pass.
    """

    def __init__(self, loop: Loop, repairs: Sequence[Repair]) -> None:
        self._loop = loop
        self._running: tuple[Patches, RepairMode] | None = None
        self._may_narrow = True
        self.reset(repairs)

    @property
    def is_narrowed(self) -> bool:
        return self._unaffected is not None

    def reset(self, repairs: Sequence[Repair]) -> None:
        self._unseen = {(site.file, site.line) for repair in repairs for site in repair.spots}
        self._on_the_way: set[type] = set()
        self._unaffected: dict[int, nn.Module] | None = None
        self._passes = self._most_passes = 0

    def never_narrow(self) -> None:
        """A line has been reached in a way that was not foreseen."""
        self._may_narrow, self._unaffected = False, None

    def begin_batch(self, mode: RepairMode, patches: Patches) -> None:
        def without_the_mode(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with contextlib.nullcontext() if mode.follows(args) else torch_internals.without_function_mode(mode):
                return call(*args, **kwargs)

        self._passes, self._running = 0, (patches, mode)
        patches.callback(setattr, self, "_running", None)
        if self._unaffected is None:
            mode.on_line = self._note if self._may_narrow else None
        elif unaffected := self._unaffected:
            patches.enter_context(intercepting(lambda module: id(module) in unaffected, without_the_mode))

    def after_backward(self) -> None:
        """A manual step, LBFGS and SAM make further passes."""
        self._passes += 1
        self._most_passes = max(self._most_passes, self._passes)
        may_go_on = self._loop.traits.is_manual or any(isinstance(optim, LBFGS) for optim in self._loop.optimizers)
        if self._running is not None and self.is_narrowed and self._most_passes == 1 and not may_go_on:
            patches, mode = self._running
            patches.enter_context(torch_internals.without_function_mode(mode))

    def step_passed(self) -> None:
        if not self._unseen and self._most_passes and not self.is_narrowed and self._may_narrow:
            self._unaffected = {id(module): module for module in self._largest_unaffected(self._loop.module)}

    def _note(self, line: FrameType) -> None:
        self._unseen.discard((line.f_code.co_filename, line.f_lineno))
        for frame, _ in traceback.walk_stack(sys._getframe()):  # torch's modules may lie between the line and the call
            if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
                self._on_the_way.add(type(frame.f_locals.get("self")))

    def _largest_unaffected(self, module: nn.Module) -> list[nn.Module]:
        """A leaf makes about one call, so leaving the mode for it would gain nothing."""
        is_unaffected = self._on_the_way.isdisjoint(map(type, module.modules()))
        is_called = type(module).forward is not nn.Module.forward and module is not self._loop.module
        if is_unaffected and is_called:
            return [module] if list(module.children()) else []
        return [found for child in module.children() for found in self._largest_unaffected(child)]
