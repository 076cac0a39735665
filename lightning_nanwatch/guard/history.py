"""The recent steps' losses, gradient norms and learning rates, the weights' norms, and the largest spikes' batches."""

import functools
import itertools
import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import GroupKey, LearningRates, Update
from lightning_nanwatch.numerics.norms import partial_norms
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

RECENT_STEPS = 200
SMOOTHING = 8
"""A level is the median of so many losses."""
JUMP = 10
"""A spike's gradient norm is this many times that of each of the steps before it."""
MOST_SPIKES, MOST_SPIKE_BYTES = 4, 64 * 2**20
WEIGHT_NORM_INTERVAL = 25
_BEFORE_A_JUMP = 3
_SHARE_OF_PROGRESS = 0.25
_SIGMAS = 2


def margin_above(best: float, first: float, noise: float = 0.0) -> float:
    """How far a loss has to be above the ``best`` level to count. A constant that is added to it changes nothing."""
    return max(_SHARE_OF_PROGRESS * (first - best), _SIGMAS * noise)


def noise_in(losses: Sequence[float]) -> float:
    """About a normal's sigma, whatever the trend. 0 if there are too few to tell.

    >>> noise_in(range(20, 0, -1)), noise_in([1, 2] * 10)
    (0.0, 1.0)
    """
    triples = zip(losses, losses[1:], losses[2:], strict=False)
    bends = [abs((before + after) / 2 - loss) for before, loss, after in triples]
    return statistics.median_low(bends) if len(losses) >= SMOOTHING else 0.0


@dataclass(frozen=True)
class StepStats:
    """One step, over all its optimizers."""

    step: int
    loss: float
    norm: float
    unread_lrs: dict[GroupKey, float | Tensor]
    objectives: int = 1
    """How many of its updates had a loss of their own. A GAN's step has two."""

    @functools.cached_property
    def lrs(self) -> LearningRates:
        """A tensor is read only now, since that waits for its device."""
        return {key: float(lr) for key, lr in self.unread_lrs.items()}


@dataclass(frozen=True)
class Spike:
    step: int
    norm: float
    jump: float
    batches: Sequence[RecordedBatch]


@dataclass(frozen=True)
class WeightNorms:
    """Each trainable parameter's norm, before a step. It stays on the device until it is needed."""

    step: int
    names: Sequence[str]
    squares: Tensor


class TrainingHistory:
    def __init__(self, loop: Loop, tracker: MutableStateTracker) -> None:
        self.steps: deque[StepStats] = deque(maxlen=RECENT_STEPS)
        self.spikes: list[Spike] = []
        self.weight_norms: deque[WeightNorms] = deque(maxlen=2 * RECENT_STEPS // WEIGHT_NORM_INTERVAL)
        self.first, self.best = math.nan, math.inf
        """The level of the loss at which the run began, and the lowest since."""
        self.needs_weight_norms = True
        """Before the next update."""
        self.jump_norm = self.jump_buffer_norm = -math.inf
        """Above these, the next step's gradients or buffers have jumped. The first has nothing to go by, and counts."""
        self.at_doublings: list[tuple[int, float, float]] = []
        """After 8, 16, 32... updates: their count, the level of the loss, and the gradient norm."""
        self.without_loss: StepStats | None = None
        """The last that was applied although its loss was not finite. It is not among the ``steps``."""
        self.taken_back: list[StepStats] = []
        """By the last rollback."""
        self.rolled_back_to = 0
        self.count = 0
        """Of the steps that it has been given."""
        self._knows_first = False
        self._loop, self._tracker = loop, tracker
        self._lrs: dict[GroupKey, float | Tensor] = {}
        self._last_turns: dict[int, Update] = {}

    def resume(self, first: float | None, best: float | None) -> None:
        if first is not None and best is not None:
            self.first, self.best, self._knows_first = first, best, True

    @property
    def level(self) -> float:
        losses = [stats.loss for stats in self.last(SMOOTHING)]
        return statistics.median_low(losses) if losses else math.nan

    @property
    def noise(self) -> float:
        return noise_in([stats.loss for stats in self.last(4 * SMOOTHING)])

    def last(self, count: int) -> list[StepStats]:
        """Newest first."""
        return list(itertools.islice(reversed(self.steps), count))

    def note_lrs(self, update: Update) -> None:
        for at, group in enumerate(update.optimizer.param_groups):
            if (lr := group.get("lr")) is not None:
                self._lrs[update.index, at] = lr.detach().clone() if isinstance(lr, Tensor) else lr

    def add(self, step: OpenStep) -> bool:
        """A step that has passed. Returns whether it has anything to go by."""
        lrs, self._lrs = self._lrs, {}
        loss = norm = buffer_norm = 0.0
        objectives, updates = 0, step.updates
        if self._loop.traits.optimizers_take_turns and updates and not step.has_bad_loss:
            # One's loss says nothing beside another's, so a step stands for the last turn of each.
            self._last_turns |= {update.index: update for update in updates}
            objectives, updates, self._lrs = 1, list(self._last_turns.values()), dict(lrs)
        for update in updates:
            loss += update.loss or 0.0
            norm, buffer_norm = max(update.norm, norm), max(update.buffer_norm, buffer_norm)
            objectives += update.loss is not None
        if step.updates:
            self.jump_norm, self.jump_buffer_norm = JUMP * norm, JUMP * buffer_norm
        if step.updates and step.has_bad_loss:
            self.without_loss = StepStats(step.batches[0].position.step, math.nan, norm, lrs)
        if not step.updates or step.has_bad_loss or not math.isfinite(loss + norm):
            return False
        stats = StepStats(step.batches[0].position.step, loss, norm, lrs, objectives)
        may_be_a_spike = len(self.steps) < 2 or norm > JUMP * self.steps[-1].norm
        is_a_spike = may_be_a_spike and self._keep_if_a_spike(stats, step.batches)
        self.steps.append(stats)
        if self.spikes and self.spikes[0].step < self.steps[0].step:
            del self.spikes[0]
        self.count = count = self.count + 1
        is_doubling = count.bit_count() == 1
        is_early = is_doubling and count < WEIGHT_NORM_INTERVAL  # weights change fastest at the start
        self.needs_weight_norms = is_a_spike or is_early or count % WEIGHT_NORM_INTERVAL == 0
        if count <= _BEFORE_A_JUMP and not self._knows_first:
            self.first = min(earlier.loss for earlier in self.steps)  # the very first may be an outlier
        if count % SMOOTHING == 0:
            self.best = min(self.best, level := self.level)
            if is_doubling:
                self.at_doublings.append((count, level, statistics.median_low(s.norm for s in self.last(SMOOTHING))))
        return True

    def roll_back_to(self, step: int) -> int:
        """Returns how many updates that takes back."""
        lost = max((self.steps[0].step if self.steps else self._loop.step) - step, 0)
        self.taken_back, self.rolled_back_to, self._last_turns = [], step, {}
        while self.steps and self.steps[-1].step >= step:
            self.taken_back.insert(0, self.steps.pop())
        while self.weight_norms and self.weight_norms[-1].step > step:
            self.weight_norms.pop()
        self.spikes, self.at_doublings, self.needs_weight_norms = [], [], True
        self.without_loss = None
        self.jump_norm = self.jump_buffer_norm = -math.inf
        return lost + len(self.taken_back)

    def keep_weight_norms(self) -> None:
        if self._loop.traits.can_report_divergence:
            self.weight_norms.append(self.measure_weights())

    def measure_weights(self) -> WeightNorms:
        named = self._tracker.parameters.items()
        trainable = {name: param for name, param in named if param.requires_grad and not is_lazy(param)}
        squares = partial_norms(list(trainable.values()), 2, self._loop.ranks.device)
        return WeightNorms(self._loop.step, list(trainable), squares)

    def _keep_if_a_spike(self, stats: StepStats, batches: Sequence[RecordedBatch]) -> bool:
        """The first step has nothing before it, so it is kept until the next has shown whether it was one."""
        before = [earlier.norm for earlier in self.last(_BEFORE_A_JUMP)]
        is_second_and_usual = len(before) == 1 and before[0] / JUMP < stats.norm < before[0] * JUMP
        if is_second_and_usual and self.spikes and self.spikes[-1].jump == math.inf:
            self.spikes = []
        if before and not stats.norm > JUMP * max(before) > 0:
            return False
        if _bytes_of(batches) > MOST_SPIKE_BYTES // MOST_SPIKES:
            batches = []  # the spike keeps its place, as it does on the other ranks
        elif self._loop.ranks.device.type != "cpu":
            batches = [recorded.offloaded() for recorded in batches]
        spike = Spike(stats.step, stats.norm, stats.norm / max(before) if before else math.inf, list(batches))
        largest = sorted([*self.spikes, spike], key=lambda other: -other.jump)[:MOST_SPIKES]
        self.spikes = sorted(largest, key=attrgetter("step"))
        return True


def _bytes_of(batches: Sequence[RecordedBatch]) -> float:
    if any(recorded.copy.is_over_limit for recorded in batches):
        return math.inf
    copies = [tensor.nbytes for recorded in batches for tensor in recorded.undo_point.copies().values()]
    return sum(copies) + sum(recorded.copy.copied_bytes for recorded in batches)
