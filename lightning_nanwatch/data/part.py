"""The records that one loader has put into a batch."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch.base.nesting import map_stored, tensors_in, unexpanded
from lightning_nanwatch.data import slicing
from lightning_nanwatch.data.draw import Draw, forked_randomness, plain_ids
from lightning_nanwatch.data.record_id import LoaderName, RecordId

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

    @classmethod
    def of(
        cls,
        batch: Any,
        loader: object,
        draw: Draw | str,
        *,
        name: LoaderName = None,
        place: tuple[Any, ...] = (),
        id_key: str | int | None = None,
        transformed: bool = False,
    ) -> "Part":
        """``draw`` may be the reason that there is none. ``transformed`` says that ``batch`` isn't as collated."""
        id_field = None if id_key is None else slicing.field_named(batch, id_key)
        if isinstance(id_field, list | tuple):
            id_field = list(id_field)
        elif not (isinstance(id_field, Tensor | np.ndarray) and id_field.ndim):
            id_field = None
        known, why = (None, f"{draw}; {_FIX}") if isinstance(draw, str) else (draw, "")
        # A subclass's own __iter__ may do anything to a batch, unless a tap has seen that it doesn't.
        as_collated = not transformed and (known or getattr(type(loader), "__iter__", None) is DataLoader.__iter__)
        stacked = bool(as_collated) and _stacks(loader)
        if id_field is not None:
            size: int | None = len(id_field)
        elif known:
            size = len(known.keys)
        else:
            size = slicing.leading_length(batch) if stacked else None
        if stacked and size != slicing.leading_length(batch):
            stacked = False
        return cls(name, place, size, known, why, stacked, id_key, id_field)

    def ids(self) -> list[RecordId] | str:
        """By position, or why they aren't known."""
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
        if self.draw:
            smaller = self.draw.only(self._in_draw(self.draw, kept))
            with forked_randomness():
                batch = smaller.collate()
            yield batch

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

    def coming_again(self, batch: Any, path: str, flaws: Mapping[int, Flaw | None]) -> list[int]:
        """A batch that is not stacked was collated anew for its trials, which has shown that already."""
        if self.draw is None or not self.stacked:
            return list(flaws)
        now, again = (dict(tensors_in(each, path)) for each in (batch, next(self.collated(list(flaws)))))

        def is_the_same(position: int, row: int) -> bool:
            pairs = [(now[name][position], again[name][row]) for name in now.keys() & again.keys()]
            return all(torch.allclose(one, other.to(one), 0, 0, equal_nan=True) for one, other in pairs)

        return [
            position
            for row, (position, flaw) in enumerate(flaws.items())
            if (_is_spoiled(again[flaw.field][row]) if flaw else is_the_same(position, row))
        ]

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


def _each_alone(draw: Draw) -> list[Any]:
    """``None`` for a record that can't be collated alone, such as one that the collate_fn drops."""
    singles: list[Any] = [None] * len(draw.keys)
    with forked_randomness():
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
