"""What a run has learnt of its bad records."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lightning_nanwatch.data.batch_samples import BatchSamples, NonFiniteField
from lightning_nanwatch.data.sample_id import SampleId, SampleSet

PROOFS = 5
"""So many records have to fail with a flaw, and none pass with it, before the next is condemned without a trial."""
MANY_COLUMNS = 8
"""When a NaN has done harm in so many columns and has passed in none, the column is taken not to matter."""
_NO_COLUMN = (-1,)


class HarmfulColumns:
    """Where a NaN or an infinity in a record is known to spoil the step. Elsewhere the step may mask it.

    >>> flaws = HarmfulColumns()
    >>> for _ in range(PROOFS):
    ...     flaws.failed_with(Flaw("x", (2, 3)))
    >>> flaws.passed_with([NonFiniteField("x", (2,))])
    >>> [flaws.is_harmful(NonFiniteField("x", (column,))) for column in (2, 3, 4)]
    [False, True, False]
    """

    def __init__(self) -> None:
        self._records: Counter[str] = Counter()
        self._failed: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._passed: defaultdict[str, set[int]] = defaultdict(set)

    @property
    def fields(self) -> list[str]:
        """Those that are worth screening."""
        return [name for name, count in self._records.items() if count >= PROOFS]

    def failed_with(self, flaw: NonFiniteField) -> None:
        self._records[flaw.field] += 1
        self._failed[flaw.field].update(flaw.columns or _NO_COLUMN)

    def passed_with(self, flaws: Iterable[NonFiniteField]) -> None:
        for flaw in flaws:
            self._passed[flaw.field].update(flaw.columns or _NO_COLUMN)

    def is_harmful(self, flaw: NonFiniteField) -> bool:
        failed, passed = self._failed[flaw.field], self._passed[flaw.field]
        columns = set(flaw.columns or _NO_COLUMN) - passed
        if passed:
            return any(failed[column] >= PROOFS for column in columns)
        return self._records[flaw.field] >= PROOFS and (len(failed) >= MANY_COLUMNS or not columns.isdisjoint(failed))

    def is_masked(self, flaw: NonFiniteField) -> bool:
        return self._passed[flaw.field].issuperset(flaw.columns or _NO_COLUMN)


@dataclass
class KnownBadSamples:
    """Of one stage."""

    ids: SampleSet = field(default_factory=SampleSet)
    """Those whose fault was their own when they were last seen. An id only says where to look."""
    fingerprints: SampleSet = field(default_factory=SampleSet)
    """Of what they held. These are not stored: after a resume the code may have been mended, and has to fail again."""
    flaws: HarmfulColumns = field(default_factory=HarmfulColumns)
    dataset_sizes: list[int] = field(default_factory=list)
    """Of the datasets that the indices of ``ids`` belong to."""
    sizes_may_differ: bool | None = None
    """Whether the step works when the ranks' batches differ in size. ``None`` until a replay has shown it."""

    def add(self, record: SampleId, fingerprint: int | None) -> None:
        self.ids.add(record)
        if fingerprint is not None:
            self.fingerprints.add(SampleId(None, fingerprint))

    def still_bad(self, contents: BatchSamples, batch: Any) -> dict[int, bool]:
        """For each position with a known id, whether it holds what has been seen to fail."""
        known = [at for at, record in enumerate(contents.ids() or ()) if record in self.ids] if self.ids else []
        now = contents.fingerprints(batch, known) if self.fingerprints else {}
        return {at: at in now and SampleId(None, now[at]) in self.fingerprints for at in known}


@dataclass(frozen=True)
class BadSample:
    """One row of ``records.csv``."""

    id: SampleId
    stage: str
    culprit: str
    first_step: int | None
    field: str | None = None
    columns: tuple[int, ...] = ()
