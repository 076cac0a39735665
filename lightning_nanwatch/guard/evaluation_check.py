"""The check of validation, test and prediction steps. Each rank checks its own."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.diagnose import unknown
from lightning_nanwatch.diagnosis.replay_protocol import SymptomKind, symptom_label, symptoms
from lightning_nanwatch.guard.verdicts import Fault
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.norms import sum_of_squares
from lightning_nanwatch.state.recorded_batch import BatchPosition

BirthOf = Callable[[str, Incident], Incident | None]
"""Fills in a blank incident for the epoch's value of this name, if it can."""


@dataclass(frozen=True)
class Values:
    """Those that one step has logged or returned, and that are watched."""

    kind: SymptomKind
    tensors: Sequence[tuple[str, Tensor]]
    cumulative: Collection[str] = ()
    """The names of metrics, whose states stay NaN after the step that spoiled them."""


class EvaluationCheck:
    """For one loop."""

    def __init__(self, ranks: Ranks) -> None:
        self.last: BatchPosition | None = None
        self._ranks = ranks
        self._left_spoiled: set[str] = set()

    def __call__(
        self, place: BatchPosition, values: Values, asserted: Sequence[tuple[str, Tensor]], peaks: Mapping[str, Tensor]
    ) -> tuple[Fault | None, dict[str, Tensor]]:
        """``asserted`` are the flags of the operators that assert. ``peaks`` come to the host with the same wait."""
        self.last = place
        known = self._left_spoiled.intersection(values.cumulative)
        tensors = [(name, value) for name, value in values.tensors if name not in known]
        if not tensors and not asserted:
            return None, {}
        watched = [value for _, value in (*tensors, *asserted)]
        total, *arrived = to_host([sum_of_squares(watched, self._ranks.device), *peaks.values()])
        on_host = dict(zip(peaks, arrived, strict=True))
        if total.isfinite():
            return None, on_host
        found = [symptom for symptom, _ in symptoms("argument", asserted)]
        found = found or [symptom for symptom, _ in symptoms(values.kind, tensors)]
        spoiled = frozenset() if known else frozenset(symptom_label(each, self._ranks.rank, 0) for each in found)
        return Fault(found[0], place.step, spoiled=spoiled) if found else None, on_host

    def left_as_it_was(self, values: Values) -> None:
        self._left_spoiled.update(symptom.name for symptom, _ in symptoms(values.kind, values.tensors))

    def of_the_epoch(self, values: Sequence[tuple[str, Tensor]], birth_of: BirthOf | None = None) -> list[Incident]:
        """A value that is computed at the end of the epoch belongs to no step, so only ``birth_of`` can trace it."""
        if self.last is None or self._left_spoiled or self.last.stage == "sanity_check":
            return []
        found = []
        for symptom, _ in symptoms("loss", values):
            reason = f"every step was finite; {symptom.name} went wrong when it was computed at the end of the epoch"
            blank = dataclasses.replace(self.last.blank_incident(self._ranks, symptom), batch_idx=None)
            found.append(birth_of and birth_of(symptom.name, blank) or unknown(blank, reason))
        return found
