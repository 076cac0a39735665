"""How the weights have grown since some step, and stand-ins for what they were."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.guard.flight import Point, TrainingHistory, Weighing
from lightning_nanwatch.replay.loop import Loop

GROWN = 1.5
_SLACK = 12
"""An adaptive optimizer moves a weight by about its rate. RMSprop's first update is ten times that."""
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
    def measured(cls, loop: Loop, flight: TrainingHistory, step: int) -> "Growth | None":
        """From the last weighing before ``step``. It holds collectives."""
        # A rank may have missed one, for lack of memory.
        shared = set.intersection(*loop.ranks.gather({each.step for each in flight.weighings}))
        weighings = {each.step: each for each in flight.weighings if each.step in shared}.values()
        earlier, later = (
            [each for each in weighings if each.step <= step],
            [each for each in weighings if each.step > step],
        )
        if not earlier or (last := flight.weigh()) is None:
            return None
        before, *others = (_norms(loop, each) for each in (earlier[-1], *later, last))
        grown = next(filter(None, (_grown(before, each) for each in others)), [])
        size = sum(each.numel() for each in loop.module.parameters() if each.requires_grad)
        return cls(earlier[-1].step, before, others[-1], grown, size)

    @property
    def factor(self) -> float:
        """Of the whole, or of the median parameter if that is more: an embedding may be most of the whole."""
        each = [self.now[name] / norm for name, norm in self.before.items() if norm > 0 and name in self.now]
        return max(self.of_the_whole, statistics.median(each) if each else 0.0)

    @property
    def of_the_whole(self) -> float:
        return math.hypot(*self.now.values()) / self.norm if self.norm else 0.0

    @property
    def norm(self) -> float:
        return math.hypot(*self.before.values())

    def could_be_the_updates(self, points: Sequence[Point]) -> bool:
        """Whether the rates and gradients since then are enough for it. If not, something else wrote the weights."""
        moves = (abs(each.rate) * max(_MOMENTUM * each.norm, _SLACK * math.sqrt(self.size)) for each in points)
        now = math.hypot(*self.now.values())
        return math.isinf(now) or now - self.norm <= sum(moves)

    def stand_ins(self, loop: Loop) -> dict[Tensor, Tensor]:
        """Without a snapshot: random values of the earlier size, for the parameters that have grown."""
        generator, named = torch.Generator().manual_seed(0), dict(loop.module.named_parameters())
        made: dict[Tensor, Tensor] = {}
        for name, norm in self.before.items():
            if name in named and self.now.get(name, 0) > GROWN * norm:
                values = torch.randn(named[name].shape, generator=generator) * norm / math.sqrt(named[name].numel())
                made[named[name]] = values.to(named[name].dtype)
        return made


def _norms(loop: Loop, weighing: Weighing) -> dict[str, float]:
    norms = loop.ranks.whole_norms(weighing.squares, 2)
    return {name: math.inf if math.isnan(norm) else norm for name, norm in zip(weighing.names, norms, strict=True)}


def _grown(before: dict[str, float], after: dict[str, float]) -> list[tuple[str, float]]:
    factors = [(name, after[name] / norm) for name, norm in before.items() if norm > 0 and name in after]
    return sorted((each for each in factors if each[1] > GROWN), key=lambda each: -each[1])
