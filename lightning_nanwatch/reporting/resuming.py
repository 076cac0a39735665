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
    saved = {_first_strike(report): report for report in reports if report != published(report)}
    return [
        restored(entry, report) if entry == published(entry) and (report := saved.get(_first_strike(entry))) else entry
        for entry in entries
    ]


def carry_over(files: IncidentFiles, incidents: Sequence[Incident], known: Iterable[SampleId]) -> None:
    """``known`` are the training samples that the checkpoint names. Without the earlier list, rows have fewer cells."""
    for directory in files.directory.earlier():
        files.records.copy_from(directory)
    for incident in incidents:
        files.write(incident)
    files.records.append(_entries(incidents, known), unless_named=True)
    files.records.flush()


def _first_strike(incident: Incident) -> tuple[object, ...]:
    return incident.step, dataclasses.replace(incident, host=None).key


def _entries(incidents: Sequence[Incident], known: Iterable[SampleId]) -> list[BadSample]:
    struck = {
        ("validate" if incident.stage == "sanity_check" else incident.stage, value): incident
        for incident in incidents
        for value in incident.records
    }
    samples = [("train", record) for record in known]
    with_a_loader = {(stage, record.value) for stage, record in samples}
    samples += [(stage, SampleId(None, value)) for stage, value in struck if (stage, value) not in with_a_loader]
    return [
        BadSample(record, stage, incident.culprit, incident.step)
        if (incident := struck.get((stage, record.value)))
        else BadSample(record, stage, "", None)
        for stage, record in samples
    ]
