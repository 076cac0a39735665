"""Take a step without its guilty records, and keep the known ones out of later steps."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lightning_nanwatch.data.guilty import Guilty
from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.guard.recurrence import Recurrence
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure, Guilt
from lightning_nanwatch.replay.changes import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter

RECENT = 2_000
"""How many records are recent, on each rank."""
_SURE_SIGMAS = 3
_OF_THE_WHOLE_BATCH = ("bad_data", "empty_reduction")


@dataclass
class Filtered:
    """What outlives a run. As a collection it holds the records that the sampler is to drop."""

    guilty: Guilty = field(default_factory=Guilty)
    is_active: bool = False
    """Whether a culprit has recurred. Until then a failed step is skipped whole."""
    count: int = 0
    """How often a record has been left out of a training step."""
    is_screening: bool = False
    """Whether this run leaves known records out beforehand, which it may not do while all ranks need equal batches."""

    def __contains__(self, record: object) -> bool:
        return self.is_screening and record in self.guilty.records

    def __iter__(self) -> Iterator[RecordId]:
        return iter(self.guilty.records if self.is_screening else ())

    def __len__(self) -> int:
        return len(self.guilty.records) if self.is_screening else 0


class RecentShare:
    """Of the records that were left out."""

    def __init__(self, limit: float) -> None:
        self.limit, self.seen, self.bad, self.total = limit, 0, 0, 0
        self._batches: deque[list[int]] = deque()

    def saw(self, count: int) -> None:
        self._batches.append([count, 0])
        self.seen, self.total = self.seen + count, self.total + count
        while self.seen - self._batches[0][0] >= RECENT:
            seen, bad = self._batches.popleft()
            self.seen, self.bad = self.seen - seen, self.bad - bad

    def lost(self, count: int) -> None:
        if self._batches:
            self._batches[-1][1] += count
            self.bad += count

    def is_too_high(self, bad: int, seen: int) -> bool:
        """Among a few records, the share has to be too high for chance as well.

        >>> [RecentShare(0.25).is_too_high(*each) for each in [(20, 64), (45, 64), (510, 2000)]]
        [False, True, True]
        """
        chance = _SURE_SIGMAS * math.sqrt(seen * self.limit * (1 - self.limit)) if seen < RECENT else 0
        return bad > self.limit * seen + chance and seen >= 1 / max(self.limit, 0.01)


class LeaveOut(Remedy):
    rung = "filter"

    def __init__(self, loop: Loop, reporter: Reporter, filtered: Filtered, recent: RecentShare, *, fits: bool) -> None:
        """``fits`` tells whether validation is part of a fit. Any other evaluation is never altered."""
        self._loop, self._reporter, self._filtered, self._recent, self._fits = loop, reporter, filtered, recent, fits
        self._recurrence = Recurrence()
        self._in_validation = self._batches_in_validation = 0
        self._last_said = 0, 0

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        guilt = failure.guilt
        if failure.is_evaluation:
            yield from self._for_validation(failure)
        elif guilt is not None and failure.is_dropped and not failure.is_damaged and failure.onset is None:
            yield from self._for_training(failure, guilt, otherwise)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        guilt, was_filtered = failure.guilt, plan is not None and plan.outcome == "filtered"
        if failure.is_evaluation:
            self._in_validation += guilt.left_out if guilt and was_filtered else 0
            self._batches_in_validation += was_filtered and guilt is None
        elif guilt is not None:
            self._recurrence.strike(failure.incident, self._loop.step)
            self._recent.lost(guilt.left_out if self._loop.ranks.rank == 0 else 0)
            self._filtered.count += guilt.left_out if was_filtered else 0
            is_an_outlier = failure.onset is not None and plan is not None and plan.mends and guilt.size > 2
            self._filtered.is_active |= was_filtered or is_an_outlier

    def evaluation_ended(self, stage: str) -> None:
        if stage not in ("validate", "sanity_check") or not self._fits:
            return
        everyone = self._loop.ranks.gather((self._in_validation, self._batches_in_validation))
        records, batches = (sum(counts) for counts in zip(*everyone, strict=True))
        self._in_validation = self._batches_in_validation = 0
        if stage == "validate" and (records, batches) != self._last_said:
            self._last_said = records, batches
            whole = f", and whole batches whose records are unknown: {batches}" if batches else ""
            self._reporter.action(
                f"validation's values leave out {records} record{'' if records == 1 else 's'}{whole}."
            )
        if stage == "validate" and (records or self._last_said != (0, 0)):
            self._reporter.scalars({"nanwatch/val_filtered_records": records})

    def _for_training(self, failure: Failure, guilt: Guilt, otherwise: Plan | None) -> Iterator[Plan | Pass]:
        is_last_chance = otherwise is not None and (otherwise.gives_up or otherwise.mends)
        recurs = self._recurrence.recurs_with(failure.incident, self._loop.step)
        if not (recurs or is_last_chance or failure.is_a_retry or failure.incident.kind == "outlier"):
            return
        recent = self._recent
        bad, seen = (sum(each) for each in zip(*self._loop.ranks.gather((recent.bad, recent.seen)), strict=True))
        bad = min(bad + guilt.left_out, seen)
        is_harmless = failure.fault is not None and failure.fault.is_harmless
        if recent.is_too_high(bad, seen) and not is_harmless:
            share = f"{bad} of the last {seen} records fail, which is more than max_share={recent.limit:g}"
            if guilt.is_own:
                advice = "the data is the problem: what is left would be no sample of it"
                yield Plan("skipped", f"{failure.skipped}; but {share}, so {advice}", gives_up=True)
            elif otherwise is not None:
                yield Pass(otherwise.adding(f"no record is left out, since {share}"))
        elif guilt.change is not None and failure.may_retry:
            action = f"the step was taken again without {guilt.left_out} of its {guilt.size} records"
            if guilt.is_own and guilt.entries:
                action += "; known ones are left out of later steps"
            yield Plan("filtered", action, guilt.change, is_proven=True, retries=True)

    def _for_validation(self, failure: Failure) -> Iterator[Plan]:
        """At once, since one record spoils the epoch's value. But a fault of the weights is to show in it."""
        guilt, incident = failure.guilt, failure.incident
        if not self._fits or incident.stage not in ("validate", "sanity_check") or not failure.may_retry:
            return
        if guilt is not None and guilt.is_own and guilt.change is not None:
            action = f"this batch was run again without {guilt.left_out} of its {guilt.size} records"
            yield Plan("filtered", action, guilt.change, is_proven=True, retries=True)
        elif failure.is_dispensable and (guilt.is_own if guilt else incident.kind in _OF_THE_WHOLE_BATCH):
            action = "this batch was left out of validation's values"
            yield Plan("filtered", action, Change(portions={0: None}), is_proven=True, retries=True)
