"""The learning rates to go on with after a divergence, and the parameter groups that need them.

The groups are found by training a copy of earlier weights for a few steps.
"""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import memory
from lightning_nanwatch.base.optimizers import parameters_in, with_inner_optimizers
from lightning_nanwatch.guard.history import SMOOTHING, StepStats, margin_above
from lightning_nanwatch.guard.results import GroupKey, LearningRates
from lightning_nanwatch.remedies.divergence.lr_cap import all_groups
from lightning_nanwatch.remedies.divergence.weight_growth import Growth
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay

CUT = 0.1
"""A timid cut often ends finite and dead, with no second NaN to tell."""
LARGEST_MOVE = 0.1
"""Of the weights' norm, for all that one gradient of the usual size does."""
STEPS = 12
"""Of one trial. Each is a replay of the failed step."""
_COPIES = 5  # of the trainable weights: the start, the trial's, their gradients, and two moments


def safe_lrs(
    optimizers: Sequence[Optimizer],
    good_steps: Sequence[StepStats],
    at_onset: LearningRates,
    usual_norm: float,
    growth: Growth,
    trial: Callable[[LearningRates, LearningRates, Sequence[GroupKey]], set[GroupKey] | None],
) -> LearningRates:
    """For the groups that need one: a tenth, but no more than in the ``good_steps``, nor than the weights bear."""
    caps: LearningRates = {}
    strain: dict[GroupKey, float] = {}
    for key, lr in at_onset.items():
        group = optimizers[key[0]].param_groups[key[1]]
        reach = math.sqrt(growth.size) if "eps" in group else usual_norm / (1 - min(group.get("momentum", 0), 0.99))
        bearable = LARGEST_MOVE * growth.norm / reach if reach * growth.norm > 0 else math.inf
        earlier = statistics.median_high(stats.lrs.get(key, 0) for stats in good_steps[-SMOOTHING:])
        if (cap := float(f"{min(lr * CUT, bearable, earlier or math.inf):.2g}")) > 0:
            caps[key], strain[key] = cap, lr / bearable
    if len(caps) < 2:
        return caps
    suspects = sorted(caps, key=strain.__getitem__)
    at_fault = trial(at_onset, caps, suspects) or {key for key in caps if strain[key] >= min(1, strain[suspects[-1]])}
    caps = {key: cap for key, cap in caps.items() if key in at_fault}
    # Groups that hold one tensor as their learning rate have one cap.
    tensors = {key: group["lr"] for key, group in all_groups(optimizers).items() if isinstance(group.get("lr"), Tensor)}
    shared = {key: [caps[other] for other in caps if tensors.get(other) is lr] for key, lr in tensors.items()}
    return caps | {key: min(limits) for key, limits in shared.items() if limits}


def groups_at_fault(
    replay: Replay,
    weights: Mapping[Tensor, Tensor],
    lrs: LearningRates,
    caps: LearningRates,
    suspects: Sequence[GroupKey],
    first: float,
) -> set[GroupKey] | None:
    """The ``suspects`` that cannot keep their learning rate. ``None`` if trials cannot tell. It holds collectives.

    The likeliest suspect comes last. ``first`` is the loss at which the run began.
    """
    optimizers = replay.loop.optimizers
    size = sum(param.nbytes for optimizer in optimizers for param in parameters_in(optimizer) if param.requires_grad)
    fits = _COPIES * size * replay.loop.traits.ranks_on_node < memory.free_host_bytes() / 2
    if replay.ranks.any(not fits):
        return None
    capped = _trial_losses(replay, weights, caps, math.inf)
    margin = margin_above(min(capped), max(first, capped[0]))

    def holds(free: Iterable[GroupKey]) -> bool:
        losses = _trial_losses(replay, weights, caps | {key: lrs[key] for key in free}, max(capped) + margin)
        return len(losses) == STEPS and _final(losses) <= _final(capped) + margin

    if holds(suspects):  # the run took longer to diverge than a trial lasts
        return None
    free: list[GroupKey] = []
    blocks = _halves(suspects)
    while blocks and replay.budget.left >= STEPS:
        block = blocks.pop(0)
        if len(free) + len(block) < len(suspects) and holds([*free, *block]):
            free += block
        elif len(block) > 1:
            blocks += _halves(block)
    return set(suspects) - set(free)


def _halves(groups: Sequence[GroupKey]) -> list[Sequence[GroupKey]]:
    return [groups[: len(groups) // 2], groups[len(groups) // 2 :]]


def _final(losses: Sequence[float]) -> float:
    return statistics.median(losses[-STEPS // 4 :])


def _trial_losses(replay: Replay, weights: Mapping[Tensor, Tensor], lrs: LearningRates, limit: float) -> list[float]:
    """Up to the first that is not finite or passes ``limit``. They are the same on all ranks."""
    loop, losses = replay.loop, []
    trained = [param for optimizer in loop.optimizers for param in parameters_in(optimizer) if param.requires_grad]
    copies = {param: weights.get(param, param).detach().to("cpu", copy=True) for param in trained}
    optimizers = [_fresh_copy(optimizer, copies) for optimizer in loop.optimizers]
    for (index, at), lr in lrs.items():
        optimizers[index].param_groups[at]["lr"] = lr
    by_name = {name: copies[param] for name, param in loop.module.named_parameters() if param in copies}
    updates: list[tuple[Optimizer, dict[str, Tensor]]] = []

    def keep(live: Optimizer, gradients: Iterable[tuple[str, Tensor]]) -> None:
        on_host = {name: grad.detach().to("cpu", copy=True) for name, grad in gradients if name in by_name}
        updates.append((optimizers[loop.optimizers.index(live)], on_host))

    for _ in range(STEPS):
        updates.clear()
        outcome = replay.run(change=Change(weights={**weights, **copies}), on_update=keep)
        loss = statistics.fmean(replay.gather(sum(outcome.losses))) if outcome.finite else math.nan
        if not loss <= limit:
            break
        losses.append(loss)
        with torch.no_grad():
            for optimizer, gradients in updates:
                for name, grad in gradients.items():
                    by_name[name].grad = grad
                if loop.clipping.limit:
                    nn.utils.clip_grad_norm_(parameters_in(optimizer), loop.clipping.limit)
                optimizer.step()
                optimizer.zero_grad()
    return losses


def _fresh_copy(optimizer: Optimizer, copies: Mapping[Tensor, Tensor]) -> Optimizer:
    """The same rule on the host, for these copies of the weights, without state and without hooks."""
    rule = with_inner_optimizers(optimizer)[-1]  # a wrapper such as Lookahead or ZeRO has one of these do the update
    fresh = copy.copy(rule)
    settings = {name: value for name, value in vars(rule).items() if isinstance(value, bool | int | float | str | None)}
    vars(fresh).update(settings, state=defaultdict(dict), param_groups=[])
    for group in optimizer.param_groups:
        own = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
        own |= {name: value.cpu() for name, value in own.items() if isinstance(value, Tensor)}
        own |= {name: False for name in ("fused", "capturable") if name in own}
        fresh.param_groups.append(own | {"params": [copies[param] for param in group["params"] if param in copies]})
    return fresh
