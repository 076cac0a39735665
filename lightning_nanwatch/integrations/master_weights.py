"""Whether a model with 16-bit weights has room for float32 ones."""

from torch import nn

from lightning_nanwatch.base import memory
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

_MASTER_BYTES = 14  # more for each weight: 2 for itself, 4 for its gradient, 8 for Adam's moments


def master_weights_fit(module: nn.Module, ranks: Ranks, ranks_on_node: int) -> bool:
    """On all ranks."""
    parameters = [param for param in module.parameters() if param.dtype in HALF_DTYPES]
    needed = sum(param.numel() * (_MASTER_BYTES if param.requires_grad else 2) for param in parameters)
    sharing = ranks_on_node if ranks.device.type == "cpu" else 1
    return all(ranks.gather(needed * sharing <= memory.free_bytes(ranks.device)))
