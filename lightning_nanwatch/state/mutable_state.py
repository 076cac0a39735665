"""Where a model keeps state, and which of its large tensors a step changes. Learnt now and then, used on every step."""

import weakref
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.numerics.value_range import non_finite_kind, real_values
from lightning_nanwatch.state.training_state import Inventory
from lightning_nanwatch.state.undo_point import SMALL, UndoPoint, is_mutable

TRIAL_BYTES = 64 * 2**20
"""A survey copies this much of the tensors that are not known to change, to see whether they do."""
MOST_ARRAY_BYTES = 256 * 2**20
"""A larger NumPy array is not copied, although steps write to it."""
MOST_OUTSIDE = 64
_ATOMS = frozenset({bool, int, float, str, type(None)})


class MutableStateTracker:
    def __init__(self, inventory: Inventory) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.parameters: dict[str, Tensor] = {}
        """As of the last survey. Walking a large model takes longer than most of what is done with the result."""
        self.devices: tuple[torch.device, ...] = ()
        """The accelerators that hold a part of the model."""
        self._inventory, self._root = inventory, inventory.module
        self._unguarded: set[str] = set()
        self._rebound: set[int] = set()
        self._idle_tables: list[dict[str, Any]] = []
        """Those of torch's own layers, which no step has been seen to change. Only a trial copies them."""
        self._changing: set[str] = set()
        self._tables: list[dict[str, Any]] = []
        self._slots: list[tuple[str, dict[str, Any], str, bool]] = []
        self._all_buffers: list[tuple[str, dict[str, Any], str]] = []
        self._buffers: list[tuple[str, dict[str, Any], str]] = []
        self._trial_bytes, self._on_trial = 0, False
        self._root_looks: object = None
        self._root_keys: list[str] = []
        self._metrics_outside: list[weakref.ref[Any]] = []
        self.outside: list[weakref.ref[Any]] = []
        """Other objects outside the model that a replay has seen the step change, such as a meter."""

    def renew(self) -> None:
        """Walk the model. The next undo point also copies large tensors on trial."""
        self._tables, self._slots, self._buffers, self._trial_bytes = [], [], [], TRIAL_BYTES
        self.modules, self.parameters = dict(self._root.named_modules()), self._inventory.parameters()
        self._all_buffers, self._idle_tables, self._on_trial = [], [], True
        held = (*self.parameters.values(), *self._root.buffers())
        self.devices = tuple(dict.fromkeys(each.device for each in held if not each.is_cpu and not each.is_meta))
        for path, module in self.modules.items():
            if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
                continue  # its first call changes its class, which cannot be undone
            prefix, own, buffers = path and f"{path}.", vars(module), torch_internals.buffers_of(module)
            stock = type(module).__module__.startswith("torch.nn.modules.")
            tables = [own, buffers] if buffers or not stock else [own]
            for table in tables:
                if stock and id(table) not in self._rebound:
                    self._idle_tables.append(table)
                else:
                    self._tables.append(table)
            self._all_buffers += [(prefix + key, buffers, key) for key in buffers]
            guarded = [key for key, each in buffers.items() if prefix + key not in self._unguarded and _is_finite(each)]
            self._buffers += [(prefix + key, buffers, key) for key in guarded]
            if isinstance(module, Metric):  # its forward() empties its lists, so they are always copied whole
                self._slots += [(prefix + key, own, key, True) for key in module.metric_state]
            elif module is not self._root:
                self._slots += [(prefix + key, own, key, False) for key in _mutable_attributes(own)]

    def undo_point(self, more: list[dict[Any, Any]], *, tensors: bool = True, whole: bool = False) -> UndoPoint:
        """The model's state and the tables in ``more``. ``whole`` also copies long containers."""
        idle = self._idle_tables if whole or self._on_trial else []
        point = UndoPoint(self._tables + idle + more, self._copies_large if tensors else None, len(more))
        point.add_tensors([(name, table.get(key)) for name, table, key in self._all_buffers])
        for name, table, key, always_whole in self._slots:
            point.add(name, table.get(key), whole=whole or always_whole)
        own = vars(self._root)  # people add attributes to it at any time
        if (looks := (list(own), list(map(type, own.values())))) != self._root_looks:
            tuples = [key for key, value in own.items() if isinstance(value, tuple)]
            self._root_looks, self._root_keys = looks, list(dict.fromkeys(_mutable_attributes(own) + tuples))
        for key in self._root_keys:
            point.add(key, own[key], whole=whole)
        for metric in self._metrics_outside and _alive(self._metrics_outside):
            point.add_object(metric)
        point.seal()
        self._trial_bytes = 0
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
        if self._on_trial:
            rebound, self._on_trial = before.rebound(), False
            self._rebound |= rebound
            self._tables += [table for table in self._idle_tables if id(table) in rebound]
            self._idle_tables = [table for table in self._idle_tables if id(table) not in rebound]

    def learn_arrays(self, names: Iterable[str]) -> None:
        self._changing.update(names)

    def learn_outside(self, objects: Iterable[object]) -> set[str]:
        """Later steps record them, so that they can be run again. Returns the classes of those that were not known."""
        unknown = set()
        for each in objects:
            is_metric = type(each).__module__.startswith("torchmetrics.") or isinstance(each, Metric)
            references = self._metrics_outside if is_metric else self.outside
            references[:] = map(weakref.ref, known := _alive(references))
            if not isinstance(each, Optimizer) and not any(each is other for other in known):
                unknown.add(type(each).__name__)
                references += [weakref.ref(each)] if len(known) < MOST_OUTSIDE and type(each).__weakrefoffset__ else []
        return unknown

    def outside_point(self) -> UndoPoint:
        return UndoPoint.of_objects(_alive(self.outside))

    def guarded_buffers(self) -> dict[str, Tensor]:
        """The buffers that every step checks: those that may change, and were finite at the survey."""
        return {
            name: buffer
            for name, table, key in self._buffers
            if (buffer := table.get(key)) is not None and (buffer.numel() <= SMALL or name in self._changing)
        }

    def stop_guarding(self, names: set[str]) -> None:
        """For buffers that the step makes infinite on purpose."""
        self._unguarded |= names
        self._buffers = [each for each in self._buffers if each[0] not in names]

    def _copies_large(self, name: str, tensor: Tensor | np.ndarray) -> bool:
        if name in self._changing:
            return isinstance(tensor, Tensor) or tensor.nbytes <= MOST_ARRAY_BYTES
        if tensor.nbytes > self._trial_bytes:
            return False
        self._trial_bytes -= tensor.nbytes
        return True


def _alive(references: list[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]


def _mutable_attributes(own: dict[str, Any]) -> list[str]:
    return [
        key
        for key in filterfalse(torch_internals.MODULE_BOOKKEEPING.__contains__, own)
        if type(own[key]) not in _ATOMS and is_mutable(own[key])
    ]


def _is_finite(buffer: Tensor | None) -> bool:
    return buffer is not None and real_values(buffer) is not None and not non_finite_kind(buffer)
