"""Make single modules compute in float32, while leaving nothing in them that a copy or a file could take along.

Their classes get methods that look the instance up, and that dynamo can trace. Hooks will not do: one would have to
leave the autocast context that another entered, which cannot be compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.process_wide import shared
from lightning_nanwatch.numerics.spans import HALVES

_DEVICE_TYPES: dict[int, str] = {}
"""By the id of each module that computes in float32."""


def widened(tensor: Tensor) -> Tensor:
    is_quantised = getattr(tensor, "quant_state", None) is not None
    return tensor.float() if tensor.dtype in HALVES and not is_quantised else tensor


@contextlib.contextmanager
def in_float32(module: nn.Module, device_type: str) -> Iterator[None]:
    """Calls of the module get float32 arguments, and no autocast."""
    # A lazy module changes its class in its first call.
    classes = filter(None, (type(module), getattr(module, "cls_to_become", None)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared(id(module), _listed(module, device_type)))
        for each in classes:
            stack.enter_context(shared(id(each), _rerouted(each)))
        yield


@contextlib.contextmanager
def _listed(module: nn.Module, device_type: str) -> Iterator[None]:
    _DEVICE_TYPES[id(module)] = device_type
    try:
        yield
    finally:
        del _DEVICE_TYPES[id(module)]


@contextlib.contextmanager
def _rerouted(cls: type) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in torch_internals.CALL_METHODS:
            own = vars(cls).get(name)
            setattr(cls, name, _widening_method(cls, name, own))
            undo.callback(functools.partial(setattr, cls, name, own) if own else functools.partial(delattr, cls, name))
        yield


def _widening_method(cls: Any, name: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An inherited method is looked up each time, since torch.fx replaces it while it traces.
        call = getattr(super(cls, module), name) if own is None else functools.partial(own, module)
        if id(module) not in _DEVICE_TYPES or torch_internals.is_recording():
            return call(*args, **kwargs)
        with torch.autocast(_DEVICE_TYPES[id(module)], enabled=False):
            return call(*map(_widened_argument, args), **{key: _widened_argument(each) for key, each in kwargs.items()})

    return method


def _widened_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return widened(value)
    return apply_to_collection(value, Tensor, widened) if type(value) in (tuple, list, dict) else value
