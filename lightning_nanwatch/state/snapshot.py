"""All that training has learnt, copied off the accelerator. A sharded tensor stays this rank's shard."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.base.optimizers import parameters_in, reset_state
from lightning_nanwatch.numerics.value_range import HALF_DTYPES, non_finite_kind
from lightning_nanwatch.state import host_copies
from lightning_nanwatch.state.host_copies import HostCopy, Staging
from lightning_nanwatch.state.training_state import Inventory, SavedSchedule, keeping_lr_tensors
from lightning_nanwatch.state.undo_point import UndoPoint, refill_table

_KEPT_SETTINGS = ("params", "eps")  # eps is the tuner's, whose reasons a rollback does not remove
_COUNT = "n_averaged"
"""How many weights have gone into an average, as torch and Lightning call it."""


class Snapshot:
    """The weights, their averages, the optimizers and the schedulers at one step, for a rollback."""

    def __init__(
        self,
        step: int,
        inventory: Inventory,
        schedules: Sequence[Any],
        attributes: UndoPoint,
        staging: Staging,
        earlier: Mapping[str, HostCopy] | None = None,
        *,
        overlaps: bool = False,
    ) -> None:
        """``schedules`` are schedulers and scalers. ``attributes`` is for whatever else may become non-finite.

        ``earlier`` is what another snapshot has ``shared``. If it ``overlaps`` the step, the trainable weights and the
        optimizers' state are copied meanwhile, and ``staging.join()`` has to come before the update.
        """
        self.step, self.staging, self._inventory, self._attributes = step, staging, inventory, attributes
        model = inventory.model_tensors()
        self._names = {id(tensor): (weakref.ref(tensor), name) for name, tensor in model.items()}
        trainable = {name: tensor for name, tensor in model.items() if tensor.requires_grad}
        others = {name: tensor for name, tensor in model.items() if name not in trainable}
        self._model = host_copies.copies_of(others, earlier or {}, staging)
        updated = [*trainable.values(), *(moment for *_, moment in inventory.moments())]
        with staging.on_side_streams(updated if overlaps else []):
            self._model |= host_copies.copies_of(trainable, {}, staging)
            states = {
                optimizer: {key: _stored(state, staging) for key, state in optimizer.state.items()}
                for optimizer in inventory.optimizers()
            }
        holders = inventory.holders()
        self._counts = {prefix: int(table[_COUNT] or 0) for prefix, table in holders.items() if _is_counted(table)}
        averages = inventory.averages()
        self._averages = host_copies.copies_of(averages, self._unstarted_averages(averages), staging)
        self._optimizers = {optimizer: (state, _settings(optimizer)) for optimizer, state in states.items()}
        self._schedules = list(map(SavedSchedule, schedules))
        bookkeeping = torch_internals.MODULE_BOOKKEEPING
        self._unfilled = {
            prefix: {key: copy.copy(table[key]) for key in table.keys() - bookkeeping if _is_unfilled(table[key])}
            for prefix, table in holders.items()
        }
        self._attribute_names = {prefix: set(table) for prefix, table in holders.items()}

    def shared(self) -> dict[str, HostCopy]:
        """Its copies of the frozen weights that have not changed since."""
        frozen = {name: saved for name, saved in self._model.items() if saved.checksum is not None}
        changed = host_copies.changed_since(self._inventory.model_tensors(), frozen)
        return {name: saved for name, saved in frozen.items() if name not in changed}

    def weights(self) -> dict[Tensor, Tensor]:
        """The values of the model's tensors, on the host, but for frozen weights that still have them."""
        self.staging.wait()
        changed = host_copies.changed_since(self._live(), self._model)
        return {
            tensor: unexpanded(self._model[name].parts[0]).to(tensor.dtype, copy=tensor.is_cpu).expand(tensor.shape)
            for name, tensor in changed.items()
            if not torch_internals.is_wrapper(tensor) and self._model[name].fits(tensor)
        }

    def restore(self) -> list[str]:
        """Returns what could not be restored. Whatever has been added since, such as a parameter group, stays."""
        inventory = self._inventory
        self.staging.wait()
        inventory.reshard()
        model = self._live()
        left = _overwrite(model, self._model) + _overwrite(inventory.averages(), self._averages)
        left += [f"{name}, which the model no longer has" for name in self._model if name not in model]
        with keeping_lr_tensors(optimizers := inventory.optimizers()):
            for optimizer in optimizers:
                if optimizer in self._optimizers:
                    _restore_optimizer(optimizer, *self._optimizers[optimizer])
                else:
                    reset_state(optimizer)
                    left.append(f"the newer {type(optimizer).__name__}, whose state starts afresh")
            for schedule in self._schedules:
                schedule.restore()
        for prefix, table in inventory.holders().items():
            if prefix in self._counts and isinstance(table.get(_COUNT), Tensor):
                table[_COUNT].fill_(self._counts[prefix])
        self._attributes.restore_non_finite()
        self._empty_later_averages()
        named = (model | inventory.averages()).items()
        known = self._model.keys() | self._averages.keys()
        return left + [name for name, tensor in named if name not in known and non_finite_kind(tensor) == "nan"]

    def differences(self) -> list[str]:
        """After ``restore``, the tensors that it has written and that do not have the snapshot's values."""
        found = []
        for live, copies in ((self._live(), self._model), (self._inventory.averages(), self._averages)):
            for name, tensor in host_copies.changed_since(live, copies).items():
                if copies[name].fits(tensor) and not copies[name].equals(tensor):
                    found.append(name)
        for optimizer in self._inventory.optimizers():
            if optimizer in self._optimizers and not _equals(self._optimizers[optimizer][0], optimizer.state):
                found.append(f"the state of {type(optimizer).__name__}")
        return found

    def _unstarted_averages(self, averages: Mapping[str, Tensor]) -> dict[str, HostCopy]:
        """The model's copies serve for these. They hold the first weights, and may become the model unchanged."""
        counts = {name.removesuffix(_COUNT): count for name, count in averages.items() if name.endswith(f".{_COUNT}")}
        unstarted = tuple(prefix for prefix, count in (self._counts | counts).items() if not count)
        found = {}
        for name in [name for name in averages if name.startswith(unstarted)]:
            endings = (name.split(".", at)[-1] for at in range(1, name.count(".") + 1))
            weight = next((self._model[ending] for ending in endings if ending in self._model), None)
            if weight is not None and weight.checksum is None and weight.fits(averages[name]):
                found[name] = weight
        return found

    def _live(self) -> dict[str, Tensor]:
        """The model's tensors, under the names that they had. Pruning and parametrizations rename a weight."""
        new, known = {}, {}
        for name, tensor in self._inventory.model_tensors().items():
            reference, old_name = self._names.get(id(tensor), (None, name))
            if reference is not None and reference() is tensor:
                known[old_name] = tensor
            else:
                new[name] = tensor
        return new | known

    def _empty_later_averages(self) -> None:
        """A non-finite average that did not exist yet is removed, and its owner makes it again as it did then."""
        averages = self._inventory.averages()
        later = [name for name in averages if name not in self._averages and non_finite_kind(averages[name])]
        for prefix, table in self._inventory.holders().items() if later else ():
            unfilled = self._unfilled.get(prefix, {})
            for key in [key for key in table if any(_is_under(name, prefix + key) for name in later)]:
                if key in unfilled:
                    table[key] = copy.copy(unfilled[key])
                elif key not in self._attribute_names.get(prefix, {key}):
                    del table[key]


def size_of(inventory: Inventory) -> int:
    """In bytes, on this rank. An optimizer that has no state yet is taken to need Adam's."""
    tensors = [*inventory.model_tensors().values(), *inventory.averages().values()]
    moments = [moment for *_, moment in inventory.moments()]
    if not moments:
        owned = {id(param): param for optimizer in inventory.optimizers() for param in parameters_in(optimizer)}
        moments = 2 * [param for param in owned.values() if param.requires_grad and not nn.parameter.is_lazy(param)]
    return sum(map(host_copies.bytes_of, tensors + moments))


def shared_size_of(inventory: Inventory) -> int:
    """The part of ``size_of`` that is frozen weights, of which all snapshots share one copy."""
    return sum(map(host_copies.bytes_of, filter(host_copies.is_frozen, inventory.model_tensors().values())))


@dataclass(frozen=True, slots=True)
class _Stored:
    """A tensor of an optimizer's state."""

    values: HostCopy
    device: torch.device
    is_sharded: bool
    wrapper: Tensor | None
    """A quantised one is kept, since only its optimizer knows how to make another."""


def _is_counted(table: Mapping[str, Any]) -> bool:
    return _COUNT in table and (table[_COUNT] is None or isinstance(table[_COUNT], Tensor))


def _is_unfilled(value: object) -> bool:
    return value is None or type(value) in (list, dict, OrderedDict) and not value


def _is_under(name: str, path: str) -> bool:
    return name == path or name.startswith((f"{path}.", f"{path}["))


def _overwrite(tensors: dict[str, Tensor], saved: dict[str, HostCopy]) -> list[str]:
    """Returns the names of those that no longer fit."""
    left = []
    for name, tensor in host_copies.changed_since(tensors, saved).items():
        if saved[name].fits(tensor):
            saved[name].write_to(tensor)
        else:
            left.append(f"{name}, whose shape has changed")
    return left


def _settings(optimizer: Optimizer) -> list[tuple[set[int], dict[str, Any]]]:
    """Of each group, after the ids of its parameters."""
    return [
        (set(map(id, group["params"])), _copied({key: group[key] for key in group.keys() - _KEPT_SETTINGS}))
        for group in optimizer.param_groups
    ]


def _restore_optimizer(
    optimizer: Optimizer, states: dict[Any, Any], groups: list[tuple[set[int], dict[str, Any]]]
) -> None:
    live = dict(optimizer.state)
    optimizer.state.clear()
    for key, stored in states.items():
        optimizer.state[key] = _restored(stored, live.get(key), key if isinstance(key, Tensor) else None)
    # A group is known by its parameters, since others may have been put before it or taken away.
    for index, group in enumerate(optimizer.param_groups):
        params = set(map(id, group["params"]))
        same = [settings for ids, settings in groups if ids & params]
        if same or len(groups) == len(optimizer.param_groups):
            group.update(_copied(same[0] if same else groups[index][1]))


def _copied(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)
        for key, value in settings.items()
    }


def _stored(value: Any, staging: Staging) -> Any:
    if isinstance(value, Tensor):
        local = torch_internals.local(value)
        wrapper = value if torch_internals.is_wrapper(local) else None
        return _Stored(HostCopy.of(value, staging), value.device, local is not value, wrapper)
    if isinstance(value, dict):
        return {key: _stored(item, staging) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_stored(item, staging) for item in value)
    return copy.deepcopy(value)


def _equals(stored: Any, live: Any) -> bool:
    if isinstance(stored, dict):
        return isinstance(live, dict) and all(_equals(item, live.get(key)) for key, item in stored.items())
    if type(stored) in (list, tuple):
        return type(live) is type(stored) and len(live) == len(stored) and all(map(_equals, stored, live))
    return not isinstance(stored, _Stored) or isinstance(live, Tensor) and stored.values.equals(live)


def _restored(stored: Any, live: Any, parameter: Tensor | None) -> Any:
    """What is there is written in place, since it may be paged, sharded, or known to a captured graph."""
    if isinstance(stored, dict):
        table = live if isinstance(live, dict) else {}
        refill_table(table, {key: _restored(item, table.get(key), parameter) for key, item in stored.items()})
        return table
    if type(stored) in (list, tuple):
        return type(stored)(_restored(item, None, parameter) for item in stored)
    if not isinstance(stored, _Stored):
        return copy.deepcopy(stored)
    fits = isinstance(live, Tensor) and live is not parameter and stored.values.fits(live)
    if not fits and stored.wrapper is not None:
        live, fits = stored.wrapper, True
    if not fits and stored.is_sharded and parameter is not None:
        live, fits = torch.zeros_like(parameter, requires_grad=False), True
    if fits and live.layout == torch.strided:
        stored.values.write_to(live)
        return live
    (values,) = stored.values.parts
    widened = values.dtype in HALF_DTYPES and parameter is not None and parameter.dtype == torch.float32
    return values.to(stored.device, torch.float32 if widened else None, copy=True)  # a fallback came in between
