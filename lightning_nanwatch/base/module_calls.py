"""Intercept the calls of modules, without leaving anything in them that could be copied or saved.

Torch's own hooks will not do. A module's hooks are copied and saved with it, and take encoder layers off their fused
path. Global hooks are compiled into other people's graphs, and make ``torch.compile(module)`` warn.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from lightning_nanwatch.base import torch_internals

_LOCK = threading.Lock()
_INTERCEPTORS: list[tuple[Callable[[nn.Module], bool], Callable[..., Any], int]] = []


class _CallOverride:
    """A descriptor on ``nn.Module``, in place of the ``None`` that says that a module has not been compiled."""

    @torch_internals.never_compiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        call = module.__dict__.get(torch_internals.CALL_OVERRIDE)
        if torch_internals.in_compiled_code():
            return call
        for wants, around, thread in tuple(_INTERCEPTORS):
            # An accelerator's backward pass, and so the recomputation of a checkpoint, has a thread of its own.
            if wants(module) and (thread == threading.get_ident() or torch_internals.running_node()):
                call = functools.partial(around, module, call or torch_internals.plain_call(module))
        return call

    if torch_internals.TRACES_DATA_DESCRIPTORS:  # without this, a module that is compiled in place bypasses us

        def __set__(self, module: nn.Module, call: Any) -> None:
            vars(module)[torch_internals.CALL_OVERRIDE] = call


_OVERRIDE = _CallOverride()


@contextlib.contextmanager
def intercepting(wants: Callable[[nn.Module], bool], around: Callable[..., Any]) -> Iterator[None]:
    """This thread's uncompiled calls of the wanted modules go to ``around(module, call, *args, **kwargs)``."""
    interceptor = wants, around, threading.get_ident()
    with _LOCK:
        _INTERCEPTORS.append(interceptor)
        setattr(nn.Module, torch_internals.CALL_OVERRIDE, _OVERRIDE)
    try:
        yield
    finally:
        with _LOCK:
            _INTERCEPTORS.remove(interceptor)
            setattr(nn.Module, torch_internals.CALL_OVERRIDE, _OVERRIDE if _INTERCEPTORS else None)
