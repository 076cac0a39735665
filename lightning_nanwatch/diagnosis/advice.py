"""The ``fix`` line of a report: what a replay has confirmed, told apart from what is only a suggestion."""

import dataclasses
from collections.abc import Sequence

from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.diagnosis.stable_ops.verify import patch_of
from lightning_nanwatch.incident import Incident, listed

TRIED = "tried in a replay"
UNTRIED = "suggestion, not tried"


def suggestion(advice: str | None) -> str | None:
    return advice and f"{UNTRIED}: {advice}"


def complete(incident: Incident, proven: Sequence[Repair], fields: Sequence[str] | None) -> Incident:
    """``incident`` has the advice of its cause. ``fields`` are the batch's tensors that its culprit descends from."""
    general = _proven(proven) if proven else suggestion(incident.advice)
    wider = _wider(incident)
    if incident.caller is None:
        parts = [general, wider]
    else:  # the line is not the user's to edit
        parts = [wider or suggestion(_in_the_users_hands(incident, fields)), general and f"in the library, {general}"]
    sentences = [part[0].upper() + part[1:] if at else part for at, part in enumerate(filter(None, parts))]
    return dataclasses.replace(incident, advice=". ".join(sentences) or None, patch=patch_of(proven))


def in_words(repairs: Sequence[Repair]) -> str:
    first, *others = repairs
    return FORMS[first.form].words + "".join(f"; and for {each.spots[0]}, {FORMS[each.form].words}" for each in others)


def _proven(repairs: Sequence[Repair]) -> str:
    return f"{TRIED}, where it removed the fault: {in_words(repairs)}"


def _wider(incident: Incident) -> str | None:
    """Only dtypes that are wider than the run's have been tried."""
    if not incident.finite_in:
        return None
    precision = "bf16-mixed" if "bfloat16" in incident.finite_in else "32-true"
    return f"{TRIED}, where it removed the fault: set precision='{precision}'"


def _in_the_users_hands(incident: Incident, fields: Sequence[str] | None) -> str:
    if fields is None:
        return f"check what the model gives to the call at {incident.caller}, and that call's settings"
    data = listed(fields, most=3) or "the data"
    if incident.samples:
        data = f"{'sample' if len(incident.samples) == 1 else 'samples'} {listed(incident.samples)} of {data}"
    return f"check {data}, and the settings of what you call at {incident.caller}"
