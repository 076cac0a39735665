"""When a failed step is skipped, when it is applied all the same, and when skipping gets nowhere."""

import math
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.clock import Backoff
from lightning_nanwatch.guard.plugins import Detector, Policy
from lightning_nanwatch.guard.results import Failure, Plan, Priority
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.state.recorded_batch import BatchPosition, RecordedBatch

CONSECUTIVE = 10
"""After so many failed steps in a row the other remedies do what they can. By default the run may still go on."""
CONSECUTIVE_FOR_THE_BATCHES, MOST_CONSECUTIVE = 200, 1000
"""Batches that are at fault say nothing of the weights: a shard is corrupt, or a selection is rightly empty."""
CONSECUTIVE_AT_THE_END = 30
"""A run whose last so many batches held NaN was cut short by its data, and ends with the error."""
_CHANCE = 1e-9
"""Where failures are common, a streak has to be as unlikely as this to end the run."""
_MOST_CONSECUTIVE_ON_BAD_STATE = 3
_REMEMBERED = 200
_HARMLESS = "only the loss is non-finite, and not its gradients, so such steps are applied"
_CLEANED = "in a trial, your clipping or optimizer kept these gradients from the weights, so such steps are applied"


@dataclass
class SkipState:
    """What outlives a run."""

    skipped_steps: int = 0
    spikes: int = 0
    applies_bad_losses: bool = False
    """Whether steps whose gradients are finite are no longer skipped for their loss."""


class _Streak:
    def __init__(self, longest: int) -> None:
        self.consecutive, self._longest = 0, longest
        self.began: BatchPosition | None = None
        self._recent: deque[bool] = deque(maxlen=max(50, 5 * longest))
        self._earlier: deque[bool] = deque(maxlen=_REMEMBERED)
        """The steps up to the last that passed."""

    @property
    def is_over(self) -> bool:
        return not self.consecutive and True not in self._earlier and True not in self._recent

    def failed(self, position: BatchPosition) -> None:
        self.began = self.began if self.consecutive else position
        self.consecutive += 1
        self._recent.append(True)

    def passed(self, count: int) -> None:
        count = min(count, max(_REMEMBERED, self._recent.maxlen or 0))
        if count > 0:
            self._earlier.extend([True] * min(self.consecutive, _REMEMBERED) + [False] * count)
            self._recent.extend([False] * count)
            self.consecutive = 0

    def why_one_more_is_too_many(self) -> str | None:
        if self.consecutive + 1 >= self._longest:
            return f"{self.consecutive + 1} steps in a row have failed"
        recent = deque([*self._recent, True], self._recent.maxlen)
        if len(recent) >= max(20, 3 * self._longest) and sum(recent) > len(recent) // 2 + 1:
            return f"{sum(recent)} of the last {len(recent)} steps have failed"
        return None

    def longest_by_chance(self) -> int:
        """If steps go on failing as often as they did before this streak."""
        share = sum(self._earlier) / max(len(self._earlier), 1)
        return math.ceil(math.log(_CHANCE) / math.log(share)) if share else 0


class SkipStep(Policy, Detector):
    priority = Priority.SKIP

    def __init__(self, state: SkipState, max_consecutive: int | None = None, *, holds_schedulers: bool = False) -> None:
        self._state, self._max_consecutive, self.holds_schedulers = state, max_consecutive, holds_schedulers
        self._counted_until = 0
        """The number of the first step that the streaks know nothing of."""
        self._harmless_failures: Counter[Hashable] = Counter()
        self._with_bad_data = 0
        self._last_bad_data: Incident | None = None
        """Of the last step that failed, if its batch held NaN."""
        self._first_epoch: int | None = None
        self._reset()

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan]:
        if failure.is_evaluation:
            return
        if failure.is_damaged:
            yield Plan("skipped", "the weights are no longer finite, which no skip can mend", gives_up=True)
        elif not failure.is_dropped and _is_harmless(failure) and self._state.applies_bad_losses:
            yield Plan("reported", _HARMLESS, tolerates=_HARMLESS)
        elif not failure.is_dropped:
            yield Plan("reported", "nothing was skipped; training goes on")
        elif _is_a_spike(failure):
            yield Plan("skipped", failure.skipped)
        else:
            self._count_passed(failure.batches[0].number)
            yield self._tolerating(failure) or self._skipping(failure)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if failure.is_evaluation:
            return
        self._state.applies_bad_losses |= plan is not None and bool(plan.tolerates) and _is_harmless(failure)
        if plan is not None and plan.retries:
            return
        self._state.skipped_steps += failure.is_dropped
        if failure.is_dropped and not _is_a_spike(failure):
            first = failure.batches[0]
            self._count_passed(first.number)
            self._streak_of(failure).failed(first.position)
            self._last_bad_data = failure.incident if failure.incident.phase == "input" else None
            self._with_bad_data += self._last_bad_data is not None
            self._first_epoch = first.position.epoch if self._first_epoch is None else self._first_epoch
            if _is_harmless(failure) and len(self._harmless_failures) < CAPACITY:
                self._harmless_failures[failure.incident.key] += 1
            if plan is not None and plan.may_go_on:
                self._other_remedies.postpone(first.number)
        if plan is not None and plan.removes_cause:
            self._reset()

    def idle_for(self, step: int) -> float:
        return math.inf if self._harmful.is_over and self._harmless.is_over else 0

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self._count_passed(recorded.number + passed)
        self._counted_until = recorded.number + 1

    def detect_at_the_end(self) -> Failure | None:
        if self._last_bad_data is None or (count := self._harmful.consecutive) < CONSECUTIVE_AT_THE_END:
            return None
        self._reset()
        plan = Plan("skipped", f"the last {count} steps in a row have failed, up to the end of the data", gives_up=True)
        return Failure(self._last_bad_data, default_plan=plan, ask_only=())

    def accepts_bad_loss(self) -> bool:
        return self._state.applies_bad_losses

    def _count_passed(self, until: int) -> None:
        """The steps for which it was idle have passed."""
        for streak in (self._harmful, self._harmless):
            streak.passed(until - self._counted_until)
        self._counted_until = max(self._counted_until, until)

    def _tolerating(self, failure: Failure) -> Plan | None:
        """A stray NaN loss is skipped. So is one that leaves nothing to learn from, for as long as others train."""
        fault, is_stuck = failure.fault, self._streak_of(failure).why_one_more_is_too_many() is not None
        if fault is None or failure.onset is not None:
            return None
        if fault.is_cleaned and (fault.symptom.kind == "gradient" or is_stuck):
            action = _CLEANED
        elif fault.is_harmless and (is_stuck or fault.has_gradients and self._has_recurred(failure.incident)):
            action = _HARMLESS
        else:
            return None
        if failure.may_retry and not (fault.is_harmless and is_stuck):
            return Plan("reported", action, retries=True, tolerates=action)
        return Plan("skipped", f"{failure.skipped}; but {action} from now on", removes_cause=True, tolerates=action)

    def _has_recurred(self, incident: Incident) -> bool:
        """An overflow's gradients may be finite and wrong. Where a cure is known, its remedy has its turn first."""
        is_curable = bool(incident.patch or incident.finite_in)
        return incident.kind != "overflow" and self._harmless_failures[incident.key] >= (2 if is_curable else 1)

    def _skipping(self, failure: Failure) -> Plan:
        streak, going_on = self._streak_of(failure), ""
        count, reason = streak.consecutive + 1, streak.why_one_more_is_too_many()
        if failure.incident.phase in ("parameter", "buffer") and count >= _MOST_CONSECUTIVE_ON_BAD_STATE:
            reason = f"{count} steps in a row have failed on a value that skipping does not remove"
        elif reason is None:
            return Plan("skipped", failure.skipped)
        elif self._max_consecutive is not None:
            reason += f" (max_consecutive={self._max_consecutive})" if count >= self._max_consecutive else ""
        elif self._is_mostly_bad_data(failure):
            reason += f", and {self._with_bad_data + 1} of all {failure.batches[0].number + 1} have had bad data"
        elif count < (limit := _limit(failure, streak)):
            if failure.batches[0].number < self._other_remedies.due_at:
                return Plan("skipped", failure.skipped)
            going_on = f"training goes on for as long as fewer than {limit} fail in a row"
        return Plan("skipped", f"{failure.skipped}; but {reason}", gives_up=True, may_go_on=going_on)

    def _is_mostly_bad_data(self, failure: Failure) -> bool:
        """Known only from the second epoch on: until then, a burst may be all that is bad."""
        first = failure.batches[0]
        has_seen_all = self._first_epoch is not None and first.position.epoch > self._first_epoch
        return failure.incident.phase == "input" and has_seen_all and 2 * self._with_bad_data > first.number

    def _streak_of(self, failure: Failure) -> _Streak:
        return self._harmless if _is_harmless(failure) else self._harmful

    def _reset(self) -> None:
        longest = self._max_consecutive or CONSECUTIVE
        self._harmful, self._harmless = _Streak(longest), _Streak(longest)
        self._other_remedies = Backoff(2 * CONSECUTIVE)


class ImplicitSkip(SkipStep):
    """For a callback that needs failed steps to be skipped, and may be used without a ``StepSkipper``."""

    priority = Priority.IMPLICIT_SKIP

    def __init__(self, applies: Callable[[], bool] = lambda: True) -> None:
        super().__init__(SkipState())
        self._applies = applies

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan]:
        return super().propose(failure, skip_plan, refusals) if self._applies() else iter(())


def _limit(failure: Failure, streak: _Streak) -> int:
    """How many steps may fail in a row. Once all of an epoch's have, more of the same data would not help."""
    position, began = failure.batches[-1].position, streak.began
    has_lasted_an_epoch = began is not None and (began.epoch < position.epoch or began.batch_idx == 0)
    # A burst of NaN may outlast a short epoch, whose data has trained well before.
    is_a_burst = failure.incident.phase == "input" and 2 * streak.consecutive < failure.batches[0].number
    if position.is_last_batch and streak.consecutive and has_lasted_an_epoch and not is_a_burst:
        return CONSECUTIVE
    least = CONSECUTIVE_FOR_THE_BATCHES if failure.is_data_fault or failure.incident.phase == "input" else CONSECUTIVE
    return min(max(least, streak.longest_by_chance()), MOST_CONSECUTIVE)


def _is_a_spike(failure: Failure) -> bool:
    """Whether it was dropped for its size alone, which is never a reason to end a run."""
    return failure.incident.kind == "spike" or failure.fault is not None and failure.fault.symptom.kind == "spike"


def _is_harmless(failure: Failure) -> bool:
    return failure.fault is not None and failure.fault.is_harmless and failure.onset is None
