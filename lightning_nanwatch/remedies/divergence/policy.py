"""Go back to before a divergence or an outlier at once, and keep it from happening again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.history import SMOOTHING, TrainingHistory, margin_above
from lightning_nanwatch.guard.plugins import Policy
from lightning_nanwatch.guard.results import Failure, Onset, Plan, Priority
from lightning_nanwatch.remedies.divergence.lr_cap import ApplyLrCap, LrCap, all_groups, describe_lrs
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.snapshot_store import RestorePoint, RestorePoints, RollbackBudget

HELD = "; training goes on with the learning rate held to "
CALM = 250
"""After so many steps without a relapse, a cap that holds the learning rate down is doubled."""
CAUTION = 4
"""So many times as long near the learning rate that diverged, and with Adam, which learns badly far below it."""


@dataclass(eq=False)
class RecoverFromDivergence(Policy):
    priority = Priority.DIVERGENCE
    loop: Loop
    history: TrainingHistory
    reporter: Reporter
    points: RestorePoints
    budget: RollbackBudget
    take_snapshot: Callable[[], None]
    cap: LrCap
    applier: ApplyLrCap
    lowers_lr: bool
    on_divergence: str
    _went_back_to: float = math.inf
    _raised_at: int = 0

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan]:
        if (onset := failure.onset) is None:
            return
        is_finite = failure.fault is None and not failure.is_damaged
        if is_finite and self.on_divergence != "rollback" and not self.cap.is_on_probation:
            if self.on_divergence != "auto":
                yield Plan("reported", "nothing was changed; Rollback(on_divergence='auto') would go back and recover")
            if not onset.is_lost:
                yield Plan("reported", "nothing was changed yet; the run is rolled back unless it recovers by itself")
        # A snapshot that was taken on probation may hold the damage already.
        limit = int(min(onset.best_step, self._went_back_to)) if self.cap.is_on_probation else onset.best_step
        while point := self.points.before(limit) or self.points.before(onset.step):
            if self._is_free(onset) or not self.budget.is_used_up:
                yield self._recovery(onset, point)
            elif is_finite:
                yield Plan("reported", f"training goes on as it is, since {self.budget.used_up}")
            else:  # so that the last checkpoint holds a good state
                yield Plan("skipped", self.budget.used_up, apply=point.restore, gives_up=True, removes_cause=True)
        if is_finite:
            yield Plan("reported", "training goes on as it is, since there is no state from before it")

    def idle_for(self, step: int) -> float:
        return 0 if self.cap.rates else math.inf

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        cap, optimizers = self.cap, self.loop.optimizers
        if not cap.rates or not passed:
            return
        cap.calm_steps += 1
        if cap.calm_steps % SMOOTHING and cap.calm_steps % CALM:
            return
        is_adaptive = any("eps" in group for group in all_groups(optimizers).values())
        wait = CALM * (CAUTION if is_adaptive or 4 * max(cap.rates.values()) > cap.diverged_at else 1)
        # The run may end long before the next look, so a raise that does harm is taken back at once.
        is_after_a_raise = cap.before_raise is not None and cap.calm_steps < wait
        if cap.calm_steps % wait and not (is_after_a_raise and self._has_risen()):
            return
        is_binding, self.applier.is_binding = self.applier.is_binding, False
        if self._has_risen():
            if cap.before_raise is not None:
                cap.rates, cap.before_raise, cap.is_final = cap.before_raise, None, True
                lowered = describe_lrs(cap.rates, optimizers)
                self.reporter.action(f"the loss has risen, so the cap on the learning rate goes back to {lowered}.")
        elif is_binding and not cap.is_final and not self.applier.overruled:
            cap.before_raise, cap.rates = cap.rates, {key: 2 * lr for key, lr in cap.rates.items()}
            raised = describe_lrs(cap.rates, optimizers)
            self.reporter.action(f"after {cap.calm_steps} calm steps, the cap on the learning rate rises to {raised}.")
            cap.calm_steps, self._went_back_to, self._raised_at = 0, math.inf, self.loop.step
            self.take_snapshot()

    def _has_risen(self) -> bool:
        history = self.history
        return history.level > history.best + margin_above(history.best, history.first, history.noise)

    def _follows_a_raise(self, onset: Onset) -> bool:
        was_raised = self.cap.is_on_probation and self.cap.before_raise is not None
        return was_raised and not onset.lr_caps.keys().isdisjoint(self.cap.rates)

    def _is_free(self, onset: Onset) -> bool:
        """A relapse costs no rollback if we have raised the cap, or had left its groups uncapped."""
        is_of_new_groups = bool(onset.lr_caps) and onset.lr_caps.keys().isdisjoint(self.cap.rates)
        return self._follows_a_raise(onset) or is_of_new_groups and bool(self.cap.rates) and self.lowers_lr

    def _recovery(self, onset: Onset, point: RestorePoint) -> Plan:
        def apply() -> str | None:
            remark, self._went_back_to = point.restore(), point.step
            self.budget.used += not is_free
            if lrs:
                cap.is_final |= follows_a_raise
                cap.rates, cap.diverged_at, cap.calm_steps, cap.before_raise = lrs, onset.lr, 0, None
            return remark

        cap, is_free, follows_a_raise, lrs = self.cap, self._is_free(onset), self._follows_a_raise(onset), {}
        if onset.lr_caps and self.lowers_lr:
            # The earlier cap is known to be safe only for the weights that it had trained.
            is_at_the_raise = follows_a_raise and point.step >= self._raised_at
            advised = onset.lr_caps | (cap.before_raise or {}) if is_at_the_raise else onset.lr_caps
            lrs = cap.rates | {key: min(lr, cap.rates.get(key, lr)) for key, lr in advised.items()}
        action = f"rolled back to {point.name}" + ("" if is_free else f" ({self.budget.next})")
        if lrs and self.applier.overruled:
            action += f"; {self.applier.overruled}"
        elif lrs:
            action += HELD + describe_lrs(lrs, self.loop.optimizers)
        elif onset.outlier_norm is not None:
            action += "; the learning rate stays, and such a sample is caught before its update from now on"
        return Plan("rolled_back", action, apply=apply, removes_cause=True)
