"""Weights and optimizer state that a step writes before its check: a codebook, a teacher, SAM's nudge.

Copying all weights on every step would cost too much. So sampled steps learn which are written, and those are copied.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import parameters_in, with_inner_optimizers
from lightning_nanwatch.numerics.norms import is_plain, partial_norms
from lightning_nanwatch.state.undo_point import SMALL, UndoPoint, put_back, same_values

MOST_BYTES = 256 * 2**20
"""For the weights that are copied on every step, and again for optimizer state. A skip names what is beyond it."""
FIRST_STEP_BYTES = 64 * 2**20
"""Before anything is known, this much is copied to the host."""
_SAMPLED = 64
_NOTHING = UndoPoint([], None)


class EarlyWrites:
    """Learns which weights and optimizer state the steps write, and copies those before each step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parameters: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._state_keys: set[object] = set()
        self._copied: dict[str, Tensor] = {}
        self._is_first = True
        self.guarded: dict[str, Tensor] = {}
        """The frozen parameters that serve as buffers."""

    @property
    def moves_weights(self) -> bool:
        """Whether a step moves trainable weights by other means than a checked update."""
        return any(self._parameters[name].requires_grad for name in self._written & self._parameters.keys())

    def renew(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = {
            name: param
            for name, param in parameters.items()
            if type(param) is nn.Parameter and not param.is_meta and is_plain(param) and not param.is_inference()
        }
        self.learn(())

    def learn(self, names: Iterable[str], state_keys: Iterable[object] = ()) -> None:
        self._written.update(names)
        self._state_keys.update(state_keys)
        frozen = {name: param for name, param in self._parameters.items() if not param.requires_grad}
        small = {name for name, param in frozen.items() if param.numel() <= SMALL}
        self._copied = _within(MOST_BYTES, self._parameters, self._written | small)
        self.guarded = {name: param for name, param in self._copied.items() if name in self._written and name in frozen}

    def before_step(self, optimizers: Sequence[Optimizer], is_sampled: bool) -> "WeightsBefore":
        to_host = _within(FIRST_STEP_BYTES, self._parameters, self._parameters) if self._is_first else {}
        self._is_first = False
        moving = []
        if is_sampled or self._written and self.moves_weights:
            moving = [inner for optimizer in optimizers for inner in with_inner_optimizers(optimizer)]
        probe = _WriteProbe(self._parameters, moving, self._device) if is_sampled else None
        # State that its first step has only made is first written in the second, before any probe could show that.
        keys = _state_versions(moving).keys() if is_sampled and self.moves_weights else self._state_keys
        return WeightsBefore(self._parameters, self._written, self._copied, to_host, moving, keys, probe)

    def learn_from(self, before: "WeightsBefore", updated: Sequence[Optimizer]) -> None:
        """Called before each update and at the end of a batch. ``updated`` have moved their weights rightly."""
        if before.probe is not None:
            self.learn(*before.probe.written(updated))


class WeightsBefore:
    """The weights and optimizer state from before one step, as far as it is known to write them."""

    def __init__(
        self,
        parameters: dict[str, Tensor],
        written: Collection[str],
        copied: Mapping[str, Tensor],
        to_host: Mapping[str, Tensor],
        optimizers: Sequence[Optimizer],
        state_keys: Collection[object],
        probe: "_WriteProbe | None",
    ) -> None:
        """``written`` are the parameters that steps are known to write, also through ``.data``."""
        self.probe, self._parameters, self._written = probe, parameters, written
        self._versions = torch_internals.versions(parameters.values())
        self._on_host: dict[str, Tensor] = {}
        self._aliases: dict[str, Tensor] = {}
        self._states: list[tuple[Optimizer, UndoPoint]] = []
        self._point = _NOTHING
        if to_host or copied or optimizers:
            self._on_host = {name: param.detach().to("cpu", copy=True) for name, param in to_host.items()}
            self._aliases = {name: param.detach() for name, param in copied.items()}
            self._point = UndoPoint([], lambda name, tensor: True)
            self._point.add_tensors(self._aliases.items())
            self._point.seal()
            self._states = [(optimizer, _state_point(optimizer, state_keys)) for optimizer in optimizers]

    def copies(self) -> dict[str, Tensor]:
        return self._on_host | self._point.copies()

    def moved(self, updated: Sequence[Optimizer]) -> set[str]:
        """The parameters that have been written in place, and not by an update. It misses writes through ``.data``."""
        now, skipped = torch_internals.versions(list(self._parameters.values())), _owned_by(updated)
        pairs = zip(self._parameters.items(), self._versions, now, strict=True)
        return {name for (name, param), old, new in pairs if old != new and id(param) not in skipped}

    def restore(self, updated: Sequence[Optimizer]) -> set[str]:
        """Undo all but the work of ``updated``. Returns the names of what was written and has no copy."""
        copies, skipped = self.copies(), _owned_by(updated)
        known = {name for name, param in self._parameters.items() if name in self._written and id(param) not in skipped}
        lost = (self.moved(updated) | known) - copies.keys()
        for name, old in copies.items():
            param, alias = self._parameters[name], self._aliases.get(name)
            if id(param) in skipped or same_values(param.detach(), old):
                continue
            if alias is not None and not param.is_set_to(alias):  # its new memory may be another tensor's too
                param.data = alias
            put_back(param, old)
        stepped = {id(inner) for optimizer in updated for inner in with_inner_optimizers(optimizer)}
        for optimizer, point in self._states:
            if id(optimizer) not in stepped:
                lost |= {f"{type(optimizer).__name__}.state{name.partition(' ')[2]}" for name in point.lost()}
                # The learning rates go with the schedulers, which a skipped step may advance.
                lrs = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
                point.restore()
                for group, lr in lrs:
                    group["lr"] = lr
        return lost


class _WriteProbe:
    """Norms and samples of all weights, and versions of the optimizer state, by which any write shows."""

    def __init__(self, parameters: dict[str, Tensor], optimizers: Sequence[Optimizer], device: torch.device) -> None:
        self._parameters, self._optimizers, self._device = parameters, optimizers, device
        self._norms = self._l1_norms()
        self._versions = _state_versions(optimizers)
        # A queue that is shifted keeps its norm. Small frozen parameters are copied on every step anyway.
        large = {name: param for name, param in parameters.items() if not param.requires_grad and param.numel() > SMALL}
        self._samples = {name: _sample(param).clone() for name, param in large.items() if param.is_contiguous()}

    def written(self, updated: Sequence[Optimizer]) -> tuple[list[str], list[object]]:
        """The names of the parameters that have changed, and the keys of the optimizer state that has."""
        skipped = _owned_by(updated)
        changed = (self._norms.nan_to_num() != self._l1_norms().nan_to_num()).tolist()
        pairs = zip(self._parameters.items(), changed, strict=True)
        names = [name for (name, param), differs in pairs if differs and id(param) not in skipped] + self._shifted()
        versions = self._versions if updated else _state_versions(self._optimizers)
        return names, [key for key, old in self._versions.items() if versions.get(key) != old]

    def _shifted(self) -> list[str]:
        now = {name: _sample(self._parameters[name]) for name in self._samples}
        pairs = [(name, now[name], old) for name, old in self._samples.items() if now[name].shape == old.shape]
        flags = [((new != old) & (old == old)).any().to(self._device) for _, new, old in pairs]
        differs = torch.stack(flags).tolist() if flags else []
        return [name for (name, *_), flag in zip(pairs, differs, strict=True) if flag]

    def _l1_norms(self) -> Tensor:
        return partial_norms(list(self._parameters.values()), 1, self._device)


def _sample(parameter: Tensor) -> Tensor:
    return parameter.detach().reshape(-1)[:: max(parameter.numel() // _SAMPLED, 1)]


def _within(limit: int, parameters: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """The smallest first."""
    chosen = {}
    for name in sorted(filter(names.__contains__, parameters), key=lambda name: parameters[name].nbytes):
        limit -= parameters[name].nbytes
        if limit >= 0:
            chosen[name] = parameters[name]
    return chosen


def _owned_by(optimizers: Sequence[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_in(optimizer)}


def _tables(optimizer: Optimizer) -> list[dict[object, object]]:
    return [state for state in optimizer.state.values() if isinstance(state, dict)]


def _state_versions(optimizers: Sequence[Optimizer]) -> dict[object, int]:
    versions: dict[object, int] = {}
    for table in (table for optimizer in optimizers for table in _tables(optimizer)):
        for key, value in table.items():
            if isinstance(value, Tensor):
                versions[key] = versions.get(key, 0) + torch_internals.version(value)
    return versions


def _state_point(optimizer: Optimizer, keys: Collection[object]) -> UndoPoint:
    """The bindings in an optimizer's state and groups, and the values under ``keys``."""
    tables, room = _tables(optimizer), MOST_BYTES

    def fits(name: str, tensor: Tensor) -> bool:
        nonlocal room
        room -= tensor.nbytes
        return room >= 0

    point = UndoPoint([optimizer.state, *tables, *optimizer.param_groups], fits)
    for index, table in enumerate(tables):
        for key in filter(table.__contains__, keys):
            point.add(f"{index} [{key!r}]", table[key])
        for key in [key for key, value in table.items() if isinstance(value, list) and key not in keys]:
            point.add_container(table[key])  # as the history of LBFGS
    point.seal()
    return point
