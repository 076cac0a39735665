"""Fetch the micro-batches of a Trainer's step: which samples they hold, and those that are left of them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.huggingface import internals
from lightning_nanwatch.integrations.huggingface.loop import HfLoop
from lightning_nanwatch.integrations.huggingface.patch_table import wrap
from lightning_nanwatch.integrations.plain.batches import Batches
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch

_IGNORED = -100


class LoaderSamples:
    """Of one of the Trainer's loaders."""

    def __init__(self, loader: Any, patches: Patches, id_key: str | int | None, reporter: Reporter, size: int) -> None:
        known = loader if isinstance(loader, DataLoader) else None
        self._batches = Batches(known, patches, id_key, "the batches do not come from a DataLoader")
        self._reporter, self._size = reporter, size

    def of(self, batch: Any) -> BatchSamples | None:
        """Of the one that it gave last."""
        samples = self._reporter.attempt("telling a batch's samples", self._batches.samples, batch)
        if samples is None or samples.size == self._size or samples.parts[0].indices or samples.ids() is not None:
            return samples
        # A preference pair is two rows, and a packed row several texts.
        return BatchSamples.unknown(samples.why_unknown or "")


class TrainingBatches:
    def __init__(self, loop: HfLoop, guard: Guard, loader: Any, patches: Patches, id_key: str | int | None) -> None:
        self.epoch = 0
        self._loop, self._guard, self._patches, self._id_key = loop, guard, patches, id_key
        self._samples = self._of_a_whole_epoch = self._tap(loader)
        self._batch_idx = self._length = 0
        self._waiting: list[tuple[Any, MicroBatch]] = []
        """Each after what the Trainer was given in its place."""
        wrap(patches, loop.trainer, "trainer._run_epoch", self._run_epoch)
        wrap(patches, loop.trainer, "trainer.get_resumed_dataloader", self._resumed_loader)
        if not internals.overriders(loop.trainer, "get_batch_samples"):  # which may make any batches of any others
            wrap(patches, loop.trainer, "trainer.get_batch_samples", self._fetch)

    def take(self, inputs: Any) -> tuple[BatchPosition, MicroBatch]:
        """For what the Trainer hands to ``training_step``."""
        position = self._position(self._batch_idx)
        self._batch_idx += 1
        if self._waiting and self._waiting[0][0] is inputs:
            return position, self._waiting.pop(0)[1]
        return position, MicroBatch(inputs, BatchSamples.unknown("the Trainer has its own get_batch_samples"))

    def _tap(self, loader: Any) -> LoaderSamples:
        size = internals.batch_size(self._loop.trainer)
        return LoaderSamples(loader, self._patches, self._id_key, self._guard.reporter, size)

    def _position(self, batch_idx: int) -> BatchPosition:
        step, ready = self._loop.trainer.state.global_step, batch_idx + 1
        return BatchPosition("train", step, self.epoch, batch_idx, 0, ready, ready == self._length)

    def _run_epoch(self, run: Callable[..., None], **arguments: Any) -> None:
        self.epoch, self._length, self._batch_idx = arguments["epoch"], arguments["steps_in_epoch"], 0
        self._samples = self._of_a_whole_epoch
        run(**arguments)

    def _resumed_loader(self, make: Callable[..., Any], dataloader: Any, num_batches: int) -> Any:
        loader = make(dataloader, num_batches)
        self._samples, self._batch_idx = self._tap(loader), num_batches
        return loader

    def _fetch(self, fetch: Callable[..., Any], iterator: Iterator[Any], count: int, device: torch.device) -> Any:
        fetched = [MicroBatch(batch, self._samples.of(batch)) for batch in itertools.islice(iterator, count)]
        kept = []
        for at, micro_batch in enumerate(fetched):
            self._loop.is_accumulating = at + 1 < len(fetched)
            position = self._position(self._batch_idx + at)
            kept.append(self._guard.hooks.pass_through("filter_batch", micro_batch, position))
        shown = as_counted(kept)
        self._waiting = list(zip(shown, kept, strict=True))
        return fetch(iter(shown), count, device)


def as_counted(micro_batches: Sequence[MicroBatch]) -> list[Any]:
    """For the Trainer to count tokens in. One that only holds a place has none."""
    return [_without_labels(own.batch) if own.is_placeholder else own.batch for own in micro_batches]


def _without_labels(batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        return batch
    names = [name for name in ("labels", "shift_labels") if isinstance(batch.get(name), Tensor)]
    return {**batch, **{name: torch.full_like(batch[name], _IGNORED) for name in names}}
