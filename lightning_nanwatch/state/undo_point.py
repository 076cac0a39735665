"""A copy of what a step may change in the modules: attributes, containers, buffers and generators."""

import contextlib
import dataclasses
import functools
import math
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in, map_stored
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.state.write_journal import overwrite

SMALL = 8192
"""Tensors up to this many elements are copied on every step, all in one call."""
LONG = 1024
"""Of a longer container only the end is remembered, so that appends can be undone."""
_WALKED = 32  # the items of a longer container are not looked into
_DEPTH = 3
_CONTAINERS = (list, dict, deque, set, tuple)
_MUTABLE = (Tensor, *_CONTAINERS, torch.Generator, np.ndarray, types.SimpleNamespace)

_REQUIRES_GRAD = attrgetter("requires_grad")


def is_mutable(value: object) -> bool:
    """Whether ``UndoPoint.add`` has anything to keep for it."""
    if isinstance(value, tuple):
        return any(map(is_mutable, value[:_WALKED]))
    return _is_mutable_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_mutable_type(cls: type) -> bool:
    return issubclass(cls, _MUTABLE) or dataclasses.is_dataclass(cls) and not issubclass(cls, nn.Module)


class UndoPoint:
    """Make one, ``add`` to it, and ``seal`` it. ``restore`` then goes back to that moment, any number of times."""

    def __init__(
        self, tables: list[dict[Any, Any]], copies_large: Callable[[str, Any], bool] | None, loop_tables: int = 0
    ) -> None:
        """Keep the bindings in ``tables``, of which the last ``loop_tables`` are the loop's and not the model's.

        ``copies_large`` chooses among the large tensors and arrays. With ``None``, not even a small one is copied.
        """
        self.tensors: dict[str, Tensor] = {}
        """Every tensor that was added, by name."""
        self.large_versions: dict[str, int] = {}
        """The versions of the large tensors, copied or not."""
        self.uncopied_arrays: dict[str, np.ndarray] = {}
        self._tables = list(tables)
        self._bindings = list(map(dict, tables))
        self._loop_tables = slice(len(tables) - loop_tables, len(tables))
        self._copies_large = copies_large
        self._containers: list[tuple[Any, Any]] = []
        self._tails: list[tuple[Any, int, Any]] = []
        """Each long container, with its length and its last item."""
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._small: dict[tuple[torch.device, torch.dtype], list[tuple[str, Tensor, torch.Size]]] = {}
        self._packed: list[Tensor] = []
        self._large: dict[str, Tensor] = {}
        self._large_arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def of_objects(cls, objects: Iterable[object]) -> "UndoPoint":
        """Of their attributes. Large tensors and arrays are not copied."""
        point = cls([], lambda name, values: False)
        for target in objects:
            point.add_object(target)
        point.seal()
        return point

    def add_container(self, container: Any) -> None:
        """Which items it holds, but not what is inside them."""
        self.add("", container, whole=True, depth=_DEPTH)

    def add_object(self, target: object) -> None:
        self._add_table(attributes := vars(target))
        for key in attributes.keys() - torch_internals.MODULE_BOOKKEEPING:
            self.add(f"{type(target).__name__}@{id(target):x}.{key}", attributes[key], whole=isinstance(target, Metric))

    def add(self, name: str, value: Any, *, whole: bool = False, depth: int = 0) -> None:
        """Keep what is inside ``value``. ``whole`` copies a container however long it is."""
        if isinstance(value, _CONTAINERS):
            if len(value) > LONG and not whole and not isinstance(value, tuple | set):
                self._tails.append((value, len(value), next(reversed(value))))
            elif isinstance(value, dict):
                self._add_table(value)
            elif not isinstance(value, tuple) and (whole or len(value) <= LONG):
                self._containers.append((value, list(value)))
            if 0 < len(value) <= _WALKED and depth < _DEPTH and not isinstance(value, set):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if isinstance(item, _MUTABLE) and isinstance(key, str | int):
                        self.add(f"{name}[{key!r}]", item, whole=whole, depth=depth + 1)
        elif isinstance(value, Tensor):
            self.add_tensors([(name, value)])
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, np.ndarray):
            if not value.flags.writeable or not self._copies_large:
                return
            if value.size <= SMALL:
                self._containers.append((value, value.copy()))
            elif self._copies_large(name, value):
                self._large_arrays[name] = value, value.copy()
                self._containers.append(self._large_arrays[name])
            else:
                self.uncopied_arrays[name] = value
        elif is_mutable(value) and hasattr(value, "__dict__") and depth < _DEPTH:
            self._add_table(vars(value))
            for key, item in vars(value).items():
                self.add(f"{name}.{key}", item, whole=whole, depth=depth + 1)

    def _add_table(self, table: dict[Any, Any]) -> None:
        self._tables.append(table)
        self._bindings.append(dict(table))

    def add_tensors(self, named: Iterable[tuple[str, Any]]) -> None:
        """Anything but a plain, dense tensor is passed over."""
        for name, tensor in named:
            if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
                continue
            if tensor.is_cuda and torch_internals.is_overwritten(tensor):
                continue
            self.tensors[name] = tensor
            if self._copies_large is None or tensor.is_quantized:
                continue
            if tensor.numel() <= SMALL:
                self._small.setdefault((tensor.device, tensor.dtype), []).append((name, tensor, tensor.shape))
                continue
            self.large_versions[name] = torch_internals.version(tensor)
            if self._copies_large(name, tensor):
                self._large[name] = map_stored(tensor.detach(), Tensor.clone)

    def seal(self) -> None:
        """Copy the small tensors. Nothing is added afterwards."""
        for group in self._small.values():
            _, tensors, shapes = zip(*group, strict=True)
            if any(map(_REQUIRES_GRAD, tensors)):
                tensors = tuple(map(Tensor.detach, tensors))
            if len(tensors) == 1:
                self._packed.append(tensors[0].clone())
            elif set(map(len, shapes)) == {1}:  # as a batch norm's statistics, which need no flattening
                self._packed.append(torch.cat(tensors))
            else:
                self._packed.append(torch_internals.concatenated(list(tensors)))

    def replace_references(self, old_id: int, replacement: Any) -> None:
        """The loop refers to each batch, for its size. That must not keep the batch on its device."""
        for bindings in self._bindings[self._loop_tables]:
            bindings.update({key: replacement for key, value in bindings.items() if id(value) == old_id})

    def retake(self) -> "UndoPoint":
        """An undo point, taken now, of everything that restoring this one would overwrite."""
        now = UndoPoint(self._tables, lambda name, tensor: True)
        for container, *_ in self._containers + self._tails:
            now.add_container(container)
        for generator, _ in self._generators:
            now.add("", generator)
        now.add_tensors((name, self.tensors[name]) for name in self.copies())
        now.seal()
        return now

    def copies(self) -> dict[str, Tensor]:
        """The earlier values of the tensors that were copied."""
        found = dict(self._large)
        for group, packed in zip(self._small.values(), self._packed, strict=True):
            pieces = packed.reshape(-1).split([shape.numel() for _, _, shape in group])
            found |= {name: piece.view(shape) for (name, _, shape), piece in zip(group, pieces, strict=True)}
        return found

    def changed_large(self, *, by_content: bool = False) -> set[str]:
        """The large tensors that have been written since."""
        found = {
            name for name, old in self.large_versions.items() if torch_internals.version(self.tensors[name]) != old
        }
        if by_content:
            found |= {name for name, old in self._large.items() if not same_values(self.tensors[name], old)}
        return found

    def changed_arrays(self) -> set[str]:
        """Among the large ones that were copied."""
        return {name for name, (array, old) in self._large_arrays.items() if array.tobytes() != old.tobytes()}

    @contextlib.contextmanager
    def uncopied_arrays_read_only(self) -> Iterator[None]:
        """An array has no version by which a write would show."""
        arrays = [array for array in self.uncopied_arrays.values() if array.flags.writeable]
        for array in arrays:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(arrays, key=lambda array: array.base is not None):  # a view needs a writeable base
                array.flags.writeable = True

    def has_changed(self) -> bool:
        return (
            bool(self.rebound() or self.changed_large())
            or not all(_is_filled_with(container, old) for container, old in self._containers)
            or any(_added(*tail) for tail in self._tails)
            or not all(same_values(self.tensors[name], values) for name, values in self.copies().items())
        )

    def covers(self, target: object) -> bool:
        return any(table is vars(target) for table in self._tables)

    def rebound(self) -> set[int]:
        """The ids of the tables whose bindings have changed since."""
        return {id(table) for table, old in zip(self._tables, self._bindings, strict=True) if _differs(table, old)}

    def lost(self) -> frozenset[str]:
        """The tensors that have changed and cannot be put back."""
        return frozenset(self.changed_large() - self._large.keys())

    def restore(self, *, generators: bool = True) -> None:
        """Put everything back. What has not changed is not written to, since it may be frozen."""
        for table, old in zip(self._tables, self._bindings, strict=True):
            if _differs(table, old):
                refill_table(table, old)
        for container, old in self._containers:
            _refill(container, old)
        for container, length, last in self._tails:
            _shorten(container, len(_added(container, length, last)))
        for name, values in self.copies().items():
            if not same_values(self.tensors[name], values):
                put_back(self.tensors[name], values)
        if generators:
            for generator, state in self._generators:
                generator.set_state(state)

    def restore_non_finite(self) -> None:
        """Put back only what has since taken in a non-finite value."""
        for table, old in zip(self._tables, self._bindings, strict=True):
            for key in [key for key in old if key in table and _gained_non_finite([table[key]], [old[key]])]:
                table[key] = old[key]
        for container, old in self._containers:
            if not isinstance(container, np.ndarray) and _gained_non_finite(container, old):
                _refill(container, old)
        for container, length, last in self._tails:
            if _gained_non_finite(added := _added(container, length, last), []):
                _shorten(container, len(added))
        for name, values in self.copies().items():
            if non_finite_kind(self.tensors[name]) and not non_finite_kind(values):
                put_back(self.tensors[name], values)


def _differs(table: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return len(table) != len(old) or not all(map(is_, table.values(), old.values())) or not all(map(is_, table, old))


def refill_table(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    """In place, since others refer to ``table``."""
    table.clear()
    table.update(content)


def same_values(tensor: Tensor, old: Tensor) -> bool:
    if tensor.is_cuda and torch_internals.is_overwritten(tensor):  # nobody can read it, or write to it
        return True
    if tensor.shape != old.shape or tensor.dtype != old.dtype:
        return False
    old = old.to(tensor.device)
    return torch.equal(tensor, old) or bool(((tensor == old) | (tensor != tensor) & (old != old)).all())


def put_back(tensor: Tensor, old: Tensor) -> None:
    if tensor.shape == old.shape and tensor.dtype == old.dtype and (tensor.is_contiguous() or 0 not in tensor.stride()):
        overwrite(tensor, old)
    else:
        tensor.data = old.to(tensor.device, copy=True)


def _is_filled_with(container: Any, old: Any) -> bool:
    if isinstance(container, np.ndarray):
        return container.tobytes() == old.tobytes()
    return len(container) == len(old) and all(map(is_, container, old))


def _refill(container: Any, old: Any) -> None:
    if _is_filled_with(container, old):
        return
    if isinstance(container, np.ndarray):
        container[...] = old
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old)


def _shorten(container: Any, count: int) -> None:
    for _ in range(count):
        (container.popitem if isinstance(container, dict) else container.pop)()


def _added(container: Any, length: int, last: Any) -> list[Any]:
    """What has been appended to a long container. A full deque keeps its length, so there the old end is sought."""
    count = len(container) - length
    if isinstance(container, deque) and len(container) == container.maxlen:
        count = next((back for back, item in zip(range(LONG), reversed(container), strict=False) if item is last), 0)
    items: Iterator[Any] = reversed(container.values() if isinstance(container, dict) else container)
    return [next(items) for _ in range(count)]


def _gained_non_finite(items: Iterable[Any], old: Iterable[Any]) -> bool:
    known = set(map(id, old))
    return any(_is_non_finite(item) for item in items if id(item) not in known)


def _is_non_finite(item: Any) -> bool:
    leaves = (leaf for _, leaf in leaves_in(item, stop_at=lambda value: not isinstance(value, dict | list | tuple)))
    return any(
        non_finite_kind(leaf) if isinstance(leaf, Tensor) else isinstance(leaf, float) and not math.isfinite(leaf)
        for leaf in leaves
    )
