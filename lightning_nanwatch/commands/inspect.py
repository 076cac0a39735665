"""``nanwatch inspect``: list what is non-finite, or nearly so, in a torch or safetensors file. No code of it runs."""

import json
import math
import pickle
import re
import tarfile
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import fsspec
import safetensors.torch
import torch
from fsspec.implementations.local import LocalFileSystem

from lightning_nanwatch.base.text import printable
from lightning_nanwatch.commands import safe_pickle
from lightning_nanwatch.numerics.time_series import LOW_HEADROOM
from lightning_nanwatch.numerics.value_range import count_non_finite, dtype_name, number, range_of, real_values
from lightning_nanwatch.state.training_state import WeightShapes

_MODEL_KEYS = ("state_dict", "current_model_state")
_AVERAGE = re.compile(r"average|avg|shadow|(?<![a-z])(ema|swa)(?![a-z])", re.IGNORECASE)
_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_MAX_HEADER = 10**8  # as the safetensors format has it
_TRUNCATED = "truncated: it ends before its contents do"
_Tensors = Iterator[tuple[str, torch.Tensor, bool]]  # a name, a tensor, and whether it is a weight


class _Unreadable(Exception):
    """Its message is the cause."""


def inspect(path: str) -> int:
    seen = faults = 0
    for raw_name, tensor, is_weight in _read(path):
        label = f"{printable(raw_name)} ({dtype_name(tensor.dtype)})"
        is_float8 = dtype_name(tensor.dtype).startswith("float8")  # it has few kernels, and fills its range on purpose
        if (values := real_values(tensor.float() if is_float8 else tensor)) is None:
            continue
        seen += 1
        found, limit = range_of(values), torch.finfo(values.dtype).max
        if found.worst:
            faults += 1
            print(f"non-finite  {label}: {count_non_finite(values):,} of {values.numel():,} values; {found}")
        elif found.peak > limit / 2**LOW_HEADROOM:
            print(f"near limit  {label}: reaches {number(found.peak)}, {math.log2(limit / found.peak):.1f} bits left")
        elif is_weight and not is_float8 and found.peak > torch.finfo(torch.float16).max / 2**LOW_HEADROOM:
            print(f"near limit  {label}: reaches {number(found.peak)}, and float16 ends at 65,504")
    print(f"{seen:,} tensors of floats, {faults:,} of them non-finite")
    return int(bool(faults))


def _read(path: str) -> _Tensors:
    filesystem, inner = fsspec.core.url_to_fs(path)
    if not filesystem.isfile(inner):
        sharded = "a folder; consolidate a sharded checkpoint into one file first"
        raise ValueError(f"{path}: {sharded if filesystem.exists(inner) else 'no such file'}")
    try:
        with filesystem.open(inner, "rb") as file:
            start = file.read(32)
            file.seek(0)
            if start.startswith(_ZIP_MAGIC) or _LEGACY_MAGIC in start:
                yield from _by_section(_load(file, is_zip=start.startswith(_ZIP_MAGIC)))
            elif start[8:9] == b"{" and int.from_bytes(start[:8], "little") <= _MAX_HEADER:
                local_path = inner if isinstance(filesystem, LocalFileSystem) else None
                yield from _safetensors(file, filesystem.size(inner), local_path)
            else:
                raise _Unreadable("not a torch checkpoint or a safetensors file" if start else "truncated: it is empty")
    except (_Unreadable, OSError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    except Exception as error:
        raise ValueError(f"{path}: damaged, or of an unknown form ({type(error).__name__}: {error})") from error


def _load(file: IO[bytes], *, is_zip: bool) -> Any:
    if is_zip:
        if not zipfile.is_zipfile(file):  # the directory is at the end
            raise _Unreadable(_TRUNCATED)
        with zipfile.ZipFile(file) as archive:
            members = {name.partition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in members:  # torch.load would hand it to torch.jit.load
            raise _Unreadable("a TorchScript archive, which cannot be opened without running its code")
        if "data.pkl" not in members:
            raise _Unreadable("a zip archive, but not a torch checkpoint")
    elif tarfile.is_tarfile(file):  # torch.load would unpack it on the disk
        raise _Unreadable("a tar archive, not a torch checkpoint")
    file.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about typed storages, and the source of classes that we never import
            return torch.load(file, "cpu", pickle_module=safe_pickle, weights_only=False)
    except (EOFError, pickle.UnpicklingError, RuntimeError) as error:
        if not is_zip and (isinstance(error, EOFError) or re.search("was truncated|unexpected EOF", str(error))):
            raise _Unreadable(_TRUNCATED) from error
        raise


def _by_section(checkpoint: Any) -> _Tensors:
    sections = list(checkpoint.items()) if isinstance(checkpoint, dict) else [("", checkpoint)]
    if isinstance(checkpoint, safe_pickle.Stub) and checkpoint.items:
        sections = [*checkpoint.items, ("", checkpoint.state)]
    for section, content in sections:
        if section == "callbacks" and isinstance(content, dict):
            yield from _weight_averages(content, [part for key, part in sections if key in _MODEL_KEYS])
        elif section != "loops":
            for name, tensor in safe_pickle.tensors_under(content, str(section)):
                yield name, tensor, section in _MODEL_KEYS


def _weight_averages(callbacks: dict[Any, Any], model: list[Any]) -> _Tensors:
    """The copies of the weights, by their shapes or their name. A best score so far is often infinite by design."""
    weights = [tensor for _, tensor in safe_pickle.tensors_under(model, "")]
    shapes = WeightShapes(weights, weights)
    for key, state in callbacks.items():
        for field, value in state.items() if isinstance(state, dict) else [(None, state)]:
            tensors = dict(safe_pickle.tensors_under({key: value if field is None else {field: value}}, "callbacks"))
            is_named = _AVERAGE.search(str(field)) and any(tensor.numel() > 1 for tensor in tensors.values())
            for name, tensor in (tensors if is_named else shapes.like_weights(tensors)).items():
                yield name, tensor, True


def _safetensors(file: IO[bytes], size: int, local_path: str | None) -> _Tensors:
    # The library has one error for a file that is too short and for one that is too long.
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length)) if 8 + length <= size else {}
    ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
    if 8 + length + max(ends, default=0) > size:
        raise _Unreadable(_TRUNCATED)
    if local_path is None:
        file.seek(0)
        yield from ((name, tensor, True) for name, tensor in sorted(safetensors.torch.load(file.read()).items()))
    else:
        with safetensors.safe_open(local_path, "pt") as opened:  # one tensor at a time
            yield from ((name, opened.get_tensor(name), True) for name in list(opened.keys()))
