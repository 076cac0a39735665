"""Observe which indices a DataLoader turns into which batch, without changing the loader or its sampler.

The private names of torch that this needs, all of a loader's iterator:

- ``_BaseDataLoaderIter.__init__`` is replaced for the length of one ``iter(loader)``. An iterator with workers draws
  its first indices before its constructor returns.
- ``_next_index`` gives the indices of a batch, and ``_next_data`` the batch. Both run in the main process.
- ``_send_idx`` numbers the tasks of the workers, and ``_task_info`` holds those that have not been delivered.
- ``DataLoader._iterator`` is the iterator that persistent workers keep from one epoch to the next, and
  ``DataLoader._get_iterator`` makes one.
"""

import contextlib
import operator
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, dataloader, default_collate

from lightning_nanwatch.base import errors, torch_internals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.fetching import BatchIndices, Fetcher
from lightning_nanwatch.data.fingerprints import LoadedBatch, stacked_tensors
from lightning_nanwatch.data.sample_id import LoaderName

_MOST_UNCLAIMED = 4
"""How many batches a loop may fetch ahead of the one that it asks about."""
_WHOLE_BATCHES = "the loader has batch_size=None, so an item of its dataset is a whole batch"
_CLASS_LOCK = threading.RLock()


class LoaderTap:
    """Iterate over this in place of a loader whose dataset has indices. Other users of the loader notice nothing.

    A batch is recognised by its identity, so a subclass that skips or reorders batches can't cause a wrong name.
    """

    def __init__(self, loader: DataLoader, name: LoaderName) -> None:
        self._loader = loader
        self._name = _name_on_this_rank(loader, name)
        self._fetcher = Fetcher(loader)
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.waiting: deque[LoadedBatch] = deque(maxlen=_MOST_UNCLAIMED)
        """The batches that have been delivered and not claimed, the oldest first."""
        self._why_unknown = (
            f"{type(loader).__name__} doesn't hand on the batches of torch's iterator as they are, "
            "or began to fetch before it was watched"
        )

    def claim(self, batch: Any) -> LoadedBatch | str:
        """What was drawn for this batch, or why that isn't known. It can be asked once."""
        for age, loaded in enumerate(reversed(self.waiting)):
            if loaded.batch is batch:
                for _ in range(len(self.waiting) - age):
                    self.waiting.popleft()
                return loaded if loaded.indices else _WHOLE_BATCHES
        return self._why_unknown

    def adopt(self, iterator: Any) -> None:
        """Observe one of the loader's iterators from now on."""
        with self._never_raising():
            if isinstance(iterator, dataloader._BaseDataLoaderIter) and iterator not in self._iterators:
                self._attach(iterator)

    def install(self, patches: Patches) -> None:
        """For a loop that iterates over the loader itself."""

        def get_iterator(original: Callable[[], Any]) -> Any:
            self.waiting.clear()
            self._fetcher.close()
            with self._adopting():
                return original()

        patches.callback(self.close)
        patches.wrap(self._loader, "_get_iterator", get_iterator)
        self.adopt(getattr(self._loader, "_iterator", None))

    def close(self) -> None:
        for iterator in self._iterators:
            vars(iterator).pop("_next_index", None)
            vars(iterator).pop("_next_data", None)
        self._iterators.clear()
        self.waiting.clear()
        self._fetcher.close()

    def __iter__(self) -> Iterator[Any]:
        self._fetcher.close()
        self.adopt(getattr(self._loader, "_iterator", None))
        with self._adopting():
            iterator = iter(self._loader)
        return iterator if self._iterators and iterator in list(self._iterators) else self._started_late(iterator)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the bare loader."""
        return operator.getitem, ([self._loader], 0)

    def _started_late(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """A subclass whose ``__iter__`` is a generator makes torch's iterator when its first batch is asked for."""
        try:
            with self._adopting():
                first = [next(iterator)]
            yield first.pop()
            while True:  # not ``yield from``, which would start an iterator over if its ``__iter__`` does that
                yield next(iterator)
        except StopIteration:
            return

    @contextlib.contextmanager
    def _adopting(self) -> Iterator[None]:
        with _CLASS_LOCK, contextlib.ExitStack() as stack:
            with self._never_raising():
                base: Any = dataloader._BaseDataLoaderIter
                construct = base.__init__

                def construct_and_adopt(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
                    construct(iterator, loader, *args, **kwargs)
                    if loader is self._loader:
                        self.adopt(iterator)

                stack.callback(setattr, base, "__init__", construct)
                base.__init__ = construct_and_adopt
            yield

    def _attach(self, real_iterator: Any) -> None:
        # An iterator stops its workers when it is freed, which a reference cycle would put off.
        iterator = weakref.ref(real_iterator)
        next_index, next_data = type(real_iterator)._next_index, type(real_iterator)._next_data
        has_workers = self._loader.num_workers > 0
        is_stacked = self._loader.batch_sampler is not None and self._loader.collate_fn is default_collate
        pending: dict[int, BatchIndices | None] = {}

        def watched_next_index() -> Any:
            this: Any = iterator()
            drawn = next_index(this)
            try:
                task = this._send_idx if has_workers else 0
                while pending and next(reversed(pending)) >= task:  # from before a reset
                    pending.popitem()
                pending[task] = BatchIndices.of(self._fetcher, self._name, drawn)
            except Exception as error:
                self._failed(error)
            return drawn

        def watched_next_data() -> Any:
            this: Any = iterator()
            batch = next_data(this)
            try:
                done = list(map(pending.pop, pending.keys() - (this._task_info if has_workers else ())))
                if len(done) == 1:
                    tensors = stacked_tensors(batch) if is_stacked else []
                    self.waiting.append(LoadedBatch(batch, done[0], tensors, torch_internals.versions(tensors)))
            except Exception as error:
                self._failed(error)
            return batch

        self._iterators.add(real_iterator)
        vars(real_iterator).update(_next_index=watched_next_index, _next_data=watched_next_data)

    @contextlib.contextmanager
    def _never_raising(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        self._why_unknown = f"the loader's sampler could not be observed ({errors.describe(error)})"


def _name_on_this_rank(loader: DataLoader, name: LoaderName) -> LoaderName:
    """Without a ``DistributedSampler`` or accelerate's like, each rank may number a shard of its own from 0."""
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
    batch_samplers = loader.batch_sampler, getattr(loader.batch_sampler, "batch_sampler", None)
    is_accelerates = any(type(sampler).__name__ == "BatchSamplerShard" for sampler in batch_samplers)
    if not has_peers or is_accelerates or any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        return name
    return f"rank {dist.get_rank()}" if name is None else f"{name}, rank {dist.get_rank()}"
