"""Who last wrote each tensor of a traced replay, and the origins of its non-finite elements.

Which birth each non-finite element descends from.

No operator's data flow is written down here. To learn which inputs an output element depends on, the operator is
run again with the non-finite elements of all origins but one replaced by a harmless number.
"""

import dataclasses
import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.operator_call import Call, cut
from lightning_nanwatch.numerics.value_range import Piece, non_finite, real_values, worst_of

HARMLESS = 0.5  # inside the domain of log, sqrt, acos, atanh and logit
_ALSO_HARMLESS = 1.5  # for acosh, and for log(x - 0.5)
BORN = -1
"""The label of an element that no input accounts for."""

Labels = int | Tensor
"""The origin of a tensor's non-finite elements: one for all, or one each. Labels of finite ones mean nothing."""


@dataclass(frozen=True)
class Taint:
    """The non-finite elements of one argument."""

    position: int
    labels: Labels
    origins: frozenset[int]
    total: bool
    """Whether the argument has no finite element."""

    def cut(self, shape: torch.Size, piece: Piece) -> "Taint":
        """To go with ``Call.cut``."""
        return dataclasses.replace(self, labels=cut(self.labels, shape, piece))


def origins_in(labels: Labels, values: Tensor) -> frozenset[int]:
    if isinstance(labels, int):
        return frozenset({labels})
    return frozenset(labels[non_finite(values)].unique().tolist())


class Experiments:
    """The runs of one operator that tell its inputs' origins apart. They are shared by all its results."""

    def __init__(self, call: Call, taints: list[Taint], origins: list[int]) -> None:
        """Where several origins would each spoil an element, the first in ``origins`` is blamed."""
        self._call, self._taints, self._origins = call, {taint.position: taint for taint in taints}, origins
        self._spoiled: dict[tuple[int | None, float], list[Tensor | None]] = {}

    def labels(self, position: int, values: Tensor) -> Labels:
        """The labels of result ``position``, whose real values are ``values``."""
        if not self._origins:
            return BORN
        if len(pieces := self._call.pieces(values.shape)) > 1:
            return self._labels_by_pieces(position, values, pieces)
        return self._labels_at_once(position, values)

    def _labels_by_pieces(self, position: int, values: Tensor, pieces: list[Piece]) -> Labels:
        """An experiment copies the operands and the result, which for an embedding's gradient is too much memory."""
        labels: Labels | None = None
        for piece in (piece for piece in pieces if worst_of(values[piece])):
            taints = [taint.cut(values.shape, piece) for taint in self._taints.values()]
            experiments = Experiments(self._call.cut(values.shape, piece), taints, self._origins)
            own = experiments.labels(position, values[piece])
            if labels is None:
                labels = own if isinstance(own, int) else BORN
            if isinstance(labels, int) and (isinstance(own, Tensor) or own != labels):
                labels = torch.full(values.shape, labels, dtype=torch.int32, device=values.device)
            if isinstance(labels, Tensor):
                labels[piece] = own
        return BORN if labels is None else labels

    def _labels_at_once(self, position: int, values: Tensor) -> Labels:
        born = None
        if not any(taint.total for taint in self._taints.values()):
            born = self._spoiled_by(None, position, values)
            if born is not None and born.any():
                again = self._spoiled_by(None, position, values, _ALSO_HARMLESS)
                born = born & non_finite(values) & (True if again is None else again)
            born = born if born is not None and born.any() else None
        if born is None and len(self._origins) == 1:
            return self._origins[0]
        labels = torch.full(values.shape, self._origins[-1], dtype=torch.int32, device=values.device)
        for origin in reversed(self._origins[:-1]):
            spoiled = self._spoiled_by(origin, position, values)
            labels[... if spoiled is None else spoiled] = origin
        return labels if born is None else labels.masked_fill_(born, BORN)

    def _spoiled_by(self, origin: int | None, position: int, like: Tensor, fill: float = HARMLESS) -> Tensor | None:
        if (origin, fill) not in self._spoiled:
            results = self._call.repeat(lambda index, leaf: self._healed(index, leaf, origin, fill))
            values = [real_values(result) for result in results or ()]
            self._spoiled[origin, fill] = [None if each is None else non_finite(each) for each in values]
        masks = self._spoiled[origin, fill]
        mask = masks[position] if masks else None
        return mask if mask is not None and mask.shape == like.shape else None

    def _healed(self, position: int, leaf: object, spared: int | None, fill: float) -> object:
        taint = self._taints.get(position)
        if taint is None or taint.origins == {spared}:
            return leaf
        if not isinstance(leaf, Tensor):
            return fill
        stored = leaf if spared in taint.origins else unexpanded(leaf)
        healed = stored.clone()
        values = real_values(healed)
        assert values is not None
        if spared in taint.origins:
            values.masked_fill_(non_finite(values) & (taint.labels != spared), fill)
        else:
            values.nan_to_num_(fill, fill, fill)
        return healed if stored is leaf else healed.expand(leaf.shape)


def is_infinite_constant(call: Call) -> bool:
    return any(map(math.isinf, call.scalars))


@dataclass
class _Entry:
    maker: Value
    whole: bool
    """Whether ``maker.span`` describes all of the storage."""
    labels: Labels | None = None


class Provenance:
    """Entries belong to storages, so that every view of a tensor shares them, and they die with the storage."""

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()

    def maker(self, values: Tensor) -> Value | None:
        entry = self._entries.get(values.untyped_storage())
        return entry.maker if entry else None

    def is_as_made(self, values: Tensor) -> bool:
        """Whether these are exactly the elements that their maker's span describes."""
        entry = self._entries.get(values.untyped_storage())
        return entry is not None and entry.whole and _is_whole(values)

    def labels(self, values: Tensor) -> Labels | None:
        entry = self._entries.get(values.untyped_storage())
        if entry is None or not isinstance(entry.labels, Tensor):
            return entry.labels if entry else None
        if len(entry.labels) != _capacity(values):  # resized, or read as another dtype
            return int(entry.labels.max())
        return _view(entry.labels, values)

    def write(self, values: Tensor, maker: Value, labels: Labels | None, *, measured: bool = True) -> None:
        storage, whole = values.untyped_storage(), _is_whole(values)
        old = None if whole or storage not in self._entries else self._entries[storage].labels
        if labels is None:
            labels = old
        elif isinstance(labels, Tensor) or isinstance(old, Tensor) or old not in (None, labels):
            if not isinstance(old, Tensor) or len(old) != _capacity(values):
                start = old if isinstance(old, int) else int(torch.as_tensor(labels).max())
                old = torch.full((_capacity(values),), start, dtype=torch.int32, device=values.device)
            index = tuple(slice(None) if stride else slice(1) for stride in values.stride())  # expanded dimensions
            _view(old, values)[index] = labels[index] if isinstance(labels, Tensor) else labels
            labels = old
        self._entries[storage] = _Entry(maker, whole and measured, labels)


def _capacity(values: Tensor) -> int:
    return values.untyped_storage().nbytes() // values.element_size()


def _is_whole(values: Tensor) -> bool:
    return values.numel() == _capacity(values) and (values.is_contiguous() or 0 not in values.stride())


def _view(labels: Tensor, values: Tensor) -> Tensor:
    return labels.as_strided(values.shape, values.stride(), values.storage_offset())
