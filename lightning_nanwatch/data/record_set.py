"""A set of records that stays small."""

import bisect
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from lightning_nanwatch.data.record_id import LoaderName, RecordId, rank_of

MOST_RECORDS = 1_000_000
MOST_STRINGS = 100_000
"""Of the records, so many may have a string, or a number beyond 64 bits, as their id."""


class RecordSet:
    """An integer id takes 8 bytes, and a string about 100 more than its length. ``underneath`` is not kept.

    >>> records = RecordSet([RecordId(None, 9), RecordId(None, 2), RecordId(None, 9)])
    >>> [record.value for record in records], RecordId(None, 2) in records
    ([2, 9], True)
    """

    def __init__(self, records: Iterable[RecordId] = ()) -> None:
        self._numbers: dict[LoaderName, array[int]] = {}
        self._strings: dict[LoaderName, set[int | str]] = {}
        for record in records:
            self.add(record)

    def add(self, record: RecordId) -> bool:
        """Whether it was added: it is new, and there is room for it."""
        if record in self or len(self) >= MOST_RECORDS:
            return False
        if _fits_an_array(record.value):
            bisect.insort(self._numbers.setdefault(record.loader, array("q")), int(record.value))
        elif sum(map(len, self._strings.values())) < MOST_STRINGS:
            self._strings.setdefault(record.loader, set()).add(record.value)
        else:
            return False
        return True

    def discard(self, record: RecordId) -> None:
        if record not in self:
            return
        if _fits_an_array(record.value):
            numbers = self._numbers[record.loader]
            del numbers[bisect.bisect_left(numbers, record.value)]
        else:
            self._strings[record.loader].remove(record.value)

    def __contains__(self, record: object) -> bool:
        if not isinstance(record, RecordId):
            return False
        if not _fits_an_array(record.value):
            return record.value in self._strings.get(record.loader, ())
        numbers = self._numbers.get(record.loader, ())
        at = bisect.bisect_left(numbers, record.value)
        return at < len(numbers) and numbers[at] == record.value

    def __len__(self) -> int:
        return sum(map(len, self._numbers.values())) + sum(map(len, self._strings.values()))

    def __iter__(self) -> Iterator[RecordId]:
        """In sorted order."""
        for loader, values in self._by_loader():
            yield from (RecordId(loader, value) for value in values)

    def state_dict(self, without: Callable[[object], bool] = lambda value: False) -> dict[str, Any]:
        """``without`` chooses string ids to leave out."""
        left_out = {value for values in self._strings.values() for value in values if without(value)}
        kept = ((loader, [value for value in values if value not in left_out]) for loader, values in self._by_loader())
        return {"loaders": [{"name": loader, "ids": values} for loader, values in kept]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """In place of what it held."""
        self._numbers, self._strings = {}, {}
        for loader in state["loaders"]:
            for value in loader["ids"]:
                self.add(RecordId(loader["name"], value))

    def _by_loader(self) -> Iterator[tuple[LoaderName, list[int | str]]]:
        for loader in sorted(self._numbers.keys() | self._strings.keys(), key=rank_of):
            values: list[int | str] = list(self._numbers.get(loader, ()))
            yield loader, sorted([*values, *self._strings[loader]], key=rank_of) if loader in self._strings else values


def _fits_an_array(value: int | str) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63
