"""One folder for each incident: ``incident.json``, ``report.md`` and, on request, ``replay.pt``."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Callable
from typing import IO, Any

import fsspec
import torch

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.incident import Incident, from_primitives, to_primitives
from lightning_nanwatch.reporting.markdown import code_block
from lightning_nanwatch.reporting.record_list import RecordList

INCIDENT_FORMAT, REPLAY_FORMAT = "lightning_nanwatch.incident", "lightning_nanwatch.replay"
VERSION = 1
MOST_FOLDERS = 100
MOST_REPLAYS = 10
MOST_REPLAY_BYTES = 10**10
"""For all replay files in the directory together."""


class UnreadableFile(ValueError):
    """Its message is one line that names the file and the cause."""


class IncidentFiles:
    """Several runs may share the directory. The caps count what is in it, so they hold across resumed runs."""

    def __init__(self, dirpath: str, rank: int) -> None:
        self._dirpath, self._rank, self.records = dirpath, rank, RecordList(dirpath)
        self._chosen: dict[str, str] = {}

    def write(self, incident: Incident) -> None:
        """Create or update the incident's folder."""
        stored = {"format": INCIDENT_FORMAT, "version": VERSION, "incident": to_primitives(incident)}
        texts = {"incident.json": json.dumps(stored, indent=2), "report.md": code_block(str(incident))}
        for name, text in texts.items():
            self._put(incident, name, lambda file, text=text: file.write(f"{text}\n".encode(errors="replace")))  # type: ignore[misc]

    def room_for_replay(self, size: int) -> bool:
        filesystem, root = fsspec.core.url_to_fs(self._dirpath)
        sizes = [filesystem.size(f"{folder}/replay.pt") for folder in _folders(filesystem, root, "replay.pt")]
        return len(sizes) < MOST_REPLAYS and sum(sizes) + size <= MOST_REPLAY_BYTES

    def write_replay(self, incident: Incident, payload: dict[str, Any]) -> None:
        if self.room_for_replay(
            sum(tensor.nbytes for _, tensor in tensors_in(payload, most=None) if not tensor.is_sparse)
        ):
            stored = {"format": REPLAY_FORMAT, "version": VERSION, **payload}
            self._put(incident, "replay.pt", lambda file: torch.save(stored, file))

    def _put(self, incident: Incident, name: str, write: Callable[[IO[bytes]], object]) -> None:
        filesystem, root = fsspec.core.url_to_fs(self._dirpath)
        folder, draft = f"{root}/{self._own_name(incident)}", f"{root}/.draft-{self._rank}"
        if not filesystem.exists(folder) and len(_folders(filesystem, root, "incident.json")) >= MOST_FOLDERS:
            return
        filesystem.makedirs(root, exist_ok=True)
        try:  # neither a reader nor a kill ever meets half a file
            with filesystem.open(draft, "wb") as file:
                write(file)
            filesystem.makedirs(folder, exist_ok=True)
            filesystem.mv(draft, f"{folder}/{name}")
        except Exception:
            with contextlib.suppress(OSError):
                filesystem.rm(draft)
            raise

    def _own_name(self, incident: Incident) -> str:
        name = folder_name(incident)
        if name not in self._chosen:
            self._chosen[name] = self._choose_name(incident)
        return self._chosen[name]

    def _choose_name(self, incident: Incident) -> str:
        """Another run may have met the same culprit at the same step. Later ones add ``-2``, ``-3``... to the name."""
        filesystem, root = fsspec.core.url_to_fs(self._dirpath)
        first, taken = folder_name(incident), []
        for free in itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2))):
            if not filesystem.exists(f"{root}/{free}/incident.json"):
                break
            taken.append(free)
        stored = {name: _earlier_count(f"{self._dirpath}/{name}", incident) for name in reversed(taken)}
        alike = {name: count for name, count in stored.items() if count is not None}
        if alike and incident.count > 1:  # it began before this run was resumed
            return min(alike, key=lambda name: abs(incident.count - 1 - alike[name]))
        # Other ranks write only the replay, and rank 0 may just have written the report.
        if self._rank and taken and taken[-1] in alike and not has_replay(f"{self._dirpath}/{taken[-1]}"):
            return taken[-1]
        return free


def _earlier_count(folder: str, incident: Incident) -> int | None:
    """How often the folder's incident had struck, if it differs from this one only in what a repeat changes."""
    try:
        stored = read_incident(folder)
    except UnreadableFile:
        return None
    later = {
        name: getattr(incident, name)
        for name in ("count", "outcome", "action", "notes", "records", "about_records", "patch")
    }
    return stored.count if dataclasses.replace(stored, **later) == incident else None


def folder_name(incident: Incident) -> str:
    """Safe on any file system, whatever the modules are called.

    >>> folder_name(Incident(step=12, phase="forward", module="a/../b", op="log"))[:-7]
    'step-0000012-train-a_b_log'
    """
    words = re.sub(r"[^A-Za-z0-9]+", "_", incident.culprit).strip("_")[-60:]
    digest = hashlib.sha256(repr(incident.key).encode()).hexdigest()[:6]
    return f"step-{incident.step:07d}-{incident.stage}-{words}-{digest}"


def incident_folders(path: str) -> list[str]:
    """Those at or anywhere under ``path``, in the order of their names."""
    filesystem, root = fsspec.core.url_to_fs(path)
    if not filesystem.exists(root):
        raise UnreadableFile(f"{path}: no such folder")
    found = [file.rpartition("/")[0] for file in sorted(filesystem.find(root)) if file.endswith("/incident.json")]
    return [filesystem.unstrip_protocol(each) for each in found] if "://" in path else found


def read_incident(folder: str) -> Incident:
    stored = _read(f"{folder}/incident.json", json.load, INCIDENT_FORMAT)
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
    return _read(f"{folder}/replay.pt", lambda file: torch.load(file, "cpu", weights_only=True), REPLAY_FORMAT)


def _read(path: str, load: Callable[[IO[bytes]], Any], expected: str) -> dict[str, Any]:
    filesystem, inner = fsspec.core.url_to_fs(path)
    try:
        with filesystem.open(inner, "rb") as file:
            stored = load(file)
    except (FileNotFoundError, PermissionError) as error:
        raise UnreadableFile(f"{path}: {error.strerror or 'no such file'}") from error
    except Exception as error:
        raise UnreadableFile(
            f"{path}: truncated, or not a file of lightning_nanwatch ({type(error).__name__})"
        ) from error
    if not isinstance(stored, dict) or stored.get("format") != expected or not isinstance(stored.get("version"), int):
        raise UnreadableFile(f"{path}: not a file of lightning_nanwatch (its format is not {expected!r})")
    if stored["version"] > VERSION:
        raise UnreadableFile(
            f"{path}: format version {stored['version']} is newer than this release reads ({VERSION}); "
            "upgrade lightning_nanwatch"
        )
    return stored


def _folders(filesystem: Any, root: str, holding: str) -> list[str]:
    folders = filesystem.ls(root, detail=False) if filesystem.exists(root) else []
    return [folder for folder in folders if filesystem.exists(f"{folder}/{holding}")]
