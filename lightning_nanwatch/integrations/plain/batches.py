"""Tell which samples are in the batch that a hand-written loop passes, which it may have moved or repacked."""

from operator import is_
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.batch_samples import BatchSamples, LoaderBatch
from lightning_nanwatch.data.fingerprints import LoadedBatch
from lightning_nanwatch.data.loader_tap import LoaderTap
from lightning_nanwatch.integrations.plain.loop_arguments import is_accelerates, is_fabrics

_NOT_GIVEN = "LoopWatch was not given the loop's dataloader="
_NOT_RECOGNISED = (
    "the batch is not the one that the dataloader gave last; pass it as it comes, and change it in loss_fn"
)
_DISPATCHED = "accelerate deals out the batches of one process, as it does for an iterable dataset"


class Batches:
    def __init__(self, dataloader: Any, patches: Patches, id_key: str | int | None, why_none: str = _NOT_GIVEN) -> None:
        self._is_moved, self._why_none = is_fabrics(dataloader), why_none
        self._loader = vars(dataloader)["_dataloader"] if self._is_moved else dataloader
        self._prepared: Any = None
        if type(dataloader).__name__ == "DataLoaderDispatcher":
            self._loader, self._why_none = None, _DISPATCHED
        elif is_accelerates(dataloader):
            self._loader, self._prepared = dataloader.base_dataloader, dataloader
        self._first_turn: list[LoadedBatch] = []
        """What was waiting when an optimizer first had the present batch."""
        self._was_at_the_end = False
        if not isinstance(self._loader, DataLoader | None):
            raise ValueError(f"dataloader must be a torch DataLoader or None, but is a {type(dataloader).__name__}")
        self._id_key, self._tap = id_key, None
        if self._loader is not None and not isinstance(self._loader.dataset, IterableDataset):
            self._tap = LoaderTap(self._loader, None)
            self._tap.install(patches)

    @property
    def in_an_epoch(self) -> int | None:
        return len(self._tap) if self._tap is not None else None

    def samples(self, batch: Any) -> BatchSamples:
        delivery, earlier = self._delivery(batch)
        return BatchSamples((LoaderBatch.of(batch, self._loader, delivery, id_key=self._id_key, earlier=earlier),))

    def begin_turn(self) -> bool:
        """For optimizers that take turns. Whether the loader has given a new batch; if not, the last waits again."""
        if self._tap is None:
            return True
        waiting, is_at_the_end = self._tap.waiting, getattr(self._prepared, "end_of_dataloader", False)
        has_fetched = bool(waiting) and not (self._first_turn and waiting[-1] is self._first_turn[-1])
        is_new = has_fetched or is_at_the_end and not self._was_at_the_end or not self._first_turn
        if is_new:
            self._first_turn, self._was_at_the_end = list(waiting), is_at_the_end
        else:
            waiting.clear()
            waiting.extend(self._first_turn)
        return is_new

    def _delivery(self, batch: Any) -> tuple[LoadedBatch | str, list[LoadedBatch]]:
        """The most likely one, and any others that the batch may come of."""
        if self._tap is None:
            return self._why_none if self._loader is None else "an iterable dataset has no indices", []
        waiting = list(reversed(self._tap.waiting))
        for delivery in waiting:
            if delivery.batch is batch or _is_repacked(batch, delivery.batch):
                return self._tap.claim(delivery.batch), []
        # A loop that fetches ahead, or skips batches, has several waiting. Stacked rows are found by their values.
        if waiting and waiting[0].tensors and self._id_key is None:
            return (self._tap.claim(waiting[0].batch), []) if len(waiting) == 1 else (waiting[0], waiting[1:])
        if self._prepared is not None:  # it moves each batch, and is one ahead until its last
            ahead = 0 if self._prepared.end_of_dataloader else 1
            is_it = ahead < len(waiting) and _has_the_same_shapes(batch, waiting[ahead].batch)
            return self._tap.claim(waiting[ahead].batch) if is_it else _NOT_RECOGNISED, []
        if len(waiting) == 1:
            only = self._tap.claim(waiting[0].batch)
            return only if self._is_moved and _has_the_same_shapes(batch, waiting[0].batch) else _NOT_RECOGNISED, []
        return _NOT_RECOGNISED, []


def _has_the_same_shapes(batch: Any, delivered: Any) -> bool:
    own, theirs = (
        [(path, tensor.is_nested or tensor.shape) for path, tensor in tensors_in(value)] for value in (batch, delivered)
    )
    return own == theirs


def _is_repacked(batch: Any, delivered: Any) -> bool:
    """Whether it holds the very same tensors, as ``(x, y)`` does after ``for x, y in loader``."""
    own, theirs = ([tensor for _, tensor in tensors_in(value)] for value in (batch, delivered))
    is_alike = isinstance(batch, list | tuple) == isinstance(delivered, list | tuple)
    return is_alike and len(own) == len(theirs) > 0 and all(map(is_, own, theirs))
