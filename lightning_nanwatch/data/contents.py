"""The records of one batch."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.data import rows
from lightning_nanwatch.data.part import Flaw, Part
from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.data.slicing import part_at, with_part

T = TypeVar("T")


@dataclass(frozen=True)
class Candidate:
    """A batch that lacks some records."""

    batch: Any
    collated_anew: bool
    """If so it is as the loader would give it, and has yet to be transferred. If not it was cut from the given one."""


@dataclass(frozen=True)
class Contents:
    """Positions count the records of all loaders, one loader after another. They needn't be rows of any tensor.

    It holds no batch, and reads no tensor until it is asked. If a dataset or a collate_fn raises when records are
    fetched again, the answer is that nothing is known.
    """

    parts: tuple[Part, ...]
    transformed: bool = False
    """Whether code of the user's has had the batch since it was collated."""
    frame: Any = None
    """The batch as it was collated, with ``None`` in place of each loader's share."""

    @classmethod
    def unknown(cls, why: str) -> "Contents":
        return cls((Part(None, (), None, why_no_draw=why),))

    @functools.cached_property
    def size(self) -> int | None:
        sizes = list(map(attrgetter("size"), self.parts))
        return None if None in sizes else sum(sizes)

    @property
    def keeps_size(self) -> bool:
        """Whether other records of the batch are repeated in place of those that are left out."""
        return any(part.keeps_size for part in self.parts)

    def size_of_all(self, batches: float) -> float:
        """How many records so many such batches hold."""
        full = sum(getattr(part.loader, "batch_size", None) or part.size or 1 for part in self.parts)
        return min(batches * full, sum(self.dataset_sizes) or math.inf)

    def ids(self) -> list[RecordId] | None:
        """As they were drawn. That says where to look, but the loop may have sorted the rows: see ``named``."""
        return None if isinstance(self._ids, str) else list(self._ids)

    @property
    def why_unknown(self) -> str | None:
        """Why ``ids()`` is ``None``, and what to do about it."""
        return self._ids if isinstance(self._ids, str) else None

    def non_finite(self, batch: Any, fields: Collection[str] | None = None) -> dict[int, tuple[Flaw, ...]]:
        """The records that are known to hold a NaN or an infinity, in ``fields`` or anywhere, by position."""
        found: dict[int, tuple[Flaw, ...]] = {}
        for start, part in self._starts():
            with contextlib.suppress(Exception):
                for position, flaw in part.flaws(part_at(batch, part.place), _path_of(batch, part), fields):
                    found[start + position] = (*found.get(start + position, ()), flaw)
        return dict(sorted(found.items()))

    def named(self, batch: Any, positions: Collection[int]) -> dict[int, RecordId]:
        """The ids of those of these records that can be matched to their rows."""
        return self._by_part(batch, positions, Part.named)

    def fingerprints(self, batch: Any, positions: Collection[int]) -> dict[int, int]:
        """Of what these records hold now."""

        def of_part(part: Part, share: Any, own: list[int]) -> dict[int, int]:
            samples = {position: part.alone(share, position) for position in own}
            return {position: rows.fingerprint(sample) for position, sample in samples.items() if sample is not None}

        return self._by_part(batch, positions, of_part)

    def coming_again(self, batch: Any, named: Mapping[int, RecordId]) -> list[int]:
        """Of these positions, those whose records are not finite, or else the very same, when fetched once more."""

        def of_part(part: Part, share: Any, own: list[int]) -> dict[int, None]:
            start = next(start for start, other in self._starts() if other is part)
            return dict.fromkeys(part.coming_again(share, {position: named[start + position] for position in own}))

        return list(self._by_part(batch, named, of_part))

    def extreme(self, batch: Any, usual: Mapping[str, float]) -> dict[int, tuple[str, float]]:
        """The records that are far larger than the others, and than ``usual`` in that field, with field and peak."""

        def of_part(part: Part, share: Any, _: list[int]) -> dict[int, tuple[str, float]]:
            peaks = part.peaks(share, _path_of(batch, part)).items()
            return {row: (name, own[row]) for name, own in peaks for row in rows.extreme_rows(own, usual.get(name, 0))}

        return self._by_part(batch, range(self.size or 0), of_part)

    @property
    def dataset_sizes(self) -> list[int]:
        """Of the datasets whose indices name the records."""
        datasets = [part.draw.fetcher.loader.dataset for part in self.parts if part.draw and part.id_key is None]
        return [len(dataset) for dataset in datasets if isinstance(dataset, Sized)]

    def without(self, batch: Any, positions: Collection[int]) -> Iterator[Candidate]:
        """The best first. There is none if a loader would be left without a record."""
        shares = [(part, kept) for part, kept in self._kept(positions) if part.size]
        if not shares or not all(kept for _, kept in shares):
            return
        candidates: list[Candidate] = []
        with contextlib.suppress(Exception):
            # Hooks must not see a share for a second time, so with them either all are collated anew or none is.
            anew = self.transformed and all(part.draw for part, _ in shares)
            changed = [(part, kept) for part, kept in shares if anew or not _is_whole(part, kept)]
            options = [self._options(batch, part, kept, anew) for part, kept in changed]
            for choice in itertools.product(*options):
                whole = self.frame if anew else batch
                for (part, _), share in zip(changed, choice, strict=True):
                    whole = with_part(whole, part.place, share.batch)
                candidates.append(Candidate(whole, any(share.collated_anew for share in choice)))
        yield from candidates

    def less(self, positions: Collection[int]) -> "Contents":
        """The contents of a candidate of ``without(batch, positions)``."""
        try:
            parts = tuple(part if _is_whole(part, kept) else part.only(kept) for part, kept in self._kept(positions))
        except Exception as error:
            return Contents.unknown(f"the records could not be fetched again ({errors.described(error)})")
        return dataclasses.replace(self, parts=parts) if parts else self

    @functools.cached_property
    def _ids(self) -> list[RecordId] | str:
        found: list[RecordId] = []
        for part in self.parts:
            try:
                ids = part.ids()
            except Exception as error:
                ids = f"the ids could not be read ({errors.described(error)})"
            if isinstance(ids, str):
                return ids if part.name is None else f"in loader {part.name!r}, {ids}"
            found += ids
        return found

    def _starts(self) -> list[tuple[int, Part]]:
        if self.size is None:
            return []
        starts = itertools.accumulate((part.size or 0 for part in self.parts), initial=0)
        return list(zip(starts, self.parts, strict=False))

    def _by_part(
        self, batch: Any, positions: Collection[int], ask: Callable[[Part, Any, list[int]], Mapping[int, T]]
    ) -> dict[int, T]:
        """``ask`` gets a part, its share of the batch and its own positions, and answers by those."""
        found: dict[int, T] = {}
        for start, part in self._starts():
            if own := [position - start for position in positions if 0 <= position - start < (part.size or 0)]:
                with contextlib.suppress(Exception):
                    found |= {start + at: value for at, value in ask(part, part_at(batch, part.place), own).items()}
        return found

    def _kept(self, positions: Collection[int]) -> list[tuple[Part, list[int]]]:
        gone, found = set(positions), []
        for start, part in self._starts():
            everyone = range(part.size or 0)
            kept = [at for at in everyone if start + at not in gone]
            if kept and part.keeps_size:
                repeats = itertools.cycle(kept)
                kept = [next(repeats) if start + at in gone else at for at in everyone]
            found.append((part, kept))
        return found

    def _options(self, batch: Any, part: Part, kept: list[int], anew: bool) -> list[Candidate]:
        slices = [] if anew else [Candidate(share, False) for share in part.slices(part_at(batch, part.place), kept)]
        if slices or (self.transformed and not anew):
            return slices
        return [Candidate(share, True) for share in part.collated(kept)]


def _is_whole(part: Part, kept: list[int]) -> bool:
    return kept == list(range(part.size or 0))


def _path_of(batch: Any, part: Part) -> str:
    """The expression that leads to the part's share of the batch."""
    if not part.place:
        return "batch"
    marker = torch.empty(0)
    return next(path for path, found in tensors_in(with_part(batch, part.place, marker), "batch") if found is marker)
