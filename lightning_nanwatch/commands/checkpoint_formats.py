"""Read the tensors of a torch or safetensors file, or say in one line why they cannot be read."""

import json
import pickle
import re
import tarfile
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from lightning_nanwatch.commands import stand_ins
from lightning_nanwatch.state.training_state import WeightShapes

_MODEL_KEYS = ("state_dict", "current_model_state")
_AVERAGE = re.compile(r"average|avg|shadow|(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LONGEST_HEADER = 10**8  # as the safetensors format has it
_TRUNCATED = "truncated: it ends before its contents do"


@dataclass(frozen=True)
class Stored:
    name: str
    tensor: Tensor
    is_weight: bool


class _Unreadable(Exception):
    """Its message is the cause."""


def stored_tensors(path: str) -> Iterator[Stored]:
    """The format is told from the contents. None of the file's code runs."""
    filesystem, inner = fsspec.core.url_to_fs(path)
    if not filesystem.isfile(inner):
        sharded = "a folder; consolidate a sharded checkpoint into one file first"
        raise ValueError(f"{path}: {sharded if filesystem.exists(inner) else 'no such file'}")
    try:
        with filesystem.open(inner, "rb") as file:
            start = file.read(32)
            file.seek(0)
            if start.startswith(_ZIP_MAGIC):
                yield from _by_section(_load_zip(file))
            elif _LEGACY_MAGIC in start:
                yield from _by_section(_load_legacy(file))
            elif start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _LONGEST_HEADER:
                _check_length(file, filesystem.size(inner))
                yield from _safetensors(file, inner if isinstance(filesystem, LocalFileSystem) else None)
            else:
                raise _Unreadable("not a torch checkpoint or a safetensors file" if start else "truncated: it is empty")
    except _Unreadable as error:
        raise ValueError(f"{path}: {error}") from error
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror or error}") from error
    except Exception as error:
        raise ValueError(f"{path}: damaged, or of an unknown form ({type(error).__name__}: {error})") from error


def _load_zip(file: IO[bytes]) -> Any:
    if not zipfile.is_zipfile(file):  # the directory is at the end
        raise _Unreadable(_TRUNCATED)
    with zipfile.ZipFile(file) as archive:
        records = {name.partition("/")[2] for name in archive.namelist()}
    if "constants.pkl" in records:  # torch.load would hand it to torch.jit.load
        raise _Unreadable("a TorchScript archive, which cannot be opened without running its code")
    if "data.pkl" not in records:
        raise _Unreadable("a zip archive, but not a torch checkpoint")
    return _load(file)


def _load_legacy(file: IO[bytes]) -> Any:
    if tarfile.is_tarfile(file):  # torch.load would unpack it on the disk
        raise _Unreadable("a tar archive, not a torch checkpoint")
    try:
        return _load(file)
    except (EOFError, pickle.UnpicklingError, RuntimeError) as error:
        if isinstance(error, EOFError) or "was truncated" in str(error) or "unexpected EOF" in str(error):
            raise _Unreadable(_TRUNCATED) from error
        raise


def _load(file: IO[bytes]) -> Any:
    file.seek(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about typed storages, and about the source of classes that we never import
        return torch.load(file, "cpu", pickle_module=stand_ins, weights_only=False)


def _by_section(checkpoint: Any) -> Iterator[Stored]:
    sections = [("", checkpoint)]
    if isinstance(checkpoint, dict):
        sections = list(checkpoint.items())
    elif isinstance(checkpoint, stand_ins.StandIn) and checkpoint.items:
        sections = [*checkpoint.items, ("", checkpoint.state)]
    for section, content in sections:
        if section == "callbacks" and isinstance(content, dict):
            yield from _averages(content, [part for key, part in sections if key in _MODEL_KEYS])
        elif section != "loops":
            for name, tensor in stand_ins.tensors_under(content, str(section)):
                yield Stored(name, tensor, section in _MODEL_KEYS)


def _averages(callbacks: dict[Any, Any], model: list[Any]) -> Iterator[Stored]:
    """The copies of the weights, by their shapes or their name. A best score so far is often infinite by design."""
    weights = [tensor for _, tensor in stand_ins.tensors_under(model, "")]
    shapes = WeightShapes(weights, weights)
    for key, state in callbacks.items():
        for field, value in state.items() if isinstance(state, dict) else [(None, state)]:
            tensors = dict(stand_ins.tensors_under({key: value if field is None else {field: value}}, "callbacks"))
            is_named = _AVERAGE.search(str(field)) and any(tensor.numel() > 1 for tensor in tensors.values())
            for name, tensor in (tensors if is_named else shapes.like_weights(tensors)).items():
                yield Stored(name, tensor, is_weight=True)


def _check_length(file: IO[bytes], size: int) -> None:
    """The safetensors library has one error for a file that is too short and for one that is too long."""
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > size:
        raise _Unreadable(_TRUNCATED)
    header = json.loads(file.read(length))
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    if 8 + length + max(ends, default=0) > size:
        raise _Unreadable(_TRUNCATED)


def _safetensors(file: IO[bytes], local_path: str | None) -> Iterator[Stored]:
    """A local file is read one tensor at a time."""
    if local_path is None:
        file.seek(0)
        yield from (Stored(name, tensor, True) for name, tensor in sorted(safetensors.torch.load(file.read()).items()))
        return
    with safetensors.safe_open(local_path, "pt") as opened:
        names = opened.keys()
        yield from (Stored(name, opened.get_tensor(name), True) for name in names)
