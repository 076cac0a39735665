"""Collect a logged step's readings, bring them to the host in one transfer, and reduce them over the ranks.

The collectives are the same on every rank, whatever has failed on any of them.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, islice
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.layer_statistics import Reading, Statistics
from lightning_nanwatch.numerics.norms import widest_float

Attempt = Callable[..., Any]
"""Calls a function with arguments. If that raises, it warns once and returns ``None``."""
UNKNOWN = math.inf
"""Stands for a number that a rank could not get. Unlike NaN, it survives every backend's maximum and sum."""
MOST_BYTES = 32 * 2**20
"""When more than this is waiting, as in a long accumulation, it does not wait for the end of the step."""


def collective_input(attempt: Attempt, make: Callable[[], Tensor], length: int, device: torch.device) -> Tensor:
    """This rank's vector for a collective. It has the ``length`` that all ranks expect, whatever ``make`` does."""
    dtype = widest_float(device)
    made = attempt(lambda: make().to(device, dtype).reshape(length))
    return torch.full((length,), UNKNOWN, dtype=dtype, device=device) if made is None else made


class Table(Protocol):
    """Its shapes are the same on every rank, and it is all zeros when empty."""

    maxima: np.ndarray
    totals: np.ndarray


class Readings:
    """Tables that all ranks fill, and the tensors that are still on their way into them."""

    def __init__(self, tables: Mapping[str, Table], ranks: Ranks, attempt: Attempt) -> None:
        self._tables, self._ranks, self._attempt = tables, ranks, attempt
        self._incomplete: set[str] = set()
        self._pending: list[tuple[Sequence[Tensor], Attempt, Callable[[list[Tensor]], None]]] = []
        self._pending_bytes = 0

    def attempt(self, *kinds: str) -> Attempt:
        """For work that fills these tables, or all if none is named. If it fails, they are incomplete."""

        def noting_failure(work: Callable[..., Any], *args: Any) -> Any:
            try:
                return work(*args)
            except Exception:
                self._incomplete.update(kinds or self._tables)
                raise

        return functools.partial(self._attempt, noting_failure)

    def send(self, tensors: Sequence[Tensor], attempt: Attempt, receive: Callable[[list[Tensor]], None]) -> None:
        """``receive`` will be attempted with the tensors on the host. They must not change before that."""
        self._pending.append((tensors, attempt, receive))
        self._pending_bytes += sum(tensor.nbytes for tensor in tensors)
        if self._pending_bytes > MOST_BYTES:
            self.attempt()(self.transfer)

    def send_layers(self, readings: Sequence[tuple[int, Reading]], kind: str, into: Statistics) -> None:
        """``readings`` come with the indices of their layers. Several layers may share one."""
        distinct = {id(reading): reading for _, reading in readings}

        def receive(tensors: list[Tensor]) -> None:
            rest = iter(tensors)
            on_host = {key: old.completed(list(islice(rest, len(old.tensors)))) for key, old in distinct.items()}
            into.update([(layer, on_host[id(reading)]) for layer, reading in readings])

        if readings:
            tensors = [tensor for reading in distinct.values() for tensor in reading.tensors]
            self.send(tensors, self.attempt(kind), receive)

    def transfer(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        on_host = iter(to_host([tensor for tensors, _, _ in pending for tensor in tensors]))
        for tensors, attempt, receive in pending:
            attempt(receive, list(islice(on_host, len(tensors))))

    def reduce(self, use: Callable[[], None]) -> None:
        """Call ``use`` while the tables hold all ranks' readings, and then empty them. It takes two collectives.

        A table that is incomplete on any rank is empty by then, since its numbers would be false.
        """
        self.attempt()(self.transfer)
        reduced = []
        if self._ranks.size > 1:
            reduced = [self._joined([table.maxima for table in self._tables.values()])]
            reduced += [self._joined([table.totals for table in self._tables.values()])]
            dist.all_reduce(reduced[0], dist.ReduceOp.MAX)
            dist.all_reduce(reduced[1])
        self._attempt(self._use, reduced, use)
        self._incomplete.clear()
        self._empty(set(self._tables))

    def _joined(self, arrays: list[np.ndarray]) -> Tensor:
        """One vector, which begins with a flag for each table that is incomplete."""

        def join() -> Tensor:
            flags = [float(kind in self._incomplete) for kind in self._tables]
            return torch.from_numpy(np.concatenate([flags, *(array.ravel() for array in arrays)]))

        length = len(arrays) + sum(array.size for array in arrays)
        return collective_input(self._attempt, join, length, self._ranks.device)

    def _use(self, reduced: list[Tensor], use: Callable[[], None]) -> None:
        if reduced:
            maxima, totals = (vector.numpy() for vector in to_host(reduced))
            tables, count = self._tables.values(), len(self._tables)
            self._incomplete = set(compress(self._tables, maxima[:count] + totals[:count]))
            _unpack(maxima[count:], [table.maxima for table in tables])
            _unpack(totals[count:], [table.totals for table in tables])
        self._empty(self._incomplete)
        use()

    def _empty(self, kinds: set[str]) -> None:
        for kind in kinds & self._tables.keys():
            self._tables[kind].maxima.fill(0)
            self._tables[kind].totals.fill(0)


def _unpack(joined: np.ndarray, arrays: list[np.ndarray]) -> None:
    for array in arrays:
        array[...] = joined[: array.size].reshape(array.shape)
        joined = joined[array.size :]
