"""Record: before a batch runs, keep what is needed to undo it and to run it again."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.rng import HostRngCache, RngState
from lightning_nanwatch.guard.clock import Clock, next_sampled
from lightning_nanwatch.guard.results import PASSED, Update, Verdict
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.early_writes import EarlyWrites, WeightsBefore
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import (
    MOST_BYTES,
    ON_DEVICE,
    BatchCopier,
    BatchCopy,
    BatchPosition,
    MicroBatch,
    RecordedBatch,
    StepArgs,
)
from lightning_nanwatch.state.undo_point import UndoPoint

_RECORDING = "recording a step"
_TOO_LARGE = f"the step's batches take more than {MOST_BYTES // 2**20} MiB, and were not kept"


@dataclass
class OpenStep:
    """The micro-batches of one optimizer step, and what has happened to them. The recorder and the guard write it."""

    is_sampled: bool
    """If so, the model and its weights are looked over."""
    weights: WeightsBefore
    retries: int = 0
    follows_a_drop: bool = False
    batches: list[RecordedBatch] = field(default_factory=list)
    restart: UndoPoint | None = None
    """Where an undo goes back to: the first micro-batch, or the first after a validation run within the step."""
    losses: list[tuple[int, Tensor]] = field(default_factory=list)
    """Those that have not been checked yet, each with the position of its micro-batch."""
    had_backward: bool = False
    """In the current micro-batch."""
    is_checked: bool = False
    """Whether an update has been checked since the last backward pass."""
    checks: int = 0
    verdict: Verdict = PASSED
    updates: list[Update] = field(default_factory=list)
    """Those that have passed their check."""
    updated: list[Optimizer] = field(default_factory=list)
    has_bad_loss: bool = False
    """Whether one was applied although its loss is not finite."""
    is_in_history: bool = False
    raised: Incident | None = None
    """Why a micro-batch raised on this rank, if the step went on without it."""
    reraised: Exception | None = None
    """An exception that has been looked at, and is on its way out."""
    without_momentum: list[dict[str, Any]] = field(default_factory=list)
    """States of fused SGD that are to have no momentum after an update that the GradScaler skips."""

    @property
    def was_interrupted(self) -> bool:
        """By a validation run."""
        return self.restart is not self.batches[0].undo_point


class Recorder:
    """A failure here costs the replay and the undo of one step, and never its check."""

    def __init__(self, loop: Loop, tracker: MutableStateTracker, clock: Clock, reporter: Reporter) -> None:
        self.early_writes = EarlyWrites(loop.ranks.device)
        self.devices = [loop.ranks.device]
        self._loop, self._tracker, self._clock, self._reporter = loop, tracker, clock, reporter
        self._copier = BatchCopier()
        self._host = HostRngCache()
        self._next_sampled = 0

    def open(self, retries: int, follows_a_drop: bool) -> OpenStep:
        is_sampled = self._clock.step >= self._next_sampled
        if is_sampled:
            self._next_sampled = next_sampled(self._clock.step + 1)
            self.scan_model()
        try:
            weights = self.early_writes.before_step(self._loop.optimizers, is_sampled)
        except Exception as error:
            self._reporter.failed(_RECORDING, error)
            weights = EarlyWrites(self._loop.ranks.device).before_step((), False)
        return OpenStep(is_sampled, weights, retries, follows_a_drop)

    def reopen(self, step: OpenStep) -> OpenStep:
        """Begin the same step again, after the model's tensors have been replaced."""
        self.scan_model()
        return OpenStep(step.is_sampled, self.early_writes.before_step(self._loop.optimizers, step.is_sampled))

    def scan_model(self) -> None:
        self._reporter.attempt(_RECORDING, self._tracker.renew)
        devices = dict.fromkeys([self._loop.ranks.device, *self._tracker.devices])
        self.devices = [device for device in devices if device.type != "cpu"]
        if not self._loop.traits.keeps_weights and not self._loop.traits.shards_the_model:
            self._reporter.attempt(_RECORDING, self.early_writes.renew, self._tracker.parameters)

    def add(self, step: OpenStep, position: BatchPosition, micro_batch: MicroBatch, args: StepArgs) -> RecordedBatch:
        earlier, room = step.batches, MOST_BYTES
        if earlier:
            room -= sum(other.copy.copied_bytes for other in earlier)
            if earlier[-1].copy.is_over_limit:  # else it would outlive its turn
                earlier[-1] = replace(earlier[-1], copy=BatchCopy(None), obstacle=_TOO_LARGE)
            if any(other.obstacle for other in earlier):
                room = 0
        recorded = self.record(position, micro_batch, args, room, step.restart is None or micro_batch.is_placeholder)
        if earlier and self.devices:
            if sum(other.copy.device_bytes for other in (*earlier, recorded)) > ON_DEVICE:
                recorded = self._reporter.attempt(_RECORDING, recorded.offloaded) or recorded
            earlier[-1].release_batch()
        earlier.append(recorded)
        step.restart = step.restart or recorded.undo_point
        step.had_backward = False
        return recorded

    def record(
        self,
        position: BatchPosition,
        micro_batch: MicroBatch,
        args: StepArgs,
        room: int = MOST_BYTES,
        tensors: bool = True,
    ) -> RecordedBatch:
        """``room`` is in bytes, for the batch. ``tensors``: whether the modules' tensors are copied too."""
        copy = undo_point = outside = obstacle = None
        try:
            copy = self._copier.copy(micro_batch.batch, room)
        except Exception as error:
            self._reporter.failed(_RECORDING, error)
        try:
            undo_point = self._tracker.undo_point(self._loop.logged_tables(), tensors=tensors)
            outside = self._tracker.outside_point() if self._tracker.outside else None
        except Exception as error:
            self._reporter.failed(_RECORDING, error)
        if copy is None or undo_point is None:
            obstacle = "the step could not be recorded"
        elif isinstance(micro_batch.batch, Iterator):  # a replay would use up further batches
            obstacle = "a step that takes dataloader_iter cannot be run again"
        return RecordedBatch(
            position,
            copy or BatchCopy(None),
            args,
            RngState(*self.devices, host=self._host),
            undo_point or UndoPoint([], None),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            micro_batch.samples,
            micro_batch.is_placeholder,
            obstacle,
            id(micro_batch.batch),
            self._clock.step,
            outside,
            micro_batch.redraw,
        )

    def learn_weights(self, step: OpenStep) -> None:
        """On a sampled step."""
        self._reporter.attempt(_RECORDING, self.early_writes.learn_from, step.weights, step.updated)

    def learn_state(self, recorded: RecordedBatch, *, by_content: bool) -> None:
        self._reporter.attempt(_RECORDING, self._tracker.learn, recorded.undo_point, by_content)
