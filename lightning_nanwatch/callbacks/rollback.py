"""Return to a state known to be good."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import StatefulCallback
from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.safe_rates import described, has_several_groups
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.sink import TrainerSink
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.remedies.ceiling import LrCap, UnderCeiling
from lightning_nanwatch.remedies.outlier_gate import CatchOutliers, Gate
from lightning_nanwatch.remedies.recovery import HELD, Recover
from lightning_nanwatch.remedies.rollback import GoBack, Rollbacks
from lightning_nanwatch.remedies.shelf import ShelfUpdates, SnapshotStore
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr


class Rollback(StatefulCallback):
    """Keep a few snapshots in host memory, and restore one when the state is non-finite or skipping gets nowhere.

    After a divergence or an outlier, it goes back to before the onset at once. Training then continues with the data
    that comes next.

    Args:
        every_n_steps: How often to take a snapshot. By default at steps 0, 20, 40, 80... and then every 500, but
            at least 200 batches apart for each GB of a snapshot.
        max_rollbacks: After this many, the next failure ends the run.
        max_host_gb: The memory for snapshots, for the whole node. By default a fifth of what is free, within the
            cgroup's limit. If not even one fits, the last good checkpoint is used.
        lower_rate: After a divergence, go on under a ceiling on the learning rate of the groups that need one.
        on_divergence: For a divergence that stays finite: ``"warn"`` and change nothing, ``"rollback"``, or
            ``"ignore"``.

    Attributes:
        rollbacks: How many there have been, resumed runs included.
    """

    lower_rate, on_divergence = True, "warn"  # for pickles from before these arguments
    _KEPT_IN_STATE = ("_rollbacks", "_ceiling", "_gate")

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        max_rollbacks: int = 3,
        max_host_gb: float | None = None,
        lower_rate: bool = True,
        on_divergence: Literal["warn", "rollback", "ignore"] = "warn",
    ) -> None:
        arguments.boolean("lower_rate", lower_rate)
        arguments.one_of("on_divergence", on_divergence, ("warn", "rollback", "ignore"))
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.integer("max_rollbacks", max_rollbacks, least=0)
        arguments.number("max_host_gb", max_host_gb, least=0, optional=True)
        self.every_n_steps, self.max_rollbacks, self.max_host_gb = every_n_steps, int(max_rollbacks), max_host_gb
        self.lower_rate, self.on_divergence = lower_rate, on_divergence
        self._forget()

    @property
    def rollbacks(self) -> int:
        return self._rollbacks.count

    @rollbacks.setter
    def rollbacks(self, count: int) -> None:
        self._rollbacks.count = count

    def _why_not(self, session: Setup) -> str | None:
        traits = session.loop.traits
        if traits.keeps_weights:
            return f"{traits.name} keeps weights and state to itself. Resume from a checkpoint, or use FSDP2"
        return None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._ceiling.rates:
            session = internals.session_of(trainer)  # there is none after the fit
            reporter = session.reporter if session else Reporter(TrainerSink(trainer))
            edits = self._lowered_rates(session.loop if session else TrainerLoop(trainer), reporter)
            checkpoint.update(saved_lr.edited(checkpoint, edits) | {saved_lr.KEY: edits})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The schedule goes on as it was, under the cap. Strategies differ in when they load the optimizers."""
        if self.state_key in checkpoint["callbacks"] and (session := internals.session_of(trainer)):
            session.put_rates_back(checkpoint.get(saved_lr.KEY, []))

    def _lowered_rates(self, loop: Loop, reporter: Reporter) -> list[saved_lr.Edit]:
        if not self._ceiling.rates:
            return []
        found = reporter.attempt(
            "lowering the saved learning rate",
            saved_lr.edits_for,
            loop.optimizers,
            loop.schedulers,
            self._ceiling.rates,
        )
        edits, hold = found or ([], False)
        if not hold:
            reporter.say_once(
                "saved rates",
                "NanWatch: the schedule of the learning rate cannot be lowered in a checkpoint. Resume with Rollback, "
                f"or keep the rate under {_described(loop, self._ceiling.rates)}.",
            )
        return edits

    def _bring(self, session: Setup) -> None:
        session.is_capped = lambda: bool(self._ceiling.rates)
        session.lowered_rates = functools.partial(self._lowered_rates, session.loop, session.reporter)

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        budget = None if self.max_host_gb is None else self.max_host_gb * 1e9
        sources = guard.loop, guard.inventory, guard.survey, guard.soundness
        guard.crew.add(shelf := SnapshotStore(*sources, guard.reporter, self.every_n_steps, budget, guard.writes_early))
        guard.crew.add(ShelfUpdates(shelf, guard.crew.wake))
        go_back = GoBack(guard.loop, guard.audit, shelf, self._rollbacks, self.max_rollbacks, guard.went_back_to)
        ceiling = self._ceiling
        applier = UnderCeiling(ceiling, guard.reporter, functools.partial(guard.announcer.retract, HELD))
        policy = {"lowers_rate": self.lower_rate, "acts_on_finite": self.on_divergence == "rollback"}
        policy["is_adaptive"] = any("eps" in group for each in guard.loop.optimizers for group in each.param_groups)
        describe = functools.partial(_described, guard.loop)
        recover = Recover(go_back, shelf, guard.reporter, self._rollbacks, ceiling, applier, describe, **policy)
        guard.crew.add(applier, first=True)
        for remedy in (go_back, recover, CatchOutliers(self._gate)):
            guard.crew.add(remedy)
        guard.root_cause.weights_before = shelf.weights_before
        guard.loss_watch.is_on = self.on_divergence != "ignore"
        guard.loss_watch.is_on_probation = recover.is_on_probation
        guard.reporter.counters.append(functools.partial(self._counters, guard.loop))
        guard.account.settings.append(functools.partial(self._setting, guard.loop, applier))
        if ceiling.rates and stage == "fit":
            guard.reporter.action(f"this run diverged earlier, so {self._setting(guard.loop, applier)}.")

    def _counters(self, loop: Loop) -> dict[str, float]:
        counters: dict[str, float] = {"nanwatch/rollbacks": self.rollbacks}
        if self._ceiling.rates:
            counters["nanwatch/rate_ceiling"] = self._ceiling.highest
        if self._ceiling.rates and has_several_groups(loop.optimizers):
            for (index, position), rate in self._ceiling.rates.items():
                counters[f"nanwatch.rate_ceiling/optimizer{index}.group{position}"] = rate
        return counters

    def _setting(self, loop: Loop, applier: UnderCeiling) -> str | None:
        if applier.overruled:
            return None
        return f"the learning rate is held to {_described(loop, self._ceiling.rates)}" if self._ceiling.rates else None

    def _begin_anew(self) -> None:
        self._ceiling, self._gate = LrCap(), Gate()

    def _forget(self) -> None:
        self._rollbacks, self._ceiling, self._gate = Rollbacks(), LrCap(), Gate()

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"rollbacks": self.rollbacks}
        if self._ceiling.rates:
            state["ceiling"] = self._ceiling.as_primitives()
        if self._gate.outlier_norm is not None:
            state["outlier_norm"] = self._gate.outlier_norm
        return state

    def _load(self, state: Mapping[str, Any]) -> None:
        self.rollbacks = state.get("rollbacks", 0)
        self._ceiling = LrCap.from_primitives(state["ceiling"]) if "ceiling" in state else LrCap()
        self._gate = Gate(state.get("outlier_norm"))

    def _from_unversioned_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return {"rollbacks": attributes.pop("rollbacks")} if "rollbacks" in attributes else {}


def _described(loop: Loop, rates: Rates) -> str:
    return described(rates, loop.optimizers)
