"""Make a resumed run's incidents and its list of bad samples whole, from its checkpoint and its earlier files."""

import dataclasses
from collections.abc import Iterable, Sequence

from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.data.sample_id import SampleId
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting.incident_files import IncidentFiles, incidents_in
from lightning_nanwatch.reporting.publishing import published, restored


def whole_incidents(entries: Sequence[Incident], directories: Iterable[str]) -> list[Incident]:
    """With the source lines, values and paths that a checkpoint lacks, where a report on the disk has them."""
    reports = [incident for directory in directories for incident in incidents_in(directory)]
    saved = {_first_occurrence(report): report for report in reports if report != published(report)}
    return [
        restored(entry, report)
        if entry == published(entry) and (report := saved.get(_first_occurrence(entry)))
        else entry
        for entry in entries
    ]


def carry_over(files: IncidentFiles, incidents: Sequence[Incident], known: Iterable[SampleId]) -> str | None:
    """Returns the list's path, if it has rows. ``known`` are the training samples that the checkpoint names.

    Without the earlier list, rows have fewer cells.
    """
    for directory in files.directory.earlier():
        files.records.copy_from(directory)
    for incident in incidents:
        files.write(incident)
    files.records.append(samples := _bad_samples(incidents, known), unless_named=True)
    files.records.flush()
    return files.records.path if samples else None


def _first_occurrence(incident: Incident) -> tuple[object, ...]:
    return incident.step, dataclasses.replace(incident, host=None).key


def _bad_samples(incidents: Sequence[Incident], known: Iterable[SampleId]) -> list[BadSample]:
    incident_of = {
        ("validate" if incident.stage == "sanity_check" else incident.stage, value): incident
        for incident in incidents
        for value in incident.records
    }
    samples = [("train", sample_id) for sample_id in known]
    with_a_loader = {(stage, sample_id.value) for stage, sample_id in samples}
    samples += [(stage, SampleId(None, value)) for stage, value in incident_of if (stage, value) not in with_a_loader]
    return [
        BadSample(sample_id, stage, incident.culprit, incident.step)
        if (incident := incident_of.get((stage, sample_id.value)))
        else BadSample(sample_id, stage, "", None)
        for stage, sample_id in samples
    ]
