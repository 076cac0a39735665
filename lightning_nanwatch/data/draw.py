"""What a sampler asked for to make one batch, with which its records can be fetched again."""

import contextlib
import dataclasses
import operator
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lightning_nanwatch.data.record_id import LoaderName, RecordId, look_underneath
from lightning_nanwatch.diagnosis.randomness import Randomness


@dataclass(frozen=True)
class Draw:
    loader: DataLoader
    name: LoaderName
    keys: Any
    """One for each record, in a list, an array or a tensor, as the dataset expects them."""
    left_out: tuple[RecordId, ...] = ()

    @classmethod
    def of(cls, loader: DataLoader, name: LoaderName, drawn: Any) -> "Draw | None":
        """``None`` if the sampler gave a single key: that item of the dataset is a batch of unknown records."""
        if isinstance(drawn, Tensor | np.ndarray):
            return cls(loader, name, drawn[list(range(len(drawn)))]) if drawn.ndim == 1 else None
        if isinstance(drawn, list) or (loader.batch_sampler is not None and isinstance(drawn, Sequence)):
            return cls(loader, name, list(drawn))  # a copy, since a sampler may fill the same list again
        return None

    def ids(self) -> list[RecordId] | None:
        """``None`` unless the keys are integers or strings."""
        values = plain_ids(self.keys)
        return None if values is None else [self._id(value) for value in values]

    def only(self, positions: Sequence[int]) -> "Draw":
        keys = [self.keys[at] for at in positions] if isinstance(self.keys, list) else self.keys[list(positions)]
        return dataclasses.replace(self, keys=keys)

    def less_banned(self, banned: Collection[RecordId]) -> "Draw":
        values = plain_ids(self.keys) or []
        is_banned = [RecordId(self.name, value) in banned for value in values]
        if not any(is_banned):
            return self
        kept = [at for at, gone in enumerate(is_banned) if not gone]
        # Ranks must make equally many steps, so the batch has to stay. And batch norm raises on a batch of one.
        if len(kept) < 2:
            return self
        left_out = tuple(self._id(value) for value, gone in zip(values, is_banned, strict=True) if gone)
        return dataclasses.replace(self.only(kept), left_out=left_out)

    def collate(self) -> Any:
        """The batch, made as torch's fetcher makes it. It draws random numbers if the dataset does."""
        dataset = self.loader.dataset
        if self.loader.batch_sampler is None:
            return self.loader.collate_fn(dataset[self.keys])
        if fetch_many := getattr(dataset, "__getitems__", None):
            return self.loader.collate_fn(fetch_many(self.keys))
        return self.loader.collate_fn([dataset[key] for key in self.keys])

    def _id(self, value: int | str) -> RecordId:
        underneath = look_underneath(self.loader.dataset, value) if isinstance(value, int) else None
        return RecordId(self.name, value, underneath)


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
def forked_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch as they were, on the CPU and on ``device``."""
    before = Randomness(*filter(None, [device]))
    try:
        yield
    finally:
        before.restore()
