"""Keep track of which weights and optimizer state are non-finite, and since when."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis import causes, update_causes
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.value_range import bad_rows, count_non_finite, non_finite_kind
from lightning_nanwatch.state.training_state import Inventory


class WeightAudit:
    def __init__(self, inventory: Inventory, ranks: Ranks, step: int) -> None:
        self.spoiled_ids: set[int] = set()
        """Of the parameters that held a non-finite value at the last look."""
        self._inventory, self._ranks = inventory, ranks
        self._counts: dict[str, int] = {}
        self._spoiled_state: set[str] = set()
        self._history: dict[str, str] = {}
        self._looked_at: int | None = None
        self.confirmed: tuple[int, Sequence[Tensor]] = step, ()
        """A step, and the weights that were finite after its update."""
        self.poisoned_at_start = self.newly_spoiled(step)
        self._counts_at_start = self._counts

    @property
    def spoiled_since_start(self) -> bool:
        """As of the last look."""
        return any(count > self._counts_at_start.get(name, 0) for name, count in self._counts.items())

    def is_spoiled(self, name: str) -> bool:
        return name in self._counts

    def was_restored(self) -> None:
        self._counts, self._history = self._counts_at_start, {}
        self._spoiled_state.clear()
        self.newly_spoiled(self._looked_at or 0)

    def newly_spoiled(self, step: int) -> list[str]:
        """The parameters with more non-finite values than at the last look. At the first, -inf is taken as meant."""
        named = {name: each for name, each in self._inventory.parameters().items() if not nn.parameter.is_lazy(each)}
        counts: dict[str, int] = {}
        if norms.may_be_non_finite(named.values(), self._ranks):
            counts = self._count({name: [each] for name, each in named.items()})
        found = [name for name, count in counts.items() if count > self._counts.get(name, 0)]
        if self._looked_at is None:
            found = [name for name in found if self._ranks.any(non_finite_kind(named[name]) in ("nan", "inf"))]
        else:
            confirmed = set(map(id, self.confirmed[1]))
            for name in found:
                since = max(self._looked_at, self.confirmed[0] if id(named[name]) in confirmed else 0)
                self._history[name] = f"it was written between steps {since} and {step}"
        self.spoiled_ids = {id(named[name]) for name in counts if name in named}
        self._counts, self._looked_at = counts, step
        return found

    def newly_spoiled_state(self, optimizer: Optimizer) -> list[str]:
        """The parameters whose optimizer state has become non-finite."""
        if not norms.may_be_non_finite([each for *_, each in self._inventory.moments()], self._ranks):
            return []
        state = {
            name: list(update_causes.moments(optimizer, parameter).values())
            for name, parameter in self._inventory.parameters().items()
            if name not in self._spoiled_state and name not in self._counts
        }
        found = list(self._count(state))
        self._spoiled_state.update(found)
        return found

    def unread(self, name: str, blank: Incident) -> Incident:
        """The incident for a spoiled parameter that no step has failed on."""
        parameter = self._inventory.parameters()[name]
        worst, count = non_finite_kind(parameter) or "nan", count_non_finite(parameter)
        explanation = causes.explain_bad_tensor("parameter", name, parameter.dtype, worst, count, bad_rows(parameter))
        return dataclasses.replace(
            blank,
            phase="parameter",
            module=owner_of(self._inventory.module, name),
            tensor=name,
            kind=explanation.kind,
            cause=explanation.cause,
            advice=explanation.advice,
            notes=("this step did not read those values",),
        )

    def with_history(self, incident: Incident) -> Incident:
        """Add when a culprit parameter was written, as far as that is known."""
        if incident.phase != "parameter" or incident.tensor not in self._history:
            return incident
        advice = "check what writes to it: an update with too high a learning rate, a hook, or the step itself"
        return dataclasses.replace(incident, notes=(*incident.notes, self._history[incident.tensor]), advice=advice)

    def _count(self, tensors: dict[str, list[Tensor]]) -> dict[str, int]:
        """The non-finite values under each name that has any, on all ranks together."""
        counts = self._ranks.gather(Counter({name: sum(map(count_non_finite, each)) for name, each in tensors.items()}))
        return dict(sum(counts, Counter()))
