"""Record: before a batch runs, keep what is needed to undo it and to run it again."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from lightning_nanwatch.base.rng import HostRngCache, RngState
from lightning_nanwatch.guard.open_step import OpenStep
from lightning_nanwatch.guard.policy import next_sampled
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.early_writes import EarlyWrites
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import (
    MOST_BYTES,
    ON_DEVICE,
    BatchCopier,
    BatchCopy,
    BatchPosition,
    MicroBatch,
    RecordedBatch,
)
from lightning_nanwatch.state.undo_point import UndoPoint

_TOO_LARGE = f"the step's batches take more than {MOST_BYTES // 2**20} MiB, and were not kept"


class Recorder:
    """A failure here costs the replay and the undo of one step, and never its check."""

    def __init__(self, loop: Loop, survey: MutableStateTracker, reporter: Reporter) -> None:
        self.early_writes = EarlyWrites(loop.ranks.device)
        self._loop, self._survey, self._attempt = loop, survey, reporter.attempt
        self._failed = functools.partial(reporter.failed, "recording a step")
        self._sees_weights = not loop.traits.keeps_weights and not loop.traits.shards_the_model
        self._copier = BatchCopier()
        self._host, self.devices = HostRngCache(), [loop.ranks.device]
        self.number = -1
        """That of the step that was opened last."""
        self._next_survey = 0

    def open(self, retries: int = 0) -> OpenStep:
        self.number += not retries
        surveyed = self.number == self._next_survey
        if surveyed:
            self._next_survey = next_sampled(self.number + 1)
            self.survey()
        try:
            before = self.early_writes.before_step(self._loop.optimizers, surveyed)
        except Exception as error:
            self._failed(error)
            before = EarlyWrites(self._loop.ranks.device).before_step((), False)
        return OpenStep(surveyed, before, retries)

    def reopen(self, step: OpenStep) -> OpenStep:
        """Begin the same step again, after the model's tensors have been replaced."""
        self.survey()
        return OpenStep(step.is_surveyed, self.early_writes.before_step(self._loop.optimizers, step.is_surveyed))

    def survey(self) -> None:
        self._attempt("recording a step", self._survey.renew)
        devices = dict.fromkeys([self._loop.ranks.device, *self._survey.devices])
        self.devices = [each for each in devices if each.type != "cpu"]
        if self._sees_weights:
            self._attempt("recording a step", self.early_writes.renew, self._survey.parameters)

    def add(self, step: OpenStep, place: BatchPosition, portion: MicroBatch, rest: tuple[Any, ...]) -> RecordedBatch:
        room = MOST_BYTES - sum(record.copy.copied_bytes for record in step.records) if step.records else MOST_BYTES
        if step.records and step.records[-1].copy.is_over_limit:  # else it would outlive its turn
            step.records[-1] = dataclasses.replace(step.records[-1], copy=BatchCopy(None), obstacle=_TOO_LARGE)
        if step.records and any(record.obstacle for record in step.records):
            room = 0
        record = self.take(place, portion, rest, room, tensors=step.restart is None or portion.weightless)
        if (
            self.devices
            and step.records
            and sum(each.copy.device_bytes for each in (*step.records, record)) > ON_DEVICE
        ):
            record = self._attempt("recording a step", record.on_the_host) or record
        if self.devices and step.records:
            step.records[-1].let_go_of_the_batch()
        step.records.append(record)
        step.restart, step.had_backward = step.restart or record.state, False
        return record

    def take(
        self,
        place: BatchPosition,
        portion: MicroBatch,
        rest: tuple[Any, ...],
        room: int = MOST_BYTES,
        *,
        tensors: bool = True,
    ) -> RecordedBatch:
        copy = state = outside = obstacle = None
        try:
            copy = self._copier.copy(portion.batch, room)
        except Exception as error:
            self._failed(error)
        try:
            state = self._survey.undo_point(self._loop.logged_tables(), tensors=tensors)
            outside = self._survey.outside_point() if self._survey.outside else None
        except Exception as error:
            self._failed(error)
        if copy is None or state is None:
            obstacle = "the step could not be recorded"
        elif isinstance(portion.batch, Iterator):  # a replay would use up further batches
            obstacle = "a step that takes dataloader_iter cannot be run again"
        return RecordedBatch(
            place,
            copy or BatchCopy(None),
            rest,
            RngState(*self.devices, host=self._host),
            state or UndoPoint([], None),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            portion.contents,
            portion.weightless,
            obstacle,
            id(portion.batch),
            self.number,
            outside,
        )

    def learn_weights(self, step: OpenStep) -> None:
        """On a sampled step."""
        self._attempt("recording a step", self.early_writes.learn_from, step.weights, step.updated)

    def learn_state(self, record: RecordedBatch, *, by_content: bool) -> None:
        self._attempt("recording a step", self._survey.learn, record.state, by_content)
