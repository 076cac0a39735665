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

_MOST_SAMPLED = 10_000
_MOST_TENSORS = 100
_MOST_JOINED = 500_000


@dataclass(frozen=True)
class Denominator:
    """How an optimizer builds the denominator that eps guards."""

    key: str
    """The state that holds it."""
    decay: float | None
    """The weight of the old value in its running average. ``None`` if it is a sum or a maximum."""
    squared: bool = True
    """Whether the state holds squared gradients."""
    eps_under_root: bool = False
    bias_corrected: bool = False


def denominator_of(optimizer: optim.Optimizer, group: dict[str, Any]) -> Denominator | None:
    """``None`` for an optimizer whose eps, if it has one, is not known to guard a denominator."""
    if isinstance(optimizer, optim.Adam | optim.AdamW | optim.NAdam | optim.RAdam | optim.SparseAdam):
        return Denominator("exp_avg_sq", float(group["betas"][1]), bias_corrected=True)
    if isinstance(optimizer, optim.RMSprop):
        return Denominator("square_avg", group["alpha"])
    if isinstance(optimizer, optim.Adadelta):
        return Denominator("square_avg", group["rho"], eps_under_root=True)
    if isinstance(optimizer, optim.Adagrad):
        return Denominator("sum", None)
    if isinstance(optimizer, optim.Adamax):
        return Denominator("exp_inf", None, squared=False)
    return None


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
    ``lr * g / eps``, so eps has to be the largest such ``g``.

    >>> f"{bounding_eps(Denominator('exp_avg_sq', 0.999), torch.float16):g}"
    '0.0055'
    """
    info = torch.finfo(dtype)
    if not denominator.squared:
        return float(f"{1.1 * info.tiny:.1e}")
    lost = info.tiny * info.eps / 2 / max(1 - (denominator.decay or 0.0), 1e-6)
    return float(f"{lost if denominator.eps_under_root else math.sqrt(lost):.1e}")


def typical_denominator(optimizer: optim.Optimizer, group: dict[str, Any]) -> float | None:
    """The 90th percentile of what eps is added to, over the weights that have a gradient now.

    Dead units and unused embedding rows have none, so their small moments do not count.
    """
    return typical_of(denominator_of(optimizer, group), to_host(moment_samples(optimizer, group)))


@torch.no_grad()
def moment_samples(optimizer: optim.Optimizer, group: dict[str, Any]) -> list[Tensor]:
    """The count of updates, and then for each device some second moments and their gradients."""
    denominator = denominator_of(optimizer, group)
    if denominator is None:
        return []
    live = [
        each for each in group["params"] if each.grad is not None and denominator.key in optimizer.state.get(each, {})
    ]
    # Of very many tensors some will do. A prime stride does not keep meeting the biases alone.
    stride = next(prime for prime in (1, 5, 11, 23, 47, len(live)) if len(live) <= prime * _MOST_TENSORS)
    by_device = defaultdict(list)
    for each in live[::stride]:
        moment, gradient = _moment_and_gradient(optimizer.state[each][denominator.key], each.grad)
        if not torch_internals.is_wrapper(moment) and moment.device == gradient.device:
            by_device[moment.device].append((moment, gradient))
    if not by_device:
        return []
    most = _MOST_SAMPLED // len(by_device)
    samples = [_sampled([pair[side] for pair in pairs], most) for pairs in by_device.values() for side in (0, 1)]
    return [torch.as_tensor(optimizer.state[live[0]].get("step", 1)).clone(), *samples]


def typical_of(denominator: Denominator | None, samples: list[Tensor]) -> float | None:
    """``typical_denominator``, from ``moment_samples`` on the host."""
    if denominator is None or not samples:
        return None
    moments = torch.cat([each.abs().float() for each in samples[1::2]]).numpy()
    values = moments[torch.cat([each != 0 for each in samples[2::2]]).numpy() & (moments > 0)]
    if not len(values):
        return None
    position = math.ceil(0.9 * len(values)) - 1
    typical = float(np.partition(values, position)[position])
    if denominator.bias_corrected and denominator.decay is not None:
        typical /= 1 - denominator.decay ** float(samples[0])
    return math.sqrt(typical) if denominator.squared and not denominator.eps_under_root else typical


def _moment_and_gradient(moment: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    if not gradient.is_sparse:
        return torch_internals.local(moment), torch_internals.local(gradient)
    gradient = gradient.coalesce()
    return moment[tuple(gradient.indices())], gradient.values()


def _sampled(tensors: list[Tensor], most: int) -> Tensor:
    """Evenly spaced elements of all. A CPU joins few elements first, since a call for each tensor costs it more."""
    count = sum(each.numel() for each in tensors)
    stride = count // most | 1
    if count <= _MOST_JOINED and tensors[0].is_cpu:
        return torch_internals.concatenated(tensors)[::stride].clone()
    return torch.cat([each.flatten()[::stride] for each in tensors])
