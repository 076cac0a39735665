"""How the weights have grown since some step, and stand-ins for what they were."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_nanwatch.guard.history import StepStats, TrainingHistory, WeightNorms
from lightning_nanwatch.replay.change import random_weights
from lightning_nanwatch.replay.loop import Loop

GROWN, LEAPT, WRECKED = 1.5, 3, 10
"""Factors of the weights' norm. The more they have grown, the less other evidence a divergence needs."""
_SLACK = 12
"""An adaptive optimizer moves a weight by about its learning rate. RMSprop's first update is ten times that."""
_MOMENTUM = 20


@dataclass(frozen=True)
class Growth:
    since: int
    before: dict[str, float]
    """Each parameter's norm at that step."""
    now: dict[str, float]
    first_to_grow: list[tuple[str, float]]
    """Each with its factor when that was seen, the largest first."""
    size: int

    @classmethod
    def measure(cls, loop: Loop, history: TrainingHistory, step: int) -> "Growth | None":
        """From the last weight norms before ``step``. It holds collectives."""
        by_step = {norms.step: norms for norms in history.weight_norms}
        shared = sorted(set.intersection(*loop.ranks.gather(set(by_step))))  # a rank may have lacked the memory for one
        if (since := max((at for at in shared if at <= step), default=None)) is None:
            return None
        series = [*(by_step[at] for at in shared if at >= since), history.measure_weights()]
        before, *later = (_read(loop, norms) for norms in series)
        grown = ([pair for pair in _factors(before, norms) if pair[1] > GROWN] for norms in later)
        size = sum(param.numel() for param in loop.module.parameters() if param.requires_grad)
        return cls(since, before, later[-1], sorted(next(filter(None, grown), []), key=lambda pair: -pair[1]), size)

    @property
    def factor(self) -> float:
        """Of the whole, or of the median parameter if that is more: an embedding may be most of the whole."""
        return max(
            self.overall, statistics.median_low([factor for _, factor in _factors(self.before, self.now)] or [0.0])
        )

    @property
    def overall(self) -> float:
        return math.hypot(*self.now.values()) / self.norm if self.norm else 0.0

    @property
    def norm(self) -> float:
        return math.hypot(*self.before.values())

    def could_be_the_updates(self, steps: Sequence[StepStats], optimizers: Sequence[Optimizer]) -> bool:
        """Whether the learning rates and gradients are enough for it. If not, something else wrote the weights."""
        reach = 0 if all(type(optimizer) is SGD for optimizer in optimizers) else _SLACK * math.sqrt(self.size)
        moves = (abs(max(stats.lrs.values(), default=0.0)) * max(_MOMENTUM * stats.norm, reach) for stats in steps)
        now = math.hypot(*self.now.values())
        return math.isinf(now) or now - self.norm <= sum(moves)

    def stand_ins(self, loop: Loop) -> dict[Tensor, Tensor]:
        """Without a snapshot: random values of the earlier size, for the parameters that have grown."""
        named = dict(loop.module.named_parameters())
        grown = [
            (named[name], norm)
            for name, norm in self.before.items()
            if name in named and self.now.get(name, 0) > GROWN * norm
        ]
        return random_weights(
            {param: norm / math.sqrt(param.numel()) for param, norm in grown}, torch.Generator().manual_seed(0)
        )


def _read(loop: Loop, norms: WeightNorms) -> dict[str, float]:
    values = loop.ranks.whole_norms(norms.squares, 2)
    return {name: math.inf if math.isnan(norm) else norm for name, norm in zip(norms.names, values, strict=True)}


def _factors(before: dict[str, float], after: dict[str, float]) -> list[tuple[str, float]]:
    return [(name, after[name] / norm) for name, norm in before.items() if norm > 0 and name in after]
