"""What an adaptive optimizer's eps has to be in a dtype, and how it compares with the second moment."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, optim

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.numerics.host_transfer import to_host

_MAX_SAMPLED = 10_000
_MAX_TENSORS = 100
_MAX_JOINED = 500_000


@dataclass(frozen=True)
class Denominator:
    """How an optimizer builds the denominator that eps guards."""

    key: str  # in the optimizer's state
    decay: float | None  # of its running average; None for a sum or a maximum
    squared: bool = True  # whether the state holds squared gradients
    eps_under_root: bool = False
    bias_corrected: bool = False


def denominator_of(optimizer: optim.Optimizer, group: dict[str, Any]) -> Denominator | None:
    if isinstance(optimizer, optim.Adam | optim.AdamW | optim.NAdam | optim.RAdam | optim.SparseAdam):
        return Denominator("exp_avg_sq", float(group["betas"][1]), bias_corrected=True)
    if isinstance(optimizer, optim.RMSprop):
        return Denominator("square_avg", group["alpha"])
    if isinstance(optimizer, optim.Adadelta):
        return Denominator("square_avg", group["rho"], eps_under_root=True)
    if isinstance(optimizer, optim.Adagrad):
        return Denominator("sum", None)
    return Denominator("exp_inf", None, squared=False) if isinstance(optimizer, optim.Adamax) else None


def narrowest_dtype(group: dict[str, Any]) -> torch.dtype:
    """Of the group's trainable parameters, whose dtype torch's optimizers give to their state."""
    dtypes = {parameter.dtype for parameter in group["params"] if parameter.requires_grad}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).tiny, default=torch.float32)


def can_hold(eps: float, denominator: Denominator, dtype: torch.dtype) -> bool:
    """Whether eps is a normal number in ``dtype``, or is large enough in any case."""
    return eps >= min(torch.finfo(dtype).tiny, bounding_eps(denominator, dtype))


def bounding_eps(denominator: Denominator, dtype: torch.dtype) -> float:
    """The eps that keeps an update within the learning rate even where the second moment has been rounded to zero.

    That happens to gradients with ``(1 - decay) * g**2`` under half the smallest subnormal number. Their update is
    ``lr * g / eps``, so eps has to be the largest such ``g``: 0.0055 for Adam in float16.
    """
    info = torch.finfo(dtype)
    if not denominator.squared:
        return float(f"{1.1 * info.tiny:.1e}")
    lost = info.tiny * info.eps / 2 / max(1 - (denominator.decay or 0.0), 1e-6)
    return float(f"{lost if denominator.eps_under_root else math.sqrt(lost):.1e}")


def typical_denominator(optimizer: optim.Optimizer, group: dict[str, Any]) -> float | None:
    """The 90th percentile of what eps is added to. Dead units and unused rows have no gradient, and do not count."""
    return typical_of(denominator_of(optimizer, group), to_host(moment_samples(optimizer, group)))


@torch.no_grad()
def moment_samples(optimizer: optim.Optimizer, group: dict[str, Any]) -> list[Tensor]:
    """The count of updates, and then for each device some second moments and their gradients."""
    if (denominator := denominator_of(optimizer, group)) is None:
        return []
    state, key = optimizer.state, denominator.key
    params = [param for param in group["params"] if param.grad is not None and key in state.get(param, {})]
    # Of very many tensors some will do. A prime stride does not keep meeting the biases alone.
    stride = next(prime for prime in (1, 5, 11, 23, 47, len(params)) if len(params) <= prime * _MAX_TENSORS)
    by_device = defaultdict(list)
    for param in params[::stride]:
        moment, grad = torch_internals.local(state[param][key]), torch_internals.local(param.grad)
        if grad.is_sparse:
            grad = grad.coalesce()
            moment, grad = moment[tuple(grad.indices())], grad.values()
        if not torch_internals.is_wrapper(moment) and moment.device == grad.device:
            by_device[moment.device].append((moment, grad))
    columns = [list(column) for pairs in by_device.values() for column in zip(*pairs, strict=True)]
    samples = [_evenly_spaced(column, _MAX_SAMPLED // len(by_device)) for column in columns]
    return [torch.as_tensor(state[params[0]].get("step", 1)).clone(), *samples] if samples else []


def typical_of(denominator: Denominator | None, samples: list[Tensor]) -> float | None:
    """``typical_denominator``, from ``moment_samples`` on the host."""
    if denominator is None or not samples:
        return None
    moments = torch.cat([moment.abs().float() for moment in samples[1::2]]).numpy()
    values = moments[torch.cat([grad != 0 for grad in samples[2::2]]).numpy() & (moments > 0)]
    if not len(values):
        return None
    position = math.ceil(0.9 * len(values)) - 1
    typical = float(np.partition(values, position)[position])
    if denominator.bias_corrected and denominator.decay is not None:
        typical /= 1 - denominator.decay ** float(samples[0])
    return math.sqrt(typical) if denominator.squared and not denominator.eps_under_root else typical


def _evenly_spaced(tensors: list[Tensor], limit: int) -> Tensor:
    count = sum(tensor.numel() for tensor in tensors)
    stride = count // limit | 1
    if count <= _MAX_JOINED and tensors[0].is_cpu:  # there a call for each tensor costs more than the copy
        return torch_internals.concatenated(tensors)[::stride].clone()
    return torch.cat([tensor.flatten()[::stride] for tensor in tensors])
