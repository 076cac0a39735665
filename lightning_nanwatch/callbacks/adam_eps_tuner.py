"""Keep an adaptive optimizer's eps large enough for its dtype, and small enough for its gradients."""

from collections.abc import Mapping
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import StatefulCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.remedies.eps import TunedEps


class AdamEpsTuner(StatefulCallback):
    """Tune eps per parameter group, for Adam, AdamW, NAdam, RAdam, SparseAdam, Adamax, RMSprop, Adagrad and Adadelta.

    Where the state's dtype cannot carry eps or the second moment, eps is raised before the first update.

    Args:
        adapt: Also lower eps where it smothers the updates. If false, that case gets advice only.

    Attributes:
        changes: Each change so far: its ``step``, ``optimizer`` and ``group`` indices, ``old`` and ``new`` eps.
    """

    _KEPT_IN_STATE = ("changes",)

    def __init__(self, *, adapt: bool = True) -> None:
        arguments.boolean("adapt", adapt)
        self.adapt = adapt
        self._forget()

    def _why_not(self, session: Setup) -> str | None:
        traits = session.loop.traits
        if traits.keeps_update:
            return f"{traits.name} keeps the optimizer's state to itself, in float32. Set eps in the optimizer"
        return None

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        reports = guard.reporter, guard.take_precaution, guard.announcer.retract
        guard.crew.add(TunedEps(guard.loop, *reports, self.changes, adapts=self.adapt, asked_for=asked_for))
        guard.account.settings.append(lambda: f"eps is {self.changes[-1]['new']:g}" if self.changes else None)

    def _forget(self) -> None:
        self.changes: list[dict[str, Any]] = []

    def _state(self) -> dict[str, Any]:
        return {"changes": list(self.changes)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.changes[:] = state.get("changes", ())

    def _from_unversioned_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        for name in ("_asked_for", "_updates", "_low_looks", "_first_dtypes"):
            attributes.pop(name, None)
        return {}
