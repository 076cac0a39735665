"""Tell whether non-finite values are what makes a step raise.

What can be said about a failed step without running it again.

Replay a failed step, and fill in its incident.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, tensors_in
from lightning_nanwatch.diagnosis import advice, causes
from lightning_nanwatch.diagnosis.advice import suggestion
from lightning_nanwatch.diagnosis.blame import HARMLESS
from lightning_nanwatch.diagnosis.collectives import births
from lightning_nanwatch.diagnosis.culprit import Finding
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.protocols import Outcome, Replay, Symptom
from lightning_nanwatch.diagnosis.stable_ops import verify
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.step_inputs import Named, owner_of
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import (
    bad_rows,
    count_non_finite,
    dtype_name,
    is_additive_mask,
    real_values,
    worst_of,
)

_MOST_ROW_REPLAYS = 10
_LOSS_TOLERANCE = 0.02
_NOT_REPRODUCED = (
    "the same step was finite when it was replayed. That points to something that a replay cannot repeat: "
    "state outside the modules, a compiled or nondeterministic kernel, or faulty hardware"
)

T = TypeVar("T")
Known = Callable[[Incident], Incident | None]
"""Finds an earlier incident with the same culprit."""


@dataclass(frozen=True)
class Original:
    """What is known of the step as it first ran."""

    symptom: Symptom
    here: Incident
    """A blank incident for this rank."""
    batch_indices: tuple[int, ...]
    losses: tuple[float, ...] | None = None
    """Given if weights have moved since: a replay is then trusted only if it comes to the same losses."""
    changed: frozenset[str] = frozenset()
    """Tensors that the step changed, and of which there is no earlier copy."""
    spoiled: frozenset[str] = frozenset()
    """Those of the symptom's kind that were non-finite. It is empty if they could not be seen."""
    may_have_spread: bool = False
    """Whether a loss scale or a hook that is not replayed may have spoiled more gradients than the fault did."""
    restored: frozenset[str] = frozenset()
    """Parameters that are as they were before the step, whatever it writes to them."""


class Untrusted(Exception):
    """The replay says nothing about the step, for the reason that is its message. All ranks raise it."""


@dataclass(frozen=True)
class Diagnosis:
    incident: Incident
    candidates: tuple[Repair, ...] = ()
    """The stable forms that the culprit calls for."""
    is_of_the_batch: bool = False
    """Whether the failing value owes nothing to the weights."""


def diagnose(replay: Replay, original: Original, blank: Incident, known: Known) -> Diagnosis:
    """``blank`` with the findings added, the same on every rank.

    A known culprit that no wider dtype cures costs one replay only.
    """
    tracer, outcome = _trace(replay, original)
    if how := _first(replay.gather(_other_way(tracer, outcome, original))):
        replay.went_another_way(how)
    if reason := _first(replay.gather(_distrust(tracer, outcome, original))):
        raise Untrusted(reason)
    if outcome.finite:
        return Diagnosis(dataclasses.replace(unknown(blank, _NOT_REPRODUCED), kind="not_reproduced"))
    born = _births(replay, tracer, outcome)
    if not born:
        return Diagnosis(unknown(blank, "the replay failed too, but read no non-finite tensor on the way"))
    (owner, number), ranks = born[0], sorted({rank for rank, _ in born})
    symptom, changed = outcome.symptom or original.symptom, original.changed | outcome.written - original.restored
    finding = Finding(tracer, tracer.origins[number], symptom, changed) if owner == replay.rank else None

    def from_owner(work: Callable[[Finding], T]) -> T:
        return cast(T, replay.gather(work(finding) if finding else None)[owner])

    first_look = from_owner(lambda it: it.explained(it.located(original.here, original.batch_indices, replay.module)))
    if first_look.phase == "unknown":
        return Diagnosis(first_look)
    is_of_the_batch = from_owner(Finding.is_of_the_batch)
    if (earlier := known(first_look)) and not earlier.finite_in:
        repeat = dataclasses.replace(first_look, fails_in=earlier.fails_in, advice=earlier.advice, patch=earlier.patch)
        return Diagnosis(repeat, from_owner(Finding.candidates), is_of_the_batch)
    notes = (f"ranks {listed(ranks)} each had such a fault",) if len(ranks) > 1 else ()
    incident = dataclasses.replace(first_look, notes=notes)
    if incident.tensor is None:
        incident = _try_wider(replay, incident, from_owner(lambda it: it.origin.value.dtype))
    elif incident.phase == "input" and len(incident.samples) > 1 and original.symptom.kind != "exception":
        rows = _harmful_rows(replay, incident.samples, finding.origin.value if finding else None, symptom)
        incident = dataclasses.replace(incident, samples=rows)
    explained, candidates, fields = from_owner(
        lambda it: (it.explained(incident), it.candidates(incident.finite_in), it.fields())
    )
    proven = () if known(explained) else prove(replay, candidates, explained)
    return Diagnosis(advice.complete(explained, proven, fields), candidates, is_of_the_batch)


def prove(replay: Replay, candidates: Sequence[Repair], incident: Incident) -> tuple[Repair, ...]:
    """The repairs with which the step is finite: one of the ``candidates``, and one for each line that fails next."""

    def of_the_next_culprit(repairs: tuple[Repair, ...]) -> tuple[Repair, ...]:
        outcome = replay.run(observer=(tracer := Tracer(replay.module)), repairs=repairs)
        born = _births(replay, tracer, outcome)
        if not born or outcome.finite:
            return ()
        (owner, number), symptom = born[0], outcome.symptom or Symptom("exception", "")
        finding = Finding(tracer, tracer.origins[number], symptom, frozenset()) if owner == replay.rank else None
        return replay.gather(finding.candidates() if finding else ())[owner]

    return verify.prove(replay, candidates, of_the_next_culprit, (incident.file, incident.line))


def _births(replay: Replay, tracer: Tracer, outcome: Outcome) -> list[tuple[int, int]]:
    culprit = tracer.culprit() if outcome.symptom is not None or outcome.raised_here else None
    return births(replay.gather(culprit.number if culprit else None), replay.gather(tracer.origins.senders))


def unknown(blank: Incident, reason: str) -> Incident:
    return dataclasses.replace(blank, phase="unknown", kind="unknown", cause=reason)


def _trace(replay: Replay, original: Original) -> tuple[Tracer, Outcome]:
    kind = original.symptom.kind
    tracer = Tracer(replay.module, excused=original.changed)
    outcome = replay.run(looking_for=kind, observer=tracer)
    culprit = tracer.culprit()
    # Watching the spelling switches torch's fused inference paths off, and the fault may be theirs.
    missed = outcome.finite and not replay.module.training
    written = outcome.written - original.restored
    if missed or any(replay.gather(culprit is not None and culprit.value.name in written)):
        tracer = Tracer(replay.module, spelling=not missed, excused=original.changed | written)
        outcome = replay.run(looking_for=kind, observer=tracer)
    return tracer, outcome


def _distrust(tracer: Tracer, outcome: Outcome, original: Original) -> str | None:
    if outcome.is_void:
        return outcome.error
    if tracer.failure is not None:
        return f"the step could not be traced ({tracer.failure})"
    if outcome.error is not None and original.symptom.kind != "exception":
        return f"the replay raised {outcome.error}"
    if outcome.finite:
        return None
    for then, now in zip(original.losses or (), outcome.losses[::-1], strict=False):
        if math.isfinite(then) != math.isfinite(now) or abs(then - now) > _LOSS_TOLERANCE * abs(then):
            return "an optimizer had moved the weights before the step failed, and the replay came to another loss"
    alike = outcome.spoiled == original.spoiled or original.may_have_spread and outcome.spoiled < original.spoiled
    if original.spoiled and not alike:
        different = listed(sorted(outcome.spoiled ^ original.spoiled), most=2)
        return f"the replay failed in another way than the step: they differ in {different}"
    if original.symptom.kind == "gradient" and not all(map(math.isfinite, outcome.losses)):
        return "the replay failed in another way than the step, whose loss was finite"
    return None


def _other_way(tracer: Tracer, outcome: Outcome, original: Original) -> str | None:
    """How the step's own code did not repeat itself. Gradients also hang on code that is not replayed."""
    has_an_excuse = original.changed or outcome.written - original.restored or original.losses is not None
    if has_an_excuse or tracer.failure or outcome.is_void or original.symptom.kind == "exception":
        return None
    if outcome.error is not None:
        return None if "memory" in outcome.error.lower() else f"it raised {outcome.error.partition(' at ')[0]}"
    if original.symptom.kind == "gradient":
        return None if all(map(math.isfinite, outcome.losses)) else "its loss was no longer finite"
    return "it was finite" if outcome.finite else None


def _first(reasons: list[str | None]) -> str | None:
    return next(filter(None, reasons), None)


def _try_wider(replay: Replay, incident: Incident, narrow: torch.dtype) -> Incident:
    outcomes = {dtype_name(dtype): replay.run(dtype=dtype) for dtype in replay.wider_dtypes}
    errors = [f"the step could not be tried in {name}: {each.error}" for name, each in outcomes.items() if each.error]
    # Where the step chooses the culprit's dtype itself, a wider replay that fails is no test of the wider dtype.
    pinned = narrow.itemsize < 4 and any(each.symptom and narrow in each.dtypes for each in [*outcomes.values()][-1:])
    errors += [f"the step casts to {dtype_name(narrow)} itself, so no precision setting widens it"] if pinned else []
    return dataclasses.replace(
        incident,
        finite_in=tuple(name for name, outcome in outcomes.items() if outcome.finite),
        fails_in=tuple(name for name, outcome in outcomes.items() if outcome.symptom and not pinned),
        notes=(*incident.notes, *errors),
    )


def _harmful_rows(replay: Replay, suspects: tuple[int, ...], value: Value | None, symptom: Symptom) -> tuple[int, ...]:
    """Leave out the rows whose non-finite values the step masks, as far as a few replays can tell.

    ``value`` is the bad input, on the rank that has it.
    """
    replays = 0

    def fails_with(rows: tuple[int, ...]) -> bool:
        nonlocal replays
        replays += 1

        def heal_others(position: int, batch: Any) -> None:
            if value is not None and position == value.batch:
                tensor = dict(tensors_in(batch, "batch"))[value.name or ""].detach()
                for row in set(suspects) - set(rows):
                    tensor[row].nan_to_num_(HARMLESS, HARMLESS, HARMLESS)

        return not replay.run(looking_for=symptom.kind, edit_batch=heal_others).finite

    if fails_with(()):
        return suspects
    guilty: list[int] = []
    groups = [suspects]
    while groups:
        rows = groups.pop(0)
        if len(rows) == 1 or replays + 2 > _MOST_ROW_REPLAYS:
            guilty += rows
            continue
        first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        if not fails_with(first):
            groups.append(second)
        else:
            groups += [first, second] if fails_with(second) else [first]
    return tuple(sorted(guilty))


def suspects_among(tensors: list[Named], harmless: Collection[str] = ()) -> list[Named]:
    """The non-finite tensors, without masks and without those that were non-finite in healthy steps too."""
    return [
        named
        for named in tensors
        if named.name not in harmless and worst_of(named.tensor) and not is_additive_mask(named.tensor)
    ]


def diagnose_without_replay(module: nn.Module, found: list[tuple[int, Named]], blank: Incident, why: str) -> Incident:
    """``found`` holds the suspects, each with its batch index. ``why`` is the reason that there is no replay."""
    if not found:
        return unknown(blank, f"the batch, parameters and buffers show nothing unusual, and {why}")
    batch_idx, named = found[0]
    rows, worst = bad_rows(named.tensor), worst_of(named.tensor) or "nan"
    count = count_non_finite(named.tensor)
    explanation = causes.outside_tensor(named.phase, named.name, named.tensor.dtype, worst, count, rows)
    return dataclasses.replace(
        blank,
        batch_idx=batch_idx,
        phase=named.phase,
        tensor=named.name,
        module=None if named.phase == "input" else owner_of(module, named.name),
        samples=rows if named.phase == "input" else (),
        kind=explanation.kind,
        cause=explanation.cause,
        advice=suggestion(explanation.advice),
        notes=(*blank.notes, f"found by inspection, which cannot show that it reached the symptom: {why}"),
    )


def healed_outcome(replay: Replay) -> Outcome | None:
    """How the step ends when it meets finite values only. ``None`` if it raises as before, or does not raise again."""
    again = replay.run(looking_for="exception")
    if (error := again.error) is None or again.is_void:
        return None
    healed = replay.run(looking_for="exception", observer=_NanToNumMode(replay.module), edit_batch=_heal_batch)
    return None if healed.error == error else healed


def _heal_batch(position: int, batch: Any) -> None:
    """The step may hand it to NumPy before any operator has read it."""
    for _, tensor in tensors_in(batch):
        if worst_of(tensor) and (values := real_values(tensor)) is not None and 0 not in values.stride():
            values.nan_to_num_(HARMLESS, HARMLESS, HARMLESS)


class _NanToNumMode(Tracer):
    """An ``Observer`` under which no operator reads or returns a non-finite number.

    A value is healed where it is born. What follows from it is then as in any step: a covariance stays positive
    definite, which a matrix whose NaNs were replaced is not.
    """

    def found(self, tensor: Tensor) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or not torch_internals.writes_values(func):
            return func(*args, **kwargs)
        written = list(torch_internals.written_by(func, args, kwargs))
        leaves, rebuild = torch_internals.flatten((args, kwargs))
        args, kwargs = rebuild([leaf if any(leaf is each for each in written) else _healed(leaf) for leaf in leaves])
        returned = func(*args, **kwargs)
        for result in torch_internals.flatten(returned)[0]:
            if isinstance(result, Tensor) and worst_of(result) and (values := real_values(result)) is not None:
                values.nan_to_num_(HARMLESS, HARMLESS, HARMLESS)
        return returned


def _healed(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or not worst_of(leaf):
        return leaf
    return map_stored(leaf, lambda values: values.nan_to_num(HARMLESS, HARMLESS, HARMLESS))
