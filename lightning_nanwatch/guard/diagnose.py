"""Diagnose: turn a fault into an incident, by replay where that is allowed and affordable, else by inspection."""

import re
import traceback
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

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
from lightning_nanwatch.diagnosis.graph import Draw, StepTensor, named_tensors
from lightning_nanwatch.diagnosis.refusals import diagnose_refusal
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.source_location import is_framework, package_of
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.results import Fault, UndoResult, with_notes
from lightning_nanwatch.incident import NOT_REPLAYED, Incident
from lightning_nanwatch.numerics.value_range import bad_rows
from lightning_nanwatch.replay import batch_of_one, hooks_and_updates
from lightning_nanwatch.replay.budget import MOST_IN_WINDOW, WINDOW, TracedFailures
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay, Replayer
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.state.recorded_batch import BatchPosition, RecordedBatch

_DEVICE_FAILURES = ("out of memory", "can't allocate memory", "CUDA error", "CUBLAS_STATUS", "device-side assert")
_SPEAKS_OF_NAN = re.compile(r"\b(nans?|infs?|(non-?|in)?finite)\b", re.IGNORECASE)
_NO_PEERS = "the other ranks are not there for a replay"


class Diagnoser:
    """A run has two: one that works on all ranks together, and one for what only this rank knows of."""

    def __init__(
        self, loop: Loop, replayer: Replayer, known: FindKnown, clock: Clock, shared: "Diagnoser | None" = None
    ) -> None:
        """The one for this rank alone is given the other, with which it shares what is known of each culprit."""
        self.replayer, self.ranks = replayer, replayer.ranks
        self.is_local = shared is not None
        self._loop, self._known, self._clock = loop, known, clock
        self._budget = TracedFailures()
        self._harmless: set[str] = set()
        self._last_failed: tuple[BatchPosition, Hashable] | None = None
        """The step that was diagnosed last, and its culprit."""
        self._explained_errors: set[Hashable] = set()
        """Where a step that cannot be replayed has raised because of a non-finite value."""
        self.diagnoses: dict[Hashable, Diagnosis] = shared.diagnoses if shared else {}
        """By culprit, from when it was last traced."""

    @property
    def now(self) -> int:
        """What its budget goes by."""
        return self._clock.step + (self._clock.evaluation_batches if self.is_local else 0)

    def stable_forms(self, incident: Incident) -> tuple[Repair, ...]:
        """Those that this culprit calls for."""
        return self.diagnoses[incident.key].candidates if incident.key in self.diagnoses else ()

    def draws(self, incident: Incident) -> tuple[Draw, ...]:
        """The random numbers on which this culprit may depend. It holds a collective."""
        known = self.diagnoses.get(incident.key)
        return self.ranks.first(known.draws if known and known.draws else None) or ()

    def is_data_fault(self, incident: Incident) -> bool:
        """Whether this culprit is known not to depend on the weights. It holds a collective."""
        known = self.diagnoses.get(incident.key)
        return incident.phase == "input" or self.ranks.any(known is not None and known.is_data_fault)

    def replay_of(self, batches: Sequence[RecordedBatch], fault: Fault | None = None) -> Replay | None:
        """``None`` if some rank may not run these batches again."""
        return None if self.replayer.obstacle(batches) else self.replayer.of(batches, fault.weights if fault else None)

    def learn_harmless(self, recorded: RecordedBatch) -> None:
        """What is non-finite in a healthy step is not to be blamed by inspection."""
        tensors = [named for named in self._tensors(recorded) if named.phase != "parameter"]
        self._harmless |= {named.name for named in suspects_among(tensors)}

    def is_constant_infinity(self, batches: Sequence[RecordedBatch]) -> bool:
        """Whether the step wrote a buffer's infinity as a constant, as the reset of a running minimum does."""
        if (replay := self.replay_of(batches)) is None:
            return False
        outcome = replay.run(looking_for="buffer", observer=(tracer := Tracer(replay.module)))
        origin = tracer.culprit()
        return outcome.symptom is not None and all(self.ranks.gather(origin is None or origin.is_intended))

    def diagnose(
        self, batches: Sequence[RecordedBatch], fault: Fault, replay: Replay | None, undone: UndoResult | None = None
    ) -> Incident:
        """The same on all ranks. A failure of its own gives the phase "unknown"."""
        if fault.incident is not None:
            return fault.incident
        here = batches[-1].position.blank_incident(self.ranks, fault.symptom, fault.step)
        blank = self.ranks.gather(here)[fault.rank or 0]
        if fault.rank is None and self.ranks.size > 1:
            blank = replace(blank, rank=None, host=None, device=None)
        try:
            found = self.ranks.all_ranks(self._diagnose, batches, fault, replay, undone or UndoResult(), blank, here)
        except Exception as error:
            return unknown(blank, f"the diagnosis itself failed with {errors.describe(error)}")
        self._last_failed = batches[0].position, found.key
        return found

    def explain(self, batches: Sequence[RecordedBatch], error: Exception) -> tuple[Incident | None, bool]:
        """The incident behind an exception, if a non-finite value is, and whether the step runs through without that.

        The other ranks know nothing of it, so this takes the diagnoser that works alone.
        """
        is_fatal = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_fatal or any(text in str(error) for text in _DEVICE_FAILURES):
            return None, False
        position = batches[-1].position
        fault = Fault(Symptom("exception", type(error).__name__), position.step)
        why = self.replayer.obstacle_here(batches) or (_NO_PEERS if self._loop.traits.shards_the_model else None)
        replay = None if why else self.replayer.of(batches)
        without_nan = None if replay is None else sanitized_outcome(replay)
        if replay is not None and without_nan is None and replay.run(looking_for="exception").needs_peers:
            why = _NO_PEERS
        # With harmless numbers a step may raise all the same, as when they do not add up to 1.
        admits = not self.ranks.has_peers and bool(_SPEAKS_OF_NAN.search(str(error)))
        unrepeatable = self.replayer.unrepeatable.why(position.stage) if self.replayer.unrepeatable else None
        if why := why or unrepeatable:
            # A replay without the NaN that differs has got past the exception, to where the step reaches outside.
            is_explained = admits or without_nan is not None or _raised_at(error) in self._explained_errors
            is_sure = bool(unrepeatable) and not self.ranks.has_peers and is_explained
            if is_sure:
                self._explained_errors.add(_raised_at(error))
            suspects, here = self._suspects(batches, frozenset()), position.blank_incident(self.ranks, fault.symptom)
            if not suspects and not is_sure:
                return None, False
            return diagnose_without_replay(self._loop.module, suspects, here, why, _by_index(batches)), is_sure
        if without_nan is None and not admits:
            return self._explain_refusal(batches, error)
        is_cured = without_nan is not None and without_nan.error is None
        is_rationed = not self._budget.allows(self._signature(batches, fault), self.now)
        incident = self.diagnose(batches, fault, replay)
        if incident.phase == "unknown" and not (is_rationed and is_cured):
            return self._explain_refusal(batches, error)
        return incident, is_cured or admits

    def _explain_refusal(self, batches: Sequence[RecordedBatch], error: Exception) -> tuple[Incident | None, bool]:
        """For an exception that no non-finite value is behind."""
        replay, signature = self.replayer.of(batches), _raised_through(error)
        blank = batches[-1].position.blank_incident(self.ranks, type(error).__name__)
        if not self._budget.allows(signature, self.now) and (usual := self._budget.usual_culprit(signature)):
            return self._repeat(usual, batches, blank), True
        diagnosis = diagnose_refusal(replay, error, blank, self._known)
        if (change := batch_of_one.with_two_samples(replay)) and replay.run(change=change).finite:
            incident = diagnosis.incident if diagnosis else _at_its_line(blank, error)
            diagnosis = Diagnosis(batch_of_one.blame_the_batch_size(incident), is_data_fault=True)
        if diagnosis is None:
            return None, False
        self._budget.spend(signature, self.now, diagnosis.incident)
        return self._remember(diagnosis), True

    def _diagnose(
        self,
        batches: Sequence[RecordedBatch],
        fault: Fault,
        replay: Replay | None,
        undone: UndoResult,
        blank: Incident,
        here: Incident,
    ) -> Incident:
        changed = undone.lost_state | undone.lost_weights | batches[0].undo_point.lost()

        def inspect(why: str) -> Incident:
            module, suspects = self._loop.module, self._suspects(batches, changed | fault.finite_before)
            own = diagnose_without_replay(module, suspects, here, why, _by_index(batches)) if suspects else None
            return self.ranks.first(own) or diagnose_without_replay(module, [], blank, why, {})

        if replay is None:
            found = inspect(self.replayer.obstacle(batches) or "")
            alike = self._known(replace(found, kind="not_reproduced")) if found.phase == "unknown" else None
            # Whether one device has them all is what tells faulty hardware.
            return self._repeat(alike, batches, blank) if alike and alike.symptom == found.symptom else found
        signature = self._signature(batches, fault)
        if not self._budget.allows(signature, self.now):
            if usual := self._budget.usual_culprit(signature):
                return self._repeat(usual, batches, blank)
            return unknown(blank, f"the step was not replayed, after {MOST_IN_WINDOW} replays in {WINDOW} steps")
        is_exact = fault.scaler_state is None and not self._loop.traits.hooks_touch_gradients
        spreads = fault.symptom.kind != "gradient" or not is_exact
        original = OriginalStep(
            fault.symptom, here, fault.losses, changed, fault.non_finite, spreads, undone.restored_weights
        )
        try:
            incident = self._remember(
                _unless_of_a_single_sample(replay, diagnose(replay, original, blank, self._known))
            )
        except UntrustedReplay as reason:
            incident = inspect(str(reason))
        else:
            if incident.phase == "input":  # it may have arisen in a hook, after the loader gave it
                own = hooks_and_updates.blame_transfer(incident, replay) if incident.rank == self.ranks.rank else None
                incident = self.ranks.first(own) or incident
        self._budget.spend(signature, self.now, incident)
        return incident

    def _remember(self, diagnosis: Diagnosis) -> Incident:
        self.diagnoses.pop(diagnosis.incident.key, None)
        self.diagnoses[diagnosis.incident.key] = diagnosis
        if len(self.diagnoses) > CAPACITY:
            del self.diagnoses[next(iter(self.diagnoses))]
        return diagnosis.incident

    def _repeat(self, usual: Incident, batches: Sequence[RecordedBatch], blank: Incident) -> Incident:
        """The known culprit at this step's position. Its rows are known only if it is in the batch."""
        rows = [(at, bad_rows(named.tensor)) for at, named in _inputs(batches) if named.name == usual.tensor]
        own = next(((self.ranks.rank, batch_idx, bad) for batch_idx, bad in rows if bad), None)
        rank, batch_idx, samples = self.ranks.first(own) or (blank.rank, blank.batch_idx, ())
        moved = replace(usual, step=blank.step, epoch=blank.epoch, dataloader_idx=blank.dataloader_idx)
        return with_notes(replace(moved, rank=rank, batch_idx=batch_idx, samples=samples), NOT_REPLAYED)

    def _tensors(self, recorded: RecordedBatch) -> list[StepTensor]:
        """The batch and the modules' state as the step found them, and the parameters as they are."""
        state = recorded.undo_point.tensors | recorded.undo_point.copies()
        return named_tensors(self._loop.module, recorded.copy.batch, state)

    def _suspects(self, batches: Sequence[RecordedBatch], excused: frozenset[str]) -> list[tuple[int, StepTensor]]:
        found = [(batches[0].position.batch_idx, named) for named in self._tensors(batches[0])] + _inputs(batches[1:])
        found.sort(key=lambda pair: pair[1].phase != "input")
        excused |= self._harmless | batches[0].undo_point.lost()
        return [(batch_idx, named) for batch_idx, named in found if suspects_among([named], excused)]

    def _signature(self, batches: Sequence[RecordedBatch], fault: Fault) -> Hashable:
        # The culprit is the first, so a NaN in a later micro-batch says nothing of it.
        inputs = _inputs(batches[: min(fault.bad_losses, default=len(batches)) + 1])
        own = frozenset(named.name for named in suspects_among([named for _, named in inputs]))
        settings = batches[0].position.stage, self._loop.precision.name, tuple(self.replayer.repairs)
        # A retry is rid of its first culprit, so the same symptom has another.
        is_a_retry = self._last_failed is not None and self._last_failed[0] is batches[0].position
        removed = self._last_failed[1] if self._last_failed and is_a_retry else None
        return settings, removed, fault.symptom, fault.bad_gradients, fault.rank, tuple(self.ranks.gather(own))


def _raised_at(error: Exception) -> Hashable:
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return type(error).__name__, frame.f_code, line


def _raised_through(error: Exception) -> Hashable:
    return type(error).__name__, *((frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__))


def _at_its_line(blank: Incident, error: Exception) -> Incident:
    calls = [call for call in traceback.walk_tb(error.__traceback__) if not is_framework(package_of(call[0]))]
    file, line = (calls[-1][0].f_code.co_filename, calls[-1][1]) if calls else (None, None)
    cause = f"it raises {errors.describe(error)}"
    return replace(blank, phase="forward", module="", file=file, line=line, kind="domain", cause=cause)


def _unless_of_a_single_sample(replay: Replay, diagnosis: Diagnosis) -> Diagnosis:
    incident = diagnosis.incident
    change = batch_of_one.with_two_samples(replay) if incident.phase in ("forward", "backward") else None
    if change is None or replay.why_no_cure(incident, change):
        return diagnosis
    return replace(diagnosis, incident=batch_of_one.blame_the_batch_size(incident), is_data_fault=True, draws=())


def _by_index(batches: Sequence[RecordedBatch]) -> dict[int, Any]:
    return {recorded.position.batch_idx: recorded.copy.batch for recorded in batches}


def _inputs(batches: Sequence[RecordedBatch]) -> list[tuple[int, StepTensor]]:
    """The batches' tensors, each with the index of its batch."""
    return [
        (batch.position.batch_idx, named)
        for batch in batches
        for named in named_tensors(nn.Module(), batch.copy.batch, {})
    ]
