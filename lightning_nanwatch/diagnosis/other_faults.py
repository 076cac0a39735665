"""Whether a changed step that still fails is rid of its culprit, so that what is left is another fault."""

from collections.abc import Iterator
from typing import Any

from lightning_nanwatch.diagnosis.culprit import Finding
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Replay, Symptom
from lightning_nanwatch.diagnosis.stable_ops import table
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident


def _can_be_followed(culprit: Incident) -> bool:
    """Whether a traced replay can tell that this culprit is gone. It has to be an operator, or a field of the batch."""
    is_an_operator = culprit.phase in ("forward", "backward") and culprit.op is not None
    is_a_field = culprit.phase == "input" and culprit.tensor is not None
    return culprit.onset is None and (is_an_operator or is_a_field)


def is_left_with_another_fault(replay: Replay, culprit: Incident, *, may_move: bool = True, **change: Any) -> bool:
    """``is_another_fault``, for a step that is known to fail with these arguments of ``Replay.run``."""
    if not _can_be_followed(culprit):
        return False
    outcome = replay.run(observer=(tracer := Tracer(replay.module)), **change)
    return is_another_fault(replay, culprit, tracer, outcome, may_move=may_move)


def is_another_fault(replay: Replay, culprit: Incident, tracer: Tracer, outcome: Outcome, *, may_move: bool) -> bool:
    """Of a changed replay that ran under ``tracer`` and failed. It holds a collective.

    A fault ``may_move`` if the change is to the whole model: with other weights or a wider dtype, values that are too
    large only overflow in a later layer.
    """
    if not _can_be_followed(culprit) or outcome.is_refused:
        return False
    verdict = None
    if tracer.failure or outcome.raised_here and tracer.culprit() is None:
        verdict = False
    elif (origin := tracer.culprit()) is not None and tracer.symptom is not None:
        symptom = outcome.symptom or Symptom("exception", "")
        ctx = Finding(tracer, origin, symptom, frozenset()).context()
        is_alike = ctx.explanation.kind == culprit.kind and not ctx.is_independent_of_weights()
        has_moved = may_move and is_alike and not table.candidates(ctx)
        indices = replay.batch_indices
        micro_batch = indices.index(culprit.batch_idx) if culprit.batch_idx in indices else 0
        verdict = not has_moved and _has_passed(culprit, micro_batch, tracer, tracer.symptom)
    verdicts = [verdict for verdict in replay.ranks.gather(verdict) if verdict is not None]
    return bool(verdicts) and all(verdicts)


def _has_passed(culprit: Incident, micro_batch: int, tracer: Tracer, symptom: Value) -> bool:
    """Whether the replay got beyond the culprit, and nothing non-finite came from there to the symptom."""
    is_early = culprit.phase == "backward" and symptom.phase != "backward"
    if symptom.micro_batch < micro_batch + is_early and symptom.phase != "backward":
        return False
    origins = {origin.value for origin in tracer.origins if not origin.is_intended}
    return not any(
        value in origins or value.phase == culprit.phase and value.micro_batch == micro_batch
        for value in _non_finite_ancestors(symptom)
        if _is_at(culprit, value)
    )


def _is_at(culprit: Incident, value: Value) -> bool:
    if culprit.phase == "input":
        return value.name == culprit.tensor
    site = value.site
    return site is not None and (site.op, site.file, site.line) == (culprit.op, culprit.file, culprit.line)


def _non_finite_ancestors(symptom: Value) -> Iterator[Value]:
    seen = {symptom}
    for value in (queue := [symptom]):
        yield value
        new = {operand.producer for operand in value.operands if operand.range.worst} - seen
        seen |= new
        queue += new
