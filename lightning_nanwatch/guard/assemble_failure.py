"""Put together all that is known of one failed step: its diagnosis, the state of the weights, and what may be tried."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.guard import extreme_inputs
from lightning_nanwatch.guard.flight import TrainingHistory
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.open_step import OpenStep
from lightning_nanwatch.guard.overflow import OverflowProbe, backoff_is_useless
from lightning_nanwatch.guard.record_search import RecordSearch
from lightning_nanwatch.guard.root_cause import DivergenceAnalyzer
from lightning_nanwatch.guard.update_watch import UpdateWatch
from lightning_nanwatch.guard.verdicts import MOST_RETRIES, Failure, Fault, Leeway, Retry, Undone
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.upcast import widened
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.early_writes import EarlyWrites
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch


class FailureBuilder:
    def __init__(
        self,
        loop: Loop,
        investigator: Diagnoser,
        updates: UpdateWatch,
        early: EarlyWrites,
        flight: TrainingHistory,
        reporter: Reporter,
    ) -> None:
        self._loop, self._ranks, self._investigator = loop, loop.ranks, investigator
        self._updates, self._early, self._attempt = updates, early, reporter.attempt
        self._probe, self.search = OverflowProbe(), RecordSearch()
        self.extreme_inputs = extreme_inputs.ExtremeInputs()
        self.root_cause = DivergenceAnalyzer(loop, flight, investigator.replayer, lambda: self.search.guilty["train"])

    def hides_a_fault(self, step: OpenStep, overflow: Fault) -> bool:
        def fails_unscaled() -> bool:
            replay = self._investigator.replay_of(step.records)
            return replay is not None and replay.run(looking_for="gradient").symptom is not None

        assert overflow.scaler_state is not None
        state, now = overflow.scaler_state, self._investigator.clock
        return self._probe.is_fault(state, now, lambda: self._ranks.all_ranks(fails_unscaled))

    def with_its_weights(self, step: OpenStep, fault: Fault, optimizer: Optimizer | None) -> Fault:
        """The weights are about to move, and the diagnosis will need those with which the step failed."""
        if optimizer is None:
            return fault
        named: dict[str, Tensor] = dict(self._loop.module.named_parameters())
        keeps = not self._investigator.replayer.obstacle_here(step.records) and not self._loop.traits.shards_the_model
        weights = {each: each.detach().to("cpu", copy=True) for each in named.values() if keeps and each.requires_grad}
        innocent = (
            frozenset() if keeps else frozenset(name for name, each in named.items() if not non_finite_kind(each))
        )
        return dataclasses.replace(fault, weights=weights, innocent=innocent)

    def examine(
        self, step: OpenStep, fault: Fault, undone: Undone | None, *, may_retry: bool, is_cleaned: bool
    ) -> Failure:
        """A failure of its own leaves the incident unknown."""
        failure = self._attempt(
            "examining a step", self._ranks.all_ranks, self._examine, step, fault, undone, may_retry
        )
        blank = step.records[-1].place.blank_incident(self._ranks, fault.symptom, fault.step)
        if failure is None:
            return Failure(blank, undone, fault=fault, records=step.records)
        failure = dataclasses.replace(failure, is_a_retry=step.retries > 0, is_cleaned=is_cleaned)
        if is_cleaned and fault.symptom.kind == "gradient":
            return failure
        if not fault.is_harmless:
            failure = self.with_root_cause(failure)
        is_explained = failure.incident.kind in ("divergence", "outlier")
        return failure if is_explained else self.with_records(self._investigator, failure)

    def with_root_cause(self, failure: Failure) -> Failure:
        is_a_spike = failure.incident.kind == "outlier"
        look = self.root_cause.of_a_spike if is_a_spike else self.root_cause.of_a_failure
        return self._attempt("looking for a divergence", self._ranks.all_ranks, look, failure) or failure

    def examine_evaluation(self, alone: Diagnoser, record: RecordedBatch, fault: Fault, leeway: Leeway) -> Failure:
        replay = alone.replay_of([record])
        incident = alone.investigate([record], fault, replay)
        unrecorded = replay is not None and replay.unrecorded
        replay = replay and alone.replay_of([record])  # the diagnosis may have shown that it cannot be repeated
        may_retry = leeway.retries < MOST_RETRIES and replay is not None and not unrecorded
        failure = Failure(incident, None, False, fault, [record], replay, may_retry, leeway.retries > 0, leeway)
        return self.with_records(alone, failure)

    def of_extreme_inputs(
        self, alone: Diagnoser, record: RecordedBatch, peaks: Mapping[str, Tensor], leeway: Leeway
    ) -> Failure | None:
        """For a validation batch whose values are finite."""
        fields = self.extreme_inputs.suspects(record.place.dataloader_idx, peaks)
        replay = alone.replay_of([record]) if fields and leeway.retries < MOST_RETRIES else None
        found = replay and self.extreme_inputs.examine(replay, fields, self.search.guilty["validate"])
        if not found:
            return None
        fault = Fault(extreme_inputs.SYMPTOM, record.place.step)
        return Failure(found[0], None, False, fault, [record], replay, True, leeway.retries > 0, leeway, True, found[1])

    def with_records(self, investigator: Diagnoser, failure: Failure) -> Failure:
        def search() -> Failure:
            replay = failure.replay or investigator.replayer.of(failure.records)
            usual = self.extreme_inputs.usual(failure.records[0].place.dataloader_idx) if failure.is_evaluation else {}
            traced = dataclasses.replace(failure, is_data_fault=investigator.is_data_fault(failure.incident))
            return self.search(traced, replay, usual)

        return self._attempt("looking for the records", investigator.ranks.all_ranks, search) or failure

    def retry(self, failure: Failure, change: Change | None) -> Retry:
        """Go back to where the step began."""
        first, portions = failure.records[0], (change.portions if change else None) or {}
        first.rewind()
        if failure.fault is not None and failure.fault.scaler_state is not None:
            self._loop.restore_scale(failure.fault.scaler_state)
        batches = []
        for at, record in enumerate(failure.records):
            portion = (
                portions[at] if at in portions else MicroBatch(record.copy.fresh(), record.contents, record.weightless)
            )
            batches.append((record, portion))
        return Retry(batches)

    def retry_with_master_weights(self, failure: Failure) -> Retry:
        """The step was undone before the model was widened. To rewind it now would bring 16-bit tensors back."""
        failure.records[0].randomness.restore()
        portions = [MicroBatch(each.copy.fresh(widened), each.contents, each.weightless) for each in failure.records]
        return Retry(list(zip(failure.records, portions, strict=True)))

    def _examine(self, step: OpenStep, fault: Fault, undone: Undone | None, may_retry: bool) -> Failure:
        if earlier := self._updates.earlier_damage():
            return earlier
        if fault.incident is not None and fault.incident.kind == "spike":
            return Failure(fault.incident, undone, records=step.records)
        replay = self._investigator.replay_of(step.records, fault)
        incident = self._investigator.investigate(step.records, fault, replay, undone)
        written = frozenset(replay.written) if replay else frozenset()
        self._early.learn(written)
        unrecorded = frozenset(replay.unrecorded if replay else ())
        if replay is not None and self._investigator.replayer.obstacle(step.records):  # as the diagnosis has shown
            replay = None
        if undone is not None:
            undone = dataclasses.replace(undone, lost_weights=undone.lost_weights | written - undone.restored_weights)
        for_good = undone.lost_weights if undone else frozenset()
        incident, damaged = self._updates.after_failure(incident, dropped=undone is not None, written=for_good)
        if undone is None:
            return Failure(incident, None, damaged, fault, step.records, replay)
        if lost := sorted(undone.lost_weights):  # new to being written, or beyond the limit of copies
            note = f"the step wrote to {listed(lost)}, which had no copy and could not be put back"
            incident = dataclasses.replace(incident, notes=(*incident.notes, note))
        if lost := sorted(undone.lost_state):
            note = f"{listed(lost)} had never changed before, so it was not copied, and could not be put back"
            incident = dataclasses.replace(incident, notes=(*incident.notes, note))
        if unrecorded:
            note = f"the step also changes {listed(sorted(unrecorded))}, which had no copy and could not be put back"
            incident = dataclasses.replace(incident, notes=(*incident.notes, note))
        if incident.phase == "input" and len(step.records) == 1:
            # Chance had no part in this fault: go on as if the batch had never come.
            step.records[0].randomness.restore()
        if fault.scaler_state is not None and backoff_is_useless(incident.kind, scale := fault.scaler_state["scale"]):
            state = self._probe.state_to_go_back_to(incident.kind, fault.scaler_state)
            if state["scale"] != scale:
                note = f"the loss scale had fallen to {scale:g} for nothing, and is {state['scale']:g} again"
                incident = dataclasses.replace(incident, notes=(*incident.notes, note))
            self._loop.restore_scale(state)
            fault = dataclasses.replace(fault, scaler_state=state)
        can_retry = replay is not None and undone.is_whole and not unrecorded and not step.was_interrupted
        may_retry = may_retry and can_retry and not damaged and not self._loop.traits.keeps_update
        return Failure(incident, undone, damaged, fault, step.records, replay, may_retry)
