"""Tell which records are in the batch that a hand-written loop passes, which it may have moved or repacked."""

from collections.abc import Collection
from operator import is_
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.contents import Contents
from lightning_nanwatch.data.draw import Draw
from lightning_nanwatch.data.part import Part
from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.data.slicing import leading_length
from lightning_nanwatch.data.tap import Tap
from lightning_nanwatch.integrations.plain.recipe import is_fabrics

_NOT_GIVEN = "LoopWatch was not given the loop's dataloader="
_NOT_RECOGNISED = (
    "the batch is not the one that the dataloader gave last; pass it as it comes, and change it in loss_fn"
)


class Batches:
    def __init__(
        self, dataloader: Any, patches: Patches, id_key: str | int | None, banned: Collection[RecordId] | None
    ) -> None:
        self._is_moved = is_fabrics(dataloader)
        self._loader = vars(dataloader)["_dataloader"] if self._is_moved else dataloader
        if not isinstance(self._loader, DataLoader | None):
            raise ValueError(f"dataloader must be a torch DataLoader or None, but is a {type(dataloader).__name__}")
        self._id_key, self._tap = id_key, None
        if self._loader is not None and not isinstance(self._loader.dataset, IterableDataset):
            self._tap = Tap(self._loader, None, banned if id_key is None else None)
            self._tap.stay_on(patches)

    @property
    def in_an_epoch(self) -> int | None:
        return len(self._tap) if self._tap is not None else None

    def contents(self, batch: Any) -> Contents:
        draw = self._draw(batch)
        return Contents((Part.of(batch, self._loader, draw, id_key=self._id_key),))

    def _draw(self, batch: Any) -> Draw | str:
        if self._tap is None:
            return _NOT_GIVEN if self._loader is None else "an iterable dataset has no indices"
        waiting, own = self._tap.waiting, [each for _, each in tensors_in(batch)]
        for delivered in reversed(waiting):
            theirs = [each for _, each in tensors_in(delivered)]
            is_alike = isinstance(batch, list | tuple) == isinstance(delivered, list | tuple)
            if delivered is batch or is_alike and len(own) == len(theirs) > 0 and all(map(is_, own, theirs)):
                return self._tap.claim(delivered)
        # A loop that fetches ahead has several waiting. Any other has only moved or converted the one.
        if len(waiting) == 1:
            has_its_rows = self._loader.collate_fn is default_collate and leading_length(batch) == leading_length(
                waiting[0]
            )
            draw = self._tap.claim(waiting[0])
            return draw if self._is_moved or has_its_rows else _NOT_RECOGNISED
        return _NOT_RECOGNISED
