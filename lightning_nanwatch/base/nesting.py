"""Find and copy the tensors in a batch, however it is nested."""

import copy
import enum
import json
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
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
_MOST_DEPTH = 12
_MOST_OBJECTS = 2_000

Clone = Callable[[Tensor, Tensor], Tensor]


def tensors_in(value: Any, path: str = "", *, most: int | None = _MOST_OBJECTS) -> Iterator[tuple[str, Tensor]]:
    """Each tensor and float array under ``value``, with the expression that leads to it.

    >>> [path for path, _ in tensors_in({"views": [torch.ones(1)], "id": "a"}, "batch")]
    ['batch["views"][0]']
    """
    for name, leaf in leaves_in(value, path, most=most):
        if isinstance(leaf, Tensor):
            yield name, leaf
        elif isinstance(leaf, np.ndarray) and leaf.dtype in (np.float16, np.float32, np.float64):
            shareable = leaf.flags.writeable and leaf.flags.c_contiguous
            if shareable:
                yield name, torch.from_numpy(leaf)
            else:
                yield name, torch.from_numpy(unbroadcast(leaf).copy()).expand(leaf.shape)


def leaves_in(
    value: Any, path: str = "", *, most: int | None = _MOST_OBJECTS, stop_at: Callable[[Any], bool] | None = None
) -> Iterator[tuple[str, Any]]:
    """Whatever under ``value`` is not looked into: tensors, arrays, numbers, modules, and what ``stop_at`` chooses."""
    seen: set[int] = set()

    def visit(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, _LEAVES) or stop_at is not None and stop_at(value):
            yield path, value
        elif depth < _MOST_DEPTH and id(value) not in seen:
            seen.add(id(value))
            for step, child in _items(value) or _attributes(value):
                if most is None or len(seen) < most or isinstance(child, Tensor):
                    yield from visit(child, path + step, depth + 1)

    return visit(value, path, 0)


def copy_nested(
    value: Any,
    convert: Callable[[Tensor], Tensor] | None = None,
    shares: Callable[[Any], bool] | None = None,
    clone: Clone | None = None,
) -> Any:
    """A copy of ``value`` that a step can change freely, with ``convert`` applied to each copied tensor.

    A tensor, array or container for which ``shares`` is true is taken as it is. ``clone`` makes the copy of a tensor,
    given that tensor and the values that it stores.
    """
    return _Copier(convert, shares, clone).copy(value, 0)


def stored_bytes(value: Tensor | np.ndarray) -> int:
    """What a copy takes. An expanded tensor, or one of overlapping windows, stores less than it shows."""
    if isinstance(value, np.ndarray):
        return unbroadcast(value).nbytes
    stored = unexpanded(value)
    return min(_reach(stored), stored.numel()) * value.element_size()


def unexpanded(tensor: Tensor) -> Tensor:
    """A view in which each expanded dimension has length 1. Most operators would make the whole tensor dense.

    >>> unexpanded(torch.ones(3).expand(100, 3)).shape
    torch.Size([1, 3])
    """
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or tensor.is_contiguous() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """``unexpanded``, for NumPy."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(None) if step else slice(1) for step in array.strides)]


def map_stored(tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """An elementwise ``function`` of the tensor, expanded as the tensor is."""
    stored = unexpanded(tensor)
    return function(tensor) if stored is tensor else function(stored).expand(tensor.shape)


def _reach(tensor: Tensor) -> int:
    """How many elements of the storage lie between the tensor's first and its last."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _copied(tensor: Tensor, convert: Callable[[Tensor], Tensor] | None, clone: Clone | None) -> Tensor:
    def copy_of(values: Tensor) -> Tensor:
        reach = _reach(values)
        overlaps = reach < values.numel()
        stored = values.as_strided((reach,), (1,)) if overlaps else values
        made = stored.clone() if clone is None else clone(tensor, stored)
        if convert is not None:
            made = convert(made)
        return made.as_strided(values.shape, values.stride()) if overlaps else made

    copied = map_stored(tensor.detach(), copy_of)
    return copied.requires_grad_() if tensor.requires_grad else copied


def _copied_array(array: np.ndarray) -> np.ndarray:
    if 0 not in array.strides or not array.size:
        return array.copy()
    return np.broadcast_to(unbroadcast(array).copy(), array.shape)


class _Copier:
    def __init__(
        self, convert: Callable[[Tensor], Tensor] | None, shares: Callable[[Any], bool] | None, clone: Clone | None
    ) -> None:
        self._convert, self._shares, self._clone = convert, shares, clone
        self._copies: dict[int, Any] = {}
        self._objects = 0

    def copy(self, value: Any, depth: int) -> Any:
        if isinstance(value, _ATOMS):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # what a cycle finds
            self._copies[id(value)] = self._make(value, depth + 1)
        return self._copies[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if self._shares is not None and self._shares(value):
            return value
        if isinstance(value, Tensor):
            return _copied(value, self._convert, self._clone)
        if isinstance(value, np.ndarray):
            return _copied_array(value)
        if depth > _MOST_DEPTH:
            return value
        if type(value) in (list, tuple):
            return type(value)([self.copy(item, depth) for item in value])
        if type(value) is dict:
            return {key: self.copy(item, depth) for key, item in value.items()}
        self._objects += 1
        # The copy of an object with a finaliser would close what the original still uses.
        if isinstance(value, _SHARED) or hasattr(value, "__del__") or self._objects > _MOST_OBJECTS:
            return value
        children = _attributes(value) + (_items(value) if isinstance(value, (dict, *_SEQUENCES)) else [])
        if not children and not isinstance(value, (dict, *_SEQUENCES)):
            return value
        # With its children already in the memo, deepcopy rebuilds this one object by the object's own protocol.
        memo = {id(child): self.copy(child, depth) for _, child in children}
        try:
            return copy.deepcopy(value, memo)
        except Exception:
            return value


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f"[{_literal(key)}]", item) for key, item in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", item) for name, item in zip(value._fields, value, strict=False)]
    if isinstance(value, _SEQUENCES):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    return []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    return [(f".{name}", item) for name, item in attributes_of(value).items()]


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object holds in its ``__dict__`` and its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        if "__slots__" not in vars(cls):
            continue
        for name, slot in vars(cls).items():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _literal(key: object) -> str:
    return json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
