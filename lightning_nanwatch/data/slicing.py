"""Select samples from a nested batch, and replace a part of one."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from lightning_nanwatch.base.nesting import unbroadcast, unexpanded
from lightning_nanwatch.data.fingerprints import stacked_tensors

_ATOMS = (str, bytes, int, float, complex, type(None), np.generic)
_MOST_ID_DEPTH = 3


class NotSliceable(ValueError):
    """Something in the batch doesn't have one entry for each sample."""


def sliced(batch: Any, size: int, kept: Sequence[int], axes: Sequence[int]) -> Any:
    """Only the samples ``kept`` of ``size``. A tensor is cut along the first of ``axes`` that has that length.

    >>> sliced({"x": torch.arange(3), "name": ["a", "b", "c"]}, 3, [0, 2], [0])
    {'x': tensor([0, 2]), 'name': ['a', 'c']}
    """
    if isinstance(batch, _ATOMS) or (isinstance(batch, Tensor | np.ndarray) and batch.ndim == 0):
        return batch
    if isinstance(batch, Tensor | np.ndarray):
        axis = next(iter(axes_of_length(batch, size, axes)), None)
        if axis is None:
            raise NotSliceable(f"no axis of {tuple(batch.shape)} has {size} entries")
        shape = (*batch.shape[:axis], len(kept), *batch.shape[axis + 1 :])
        stored = unbroadcast(batch) if isinstance(batch, np.ndarray) else unexpanded(batch)
        rows = kept if stored.shape[axis] == size else [0]
        if isinstance(stored, np.ndarray):
            return batch.take(kept, axis) if stored is batch else np.broadcast_to(stored.take(rows, axis), shape)
        taken = stored.index_select(axis, torch.tensor(rows, dtype=torch.long, device=stored.device))
        return taken if stored is batch else taken.expand(shape)
    if _is_column(batch) and len(batch) == size:
        return type(batch)(batch[at] for at in kept)
    children = _children(batch)
    if children is None or isinstance(batch, PackedSequence):
        raise NotSliceable(f"a {type(batch).__name__} can't be cut")
    return _with_children(batch, {key: sliced(child, size, kept, axes) for key, child in children.items()})


def axes_of_length(tensor: Tensor | np.ndarray, size: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in axes if axis < tensor.ndim and tensor.shape[axis] == size]


def leading_length(batch: Any) -> int | None:
    """The length of the first tensor or list of strings, which is the batch size after ``default_collate``."""
    if (isinstance(batch, Tensor) and batch.ndim) or _is_column(batch):
        return len(batch)
    lengths = (leading_length(child) for child in (_children(batch) or {}).values())
    return next((length for length in lengths if length is not None), None)


def common_length(batch: Any) -> int | None:
    """The length of the first axis, if all of a batch's tensors agree on it.

    >>> common_length([torch.ones(3, 2), torch.ones(3)]), common_length([torch.ones(3, 2), torch.ones(2)])
    (3, None)
    """
    lengths = {tensor.size(0) for tensor in stacked_tensors(batch) if tensor.ndim and not tensor.is_nested}
    return lengths.pop() if len(lengths) == 1 else None


def field_named(batch: Any, key: str | int, depth: int = 0) -> Any:
    """The item or attribute ``key``, also in a nested part of the batch. A number is a position at the top."""
    if isinstance(batch, (*_ATOMS, Tensor, np.ndarray)) or depth > _MOST_ID_DEPTH:
        return None
    children = _children(batch) or {}
    if key in children or isinstance(key, int):
        return children.get(key)
    if not isinstance(batch, Mapping) and not callable(found := getattr(batch, key, None)) and found is not None:
        return found
    nested = (field_named(child, key, depth + 1) for child in children.values())
    return next((found for found in nested if found is not None), None)


def part_at(batch: Any, keys: Sequence[Any]) -> Any:
    for key in keys:
        batch = batch[key]
    return batch


def with_part(batch: Any, keys: Sequence[Any], part: Any) -> Any:
    """A shallow copy with ``part`` at ``keys``."""
    if not keys:
        return part
    return _with_children(batch, {keys[0]: with_part(batch[keys[0]], keys[1:], part)})


def _is_column(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > 0 and all(isinstance(item, _ATOMS) for item in value)


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _with_children(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        items = [changed.get(at, item) for at, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    # Only these are known to give a shallow copy a table of its own.
    if isinstance(value, dict | UserDict):
        other = copy.copy(value)
        other.update(changed)
        return other
    if isinstance(value, Mapping):
        return type(value)({**value, **changed})  # type: ignore[call-arg]
    other = copy.copy(value)
    for name, child in changed.items():
        object.__setattr__(other, name, child)
    return other
