"""Tables of readings that all ranks fill, and which of them some rank has failed to fill.

Hold a logged step's small tensors on their devices, and bring all of them to the host at once.

Reduce the loggers' numbers over the ranks, by collectives that no rank's failure can change.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.layer_statistics import Reading
from lightning_nanwatch.numerics.norms import widest_float

Attempt = Callable[..., Any]
"""Calls a function with arguments. If that raises, it warns once and returns ``None``."""

UNKNOWN = math.inf
"""Stands for a number that a rank could not get. Unlike NaN, it survives every backend's maximum and sum."""


def contribution(attempt: Attempt, make: Callable[[], Tensor], length: int, device: torch.device) -> Tensor:
    """This rank's vector for a collective. It has the ``length`` that all ranks expect, whatever ``make`` does."""
    dtype = widest_float(device)
    made = attempt(lambda: make().to(device, dtype).reshape(length))
    return torch.full((length,), UNKNOWN, dtype=dtype, device=device) if made is None else made


MOST_BYTES = 32 * 2**20
"""When more than this is waiting, as in a long accumulation, it does not wait for the end of the step."""


class BatchedHostTransfer:
    def __init__(self) -> None:
        self._parcels: list[tuple[Sequence[Tensor], Attempt, Callable[[list[Tensor]], None]]] = []
        self._bytes = 0

    def send(self, tensors: Sequence[Tensor], attempt: Attempt, receive: Callable[[list[Tensor]], None]) -> None:
        """``receive`` will be attempted with the tensors on the host. They must not change before that."""
        self._parcels.append((tensors, attempt, receive))
        self._bytes += sum(each.nbytes for each in tensors)
        if self._bytes > MOST_BYTES:
            self.deliver()

    def send_readings(
        self, readings: Sequence[tuple[int, Reading]], attempt: Attempt, receive: Callable[..., None]
    ) -> None:
        distinct = {id(reading): reading for _, reading in readings}

        def unpack(tensors: list[Tensor]) -> None:
            rest = iter(tensors)
            arrived = {key: each.arrived(list(islice(rest, len(each.tensors)))) for key, each in distinct.items()}
            receive([(layer, arrived[id(reading)]) for layer, reading in readings])

        if readings:
            self.send([tensor for each in distinct.values() for tensor in each.tensors], attempt, unpack)

    def deliver(self) -> None:
        parcels, self._parcels, self._bytes = self._parcels, [], 0
        arrived = iter(to_host([tensor for tensors, _, _ in parcels for tensor in tensors]))
        for tensors, attempt, receive in parcels:
            attempt(receive, list(islice(arrived, len(tensors))))


class Table(Protocol):
    """Its shapes are the same on every rank, and it is all zeros when empty."""

    maxima: np.ndarray
    totals: np.ndarray


class Readings:
    def __init__(self, tables: Mapping[str, Table], ranks: Ranks, attempt: Attempt) -> None:
        self._tables, self._ranks, self._attempt = tables, ranks, attempt
        self._lost: set[str] = set()
        self.courier = BatchedHostTransfer()
        """For readings that are still on a device."""

    def attempt(self, *kinds: str) -> Attempt:
        """For work that fills these tables, or all if none is named. If it fails, they are incomplete."""

        def noting_losses(work: Callable[..., Any], *args: Any) -> Any:
            try:
                return work(*args)
            except Exception:
                self._lost.update(kinds or self._tables)
                raise

        return lambda work, *args: self._attempt(noting_losses, work, *args)

    def pool(self, use: Callable[[], None]) -> None:
        """Call ``use`` while the tables hold all ranks' readings, and then empty them. It takes two collectives.

        A table that is incomplete on any rank is empty by then, since its numbers would be false.
        """
        self.attempt()(self.courier.deliver)
        pooled = self._reduce() if self._ranks.size > 1 else None
        self._attempt(self._use, pooled, use)
        self._lost.clear()
        self._attempt(self._empty, set(self._tables))

    def _reduce(self) -> tuple[Tensor, Tensor]:
        """The maxima, and the totals. Each vector begins with a flag for each table that is incomplete."""
        tables = self._tables.values()
        maxima, totals = self._joined([each.maxima for each in tables]), self._joined([each.totals for each in tables])
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
        dist.all_reduce(totals)
        return maxima, totals

    def _joined(self, parts: list[np.ndarray]) -> Tensor:
        def join() -> Tensor:
            flags = [float(kind in self._lost) for kind in self._tables]
            return torch.from_numpy(np.concatenate([flags, *(each.ravel() for each in parts)]))

        length = len(parts) + sum(each.size for each in parts)
        return contribution(self._attempt, join, length, self._ranks.device)

    def _use(self, pooled: tuple[Tensor, Tensor] | None, use: Callable[[], None]) -> None:
        if pooled is not None:
            maxima, totals = (each.numpy() for each in to_host(pooled))
            tables, count = self._tables.values(), len(self._tables)
            flags = (maxima[:count] + totals[:count]).tolist()
            self._lost = {kind for kind, flag in zip(self._tables, flags, strict=True) if flag}
            _spread(maxima[count:], [each.maxima for each in tables])
            _spread(totals[count:], [each.totals for each in tables])
        self._empty(self._lost)
        use()

    def _empty(self, kinds: set[str]) -> None:
        for kind in kinds & self._tables.keys():
            self._tables[kind].maxima.fill(0)
            self._tables[kind].totals.fill(0)


def _spread(joined: np.ndarray, parts: list[np.ndarray]) -> None:
    for part in parts:
        part[...], joined = joined[: part.size].reshape(part.shape), joined[part.size :]
