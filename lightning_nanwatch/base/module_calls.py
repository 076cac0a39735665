"""Take part in the calls of modules, while leaving nothing in them that a copy or a file could take along.

Torch's own hooks will not do. A module's hooks are copied and saved with it, and take encoder layers off their fused
path. Global hooks are compiled into other people's graphs, and make ``torch.compile(module)`` warn.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from lightning_nanwatch.base import torch_internals

_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class _Interceptor:
    wants: Callable[[nn.Module], bool]
    around: Callable[..., Any]
    thread: int

    def applies_to(self, module: nn.Module) -> bool:
        # An accelerator's backward pass, and so the recomputation of a checkpoint, has a thread of its own.
        return self.wants(module) and (self.thread == threading.get_ident() or bool(torch_internals.running_node()))


class _Switchboard:
    """A descriptor on ``nn.Module``, in place of the ``None`` that says that a module has not been compiled."""

    def __init__(self) -> None:
        self.interceptors: tuple[_Interceptor, ...] = ()

    @torch_internals.never_compiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        call = module.__dict__.get(torch_internals.CALL_OVERRIDE)
        if torch_internals.in_compiled_code():
            return call
        for each in self.interceptors:
            if each.applies_to(module):
                call = functools.partial(each.around, module, call or torch_internals.plain_call(module))
        return call

    if torch_internals.TRACES_DATA_DESCRIPTORS:  # without this, a module that is compiled in place goes past us

        def __set__(self, module: nn.Module, call: Any) -> None:
            vars(module)[torch_internals.CALL_OVERRIDE] = call


_SWITCHBOARD = _Switchboard()


@contextlib.contextmanager
def intercepting(wants: Callable[[nn.Module], bool], around: Callable[..., Any]) -> Iterator[None]:
    """This thread's uncompiled calls of the wanted modules go to ``around(module, call, *args, **kwargs)``."""
    own = _Interceptor(wants, around, threading.get_ident())
    try:
        with _LOCK:
            _install((*_SWITCHBOARD.interceptors, own))
        yield
    finally:
        with _LOCK:
            _install(tuple(each for each in _SWITCHBOARD.interceptors if each is not own))


def _install(interceptors: tuple[_Interceptor, ...]) -> None:
    _SWITCHBOARD.interceptors = interceptors
    setattr(nn.Module, torch_internals.CALL_OVERRIDE, _SWITCHBOARD if interceptors else None)
