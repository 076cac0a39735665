"""Save a step so that another process can replay it, and load it again.

Batches are stored as tensors and primitives, so that the file loads with ``weights_only=True``.
"""

import ctypes
import dataclasses
import enum
import inspect
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import attributes_of, map_stored, unbroadcast
from lightning_nanwatch.base.rng import RngState
from lightning_nanwatch.replay.loop import HOOKS
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import BatchCopy, BatchPosition, RecordedBatch
from lightning_nanwatch.state.undo_point import UndoPoint
from lightning_nanwatch.state.write_journal import overwrite

_PRIMITIVES = (str, bytes, bool, int, float, complex, type(None), torch.dtype, torch.device, torch.Size)
_MOST_DEPTH = 16
Convert = Callable[[Tensor, bool], Tensor]
_CARRIED = (Tensor, bool, int, float, str, torch.Generator)


class StepSaver:
    """Only attributes that training has changed are stored. The rest come from the code, which may be fixed."""

    def __init__(self, module: nn.Module) -> None:
        self._at_start = {name: (value, _version(value)) for name, value in _attributes(module)}

    def capture(self, replay: Replay) -> dict[str, Any]:
        loop, module, first = replay.loop, replay.module, replay.batches[0]
        wider = loop.precision.evaluation if first.position.stage != "train" else None
        with replay.sandbox().entered(first.undo_point, replay.weights):
            first.undo_point.restore()
            tensors = dict((*module.named_parameters(), *module.named_buffers()))
            changed = {name: value for name, value in _attributes(module) if self._has_changed(name, value)}
            generators = {name: value for name, value in changed.items() if isinstance(value, torch.Generator)}
            return {
                "hook": HOOKS[first.position.stage],
                "precision": wider.precision if wider else loop.precision.name,
                "layers": list(loop.precision.setting.layers),
                "device": loop.ranks.device.type,
                "accumulate_grad_batches": loop.accumulation,
                "tensors": {name: encode(tensor.detach()) for name, tensor in tensors.items()},
                "attributes": {name: encode(value) for name, value in changed.items() if name not in generators},
                "generators": {name: generator.get_state() for name, generator in generators.items()},
                "training": {name: layer.training for name, layer in module.named_modules()},
                "repairs": [repair.to_primitives() for repair in replay.repairs],
                "batches": [_encode_batch(recorded) for recorded in replay.batches],
            }

    def _has_changed(self, name: str, value: Any) -> bool:
        old, version = self._at_start.get(name, (None, None))
        if isinstance(value, torch.Generator | Tensor | tuple):
            return isinstance(value, torch.Generator) or value is not old or _version(value) != version
        return type(value) is not type(old) or value != old


def load_state(module: nn.Module, stored: dict[str, Any], device: torch.device) -> list[str]:
    """Returns the names of the tensors that the model and the file do not have in common."""
    # torch.compile puts a wrapper's name in the path, and a replay needs no compilation.
    saved = {_unwrapped(name): tensor for name, tensor in stored["tensors"].items()}
    live = {_unwrapped(name): tensor for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    for name in filter(saved.__contains__, live):
        if isinstance(live[name], nn.Parameter) and live[name].shape != saved[name].shape:
            raise ValueError(
                f"{name} is {list(live[name].shape)} in this model, and {list(saved[name].shape)} in the file"
            )
        if live[name].shape == saved[name].shape:
            overwrite(live[name], saved[name])
        else:
            live[name].data = saved[name].to(device)
    modules = {_unwrapped(name): layer for name, layer in module.named_modules()}
    for name, training in stored["training"].items():
        vars(modules.get(_unwrapped(name), nn.Module())).update(training=training)
    for name, value in stored["attributes"].items():
        owner, _, key = _unwrapped(name).rpartition(".")
        vars(modules.get(owner, nn.Module()))[key] = decode(value, device)
    generators = {_unwrapped(name): item for name, item in _attributes(module) if isinstance(item, torch.Generator)}
    for name, state in stored["generators"].items():
        if (generator := generators.get(_unwrapped(name))) and len(generator.get_state()) == len(state):
            generator.set_state(state)
    return sorted(live.keys() ^ saved.keys())


def recorded_batches(
    stored: dict[str, Any], stage: str, device: torch.device, state: UndoPoint, convert: Callable[[Any], Any]
) -> list[RecordedBatch]:
    """``state`` is the model's after ``load_state``, and ``convert`` casts a batch as the loop would."""
    batches: list[RecordedBatch] = []
    for batch in stored["batches"]:
        _, _, (first, *others), _ = batch["arguments"]
        rest = [decode(argument, device) for argument in others]
        copy = _StoredBatch(None, encoded=first, device=device, cast=convert)
        copy = dataclasses.replace(copy, kept=copy.fresh())
        RngState.load(decode(batch["randomness"], torch.device("cpu")), device)
        counters = dict(batch["counters"])
        indices = {"batch_idx": batch["batch_idx"], "dataloader_idx": batch["dataloader_idx"]}
        position = BatchPosition(stage, counters.pop("global_step"), **counters, **indices)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        batches.append(RecordedBatch(position, copy, tuple(rest), RngState(device), state, *modes))
        state = UndoPoint([], None)  # later batches go on from what the earlier ones leave
    return batches


@dataclass(kw_only=True)
class _StoredBatch(BatchCopy):
    """Each copy is decoded anew, since copying an object runs its ``__reduce__`` and ``__setstate__``."""

    encoded: Any
    device: torch.device
    cast: Callable[[Tensor], Tensor]

    def fresh(self, convert: Callable[[Tensor], Tensor] | None = None, *, whole: bool = False) -> Any:
        def converted(tensor: Tensor, is_cast: bool) -> Tensor:
            tensor = self.cast(tensor) if is_cast else tensor
            return convert(tensor) if convert else tensor

        return decode(self.encoded, self.device, converted)


def encode(value: Any, depth: int = 0) -> Any:
    """A leaf stays as it is. Anything else becomes a tuple: its form, its class's name, its items, its attributes."""
    if type(value) in _PRIMITIVES:
        return value
    if isinstance(value, Tensor):
        on_host = map_stored(value.detach(), lambda stored: stored.to("cpu", copy=True))
        return on_host.as_subclass(Tensor).requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray | np.generic):
        stored = np.array(unbroadcast(np.asarray(value)))
        items = torch.from_numpy(stored).expand(value.shape) if value.dtype.kind in "biufc" else value.tolist()
        return "array" if isinstance(value, np.ndarray) else "scalar", None, items, {}
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    if isinstance(value, enum.Enum):
        return "enum", name, value.name, {}
    if depth > _MOST_DEPTH or callable(value) or isinstance(value, nn.Module):
        return None
    attributes = {key: encode(item, depth + 1) for key, item in attributes_of(value).items()}
    if isinstance(value, dict):
        return "dict", name, [(encode(key), encode(item, depth + 1)) for key, item in value.items()], attributes
    if isinstance(value, list | tuple | set | deque):
        return "items", name, [encode(item, depth + 1) for item in value], attributes
    return ("object", name, None, attributes) if attributes else None


def decode(value: Any, device: torch.device, convert: Convert | None = None, is_cast: bool = True) -> Any:
    """Objects are rebuilt from classes that are imported already, and none of their methods runs.

    ``convert`` gets each tensor, and whether Lightning's casts reach it, as in a collection or a dataclass.
    """
    if isinstance(value, Tensor):
        moved = value.detach().to(device, copy=True)
        return (convert(moved, is_cast) if convert else moved).requires_grad_(value.requires_grad)
    if type(value) is not tuple:
        return value
    form, name, items, attributes = value
    if form in ("array", "scalar"):
        array = np.asarray(items.clone() if isinstance(items, Tensor) else items)
        return array if form == "array" else array[()]
    cls = _class_named(name)
    if form == "enum":
        return vars(cls)["_member_map_"][items]
    is_cast &= form != "object" or Mapping in cls.__mro__ or "__dataclass_fields__" in vars(cls)
    if form == "dict":
        items = [(decode(key, device), decode(item, device, convert, is_cast)) for key, item in items]
    else:
        items = [decode(item, device, convert, is_cast) for item in items or ()]
    made = _construct(cls, items)
    for key, item in attributes.items():
        slot = inspect.getattr_static(cls, key, None)
        if isinstance(slot, MemberDescriptorType):
            slot.__set__(made, decode(item, device, convert, is_cast))
        else:
            object.__getattribute__(made, "__dict__")[key] = decode(item, device, convert, is_cast)
    return made


def _construct(cls: Any, items: list[Any]) -> Any:
    """With the methods of its built-in base class."""
    new = next(found for base in cls.__mro__ if isinstance(found := vars(base).get("__new__"), BuiltinFunctionType))
    made = new(cls, items) if issubclass(cls, tuple) else new(cls)
    if any("__del__" in vars(base) for base in cls.__mro__):
        # Its finaliser would act on whatever the file names. With a reference that nobody holds, it never runs.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(made))
    if issubclass(cls, dict):
        for key, item in items:
            (OrderedDict if issubclass(cls, OrderedDict) else dict).__setitem__(made, _as_key(key), item)
    elif issubclass(cls, set):
        set.update(made, map(_as_key, items))
    elif issubclass(cls, list | deque):
        (list if issubclass(cls, list) else deque).extend(made, items)
    return made


def _as_key(key: Any) -> Any:
    for part in key if isinstance(key, tuple) else ():
        _as_key(part)
    if isinstance(type(key).__hash__, FunctionType) and not isinstance(key, enum.Enum | Tensor):
        raise ValueError(f"the batch has a {type(key).__name__} as a key, which needs its own code to be rebuilt")
    return key


def _class_named(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = inspect.getattr_static(found, part, None)
    if not isinstance(found, type):
        raise ValueError(f"the batch holds a {name}, which the model's module does not import")
    return found


def _encode_batch(recorded: RecordedBatch) -> dict[str, Any]:
    position = recorded.position
    return {
        "arguments": encode((recorded.copy.batch, *recorded.args)),
        "batch_idx": position.batch_idx,
        "dataloader_idx": position.dataloader_idx,
        "counters": {
            "global_step": position.step,
            "batches_ready": position.batches_ready,
            "is_last_batch": position.is_last_batch,
            "epoch": position.epoch,
        },
        "randomness": encode(recorded.randomness.states()),
    }


def _attributes(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Numbers, tensors, tuples of tensors such as an LSTM's state, and generators."""
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            tensors = type(value) is tuple and value and all(isinstance(item, Tensor) for item in value)
            if key not in torch_internals.MODULE_BOOKKEEPING and (isinstance(value, _CARRIED) or tensors):
                yield f"{path}.{key}".lstrip("."), value


def _version(value: Any) -> int | None:
    return torch_internals.version(value) if isinstance(value, Tensor) else None


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
