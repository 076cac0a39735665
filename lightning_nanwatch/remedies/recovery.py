"""Go back to before a divergence or an outlier at once, and keep it from happening again."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure, Onset
from lightning_nanwatch.remedies.ceiling import LrCap, UnderCeiling
from lightning_nanwatch.remedies.rollback import GoBack, Rollbacks
from lightning_nanwatch.remedies.shelf import SnapshotStore
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

HELD = "; training goes on with the learning rate held to "
PROBATION = 500
"""For so many steps after a change, a relapse is acted on even if it stays finite."""
CALM = 250
"""After so many steps without one, a ceiling that holds the rate down is doubled."""
CAUTION = 4
"""So many times as long near the rate at which the run diverged, and with Adam, which learns badly far below it."""


class Recover(Remedy):
    rung = "recovery"

    def __init__(
        self,
        go_back: GoBack,
        shelf: SnapshotStore,
        reporter: Reporter,
        rollbacks: Rollbacks,
        ceiling: LrCap,
        applier: UnderCeiling,
        describe: Callable[[Rates], str],
        *,
        lowers_rate: bool,
        acts_on_finite: bool,
        is_adaptive: bool,
    ) -> None:
        self._go_back, self._shelf, self._reporter, self._rollbacks = go_back, shelf, reporter, rollbacks
        self._ceiling, self._applier, self._describe = ceiling, applier, describe
        self._lowers_rate, self._acts_on_finite = lowers_rate, acts_on_finite
        self._is_adaptive, self._went_back_to = is_adaptive, math.inf

    def is_on_probation(self) -> bool:
        return bool(self._ceiling.rates) and self._ceiling.calm_steps < PROBATION

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        if (onset := failure.onset) is None:
            return
        is_finite = failure.fault is None and not failure.is_damaged
        if is_finite and not (self._acts_on_finite or self.is_on_probation()):
            yield Plan("reported", "nothing was changed; Rollback(on_divergence='rollback') would go back and recover")
            return
        # What was taken on probation may hold the damage already.
        limit = min(onset.calm_step, self._went_back_to) if self.is_on_probation() else onset.calm_step
        # A state that fails its check is not offered again.
        while way := self._go_back.to_before(int(limit)) or self._go_back.to_before(onset.step):
            if self._is_free(onset) or not self._go_back.is_used_up:
                yield self._recovery(onset, *way)
            elif is_finite:
                yield Plan("reported", f"training goes on as it is, since {self._go_back.used_up}")
            else:  # so that the last checkpoint holds a good state
                yield Plan("skipped", self._go_back.used_up, adopt=way[2], gives_up=True, mends=True)
        if is_finite:
            yield Plan("reported", "training goes on as it is, since there is no state from before it")

    def idle_for(self, number: int) -> float:
        return 0 if self._ceiling.rates else math.inf

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        ceiling = self._ceiling
        if not ceiling.rates or not passed:
            return
        ceiling.calm_steps += 1
        is_bold = self._is_adaptive or 4 * ceiling.highest > ceiling.diverged_at
        if ceiling.calm_steps % (CAUTION * CALM if is_bold else CALM) == 0:
            is_binding, self._applier.is_binding = self._applier.is_binding, False
            if is_binding and not ceiling.is_final and not self._applier.overruled:
                self._raise()

    def _follows_a_raise(self, onset: Onset) -> bool:
        was_raised = self.is_on_probation() and self._ceiling.before_raise is not None
        return was_raised and not onset.ceilings.keys().isdisjoint(self._ceiling.rates)

    def _is_free(self, onset: Onset) -> bool:
        """A relapse costs no rollback if we have raised the ceiling, or had left its groups uncapped."""
        is_of_new_groups = bool(onset.ceilings) and onset.ceilings.keys().isdisjoint(self._ceiling.rates)
        return self._follows_a_raise(onset) or is_of_new_groups and bool(self._ceiling.rates) and self._lowers_rate

    def _recovery(self, onset: Onset, target: str, step: int, restore: Callable[[], str | None]) -> Plan:
        ceiling, earlier = self._ceiling, self._ceiling.before_raise if self._follows_a_raise(onset) else None
        rates = ceiling.lowered_to(onset.ceilings | (earlier or {})) if onset.ceilings and self._lowers_rate else None
        action = f"rolled back to {target}" + ("" if self._is_free(onset) else f" ({self._go_back.next_count})")
        if rates and self._applier.overruled:
            action += f"; {self._applier.overruled}"
        elif rates:
            action += f"{HELD}{self._describe(rates)}"
        elif onset.outlier_norm is not None:
            action += "; the learning rate stays, and such a record is caught before its update from now on"
        return Plan(
            "rolled_back", action, adopt=functools.partial(self._adopt, restore, step, rates, onset), mends=True
        )

    def _adopt(self, restore: Callable[[], str | None], step: int, rates: Rates | None, onset: Onset) -> str | None:
        ceiling, remark = self._ceiling, restore()
        self._went_back_to = step
        self._rollbacks.count += not self._is_free(onset)
        if rates:
            ceiling.is_final |= self._follows_a_raise(onset)
            ceiling.rates, ceiling.diverged_at, ceiling.calm_steps, ceiling.before_raise = rates, onset.rate, 0, None
        return remark

    def _raise(self) -> None:
        ceiling = self._ceiling
        ceiling.before_raise, ceiling.rates = ceiling.rates, {key: 2 * rate for key, rate in ceiling.rates.items()}
        calm, ceiling.calm_steps, self._went_back_to = ceiling.calm_steps, 0, math.inf
        self._shelf.take_soon()
        raised = self._describe(ceiling.rates)
        self._reporter.action(f"after {calm} calm steps, the learning rate's ceiling rises to {raised}.")
