"""One run of a hand-written loop: its counters, its logging, what it saves, and its end."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import Continue
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations.ddp_comm_hooks import guard_comm_hooks
from lightning_nanwatch.integrations.loggers import Loggers
from lightning_nanwatch.integrations.plain.batches import Batches
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.training import LossFunction, PlainAdapter
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch
from lightning_nanwatch.state.training_state import state_of


class PlainSink(Loggers):
    step = every_n_steps = 0
    is_main = True

    def __init__(self, loggers: list[Any], every_n_steps: int, rank: int) -> None:
        super().__init__(lambda: loggers)
        self.every_n_steps, self.is_main = every_n_steps, rank == 0


class PlainRun(Setup):
    loop: PlainLoop

    def __init__(self, loop: PlainLoop, loggers: list[Any], every_n_steps: int) -> None:
        self._sink = PlainSink(loggers, every_n_steps, loop.ranks.rank)
        super().__init__(loop, Reporter(self._sink), uuid.uuid4().hex)
        self.batches_seen = 0
        self.should_stop = self._is_closed = False
        self._folder = next((f"{logger.log_dir}/" for logger in loggers if getattr(logger, "log_dir", None)), "./")
        self._batches = Batches(None, Patches(), None)
        self._started: tuple[Guard, PlainAdapter] | None = None
        self._in_this_step = 0
        self._scheduled: object = None
        self._final_edits: list[saved_lr.Edit] | None = None
        self._lowers_state_dicts = False

    def watch(self, dataloader: Any) -> None:
        self._batches = Batches(dataloader, self._patches, self.options.id_key)

    def resume(self, steps: int, batches: int) -> None:
        if self._started is not None:
            raise RuntimeError("Load a LoopWatch's state before its first step.")
        self.loop.step, self.batches_seen = steps, batches

    def saved_lr_edits(self) -> list[saved_lr.Edit]:
        if self._final_edits is not None:
            return self._final_edits.copy()
        return self.options.lr_cap.edits_for_saving(self.loop, self.reporter)

    def step(self, loss_fn: LossFunction, batch: Any, *, update_now: bool) -> Tensor:
        self.loop.given.refuse_join()
        guard, adapter = self._started or self._start()
        self._check_the_callers_side()
        loop, length = self.loop, self._batches.in_an_epoch
        epoch, batch_idx = divmod(self.batches_seen, length) if length else (0, self.batches_seen)
        self.batches_seen += 1
        so_far, self._in_this_step = self._in_this_step + 1, 0  # an exception abandons the whole step
        last = update_now or so_far == loop.accumulation
        position = BatchPosition("train", loop.step, epoch, batch_idx, 0, batch_idx + 1, batch_idx + 1 == length)
        samples = self.reporter.attempt("telling a batch's samples", self._batches.samples, batch)
        loss = adapter.step(position, MicroBatch(batch, samples), loss_fn, last=last)
        self._in_this_step = 0 if last else so_far
        if last:
            self._after_deciding(adapter.driver.outcome)
            if self.reporter.is_logged(None):
                guard.log_counters()
            self.reporter.flush()
            self._sink.step += 1
        return loss

    def catch_up(self) -> None:
        """On all ranks, after the last step."""
        if self._started is not None and not self._is_closed and not self._in_this_step:
            self._after_deciding(self._started[1].driver.catch_up(thorough=True, is_the_end=True))

    def close(self, error: BaseException | None = None) -> None:
        """It holds no collective."""
        if self._is_closed:
            return
        self._is_closed, loop = True, self.loop
        loop.precision.close()
        self._patches.close()
        if self._started is not None:
            guard = self._started[0]
            guard.hooks.call("training_ended")
            # No cap is applied from here on, and the loop may yet save its state or go on by itself.
            self._final_edits = edits = self.saved_lr_edits()
            self.reporter.attempt("lowering the learning rate", saved_lr.apply, loop.optimizers, loop.schedulers, edits)
            guard.summarizer.finish(error)

    def _start(self) -> tuple[Guard, PlainAdapter]:
        loop = self.loop
        loop.given.check_at_first_step()
        self._sink.step, self._scheduled = loop.step, getattr(loop.given.scheduler, "last_epoch", None)
        guard = self.make_guard(lambda: loop.ranks.gather(f"{self._folder}nanwatch")[0], fits=True)
        guard_comm_hooks(guard, lambda: loop.wrapper)
        self._started = guard, PlainAdapter(loop, guard, self._patches, self._stop)
        self._lower_state_dicts()
        return self._started

    def _stop(self, error: NonFiniteError | None) -> None:
        self.should_stop = True
        self.close(error)

    def _after_deciding(self, outcome: Continue) -> None:
        self._scheduled = getattr(self.loop.given.scheduler, "last_epoch", None)
        if outcome.was_rolled_back and not self._is_closed:
            self._lower_state_dicts()

    def _lower_state_dicts(self) -> None:
        """The loop writes its own checkpoints, so a cap on the learning rate has to be in each ``state_dict()``."""
        if self._lowers_state_dicts or not self.options.lr_cap.rates:
            return
        self._lowers_state_dicts = True
        for key, owners in (("optimizer_states", self.loop.optimizers), ("lr_schedulers", self.loop.schedulers)):
            for index, owner in enumerate(owners):
                original = owner.state_dict if isinstance(owner, Optimizer) else partial(state_of, owner)
                self._patches.set(
                    owner, "state_dict", _LoweredStateDict(owner, original, (key, index), self.saved_lr_edits)
                )

    def _check_the_callers_side(self) -> None:
        if self._is_closed:
            raise RuntimeError("This LoopWatch has ended its run. Leave the loop when watch.should_stop is true.")
        if torch.is_autocast_enabled(self.loop.ranks.device.type):
            raise ValueError("watch.step() runs the backward pass too. Call it outside autocast, and pass autocast=.")
        if getattr(self.loop.given.scheduler, "last_epoch", None) != self._scheduled:
            raise RuntimeError(
                "LoopWatch steps scheduler= after each update. Take scheduler.step() out of your loop, or pass it as "
                "epoch_scheduler=."
            )


@dataclass(frozen=True)
class _LoweredStateDict:
    owner: Any
    original: Callable[[], Any]
    at: tuple[str, int]
    edits: Callable[[], Sequence[saved_lr.Edit]]

    def __call__(self) -> Any:
        return saved_lr.edited(self.original(), self.edits(), at=self.at)

    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that is pickled or copied whole has its own method back."""
        return partial, (type(self.owner).state_dict, self.owner)
