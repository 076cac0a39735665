"""Diagnose: turn a fault into an incident, by replay where that is allowed and affordable, else by inspection."""

import dataclasses
import re
import traceback
from collections.abc import Hashable, Sequence

import torch

from lightning_nanwatch.base import errors
from lightning_nanwatch.diagnosis.diagnose import (
    Diagnosis,
    FindKnown,
    OriginalStep,
    UntrustedReplay,
    diagnose,
    diagnose_without_replay,
    sanitized_outcome,
    suspects_among,
    unknown,
)
from lightning_nanwatch.diagnosis.graph import StepTensor, named_tensors
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.verdicts import Fault, Undone
from lightning_nanwatch.incident import NOT_REPLAYED, Incident
from lightning_nanwatch.numerics.value_range import bad_rows
from lightning_nanwatch.replay import outside_the_step
from lightning_nanwatch.replay.budget import MOST_IN_WINDOW, WINDOW, ReplayBudget
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay, Replayer
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_DEVICE_FAILURES = ("out of memory", "can't allocate memory", "CUDA error", "CUBLAS_STATUS", "device-side assert")
_MOST_CULPRITS = 100
_SPEAKS_OF_NAN = re.compile(r"\b(nans?|infs?|(non-?|in)?finite)\b", re.IGNORECASE)


class Diagnoser:
    def __init__(
        self, loop: Loop, replayer: Replayer, known: FindKnown, of_the_batch: dict[Hashable, bool] | None = None
    ) -> None:
        """``of_the_batch`` is by culprit, and is shared with the run's other investigator."""
        self.clock = 0
        """Steps so far."""
        self.replayer, self.ranks = replayer, replayer.ranks
        self._loop, self._known = loop, known
        self._budget = ReplayBudget()
        self._harmless: set[str] = set()
        self._explained_errors: set[Hashable] = set()
        """Where a step that cannot be replayed has raised because of a non-finite value."""
        self._of_the_batch = {} if of_the_batch is None else of_the_batch
        self._candidates: dict[Hashable, tuple[Repair, ...]] = {}

    def candidates(self, incident: Incident) -> tuple[Repair, ...]:
        """The stable forms that this culprit called for when it was last traced."""
        return self._candidates.get(incident.key, ())

    def is_data_fault(self, incident: Incident) -> bool:
        """Whether this culprit is known to owe nothing to the weights. It holds a collective."""
        return incident.phase == "input" or self.ranks.any(self._of_the_batch.get(incident.key, False))

    def replay_of(self, records: Sequence[RecordedBatch], fault: Fault | None = None) -> Replay | None:
        """``None`` if some rank may not run these batches again."""
        if self.replayer.obstacle(records):
            return None
        return self.replayer.of(records, fault.weights if fault else None)

    def learn_harmless(self, record: RecordedBatch) -> None:
        """What is non-finite in a healthy step is not to be accused by inspection."""
        tensors = [named for named in self._tensors(record) if named.phase != "parameter"]
        self._harmless |= {named.name for named in suspects_among(tensors)}

    def is_meant(self, records: Sequence[RecordedBatch]) -> bool:
        """Whether the step wrote a buffer's infinity as a constant, as the reset of a running minimum does."""
        if (replay := self.replay_of(records)) is None:
            return False
        outcome = replay.run(looking_for="buffer", observer=(tracer := Tracer(replay.module)))
        origin = tracer.culprit()
        return outcome.symptom is not None and all(self.ranks.gather(origin is None or origin.is_intended))

    def investigate(
        self, records: Sequence[RecordedBatch], fault: Fault, replay: Replay | None, undone: Undone | None = None
    ) -> Incident:
        """The same on all ranks. A failure of its own gives the phase "unknown"."""
        if fault.incident is not None:
            return fault.incident
        here = records[-1].place.blank_incident(self.ranks, fault.symptom, fault.step)
        blank = self.ranks.gather(here)[fault.rank or 0]
        if fault.rank is None and self.ranks.size > 1:
            blank = dataclasses.replace(blank, rank=None, host=None, device=None)
        try:
            return self.ranks.all_ranks(self._investigate, records, fault, replay, undone or Undone(), blank, here)
        except Exception as error:
            return unknown(blank, f"the diagnosis itself failed with {errors.describe(error)}")

    def explain(self, records: Sequence[RecordedBatch], error: Exception) -> tuple[Incident | None, bool]:
        """The incident behind an exception, if a non-finite value is, and whether the step runs through without that.

        The other ranks know nothing of it, so this takes an investigator that works alone.
        """
        is_fatal = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_fatal or any(text in str(error) for text in _DEVICE_FAILURES):
            return None, False
        fault = Fault(Symptom("exception", type(error).__name__), records[-1].place.step)
        why = self.replayer.obstacle_here(records)
        if why is None and self._loop.traits.shards_the_model:
            why = "the other ranks are not there for a replay"
        replay = None if why else self.replayer.of(records)
        healed = None if replay is None else sanitized_outcome(replay)
        if replay is not None and healed is None and replay.run(looking_for="exception").needs_peers:
            why = "the other ranks are not there for a replay"
        # With harmless numbers a step may raise all the same, as when they do not add up to 1.
        admits = not self.ranks.has_peers and bool(_SPEAKS_OF_NAN.search(str(error)))
        known = self.replayer.unrepeatable
        unrepeatable = known.why(records[0].place.stage) if known else None
        if why := why or unrepeatable:
            here = records[-1].place.blank_incident(self.ranks, fault.symptom)
            suspects = self._suspects(records, frozenset())
            # A healed replay that differs has got past the exception, to where the step reaches outside.
            is_sure = bool(unrepeatable) and not self.ranks.has_peers
            is_sure = is_sure and (admits or healed is not None or _place_of(error) in self._explained_errors)
            found = diagnose_without_replay(self._loop.module, suspects, here, why) if suspects or is_sure else None
            self._explained_errors.update([_place_of(error)] if is_sure else [])
            return found, is_sure
        if healed is None and not admits:
            return None, False
        is_cured = healed is not None and healed.error is None
        is_rationed = not self._budget.allows(self._signature(records, fault), self.clock)
        incident = self.investigate(records, fault, replay)
        if incident.phase == "unknown" and not (is_rationed and is_cured):
            return None, False
        return incident, is_cured or admits

    def _investigate(
        self,
        records: Sequence[RecordedBatch],
        fault: Fault,
        replay: Replay | None,
        undone: Undone,
        blank: Incident,
        here: Incident,
    ) -> Incident:
        changed = undone.lost_state | undone.lost_weights | records[0].state.lost()
        if replay is None:
            found = self._inspect(records, changed | fault.innocent, blank, here, self.replayer.obstacle(records) or "")
            alike = self._known(dataclasses.replace(found, kind="not_reproduced")) if found.phase == "unknown" else None
            # Whether one device has them all is what tells faulty hardware.
            return self._repeat(alike, records, blank) if alike and alike.symptom == found.symptom else found
        signature = self._signature(records, fault)
        if not self._budget.allows(signature, self.clock):
            if usual := self._budget.usual_culprit(signature):
                return self._repeat(usual, records, blank)
            return unknown(blank, f"the step was not replayed, after {MOST_IN_WINDOW} replays in {WINDOW} steps")
        indices = tuple(record.place.batch_idx for record in records)
        is_exact = fault.scaler_state is None and not self._loop.traits.hooks_touch_gradients
        spreads = fault.symptom.kind != "gradient" or not is_exact
        original = OriginalStep(
            fault.symptom, here, indices, fault.losses, changed, fault.spoiled, spreads, undone.restored_weights
        )
        try:
            diagnosis = diagnose(replay, original, blank, self._known)
            incident = self._further_back(self._remember(diagnosis), replay)
        except UntrustedReplay as reason:
            incident = self._inspect(records, changed | fault.innocent, blank, here, str(reason))
        self._budget.spend(signature, self.clock, incident)
        return incident

    def _further_back(self, incident: Incident, replay: Replay) -> Incident:
        """A bad input may have been born in a hook, after the loader gave it."""
        if incident.phase != "input":
            return incident
        own = outside_the_step.with_its_birth(incident, replay) if incident.rank == self.ranks.rank else None
        return self.ranks.first(own) or incident

    def _remember(self, diagnosis: Diagnosis) -> Incident:
        self._candidates.pop(diagnosis.incident.key, None)
        if diagnosis.candidates:
            self._candidates[diagnosis.incident.key] = diagnosis.candidates
        self._of_the_batch[diagnosis.incident.key] = diagnosis.is_data_fault
        for table in (self._candidates, self._of_the_batch):
            if len(table) > _MOST_CULPRITS:
                del table[next(iter(table))]
        return diagnosis.incident

    def _inspect(
        self, records: Sequence[RecordedBatch], excused: frozenset[str], blank: Incident, here: Incident, why: str
    ) -> Incident:
        module, suspects = self._loop.module, self._suspects(records, excused)
        found = self.ranks.first(diagnose_without_replay(module, suspects, here, why) if suspects else None)
        return found or diagnose_without_replay(module, [], blank, why)

    def _repeat(self, usual: Incident, records: Sequence[RecordedBatch], blank: Incident) -> Incident:
        """The known culprit at this step's position. Its rows are known only if it is in the batch."""
        inputs = [(record, named) for record in records for named in _batch_tensors(record)]
        rows = [(record, bad_rows(named.tensor)) for record, named in inputs if named.name == usual.tensor]
        own = next(((self.ranks.rank, record.place.batch_idx, bad) for record, bad in rows if bad), None)
        rank, batch_idx, samples = self.ranks.first(own) or (blank.rank, blank.batch_idx, ())
        position = {"step": blank.step, "epoch": blank.epoch, "dataloader_idx": blank.dataloader_idx}
        notes = (*usual.notes, NOT_REPLAYED)
        return dataclasses.replace(usual, **position, rank=rank, batch_idx=batch_idx, samples=samples, notes=notes)  # type: ignore[arg-type]

    def _tensors(self, record: RecordedBatch) -> list[StepTensor]:
        """The batch and the modules' state as the step found them, and the parameters as they are."""
        return named_tensors(self._loop.module, record.copy.batch, record.state.tensors | record.state.copies())

    def _suspects(self, records: Sequence[RecordedBatch], excused: frozenset[str]) -> list[tuple[int, StepTensor]]:
        found = [(records[0].place.batch_idx, named) for named in self._tensors(records[0])]
        found += [(record.place.batch_idx, named) for record in records[1:] for named in _batch_tensors(record)]
        found.sort(key=lambda pair: pair[1].phase != "input")
        excused |= self._harmless | records[0].state.lost()
        return [(index, named) for index, named in found if suspects_among([named], excused)]

    def _signature(self, records: Sequence[RecordedBatch], fault: Fault) -> Hashable:
        inputs = [named for record in records for named in _batch_tensors(record)]
        bad_inputs = tuple(self.ranks.gather(frozenset(named.name for named in suspects_among(inputs))))
        stage = records[0].place.stage
        return (
            stage,
            self._loop.precision.name,
            tuple(self.replayer.repairs),
            fault.symptom,
            fault.bad_gradients,
            fault.rank,
            bad_inputs,
        )


def _place_of(error: Exception) -> Hashable:
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return type(error).__name__, frame.f_code, line


def _batch_tensors(record: RecordedBatch) -> list[StepTensor]:
    return named_tensors(torch.nn.Module(), record.copy.batch, {})
