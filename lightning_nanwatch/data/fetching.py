"""The indices that a sampler gave for a batch, and a way to fetch those samples again."""

import contextlib
import dataclasses
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_nanwatch.base.rng import RngState
from lightning_nanwatch.data.sample_id import LoaderName, SampleId, source_index


class Fetcher:
    """Makes further batches as a loader would. If that has workers, so has this, and the dataset here is not touched.

    Many datasets open their file at the first item. Opened in this process, later workers would share its offset.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self._request: list[Any] = [None]
        self._worker_loader: DataLoader | None = None

    def fetch(self, keys: Any) -> Any:
        """The global random state stays as it is."""
        loader, dataset = self.loader, self.loader.dataset
        with fork_rng():
            if loader.num_workers:
                self._request[0] = keys
                (batch,) = self._worker()
                return batch
            if loader.batch_sampler is None:
                return loader.collate_fn(dataset[keys])
            if fetch_many := getattr(dataset, "__getitems__", None):
                return loader.collate_fn(fetch_many(keys))
            return loader.collate_fn([dataset[key] for key in keys])

    def close(self) -> None:
        """End the worker, whose copy of the dataset is of this epoch."""
        self._worker_loader = None

    def _worker(self) -> DataLoader:
        if self._worker_loader is None:
            loader = self.loader
            is_batched = loader.batch_sampler is not None
            self._worker_loader = DataLoader(
                loader.dataset,
                batch_size=1 if is_batched else None,
                sampler=None if is_batched else self._request,
                batch_sampler=self._request if is_batched else None,
                collate_fn=loader.collate_fn,
                num_workers=1,
                persistent_workers=True,
                timeout=loader.timeout,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator(),
            )
        return self._worker_loader


@dataclass(frozen=True)
class BatchIndices:
    """What a sampler asked for to make one batch."""

    fetcher: Fetcher
    name: LoaderName
    keys: Any
    """One for each sample, in a list, an array or a tensor, as the dataset expects them."""

    @classmethod
    def of(cls, fetcher: Fetcher, name: LoaderName, drawn: Any) -> "BatchIndices | None":
        """``None`` if the sampler gave a single key: that item of the dataset is a batch of unknown samples."""
        if isinstance(drawn, Tensor | np.ndarray):
            return cls(fetcher, name, drawn[list(range(len(drawn)))]) if drawn.ndim == 1 else None
        if isinstance(drawn, list) or (fetcher.loader.batch_sampler is not None and isinstance(drawn, Sequence)):
            return cls(fetcher, name, list(drawn))  # a copy, since a sampler may fill the same list again
        return None

    def ids(self) -> list[SampleId] | None:
        """``None`` unless the keys are integers or strings."""
        values = plain_ids(self.keys)
        if values is None:
            return None
        dataset = self.fetcher.loader.dataset
        return [
            SampleId(self.name, key, source_index(dataset, key) if isinstance(key, int) else None) for key in values
        ]

    def only(self, positions: Sequence[int]) -> "BatchIndices":
        keys = [self.keys[at] for at in positions] if isinstance(self.keys, list) else self.keys[list(positions)]
        return dataclasses.replace(self, keys=keys)

    def collate(self) -> Any:
        """Fetch and collate these samples again."""
        return self.fetcher.fetch(self.keys)


def plain_ids(values: Any) -> list[int | str] | None:
    """Python's own integers and strings. ``None`` if there is anything else.

    >>> plain_ids(torch.tensor([[3], [4]])), plain_ids(np.array(["a"])), plain_ids([0.5])
    ([3, 4], ['a'], None)
    """
    if isinstance(values, Tensor | np.ndarray):
        values = (values[:, 0] if values.shape[1:] == (1,) else values).tolist()
    try:
        return [str(value) if isinstance(value, str) else int(operator.index(value)) for value in values]
    except TypeError:
        return None


@contextlib.contextmanager
def fork_rng(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch as they were, on the CPU and on ``device``."""
    before = RngState(*filter(None, [device]))
    try:
        yield
    finally:
        before.restore()
