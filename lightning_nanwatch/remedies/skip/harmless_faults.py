"""Faults that never reach the weights: a NaN loss with finite gradients, and gradients that the user's code cleans."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base import memory, torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, parameters_in, with_inner_optimizers
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Fault, Plan, Update, with_notes
from lightning_nanwatch.incident import NOT_REPLAYED, Incident
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay import confinement, hooks_and_updates
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.host_copies import Staging
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.training_state import Inventory
from lightning_nanwatch.state.undo_point import UndoPoint

MOST_FRUITLESS = 3
"""So many trials may show that an update is not cleaned. A trial of a custom optimizer copies all of its state."""
_OPTIMIZERS_OWN = ("state", "param_groups")


class _Tolerated(NamedTuple):
    symptoms: Hashable
    bad_gradients: frozenset[str]
    incident: Incident
    action: str


@dataclass(eq=False)
class HarmlessFaults(Detector):
    """Once a policy tolerates a fault, steps with the same symptoms are applied, and counted without a diagnosis."""

    loop: Loop
    tracker: MutableStateTracker
    inventory: Inventory

    def __post_init__(self) -> None:
        self._tolerated: deque[_Tolerated] = deque(maxlen=CAPACITY)
        self._excused: list[_Tolerated] = []
        """In the present step."""
        self._not_cleaned: list[Hashable] = []
        self._to_try: tuple[Optimizer, dict[Tensor, Tensor]] | None = None

    def idle_for(self, step: int) -> float:
        return 0 if self._excused else math.inf

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if plan is not None and plan.tolerates and (fault := failure.fault):
            repeat = with_notes(replace(failure.incident, samples=(), records=()), NOT_REPLAYED)
            self._tolerated.append(
                _Tolerated(_symptoms_of(fault), frozenset(fault.bad_gradients), repeat, plan.tolerates)
            )

    def excuse(self, update: Update, fault: Fault) -> Update | None:
        """With the norm of the gradients that are finite, and no loss unless that is."""
        alike = (known for known in self._tolerated if known.symptoms == _symptoms_of(fault))
        known = next((known for known in alike if known.bad_gradients.issuperset(fault.bad_gradients)), None)
        if known is None or not (fault.is_harmless or fault.may_be_cleaned):
            return None
        norm = update.norm
        if not math.isfinite(norm):
            norm = self.loop.ranks.all_ranks(self._finite_norm, gradients_in(update.optimizer)) / update.still_scaled_by
        self._excused.append(known)
        return replace(update, loss=update.loss if math.isfinite(update.loss or 0) else None, norm=norm, finite=True)

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        excused, self._excused = self._excused if step.verdict.passed and not step.retries else [], []
        repeats = [(replace(known.incident, step=step.batches[0].position.step), known.action) for known in excused]
        return [Failure(repeat, default_plan=Plan("reported", action), ask_only=()) for repeat, action in repeats]

    def dropped(self, step: OpenStep, fault: Fault, optimizer: Optimizer | None) -> None:
        """Keep the gradients, if code of the user's would have had them first."""
        self._to_try = None
        if optimizer is None or not fault.may_be_cleaned or self.loop.traits.keeps_weights:
            return
        # Of a NaN loss a skip is the better cure, so its update is tried only if skipping may get nowhere.
        if fault.symptom.kind != "gradient" and not step.follows_a_drop:
            return
        if (_symptoms_of(fault), fault.bad_gradients) in self._not_cleaned or len(self._not_cleaned) >= MOST_FRUITLESS:
            return
        if self.loop.clipping.is_custom or _has_own_step(optimizer):
            self._to_try = (
                optimizer,
                {param: param.grad for param in parameters_in(optimizer) if param.grad is not None},
            )

    def after_undo(self, fault: Fault) -> Fault:
        to_try, self._to_try = self._to_try, None
        return (
            replace(fault, is_cleaned=self.loop.ranks.all_ranks(self._is_cleaned, fault, *to_try)) if to_try else fault
        )

    def _is_cleaned(self, fault: Fault, optimizer: Optimizer, gradients: Mapping[Tensor, Tensor]) -> bool:
        """Whether the dropped update, tried and taken back, leaves the weights and the optimizer's state finite."""
        ranks, tensors = self.loop.ranks, list(gradients.values())
        has_nothing_to_teach = fault.symptom.kind == "loss" and not self._finite_norm(tensors) > 0
        if ranks.any(confinement.obstacle() is not None):
            return False
        if has_nothing_to_teach or not ranks.any(
            any(map(non_finite_kind, tensors))
        ):  # a manual step may have zeroed them
            return False
        with Sandbox(self.loop, self.tracker).entered(UndoPoint([], None), {}):
            for param, gradient in gradients.items():
                param.grad = gradient
            try:
                self._confined(lambda: self.loop.clip(optimizer))
                is_clean = not ranks.any(any(map(non_finite_kind, gradients_in(optimizer))))
                is_clean = is_clean or _has_own_step(optimizer) and self._steps_cleanly(optimizer)
            except (Exception, Refused):  # as with error_if_nonfinite=True
                is_clean = False
        if all(ranks.gather(is_clean)):
            return True
        self._not_cleaned.append((_symptoms_of(fault), fault.bad_gradients))
        return False

    def _steps_cleanly(self, optimizer: Optimizer) -> bool:
        """A whole copy is taken, since an optimizer may write with kernels of its own, which no mode would see."""
        inventory, ranks = self.inventory, self.loop.ranks
        if ranks.any(2 * snapshot.size_of(inventory) * self.loop.traits.ranks_on_node > memory.free_host_bytes()):
            return False
        members = with_inner_optimizers(optimizer)
        attributes = UndoPoint(list(map(vars, members)), lambda name, tensor: True)
        for index, member in enumerate(members):
            for key in vars(member).keys() - _OPTIMIZERS_OWN:
                attributes.add(f"{index}.{key}", vars(member)[key], whole=True)
        attributes.seal()
        before = snapshot.Snapshot(self.loop.step, inventory, [], UndoPoint([], None), Staging(pinned=False))
        try:
            self._confined(lambda: type(optimizer).step(optimizer, lambda: torch.zeros(())))  # type: ignore[arg-type,return-value]
            written = [*parameters_in(optimizer), *(moment for *_, moment in inventory.moments())]
            return not norms.may_be_non_finite(written, ranks)
        finally:
            attributes.restore()
            before.restore()

    def _confined(self, run: Callable[[], Any]) -> None:
        """If one rank's trial is refused, all are."""
        confined = Confinement(self.tracker.modules.values())
        with contextlib.suppress(Refused), confined.entered():
            run_as_step(run)
        if self.loop.ranks.any(confined.reason is not None):
            raise Refused

    def _finite_norm(self, gradients: Sequence[Tensor]) -> float:
        """Of those that are finite on every rank."""
        are_bad = self.loop.ranks.gather([bool(non_finite_kind(grad)) for grad in gradients])
        return norms.norm(
            [grad for grad, *bad in zip(gradients, *are_bad, strict=True) if not any(bad)], self.loop.ranks
        )


def _symptoms_of(fault: Fault) -> Hashable:
    """A rule that cleans NaN may leave an infinity as it is."""
    return None if fault.is_harmless else (fault.symptom.kind, fault.symptom.worst)


def _has_own_step(optimizer: Optimizer) -> bool:
    hooks = [hook for member in with_inner_optimizers(optimizer) for hook in torch_internals.step_pre_hooks(member)]
    return hooks_and_updates.is_custom(optimizer) or not all(map(_is_ours, hooks))


def _is_ours(hook: object) -> bool:
    hook = getattr(hook, "__wrapped__", hook)
    return getattr(getattr(hook, "func", hook), "__module__", "").startswith("lightning_nanwatch.")
