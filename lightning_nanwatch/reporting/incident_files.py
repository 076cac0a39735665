"""One folder for each incident: ``incident.json``, ``report.md`` and, on request, ``replay.pt``."""

import contextlib
import functools
import hashlib
import json
import posixpath
import re
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import IO, Any

import fsspec
import torch

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.incident import Incident, from_primitives, to_primitives
from lightning_nanwatch.reporting.console import code_block
from lightning_nanwatch.reporting.records_csv import RecordsCsv
from lightning_nanwatch.reporting.run_directory import RunDirectory, write_whole

INCIDENT_FORMAT, REPLAY_FORMAT = "lightning_nanwatch.incident", "lightning_nanwatch.replay"
VERSION = 1
MOST_FOLDERS = 100
MOST_REPLAYS = 10
MOST_REPLAY_BYTES = 10**10
"""For all replay files in the directory together."""


class UnreadableFile(ValueError):
    """Its message is one line that names the file and the cause."""


class IncidentFiles:
    """The caps count what is in the run's directory, so they hold across resumes."""

    def __init__(self, directory: RunDirectory, rank: int) -> None:
        self.directory, self._rank = directory, rank

    @functools.cached_property
    def records(self) -> RecordsCsv:
        return RecordsCsv(self.directory.claim())

    def write(self, incident: Incident) -> None:
        """Create or update the incident's folder."""
        stored = {"format": INCIDENT_FORMAT, "version": VERSION, "incident": to_primitives(incident)}
        texts = {"incident.json": json.dumps(stored, indent=2), "report.md": code_block(str(incident))}
        for name, text in texts.items():
            self._put(incident, name, methodcaller("write", f"{text}\n".encode(errors="replace")))

    def room_for_replay(self, size: int) -> bool:
        filesystem, root = fsspec.core.url_to_fs(self.directory.claim())
        sizes = [filesystem.size(f"{folder}/replay.pt") for folder in _folders(filesystem, root, "replay.pt")]
        return len(sizes) < MOST_REPLAYS and sum(sizes) + size <= MOST_REPLAY_BYTES

    def write_replay(self, incident: Incident, payload: dict[str, Any]) -> None:
        size = sum(tensor.nbytes for _, tensor in tensors_in(payload, most=None) if not tensor.is_sparse)
        if self.room_for_replay(size):
            stored = {"format": REPLAY_FORMAT, "version": VERSION, **payload}
            self._put(incident, "replay.pt", lambda file: torch.save(stored, file))

    def _put(self, incident: Incident, name: str, write: Callable[[IO[bytes]], object]) -> None:
        path, folder = self.directory.claim(), folder_name(incident)
        filesystem, root = fsspec.core.url_to_fs(path)
        is_optional = not incident.ends_the_run and not filesystem.exists(f"{root}/{folder}")
        if not is_optional or len(_folders(filesystem, root, "incident.json")) < MOST_FOLDERS:
            write_whole(f"{path}/{folder}/{name}", write, f"{path}/.draft-{self._rank}")


def folder_name(incident: Incident) -> str:
    """Safe on any file system, whatever the modules are called.

    >>> folder_name(Incident(step=12, phase="forward", module="a/../b", op="log"))[:-7]
    'step-0000012-train-a_b_log'
    """
    words = re.sub(r"[^A-Za-z0-9]+", "_", incident.culprit).strip("_")[-60:]
    return f"step-{incident.step:07d}-{incident.stage}-{words}-{incident_id(incident)}"


def incident_id(incident: Incident) -> str:
    """The same for each failure of one culprit."""
    return hashlib.sha256(repr(incident.key).encode()).hexdigest()[:6]


def incident_folders(path: str) -> list[str]:
    """Those at or anywhere under ``path``, in the order of their names."""
    filesystem, root = fsspec.core.url_to_fs(path)
    if not filesystem.exists(root):
        raise UnreadableFile(f"{path}: no such folder")
    found = [file.rpartition("/")[0] for file in sorted(filesystem.find(root)) if file.endswith("/incident.json")]
    return [filesystem.unstrip_protocol(folder) for folder in found] if "://" in path else found


def incidents_in(directory: str) -> Iterator[Incident]:
    """The readable ones of one run."""
    filesystem, root = fsspec.core.url_to_fs(directory)
    for folder in _folders(filesystem, root, "incident.json"):
        with contextlib.suppress(UnreadableFile):
            yield read_incident(f"{directory}/{posixpath.basename(folder.rstrip('/'))}")


def read_incident(folder: str) -> Incident:
    stored = read_versioned(f"{folder}/incident.json", json.load, INCIDENT_FORMAT)
    try:
        incident = from_primitives(stored["incident"])
        str(incident)
    except (KeyError, TypeError, AttributeError) as error:
        raise UnreadableFile(f"{folder}/incident.json: its fields are damaged ({error})") from error
    return incident


def has_replay(folder: str) -> bool:
    filesystem, root = fsspec.core.url_to_fs(folder)
    return bool(filesystem.exists(f"{root}/replay.pt"))


def read_replay(folder: str) -> dict[str, Any]:
    return read_versioned(f"{folder}/replay.pt", lambda file: torch.load(file, "cpu", weights_only=True), REPLAY_FORMAT)


def read_versioned(path: str, load: Callable[[IO[bytes]], Any], expected: str, newest: int = VERSION) -> dict[str, Any]:
    filesystem, inner = fsspec.core.url_to_fs(path)
    try:
        with filesystem.open(inner, "rb") as file:
            stored = load(file)
    except (FileNotFoundError, PermissionError) as error:
        raise UnreadableFile(f"{path}: {error.strerror or 'no such file'}") from error
    except Exception as error:
        message = f"{path}: truncated, or not a file of lightning_nanwatch ({type(error).__name__})"
        raise UnreadableFile(message) from error
    if not isinstance(stored, dict) or stored.get("format") != expected or not isinstance(stored.get("version"), int):
        raise UnreadableFile(f"{path}: not a file of lightning_nanwatch (its format is not {expected!r})")
    if stored["version"] > newest:
        raise UnreadableFile(
            f"{path}: format version {stored['version']} is newer than this release reads ({newest}); "
            "upgrade lightning_nanwatch"
        )
    return stored


def _folders(filesystem: Any, root: str, holding: str) -> list[str]:
    folders = filesystem.ls(root, detail=False) if filesystem.exists(root) else []
    return [folder for folder in folders if filesystem.exists(f"{folder}/{holding}")]
