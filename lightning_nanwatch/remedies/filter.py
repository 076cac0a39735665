"""Take a step without its guilty records, and keep the known ones out of later steps."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.guard.recurrence import Recurrence
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import BadSamples, Failure
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter

RECENT = 2_000
"""How many records are recent, on each rank."""
_SURE_SIGMAS = 3
_OF_THE_WHOLE_BATCH = ("bad_data", "empty_reduction")


@dataclass
class Filtered:
    """What outlives a run."""

    guilty: KnownBadSamples = field(default_factory=KnownBadSamples)
    is_active: bool = False
    """Whether a culprit has recurred. Until then a failed step is skipped whole."""
    count: int = 0
    """How often a record has been left out of a training step."""
    is_screening: bool = False
    """Whether this run leaves known records out beforehand, which it may not do while all ranks need equal batches."""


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
        self._loop, self._reporter, self._filtered, self._recent = loop, reporter, filtered, recent
        self.filters_validation = fits
        self._by_dataloader: Counter[int] = Counter()
        """The records that this validation loop has left out. A batch whose records are unknown counts as one."""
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
            count = _lost_in_validation(failure) if was_filtered else 0
            self._by_dataloader[failure.incident.dataloader_idx or 0] += count
            if _size_of(failure) is None:
                self._batches_in_validation += count
            else:
                self._in_validation += count
        elif guilt is not None:
            self._recurrence.strike(failure.incident, self._loop.step)
            self._recent.lost(guilt.left_out if self._loop.ranks.rank == 0 else 0)
            self._filtered.count += guilt.left_out if was_filtered else 0
            is_an_outlier = failure.onset is not None and plan is not None and plan.mends and guilt.size > 2
            self._filtered.is_active |= was_filtered or is_an_outlier

    def evaluation_ended(self, stage: str) -> None:
        if stage not in ("validate", "sanity_check") or not self.filters_validation:
            return
        everyone = self._loop.ranks.gather((self._in_validation, self._batches_in_validation))
        records, batches = (sum(counts) for counts in zip(*everyone, strict=True))
        self._in_validation = self._batches_in_validation = 0
        self._by_dataloader.clear()
        if stage == "validate" and (records, batches) != self._last_said:
            self._last_said = records, batches
            whole = f", and whole batches whose records are unknown: {batches}" if batches else ""
            self._reporter.action(
                f"validation's values leave out {records} record{'' if records == 1 else 's'}{whole}."
            )
        if stage == "validate" and (records or self._last_said != (0, 0)):
            self._reporter.scalars({"nanwatch/val_filtered_records": records})

    def _for_training(self, failure: Failure, guilt: BadSamples, otherwise: Plan | None) -> Iterator[Plan | Pass]:
        is_harmless = failure.fault is not None and failure.fault.is_harmless
        is_cleaned = failure.is_cleaned and otherwise is not None and otherwise.tolerates
        if is_cleaned or is_harmless and not guilt.is_own:  # samples would be lost for nothing
            return
        is_last_chance = otherwise is not None and (otherwise.gives_up or otherwise.mends or otherwise.tolerates)
        recurs = self._recurrence.recurs_with(failure.incident, self._loop.step)
        recurs |= self._filtered.is_active and guilt.is_own
        if not (recurs or is_last_chance or failure.is_a_retry or failure.incident.kind == "outlier"):
            return
        recent = self._recent
        bad, seen = (sum(each) for each in zip(*self._loop.ranks.gather((recent.bad, recent.seen)), strict=True))
        bad = min(bad + guilt.left_out, seen)
        if recent.is_too_high(bad, seen) and not is_harmless:
            share = f"{bad} of the last {seen} records fail, which is more than max_share={recent.limit:g}"
            if guilt.is_own:
                advice = "the data is the problem: what is left would be no sample of it"
                yield Plan("skipped", f"{failure.skipped}; but {share}, so {advice}", gives_up=True)
            elif otherwise is not None:
                yield Pass(otherwise.adding(f"no record is left out, since {share}"))
        elif guilt.change is not None and failure.may_retry:
            action = f"the step was taken again {_without(failure, guilt)}"
            if not guilt.is_own and not failure.is_data_fault:
                action += "; they are not bad, but the model fails on them"
            elif guilt.entries:
                action += "; known ones are left out of later steps"
            yield Plan("filtered", action, guilt.change, is_proven=True, retries=True)

    def _for_validation(self, failure: Failure) -> Iterator[Plan | Pass]:
        """At once, since one record spoils the epoch's value. But a fault of the weights is to show in it."""
        guilt, incident = failure.guilt, failure.incident
        if not self.filters_validation or incident.stage not in ("validate", "sanity_check") or not failure.may_retry:
            return
        if not (guilt.is_own if guilt else failure.is_data_fault and incident.kind in _OF_THE_WHOLE_BATCH):
            return
        if self._is_too_many(failure):
            share = f"more than max_share={self._recent.limit:g} of the validation data is bad"
            yield Pass(Plan("reported", f"reported only, since {share}; its values are left as they are"))
        elif guilt is not None and guilt.change is not None:
            action = f"this batch was run again {_without(failure, guilt)}"
            yield Plan("filtered", action, guilt.change, is_proven=True, retries=True)
        elif failure.leeway.may_go and (guilt is None or guilt.left_out == guilt.size):
            action = "this batch was left out of validation's values"
            yield Plan("filtered", action, Change(portions={0: None}), is_proven=True, retries=True)

    def _is_too_many(self, failure: Failure) -> bool:
        (record,), batches = failure.records, failure.leeway.batches
        bad = self._by_dataloader[record.place.dataloader_idx] + _lost_in_validation(failure)
        is_whole = batches < math.inf and record.place.stage == "validate"
        batches = batches if batches < math.inf else record.place.batch_idx + 1
        total = batches if _size_of(failure) is None else record.contents.size_of_all(batches)
        return bad > self._recent.limit * total if is_whole else self._recent.is_too_high(bad, int(total))


def _size_of(failure: Failure) -> int | None:
    contents = failure.records[0].contents
    return None if contents is None else contents.size


def _lost_in_validation(failure: Failure) -> int:
    return failure.guilt.left_out if failure.guilt else _size_of(failure) or 1


def _without(failure: Failure, guilt: BadSamples) -> str:
    is_full = any(record.contents is not None and record.contents.keeps_size for record in failure.records)
    repeats = ", and others twice in their place, as drop_last=True promises full batches" if is_full else ""
    return f"without {guilt.left_out} of its {guilt.size} records{repeats}"
