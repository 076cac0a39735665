"""The flight recorder: the recent steps' losses, gradient norms and rates, and the batches of their largest spikes."""

import functools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.numerics.norms import partial_norms
from lightning_nanwatch.numerics.time_series import SMOOTHING
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

RECENT = 200
"""How many steps are remembered."""
JUMP = 10
"""A spike's gradient norm is this many times that of each of the steps before it."""
MOST_SPIKES, MOST_SPIKE_BYTES = 4, 64 * 2**20
WEIGHING_INTERVAL = 25
_BEFORE_A_JUMP = 3

Rates = dict[tuple[int, int], float]
"""By optimizer and group."""


@dataclass(frozen=True)
class Point:
    """One step, over all its optimizers."""

    step: int
    loss: float
    norm: float
    given_rates: dict[tuple[int, int], float | Tensor]

    @functools.cached_property
    def rates(self) -> Rates:
        """A tensor is read only now, since that waits for its device."""
        return {key: float(rate) for key, rate in self.given_rates.items()}

    @property
    def rate(self) -> float:
        return max(self.rates.values(), default=0.0)


@dataclass(frozen=True)
class Spike:
    step: int
    norm: float
    jump: float
    records: Sequence[RecordedBatch]


@dataclass(frozen=True)
class Weighing:
    """Each trainable parameter's norm, before a step. It stays on the device until it is needed."""

    step: int
    names: Sequence[str]
    squares: Tensor


class TrainingHistory:
    def __init__(self, loop: Loop, survey: MutableStateTracker) -> None:
        self.points: deque[Point] = deque(maxlen=RECENT)
        self.spikes: list[Spike] = []
        self.weighings: deque[Weighing] = deque(maxlen=2 * RECENT // WEIGHING_INTERVAL)
        self.first, self.best = math.nan, math.inf
        """The level of the loss at which the run began, and the lowest since."""
        self._loop, self._survey = loop, survey
        self._updates: list[tuple[Update, dict[tuple[int, int], float | Tensor]]] = []
        self._count = self._first_count = 0
        self._weighs_next = False

    @property
    def level(self) -> float:
        last = [self.points[-back].loss for back in range(1, min(SMOOTHING, len(self.points)) + 1)]
        return statistics.median_low(last) if last else math.nan

    def saw(self, update: Update) -> None:
        """One that is about to be applied, at the rates that it will have."""
        rates = {}
        for at, group in enumerate(update.optimizer.param_groups):
            if (rate := group.get("lr")) is not None:
                rates[update.index, at] = rate.detach().clone() if isinstance(rate, Tensor) else rate
        self._updates.append((update, rates))
        if len(self._updates) == 1 and (self._weighs_next or self._count % WEIGHING_INTERVAL == 0):
            self.weighings.extend(filter(None, [self.weigh()]))

    def step_ended(self, records: Sequence[RecordedBatch], *, passed: bool) -> Point | None:
        updates, self._updates = self._updates, []
        if not updates or not passed:
            return None
        loss = norm = 0.0
        for update, _ in updates:
            loss, norm = loss + (update.loss or 0.0), max(update.norm, norm)
        if not math.isfinite(loss + norm):
            return None
        rates = updates[0][1] if len(updates) == 1 else {key: each for _, own in updates for key, each in own.items()}
        point = Point(records[0].place.step, loss, norm, rates)
        if self.spikes or not self.points or norm > JUMP * self.points[-1].norm:
            self._keep_if_a_spike(point, records)
        else:
            self._weighs_next = False
        self.points.append(point)
        self._count += 1
        if self._count <= _BEFORE_A_JUMP:  # an outlier may be the very first, and the second may have diverged
            self.first = min(each.loss for each in self.points)
        if self._count % SMOOTHING == 0:
            self.best = min(self.best, self.level)
        return point

    def went_back_to(self, step: int) -> None:
        while self.points and self.points[-1].step >= step:
            self.points.pop()
        while self.weighings and self.weighings[-1].step > step:
            self.weighings.pop()
        self.spikes, self._weighs_next = [], True

    def weigh(self) -> Weighing | None:
        if self._loop.traits.keeps_weights:
            return None
        named = self._survey.parameters.items()
        trainable = {name: each for name, each in named if each.requires_grad and not nn.parameter.is_lazy(each)}
        squares = partial_norms(list(trainable.values()), 2, self._loop.ranks.device)
        return Weighing(self._loop.step, list(trainable), squares)

    def _keep_if_a_spike(self, point: Point, records: Sequence[RecordedBatch]) -> None:
        """The first step has nothing before it, so it is kept until the next has shown whether it was one."""
        before = [self.points[-back].norm for back in range(1, min(_BEFORE_A_JUMP, len(self.points)) + 1)]
        if self.spikes and self.spikes[-1].jump == math.inf and len(before) == 1:
            is_usual = before[0] / JUMP < point.norm < before[0] * JUMP
            self.spikes = [] if is_usual else self.spikes
        if self.spikes and self.points and self.spikes[0].step < self.points[0].step:
            del self.spikes[0]
        self._weighs_next = not before or point.norm > JUMP * max(before) > 0
        if not self._weighs_next:
            return
        # Of a rise over several steps, the first is the one that tells.
        follows = sum(point.step - spike.step <= SMOOTHING for spike in self.spikes) >= 2
        spike = Spike(point.step, point.norm, point.norm / max(before) if before else math.inf, list(records))
        if _bytes_of(spike) <= MOST_SPIKE_BYTES // MOST_SPIKES and self._loop.ranks.device.type != "cpu":
            spike = Spike(spike.step, spike.norm, spike.jump, [record.on_the_host() for record in records])
        kept = sorted(self.spikes if follows else [*self.spikes, spike], key=lambda each: -each.jump)[:MOST_SPIKES]
        if _bytes_of(spike) > MOST_SPIKE_BYTES // MOST_SPIKES:  # it keeps its place, as it does on the other ranks
            kept = [Spike(each.step, each.norm, each.jump, ()) if each is spike else each for each in kept]
        self.spikes = sorted(kept, key=lambda each: each.step)


def _bytes_of(spike: Spike) -> float:
    if any(record.copy.is_over_limit for record in spike.records):
        return math.inf
    copies = [each.nbytes for record in spike.records for each in record.state.copies().values()]
    return sum(copies) + sum(record.copy.copied_bytes for record in spike.records)
