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
from lightning_nanwatch.numerics.value_range import HALVES, worst_of
from lightning_nanwatch.state import host_copies
from lightning_nanwatch.state.host_copies import HostCopy, Staging
from lightning_nanwatch.state.training_state import Inventory, SavedSchedule
from lightning_nanwatch.state.undo_point import UndoPoint

_KEPT_SETTINGS = ("params", "eps")  # eps is the tuner's, whose reasons a rollback does not remove
_TORCHS_OWN = torch_internals.MODULE_BOOKKEEPING
_ABSENT = object()
_COUNT = "n_averaged"
"""How many weights have gone into an average, as torch and Lightning call it."""


@dataclass(frozen=True, slots=True)
class _Stored:
    """A tensor of an optimizer's state."""

    values: HostCopy
    device: torch.device
    is_sharded: bool
    wrapper: Tensor | None
    """A quantised one is kept, since only its optimizer knows how to make another."""


def shared_size_of(inventory: Inventory) -> int:
    """The part of ``size_of`` that is frozen weights, of which all snapshots share one copy."""
    return sum(map(host_copies.bytes_of, filter(host_copies.is_frozen, inventory.model_tensors().values())))


def size_of(inventory: Inventory) -> int:
    """In bytes, on this rank. An optimizer that has no state yet is taken to need Adam's."""
    tensors = [*inventory.model_tensors().values(), *inventory.averages().values()]
    moments = [moment for *_, moment in inventory.moments()]
    if not moments:
        owned = {id(each): each for optimizer in inventory.optimizers() for each in parameters_in(optimizer)}
        moments = 2 * [each for each in owned.values() if each.requires_grad and not nn.parameter.is_lazy(each)]
    return sum(map(host_copies.bytes_of, tensors + moments))


class Snapshot:
    def __init__(
        self,
        step: int,
        inventory: Inventory,
        counters: Sequence[Any],
        attributes: UndoPoint,
        staging: Staging,
        earlier: Mapping[str, HostCopy] | None = None,
        *,
        overlaps: bool = False,
    ) -> None:
        """``counters`` are schedulers and scalers. ``attributes`` is for whatever else a bad state may poison.

        ``earlier`` is what another snapshot has ``shared``. If it ``overlaps`` the step, the trainable weights and the
        optimizers' state are copied meanwhile, and ``staging.join()`` has to come before the update.
        """
        self.step, self.staging, self._inventory, self._attributes = step, staging, inventory, attributes
        model = inventory.model_tensors()
        self._names = {id(tensor): (weakref.ref(tensor), name) for name, tensor in model.items()}
        trainable = {name: tensor for name, tensor in model.items() if tensor.requires_grad}
        others = {name: tensor for name, tensor in model.items() if name not in trainable}
        self._model = host_copies.copies_of(others, earlier or {}, staging)
        averages = inventory.averages()
        self._averages = host_copies.copies_of(averages, {}, staging)
        updated = [*trainable.values(), *(moment for *_, moment in inventory.moments())]
        with staging.on_side_streams(updated if overlaps else []):
            self._model |= host_copies.copies_of(trainable, {}, staging)
            states = {
                optimizer: {key: _stored(state, staging) for key, state in optimizer.state.items()}
                for optimizer in inventory.optimizers()
            }
        holders = inventory.holders()
        self._counts = {prefix: int(table[_COUNT] or 0) for prefix, table in holders.items() if _is_counted(table)}
        self._begin_averages_here(averages)
        self._optimizers = {optimizer: (state, _settings(optimizer)) for optimizer, state in states.items()}
        self._counters = list(map(SavedSchedule, counters))
        self._unfilled = {
            prefix: {key: copy.copy(table[key]) for key in table.keys() - _TORCHS_OWN if _is_unfilled(table[key])}
            for prefix, table in holders.items()
        }
        self._attribute_names = {prefix: set(table) for prefix, table in holders.items()}

    def shared(self) -> dict[str, HostCopy]:
        """Its copies of the frozen weights that have not changed since."""
        frozen = {name: each for name, each in self._model.items() if each.mark is not None}
        changed = host_copies.changed_since(self._inventory.model_tensors(), frozen)
        return {name: each for name, each in frozen.items() if name not in changed}

    def weights(self) -> dict[Tensor, Tensor]:
        """The values of the model's tensors, on the host, but for frozen weights that still have them."""
        self.staging.wait()
        changed = host_copies.changed_since(self._live(), self._model)
        return {
            each: unexpanded(self._model[name].parts[0]).to(each.dtype, copy=each.is_cpu).expand(each.shape)
            for name, each in changed.items()
            if not torch_internals.is_wrapper(each) and self._model[name].fits(each)
        }

    def restore(self) -> list[str]:
        """Returns what could not be put back. Whatever has been added since, such as a parameter group, stays."""
        inventory = self._inventory
        self.staging.wait()
        inventory.reshard()
        optimizers, model = inventory.optimizers(), self._live()
        rates = [(group, group.get("lr")) for optimizer in optimizers for group in optimizer.param_groups]
        left = _overwrite(model, self._model) + _overwrite(inventory.averages(), self._averages)
        left += [f"{name}, which the model no longer has" for name in self._model if name not in model]
        for optimizer in optimizers:
            if optimizer in self._optimizers:
                states, groups = self._optimizers[optimizer]
                _restore_state(optimizer, states)
                _restore_settings(optimizer, groups)
            else:
                reset_state(optimizer)
                left.append(f"the newer {type(optimizer).__name__}, whose state starts afresh")
        for prefix, table in inventory.holders().items():
            if prefix in self._counts and isinstance(table.get(_COUNT), Tensor):
                table[_COUNT].fill_(self._counts[prefix])
        for counter in self._counters:
            counter.restore()
        for group, rate in rates:
            if isinstance(rate, Tensor):  # the user, or a captured graph, holds that tensor
                group["lr"] = rate.fill_(float(group["lr"]))
        self._attributes.restore_non_finite()
        self._empty_later_averages()
        named = (model | inventory.averages()).items()
        known = self._model.keys() | self._averages.keys()
        return left + [name for name, each in named if name not in known and worst_of(each) == "nan"]

    def differences(self) -> list[str]:
        """After ``restore``, the tensors that it has written and that do not have the snapshot's values."""
        found = []
        for live, copies in ((self._live(), self._model), (self._inventory.averages(), self._averages)):
            written = host_copies.changed_since(live, copies).items()
            found += [name for name, each in written if copies[name].fits(each) and not copies[name].is_in(each)]
        for optimizer in self._inventory.optimizers():
            if optimizer in self._optimizers and not _is_in(self._optimizers[optimizer][0], optimizer.state):
                found.append(f"the state of {type(optimizer).__name__}")
        return found

    def _begin_averages_here(self, averages: Mapping[str, Tensor]) -> None:
        """One that has not begun holds the first weights, and may become the model before it is next updated."""
        counts = {name.removesuffix(_COUNT): each for name, each in averages.items() if name.endswith(f".{_COUNT}")}
        unbegun = tuple(prefix for prefix, count in (self._counts | counts).items() if not count)
        for name in [name for name in averages if name.startswith(unbegun)]:
            endings = (name.split(".", at)[-1] for at in range(1, name.count(".") + 1))
            own = next(filter(self._model.__contains__, endings), None)
            if own is not None and self._model[own].mark is None and self._model[own].fits(averages[name]):
                self._averages[name] = self._model[own]

    def _live(self) -> dict[str, Tensor]:
        """The model's tensors, under the names that they had. Pruning and parametrizations rename a weight."""
        model = self._inventory.model_tensors()
        renamed = {}
        for name, tensor in model.items():
            reference, old_name = self._names.get(id(tensor), (None, name))
            if reference is not None and reference() is tensor:
                renamed[name] = old_name
        others = {name: tensor for name, tensor in model.items() if name not in renamed}
        return others | {old_name: model[name] for name, old_name in renamed.items()}

    def _empty_later_averages(self) -> None:
        """A poisoned average that did not exist yet is taken away, and its owner makes it again as it did then."""
        later = [
            name for name, each in self._inventory.averages().items() if name not in self._averages and worst_of(each)
        ]
        if not later:
            return
        for prefix, table in self._inventory.holders().items():
            for key in [key for key in table if any(_is_under(name, prefix + key) for name in later)]:
                old = self._unfilled.get(prefix, {}).get(key, _ABSENT)
                if old is not _ABSENT:
                    table[key] = copy.copy(old)
                elif key not in self._attribute_names.get(prefix, {key}):
                    del table[key]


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


def _restore_settings(optimizer: Optimizer, saved: list[tuple[set[int], dict[str, Any]]]) -> None:
    """A group is known by its parameters, since others may have been put before it or taken away."""
    for at, group in enumerate(optimizer.param_groups):
        params = set(map(id, group["params"]))
        same = [settings for ids, settings in saved if ids & params]
        if same or len(saved) == len(optimizer.param_groups):
            group.update(_copied(same[0] if same else saved[at][1]))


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
        return {key: _stored(each, staging) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_stored(item, staging) for item in value)
    return copy.deepcopy(value)


def _restore_state(optimizer: Optimizer, states: dict[Any, Any]) -> None:
    live = dict(optimizer.state)
    optimizer.state.clear()
    for key, stored in states.items():
        optimizer.state[key] = _revived(stored, live.get(key), key if isinstance(key, Tensor) else None)


def _is_in(stored: Any, live: Any) -> bool:
    if isinstance(stored, dict):
        return isinstance(live, dict) and all(_is_in(each, live.get(key)) for key, each in stored.items())
    if type(stored) in (list, tuple):
        return type(live) is type(stored) and len(live) == len(stored) and all(map(_is_in, stored, live))
    return not isinstance(stored, _Stored) or isinstance(live, Tensor) and stored.values.is_in(live)


def _revived(stored: Any, live: Any, parameter: Tensor | None) -> Any:
    """What is there is written in place, since it may be paged, sharded, or known to a captured graph."""
    if isinstance(stored, dict):
        table = live if isinstance(live, dict) else {}
        revived = {key: _revived(each, table.get(key), parameter) for key, each in stored.items()}
        table.clear()
        table.update(revived)
        return table
    if type(stored) in (list, tuple):
        return type(stored)(_revived(each, None, parameter) for each in stored)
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
    widened = values.dtype in HALVES and parameter is not None and parameter.dtype == torch.float32
    return values.to(stored.device, torch.float32 if widened else None, copy=True)  # a fallback came in between
