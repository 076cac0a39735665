"""Put together all that is known of a failed training step: its diagnosis, the weights, and what may be tried."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.grad_scaler import ScalerOverflows
from lightning_nanwatch.guard.history import SMOOTHING, TrainingHistory
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import MAX_RETRIES, Failure, Fault, UndoResult, with_notes
from lightning_nanwatch.guard.weight_check import WeightCheck
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.early_writes import EarlyWrites

_EXPLOSION = 100
"""Gradients have exploded if their norm is this many times the largest of the steps before the last few."""


@dataclass
class FailureBuilder:
    loop: Loop
    diagnoser: Diagnoser
    weight_check: WeightCheck
    early_writes: EarlyWrites
    history: TrainingHistory
    overflows: ScalerOverflows

    def with_gradients_judged(self, fault: Fault, norm: float) -> Fault:
        """A loss that overflows while the gradients explode is not harmless, although they are still finite."""
        if not fault.is_harmless:
            return fault
        steps = list(self.history.steps)
        usual = max((stats.norm for stats in steps[: -SMOOTHING if len(steps) > SMOOTHING else 1]), default=0.0)
        has_exploded = norm > _EXPLOSION * usual > 0 or not math.isfinite(norm)
        return replace(fault, is_harmless=not has_exploded, has_gradients=norm > 0)

    def with_weights(self, step: OpenStep, fault: Fault) -> Fault:
        """The weights are about to move, and the diagnosis will need those with which the step failed."""
        named = dict(self.loop.module.named_parameters())
        if self.diagnoser.replayer.obstacle_here(step.batches) or self.loop.traits.shards_the_model:
            return replace(
                fault, finite_before=frozenset(name for name, param in named.items() if not non_finite_kind(param))
            )
        trainable: list[Tensor] = [param for param in named.values() if param.requires_grad]
        return replace(fault, weights={param: param.detach().to("cpu", copy=True) for param in trainable})

    def build(self, step: OpenStep, fault: Fault, undone: UndoResult | None) -> Failure:
        batches = step.batches
        if earlier := self.weight_check.earlier_damage():
            return earlier
        if fault.incident is not None and fault.incident.kind == "spike":
            return Failure(fault.incident, None, batches, undone=undone)
        replay = self.diagnoser.replay_of(batches, fault)
        incident = self.diagnoser.diagnose(batches, fault, replay, undone)
        written, unrecorded = (frozenset(replay.written), sorted(replay.unrecorded)) if replay else (frozenset(), [])
        self.early_writes.learn(written)
        if replay is not None and self.diagnoser.replayer.obstacle(batches):  # as the diagnosis has shown
            replay = None
        if undone is not None:
            undone = replace(undone, lost_weights=undone.lost_weights | written - undone.restored_weights)
        incident, is_damaged = self.weight_check.after_failure(incident, undone)
        if undone is None:
            return Failure(incident, fault, batches, replay, None, is_damaged)
        incident = with_notes(incident, *_what_stays(undone, unrecorded))
        if incident.phase == "input" and len(batches) == 1:
            batches[0].randomness.restore()  # chance had no part in this fault: go on as if the batch had never come
        if fault.scaler_state and (state := self.overflows.state_to_restore(incident.kind, fault.scaler_state)):
            if state["scale"] != (scale := fault.scaler_state["scale"]):
                note = f"the loss scale had fallen to {scale:g} for nothing, and is {state['scale']:g} again"
                incident = with_notes(incident, note)
            self.loop.restore_scale(state)
            fault = replace(fault, scaler_state=state)
        is_undone = undone.is_complete and not (unrecorded or step.was_interrupted or is_damaged)
        may_retry = replay is not None and is_undone and self.loop.traits.can_retry and step.retries < MAX_RETRIES
        return Failure(incident, fault, batches, replay, undone, is_damaged, may_retry)


def _what_stays(undone: UndoResult, unrecorded: Sequence[str]) -> Iterator[str]:
    if lost := sorted(undone.lost_weights):  # new to being written, or beyond the limit of copies
        yield f"the step wrote to {listed(lost)}, which had no copy and could not be put back"
    if lost := sorted(undone.lost_state):
        yield f"{listed(lost)} had never changed before, so it was not copied, and could not be put back"
    if unrecorded:
        yield f"the step also changes {listed(unrecorded)}, which had no copy and could not be put back"
