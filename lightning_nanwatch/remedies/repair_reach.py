"""Keep the repairs' function mode to the part of a training batch that needs it: it slows down every call of torch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import nn
from torch.optim import LBFGS

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.replay.loop import Loop

Intercepting = Callable[[Callable[[nn.Module], bool], Callable[..., Any]], contextlib.AbstractContextManager[None]]
"""Sends the calls of the wanted modules to a function, which makes them."""


class Reach:
    """It watches whole batches until each repaired line has run. From then on the mode is left for the modules in
    which no class has led to such a line, and for whatever follows the backward pass.
    """

    def __init__(self, loop: Loop, intercepting: Intercepting) -> None:
        self._loop, self._intercepting = loop, intercepting
        self._live: tuple[Patches, RepairMode] | None = None
        self._is_forbidden = False
        self.start_afresh(())

    @property
    def is_narrowed(self) -> bool:
        return self._bystanders is not None

    def start_afresh(self, repairs: Sequence[Repair]) -> None:
        self._unseen = {(spot.file, spot.line) for each in repairs for spot in each.spots}
        self._on_the_way: set[type] = set()
        self._bystanders: dict[int, nn.Module] | None = None
        self._passes = self._most_passes = 0

    def forbid(self) -> None:
        """For good: a line has been reached in a way that was not foreseen."""
        self._is_forbidden, self._bystanders = True, None

    def enter(self, mode: RepairMode, patches: Patches) -> None:
        """For a training batch."""
        self._passes, self._live = 0, (patches, patches.enter_context(mode))
        patches.callback(setattr, self, "_live", None)
        if self._bystanders is None:
            mode.on_line = None if self._is_forbidden else self._note
        elif bystanders := self._bystanders:
            patches.enter_context(self._intercepting(lambda each: id(each) in bystanders, functools.partial(_by, mode)))

    def after_backward(self) -> None:
        """A manual step, LBFGS and SAM make further passes."""
        self._passes += 1
        self._most_passes = max(self._most_passes, self._passes)
        may_go_on = self._loop.traits.is_manual or any(isinstance(each, LBFGS) for each in self._loop.optimizers)
        if self._live is not None and self.is_narrowed and self._most_passes == 1 and not may_go_on:
            self._live[0].enter_context(torch_internals.without_function_mode(self._live[1]))

    def step_passed(self) -> None:
        if not self._unseen and self._most_passes and not self.is_narrowed and not self._is_forbidden:
            self._bystanders = {id(each): each for each in self._largest_bystanders(self._loop.module)}

    def _note(self, line: FrameType) -> None:
        self._unseen.discard((line.f_code.co_filename, line.f_lineno))
        frame: FrameType | None = sys._getframe()  # torch's own modules may lie between the line and the call
        while frame is not None:
            if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
                self._on_the_way.add(type(frame.f_locals.get("self")))
            frame = frame.f_back

    def _largest_bystanders(self, module: nn.Module) -> list[nn.Module]:
        """A leaf makes about one call, so leaving the mode for it would gain nothing."""
        is_bystander = not any(type(each) in self._on_the_way for each in module.modules())
        is_called = type(module).forward is not nn.Module.forward and module is not self._loop.module
        if is_bystander and is_called:
            return [module] if any(True for _ in module.children()) else []
        return [each for child in module.children() for each in self._largest_bystanders(child)]


def _by(mode: RepairMode, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if mode.follows(args) else torch_internals.without_function_mode(mode):
        return call(*args, **kwargs)
