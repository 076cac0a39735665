"""Whether the samples that were left out of training are few, and a fair sample of the data."""

import bisect
import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch
from lightning_nanwatch.summary import Finding

MUCH = 0.2
"""Of all samples, or of those with one label or length."""
EVIDENCE = 12
"""In nats. Chance gives a group so many of the dropped samples about once in 160,000."""
LEAST_SAMPLES = 8
REMEMBERED = 600
"""Of the dropped samples, and of the others, on each rank. Once there are so many, few batches are read."""
_ENOUGH = 60
_READ_EVERY = 50
_MOST_OF_A_BATCH = 16
_MOST_REPEATS = 16
_GROWTH = 1.2
"""Before a checkpoint or the end, they are judged again if the run has become so much longer."""
_IGNORED_LABEL = -100
_QUANTILES = 0.1, 0.25, 0.5, 0.75, 0.9
_Sample = dict[str, Any]


class _Group(NamedTuple):
    words: str
    dropped: int
    kept: int


class DroppedSamples(Findings):
    def __init__(self, ranks: Ranks, clock: Clock) -> None:
        self._ranks, self._clock = ranks, clock
        self._dropped: dict[Hashable, _Sample] = {}
        """By id or by content, so that a sample counts once however many epochs there are."""
        self._kept: deque[_Sample] = deque(maxlen=REMEMBERED)
        self._count = self._size = self._repeats = 0
        self._next_kept = self._next_dropped = self._judged_at = 0
        self._faulty_fields: set[str | None] = set()
        self._found: list[Finding] = []

    def idle_for(self, step: int) -> float:
        return self._next_kept - step if self._count else math.inf

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        """The good samples of a skipped step are lost by chance, and do not count."""
        bad, was_kept = failure.bad_samples, plan is not None and plan.retries and plan.outcome != "filtered"
        if failure.is_evaluation or not failure.is_dropped or bad is None or was_kept:
            return
        self._faulty_fields |= {failure.incident.tensor, *failure.incident.emptied_by}
        rank = self._ranks.rank if self._ranks.size > 1 else 0
        for at, recorded in enumerate(failure.batches):
            if rows := [position.row for position in bad.positions if position[:2] == (rank, at)]:
                self._add(recorded.samples, recorded.copy.batch, rows)

    def left_out(self, micro_batch: MicroBatch, positions: Collection[int]) -> None:
        self._add(micro_batch.samples, micro_batch.batch, positions)

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        samples = recorded.samples
        if self._count and passed and self._clock.step >= self._next_kept and samples and not recorded.is_placeholder:
            self._kept += samples.attributes(recorded.copy.batch, range(samples.size or 0), exact=False).values()
            # Batches that are far apart, since the data may be sorted.
            self._next_kept = self._clock.step + (_READ_EVERY if len(self._kept) == REMEMBERED else 1)

    def measure(self, step: OpenStep) -> bool:
        self._judge()
        return False

    def caught_up(self) -> None:
        if self._clock.step >= _GROWTH * self._judged_at:
            self._judge()

    def _judge(self) -> None:
        if not self._ranks.any(self._count > 0):
            return
        self._judged_at = self._clock.step
        seen = self._size * self._clock.micro_batches
        by_rank = self._ranks.gather((list(self._dropped.values()), list(self._kept), self._count, seen))
        dropped = [sample for own in by_rank for sample in own[0]]
        kept = [sample for own in by_rank for sample in own[1]]
        count = sum(own[2] for own in by_rank)
        share = min(count / (max(own[3] for own in by_rank) * len(by_rank)), 1.0)
        text = self._unfair(dropped, kept, share) if len(dropped) >= LEAST_SAMPLES else None
        self._found = [Finding("doubt", text, "dropped samples")] if text else []
        if len(dropped) >= _ENOUGH:
            self._found.append(Finding("cleared", topic="dropped samples"))
        if share >= MUCH and count >= _ENOUGH:
            text = f"{share:.0%} of the samples were left out of training"
            self._found.append(Finding("doubt", text, "missed training", None))

    def findings(self) -> list[Finding]:
        return self._found

    def _add(self, samples: BatchSamples, batch: Any, rows: Collection[int]) -> None:
        self._count, self._size = self._count + len(rows), max(self._size, samples.size or 0)
        if self._clock.step < self._next_dropped:
            return
        ids, rows = samples.ids(), list(rows)[:_MOST_OF_A_BATCH]
        keys = {row: ids[row] for row in rows} if ids else samples.fingerprints(batch, rows)
        if new := [row for row, key in keys.items() if key not in self._dropped]:
            self._dropped |= {keys[row]: own for row, own in samples.attributes(batch, new, exact=True).items()}
        self._repeats = 0 if new else self._repeats + 1
        if self._repeats >= _MOST_REPEATS:  # another epoch has begun
            self._next_dropped = self._clock.step + _READ_EVERY
        if (excess := len(self._dropped) - REMEMBERED) > 0:
            self._dropped = dict(itertools.islice(self._dropped.items(), excess, None))
            self._next_dropped = self._clock.step + _READ_EVERY

    def _unfair(self, dropped: Sequence[_Sample], kept: Sequence[_Sample], share: float) -> str | None:
        """The group for which the evidence is strongest, among those that have lost much."""
        found, others = [], _by_name(kept)
        for name, values in _by_name(dropped).items():
            for group in _groups(values, others[name]) if name in others and name not in self._faulty_fields else ():
                of_dropped, of_kept = group.dropped / len(values), group.kept / len(others[name])
                lost = of_dropped * share / (of_dropped * share + of_kept * (1 - share) or 1)
                if group.dropped < LEAST_SAMPLES or of_dropped <= of_kept or lost < MUCH:
                    continue
                if (evidence := _evidence(group.dropped, len(values), group.kept, len(others[name]))) >= EVIDENCE:
                    text = (
                        f"the samples that were left out are no fair sample of the data: {name} {group.words} in "
                        f"{of_dropped:.0%} of them, and in {of_kept:.0%} of the others. The model has missed about "
                        f"{lost:.0%} of such samples"
                    )
                    found.append((evidence, text))
        return max(found, key=itemgetter(0))[1] if found else None


def _by_name(samples: Iterable[_Sample]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for name, value in itertools.chain.from_iterable(map(dict.items, samples)):
        if isinstance(value, str) or math.isfinite(value) and value != _IGNORED_LABEL:
            columns[name].append(value)
    return columns


def _groups(dropped: Sequence[Any], kept: Sequence[Any]) -> Iterator[_Group]:
    """Each common value, and for numbers the tails."""
    counts = Counter(kept)
    for value, count in Counter(dropped).most_common(20):
        yield _Group(f"is {quoted(repr(value))}", count, counts[value])
    if not isinstance(dropped[0], str):
        both = _, ordered = sorted(dropped), sorted(kept)
        for bound in {ordered[0], ordered[-1], *(ordered[int(share * len(ordered))] for share in _QUANTILES)}:
            shown = quoted(f"{bound:g}")
            yield _Group(f"is above {shown}", *(len(own) - bisect.bisect_right(own, bound) for own in both))
            yield _Group(f"is below {shown}", *(bisect.bisect_left(own, bound) for own in both))


def _evidence(hits: int, total: int, other_hits: int, other_total: int) -> float:
    """The log likelihood ratio of two shares against one.

    >>> [round(_evidence(hits, 40, 60, 600)) for hits in (4, 10, 40)]
    [0, 3, 82]
    """

    def likelihood(count: int, size: int) -> float:
        return sum(part * math.log(part / size) for part in (count, size - count) if part)

    pooled = likelihood(hits + other_hits, total + other_total)
    return likelihood(hits, total) + likelihood(other_hits, other_total) - pooled
