"""Where a model keeps state, and which of its large tensors a step changes. Learnt now and then, used on every step."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.numerics.value_range import non_finite_kind, real_values
from lightning_nanwatch.state.training_state import Inventory, user_attributes
from lightning_nanwatch.state.undo_point import SMALL, UndoPoint, is_mutable

PROBE_BYTES = 64 * 2**20
"""The first step after a scan copies this much of the tensors that are not known to change, to see whether they do."""
MOST_ARRAY_BYTES = 256 * 2**20
"""A larger NumPy array is not copied, although steps write to it."""
MOST_OUTSIDE = 64


class MutableStateTracker:
    """Makes the undo point of each step, from what its last scan of the model has found."""

    def __init__(self, inventory: Inventory) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        """As of the last scan. Walking a large model takes longer than most of what is done with the result."""
        self.devices: tuple[torch.device, ...] = ()
        """The accelerators that hold a part of the model."""
        self._inventory, self._root = inventory, inventory.module
        self._unguarded: set[str] = set()
        self._rebound: set[int] = set()
        self._idle_tables: list[dict[str, Any]] = []
        """Of torch's own layers, if no step has been seen to change them. Only the step after a scan copies them."""
        self._changing: set[str] = set()
        self._tables: list[dict[str, Any]] = []
        self._attributes: list[tuple[str, dict[str, Any], str, bool]] = []
        self._all_buffers: list[tuple[str, dict[str, Any], str]] = []
        self._buffers: list[tuple[str, dict[str, Any], str]] = []
        self._probe_bytes, self._is_probing = 0, False
        self._root_layout: object = None
        self._root_keys: list[str] = []
        self._metrics_outside: list[weakref.ref[Any]] = []
        self.outside: list[weakref.ref[Any]] = []
        """Other objects outside the model that a replay has seen the step change, such as a meter."""

    def renew(self) -> None:
        """Walk the model. The next undo point also copies some large tensors, to see whether they change."""
        self._tables, self._idle_tables, self._attributes, self._buffers, self._all_buffers = [], [], [], [], []
        self._probe_bytes, self._is_probing = PROBE_BYTES, True
        self.modules = dict(self._root.named_modules())
        self.parameters = self._inventory.parameters()
        held = (*self.parameters.values(), *self._root.buffers())
        self.devices = tuple(dict.fromkeys(tensor.device for tensor in held if not (tensor.is_cpu or tensor.is_meta)))
        for path, module in self.modules.items():
            if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
                continue  # its first call changes its class, which cannot be undone
            prefix = path and f"{path}."
            attributes, buffers = vars(module), torch_internals.buffers_of(module)
            is_builtin = type(module).__module__.startswith("torch.nn.modules.")
            for table in [attributes, buffers] if buffers or not is_builtin else [attributes]:
                if is_builtin and id(table) not in self._rebound:
                    self._idle_tables.append(table)
                else:
                    self._tables.append(table)
            self._all_buffers += [(prefix + key, buffers, key) for key in buffers]
            guarded = [key for key in buffers if prefix + key not in self._unguarded and _is_finite(buffers[key])]
            self._buffers += [(prefix + key, buffers, key) for key in guarded]
            if isinstance(module, Metric):  # its forward() empties its lists, so they are always copied whole
                self._attributes += [(prefix + key, attributes, key, True) for key in module.metric_state]
            elif module is not self._root:
                self._attributes += [(prefix + key, attributes, key, False) for key in _mutable_attributes(attributes)]

    def undo_point(self, more: list[dict[Any, Any]], *, tensors: bool = True, whole: bool = False) -> UndoPoint:
        """The model's state and the tables in ``more``. ``whole`` also copies long containers."""
        idle = self._idle_tables if whole or self._is_probing else []
        point = UndoPoint(self._tables + idle + more, self._copies_large if tensors else None, len(more))
        point.add_tensors([(name, table.get(key)) for name, table, key in self._all_buffers])
        for name, table, key, always_whole in self._attributes:
            point.add(name, table.get(key), whole=whole or always_whole)
        attributes = vars(self._root)  # people add attributes to it at any time
        if (layout := (list(attributes), list(map(type, attributes.values())))) != self._root_layout:
            tuples = [key for key, value in attributes.items() if isinstance(value, tuple)]
            self._root_layout, self._root_keys = layout, list(dict.fromkeys(_mutable_attributes(attributes) + tuples))
        for key in self._root_keys:
            point.add(key, attributes[key], whole=whole)
        for metric in self._metrics_outside and _alive(self._metrics_outside):
            point.add_object(metric)
        point.seal()
        self._probe_bytes = 0
        return point

    def metrics_point(self, more: list[dict[Any, Any]]) -> UndoPoint:
        """The state of the model's torchmetrics alone, and the tables in ``more``."""
        metrics = {path: module for path, module in self._root.named_modules() if isinstance(module, Metric)}
        point = UndoPoint([*map(vars, metrics.values()), *more], lambda name, tensor: True)
        for path, metric in metrics.items():
            for key, state in metric.metric_state.items():
                point.add(f"{path}.{key}", state, whole=True)
        point.seal()
        return point

    def learn(self, before: UndoPoint, by_content: bool) -> None:
        """Copy from now on what has changed since ``before``. Comparing by content reads from the device."""
        if before.large_versions:
            self._changing |= before.changed_large(by_content=by_content)
        if by_content:
            self.learn_arrays(before.changed_arrays())
        if self._is_probing:
            rebound, self._is_probing = before.rebound(), False
            self._rebound |= rebound
            self._tables += [table for table in self._idle_tables if id(table) in rebound]
            self._idle_tables = [table for table in self._idle_tables if id(table) not in rebound]

    def learn_arrays(self, names: Iterable[str]) -> None:
        self._changing.update(names)

    def learn_outside(self, objects: Iterable[object]) -> set[str]:
        """Later steps copy them, so that they can be replayed. Returns the classes of those that were not known."""
        unknown = set()
        for target in objects:
            is_metric = type(target).__module__.startswith("torchmetrics.") or isinstance(target, Metric)
            references = self._metrics_outside if is_metric else self.outside
            references[:] = map(weakref.ref, known := _alive(references))
            if not isinstance(target, Optimizer) and not any(target is other for other in known):
                unknown.add(type(target).__name__)
                references += (
                    [weakref.ref(target)] if len(known) < MOST_OUTSIDE and type(target).__weakrefoffset__ else []
                )
        return unknown

    def outside_point(self) -> UndoPoint:
        return UndoPoint.of_objects(_alive(self.outside))

    def guarded_buffers(self) -> dict[str, Tensor]:
        """The buffers that every step checks: those that may change, and were finite at the last scan."""
        return {
            name: buffer
            for name, table, key in self._buffers
            if (buffer := table.get(key)) is not None and (buffer.numel() <= SMALL or name in self._changing)
        }

    def stop_guarding(self, names: set[str]) -> None:
        """For buffers that the step makes infinite on purpose."""
        self._unguarded |= names
        self._buffers = [entry for entry in self._buffers if entry[0] not in names]

    def _copies_large(self, name: str, tensor: Tensor | np.ndarray) -> bool:
        if name in self._changing:
            return isinstance(tensor, Tensor) or tensor.nbytes <= MOST_ARRAY_BYTES
        if tensor.nbytes > self._probe_bytes:
            return False
        self._probe_bytes -= tensor.nbytes
        return True


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]


def _mutable_attributes(attributes: dict[str, Any]) -> list[str]:
    return [key for key, value in user_attributes(attributes) if is_mutable(value)]


def _is_finite(buffer: Tensor | None) -> bool:
    return buffer is not None and real_values(buffer) is not None and not non_finite_kind(buffer)
