"""What to change for the next run, from its incidents, the most important first."""

import os
import shlex
from collections.abc import Iterator, Sequence

from lightning_nanwatch.base.loop_terms import LoopTerms
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.reporting.patch_file import PatchFile

_MOST_OF_A_KIND = 3


def next_steps(
    incidents: Sequence[Incident], records_file: str | None, patch: PatchFile, terms: LoopTerms, *, is_in_doubt: bool
) -> list[str]:
    """The precision, the learning rate, the samples, the lines to edit, and then the advice of all other incidents.

    Where the model ``is_in_doubt``, dropping samples was not enough, so the lines they fail in get their advice too.
    """
    left = sorted((incident for incident in incidents if incident.kind != "spike"), key=lambda entry: -entry.count)

    def take(wanted: list[Incident]) -> list[Incident]:
        left[:] = [incident for incident in left if incident not in wanted]
        return wanted

    edited = [incident for incident in left if incident.patch or incident.edits]
    of_precision = take([incident for incident in left if _needs_precision(incident)])
    divergences = take([incident for incident in left if incident.kind == "divergence"])
    of_samples = take([incident for incident in left if _has_bad_samples(incident)])
    left += [incident for incident in of_samples if is_in_doubt and incident.file]
    steps = [
        *_precision(of_precision, terms),
        *_advice(divergences),
        *_samples(of_samples, records_file),
        *_git_apply([incident for incident in edited if incident.key in patch.fixes], patch),
        *_edits(edited, patch),
        *_advice([incident for incident in left if incident not in edited]),
    ]
    return list(dict.fromkeys(steps))


def _needs_precision(incident: Incident) -> bool:
    is_wider_better = bool(incident.finite_in) and incident.outcome != "repaired" and not incident.records
    return is_wider_better or incident.outcome == "fallback"


def _has_bad_samples(incident: Incident) -> bool:
    """With its line repaired, the model trains on them."""
    return bool(incident.records or incident.sample_values) and incident.outcome != "repaired"


def _places(incidents: Sequence[Incident], most: int) -> str:
    """A culprit's name has a comma of its own.

    >>> _places([Incident(step=0, module="norm", op="div"), Incident(step=1, tensor="batch[0]")], most=2)
    'in norm, div and in batch[0]'
    """
    return listed(list(dict.fromkeys(f"in {incident.culprit}" for incident in incidents)), most)


def _precision(incidents: Sequence[Incident], terms: LoopTerms) -> Iterator[str]:
    if tried := [incident for incident in incidents if incident.finite_in]:
        setting = terms.bfloat16 if all("bfloat16" in incident.finite_in for incident in tried) else terms.float32
        yield f"set {setting}: in a replay, that removed the fault {_places(tried, most=2)}"
    yield from _advice([incident for incident in incidents if not incident.finite_in])


def _samples(incidents: Sequence[Incident], records_file: str | None) -> Iterator[str]:
    if not incidents:
        return
    step = f"fix or remove the bad samples, which fail {_places(incidents, most=_MOST_OF_A_KIND)}"
    if any(incident.records for incident in incidents):
        step += f". They are listed in {records_file}" if records_file else ". The incidents list them"
        step += ", by id_key or by index in the loader's dataset, which a library may have split or shuffled"
    if values := next((incident.sample_values for incident in incidents if incident.sample_values), None):
        step += f". To find one by its values: {quoted(values)}"
    yield step


def _git_apply(incidents: Sequence[Incident], patch: PatchFile) -> Iterator[str]:
    if incidents:
        places = list(dict.fromkeys(f"{os.path.basename(entry.file or '')}:{entry.line}" for entry in incidents))
        where = f" in {quoted(patch.root)}" if patch.root else ""
        command = f"git apply {shlex.quote(patch.path)}"
        yield f"run {command}{where} to edit {listed(places, most=_MOST_OF_A_KIND)}"


def _edits(incidents: Sequence[Incident], patch: PatchFile) -> Iterator[str]:
    """Those that are not in the patch, as for a library or a notebook."""
    left = [incident for incident in incidents if incident.patch and incident.key not in patch.fixes | patch.applied]
    for incident in left[:_MOST_OF_A_KIND]:
        yield f"edit {incident.file}:{incident.line}, to {quoted(' '.join((incident.patch or '').split()))}"


def _advice(incidents: Sequence[Incident]) -> Iterator[str]:
    for incident in [incident for incident in incidents if incident.advice][:_MOST_OF_A_KIND]:
        place = f"{incident.file}:{incident.line}" if incident.file else incident.culprit
        advice = incident.advice or ""
        yield advice if incident.kind == "divergence" else f"for {place}, {advice}"
