"""Everything that another process needs to replay a step, and the way back from it to records."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.journal import overwrite
from lightning_nanwatch.diagnosis.randomness import Randomness
from lightning_nanwatch.replay import portable
from lightning_nanwatch.replay.loop import HOOKS
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.batch_copies import BatchCopy
from lightning_nanwatch.state.record import Place, Record
from lightning_nanwatch.state.undo_point import UndoPoint

_CARRIED = (Tensor, bool, int, float, str, torch.Generator)


class Capturer:
    """Only attributes that training has changed are stored. The rest come from the code, which may be fixed."""

    def __init__(self, module: nn.Module) -> None:
        self._at_start = {name: (value, _version(value)) for name, value in _attributes(module)}

    def capture(self, replay: Replay) -> dict[str, Any]:
        loop, module, first = replay.loop, replay.module, replay.records[0]
        wider = loop.precision.evaluation if first.place.stage != "train" else None
        with replay.sandbox().entered(first.state, replay.weights):
            first.state.restore()
            tensors = dict((*module.named_parameters(), *module.named_buffers()))
            changed = {name: value for name, value in _attributes(module) if self._has_changed(name, value)}
            generators = {name: value for name, value in changed.items() if isinstance(value, torch.Generator)}
            return {
                "hook": HOOKS[first.place.stage],
                "precision": wider.precision if wider else loop.precision.name,
                "layers": list(loop.precision.setting.layers),
                "device": loop.ranks.device.type,
                "accumulate_grad_batches": loop.accumulation,
                "tensors": {name: portable.encode(tensor.detach()) for name, tensor in tensors.items()},
                "attributes": {name: portable.encode(each) for name, each in changed.items() if name not in generators},
                "generators": {name: generator.get_state() for name, generator in generators.items()},
                "training": {name: each.training for name, each in module.named_modules()},
                "repairs": [each.to_primitives() for each in replay.repairs],
                "batches": [_stored(record) for record in replay.records],
            }

    def _has_changed(self, name: str, value: Any) -> bool:
        old, version = self._at_start.get(name, (None, None))
        if isinstance(value, torch.Generator | Tensor | tuple):
            return isinstance(value, torch.Generator) or value is not old or _version(value) != version
        return type(value) is not type(old) or value != old


@dataclass(frozen=True, kw_only=True)
class _StoredBatch(BatchCopy):
    """Each copy is decoded anew, since copying an object runs its ``__reduce__`` and ``__setstate__``."""

    encoded: Any
    device: torch.device
    cast: Callable[[Tensor], Tensor]

    def fresh(self, convert: Callable[[Tensor], Tensor] | None = None, *, whole: bool = False) -> Any:
        def converted(tensor: Tensor, is_reached: bool) -> Tensor:
            tensor = self.cast(tensor) if is_reached else tensor
            return convert(tensor) if convert else tensor

        return portable.decode(self.encoded, self.device, converted)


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
    modules = {_unwrapped(name): each for name, each in module.named_modules()}
    for name, training in stored["training"].items():
        vars(modules.get(_unwrapped(name), nn.Module())).update(training=training)
    for name, value in stored["attributes"].items():
        owner, _, key = _unwrapped(name).rpartition(".")
        vars(modules.get(owner, nn.Module()))[key] = portable.decode(value, device)
    generators = {_unwrapped(name): each for name, each in _attributes(module) if isinstance(each, torch.Generator)}
    for name, state in stored["generators"].items():
        if (generator := generators.get(_unwrapped(name))) and len(generator.get_state()) == len(state):
            generator.set_state(state)
    return sorted(live.keys() ^ saved.keys())


def records_from(
    stored: dict[str, Any], stage: str, device: torch.device, state: UndoPoint, convert: Callable[[Any], Any]
) -> list[Record]:
    """``state`` is the model's after ``load_state``, and ``convert`` casts a batch as the loop would."""
    records: list[Record] = []
    for batch in stored["batches"]:
        _, _, (first, *others), _ = batch["arguments"]
        rest = [portable.decode(argument, device) for argument in others]
        copy = _StoredBatch(None, encoded=first, device=device, cast=convert)
        copy = dataclasses.replace(copy, kept=copy.fresh())
        Randomness.impose(portable.decode(batch["randomness"], torch.device("cpu")), device)
        counters = dict(batch["counters"])
        position = {"batch_idx": batch["batch_idx"], "dataloader_idx": batch["dataloader_idx"]}
        place = Place(stage, counters.pop("global_step"), **counters, **position)
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        records.append(Record(place, copy, tuple(rest), Randomness(device), state, *modes))
        state = UndoPoint([], None)  # later batches go on from what the earlier ones leave
    return records


def _stored(record: Record) -> dict[str, Any]:
    place = record.place
    return {
        "arguments": portable.encode((record.copy.batch, *record.rest)),
        "batch_idx": place.batch_idx,
        "dataloader_idx": place.dataloader_idx,
        "counters": {
            "global_step": place.step,
            "batches_ready": place.batches_ready,
            "is_last_batch": place.is_last_batch,
            "epoch": place.epoch,
        },
        "randomness": portable.encode(record.randomness.states()),
    }


def _attributes(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Numbers, tensors, tuples of tensors such as an LSTM's state, and generators."""
    for path, module in root.named_modules():
        for key, value in vars(module).items():
            tensors = type(value) is tuple and value and all(isinstance(each, Tensor) for each in value)
            if key not in torch_internals.MODULE_BOOKKEEPING and (isinstance(value, _CARRIED) or tensors):
                yield f"{path}.{key}".lstrip("."), value


def _version(value: Any) -> int | None:
    return torch_internals.version(value) if isinstance(value, Tensor) else None


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
