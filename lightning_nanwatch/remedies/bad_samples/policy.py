"""Take a failed step again without its bad samples, unless there are too many."""

import math
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.diagnosis.operator_call import counted
from lightning_nanwatch.guard.clock import RecentEvents
from lightning_nanwatch.guard.plugins import Findings, Policy
from lightning_nanwatch.guard.results import BadSamples, Decline, Failure, Plan, Priority
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.summary import Finding

RECENT = 2_000
"""How many samples are recent, on each rank."""
FAILURES = 3
"""A culprit recurs when it fails for the third time within ``WINDOW`` steps, and from then on."""
SAME_ROWS = 32
"""If the same rows are bad in so many ready-made batches running, they are a channel or a time step, and no samples."""
_SURE_SIGMAS = 3
_OF_THE_WHOLE_BATCH = ("bad_data", "empty_reduction")
_VALIDATION = ("validate", "sanity_check")


@dataclass
class FilterState:
    """What outlives a run."""

    known: KnownBadSamples = field(default_factory=KnownBadSamples)
    is_active: bool = False
    """Whether a culprit has recurred. Until then a failed step is skipped whole."""
    count: int = 0
    """How often a sample has been left out of a training step."""


class RecentShare:
    """Of the samples that were left out."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.seen = self.bad = self.total = 0
        self._batches: deque[list[int]] = deque()
        self.same_rows = 0
        """In how many batches running the same rows were lost."""
        self._rows = self._rows_before = frozenset[int]()

    def lost_rows(self, samples: BatchSamples | None, rows: Collection[int]) -> None:
        """Of the last batch."""
        if samples is not None and samples.rows_are_assumed and not self._rows:
            self._rows = frozenset(rows)
            self.same_rows = self.same_rows + 1 if self._rows and self._rows == self._rows_before else 1

    def saw(self, count: int) -> None:
        self.same_rows = self.same_rows if self._rows else 0
        self._rows, self._rows_before = frozenset(), self._rows
        self._batches.append([count, 0])
        self.seen += count
        self.total += count
        while self.seen - self._batches[0][0] >= RECENT:
            seen, bad = self._batches.popleft()
            self.seen -= seen
            self.bad -= bad

    def lost(self, count: int) -> None:
        if self._batches:
            self._batches[-1][1] += count
            self.bad += count

    def forget(self, batches: int) -> None:
        """The last so many."""
        for _ in range(min(batches, len(self._batches))):
            seen, bad = self._batches.pop()
            self.seen -= seen
            self.bad -= bad

    def is_too_high(self, bad: int, seen: int) -> bool:
        """Among a few samples, the share has to be too high for chance as well.

        >>> [RecentShare(0.25).is_too_high(bad, seen) for bad, seen in [(20, 64), (45, 64), (510, 2000)]]
        [False, True, True]
        """
        chance = _SURE_SIGMAS * math.sqrt(seen * self.limit * (1 - self.limit)) if seen < RECENT else 0
        return bad > self.limit * seen + chance and seen >= 1 / max(self.limit, 0.01)


@dataclass(eq=False)
class FilterSamples(Policy, Findings):
    priority = Priority.FILTER
    loop: Loop
    reporter: Reporter
    state: FilterState
    recent: RecentShare
    filters_validation: bool
    """True within a fit. Any other evaluation is never altered."""

    def __post_init__(self) -> None:
        self._count_at_start = self.state.count
        self._failures, self._recurring = RecentEvents(), set[Hashable]()
        self._bursts, self._burst_ends = RecentEvents(), -2
        """The steps at which a row of wholly bad steps began, and the last of the present one."""
        self._by_dataloader: Counter[int] = Counter()
        """The samples that this validation loop has left out. A batch whose samples are unknown counts as one."""
        self._val_samples = self._val_batches = 0
        self._last_said = 0, 0

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        bad = failure.bad_samples
        if failure.is_evaluation:
            yield from self._for_validation(failure)
        elif bad is not None and failure.is_dropped and not failure.is_damaged and failure.onset is None:
            yield from self._for_training(failure, bad, skip_plan)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        bad, was_filtered = failure.bad_samples, plan is not None and plan.outcome == "filtered"
        if failure.is_evaluation and was_filtered:
            self._by_dataloader[failure.incident.dataloader_idx or 0] += (count := _lost_in_validation(failure))
            if _size_of(failure) is None:
                self._val_batches += count
            else:
                self._val_samples += count
        elif not failure.is_evaluation and bad is not None:
            if self._recurs(failure.incident) and len(self._recurring) < CAPACITY:
                self._recurring.add(failure.incident.key)
            self._failures.add(self.loop.step, failure.incident.key)
            if self._is_a_burst(failure, bad):
                self.recent.forget(len(failure.batches))
            else:
                self.recent.lost(bad.left_out if self.loop.ranks.rank == 0 else 0)
                own = self.loop.ranks.rank, len(failure.batches) - 1
                self.recent.lost_rows(failure.batches[-1].samples, [at.row for at in bad.positions if at[:2] == own])
            if bad.left_out == bad.size:
                if (number := failure.batches[0].number) > self._burst_ends + 1:
                    self._bursts.add(number)
                self._burst_ends = number
            self.state.count += bad.left_out if was_filtered else 0
            is_an_outlier = failure.onset is not None and plan is not None and plan.removes_cause and bad.size > 2
            self.state.is_active |= was_filtered or is_an_outlier

    def evaluation_ended(self, stage: str) -> None:
        if stage not in _VALIDATION or not self.filters_validation:
            return
        samples, batches = map(sum, zip(*self.loop.ranks.gather((self._val_samples, self._val_batches)), strict=True))
        self._val_samples = self._val_batches = 0
        self._by_dataloader.clear()
        if stage == "validate" and (samples, batches) != self._last_said:
            self._last_said = samples, batches
            whole = f", and whole batches whose samples are unknown: {batches}" if batches else ""
            self.reporter.action(f"validation's values leave out {samples} sample{'' if samples == 1 else 's'}{whole}.")
        if stage == "validate" and (samples or batches):
            self.reporter.scalars({"nanwatch/val_filtered_records": samples})

    def counters(self) -> dict[str, float]:
        return {"nanwatch/filtered_records": self.state.count}

    def findings(self) -> list[Finding]:
        count, known = self.state.count, len(self.state.known.ids)
        if not (lost := count - self._count_at_start):
            return []
        bad = f"{known} {'is' if known == 1 else 'are'} known to be bad"
        return [
            Finding("note", f"samples were left out of training {counted(count, 'time')}; {bad}"),
            Finding("lost", f"{lost / max(self.recent.total * self.loop.ranks.size, lost):.1%} of the samples"),
        ]

    def _is_a_burst(self, failure: Failure, bad: BadSamples) -> bool:
        """A corrupt shard spoils whole steps in a row, and says nothing of the rest of the data, unless that recurs."""
        return bad.left_out == bad.size and len(self._bursts.steps(failure.batches[0].number)) < FAILURES

    def _recurs(self, incident: Incident) -> bool:
        """With this failure, which has not been counted yet."""
        return (
            incident.key in self._recurring or len(self._failures.steps(self.loop.step, incident.key)) + 1 >= FAILURES
        )

    def _for_training(self, failure: Failure, bad: BadSamples, skip_plan: Plan | None) -> Iterator[Plan | Decline]:
        is_harmless = failure.fault is not None and failure.fault.is_harmless
        is_cleaned = failure.fault is not None and failure.fault.is_cleaned and skip_plan and skip_plan.tolerates
        if self._is_a_burst(failure, bad):
            return
        if is_cleaned or is_harmless and not bad.is_own:  # samples would be lost for nothing
            return
        is_last_chance = skip_plan and (skip_plan.gives_up or skip_plan.removes_cause or skip_plan.tolerates)
        recurs = self._recurs(failure.incident) or self.state.is_active and bad.is_own
        if not (recurs or is_last_chance or failure.is_a_retry or failure.incident.kind == "outlier"):
            return
        count, seen = map(sum, zip(*self.loop.ranks.gather((self.recent.bad, self.recent.seen)), strict=True))
        count = min(count + bad.left_out, seen)
        if failure.incident.phase == "input" and self.loop.ranks.any(self.recent.same_rows >= SAME_ROWS):
            seen_so = f"the same rows were bad in the last {SAME_ROWS} batches, so they are hardly samples"
            yield Plan("skipped", f"{failure.skipped}; but {seen_so}; check the data pipeline", gives_up=True)
        elif self.recent.is_too_high(count, seen) and not is_harmless:
            share = f"{count} of the last {seen} samples fail, which is more than max_share={self.recent.limit:g}"
            if bad.is_own and failure.incident.kind != "outlier":  # finite values never end a run
                advice = "too many samples are bad to filter them; check the data pipeline"
                yield Plan("skipped", f"{failure.skipped}; but {share}, so {advice}", gives_up=True)
            elif skip_plan is not None:
                yield Decline(skip_plan.adding(f"no sample is left out, since {share}"))
        elif bad.change is not None and failure.may_retry:
            action = f"the step was taken again {_without(failure, bad)}"
            if not bad.is_own and not failure.is_data_fault:
                action += "; they are not bad, but the model fails on them"
            elif bad.named:
                action += "; known ones are left out of later steps"
            yield Plan("filtered", action, bad.change, is_confirmed=True, retries=True)

    def _for_validation(self, failure: Failure) -> Iterator[Plan | Decline]:
        """At once, since one sample ruins the epoch's value. But a fault of the weights is to show in it."""
        bad, incident = failure.bad_samples, failure.incident
        if not self.filters_validation or incident.stage not in _VALIDATION or not failure.may_retry:
            return
        if not (bad.is_own if bad else failure.is_data_fault and incident.kind in _OF_THE_WHOLE_BATCH):
            return
        if self._is_too_many(failure):
            share = f"more than max_share={self.recent.limit:g} of the validation data is bad"
            yield Decline(Plan("reported", f"reported only, since {share}; its values are left as they are"))
        elif bad is not None and bad.change is not None:
            action = f"this batch was run again {_without(failure, bad)}"
            yield Plan("filtered", action, bad.change, is_confirmed=True, retries=True)
        elif failure.evaluation.can_leave_out and (bad is None or bad.left_out == bad.size):
            action = "this batch was left out of validation's values"
            yield Plan("filtered", action, Change(micro_batches={0: None}), is_confirmed=True, retries=True)

    def _is_too_many(self, failure: Failure) -> bool:
        (recorded,), batches = failure.batches, failure.evaluation.batches
        bad = self._by_dataloader[recorded.position.dataloader_idx] + _lost_in_validation(failure)
        is_whole = batches < math.inf and recorded.position.stage == "validate"
        batches = batches if batches < math.inf else recorded.position.batch_idx + 1
        total = batches if _size_of(failure) is None else recorded.samples.count_in(batches)
        return bad > self.recent.limit * total if is_whole else self.recent.is_too_high(bad, int(total))


def _size_of(failure: Failure) -> int | None:
    samples = failure.batches[0].samples
    return None if samples is None else samples.size


def _lost_in_validation(failure: Failure) -> int:
    return failure.bad_samples.left_out if failure.bad_samples else _size_of(failure) or 1


def _without(failure: Failure, bad: BadSamples) -> str:
    is_full = any(recorded.samples is not None and recorded.samples.keeps_size for recorded in failure.batches)
    repeats = ", and others twice in their place, as drop_last=True promises full batches" if is_full else ""
    return f"without {bad.left_out} of its {bad.size} samples{repeats}"
