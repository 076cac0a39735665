"""The records that one loader has put into a batch."""

import contextlib
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, tensors_in, unexpanded
from lightning_nanwatch.data import rows, slicing
from lightning_nanwatch.data.draw import Draw, plain_ids
from lightning_nanwatch.data.record_id import LoaderName, RecordId
from lightning_nanwatch.data.rows import Delivery

MOST_COLUMNS = 20
_FIX = "set id_key to a field of the batch that identifies a record"


@dataclass(frozen=True)
class Flaw:
    """Where a record holds a NaN or an infinity."""

    field: str
    columns: tuple[int, ...]
    """The first ``MOST_COLUMNS`` of them, along the last axis. Empty if the field has no such axis."""


@dataclass(frozen=True)
class Part:
    """Its methods take this loader's share of the batch. They raise what the user's dataset or collate_fn raises."""

    name: LoaderName
    place: tuple[Any, ...]
    """The keys that lead to its share of the batch."""
    size: int | None
    draw: Draw | None = None
    why_no_draw: str = ""
    stacked: bool = False
    """Whether it is known that row i of every tensor is record i."""
    id_key: str | int | None = None
    id_field: Any = None
    loader: Any = None
    deliveries: Sequence[Delivery] = ()
    """If the batch was moved or changed after the loader gave it, those among whose rows its own have to be found."""

    @classmethod
    def of(
        cls,
        batch: Any,
        loader: object,
        delivery: Delivery | str,
        *,
        name: LoaderName = None,
        place: tuple[Any, ...] = (),
        id_key: str | int | None = None,
        transformed: bool = False,
        earlier: Sequence[Delivery] = (),
    ) -> "Part":
        """``delivery`` may be the reason that there is none. ``transformed`` says that hooks have had ``batch``.

        If it is not certain that the batch comes of this delivery, ``earlier`` are the others that it may come of.
        """
        id_field = None if id_key is None else slicing.field_named(batch, id_key)
        if isinstance(id_field, list | tuple):
            id_field = list(id_field)
        elif not (isinstance(id_field, Tensor | np.ndarray) and id_field.ndim):
            id_field = None
        draw, why = (None, f"{delivery}; {_FIX}") if isinstance(delivery, str) else (delivery.draw, "")
        deliveries: Sequence[Delivery] = ()
        if isinstance(delivery, Delivery) and delivery.tensors and not transformed and id_field is None:
            tensors = rows.stacked_tensors(batch)
            is_same = len(tensors) == len(delivery.tensors) and all(map(is_, tensors, delivery.tensors))
            if is_same and draw and torch_internals.versions(tensors) == delivery.versions:
                return cls(name, place, len(draw.keys), draw, why, True, id_key, None, loader)
            deliveries = (delivery, *earlier)
        # A subclass's own __iter__ may do anything to a batch, unless a tap has seen that it doesn't.
        as_collated = not transformed and (draw or getattr(type(loader), "__iter__", None) is DataLoader.__iter__)
        stacked = bool(as_collated) and _stacks(loader)
        length = slicing.leading_length(batch) if stacked else None
        if deliveries and draw and length != len(draw.keys):
            draw, why = None, f"the batch has other rows than the loader gave; {_FIX}"
        size = len(id_field) if id_field is not None else len(draw.keys) if draw else length
        return cls(name, place, size, draw, why, stacked and size == length, id_key, id_field, loader, deliveries)

    @property
    def keeps_size(self) -> bool:
        """Whether the loader promises full batches, on which a queue or a compiled shape may rely."""
        # With batch_size=None it is the sampler that makes the batches. Otherwise its drop_last is about the ranks.
        batching = getattr(self.loader, "batch_sampler", None)
        batching = getattr(self.loader, "sampler", None) if batching is None else batching
        return getattr(batching, "drop_last", False) is True

    def ids(self) -> list[RecordId] | str:
        """In the order in which they were drawn, or why they aren't known."""
        if self.size == 0:
            return []
        if self.id_key is None:
            if self.draw is None:
                return self.why_no_draw
            return self.draw.ids() or f"the sampler's keys are neither integers nor strings; {_FIX}"
        if self.id_field is None:
            return f"the batch has no field {self.id_key!r} with an entry for each record; {_FIX}"
        values = plain_ids(self.id_field)
        if values is None:
            return f"the field {self.id_key!r} doesn't hold one integer or string for each record; {_FIX}"
        return [RecordId(self.name, value) for value in values]

    def named(self, batch: Any, positions: Collection[int]) -> dict[int, RecordId]:
        """The ids of those records whose rows are certain."""
        if not self.deliveries or self.id_key is not None:
            ids = self.ids()
            return {} if isinstance(ids, str) else {position: ids[position] for position in positions}
        given, found = rows.samples_in(rows.stacked_tensors(batch)), dict[int, RecordId]()
        drawn, candidates, batches = list[RecordId](), list[rows.Sample](), list[int]()
        for at, delivery in enumerate(self.deliveries):
            if own := delivery.draw and delivery.draw.ids():
                drawn, candidates, batches = drawn + own, candidates + delivery.samples(), batches + [at] * len(own)
        for position in sorted(positions) if len(drawn) == len(candidates) else ():
            matches = rows.matches(given[position], candidates)
            if len({batches[row] for row in matches}) == 1:
                unused = [row for row in matches if drawn[row] not in found.values()] or matches
                found[position] = drawn[position if position in unused else unused[0]]
        return found

    def alone(self, batch: Any, position: int) -> Any:
        """A batch of this record alone, or ``None``."""
        return next(itertools.chain(self.slices(batch, [position]), self.collated([position])), None)

    def peaks(self, batch: Any, path: str) -> dict[str, list[float]]:
        """For each floating-point field, each record's largest magnitude."""
        if self.stacked:
            found = rows.row_peaks(batch, path).items()
            return {name: peaks.tolist() for name, peaks in found if len(peaks) == self.size}
        singles = [rows.row_peaks(self.alone(batch, position), path) for position in range(self.size or 0)]
        names = dict.fromkeys(name for single in singles for name in single)
        return {name: [single[name].max().item() if name in single else 0.0 for single in singles] for name in names}

    def only(self, kept: Sequence[int]) -> "Part":
        draw = self.draw and self.draw.only(self._in_draw(self.draw, kept))
        if isinstance(self.id_field, Tensor | np.ndarray):
            id_field: Any = self.id_field[list(kept)]
        else:
            id_field = self.id_field and [self.id_field[at] for at in kept]
        return dataclasses.replace(self, size=len(kept), draw=draw, id_field=id_field)

    def slices(self, batch: Any, kept: Sequence[int]) -> Iterator[Any]:
        """One if the rows are the records. If the records can't be fetched again, one for each axis that might be."""
        if self.size is None or (self.draw and not self.stacked):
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
        """One, if the records can be fetched again."""
        if self.draw and not self.deliveries:
            yield self.draw.only(self._in_draw(self.draw, kept)).collate()

    def flaws(self, batch: Any, path: str, fields: Collection[str] | None) -> Iterator[tuple[int, Flaw]]:
        tensors = {name: tensor for name, tensor in tensors_in(batch, path) if fields is None or name in fields}
        spoiled = {name: tensor for name, tensor in tensors.items() if _is_spoiled(tensor)}
        axes = {name: self._axis(batch, tensor) for name, tensor in spoiled.items()}
        for name, axis in axes.items():
            if axis is not None:
                bad = map_stored(spoiled[name].detach().movedim(axis, 0), lambda values: ~values.isfinite())
                for position in bad.unsqueeze(-1).any(tuple(range(1, bad.dim() + 1))).nonzero().flatten().tolist():
                    yield position, Flaw(name, _columns(bad[position]))
        unplaced = [name for name, axis in axes.items() if axis is None]
        for position, single in enumerate(self._singles(path) if unplaced else []):
            for name in unplaced:
                if name in single and _is_spoiled(own := single[name].to_dense()):
                    # The last axis is one of columns unless records are joined or stacked along it.
                    has_columns = own.ndim > 1 and own.shape[-1] == spoiled[name].shape[-1]
                    yield position, Flaw(name, _columns(~own.isfinite()) if has_columns else ())

    def coming_again(self, batch: Any, named: Mapping[int, RecordId]) -> list[int]:
        """A batch that is not stacked was collated anew for its trials, which has shown that already."""
        draw = self.deliveries[0].draw if self.deliveries else self.draw
        if draw is None or not self.stacked:
            return list(named)
        if self.id_key is None and self.deliveries:
            draw = dataclasses.replace(draw, keys=[record.value for record in named.values()])
        else:
            draw = draw.only(list(named))
        now, again = (rows.samples_in(rows.stacked_tensors(made)) for made in (batch, draw.collate()))
        return [position for position, sample in zip(named, again, strict=True) if _is_again(now[position], sample)]

    def _axis(self, batch: Any, tensor: Tensor) -> int | None:
        """The one that runs over the records, if that is beyond doubt."""
        if self.size is None or (self.draw and not self.stacked):
            return None
        axes = slicing.axes_of_length(tensor, self.size, (0,) if self.stacked else (0, 1))
        if len(axes) != 1 or not (self.stacked or list(self.slices(batch, []))):
            return None
        return axes[0]

    def _singles(self, path: str) -> list[dict[str, Tensor]]:
        """For each position, the tensors of a batch of that record alone."""
        if not self.draw:
            return []
        singles = _each_alone(self.draw)
        return [dict(tensors_in(singles[at], path)) for at in self._in_draw(self.draw, range(self.size or 0), singles)]

    def _in_draw(self, draw: Draw, positions: Sequence[int], singles: list[Any] | None = None) -> list[int]:
        """Positions follow the field of ids, and a collate_fn may have sorted the records or dropped some."""
        values = None if self.stacked or self.id_field is None else plain_ids(self.id_field)
        if values is None or self.id_key is None:
            return list(positions)
        places: dict[int | str, list[int]] = {}
        for at, single in enumerate(singles or _each_alone(draw)):
            for value in plain_ids(slicing.field_named(single, self.id_key)) or ():
                places.setdefault(value, []).append(at)
        found = [places[value].pop(0) for value in values]
        return [found[position] for position in positions]


def _stacks(loader: object) -> bool:
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None and loader.collate_fn is default_collate


def _is_again(sample: rows.Sample, again: rows.Sample) -> bool:
    """An augmentation may move a NaN about, but a finite record has to be the very same."""
    return rows.has_a_flaw(again) if rows.has_a_flaw(sample) else bool(rows.matches(sample, [again]))


def _each_alone(draw: Draw) -> list[Any]:
    """``None`` for a record that can't be collated alone, such as one that the collate_fn drops."""
    singles: list[Any] = [None] * len(draw.keys)
    for at in range(len(singles)):
        with contextlib.suppress(Exception):
            singles[at] = draw.only([at]).collate()
    return singles


def _is_spoiled(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.layout != torch.strided or tensor.is_nested:
        return False
    tensor = unexpanded(tensor)
    # A finite sum clears a tensor, and takes a tenth of the time.
    return not tensor.detach().sum().isfinite() and not tensor.isfinite().all()


def _columns(bad: Tensor) -> tuple[int, ...]:
    if bad.ndim == 0:
        return ()
    return tuple(bad.reshape(-1, bad.shape[-1]).any(0).nonzero().flatten()[:MOST_COLUMNS].tolist())
