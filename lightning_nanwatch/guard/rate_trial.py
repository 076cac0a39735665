"""Find the parameter groups whose learning rate is too high, by training a copy of earlier weights for a few steps."""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from lightning_nanwatch.base import memory
from lightning_nanwatch.base.optimizers import parameters_in, with_inner_optimizers
from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.numerics.time_series import margin_above
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay

STEPS = 12
"""Of one trial. Each is a replay of the failed step."""
MOST_TRIALS = 16
STRESSES = (1, 2, 4, 8)
"""A run may take longer to diverge than a trial lasts. The rates are raised by these factors until a trial does."""
_COPIES = 5  # of the trainable weights: the start, the trial's, their gradients, and two moments

Group = tuple[int, int]
"""The position of an optimizer, and that of one of its parameter groups."""


def groups_at_fault(
    replay: Replay, weights: Mapping[Tensor, Tensor], rates: Rates, caps: Rates, suspects: Sequence[Group], first: float
) -> set[Group] | None:
    """The ``suspects`` that cannot keep their rate. ``None`` if trials cannot tell. It holds collectives.

    The likeliest suspect comes last. ``first`` is the loss at which the run began.
    """
    optimizers = replay.loop.optimizers
    size = sum(param.nbytes for optimizer in optimizers for param in parameters_in(optimizer) if param.requires_grad)
    fits = _COPIES * size * replay.loop.traits.ranks_on_node < memory.free_host_bytes() / 2
    if replay.ranks.any(not fits) or any(isinstance(optimizer, LBFGS) for optimizer in optimizers):
        return None
    capped = _losses(replay, weights, caps, math.inf)
    if len(capped) < STEPS:
        return None
    margin, trials = margin_above(min(capped), max(first, capped[0])), 1

    def holds(free: Iterable[Group], stress: float) -> bool:
        nonlocal trials
        trials += 1
        losses = _losses(replay, weights, caps | {group: stress * rates[group] for group in free}, max(capped) + margin)
        return len(losses) == STEPS and _final(losses) <= _final(capped) + margin

    stress = next((stress for stress in STRESSES if not holds(suspects, stress)), None)
    if stress is None:
        return None
    free: list[Group] = []
    blocks = _halves(suspects)
    while blocks and trials < MOST_TRIALS:
        block = blocks.pop(0)
        if len(free) + len(block) < len(suspects) and holds([*free, *block], stress):
            free += block
        elif len(block) > 1:
            blocks += _halves(block)
    return set(suspects) - set(free)


def _halves(groups: Sequence[Group]) -> list[Sequence[Group]]:
    return [groups[: len(groups) // 2], groups[len(groups) // 2 :]]


def _final(losses: Sequence[float]) -> float:
    return statistics.median(losses[-STEPS // 4 :])


def _losses(replay: Replay, weights: Mapping[Tensor, Tensor], rates: Rates, limit: float) -> list[float]:
    """Of one trial, up to the first that is not finite or passes ``limit``. They are the same on all ranks."""
    loop, losses = replay.loop, []
    trained = [param for optimizer in loop.optimizers for param in parameters_in(optimizer) if param.requires_grad]
    copies = {param: weights.get(param, param).detach().to("cpu", copy=True) for param in trained}
    optimizers = [_fresh_copy(optimizer, copies) for optimizer in loop.optimizers]
    for (index, position), rate in rates.items():
        optimizers[index].param_groups[position]["lr"] = rate
    by_name = {name: copies[param] for name, param in loop.module.named_parameters() if param in copies}
    updates: list[tuple[Optimizer, dict[str, Tensor]]] = []

    def keep(optimizer: Optimizer, gradients: Iterable[tuple[str, Tensor]]) -> None:
        updates.append((optimizer, {name: grad.detach().to("cpu", copy=True) for name, grad in gradients}))

    for _ in range(STEPS):
        outcome = replay.run(change=Change(weights={**weights, **copies}), on_update=keep)
        loss = statistics.fmean(replay.gather(sum(outcome.losses))) if outcome.finite else math.nan
        if not loss <= limit:
            break
        losses.append(loss)
        while updates:
            live, gradients = updates.pop(0)
            with torch.no_grad():
                _update(optimizers[loop.optimizers.index(live)], by_name, gradients, loop.clipping.limit)
    return losses


def _update(
    optimizer: Optimizer, params: Mapping[str, Tensor], gradients: Mapping[str, Tensor], clip: float | None
) -> None:
    for name in gradients.keys() & params.keys():
        params[name].grad = gradients[name]
    if clip:
        nn.utils.clip_grad_norm_(parameters_in(optimizer), clip)
    optimizer.step()
    optimizer.zero_grad()


def _fresh_copy(optimizer: Optimizer, copies: Mapping[Tensor, Tensor]) -> Optimizer:
    """The same rule on the host, for these copies of the weights, without state and without hooks."""
    rule = with_inner_optimizers(optimizer)[-1]  # a wrapper such as Lookahead or ZeRO has one of these do the update
    fresh = copy.copy(rule)
    settings = {name: value for name, value in vars(rule).items() if isinstance(value, bool | int | float | str | None)}
    vars(fresh).update(settings, state=defaultdict(dict))
    fresh.param_groups = [_on_the_host(group, copies) for group in optimizer.param_groups]
    return fresh


def _on_the_host(group: dict[str, Any], copies: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    settings = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
    settings = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in settings.items()}
    settings |= {name: False for name in ("fused", "capturable") if name in settings}
    return settings | {"params": [copies[param] for param in group["params"] if param in copies]}
