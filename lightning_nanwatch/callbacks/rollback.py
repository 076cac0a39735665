"""Return to a state known to be good."""

from collections.abc import Mapping
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.part import StatefulPart
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.lightning.session import Session
from lightning_nanwatch.remedies.rollback import GoBack, Rollbacks
from lightning_nanwatch.remedies.shelf import Shelf


class Rollback(StatefulPart):
    """Keep a few snapshots in host memory, and restore one when the state is non-finite or skipping gets nowhere.

    Training then continues with the data that comes next.

    Args:
        every_n_steps: How often to take a snapshot. By default at steps 0, 20, 40, 80... and then every 500.
        max_rollbacks: After this many, the next failure ends the run.
        max_host_gb: The memory for snapshots, for the whole node. By default a fifth of what is free, within the
            cgroup's limit. If not even one fits, the last good checkpoint is used.

    Attributes:
        rollbacks: How many there have been, resumed runs included.
    """

    _KEPT_IN_STATE = ("_rollbacks",)

    def __init__(
        self, *, every_n_steps: int | None = None, max_rollbacks: int = 3, max_host_gb: float | None = None
    ) -> None:
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.integer("max_rollbacks", max_rollbacks, least=0)
        arguments.number("max_host_gb", max_host_gb, least=0, optional=True)
        self.every_n_steps, self.max_rollbacks, self.max_host_gb = every_n_steps, int(max_rollbacks), max_host_gb
        self._forget()

    @property
    def rollbacks(self) -> int:
        return self._rollbacks.count

    @rollbacks.setter
    def rollbacks(self, count: int) -> None:
        self._rollbacks.count = count

    def _why_not(self, session: Session) -> str | None:
        traits = session.loop.traits
        if traits.keeps_weights:
            return f"{traits.name} keeps weights and state to itself. Resume from a checkpoint, or use FSDP2"
        return None

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        budget = None if self.max_host_gb is None else self.max_host_gb * 1e9
        sources = guard.loop, guard.inventory, guard.survey, guard.soundness
        guard.crew.add(shelf := Shelf(*sources, guard.reporter, self.every_n_steps, budget))
        guard.crew.add(GoBack(guard.loop, guard.audit, shelf, self._rollbacks, self.max_rollbacks))
        guard.reporter.counters.append(lambda: {"nanwatch/rollbacks": self.rollbacks})

    def _forget(self) -> None:
        self._rollbacks = Rollbacks()

    def _state(self) -> dict[str, Any]:
        return {"rollbacks": self.rollbacks}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.rollbacks = state.get("rollbacks", 0)

    def _from_unversioned_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {"rollbacks": attributes.pop("rollbacks")} if "rollbacks" in attributes else {}
