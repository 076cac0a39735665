"""How a sample is identified, and a compact set of such ids."""

import bisect
import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

LoaderName = str | int | None
MOST_SAMPLES = 1_000_000
MOST_STRINGS = 100_000
"""Of the samples, so many may have a string, or a number beyond 64 bits, as their id."""


@dataclass(frozen=True, slots=True)
class SourceIndex:
    """A sample's index in the dataset below any ``Subset`` and ``ConcatDataset``."""

    dataset: str
    """Its class, and its position in each ``ConcatDataset`` on the way: ``"TensorDataset (part 1)"``."""
    index: int

    def __str__(self) -> str:
        return f"index {self.index} of {self.dataset}"


@functools.total_ordering
@dataclass(frozen=True, slots=True)
class SampleId:
    """Ids sort by loader and then by value, with numbers before strings.

    >>> SampleId("labelled", 7, SourceIndex("MNIST", 4031)).describe()
    "sample 7 of loader 'labelled' (index 4031 of MNIST)"
    """

    loader: LoaderName
    """The key or position among several loaders. ``None`` if there is only one."""
    value: int | str
    """The index into the loader's dataset, or what the field ``id_key`` holds."""
    underneath: SourceIndex | None = field(default=None, compare=False)

    def describe(self) -> str:
        loader = "" if self.loader is None else f" of loader {self.loader!r}"
        underneath = "" if self.underneath is None else f" ({self.underneath})"
        return f"sample {self.value!r}{loader}{underneath}"

    def __lt__(self, other: "SampleId") -> bool:
        return (sort_key(self.loader), sort_key(self.value)) < (sort_key(other.loader), sort_key(other.value))


def sort_key(name: LoaderName) -> tuple[int, Any]:
    """A sort key under which ``None``, numbers and strings can be compared."""
    if name is None:
        return 0, 0
    return (2 if isinstance(name, str) else 1), name


def source_index(dataset: Any, index: int) -> SourceIndex | None:
    """``None`` if the dataset wraps no other."""
    inner, parts = dataset, []
    while True:
        # A subclass with a __getitem__ of its own may map indices in any way.
        getter = getattr(type(inner), "__getitem__", None)
        if getter is Subset.__getitem__:
            inner, index = inner.dataset, int(inner.indices[index])
        elif getter is ConcatDataset.__getitem__:
            index %= len(inner)
            part = bisect.bisect_right(inner.cumulative_sizes, index)
            inner, index = inner.datasets[part], index - (inner.cumulative_sizes[part - 1] if part else 0)
            parts.append(str(part))
        else:
            break
    if inner is dataset:
        return None
    return SourceIndex(type(inner).__name__ + (f" (part {'.'.join(parts)})" if parts else ""), index)


class SampleSet:
    """An integer id takes 8 bytes, and a string about 100 more than its length. ``underneath`` is not kept.

    >>> samples = SampleSet([SampleId(None, 9), SampleId(None, 2), SampleId(None, 9)])
    >>> [sample.value for sample in samples], SampleId(None, 2) in samples
    ([2, 9], True)
    """

    def __init__(self, samples: Iterable[SampleId] = ()) -> None:
        self._numbers: dict[LoaderName, array[int]] = {}
        self._strings: dict[LoaderName, set[int | str]] = {}
        for sample_id in samples:
            self.add(sample_id)

    def add(self, sample_id: SampleId) -> bool:
        """Whether it was added: it is new, and there is room for it."""
        if sample_id in self or len(self) >= MOST_SAMPLES:
            return False
        if _fits_an_array(sample_id.value):
            bisect.insort(self._numbers.setdefault(sample_id.loader, array("q")), int(sample_id.value))
        elif sum(map(len, self._strings.values())) < MOST_STRINGS:
            self._strings.setdefault(sample_id.loader, set()).add(sample_id.value)
        else:
            return False
        return True

    def discard(self, sample_id: SampleId) -> None:
        if sample_id not in self:
            return
        if _fits_an_array(sample_id.value):
            numbers = self._numbers[sample_id.loader]
            del numbers[bisect.bisect_left(numbers, sample_id.value)]
        else:
            self._strings[sample_id.loader].remove(sample_id.value)

    def __contains__(self, sample_id: object) -> bool:
        if not isinstance(sample_id, SampleId):
            return False
        if not _fits_an_array(sample_id.value):
            return sample_id.value in self._strings.get(sample_id.loader, ())
        numbers = self._numbers.get(sample_id.loader, ())
        at = bisect.bisect_left(numbers, sample_id.value)
        return at < len(numbers) and numbers[at] == sample_id.value

    def among(self, loader: LoaderName, indices: Sequence[int]) -> list[int]:
        """The positions of those that it holds, without a Python call for each."""
        numbers = np.asarray(self._numbers.get(loader, ()), np.int64)
        if not len(numbers):
            return []
        wanted = np.asarray(indices)
        return np.flatnonzero(numbers.take(numbers.searchsorted(wanted), mode="clip") == wanted).tolist()

    def __len__(self) -> int:
        return sum(map(len, self._numbers.values())) + sum(map(len, self._strings.values()))

    def __iter__(self) -> Iterator[SampleId]:
        """In sorted order."""
        for loader, values in self._by_loader():
            yield from (SampleId(loader, value) for value in values)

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
                self.add(SampleId(loader["name"], value))

    def _by_loader(self) -> Iterator[tuple[LoaderName, list[int | str]]]:
        for loader in sorted(self._numbers.keys() | self._strings.keys(), key=sort_key):
            values: list[int | str] = list(self._numbers.get(loader, ()))
            yield loader, sorted([*values, *self._strings[loader]], key=sort_key) if loader in self._strings else values


def _fits_an_array(value: int | str) -> bool:
    return isinstance(value, int) and -(2**63) <= value < 2**63
