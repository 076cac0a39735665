"""The learning rates to go on with after a divergence, and the parameter groups that they are for."""

import math
import statistics
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.guard.flight import Point, Rates
from lightning_nanwatch.guard.growth import Growth
from lightning_nanwatch.guard.rate_trial import Group
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.time_series import SMOOTHING

CUT = 0.1
"""A timid cut often ends finite and dead, with no second NaN to tell."""
LARGEST_MOVE = 0.1
"""Of the weights' norm, for all that one gradient of the usual size does."""

Trial = Callable[[Rates, Rates, Sequence[Group]], set[Group] | None]
"""From the rates, their caps and the suspects to the groups that need their cap. ``None`` if it cannot tell."""


def safe_rates(
    optimizers: Sequence[Optimizer],
    calm: Sequence[Point],
    at_onset: Rates,
    usual_norm: float,
    growth: Growth,
    trial: Trial,
) -> Rates:
    """For the groups that need one: a tenth of the rate, but no more than while ``calm``, nor than the weights bear."""
    caps: Rates = {}
    ahead: Rates = {}
    strain: dict[Group, float] = {}
    for key, rate in at_onset.items():
        group = optimizers[key[0]].param_groups[key[1]]
        reach = math.sqrt(growth.size) if "eps" in group else usual_norm / (1 - min(group.get("momentum", 0), 0.99))
        bearable = LARGEST_MOVE * growth.norm / reach if reach * growth.norm > 0 else math.inf
        earlier = statistics.median_high(point.rates.get(key, 0) for point in calm[-SMOOTHING:])
        if (cap := float(f"{min(rate * CUT, bearable, earlier or math.inf):.2g}")) > 0:
            caps[key], strain[key] = cap, rate / bearable
            # A group in warm-up has to bear the rate that is still to come.
            peak = float(group.get("max_lr", group.get("initial_lr", rate)))
            ahead[key] = max(rate, peak) if rate > earlier else rate
    if len(caps) < 2:
        return caps
    suspects = sorted(caps, key=strain.__getitem__)
    at_fault = trial(ahead, caps, suspects) or {key for key in caps if strain[key] >= min(1, strain[suspects[-1]])}
    return _with_shared_tensors({key: caps[key] for key in caps if key in at_fault}, optimizers)


def described(rates: Rates, optimizers: Sequence[Optimizer]) -> str:
    """The rates, each with its group if the run has several.

    >>> import torch
    >>> groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "name": "head"}]
    >>> described({(0, 1): 0.05}, [torch.optim.SGD(groups)])
    '0.05 for group 1 (head)'
    """
    if len(rates) == 1 and not has_several_groups(optimizers):
        return f"{max(rates.values()):g}"
    return listed([f"{rate:g} for {_name(key, optimizers)}" for key, rate in sorted(rates.items())], most=len(rates))


def has_several_groups(optimizers: Sequence[Optimizer]) -> bool:
    return sum(len(optimizer.param_groups) for optimizer in optimizers) > 1


def _name(key: Group, optimizers: Sequence[Optimizer]) -> str:
    index, position = key
    groups = optimizers[index].param_groups if index < len(optimizers) else []
    given = groups[position].get("name") if position < len(groups) else None
    name = f"group {position} ({given})" if given else f"group {position}"
    return f"{name} of optimizer {index}" if len(optimizers) > 1 else name


def _with_shared_tensors(caps: Rates, optimizers: Sequence[Optimizer]) -> Rates:
    """Groups that hold one tensor as their rate have one rate, and so one cap."""
    tensors = {
        (index, position): group["lr"]
        for index, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        if isinstance(group.get("lr"), Tensor)
    }
    shared = {key: [caps[other] for other in caps if tensors.get(other) is rate] for key, rate in tensors.items()}
    return caps | {key: min(limits) for key, limits in shared.items() if limits}
