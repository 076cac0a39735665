"""Fill in the incident of a failed step: by replaying it under the tracer, or else by looking at its inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, tensors_in
from lightning_nanwatch.diagnosis.bad_inputs import pattern_in
from lightning_nanwatch.diagnosis.blame import HARMLESS
from lightning_nanwatch.diagnosis.causes import explain_bad_tensor, suggestion
from lightning_nanwatch.diagnosis.culprit import Finding
from lightning_nanwatch.diagnosis.graph import Draw, StepTensor, Value, owner_of
from lightning_nanwatch.diagnosis.operator_call import results_of
from lightning_nanwatch.diagnosis.other_faults import is_another_fault
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Replay, Symptom
from lightning_nanwatch.diagnosis.stable_ops import table
from lightning_nanwatch.diagnosis.stable_ops.mode import Trial
from lightning_nanwatch.diagnosis.stable_ops.patching import with_patches
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair, edits_of, patch_of
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.diagnosis.wider_dtypes import try_wider_dtypes, wider_setting
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics import value_range
from lightning_nanwatch.numerics.value_range import non_finite_kind, real_values

_MAX_ROW_REPLAYS = 10
_MAX_REPAIRED_LINES = 4
_MAX_TRIALS = 8
_LOSS_TOLERANCE = 0.02
_FILL = HARMLESS, HARMLESS, HARMLESS  # for NaN, inf and -inf
CONFIRMED = "tried in a replay, where it removed the fault"
_NOT_REPRODUCED = (
    "the same step was finite when it was replayed. That points to something that a replay cannot repeat: "
    "state outside the modules, a compiled or nondeterministic kernel, or faulty hardware"
)

T = TypeVar("T")
FindKnown = Callable[[Incident], Incident | None]  # finds an earlier incident with the same culprit


@dataclass(frozen=True)
class OriginalStep:
    symptom: Symptom
    here: Incident  # a blank incident for this rank
    losses: tuple[float, ...] | None = None  # if weights have moved since: a replay has to come to the same losses
    changed: frozenset[str] = frozenset()  # tensors that the step changed, and of which there is no earlier copy
    non_finite: frozenset[str] = frozenset()  # as in an Outcome; empty if they could not be seen
    may_have_spread: bool = False  # a loss scale, or a hook that is not replayed, may have added bad gradients
    restored: frozenset[str] = frozenset()  # parameters that are as they were before the step, whatever it writes


@dataclass(frozen=True)
class Diagnosis:
    incident: Incident
    candidates: tuple[Repair, ...] = ()  # the stable forms that the culprit calls for
    is_data_fault: bool = False  # the failing value does not depend on the weights
    draws: tuple[Draw, ...] = ()  # the random numbers on which it may depend


class UntrustedReplay(Exception):
    """The replay says nothing about the step, for the reason that is its message. All ranks raise it."""


def unknown(blank: Incident, reason: str) -> Incident:
    return replace(blank, phase="unknown", kind="unknown", cause=reason)


def diagnose(replay: Replay, original: OriginalStep, blank: Incident, known: FindKnown) -> Diagnosis:
    """``blank`` with the findings added, on every rank. A known culprit that no wider dtype cures costs one replay."""
    tracer, outcome = _trace(replay, original)
    if how := replay.ranks.first(_how_it_differed(tracer, outcome, original)):
        replay.mark_unrepeatable(how)
    if reason := replay.ranks.first(_why_untrusted(tracer, outcome, original)):
        raise UntrustedReplay(reason)
    if outcome.finite:
        return Diagnosis(replace(unknown(blank, _NOT_REPRODUCED), kind="not_reproduced"))
    symptom = outcome.symptom or original.symptom
    finding, ranks = _find(replay, tracer, outcome, symptom, original.changed | outcome.written - original.restored)
    if not ranks:
        return Diagnosis(unknown(blank, "the replay failed too, but read no non-finite tensor on the way"))

    def from_owner(work: Callable[[Finding], T]) -> T:
        return cast(T, replay.ranks.first(work(finding) if finding else None))

    incident = from_owner(lambda it: it.explained(it.located(original.here, replay.batch_indices, replay.module)))
    if incident.phase == "unknown":
        return Diagnosis(incident)
    is_data_fault, draws = from_owner(lambda it: (it.context().is_independent_of_weights(), it.draws()))
    if (earlier := known(incident)) and not earlier.is_of_precision:
        repeat = replace(incident, fails_in=earlier.fails_in, advice=earlier.advice, patch=earlier.patch)
        return Diagnosis(repeat, from_owner(lambda it: table.candidates(it.context())), is_data_fault, draws)
    incident = replace(incident, notes=(f"ranks {listed(ranks)} each had such a fault",) if len(ranks) > 1 else ())
    if incident.tensor is None:
        incident = try_wider_dtypes(replay, incident, from_owner(lambda it: it.origin.value.dtype))
    elif incident.phase == "input" and len(incident.samples) > 1 and original.symptom.kind != "exception":
        rows = _harmful_rows(replay, incident.samples, finding.origin.value if finding else None, symptom)
        incident = replace(incident, samples=rows)
    explained, fields = from_owner(lambda it: (it.explained(incident), it.batch_fields()))
    candidates = from_owner(lambda it: table.candidates(it.context(incident.cured_in)))
    proven = () if known(explained) else prove(replay, candidates, explained, goes_on=True)
    advice = fix_line(explained, proven, fields)
    advised = replace(explained, advice=advice, patch=patch_of(proven), edits=edits_of(proven))
    return Diagnosis(advised, candidates, is_data_fault, draws)


def _trace(replay: Replay, original: OriginalStep) -> tuple[Tracer, Outcome]:
    tracer = Tracer(replay.module, excused=original.changed)
    outcome = replay.run(looking_for=original.symptom.kind, observer=tracer)
    culprit = tracer.culprit()
    # The function mode that names operators switches torch's fused inference paths off, and the fault may be theirs.
    missed = outcome.finite and not replay.module.training
    written = outcome.written - original.restored
    if missed or replay.ranks.any(culprit is not None and culprit.value.name in written):
        tracer = Tracer(replay.module, names_ops=not missed, excused=original.changed | written)
        outcome = replay.run(looking_for=original.symptom.kind, observer=tracer)
    return tracer, outcome


def _how_it_differed(tracer: Tracer, outcome: Outcome, original: OriginalStep) -> str | None:
    """How the step's own code did not repeat itself. Gradients also depend on code that is not replayed."""
    started_elsewhere = original.changed or outcome.written - original.restored or original.losses is not None
    is_invalid = tracer.failure or tracer.drew_other_numbers or outcome.is_refused
    if started_elsewhere or is_invalid or original.symptom.kind == "exception":
        return None
    if outcome.error is not None:
        return None if "memory" in outcome.error.lower() else f"it raised {outcome.error.partition(' at ')[0]}"
    if original.symptom.kind == "gradient":
        return None if all(map(math.isfinite, outcome.losses)) else "its loss was no longer finite"
    return "it was finite" if outcome.finite else None


def _why_untrusted(tracer: Tracer, outcome: Outcome, original: OriginalStep) -> str | None:
    if outcome.is_refused:
        return outcome.error
    if tracer.failure is not None:
        return f"the step could not be traced ({tracer.failure})"
    if tracer.drew_other_numbers:
        return "the step drew from random or numpy.random, whose state is saved only from now on"
    if outcome.error is not None and original.symptom.kind != "exception":
        return f"the replay raised {outcome.error}"
    if outcome.finite:
        return None
    for then, now in zip(original.losses or (), outcome.losses[::-1], strict=False):
        if math.isfinite(then) != math.isfinite(now) or abs(then - now) > _LOSS_TOLERANCE * abs(then):
            return "an optimizer had moved the weights before the step failed, and the replay came to another loss"
    alike = (
        outcome.non_finite == original.non_finite
        or original.may_have_spread
        and outcome.non_finite < original.non_finite
    )
    if original.non_finite and not alike:
        different = listed(sorted(outcome.non_finite ^ original.non_finite), most=2)
        return f"the replay failed in another way than the step: they differ in {different}"
    if original.symptom.kind == "gradient" and not all(map(math.isfinite, outcome.losses)):
        return "the replay failed in another way than the step, whose loss was finite"
    return None


def _find(
    replay: Replay, tracer: Tracer, outcome: Outcome, symptom: Symptom, changed: frozenset[str] = frozenset()
) -> tuple[Finding | None, list[int]]:
    """Follow each rank's culprit back through the collectives. The lowest rank at the start of one gets a finding."""
    culprit = tracer.culprit() if outcome.symptom is not None or outcome.raised_here else None
    senders = replay.ranks.gather(tracer.origins.senders)
    starts = set()
    for rank, number in enumerate(replay.ranks.gather(culprit.number if culprit else None)):
        while number is not None and number in senders[rank]:
            rank, number = senders[rank][number]
        if number is not None:
            starts.add((rank, number))
    is_owner = starts and (replay.ranks.size == 1 or min(starts)[0] == replay.ranks.rank)
    finding = Finding(tracer, tracer.origins[min(starts)[1]], symptom, changed) if is_owner else None
    return finding, sorted({rank for rank, _ in starts})


def _harmful_rows(replay: Replay, suspects: tuple[int, ...], value: Value | None, symptom: Symptom) -> tuple[int, ...]:
    """Leave out the rows whose non-finite values the step masks. ``value`` is the input, on the rank that has it."""

    def fails_with(rows: tuple[int, ...]) -> bool:
        def sanitize_others(micro_batch: int, batch: Any) -> None:
            if value is not None and micro_batch == value.micro_batch:
                tensor = dict(tensors_in(batch, "batch"))[value.name or ""].detach()
                for row in set(suspects) - set(rows):
                    tensor[row].nan_to_num_(*_FILL)

        return not replay.run(looking_for=symptom.kind, edit_batch=sanitize_others).finite

    if fails_with(()):
        return suspects
    replays = 1
    harmful: list[int] = []
    for rows in (groups := [suspects]):
        first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        if len(rows) == 1 or replays + 2 > _MAX_ROW_REPLAYS:
            harmful += rows
        elif fails_with(first):
            replays += 2
            groups += [first, second] if fails_with(second) else [first]
        else:
            replays += 1
            groups.append(second)
    return tuple(sorted(harmful))


def prove(
    replay: Replay, candidates: Sequence[Repair], incident: Incident, *, goes_on: bool = False
) -> tuple[Repair, ...]:
    """The repairs that remove the culprit: one of the ``candidates``, and one for each call that fails in its place.

    The step may still fail with them, on another fault. If it ``goes_on`` and those have repairs that make the step
    finite, they are added. A repair counts only if it leaves what was finite at its line within rounding.
    """
    chosen: tuple[Repair, ...] = ()
    enough: tuple[Repair, ...] = ()
    trials = 0
    while candidates and len(chosen) < _MAX_REPAIRED_LINES:
        sound = []
        for candidate in candidates[: _MAX_TRIALS - trials]:
            trials += 1
            outcome = replay.run(repairs=(repairs := (*chosen, candidate)), trial=(trial := Trial()))
            ranks = replay.ranks.gather(trial)
            replaced = {repair: {call for r in ranks for call in r.replaced.get(repair.key, ())} for repair in repairs}
            if not replaced[candidate] or any(candidate.key in rank.disagrees for rank in ranks):
                continue
            if outcome.finite:
                return with_patches(replay, repairs, incident)
            sound.append(candidate)
        if not sound:
            break
        chosen = (*chosen, sound[0])
        outcome = replay.run(observer=(tracer := Tracer(replay.module)), repairs=chosen)
        if not enough and is_another_fault(replay, incident, tracer, outcome, may_move=False):
            enough = chosen
        if enough and not goes_on:
            break
        finding, _ = _find(replay, tracer, outcome, outcome.symptom or Symptom("exception", ""))
        found = replay.ranks.first(table.candidates(finding.context()) if finding and not outcome.finite else None)
        candidates = [repair for repair in found or () if all(repair.spots[0] != done.spots[0] for done in chosen)]
    return with_patches(replay, enough, incident) if enough else ()


def fix_line(incident: Incident, proven: Sequence[Repair] = (), fields: Sequence[str] | None = None) -> str | None:
    """The ``fix`` line: what a replay has confirmed, told apart from what is only a suggestion."""
    general = f"{CONFIRMED}: {table.describe_repairs(proven)}" if proven else suggestion(incident.advice)
    wider = (setting := wider_setting(incident)) and f"{CONFIRMED}: {setting}"
    parts = [wider, None] if incident.widened and not proven else [general, wider]
    if incident.caller is not None:  # the line is not the user's to edit
        check = f"check what the model gives to the call at {incident.caller}, and that call's settings"
        if fields is not None:
            data = listed(fields, most=3) or "the data"
            if incident.samples:
                data = f"{'sample' if len(incident.samples) == 1 else 'samples'} {listed(incident.samples)} of {data}"
            check = f"check {data}, and the settings of what you call at {incident.caller}"
        parts = [wider or suggestion(check), general and f"in the library, {general}"]
    first, second = parts
    return f"{first}. {second[0].upper()}{second[1:]}" if first and second else first or second


def suspects_among(tensors: list[StepTensor], harmless: Collection[str] = ()) -> list[StepTensor]:
    """The non-finite tensors, without masks and without those that were non-finite in healthy steps too."""
    found = [named for named in tensors if named.name not in harmless and non_finite_kind(named.tensor)]
    return [named for named in found if not value_range.is_additive_mask(named.tensor)]


def diagnose_without_replay(
    module: nn.Module, found: list[tuple[int, StepTensor]], blank: Incident, why: str, batches: Mapping[int, Any]
) -> Incident:
    """``found`` holds the suspects, each with its index among ``batches``. ``why`` says why there is no replay."""
    if not found:
        return unknown(blank, f"the batch, parameters and buffers show nothing unusual, and {why}")
    batch_idx, named = found[0]
    rows, count = value_range.bad_rows(named.tensor), value_range.count_non_finite(named.tensor)
    worst = non_finite_kind(named.tensor) or "nan"
    pattern = pattern_in(named.name, dict(tensors_in(batches.get(batch_idx), "batch")))
    explanation = explain_bad_tensor(named.phase, named.name, named.tensor.dtype, worst, count, rows, pattern)
    note = f"found by inspection, which cannot show that it reached the symptom: {why}"
    incident = replace(blank, batch_idx=batch_idx, phase=named.phase, tensor=named.name, notes=(*blank.notes, note))
    incident = replace(incident, kind=explanation.kind, cause=explanation.cause, advice=suggestion(explanation.advice))
    if named.phase == "input":
        return replace(incident, module=None, samples=rows, about_records=explanation.about_records)
    return replace(incident, module=owner_of(module, named.name), samples=())


def sanitized_outcome(replay: Replay) -> Outcome | None:
    """How the step ends when it meets finite values only. ``None`` if it raises as before, or does not raise again."""

    def sanitize_batch(_: int, batch: Any) -> None:  # the step may hand it to NumPy before any operator has read it
        for _path, tensor in tensors_in(batch):
            if non_finite_kind(tensor) and (values := real_values(tensor)) is not None and 0 not in values.stride():
                values.nan_to_num_(*_FILL)

    again = replay.run(looking_for="exception")
    if again.error is None or again.is_refused:
        return None
    sanitized = replay.run(looking_for="exception", observer=_NanToNumMode(replay.module), edit_batch=sanitize_batch)
    return None if sanitized.error == again.error else sanitized


class _NanToNumMode(Tracer):
    """An ``Observer`` under which no operator reads or returns a non-finite number.

    A value is replaced where it first appears. What follows from it is then as in any step: a covariance stays
    positive definite, which a matrix whose NaNs were replaced is not.
    """

    def found(self, tensor: Tensor) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or not torch_internals.writes_values(func):
            return func(*args, **kwargs)
        written = set(map(id, torch_internals.written_by(func, args, kwargs)))
        leaves, rebuild = torch_internals.flatten((args, kwargs))
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor) and id(leaf) not in written and non_finite_kind(leaf):
                leaves[index] = map_stored(leaf, lambda values: values.nan_to_num(*_FILL))
        args, kwargs = rebuild(leaves)
        returned = func(*args, **kwargs)
        for values in filter(non_finite_kind, value_range.real_values_of(results_of(returned, []))):
            values.nan_to_num_(*_FILL)
        return returned
