"""Take snapshots, and go back to a good state when the present one is non-finite or skipping gets nowhere."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.guard.clock import FIRST_STEPS
from lightning_nanwatch.guard.plugins import Findings, Plugin, Policy
from lightning_nanwatch.guard.results import Decline, Failure, Plan, Priority, Update
from lightning_nanwatch.guard.weight_check import NonFiniteWeights
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.early_writes import EarlyWrites
from lightning_nanwatch.state.host_copies import Staging
from lightning_nanwatch.state.recorded_batch import BatchPosition, RecordedBatch
from lightning_nanwatch.state.snapshot_store import RestorePoint, RestorePoints, RollbackBudget, SnapshotStore

SHORTEST_INTERVAL, LONGEST_INTERVAL = 20, 500
SHARE_OF_TIME, BYTES_A_SECOND, SECONDS_A_BATCH = 0.005, 20e9, 0.05
"""Snapshots may take this share of a run, at the speed of PCIe 4 and with a batch that is fast for a large model."""


def interval_after(steps: int, size: float = 0, accumulation: int = 1) -> int:
    """Until the next snapshot, of ``size`` bytes. No time is read, so the same run always goes back to the same step.

    >>> [interval_after(steps) for steps in (0, 20, 40, 80, 320, 640, 10**6)]
    [20, 20, 40, 80, 320, 500, 500]
    >>> interval_after(0, 13e9), interval_after(0, 13e9, accumulation=8)
    (2600, 325)
    """
    affordable = size / BYTES_A_SECOND / SHARE_OF_TIME / (SECONDS_A_BATCH * accumulation)
    return max(min(max(steps, SHORTEST_INTERVAL), LONGEST_INTERVAL), math.ceil(affordable))


@dataclass(eq=False)
class SnapshotSchedule(Plugin):
    loop: Loop
    store: SnapshotStore
    early_writes: EarlyWrites
    reporter: Reporter
    every_n_steps: int | None
    wake: Callable[[], None]
    _due_at: int = 0
    _last_passed: bool = True
    _copying: Staging | None = None

    def take_soon(self) -> None:
        self._due_at = 0
        self.wake()

    def idle_for(self, step: int) -> float:
        return self._due_at - step if self._last_passed and self._copying is None else 0

    def before_step(self, recorded: RecordedBatch) -> None:
        """At the start of a step, the schedulers and any weight averaging have finished with the last."""
        if (step := recorded.number) >= self._due_at and self._last_passed:
            self._due_at = step + (self.every_n_steps or interval_after(step))  # also if it fails
            with self.store.inventory.cached_walks():
                self.loop.ranks.all_ranks(self._take, step)

    def after_backward(self) -> None:
        """From here on a hook may write to the weights, and the update will."""
        if self._copying is not None:
            self._copying.join()
            self._copying = None

    def before_check(self, optimizer: Optimizer, index: int, position: BatchPosition) -> None:
        self.after_backward()

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self.after_backward()
        self._last_passed = passed

    def earlier_weights(self, step: int) -> tuple[int, Mapping[Tensor, Tensor]] | None:
        stored = self.store.before(step)
        return (stored.snapshot.step, stored.snapshot.weights()) if stored else None

    def training_ended(self) -> None:
        self.store.free()  # an exception's traceback would keep the snapshots alive

    def _take(self, step: int) -> None:
        loop, store = self.loop, self.store
        room, size = store.capacity()
        self._due_at = step + (self.every_n_steps or interval_after(step, size, loop.accumulation))
        if room:
            # Whether a step writes to its weights is learnt from the first few.
            overlaps = step >= FIRST_STEPS and not self.early_writes.moves_weights
            others = [*loop.schedulers, *filter(None, [loop.scaler]), *loop.also_restored()]
            self._copying = store.take(loop.step, others, room, overlaps=overlaps)
            return
        store.free()
        self.reporter.say_once(
            "no room",
            f"NanWatch: a snapshot ({snapshot.size_of(store.inventory) / 1e9:.2g} GB a process) does not fit in "
            f"{store.budget / 1e9:.2g} GB, so Rollback will use the last good checkpoint instead. Raise max_host_gb to "
            "change that.",
        )


@dataclass(eq=False)
class RollBack(Policy, Findings):
    priority = Priority.ROLLBACK
    loop: Loop
    non_finite: NonFiniteWeights
    points: RestorePoints
    budget: RollbackBudget
    take_snapshot: Callable[[], None]
    _layouts: dict[int, tuple[Optimizer, int]] = field(default_factory=dict)
    _next_extra_snapshot: int = 0

    def after_update(self, update: Update) -> None:
        step, layout = update.position.step, (update.optimizer, len(update.optimizer.param_groups))
        if update.loss is not None and not update.index:
            self.points.store.saw_loss(update.loss, step)
        # No snapshot has a new optimizer's state, or a new group's weights.
        if self._layouts.setdefault(update.index, layout) != layout:
            self._layouts[update.index] = layout
            if step >= self._next_extra_snapshot:
                self._next_extra_snapshot = step + SHORTEST_INTERVAL
                self.take_snapshot()

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        is_stuck = skip_plan.gives_up if skip_plan else failure.is_dropped or failure.is_damaged
        is_non_finite = failure.is_damaged or self.non_finite.have_appeared or failure.incident.phase == "optimizer"
        # After a divergence's own policy, every state that is left comes from after the onset.
        if failure.onset is not None or failure.is_evaluation or not (is_stuck or is_non_finite):
            return
        why = f"{skip_plan.action}; " if skip_plan and is_stuck else ""
        if not self.budget.is_used_up:
            for point, change in self._candidates(failure):
                action = f"{why}rolled back to {point.name} ({self.budget.next}); training goes on with the next batch"
                yield Plan("rolled_back", action, change, apply=point.restore, removes_cause=True)
            left = skip_plan or Plan("reported", "nothing was skipped", gives_up=is_stuck)
            yield Decline(left.adding("no snapshot or checkpoint would help"))
        elif not is_stuck:
            yield Decline(skip_plan or Plan("reported", "no rollback is left; training goes on"))
        else:
            # It goes back once more, so that the last checkpoint holds a good state.
            for point, change in self._candidates(failure) if is_non_finite or self.points.store.in_doubt else ():
                yield Plan("skipped", why + self.budget.used_up, change, apply=point.restore, gives_up=True)
            yield Decline(Plan("skipped", why + self.budget.used_up, gives_up=True))

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        self.budget.used += plan is not None and plan.outcome == "rolled_back" and failure.onset is None

    def counters(self) -> dict[str, float]:
        return {"nanwatch/rollbacks": self.budget.used}

    def _candidates(self, failure: Failure) -> Iterator[tuple[RestorePoint, Change | None]]:
        """Each with what a replay has to confirm, where one can tell."""
        incident, is_non_finite = failure.incident, self.non_finite.have_appeared
        if (failure.is_data_fault or incident.phase == "input") and not is_non_finite and not failure.is_damaged:
            return
        if incident.tensor in self.non_finite.at_start:
            return  # every earlier state holds it too
        is_in_the_pass = failure.is_dropped and incident.phase in ("forward", "backward")
        can_tell = is_in_the_pass and failure.replay and not is_non_finite and not self.loop.traits.shards_the_model
        for point in self.points.in_order_of_trial():
            yield point, Change(weights=point.snapshot.weights()) if can_tell and point.snapshot else None
