"""What a run has learnt about its bad samples."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from lightning_nanwatch.data.batch_samples import BatchSamples, NonFiniteField
from lightning_nanwatch.data.fingerprints import Pattern
from lightning_nanwatch.data.sample_id import SampleId, SampleSet

MIN_FAILURES = 5
"""So many samples must fail with a NaN in a field, and none pass, before the next is dropped without a replay."""
MANY_COLUMNS = 8
"""When a NaN has done harm in so many columns and has passed in none, the column is taken not to matter."""
_NO_COLUMN = (-1,)
_MOST_PATTERNS = 100


class HarmfulColumns:
    """The fields and columns in which a NaN or an infinity is known to make the step fail.

    >>> harmful = HarmfulColumns()
    >>> for _ in range(MIN_FAILURES):
    ...     harmful.failed_with(NonFiniteField("x", (2, 3)))
    >>> harmful.passed_with([NonFiniteField("x", (2,))])
    >>> [harmful.is_harmful(NonFiniteField("x", (column,))) for column in (2, 3, 4)]
    [False, True, False]
    """

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()
        self._failed: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._passed: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def fields(self) -> list[str]:
        """The fields that are worth checking before a step."""
        return [name for name, count in self._failures.items() if count >= MIN_FAILURES]

    def failed_with(self, found: NonFiniteField) -> None:
        self._failures[found.field] += 1
        self._failed[found.field].update(found.columns or _NO_COLUMN)

    def passed_with(self, all_found: Iterable[NonFiniteField]) -> None:
        for found in all_found:
            self._passed[found.field].update(found.columns or _NO_COLUMN)

    def is_harmful(self, found: NonFiniteField) -> bool:
        failed, passed = self._failed[found.field], self._passed[found.field]
        columns = set(found.columns or _NO_COLUMN) - passed
        if passed:
            return any(failed[column] >= MIN_FAILURES for column in columns)
        is_proven = self._failures[found.field] >= MIN_FAILURES
        return is_proven and (len(failed) >= MANY_COLUMNS or not columns.isdisjoint(failed))

    def is_masked(self, found: NonFiniteField) -> bool:
        return self._passed[found.field].issuperset(found.columns or _NO_COLUMN)


class HarmfulPatterns:
    """The patterns of finite values with which samples are known to make the step fail, by their own fault."""

    def __init__(self) -> None:
        self.culprits: dict[Pattern, Hashable] = {}
        """Of those that are proven, each with the key of its incident."""
        self.unproven: Counter[Pattern] = Counter()
        self._passed: set[Pattern] = set()

    def failed_with(self, pattern: Pattern, culprit: Hashable, *, others_hold_it: bool) -> None:
        """A constant that other samples hold too does not count, but the steps that pass are searched for it."""
        if pattern not in self._passed and pattern not in self.culprits and len(self.unproven) < _MOST_PATTERNS:
            self.unproven[pattern] += 0 if others_hold_it and pattern.constant is not None else 1
            if self.unproven[pattern] >= MIN_FAILURES:
                self.culprits[pattern] = culprit
                del self.unproven[pattern]

    def passed_with(self, pattern: Pattern) -> None:
        """An extreme sample does no harm while the model happens to be right about it."""
        if pattern in self.unproven and pattern.constant is not None:
            self._passed.add(pattern)
            del self.unproven[pattern]


@dataclass
class KnownBadSamples:
    """The bad samples of one stage."""

    ids: SampleSet = field(default_factory=SampleSet)
    """Those whose fault was their own when they were last seen. An id only says where to look."""
    fingerprints: SampleSet = field(default_factory=SampleSet)
    """Hashes of their contents. Not saved: after a resume the code may have been fixed, and has to fail again."""
    flaws: HarmfulColumns = field(default_factory=HarmfulColumns)
    patterns: HarmfulPatterns = field(default_factory=HarmfulPatterns)
    dataset_sizes: list[int] = field(default_factory=list)
    """Of the datasets that the indices of ``ids`` belong to."""
    sizes_may_differ: bool | None = None
    """Whether the step works when the ranks' batches differ in size. ``None`` until a replay has shown it."""

    def add(self, sample_id: SampleId, fingerprint: int | None) -> None:
        self.ids.add(sample_id)
        if fingerprint is not None:
            self.fingerprints.add(SampleId(None, fingerprint))

    def still_bad(self, samples: BatchSamples, batch: Any, proven: Collection[int] = ()) -> dict[int, bool]:
        """For each position with a known id, whether it is ``proven`` bad, or holds what has been seen to fail."""
        known = samples.positions_of(self.ids) if self.ids else []
        unproven = [row for row in known if row not in proven]
        now = samples.fingerprints(batch, unproven) if unproven and self.fingerprints else {}
        return {row: row in proven or row in now and SampleId(None, now[row]) in self.fingerprints for row in known}


@dataclass(frozen=True)
class BadSample:
    """One row of ``records.csv``."""

    id: SampleId
    stage: str
    culprit: str
    first_step: int | None
    field: str | None = None
    columns: tuple[int, ...] = ()
