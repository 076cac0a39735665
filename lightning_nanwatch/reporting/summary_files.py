"""The files that speak of a run as a whole."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from operator import methodcaller

import fsspec

from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting import html_report, patch_file
from lightning_nanwatch.reporting.curves import RunCurves
from lightning_nanwatch.reporting.incident_files import UnreadableFile, read_versioned
from lightning_nanwatch.reporting.patch_file import PatchFile
from lightning_nanwatch.reporting.run_directory import RunDirectory, write_whole
from lightning_nanwatch.summary import RunSummary

FILE_NAME, FORMAT, VERSION = "summary.json", "lightning_nanwatch.summary", 1
CURVES_NAME, CURVES_FORMAT, CURVES_VERSION = ".curves.json", "lightning_nanwatch.curves", 1


class SummaryFiles:
    """Only rank 0 writes them."""

    def __init__(self, directory: RunDirectory, on_error: Callable[[Exception], None]) -> None:
        """``on_error`` is told if the page cannot be written, from the thread that writes it."""
        self._directory, self._on_error = directory, on_error
        self.summary: RunSummary | None = None
        """The last that was written. Without one there is no page."""
        self._patch = PatchFile()
        self._patch_inputs: object = None
        self._writer: ThreadPoolExecutor | None = None
        self._queued: Future[None] | None = None

    def write(self, summary: RunSummary) -> None:
        self.summary = summary
        text = json.dumps({"format": FORMAT, "version": VERSION, **dataclasses.asdict(summary)}, indent=2)
        self._put(FILE_NAME, f"{text}\n".encode())

    def write_patch(self, incidents: Sequence[Incident]) -> PatchFile:
        """A patch that no longer applies is removed."""
        edited = [incident for incident in incidents if incident.edits]
        if not edited or (inputs := patch_file.inputs_of(edited)) == self._patch_inputs:
            return self._patch
        patch, path = patch_file.make_patch(edited), f"{self._directory.claim()}/{patch_file.FILE_NAME}"
        filesystem, inner = fsspec.core.url_to_fs(path)
        if patch.diff:
            self._put(patch_file.FILE_NAME, patch.diff)
        elif filesystem.exists(inner):
            filesystem.rm(inner)
        is_usable = "://" in path or not patch.root and not path.startswith("~")
        self._patch, self._patch_inputs = dataclasses.replace(patch, path=path if is_usable else inner), inputs
        return self._patch

    def write_page(self, incidents: Sequence[Incident], curves: RunCurves) -> None:
        """It returns at once. A page that is still waiting for its turn gives way to this one."""
        assert self.summary is not None
        content = self.summary, incidents, curves, self._patch.diff
        if not threading.main_thread().is_alive():  # at the interpreter's exit, no executor takes work
            self.wait()
            self._write_page(*content)
            return
        if self._queued is not None:
            self._queued.cancel()
        self._writer = self._writer or ThreadPoolExecutor(1, "nanwatch-report")
        self._queued = self._writer.submit(self._write_page, *content)

    def wait(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            writer.shutdown()

    def earlier_curves(self) -> RunCurves | None:
        """The longest that this run has left, before a resume or an earlier call of the Trainer."""
        found = []
        for folder in self._directory.earlier():
            with contextlib.suppress(UnreadableFile, LookupError, TypeError, ValueError):
                stored = read_versioned(f"{folder}/{CURVES_NAME}", json.load, CURVES_FORMAT, CURVES_VERSION)
                found.append(RunCurves.from_primitives(stored))
        return max(found, key=lambda run: run.curves["loss"].steps.max(initial=0), default=None)

    def _write_page(self, summary: RunSummary, incidents: Sequence[Incident], curves: RunCurves, diff: bytes) -> None:
        try:
            self._put(html_report.FILE_NAME, html_report.render(summary, incidents, curves, diff).encode())
            stored = {"format": CURVES_FORMAT, "version": CURVES_VERSION, **curves.to_primitives()}
            self._put(CURVES_NAME, json.dumps(stored).encode())
        except Exception as error:
            self._on_error(error)

    def _put(self, name: str, content: bytes) -> None:
        folder = self._directory.claim()
        write_whole(f"{folder}/{name}", methodcaller("write", content), f"{folder}/.draft-{name.lstrip('.')}")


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
