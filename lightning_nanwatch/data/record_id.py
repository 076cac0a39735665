"""The name of one record."""

import bisect
import functools
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import ConcatDataset, Subset

LoaderName = str | int | None


@dataclass(frozen=True, slots=True)
class Underneath:
    """Where a record lies below any ``Subset`` and ``ConcatDataset``."""

    dataset: str
    """Its class, and its place in each ``ConcatDataset`` on the way: ``"TensorDataset (part 1)"``."""
    index: int

    def __str__(self) -> str:
        return f"index {self.index} of {self.dataset}"


@functools.total_ordering
@dataclass(frozen=True, slots=True)
class RecordId:
    """Ids sort by loader and then by value, with numbers before strings.

    >>> RecordId("labelled", 7, Underneath("MNIST", 4031)).describe()
    "record 7 of loader 'labelled' (index 4031 of MNIST)"
    """

    loader: LoaderName
    """The key or position among several loaders. ``None`` if there is only one."""
    value: int | str
    """The index into the loader's dataset, or what the field ``id_key`` holds."""
    underneath: Underneath | None = field(default=None, compare=False)

    def describe(self) -> str:
        loader = "" if self.loader is None else f" of loader {self.loader!r}"
        underneath = "" if self.underneath is None else f" ({self.underneath})"
        return f"record {self.value!r}{loader}{underneath}"

    def __lt__(self, other: "RecordId") -> bool:
        return (rank_of(self.loader), rank_of(self.value)) < (rank_of(other.loader), rank_of(other.value))


def rank_of(name: LoaderName) -> tuple[int, Any]:
    """A sort key under which ``None``, numbers and strings can be compared."""
    if name is None:
        return 0, 0
    return (2 if isinstance(name, str) else 1), name


def look_underneath(dataset: Any, index: int) -> Underneath | None:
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
    return Underneath(type(inner).__name__ + (f" (part {'.'.join(parts)})" if parts else ""), index)
