"""Find and copy the tensors in a batch, however it is nested. Expanded tensors are never made dense."""

import copy
import enum
import json
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)
_CODE = (type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)
_SHARED = (nn.Module, Iterator, Dataset, DataLoader, *_CODE)
_LEAVES = (Tensor, np.ndarray, *_ATOMS, *_SHARED)
_SEQUENCES = (list, tuple, deque)
# A batch may refer to something large, such as its dataset. Beyond these limits objects are shared.
_MAX_DEPTH = 12
_MAX_OBJECTS = 2_000
_Convert = Callable[[Tensor], Tensor] | None
_Clone = Callable[[Tensor, Tensor], Tensor] | None
_Test = Callable[[Any], bool] | None


def tensors_in(value: Any, path: str = "", *, most: int | None = _MAX_OBJECTS) -> Iterator[tuple[str, Tensor]]:
    """Each tensor and float array under ``value``, with the expression that leads to it."""
    for name, leaf in leaves_in(value, path, most=most):
        if isinstance(leaf, Tensor):
            yield name, leaf
        elif isinstance(leaf, np.ndarray) and leaf.dtype in (np.float16, np.float32, np.float64):
            if leaf.flags.writeable and leaf.flags.c_contiguous:
                yield name, torch.from_numpy(leaf)
            else:
                yield name, torch.from_numpy(unbroadcast(leaf).copy()).expand(leaf.shape)


def leaves_in(
    value: Any, path: str = "", *, most: int | None = _MAX_OBJECTS, stop_at: _Test = None
) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays, numbers and modules under ``value``, and whatever ``stop_at`` chooses."""
    seen: set[int] = set()

    def visit(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, _LEAVES) or stop_at is not None and stop_at(value):
            yield path, value
        elif depth < _MAX_DEPTH and id(value) not in seen:
            seen.add(id(value))
            for step, child in _items(value) or [(f".{name}", item) for name, item in attributes_of(value).items()]:
                if most is None or len(seen) < most or isinstance(child, Tensor):
                    yield from visit(child, path + step, depth + 1)

    return visit(value, path, 0)


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return subscripts(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=False)]
    return subscripts(enumerate(value)) if isinstance(value, _SEQUENCES) else []


def subscripts(items: Iterable[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    """With each key as it is written in a path: ``[0]`` or ``["x"]``."""
    return [(f"[{json.dumps(k, ensure_ascii=False) if isinstance(k, str) else repr(k)}]", item) for k, item in items]


def attributes_of(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls):
            slots = [name for name, slot in vars(cls).items() if isinstance(slot, types.MemberDescriptorType)]
            found |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found


def copy_nested(value: Any, convert: _Convert = None, shares: _Test = None, clone: _Clone = None) -> Any:
    """A copy of ``value`` that a step can change freely, with ``convert`` applied to each copied tensor.

    What ``shares`` chooses is not copied. ``clone`` copies a tensor, given that tensor and the values that it stores.
    """
    return _Copier(convert, shares, clone).copy(value, 0)


@dataclass
class _Copier:
    convert: _Convert
    shares: _Test
    clone: _Clone
    copies: dict[int, Any] = field(default_factory=dict)
    objects: int = 0

    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self.copies:
            self.copies[id(value)] = value  # what a cycle finds
            if self.shares is None or not self.shares(value):
                self.copies[id(value)] = self._make(value, depth + 1)
        return self.copies[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if isinstance(value, Tensor):
            return self._copy_tensor(value)
        if isinstance(value, np.ndarray):
            is_broadcast = 0 in value.strides and value.size
            return np.broadcast_to(unbroadcast(value).copy(), value.shape) if is_broadcast else value.copy()
        if depth > _MAX_DEPTH:
            return value
        if type(value) in (list, tuple):
            return type(value)([self.copy(item, depth) for item in value])
        if type(value) is dict:
            return {key: self.copy(item, depth) for key, item in value.items()}
        self.objects += 1
        # The copy of an object with a finaliser would close what the original still uses.
        if isinstance(value, _SHARED) or hasattr(value, "__del__") or self.objects > _MAX_OBJECTS:
            return value
        children = list(attributes_of(value).values())
        if isinstance(value, (dict, *_SEQUENCES)):
            children += [item for _, item in _items(value)]
        elif not children:
            return value
        # With its children already in the memo, deepcopy rebuilds this one object by the object's own protocol.
        memo = {id(child): self.copy(child, depth) for child in children}
        try:
            return copy.deepcopy(value, memo)
        except Exception:
            return value

    def _copy_tensor(self, tensor: Tensor) -> Tensor:
        detached = tensor.detach()
        values = unexpanded(detached)
        extent = _extent(values)
        overlaps = extent < values.numel()
        stored = values.as_strided((extent,), (1,)) if overlaps else values
        made = stored.clone() if self.clone is None else self.clone(tensor, stored)
        made = made if self.convert is None else self.convert(made)
        made = made.as_strided(values.shape, values.stride()) if overlaps else made
        made = made if values is detached else made.expand(tensor.shape)
        return made.requires_grad_() if tensor.requires_grad else made


def stored_bytes(value: Tensor | np.ndarray) -> int:
    """The size of a copy. An expanded tensor, or one of overlapping windows, stores less than it shows."""
    if isinstance(value, np.ndarray):
        return unbroadcast(value).nbytes
    stored = unexpanded(value)
    return min(_extent(stored), stored.numel()) * value.element_size()


def unexpanded(tensor: Tensor) -> Tensor:
    """A view in which each expanded dimension has length 1. Most operators would make the whole tensor dense."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_contiguous() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """``unexpanded``, for NumPy."""
    return array[tuple(slice(None) if step else slice(1) for step in array.strides)] if 0 in array.strides else array


def map_stored(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """An elementwise ``function`` of the tensor, expanded as the tensor is."""
    stored = unexpanded(tensor)
    return function(tensor) if stored is tensor else function(stored).expand(tensor.shape)


def _extent(tensor: Tensor) -> int:
    """How many elements of the storage lie between the tensor's first and its last."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
