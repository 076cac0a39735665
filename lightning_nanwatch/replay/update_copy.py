"""Keep what an update starts from, so that a custom optimizer or clipping rule can be run again under the tracer."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import family, parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.advice import UNTRIED
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.spans import worst_of
from lightning_nanwatch.replay.aside import Aside, birth_in
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.undo_point import UndoPoint

ALWAYS_BYTES = 4 * 2**20
"""Of weights, gradients and state together. So little is copied before every update."""
MOST_BYTES = 256 * 2**20
"""So much before the first few, and before all that follow a bad one."""


def is_custom(optimizer: Optimizer) -> bool:
    """Torch's own optimizers are explained from their settings and state, without a copy."""
    return any(not type(each).step.__module__.startswith("torch.") for each in family(optimizer))


def size_of(optimizer: Optimizer) -> float:
    """In bytes. It is infinite if some tensor cannot be copied as plain numbers."""
    tensors = list(_tensors(optimizer))
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided for each in tensors)
    return sum(each.nbytes for each in tensors) if is_plain else float("inf")


class UpdateCopy:
    """Make it before clipping. It takes one operator for each dtype."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, members = optimizer, list(family(optimizer))
        self._gradients = {each: id(each.grad) for each in parameters_in(optimizer) if each.grad is not None}
        self._states = [(each.state, {key: _shallow(state) for key, state in each.state.items()}) for each in members]
        tables = [*map(vars, members), *(group for each in members for group in each.param_groups)]
        self._tables = [(table, dict(table)) for table in tables]
        groups: defaultdict[object, list[Tensor]] = defaultdict(list)
        for tensor in _tensors(optimizer):
            groups[tensor.dtype, tensor.device].append(tensor)
        with torch.no_grad():
            self._flat = [([(id(each), each.shape) for each in group], _joined(group)) for group in groups.values()]

    def with_its_birth(self, incident: Incident, parameter: Tensor, replay: Replay) -> Incident | None:
        """``incident`` is of this update, which spoiled ``parameter`` or its state. ``replay`` lends its sandbox."""
        optimizer, loop, copies, clipped = self._optimizer, replay.loop, self._copies(), []
        weights = {each: copies[id(each)] for each in parameters_in(optimizer) if id(each) in copies}

        closure: Any = lambda: torch.zeros(())  # noqa: E731  (the gradients are there already)

        def run() -> None:
            loop.clip(optimizer)
            clipped.append(parameter.grad is not None and bool(worst_of(parameter.grad)))
            type(optimizer).step(optimizer, closure)

        def spoiled(_: None) -> Tensor | None:
            states = [state for member in family(optimizer) if isinstance(state := member.state.get(parameter), dict)]
            tensors = [parameter, *(each for state in states for each in state.values() if isinstance(each, Tensor))]
            return next(filter(worst_of, tensors), None)

        with replay.sandbox().entered(UndoPoint([], None), weights) as patches:
            self._go_back(patches, copies)
            born = birth_in(Aside(run, spoiled, incident.tensor or ""), loop.module, loop.ranks, incident)
        if born is None:
            return None
        where = "configure_gradient_clipping" if clipped[0] else f"{type(optimizer).__name__}.step"
        return dataclasses.replace(
            born,
            phase="optimizer",
            module=incident.module,
            tensor=incident.tensor,
            cause=f"{(incident.cause or '').partition(': ')[0]}: in {where}, {born.cause}",
            advice=born.advice and born.advice.replace(f"{UNTRIED}: ", f"{UNTRIED}: in {where}, "),
        )

    def _copies(self) -> dict[int, Tensor]:
        """By the id that each tensor had. Each has a storage of its own, by which the tracer tells them apart."""
        return {
            key: part.view(shape).clone()
            for shapes, flat in self._flat
            for (key, shape), part in zip(shapes, flat.split([shape.numel() for _, shape in shapes]), strict=True)
        }

    def _go_back(self, patches: Patches, copies: dict[int, Tensor]) -> None:
        def earlier(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: earlier(each) for key, each in value.items()}
            return copies.get(id(value), value) if isinstance(value, Tensor) else copy.copy(value)

        for parameter, key in self._gradients.items():
            parameter.grad = copies[key]
        tables: list[Any] = [*self._tables, *((table, earlier(then)) for table, then in self._states)]
        for table, then in tables:
            patches.callback(_refill, table, dict(table))
            _refill(table, then)


def _tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for parameter in parameters_in(optimizer):
        if parameter.grad is not None:
            yield from (parameter, parameter.grad)
    for member in family(optimizer):
        for state in member.state.values():
            yield from (
                each for each in (state.values() if isinstance(state, dict) else [state]) if torch.is_tensor(each)
            )


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch_internals.concatenated(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def _shallow(state: Any) -> Any:
    return dict(state) if isinstance(state, dict) else state


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)
