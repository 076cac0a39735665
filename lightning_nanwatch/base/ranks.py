"""The processes of a job, and the few collectives by which they agree."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.base import errors

T = TypeVar("T")


class OutOfStep(BaseException):
    """The ranks' collectives can no longer be matched, so the job has to end. Nothing of ours catches it."""


class _PeerFailed(BaseException):
    """Sent in place of a rank's next item, and raised on the others, through any ``except Exception`` of a replay."""

    def __init__(self, depth: int, message: str) -> None:
        self.depth, self.message = depth, message


class Ranks:
    """Uses the default process group. A strategy's ``reduce`` is not used, since it begins with a barrier."""

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1, flat_shards: int = 1) -> None:
        self.device, self.rank, self.world_size = device, rank, world_size
        self.size = world_size  # how many take part in a collective
        self.has_peers = world_size > 1
        self.flat_shards = flat_shards  # into how many plain tensors each gradient is cut; a DTensor knows by itself
        self._depth = 0

    def local(self) -> "Ranks":
        """For work in which the other ranks take no part."""
        single = Ranks(self.device, self.rank, self.world_size, self.flat_shards)
        single.size = 1
        return single

    def all_ranks(self, work: Callable[..., T], *args: Any) -> T:
        """Do work that holds collectives. If it raises on one rank it raises on all, and none is left waiting."""
        if self.size == 1:
            return work(*args)
        self._depth += 1
        try:
            try:
                result = work(*args)
            except Exception as error:
                self.gather(_PeerFailed(self._depth, f"on rank {self.rank}, {errors.describe(error)}"))
                raise
            self.barrier()
            return result
        except _PeerFailed as peer:
            if peer.depth < self._depth:
                raise
            raise errors.PeerError(peer.message) from None
        finally:
            self._depth -= 1

    def barrier(self) -> None:
        """Within ``all_ranks``, this comes before any collective but ``gather``, to learn whether a rank has failed."""
        if self._depth:
            self.gather(None)

    def mean(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else self._all_reduce(values.to(self.device) / self.size, dist.ReduceOp.SUM)

    def largest(self, values: Tensor) -> Tensor:
        return values if self.size == 1 else self._all_reduce(values.to(self.device, copy=True), dist.ReduceOp.MAX)

    def _all_reduce(self, values: Tensor, op: Any) -> Tensor:
        self.barrier()
        dist.all_reduce(values, op)
        return values

    def whole_norms(self, parts: Tensor, order: float) -> list[float]:
        """The whole model's norms, from each rank's ``partial_norms``."""
        if order == math.inf:
            return self.largest(parts).tolist()
        return ((self.mean(parts) * self.flat_shards) ** (1 / order)).tolist()

    def gather(self, item: T) -> list[T]:
        """Every rank's ``item``. Only for failures and sampled steps: it pickles, and waits for the device."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        # NCCL sends objects from the current device. In a loop that never sets it, that is GPU 0 on every rank.
        select = getattr(getattr(torch, self.device.type, None), "device", None)
        with contextlib.nullcontext() if select is None or self.device.index is None else select(self.device):
            dist.all_gather_object(items, item)
        failures = [sent for sent in items if isinstance(sent, _PeerFailed)]
        outermost = min(failures, key=lambda failure: failure.depth, default=None)
        if outermost is not None and (not isinstance(item, _PeerFailed) or outermost.depth < self._depth):
            raise outermost
        return items

    def first(self, item: T | None) -> T | None:
        """The lowest rank's item that is not ``None``."""
        return next((sent for sent in self.gather(item) if sent is not None), None)

    def union(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name for sent in self.gather(names) for name in sent))

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))
