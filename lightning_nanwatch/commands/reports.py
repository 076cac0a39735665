"""``nanwatch check`` and ``nanwatch show``: print what runs have written about themselves."""

import sys

from lightning_nanwatch.base.text import show
from lightning_nanwatch.reporting import incident_files, records_csv, summary_files
from lightning_nanwatch.reporting.incident_files import UnreadableFile
from lightning_nanwatch.summary import RunSummary


def check(path: str) -> int:
    with_incidents = {folder.rpartition("/")[0] for folder in incident_files.incident_folders(path)}
    summaries = _show_summaries(path)
    unjudged = sorted(with_incidents - summaries.keys())
    for folder in unjudged:
        show(f"nanwatch: {folder} has incidents, but no summary was read there. See nanwatch show", file=sys.stderr)
    if not summaries and not unjudged:
        show(f"No summary under {path}. A healthy run writes none.")
    if any(summary and summary.is_flagged for summary in summaries.values()):
        return 1
    return 2 if unjudged or None in summaries.values() else 0


def show_all(path: str) -> int:
    incidents, folders = {}, incident_files.incident_folders(path)
    status = 2 if None in _show_summaries(path).values() else 0
    for folder in folders:
        try:
            incidents[folder] = incident_files.read_incident(folder)
        except UnreadableFile as error:
            show(f"nanwatch: {error}", file=sys.stderr)
            status = 2
    if incidents or not status:
        noun = "incident" if len(incidents) == 1 else "incidents"
        show(f"{len(incidents) or 'No'} {noun} under {path}")
    for found in incidents.values():
        show(f"  step {found.step}: {found.count} x {found.culprit} ({found.stage}, {found.kind}): {found.outcome}")
    for folder, incident in incidents.items():
        title = f"{folder} (can be replayed)" if incident_files.has_replay(folder) else folder
        show(f"\n{title}\n{incident}")
    for folder in dict.fromkeys(folder.rpartition("/")[0] for folder in incidents):
        if count := records_csv.count_rows(folder):
            show(f"\n{count} {'record is' if count == 1 else 'records are'} listed in {folder}/{records_csv.FILE_NAME}")
    return status


def _show_summaries(path: str) -> dict[str, RunSummary | None]:
    """By folder. ``None`` for one that cannot be read."""
    summaries: dict[str, RunSummary | None] = dict.fromkeys(summary_files.summary_folders(path))
    for folder in summaries:
        try:
            summaries[folder] = summary = summary_files.read_summary(folder)
            show(f"{summary}\n  files {folder}\n")
        except UnreadableFile as error:
            show(f"nanwatch: {error}", file=sys.stderr)
    return summaries
