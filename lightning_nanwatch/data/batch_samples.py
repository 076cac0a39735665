"""The samples in a batch: their ids, their non-finite values, and the batch without some of them.

``LoaderBatch`` is what one loader has contributed, and ``BatchSamples`` joins those of all loaders.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch.base import errors, torch_internals
from lightning_nanwatch.base.nesting import map_stored, tensors_in
from lightning_nanwatch.data import fingerprints, sample_values, slicing
from lightning_nanwatch.data.fetching import BatchIndices, plain_ids
from lightning_nanwatch.data.fingerprints import (
    LoadedBatch,
    Pattern,
    Sample,
    extreme_rows,
    fingerprint,
    stacked_tensors,
)
from lightning_nanwatch.data.sample_id import LoaderName, SampleId, SampleSet
from lightning_nanwatch.data.sample_values import Attributes
from lightning_nanwatch.data.slicing import part_at, with_part
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import bad_rows, non_finite_kind, number

MOST_COLUMNS = 20
_FIX = "set id_key to a field of the batch that identifies a sample"
T = TypeVar("T")


@dataclass(frozen=True)
class NonFiniteField:
    """Where a sample holds a NaN or an infinity."""

    field: str
    columns: tuple[int, ...]
    """The first ``MOST_COLUMNS`` of them, along the last axis. Empty if the field has no such axis."""


class ExtremeField(NamedTuple):
    """Where a sample holds values that are far larger than the other samples'."""

    field: str
    columns: tuple[int, ...]
    peak: float

    def __str__(self) -> str:
        columns = f", column {listed(self.columns)}," if self.columns else ""
        return f"{self.field}{columns} reaches {number(self.peak)}"


@dataclass(frozen=True)
class Candidate:
    """A batch that lacks some samples."""

    batch: Any
    collated_anew: bool
    """If so it is as the loader would give it, and has yet to be transferred. If not it was cut from the given one."""


@dataclass(slots=True)  # not frozen, which would slow its construction on every step
class LoaderBatch:
    """One loader's share of a batch. Its methods take that share, and raise what the dataset or collate_fn raises."""

    name: LoaderName
    key_path: tuple[Any, ...]
    """The keys that lead to its share of the batch."""
    size: int | None
    indices: BatchIndices | None = None
    why_no_indices: str = ""
    stacked: bool = False
    """Whether it is known that row i of every tensor is sample i."""
    id_key: str | int | None = None
    id_field: Any = None
    loader: Any = None
    sources: Sequence[LoadedBatch] = ()
    """If the batch was moved or changed after the loader gave it, the loaded batches in which to look for its rows."""

    @classmethod
    def of(
        cls,
        batch: Any,
        loader: object,
        loaded: LoadedBatch | str,
        *,
        name: LoaderName = None,
        key_path: tuple[Any, ...] = (),
        id_key: str | int | None = None,
        transformed: bool = False,
        earlier: Sequence[LoadedBatch] = (),
    ) -> "LoaderBatch":
        """``loaded`` may be the reason that there is none. ``transformed`` says that hooks have had ``batch``.

        If it is not certain that the batch comes from it, ``earlier`` are the others that it may come from.
        """
        id_field = None if id_key is None else slicing.field_named(batch, id_key)
        if isinstance(id_field, list | tuple):
            id_field = list(id_field)
        elif not (isinstance(id_field, Tensor | np.ndarray) and id_field.ndim):
            id_field = None
        indices, why = (None, f"{loaded}; {_FIX}") if isinstance(loaded, str) else (loaded.indices, "")
        sources: Sequence[LoadedBatch] = ()
        if isinstance(loaded, LoadedBatch) and loaded.tensors and not transformed and id_field is None:
            tensors = fingerprints.stacked_tensors(batch)
            is_same = len(tensors) == len(loaded.tensors) and all(map(is_, tensors, loaded.tensors))
            if is_same and indices and torch_internals.versions(tensors) == loaded.versions:
                return cls(name, key_path, len(indices.keys), indices, why, True, id_key, None, loader)
            sources = (loaded, *earlier)
        # A subclass's own __iter__ may do anything to a batch, unless a tap has seen that it doesn't.
        as_collated = not transformed and (indices or getattr(type(loader), "__iter__", None) is DataLoader.__iter__)
        stacked = bool(as_collated) and _stacks(loader)
        length = slicing.leading_length(batch) if stacked else None
        if sources and indices and length != len(indices.keys):
            indices, why = None, f"the batch has other rows than the loader gave; {_FIX}"
        size = len(id_field) if id_field is not None else len(indices.keys) if indices else length
        if size is None and not sources:  # nothing is known of it, so its rows are taken for its samples
            size = length = slicing.common_length(batch)
            stacked = size is not None
        return cls(name, key_path, size, indices, why, stacked and size == length, id_key, id_field, loader, sources)

    @property
    def keeps_size(self) -> bool:
        """Whether the loader promises full batches, on which a queue or a compiled shape may rely."""
        # With batch_size=None it is the sampler that makes the batches. Otherwise its drop_last is about the ranks.
        batching = getattr(self.loader, "batch_sampler", None)
        batching = getattr(self.loader, "sampler", None) if batching is None else batching
        return getattr(batching, "drop_last", False) is True

    def ids(self) -> list[SampleId] | str:
        """In the order in which they were drawn, or why they aren't known."""
        if self.size == 0:
            return []
        if self.id_key is None:
            if self.indices is None:
                return self.why_no_indices
            return self.indices.ids() or f"the sampler's keys are neither integers nor strings; {_FIX}"
        if self.id_field is None:
            return f"the batch has no field {self.id_key!r} with an entry for each sample; {_FIX}"
        values = plain_ids(self.id_field)
        if values is None:
            return f"the field {self.id_key!r} doesn't hold one integer or string for each sample; {_FIX}"
        return [SampleId(self.name, value) for value in values]

    def named(self, batch: Any, positions: Collection[int]) -> dict[int, SampleId]:
        """The ids of those samples whose rows are certain."""
        if not self.sources or self.id_key is not None:
            ids = self.ids()
            return {} if isinstance(ids, str) else {position: ids[position] for position in positions}
        drawn: list[SampleId] = []
        candidates: list[Sample] = []
        source_of: list[int] = []
        for index, source in enumerate(self.sources):
            if source_ids := source.indices and source.indices.ids():
                drawn += source_ids
                candidates += source.samples()
                source_of += [index] * len(source_ids)
        samples = fingerprints.samples_in(fingerprints.stacked_tensors(batch))
        found: dict[int, SampleId] = {}
        for position in sorted(positions) if len(drawn) == len(candidates) else ():
            matches = fingerprints.matches(samples[position], candidates)
            if len({source_of[row] for row in matches}) == 1:
                unused = [row for row in matches if drawn[row] not in found.values()] or matches
                found[position] = drawn[position if position in unused else unused[0]]
        return found

    def alone(self, batch: Any, position: int) -> Any:
        """A batch of this sample alone, or ``None``."""
        return next(itertools.chain(self.slices(batch, [position]), self.collated([position])), None)

    def fingerprints(self, batch: Any, positions: Collection[int]) -> dict[int, int]:
        if self.stacked and (tensors := stacked_tensors(batch)) and all(map(_is_cut_by_rows, tensors)):
            return {row: fingerprint([tensor[row] for tensor in tensors]) for row in positions}
        singles = {row: self.alone(batch, row) for row in positions}
        return {row: fingerprint(single) for row, single in singles.items() if single is not None}

    def extreme(self, batch: Any, path: str, usual: Mapping[str, float]) -> dict[int, ExtremeField]:
        """Most collate_fns keep the order: all samples are fetched again only if those of the extreme rows differ."""

        @functools.cache
        def alone(position: int) -> Any:
            return self.alone(batch, position)

        def peaks_of(position: int) -> dict[str, float]:
            return {name: peaks.max().item() for name, peaks in fingerprints.row_peaks(alone(position), path).items()}

        def extreme_among(peaks: Mapping[str, list[float]]) -> dict[int, tuple[str, float]]:
            rows = ((row, name) for name in peaks for row in extreme_rows(peaks[name], usual.get(name, 0)))
            return {row: (name, peaks[name][row]) for row, name in rows}

        size = self.size or 0
        found = extreme_among(
            {name: peaks.tolist() for name, peaks in fingerprints.row_peaks(batch, path, size).items()}
        )
        if not self.stacked:
            floats = [tensor for _, tensor in tensors_in(batch, path) if tensor.is_floating_point() and tensor.ndim]
            has_rows = bool(found) or all(slicing.axes_of_length(tensor, size, (0, 1)) == [0] for tensor in floats)
            if not has_rows or any(peaks_of(row).get(name) != peak for row, (name, peak) in found.items()):
                singles = list(map(peaks_of, range(size)))
                names = dict.fromkeys(name for single in singles for name in single)
                found = extreme_among({name: [single.get(name, 0.0) for single in singles] for name in names})
        return {
            row: ExtremeField(name, sample_values.extreme_columns(alone(row), name, path), peak)
            for row, (name, peak) in found.items()
        }

    def only(self, kept: Sequence[int]) -> "LoaderBatch":
        indices = self.indices and self.indices.only(self._index_positions(self.indices, kept))
        if isinstance(self.id_field, Tensor | np.ndarray):
            id_field: Any = self.id_field[list(kept)]
        else:
            id_field = self.id_field and [self.id_field[at] for at in kept]
        return dataclasses.replace(self, size=len(kept), indices=indices, id_field=id_field)

    def slices(self, batch: Any, kept: Sequence[int]) -> Iterator[Any]:
        """One if the rows are the samples. If the samples can't be fetched again, one for each axis that might be."""
        if self.size is None or (self.indices and not self.stacked):
            return
        orders: list[tuple[int, ...]] = [(0,)] if self.stacked else [(0, 1)]
        if not self.stacked and any(tensor.shape[:2] == (self.size,) * 2 for _, tensor in tensors_in(batch)):
            orders.append((1, 0))
        for axes in orders:
            try:
                yield slicing.sliced(batch, self.size, kept, axes)
            except slicing.NotSliceable:
                return

    def collated(self, kept: Sequence[int]) -> Iterator[Any]:
        """One, if the samples can be fetched again."""
        if self.indices and not self.sources:
            yield self.indices.only(self._index_positions(self.indices, kept)).collate()

    def non_finite_fields(
        self, batch: Any, path: str, fields: Collection[str] | None
    ) -> Iterator[tuple[int, NonFiniteField]]:
        tensors = {name: tensor for name, tensor in tensors_in(batch, path) if fields is None or name in fields}
        non_finite = {name: tensor for name, tensor in tensors.items() if _has_non_finite(tensor)}
        axes = {name: self._axis(batch, tensor) for name, tensor in non_finite.items()}
        for name, axis in axes.items():
            if axis is not None:
                bad = map_stored(non_finite[name].detach().movedim(axis, 0), lambda values: ~values.isfinite())
                has_columns, columns = bad.dim() > 1, defaultdict[int, list[int]](list)
                by_column = bad.any(tuple(range(1, bad.dim() - 1))) if bad.dim() > 2 else bad.reshape(len(bad), -1)
                for position, column in by_column.nonzero().tolist():
                    columns[position].append(column)
                for position, found in columns.items():
                    yield position, NonFiniteField(name, tuple(found[:MOST_COLUMNS]) if has_columns else ())
        if self.indices and (without_axis := {name: non_finite[name] for name, axis in axes.items() if axis is None}):
            yield from self._non_finite_alone(self.indices, without_axis, path)

    def reproducible(self, batch: Any, named: Mapping[int, SampleId]) -> list[int]:
        """A batch that is not stacked was collated again for its replays, which has shown that already."""
        indices = self.sources[0].indices if self.sources else self.indices
        if indices is None or not self.stacked:
            return list(named)
        if self.id_key is None and self.sources:
            indices = dataclasses.replace(indices, keys=[sample_id.value for sample_id in named.values()])
        else:
            indices = indices.only(list(named))
        now = fingerprints.samples_in(stacked_tensors(batch), named)
        again = fingerprints.samples_in(stacked_tensors(indices.collate()))
        return [position for position, *both in zip(named, now, again, strict=True) if _is_same(*both)]

    def _axis(self, batch: Any, tensor: Tensor) -> int | None:
        """The one that runs over the samples, if that is beyond doubt."""
        if self.size is None or (self.indices and not self.stacked):
            return None
        axes = slicing.axes_of_length(tensor, self.size, (0,) if self.stacked else (0, 1))
        if len(axes) != 1 or not (self.stacked or list(self.slices(batch, []))):
            return None
        return axes[0]

    def _non_finite_alone(
        self, indices: BatchIndices, fields: Mapping[str, Tensor], path: str
    ) -> list[tuple[int, NonFiniteField]]:
        """Each sample is fetched again by itself. If those of the bad rows are bad alike, the others need not be."""

        def among(singles: Mapping[int, Any]) -> Iterator[tuple[int, NonFiniteField]]:
            for position, single in singles.items():
                for name, tensor in tensors_in(single, path):
                    if name in fields and _has_non_finite(own := tensor.to_dense()):
                        # The last axis is one of columns unless samples are joined or stacked along it.
                        has_columns = own.ndim > 1 and own.shape[-1] == fields[name].shape[-1]
                        yield position, NonFiniteField(name, _columns(~own.isfinite()) if has_columns else ())

        if self.id_field is None and all(tensor.shape[:1] == (self.size,) for tensor in fields.values()):
            bad = {(row, name) for name, tensor in fields.items() for row in bad_rows(tensor)}
            rows = sorted({row for row, _ in bad})
            found = list(among(dict(zip(rows, _collate_singly(indices.only(rows)), strict=True))))
            if {(position, flaw.field) for position, flaw in found} == bad:
                return found
        singles = _collate_singly(indices)
        drawn_at = self._index_positions(indices, range(self.size or 0), singles)
        return list(among({position: singles[at] for position, at in enumerate(drawn_at)}))

    def _index_positions(
        self, indices: BatchIndices, positions: Sequence[int], singles: list[Any] | None = None
    ) -> list[int]:
        """Positions follow the field of ids, and a collate_fn may have sorted the samples or dropped some."""
        values = None if self.stacked or self.id_field is None else plain_ids(self.id_field)
        if values is None or self.id_key is None:
            return list(positions)
        by_id: dict[int | str, list[int]] = {}
        for at, single in enumerate(singles or _collate_singly(indices)):
            for value in plain_ids(slicing.field_named(single, self.id_key)) or ():
                by_id.setdefault(value, []).append(at)
        found = [by_id[value].pop(0) for value in values]
        return [found[position] for position in positions]


@dataclass(frozen=True)
class BatchSamples:
    """Positions count the samples of all loaders, one loader after another. They needn't be rows of any tensor.

    It holds no batch, and reads no tensor until it is asked. If a dataset or a collate_fn raises when samples are
    fetched again, the answer is that nothing is known.
    """

    parts: tuple[LoaderBatch, ...]
    transformed: bool = False
    """Whether code of the user's has had the batch since it was collated."""
    frame: Any = None
    """The batch as it was collated, with ``None`` in place of each loader's share."""

    @classmethod
    def unknown(cls, why: str) -> "BatchSamples":
        return cls((LoaderBatch(None, (), None, why_no_indices=why),))

    @functools.cached_property
    def size(self) -> int | None:
        sizes = list(map(attrgetter("size"), self.parts))
        return None if None in sizes else sum(sizes)

    @property
    def keeps_size(self) -> bool:
        """Whether other samples of the batch are repeated in place of those that are left out."""
        return any(part.keeps_size for part in self.parts)

    @property
    def rows_are_assumed(self) -> bool:
        """Whether no loader has batched them, so that the first axis may run over something else than samples."""
        return all(getattr(part.loader, "batch_sampler", None) is None and not part.indices for part in self.parts)

    @property
    def common_size(self) -> int | None:
        """The length of the tensors whose rows are the samples, if that is known and the same for all."""
        return self.size if len(self.parts) == 1 and self.parts[0].stacked else None

    def without_repeats(self) -> "BatchSamples":
        return dataclasses.replace(self, parts=tuple(dataclasses.replace(part, loader=None) for part in self.parts))

    def count_in(self, batches: float) -> float:
        """How many samples so many such batches hold."""
        full = sum(getattr(part.loader, "batch_size", None) or part.size or 1 for part in self.parts)
        return min(batches * full, sum(self.dataset_sizes) or math.inf)

    def ids(self) -> list[SampleId] | None:
        """As they were drawn. That says where to look, but the loop may have sorted the rows: see ``named``."""
        return None if isinstance(self._ids, str) else list(self._ids)

    def positions_of(self, known: SampleSet) -> list[int]:
        """Of the samples whose ids, as they were drawn, are ``known``."""
        part = self.parts[0]
        keys = part.indices.keys if part.indices and part.id_key is None and len(self.parts) == 1 else None
        if isinstance(keys, list) and set(map(type, keys)) == {int}:  # the usual case, in every step
            return known.among(part.name, keys)
        return [row for row, sample_id in enumerate(self.ids() or ()) if sample_id in known]

    @property
    def why_unknown(self) -> str | None:
        """Why ``ids()`` is ``None``, and what to do about it."""
        return self._ids if isinstance(self._ids, str) else None

    def non_finite(self, batch: Any, fields: Collection[str] | None = None) -> dict[int, tuple[NonFiniteField, ...]]:
        """The samples that are known to hold a NaN or an infinity, in ``fields`` or anywhere, by position."""
        found: dict[int, tuple[NonFiniteField, ...]] = {}
        for start, part in self._starts():
            with contextlib.suppress(Exception):
                for row, field in part.non_finite_fields(part_at(batch, part.key_path), _path_of(batch, part), fields):
                    found[start + row] = (*found.get(start + row, ()), field)
        return dict(sorted(found.items()))

    def patterns(self, batch: Any, fields: Collection[str] | None = None) -> dict[int, list[Pattern]]:
        """By position, for the samples that are rows of the batch's tensors."""
        found: dict[int, list[Pattern]] = {}
        for start, part in self._starts():
            rows = fingerprints.patterns_in(part_at(batch, part.key_path), _path_of(batch, part), part.size, fields)
            for row, pattern in rows if part.stacked else ():
                found.setdefault(start + row, []).append(pattern)
        return found

    def named(self, batch: Any, positions: Collection[int]) -> dict[int, SampleId]:
        """The ids of those of these samples that can be matched to their rows."""
        return self._by_part(batch, positions, LoaderBatch.named)

    def fingerprints(self, batch: Any, positions: Collection[int]) -> dict[int, int]:
        """Hashes of what these samples hold now."""
        return self._by_part(batch, positions, LoaderBatch.fingerprints)

    def previews(self, batch: Any, positions: Collection[int]) -> dict[int, str]:
        """A few of each sample's values."""

        def of_part(part: LoaderBatch, share: Any, own: list[int]) -> dict[int, str]:
            return {row: sample_values.preview(part.alone(share, row), _path_of(batch, part)) for row in own}

        return self._by_part(batch, positions, of_part)

    def attributes(self, batch: Any, positions: Collection[int], *, exact: bool) -> dict[int, dict[str, Any]]:
        """Each sample's labels and lengths. Unless they are to be ``exact``, they may be another row's."""

        def of_part(part: LoaderBatch, share: Any, own: list[int]) -> dict[int, dict[str, Any]]:
            def row_of(columns: Attributes, row: int) -> dict[str, Any]:
                return {name: values[row] for name, values in columns.items()}

            path = _path_of(batch, part)
            if exact and part.indices and not part.stacked:  # a collate_fn may have sorted them
                return {row: row_of(sample_values.attributes(part.alone(share, row), 1, path), 0) for row in own}
            columns = sample_values.attributes(share, part.size or 0, path)
            return {row: row_of(columns, row) for row in own}

        return self._by_part(batch, positions, of_part)

    def reproducible(self, batch: Any, named: Mapping[int, SampleId]) -> list[int]:
        """Of these positions, those whose samples are not finite, or else the very same, when fetched once more."""

        def of_part(part: LoaderBatch, share: Any, own: list[int]) -> dict[int, None]:
            start = next(start for start, other in self._starts() if other is part)
            return dict.fromkeys(part.reproducible(share, {position: named[start + position] for position in own}))

        return list(self._by_part(batch, named, of_part))

    def extreme(self, batch: Any, usual: Mapping[str, float]) -> dict[int, ExtremeField]:
        """The samples that are far larger than the others, and than ``usual`` in that field."""
        positions = range(self.size or 0)
        return self._by_part(batch, positions, lambda part, share, _: part.extreme(share, _path_of(batch, part), usual))

    @property
    def dataset_sizes(self) -> list[int]:
        """Of the datasets whose indices name the samples."""
        datasets = [part.indices.fetcher.loader.dataset for part in self.parts if part.indices and part.id_key is None]
        return [len(dataset) for dataset in datasets if isinstance(dataset, Sized)]

    def without(self, batch: Any, positions: Collection[int]) -> Iterator[Candidate]:
        """The best first. There is none if a loader would be left without a sample."""
        shares = [(part, kept) for part, kept in self._kept(positions) if part.size]
        if not shares or not all(kept for _, kept in shares):
            return
        candidates: list[Candidate] = []
        with contextlib.suppress(Exception):
            # Hooks must not see a share for a second time, so with them either all are collated again or none is.
            recollate = self.transformed and all(part.indices for part, _ in shares)
            changed = [(part, kept) for part, kept in shares if recollate or not _is_whole(part, kept)]
            options = [self._options(batch, part, kept, recollate) for part, kept in changed]
            for choice in itertools.product(*options):
                whole = self.frame if recollate else batch
                for (part, _), share in zip(changed, choice, strict=True):
                    whole = with_part(whole, part.key_path, share.batch)
                candidates.append(Candidate(whole, any(share.collated_anew for share in choice)))
        yield from candidates

    def less(self, positions: Collection[int]) -> "BatchSamples":
        """The samples of a candidate of ``without(batch, positions)``."""
        try:
            parts = tuple(part if _is_whole(part, kept) else part.only(kept) for part, kept in self._kept(positions))
        except Exception as error:
            return BatchSamples.unknown(f"the samples could not be fetched again ({errors.describe(error)})")
        return dataclasses.replace(self, parts=parts) if parts else self

    @functools.cached_property
    def _ids(self) -> list[SampleId] | str:
        found: list[SampleId] = []
        for part in self.parts:
            try:
                ids = part.ids()
            except Exception as error:
                ids = f"the ids could not be read ({errors.describe(error)})"
            if isinstance(ids, str):
                return ids if part.name is None else f"in loader {part.name!r}, {ids}"
            found += ids
        return found

    def _starts(self) -> list[tuple[int, LoaderBatch]]:
        if self.size is None:
            return []
        starts = itertools.accumulate((part.size or 0 for part in self.parts), initial=0)
        return list(zip(starts, self.parts, strict=False))

    def _by_part(
        self, batch: Any, positions: Collection[int], ask: Callable[[LoaderBatch, Any, list[int]], Mapping[int, T]]
    ) -> dict[int, T]:
        """``ask`` gets a part, its share of the batch and its own positions, and answers by those."""
        found: dict[int, T] = {}
        for start, part in self._starts():
            if own := [position - start for position in positions if 0 <= position - start < (part.size or 0)]:
                with contextlib.suppress(Exception):
                    found |= {start + at: value for at, value in ask(part, part_at(batch, part.key_path), own).items()}
        return found

    def _kept(self, positions: Collection[int]) -> list[tuple[LoaderBatch, list[int]]]:
        found = []
        for start, part in self._starts():
            rows = list(range(part.size or 0))
            dropped = sorted({at - start for at in positions}.intersection(rows))
            kept = sorted(set(rows).difference(dropped))
            if kept and part.keeps_size:
                for at, repeated in zip(dropped, itertools.cycle(kept), strict=False):
                    rows[at] = repeated
            found.append((part, rows if kept and part.keeps_size else kept))
        return found

    def _options(self, batch: Any, part: LoaderBatch, kept: list[int], recollate: bool) -> list[Candidate]:
        slices = (
            [] if recollate else [Candidate(share, False) for share in part.slices(part_at(batch, part.key_path), kept)]
        )
        if slices or (self.transformed and not recollate):
            return slices
        return [Candidate(share, True) for share in part.collated(kept)]


def _stacks(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None and loader.collate_fn is default_collate


def _is_same(sample: Sample, refetched: Sample) -> bool:
    """An augmentation may move a NaN about, but a finite sample has to be the very same."""
    if fingerprints.is_non_finite(sample):
        return fingerprints.is_non_finite(refetched)
    return bool(fingerprints.matches(sample, [refetched]))


def _collate_singly(indices: BatchIndices) -> list[Any]:
    """``None`` for a sample that can't be collated alone, such as one that the collate_fn drops."""
    singles: list[Any] = [None] * len(indices.keys)
    for at in range(len(singles)):
        with contextlib.suppress(Exception):
            singles[at] = indices.only([at]).collate()
    return singles


def _has_non_finite(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and non_finite_kind(tensor) is not None


def _is_cut_by_rows(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() > 0


def _columns(bad: Tensor) -> tuple[int, ...]:
    if bad.ndim == 0:
        return ()
    return tuple(bad.reshape(-1, bad.shape[-1]).any(0).nonzero().flatten()[:MOST_COLUMNS].tolist())


def _is_whole(part: LoaderBatch, kept: list[int]) -> bool:
    return kept == list(range(part.size or 0))


def _path_of(batch: Any, part: LoaderBatch) -> str:
    """The expression that leads to the part's share of the batch."""
    if not part.key_path:
        return "batch"
    marker = torch.empty(0)
    return next(path for path, found in tensors_in(with_part(batch, part.key_path, marker), "batch") if found is marker)
