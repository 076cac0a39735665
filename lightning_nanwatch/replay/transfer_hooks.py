"""Find the line at which a hook spoiled a batch on its way from the loader to the step."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.data.contents import Contents
from lightning_nanwatch.diagnosis.randomness import TorchRandomness
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.spans import non_finite, real_values
from lightning_nanwatch.replay.aside import Aside, birth_in
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.batch_copies import BatchCopy
from lightning_nanwatch.state.record import Record


@dataclass(frozen=True)
class Collated:
    """A batch before the hooks had it."""

    copy: BatchCopy
    randomness: TorchRandomness
    transfer: Callable[[Any], Any]


@dataclass(frozen=True)
class HookedContents(Contents):
    collated: Collated | None = None


def with_its_birth(incident: Incident, replay: Replay) -> Incident | None:
    """``incident`` blames a tensor of this rank's batch. It stays a fault of the input, and gets the hook's line."""
    record = next((each for each in replay.records if each.place.batch_idx == incident.batch_idx), None)
    collated = record.contents.collated if record and isinstance(record.contents, HookedContents) else None
    if record is None or collated is None or not collated.copy.is_intact():
        return None
    batch, name = collated.copy.fresh(whole=True), incident.tensor or ""

    def run() -> Any:
        collated.randomness.restore()
        return collated.transfer(batch)

    with replay.sandbox().entered(record.state, {}):
        aside = Aside(run, lambda again: _if_spoiled_alike(record, again, name), name, batch)
        born = birth_in(aside, replay.module, replay.ranks, incident)
    if born is None:
        return None
    note = f"the loader's batch was sound there: a transfer hook spoiled {name} on its way to the step"
    kept: dict[str, Any] = {field: getattr(incident, field) for field in ("phase", "tensor", "samples")}
    return dataclasses.replace(born, **kept, path=(*born.path[:-1], *incident.path), notes=(*born.notes, note))


def _if_spoiled_alike(record: Record, again: Any, name: str) -> Tensor | None:
    found = [dict(tensors_in(batch, "batch")).get(name) for batch in (record.copy.batch, again)]
    first, second = (None if each is None else real_values(each) for each in found)
    if first is None or second is None or first.shape != second.shape:
        return None
    return second if torch.equal(non_finite(first).cpu(), non_finite(second).cpu()) else None
