"""Blame a failure on weights that were never initialised, and not on the operator that they overflow."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_nanwatch.diagnosis.causes import suggestion
from lightning_nanwatch.diagnosis.diagnose import CONFIRMED
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Analyzer
from lightning_nanwatch.guard.results import Failure, with_notes
from lightning_nanwatch.guard.weight_check import NonFiniteWeights, looks_uninitialised
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import dtype_name, range_of
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.state.training_state import Inventory

_MOST_TRIED = 4
_ADVICE = (
    "initialise {}. torch.empty, torch.Tensor(n, m) and to_empty leave arbitrary bits, and so does a lazy or meta load "
    "for any key that the checkpoint lacks. If it was loaded, check the file with nanwatch inspect"
)


@dataclass(eq=False)
class UninitialisedWeights(Analyzer):
    runs_first = True  # the others would look for a cause in the samples, or in the learning rate
    inventory: Inventory
    weights: NonFiniteWeights
    _blamed: dict[Hashable, list[str]] = field(default_factory=dict)
    """By the culprit that the trace has found."""
    _symptom: str | None = None

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        incident, tensors = failure.incident, self.inventory.model_tensors() if self.weights.at_start else {}
        if not tensors or incident.phase in ("input", "setup"):
            return failure
        # A hook may have initialised them since the run began.
        own = [name for name in self.weights.at_start if name in tensors and looks_uninitialised(tensors[name])]
        suspects = {name: tensors[name] for name in diagnoser.ranks.union(own)}
        replay = None if diagnoser.replayer.loop.traits.shards_the_model else failure.replay
        is_tried = replay is not None and incident.tensor not in suspects
        if incident.phase in ("parameter", "buffer") and incident.tensor not in suspects:
            return failure
        if incident.tensor in suspects:
            names = sorted(suspects, key=lambda name: name != incident.tensor)
        elif replay is None:  # a buffer may be meant to start at a huge value, as a best loss is
            names = [name for name in suspects if name in self.inventory.parameters()]
        elif (names := self._blamed.get(incident.key, [])) or incident.key in self._blamed:
            names = [name for name in names if name in suspects]
        elif suspects and len(self._blamed) < CAPACITY:
            names = self._blamed[incident.key] = _at_fault(replay, incident, suspects)
        if not names:
            return failure
        return replace(failure, incident=self._blaming(incident, names, suspects[names[0]], is_tried=is_tried))

    def _blaming(self, incident: Incident, names: list[str], first: Tensor, *, is_tried: bool) -> Incident:
        advice = _ADVICE.format(listed(names, most=3))
        if incident.phase in ("parameter", "buffer"):
            note = "it held such values before the first step"
            return with_notes(replace(incident, advice=suggestion(advice)), note)
        cause = (
            f"{names[0]} held huge or non-finite values from the start: it was never initialised, or was loaded so. "
            f"Input: {dtype_name(first.dtype)}{list(first.shape)} {range_of(first)}"
        )
        line = f" at {incident.file}:{incident.line}" if incident.file else ""
        notes = [f"the operator that failed on it was {incident.culprit}{line}"] if incident.op else []
        self._symptom = self._symptom or incident.symptom  # the ledger keeps a parameter's symptoms apart
        kept = ("step", "stage", "rank", "ranks", "epoch", "batch_idx", "dataloader_idx", "host", "device", "path")
        return Incident(
            **{name: getattr(incident, name) for name in kept},
            symptom=self._symptom,
            phase="parameter" if names[0] in self.inventory.parameters() else "buffer",
            module=owner_of(self.inventory.module, names[0]),
            tensor=names[0],
            kind="bad_state",
            cause=cause,
            advice=f"{CONFIRMED}: {advice}" if is_tried else suggestion(advice),
            notes=tuple(notes),
        )


def _at_fault(replay: Replay, culprit: Incident, suspects: Mapping[str, Tensor]) -> list[str]:
    """Those that need small values, for the step to be rid of its culprit. A variance has to be positive."""
    generator = torch.Generator().manual_seed(0)
    small = {
        name: (0.01 * torch.rand(tensor.shape, generator=generator, device="cpu")).to(tensor.dtype)
        for name, tensor in suspects.items()
    }

    def are_enough(names: list[str]) -> bool:
        return not replay.why_no_cure(culprit, Change(weights={suspects[name]: small[name] for name in names}))

    needed = list(suspects) if are_enough(list(suspects)) else []
    for name in needed[:_MOST_TRIED]:
        if (others := [other for other in needed if other != name]) and are_enough(others):
            needed = others
    return needed
