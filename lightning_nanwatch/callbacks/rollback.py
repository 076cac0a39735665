"""Return to a state known to be good."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base import arguments, memory
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.trainer_loggers import TrainerSink
from lightning_nanwatch.remedies.divergence.lr_cap import ApplyLrCap, LrCap
from lightning_nanwatch.remedies.divergence.outliers import OutlierDetector, OutlierState
from lightning_nanwatch.remedies.divergence.policy import HELD, RecoverFromDivergence
from lightning_nanwatch.remedies.rollback import RollBack, SnapshotSchedule
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.state.snapshot_store import RestorePoints, RollbackBudget, SnapshotStore

_SHARE_OF_FREE_MEMORY = 0.2


class Rollback(NanWatchCallback):
    """Restore earlier weights and optimizer state when they hold NaN, training diverges, or skipping does not help.

    The snapshots are kept in host memory. The step count and the dataloader do not go back.

    Args:
        every_n_steps: How often to take a snapshot. By default often at first, and then more rarely, the more so for
            a large model.
        max_rollbacks: After this many, the next failure ends the run.
        max_host_gb: The host memory for snapshots, for the whole node. By default a fifth of what is free, within the
            cgroup's limit. If not even one fits, the last good checkpoint is used.
        lower_rate: After a divergence, cap the learning rate of the parameter groups that need it.
        on_divergence: What to do when the loss blows up but stays finite: ``"auto"`` rolls back once it is clear that
            the run does not recover, ``"rollback"`` does so at once, ``"warn"`` only reports it, and ``"ignore"``
            does not look.

    Attributes:
        rollbacks: How many there have been, resumed runs included.
    """

    lower_rate, on_divergence = True, "warn"  # for pickles from before these arguments
    _KEPT_IN_STATE = ("_budget", "_cap", "_outliers")

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        max_rollbacks: int = 3,
        max_host_gb: float | None = None,
        lower_rate: bool = True,
        on_divergence: Literal["auto", "warn", "rollback", "ignore"] = "auto",
    ) -> None:
        arguments.boolean("lower_rate", lower_rate)
        arguments.one_of("on_divergence", on_divergence, ("auto", "warn", "rollback", "ignore"))
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.integer("max_rollbacks", max_rollbacks, least=0)
        arguments.number("max_host_gb", max_host_gb, least=0, optional=True)
        self.every_n_steps, self.max_rollbacks, self.max_host_gb = every_n_steps, int(max_rollbacks), max_host_gb
        self.lower_rate, self.on_divergence = lower_rate, on_divergence
        self._reset()

    @property
    def rollbacks(self) -> int:
        return self._budget.used

    @rollbacks.setter
    def rollbacks(self, count: int) -> None:
        self._budget.used = count

    def _why_not(self, loop: Loop) -> str | None:
        traits = loop.traits
        if not traits.can_roll_back:
            return f"{traits.name} keeps weights and state to itself. Resume from a checkpoint, or use FSDP2"
        return None

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._cap.rates:
            session = internals.session_of(trainer)  # there is none after the fit
            reporter = session.reporter if session else Reporter(TrainerSink(trainer))
            edits = self._cap.edits_for_saving(session.loop if session else TrainerLoop(trainer), reporter)
            checkpoint.update(saved_lr.edited(checkpoint, edits) | {saved_lr.KEY: edits})

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """The schedule goes on as it was, under the cap. Strategies differ in when they load the optimizers."""
        if self.state_key in checkpoint["callbacks"] and (session := internals.session_of(trainer)):
            session.resume_schedule(checkpoint.get(saved_lr.KEY, []))

    def _options(self) -> dict[str, Any]:
        return {"lr_cap": self._cap, "reports_finite_divergence": self.on_divergence != "ignore"}

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        loop, reporter, cap, budget = guard.loop, guard.reporter, self._cap, self._budget
        budget.limit = self.max_rollbacks
        room = _SHARE_OF_FREE_MEMORY * memory.free_host_bytes() if self.max_host_gb is None else self.max_host_gb * 1e9
        store = SnapshotStore(
            guard.inventory, guard.tracker, guard.finite_check, loop.ranks, room / loop.traits.ranks_on_node
        )
        points = RestorePoints(store, loop.checkpoints.last_good, loop.checkpoints.load, guard.rolled_back_to)
        schedule = SnapshotSchedule(
            loop, store, guard.recorder.early_writes, reporter, self.every_n_steps, guard.hooks.wake
        )
        applier = ApplyLrCap(cap, loop, reporter, partial(guard.incidents.retract, HELD))
        going_back = points, budget, schedule.take_soon
        yield from (schedule, applier, OutlierDetector(loop, self._outliers))
        yield RollBack(loop, guard.weight_check.non_finite, *going_back)
        yield RecoverFromDivergence(
            loop, guard.history, reporter, *going_back, cap, applier, self.lower_rate, self.on_divergence
        )
        for finding in applier.findings() if stage == "fit" else ():
            reporter.action(f"this run diverged earlier, so {finding.text}.")

    def _begin_training(self, *, is_reused: bool) -> None:
        rollbacks = 0 if is_reused else self.rollbacks
        self._reset()
        self.rollbacks = rollbacks

    def _reset(self) -> None:
        self._budget, self._cap, self._outliers = RollbackBudget(0), LrCap(), OutlierState()

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"rollbacks": self.rollbacks}
        if self._cap.rates:
            state["ceiling"] = self._cap.state_dict()
        if self._outliers.norm is not None:
            state["outlier_norm"] = self._outliers.norm
        return state

    def _load(self, state: Mapping[str, Any]) -> None:
        self.rollbacks, self._cap, self._outliers = (
            state.get("rollbacks", 0),
            LrCap(),
            OutlierState(state.get("outlier_norm")),
        )
        self._cap.load_state_dict(state.get("ceiling", {}))
