"""The processes of a job, and the few collectives by which they agree."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_nanwatch.base import errors

T = TypeVar("T")


class OutOfStep(BaseException):
    """The ranks' collectives can no longer be matched, so the job has to end. Nothing of ours catches it."""


@dataclass(frozen=True)
class _Failed:
    """What a rank sends in place of its next item, when it has left a section by an exception."""

    depth: int
    message: str


class _PeerFailed(BaseException):
    """Leaves a section through any ``except Exception``, also one of the user's in a replay."""

    def __init__(self, failed: _Failed) -> None:
        self.failed = failed


class Ranks:
    """They run on the default process group. A strategy's ``reduce`` is not used, for it begins with a barrier."""

    def __init__(self, device: torch.device, rank: int = 0, world_size: int = 1, flat_shards: int = 1) -> None:
        self.device, self.rank, self.world_size = device, rank, world_size
        self.size = world_size
        """How many take part in a collective."""
        self.flat_shards = flat_shards
        """Into how many plain tensors each gradient is cut. A DTensor knows that by itself."""
        self._depth = 0

    def alone(self) -> "Ranks":
        """For work in which the other ranks take no part."""
        single = Ranks(self.device, self.rank, self.world_size, self.flat_shards)
        single.size = 1
        return single

    @property
    def has_peers(self) -> bool:
        return self.world_size > 1

    def together(self, work: Callable[..., T], *args: Any) -> T:
        """Do work that holds collectives. If it raises on one rank it raises on all, and none is left waiting."""
        if self.size == 1:
            return work(*args)
        self._depth += 1
        try:
            try:
                result = work(*args)
            except Exception as error:
                self._exchange(_Failed(self._depth, f"on rank {self.rank}, {errors.described(error)}"), error)
                raise
            self.meet()
            return result
        except _PeerFailed as peer:
            if peer.failed.depth < self._depth:
                raise
            raise errors.PeerError(peer.failed.message) from None
        finally:
            self._depth -= 1

    def meet(self) -> None:
        """Within ``together``, this comes before any collective but ``gather``, to learn whether all are there."""
        if self._depth:
            self.gather(None)

    def mean(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        values = values.to(self.device) / self.size
        self.meet()
        dist.all_reduce(values)
        return values

    def largest(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        values = values.to(self.device, copy=True)
        self.meet()
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def whole_norms(self, parts: Tensor, order: float) -> list[float]:
        """The whole model's norms, from each rank's ``partial_norms``."""
        if order == math.inf:
            return self.largest(parts).tolist()
        return ((self.mean(parts) * self.flat_shards) ** (1 / order)).tolist()

    def gather(self, item: T) -> list[T]:
        """Every rank's ``item``. Only for failures and sampled steps: it pickles, and waits for the device."""
        return [item] if self.size == 1 else self._exchange(item, None)

    def first(self, item: T | None) -> T | None:
        """The lowest rank's that is not ``None``."""
        return next((each for each in self.gather(item) if each is not None), None)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def _exchange(self, item: Any, own_error: Exception | None) -> list[Any]:
        items: list[Any] = [None] * self.size
        with _as_current(self.device):
            dist.all_gather_object(items, item)
        outermost = min((each for each in items if isinstance(each, _Failed)), key=lambda it: it.depth, default=None)
        if outermost is not None and (own_error is None or outermost.depth < self._depth):
            raise _PeerFailed(outermost)
        return items


def _as_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """NCCL sends objects from the current device. In a loop that never sets it, that is GPU 0 on every rank."""
    select = getattr(getattr(torch, device.type, None), "device", None)
    return contextlib.nullcontext() if select is None or device.index is None else select(device)
