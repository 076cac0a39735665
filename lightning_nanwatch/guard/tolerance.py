"""Faults that never reach the weights: a loss whose gradients are sound, and gradients that the user's code cleans."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base import memory, torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, parameters_in, with_inner_optimizers
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.guard.check import Reading
from lightning_nanwatch.guard.flight import Point
from lightning_nanwatch.guard.verdicts import Fault, Tolerated
from lightning_nanwatch.incident import NOT_REPLAYED, Incident
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.time_series import SMOOTHING
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay import confinement, outside_the_step
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.host_copies import Staging
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.training_state import Inventory
from lightning_nanwatch.state.undo_point import UndoPoint

EXPLOSION = 100
"""Gradients are not sound if their norm is this many times the largest of the steps before the last few."""
MOST_FRUITLESS = 3
"""So many trials may show that an update is not cleaned. A trial of a custom optimizer copies all of its state."""
_MOST_TOLERATED = 100
_OPTIMIZERS_OWN = ("state", "param_groups")


class Tolerance:
    """It decides alike on all ranks, since they share their faults."""

    def __init__(self, loop: Loop, survey: MutableStateTracker, inventory: Inventory) -> None:
        self._loop, self._survey, self._inventory = loop, survey, inventory
        self._tolerated: list[tuple[Hashable, Tolerated]] = []
        self._not_cleaned: list[tuple[Hashable, tuple[str, ...]]] = []

    def add(self, fault: Fault, incident: Incident, action: str) -> None:
        """From now on, steps with the same symptoms are applied, and counted without a diagnosis."""
        repeat = dataclasses.replace(incident, notes=(*incident.notes, NOT_REPLAYED), samples=(), records=())
        self._tolerated.append((_symptoms_of(fault), Tolerated(repeat, action, frozenset(fault.bad_gradients))))
        del self._tolerated[:-_MOST_TOLERATED]

    def find(self, fault: Fault) -> Tolerated | None:
        if not (fault.is_harmless or fault.may_be_cleaned):
            return None
        alike = (known for symptoms, known in self._tolerated if symptoms == _symptoms_of(fault))
        return next((known for known in alike if known.bad_gradients.issuperset(fault.bad_gradients)), None)

    def as_if_finite(self, reading: Reading) -> Reading:
        """With the norm of the gradients that are finite, and no loss unless that is."""
        assert reading.update is not None
        update, norm = reading.update, reading.update.norm
        if not math.isfinite(norm):
            norm = self._norm_of_the_finite(gradients_in(update.optimizer)) / update.still_scaled_by
        loss = update.loss if update.loss is None or math.isfinite(update.loss) else None
        return reading._replace(fault=None, update=dataclasses.replace(update, loss=loss, norm=norm, finite=True))

    def gradients_to_try(self, fault: Fault, optimizer: Optimizer | None) -> dict[Tensor, Tensor]:
        """Those of an update that is being dropped, if code of the user's would have had them first."""
        traits, key = self._loop.traits, (_symptoms_of(fault), fault.bad_gradients)
        if optimizer is None or not fault.may_be_cleaned or traits.keeps_weights or traits.keeps_update:
            return {}
        if key in self._not_cleaned or len(self._not_cleaned) >= MOST_FRUITLESS:
            return {}
        if not (self._loop.clipping.is_custom or _has_own_step(optimizer)):
            return {}
        return {param: param.grad for param in parameters_in(optimizer) if param.grad is not None}

    def is_cleaned(self, fault: Fault, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> bool:
        """Whether the dropped update, tried and taken back, leaves the weights and the optimizer's state finite."""
        ranks, tensors = self._loop.ranks, list(gradients.values())
        has_nothing_to_teach = fault.symptom.kind == "loss" and not self._norm_of_the_finite(tensors) > 0
        if ranks.any(confinement.obstacle() is not None):
            return False
        if has_nothing_to_teach or not ranks.any(
            any(map(non_finite_kind, tensors))
        ):  # a manual step may have zeroed them
            return False
        with Sandbox(self._loop, self._survey).entered(UndoPoint([], None), {}):
            for param, gradient in gradients.items():
                param.grad = gradient
            try:
                self._confined(lambda: self._loop.clip(optimizer))
                is_clean = not ranks.any(any(map(non_finite_kind, gradients_in(optimizer))))
                is_clean = is_clean or _has_own_step(optimizer) and self._steps_cleanly(optimizer)
            except (Exception, Refused):  # as with error_if_nonfinite=True
                is_clean = False
        if not all(ranks.gather(is_clean)):
            self._not_cleaned.append((_symptoms_of(fault), fault.bad_gradients))
            return False
        return True

    def _steps_cleanly(self, optimizer: Optimizer) -> bool:
        """A whole copy is taken, since an optimizer may write with kernels of its own, which no mode would see."""
        inventory, ranks = self._inventory, self._loop.ranks
        if ranks.any(2 * snapshot.size_of(inventory) * self._loop.traits.ranks_on_node > memory.free_host_bytes()):
            return False
        members = with_inner_optimizers(optimizer)
        attributes = UndoPoint(list(map(vars, members)), lambda name, tensor: True)
        for index, member in enumerate(members):
            for key in vars(member).keys() - _OPTIMIZERS_OWN:
                attributes.add(f"{index}.{key}", vars(member)[key], whole=True)
        attributes.seal()
        before = snapshot.Snapshot(self._loop.step, inventory, [], UndoPoint([], None), Staging(pinned=False))
        try:
            self._confined(lambda: type(optimizer).step(optimizer, lambda: torch.zeros(())))  # type: ignore[arg-type,return-value]
            written = [*parameters_in(optimizer), *(moment for *_, moment in inventory.moments())]
            return not norms.may_be_non_finite(written, ranks)
        finally:
            attributes.restore()
            before.restore()

    def _confined(self, run: Callable[[], Any]) -> None:
        """If one rank's trial is refused, all are."""
        confined = Confinement(self._survey.modules.values())
        with contextlib.suppress(Refused), confined.entered():
            run_as_step(run)
        if self._loop.ranks.any(confined.reason is not None):
            raise Refused

    def _norm_of_the_finite(self, gradients: Sequence[Tensor]) -> float:
        ranks = self._loop.ranks
        spoiled = ranks.gather([bool(non_finite_kind(gradient)) for gradient in gradients])
        return norms.norm([gradient for gradient, *bad in zip(gradients, *spoiled, strict=True) if not any(bad)], ranks)


def with_its_gradients_judged(fault: Fault, norm: float, points: Sequence[Point]) -> Fault:
    """A loss that overflows while the gradients explode is not harmless, although they are still finite."""
    if not fault.is_harmless:
        return fault
    usual = max((point.norm for point in list(points)[: -SMOOTHING if len(points) > SMOOTHING else 1]), default=0.0)
    has_exploded = norm > EXPLOSION * usual > 0 or not math.isfinite(norm)
    return dataclasses.replace(fault, is_harmless=not has_exploded, has_gradients=norm > 0)


def _symptoms_of(fault: Fault) -> Hashable:
    """A rule that cleans NaN may leave an infinity as it is."""
    return None if fault.is_harmless else (fault.symptom.kind, fault.symptom.worst)


def _has_own_step(optimizer: Optimizer) -> bool:
    hooks = [hook for member in with_inner_optimizers(optimizer) for hook in torch_internals.step_pre_hooks(member)]
    return outside_the_step.is_custom(optimizer) or not all(map(_is_ours, hooks))


def _is_ours(hook: object) -> bool:
    hook = getattr(hook, "__wrapped__", hook)
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("lightning_nanwatch.")
