"""Skip a failed step, and know when that gets nowhere."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.remedy import Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.state.record import Record

_MOST_CONSECUTIVE_ON_BAD_STATE = 3


@dataclass
class Skips:
    """What outlives a run."""

    steps: int = 0
    spikes: int = 0
    applies_bad_losses: bool = False
    """Whether steps whose gradients are finite are no longer skipped for their loss."""


class _Streak:
    def __init__(self, longest: int) -> None:
        self.consecutive, self._longest = 0, longest
        self._recent: deque[bool] = deque(maxlen=max(50, 5 * longest))

    def add(self, *, failed: bool) -> None:
        self.consecutive = self.consecutive + 1 if failed else 0
        self._recent.append(failed)

    def why_one_more_is_too_many(self) -> str | None:
        if self.consecutive + 1 >= self._longest:
            return f"{self.consecutive + 1} steps in a row have failed (max_consecutive={self._longest})"
        recent = deque([*self._recent, True], self._recent.maxlen)
        if len(recent) >= max(20, 3 * self._longest) and sum(recent) > len(recent) // 2 + 1:
            return f"{sum(recent)} of the last {len(recent)} steps have failed"
        return None


class Skip(Remedy):
    def __init__(
        self,
        skips: Skips,
        max_consecutive: int = 10,
        *,
        holds_schedulers: bool = False,
        stands_in: Callable[[], bool] | None = None,
    ) -> None:
        """One that ``stands_in`` for a missing ``StepSkipper`` acts only while that is true."""
        self._skips, self._max_consecutive, self._applies = skips, max_consecutive, stands_in or (lambda: True)
        self.rung = "stand-in skip" if stands_in else "skip"
        self.holds_schedulers = holds_schedulers
        self._start_afresh()

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan]:
        if failure.is_evaluation or not self._applies():
            return
        if failure.is_damaged:
            yield Plan("skipped", "the weights are no longer finite, which no skip can mend", gives_up=True)
        elif not failure.is_dropped:
            yield Plan("reported", "nothing was skipped; training goes on")
        elif _is_finite(failure) or not (reason := self._reason_to_give_up(failure)):
            yield Plan("skipped", failure.skipped)
        elif _is_harmless(failure):
            action = (
                f"{failure.skipped}; but {reason}. Their gradients are finite, so such steps are applied from now on"
            )
            yield Plan("skipped", action, mends=True)
        else:
            yield Plan("skipped", f"{failure.skipped}; but {reason}", gives_up=True)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if failure.is_evaluation or plan is not None and plan.retries:
            return
        if failure.is_dropped:
            self._skips.steps += 1
        if failure.is_dropped and not _is_finite(failure):
            gave_way = _is_harmless(failure) and plan is not None and plan.mends and plan.outcome == "skipped"
            self._skips.applies_bad_losses |= gave_way
            self._streak_of(failure).add(failed=True)
        if plan is not None and plan.mends:
            self._start_afresh()

    def after_step(self, record: Record, *, passed: bool) -> None:
        if passed:
            self._harmful.add(failed=False)
            self._harmless.add(failed=False)

    def tolerates_bad_loss(self) -> bool:
        return self._skips.applies_bad_losses

    def _reason_to_give_up(self, failure: Failure) -> str | None:
        streak = self._streak_of(failure)
        if reason := streak.why_one_more_is_too_many():
            return reason
        on_bad_state = failure.incident.phase in ("parameter", "buffer")
        if on_bad_state and streak.consecutive + 1 >= _MOST_CONSECUTIVE_ON_BAD_STATE:
            return f"{streak.consecutive + 1} steps in a row have failed on a value that skipping does not remove"
        return None

    def _streak_of(self, failure: Failure) -> _Streak:
        return self._harmless if _is_harmless(failure) else self._harmful

    def _start_afresh(self) -> None:
        self._harmful, self._harmless = _Streak(self._max_consecutive), _Streak(self._max_consecutive)


def _is_finite(failure: Failure) -> bool:
    """Whether it was dropped for its size alone, which is never a reason to end a run."""
    return failure.incident.kind == "spike" or failure.fault is not None and failure.fault.symptom.kind == "spike"


def _is_harmless(failure: Failure) -> bool:
    return failure.fault is not None and failure.fault.is_harmless and failure.onset is None
