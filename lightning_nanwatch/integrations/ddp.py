"""What ``DistributedDataParallel`` needs of a replay, and of a step that has raised on one rank."""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from lightning.pytorch.overrides.distributed import prepare_for_backward
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations import internals

_RAISED, _ENDED, _ENDED_WITH_A_SYNC_DUE, _SYNCS = range(4)


class ForwardCollectives:
    """For one micro-batch of a loss function that calls the wrapper itself, any number of times.

    Each call may broadcast the buffers, and a rank that has raised cannot know how many calls the others will make.
    So they announce each broadcast after the first, and their end, with an all-reduce that they do not wait for.
    """

    def __init__(self, wrapper: DistributedDataParallel, device: torch.device) -> None:
        self._wrapper, self._device = wrapper, device
        self._is_first_sync_due = wrapper.will_sync_module_buffers()
        has_buffers = wrapper.broadcast_buffers and bool(wrapper.modules_buffers)
        self._may_sync_again = has_buffers and wrapper.require_backward_grad_sync

    def run(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        internals.rebuild_buckets(self._wrapper)
        with Patches() as patches:
            internals.wrap_buffer_sync(patches, self._wrapper, self._announced)
            loss = compute_loss()
        if self._may_sync_again:
            self._announce(_ENDED_WITH_A_SYNC_DUE if self._wrapper.require_forward_param_sync else _ENDED)
        return loss

    def placeholder_loss(self, module: nn.Module) -> Tensor:
        """After ``run`` has raised: take part in the broadcasts that remain."""
        if self._is_first_sync_due:
            internals.sync_buffers(self._wrapper)
        heard = _RAISED
        while self._may_sync_again and (heard := self._listen()) == _SYNCS:
            internals.sync_buffers(self._wrapper)
        loss = placeholder_loss(module, self._wrapper, self._device)
        if heard == _ENDED:  # their last call was without gradients
            self._wrapper.require_forward_param_sync = False
        return loss

    def _announced(self, sync: Callable[[], None]) -> None:
        if not self._is_first_sync_due:
            self._announce(_SYNCS)
        self._is_first_sync_due = False
        sync()

    def _announce(self, event: int) -> None:
        word = torch.full((1,), event, dtype=torch.int32, device=self._device)
        dist.all_reduce(word, dist.ReduceOp.MAX, self._wrapper.process_group, async_op=True)

    def _listen(self) -> int:
        word = torch.full((1,), _RAISED, dtype=torch.int32, device=self._device)
        dist.all_reduce(word, dist.ReduceOp.MAX, self._wrapper.process_group)
        return int(word)


def broadcast_buffers(wrapper: DistributedDataParallel | None) -> None:
    """As DDP did when the step began, after its batch had been recorded."""
    if wrapper is not None and wrapper.broadcast_buffers:
        for name, buffer in wrapper.module.named_buffers():
            if name not in wrapper.parameters_to_ignore and buffer.is_contiguous():
                dist.broadcast(buffer.data, 0)


def rebuild_reducer(wrapper: DistributedDataParallel) -> None:
    """After its parameters have changed dtype, DDP stops reducing them. Unpickling makes a new reducer, in place."""
    wrapper.__setstate__(wrapper.__getstate__())


def takes_a_placeholder(wrapper: DistributedDataParallel) -> bool:
    return not wrapper.static_graph and not _sparse_weights(wrapper.module)


def placeholder_loss(module: nn.Module, wrapper: DistributedDataParallel | None, device: torch.device) -> Tensor:
    """For a forward pass that has raised: NaN, with a zero gradient for each weight, which the other ranks wait for."""
    left_out = _sparse_weights(module)
    weights = [param for param in module.parameters() if param.requires_grad and id(param) not in left_out]
    with torch.enable_grad():
        parts = [param.flatten()[:0].sum().real.to(device) for param in weights if not nn.parameter.is_lazy(param)]
        loss = sum(parts, torch.full((), math.nan, device=device, requires_grad=True))
        if wrapper is not None:
            prepare_for_backward(wrapper, loss)
    return loss


def _sparse_weights(module: nn.Module) -> set[int]:
    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    return {id(layer.weight) for layer in embeddings if layer.sparse}
