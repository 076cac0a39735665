"""What ``DistributedDataParallel`` needs of a replay, and of a step that has raised on one rank."""

import math

import torch
import torch.distributed as dist
from lightning.pytorch.overrides.distributed import prepare_for_backward
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


def broadcast_buffers(wrapper: DistributedDataParallel | None) -> None:
    """As DDP did when the step began, after the record had been taken."""
    if wrapper is not None and wrapper.broadcast_buffers:
        for name, buffer in wrapper.module.named_buffers():
            if name not in wrapper.parameters_to_ignore and buffer.is_contiguous():
                dist.broadcast(buffer.data, 0)


def takes_a_stand_in(wrapper: DistributedDataParallel) -> bool:
    return not wrapper.static_graph and not _sparse_weights(wrapper.module)


def stand_in_loss(module: nn.Module, wrapper: DistributedDataParallel | None, device: torch.device) -> Tensor:
    """For a forward pass that has raised: NaN, with a zero gradient for each weight, which the other ranks wait for."""
    left_out = _sparse_weights(module)
    weights = [each for each in module.parameters() if each.requires_grad and id(each) not in left_out]
    with torch.enable_grad():
        parts = [each.flatten()[:0].sum().real.to(device) for each in weights if not nn.parameter.is_lazy(each)]
        loss = sum(parts, torch.full((), math.nan, device=device, requires_grad=True))
        if wrapper is not None:
            prepare_for_backward(wrapper, loss)
    return loss


def _sparse_weights(module: nn.Module) -> set[int]:
    embeddings = [each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    return {id(each.weight) for each in embeddings if each.sparse}
