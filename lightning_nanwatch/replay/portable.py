"""Batches as tensors and primitives, so that a file with one loads with ``weights_only=True``."""

import enum
import sys
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.base.nesting import attributes_of, map_stored, unbroadcast

_PRIMITIVES = (str, bytes, bool, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)
_MOST_DEPTH = 16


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


def decode(value: Any, device: torch.device) -> Any:
    """Objects are rebuilt without running their constructors, and only from modules that are imported already."""
    if isinstance(value, Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if type(value) is not tuple:
        return value
    form, name, items, attributes = value
    if form in ("array", "scalar"):
        array = np.asarray(items)
        return array if form == "array" else array[()]
    cls = _class_named(name)
    if form == "enum":
        return cls[items]
    if issubclass(cls, tuple):
        made: Any = tuple.__new__(cls, [decode(each, device) for each in items])
    else:
        made = cls.__new__(cls)
        for key, each in items if form == "dict" else ():
            made[decode(key, device)] = decode(each, device)
        if form == "items":
            (made.update if isinstance(made, set) else made.extend)(decode(each, device) for each in items)
    for key, each in attributes.items():
        object.__setattr__(made, key, decode(each, device))
    return made


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, type):
        raise ValueError(f"the batch holds a {name}, which the model's module does not import")
    return found
