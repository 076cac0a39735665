"""Batches as tensors and primitives, so that a file with one loads with ``weights_only=True``."""

import ctypes
import enum
import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.base.nesting import attributes_of, map_stored, unbroadcast

_PRIMITIVES = (str, bytes, bool, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)
_MOST_DEPTH = 16

Convert = Callable[[Tensor, bool], Tensor]


def encode(value: Any, depth: int = 0) -> Any:
    """A leaf stays as it is. Anything else becomes a tuple: its form, its class's name, its items, its attributes."""
    if type(value) in _PRIMITIVES:
        return value
    if isinstance(value, Tensor):
        on_host = map_stored(value.detach(), lambda stored: stored.to("cpu", copy=True))
        return on_host.as_subclass(Tensor).requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray | np.generic):
        stored = np.array(unbroadcast(np.asarray(value)))
        items = torch.from_numpy(stored).expand(value.shape) if value.dtype.kind in "biufc" else value.tolist()
        return "array" if isinstance(value, np.ndarray) else "scalar", None, items, {}
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    if isinstance(value, enum.Enum):
        return "enum", name, value.name, {}
    if depth > _MOST_DEPTH or callable(value) or isinstance(value, nn.Module):
        return None
    attributes = {key: encode(each, depth + 1) for key, each in attributes_of(value).items()}
    if isinstance(value, dict):
        return "dict", name, [(encode(key), encode(each, depth + 1)) for key, each in value.items()], attributes
    if isinstance(value, list | tuple | set | deque):
        return "items", name, [encode(each, depth + 1) for each in value], attributes
    return ("object", name, None, attributes) if attributes else None


def decode(value: Any, device: torch.device, convert: Convert | None = None, is_reached: bool = True) -> Any:
    """Objects are rebuilt from classes that are imported already, and none of their methods runs.

    ``convert`` gets each tensor, and whether Lightning's casts reach it, as in a collection or a dataclass.
    """
    if isinstance(value, Tensor):
        moved = value.detach().to(device, copy=True)
        return (convert(moved, is_reached) if convert else moved).requires_grad_(value.requires_grad)
    if type(value) is not tuple:
        return value
    form, name, items, attributes = value
    if form in ("array", "scalar"):
        array = np.asarray(items.clone() if isinstance(items, Tensor) else items)
        return array if form == "array" else array[()]
    cls = _class_named(name)
    if form == "enum":
        return vars(cls)["_member_map_"][items]
    is_reached &= form != "object" or Mapping in cls.__mro__ or "__dataclass_fields__" in vars(cls)
    if form == "dict":
        items = [(decode(key, device), decode(each, device, convert, is_reached)) for key, each in items]
    else:
        items = [decode(each, device, convert, is_reached) for each in items or ()]
    made = _made(cls, items)
    for key, each in attributes.items():
        slot = inspect.getattr_static(cls, key, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(made, decode(each, device, convert, is_reached))
        else:
            object.__getattribute__(made, "__dict__")[key] = decode(each, device, convert, is_reached)
    return made


def _made(cls: Any, items: list[Any]) -> Any:
    """With the methods of its built-in base class."""
    new = next(found for base in cls.__mro__ if isinstance(found := vars(base).get("__new__"), BuiltinFunctionType))
    made = new(cls, items) if issubclass(cls, tuple) else new(cls)
    if any("__del__" in vars(base) for base in cls.__mro__):
        # Its finaliser would act on whatever the file names. With a reference that nobody holds, it never runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    if issubclass(cls, dict):
        for key, each in items:
            (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(made, _as_key(key), each)
    elif issubclass(cls, set):
        set.update(made, map(_as_key, items))
    elif issubclass(cls, list | deque):
        (list if issubclass(cls, list) else deque).extend(made, items)
    return made


def _as_key(key: Any) -> Any:
    for part in key if isinstance(key, tuple) else ():
        _as_key(part)
    if isinstance(type(key).__hash__, FunctionType) and not isinstance(key, enum.Enum | Tensor):
        raise ValueError(f"the batch has a {type(key).__name__} as a key, which needs its own code to be rebuilt")
    return key


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type):
        raise ValueError(f"the batch holds a {name}, which the model's module does not import")
    return found
