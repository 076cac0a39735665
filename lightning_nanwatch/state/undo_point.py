"""A copy of what a step may change in the modules, and the way back to it."""

import contextlib
import dataclasses
import functools
import math
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in, map_stored
from lightning_nanwatch.numerics.value_range import worst_of
from lightning_nanwatch.state.write_journal import overwrite

SMALL = 8192
"""Tensors up to this many elements are copied on every step, all in one call."""
LONG = 1024
"""Of a longer container only the end is remembered, so that appends can be undone."""
_WALKED = 32  # the items of a longer container are not looked into
_DEPTH = 3
_CONTAINERS = (list, dict, deque, set, tuple)
_MUTABLE = (Tensor, *_CONTAINERS, torch.Generator, np.ndarray, types.SimpleNamespace)


def is_mutable(value: object) -> bool:
    """Whether ``UndoPoint.add`` has anything to keep for it."""
    if isinstance(value, tuple):
        return any(map(is_mutable, value[:_WALKED]))
    return _is_mutable_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=256)
def _is_mutable_type(cls: type) -> bool:
    return issubclass(cls, _MUTABLE) or dataclasses.is_dataclass(cls) and not issubclass(cls, nn.Module)


class UndoPoint:
    def __init__(
        self, tables: list[dict[Any, Any]], copies_large: Callable[[str, Any], bool] | None, foreign: int = 0
    ) -> None:
        """Keep the bindings in ``tables``, of which the last ``foreign`` ones are the loop's and not the model's.

        With ``copies_large=None``, no tensor is copied at all.
        """
        self.tensors: dict[str, Tensor] = {}
        """Every tensor that was added, by name."""
        self._tables, self._bindings = list(tables), list(map(dict, tables))
        self._copies_large, self._foreign = copies_large, slice(len(tables) - foreign, len(tables))
        self._containers: list[tuple[Any, Any]] = []
        self._ends: list[tuple[Any, int, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._small: defaultdict[tuple[torch.device, torch.dtype], list[tuple[str, Tensor, torch.Size]]]
        self._small = defaultdict(list)
        self._packed: list[Tensor] = []
        self._large: dict[str, Tensor] = {}
        self.large_versions: dict[str, int] = {}
        """Those of the large tensors, copied or not."""
        self.uncopied_arrays: dict[str, np.ndarray] = {}
        self._large_arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    @classmethod
    def of_objects(cls, objects: Iterable[object]) -> "UndoPoint":
        """Of their attributes. Large tensors and arrays are not copied."""
        point = cls([], lambda name, values: False)
        for each in objects:
            point.add_object(each)
        point.seal()
        return point

    def add_container(self, container: Any) -> None:
        """Which items it holds, but not what is inside them."""
        self.add("", container, whole=True, depth=_DEPTH)

    def add_object(self, target: object) -> None:
        self._tables.append(own := vars(target))
        self._bindings.append(dict(own))
        for key in own.keys() - torch_internals.MODULE_BOOKKEEPING:
            self.add(f"{type(target).__name__}@{id(target):x}.{key}", own[key], whole=isinstance(target, Metric))

    def add(self, name: str, value: Any, *, whole: bool = False, depth: int = 0) -> None:
        """Keep what is inside ``value``. ``whole`` copies a container however long it is."""
        if isinstance(value, Tensor):
            self.add_tensors([(name, value)])
        elif isinstance(value, _CONTAINERS):
            if len(value) > LONG and not whole and not isinstance(value, tuple | set):
                self._ends.append((value, len(value), next(reversed(value))))
            elif isinstance(value, dict):
                self._tables.append(value)
                self._bindings.append(dict(value))
            elif not isinstance(value, tuple) and (whole or len(value) <= LONG):
                self._containers.append((value, list(value)))
            if 0 < len(value) <= _WALKED and depth < _DEPTH and not isinstance(value, set):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                for key, item in items:
                    if isinstance(item, _MUTABLE) and isinstance(key, str | int):
                        self.add(f"{name}[{key!r}]", item, whole=whole, depth=depth + 1)
        elif isinstance(value, torch.Generator):
            self._generators.append((value, value.get_state()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and self._copies_large:
                if value.size > SMALL and not self._copies_large(name, value):
                    self.uncopied_arrays[name] = value
                    return
                self._containers.append((value, value.copy()))
                if value.size > SMALL:
                    self._large_arrays[name] = self._containers[-1]
        elif is_mutable(value) and hasattr(value, "__dict__") and depth < _DEPTH:
            self._tables.append(vars(value))
            self._bindings.append(dict(vars(value)))
            for key, item in vars(value).items():
                self.add(f"{name}.{key}", item, whole=whole, depth=depth + 1)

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
                self._small[tensor.device, tensor.dtype].append((name, tensor, tensor.shape))
                continue
            self.large_versions[name] = torch_internals.version(tensor)
            if self._copies_large(name, tensor):
                self._large[name] = map_stored(tensor.detach(), Tensor.clone)

    def seal(self) -> None:
        """Copy the small tensors. Nothing is added afterwards."""
        for group in self._small.values():
            tensors = list(map(Tensor.detach, map(itemgetter(1), group)))
            self._packed.append(tensors[0].clone() if len(group) == 1 else torch_internals.concatenated(tensors))

    def let_go(self, identity: int, stand_in: Any) -> None:
        """The loop refers to each batch, for its size. That must not keep the batch on its device."""
        for bindings in self._bindings[self._foreign]:
            bindings.update({key: stand_in for key, value in bindings.items() if id(value) == identity})

    def of_the_same_things(self) -> "UndoPoint":
        """An undo point, taken now, of everything that restoring this one would overwrite."""
        copied = self.copies()
        again = UndoPoint(self._tables, lambda name, tensor: True)
        for container in [container for container, *_ in self._containers + self._ends]:
            again.add_container(container)
        for generator, _ in self._generators:
            again.add("", generator)
        for name in copied:
            again.add(name, self.tensors[name])
        again.seal()
        return again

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
        arrays = [each for each in self.uncopied_arrays.values() if each.flags.writeable]
        for array in arrays:
            array.flags.writeable = False
        try:
            yield
        finally:
            for array in sorted(arrays, key=lambda each: each.base is not None):  # a view needs a writeable base
                array.flags.writeable = True

    def has_changed(self) -> bool:
        return (
            bool(self.rebound() or self.changed_large())
            or not all(_is_filled_with(container, old) for container, old in self._containers)
            or any(_added(*end) for end in self._ends)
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
                table.clear()
                table.update(old)
        for container, old in self._containers:
            _refill(container, old)
        for container, length, last in self._ends:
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
            for key in [key for key in old if key in table and _poisons([table[key]], [old[key]])]:
                table[key] = old[key]
        for container, old in self._containers:
            if not isinstance(container, np.ndarray) and _poisons(container, old):
                _refill(container, old)
        for container, length, last in self._ends:
            if _poisons(added := _added(container, length, last), []):
                _shorten(container, len(added))
        for name, values in self.copies().items():
            if worst_of(self.tensors[name]) and not worst_of(values):
                put_back(self.tensors[name], values)


def _differs(table: dict[Any, Any], old: dict[Any, Any]) -> bool:
    return len(table) != len(old) or not all(map(is_, table.values(), old.values())) or not all(map(is_, table, old))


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


def _poisons(items: Iterable[Any], old: Iterable[Any]) -> bool:
    known = set(map(id, old))
    return any(_is_non_finite(item) for item in items if id(item) not in known)


def _is_non_finite(item: Any) -> bool:
    leaves = (leaf for _, leaf in leaves_in(item, stop_at=lambda each: not isinstance(each, dict | list | tuple)))
    return any(
        worst_of(leaf) if isinstance(leaf, Tensor) else isinstance(leaf, float) and not math.isfinite(leaf)
        for leaf in leaves
    )
