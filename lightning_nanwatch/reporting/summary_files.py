"""The files that speak of a run as a whole."""

import dataclasses
import json
from collections.abc import Iterator
from operator import methodcaller

import fsspec

from lightning_nanwatch.reporting.incident_files import UnreadableFile, read_versioned
from lightning_nanwatch.reporting.run_directory import RunDirectory, write_whole
from lightning_nanwatch.summary import RunSummary

FILE_NAME, FORMAT, VERSION = "summary.json", "lightning_nanwatch.summary", 1


class SummaryFiles:
    """Only rank 0 writes them."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory

    def write(self, summary: RunSummary) -> None:
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(summary)}, indent=2)
        folder = self._directory.claim()
        write_whole(f"{folder}/{FILE_NAME}", methodcaller("write", f"{text}\n".encode()), f"{folder}/.draft-summary")


def summary_folders(path: str) -> Iterator[str]:
    """Those at or anywhere under ``path``, in the order of their names."""
    filesystem, root = fsspec.core.url_to_fs(path)
    for file in sorted(filesystem.find(root)):
        folder, _, name = file.rpartition("/")
        if name == FILE_NAME and (_is_marked(filesystem, folder) or FORMAT.encode() in filesystem.head(file)):
            yield filesystem.unstrip_protocol(folder) if "://" in path else folder


def read_summary(folder: str) -> RunSummary:
    stored = read_versioned(f"{folder}/{FILE_NAME}", json.load, FORMAT, VERSION)
    try:
        summary = RunSummary.from_primitives(stored)
        str(summary)
    except (KeyError, TypeError) as error:
        raise UnreadableFile(f"{folder}/{FILE_NAME}: its fields are damaged ({error})") from error
    return summary


def _is_marked(filesystem: fsspec.AbstractFileSystem, folder: str) -> bool:
    """Other tools write a summary.json too."""
    return any("/.run-" in entry for entry in filesystem.ls(folder, detail=False))
