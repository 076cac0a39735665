"""One run of a hand-written loop: its counters, its logging, its evaluations, and the mistakes of its caller."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lightning_nanwatch.base import loop_terms
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import Continue
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations.hosted_run import HostedRun
from lightning_nanwatch.integrations.loggers import Loggers
from lightning_nanwatch.integrations.plain.batches import Batches
from lightning_nanwatch.integrations.plain.evaluation import Evaluation
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments, as_list
from lightning_nanwatch.integrations.plain.training import LossFunction, PlainAdapter
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch

_NOT_RESTORED = (
    "the rollback has restored the model and the optimizers. An average of the weights that your loop keeps outside "
    "the model, such as an EMA or a target network, is not restored. Pass it to LoopWatch in also_restore=[...]."
)


def _terms_of(given: LoopArguments) -> loop_terms.LoopTerms:
    if given.accelerator is not None:
        return loop_terms.ACCELERATE
    return loop_terms.PLAIN if given.fabric is None else loop_terms.FABRIC


class PlainSink(Loggers):
    step = every_n_steps = 0
    is_main = True

    def __init__(self, loggers: list[Any], every_n_steps: int, rank: int) -> None:
        super().__init__(lambda: loggers)
        self.every_n_steps, self.is_main = every_n_steps, rank == 0


class PlainRun(HostedRun):
    def __init__(self, given: LoopArguments, loggers: list[Any], every_n_steps: int) -> None:
        loop = PlainLoop(given, self.state_dict)
        self._sink, self._loggers = PlainSink(loggers, every_n_steps, loop.ranks.rank), loggers
        super().__init__(loop, Reporter(self._sink, _terms_of(given)), uuid.uuid4().hex)
        self.should_stop = False
        self._batches = self._evaluation_batches = Batches(None, Patches(), None)
        self._started: tuple[Guard, PlainAdapter] | None = None
        self._evaluation: Evaluation | None = None
        self._all = self._chosen = tuple(range(len(loop.optimizers)))
        self._in_this_step = self._epoch = 0
        self._scheduled: list[object] = []

    def watch(self, dataloader: Any) -> None:
        self._batches = Batches(dataloader, self._patches, self.options.id_key)
        self._evaluation_batches = Batches(None, self._patches, self.options.id_key, "evaluate() knows no dataloader")

    def step(self, loss_fn: LossFunction, batch: Any, optimizer: Any, *, update_now: bool) -> Any:
        loop = self.loop
        loop.given.refuse_join()
        chosen = self._choose(optimizer)
        guard, adapter = self._started or self._start()
        self._check_the_callers_side(update_now)
        if self._evaluation is not None and not loop.ranks.has_peers:
            self._end_evaluation(guard)
        length = self._batches.in_an_epoch
        self.batches_seen += not loop.traits.optimizers_take_turns or self._batches.begin_turn()
        self._epoch, batch_idx = divmod(self.batches_seen - 1, length) if length else (0, self.batches_seen - 1)
        so_far, self._in_this_step = self._in_this_step + 1, 0  # an exception abandons the whole step
        accelerator = loop.given.accelerator
        last = update_now or so_far == loop.accumulation if accelerator is None else accelerator.sync_gradients
        position = BatchPosition("train", loop.step, self._epoch, batch_idx, 0, batch_idx + 1, batch_idx + 1 == length)
        samples = self.reporter.attempt("telling a batch's samples", self._batches.samples, batch)
        result = adapter.step(position, MicroBatch(batch, samples), loss_fn, chosen, last=last)
        self._in_this_step = 0 if last else so_far
        if last:
            self._after_deciding(adapter.driver.outcome)
            if self.reporter.is_logged(None):
                guard.log_counters()
                if loop.ranks.has_peers and not self.is_closed:
                    self._end_evaluation(guard)
            self.reporter.flush()
            self._sink.step += 1
        return result

    def evaluate(self, function: Callable[[Any], Any], batch: Any) -> Any:
        """It holds no collective, since only some ranks may evaluate."""
        has_peers = self.loop.ranks.has_peers
        if self.is_closed or has_peers and self._started is None:
            with torch.no_grad():
                return self.loop.call(batch, function)
        guard, adapter = self._started or self._start()
        if self._evaluation is None:
            if not has_peers and not self._in_this_step:
                self._after_deciding(adapter.driver.catch_up(thorough=False))
            self._evaluation = Evaluation(self.loop, guard, "validate", self._epoch)
        samples = self.reporter.attempt("telling a batch's samples", self._evaluation_batches.samples, batch)
        return self._evaluation.run(function, MicroBatch(batch, samples))

    def catch_up(self) -> None:
        """On all ranks, after the last step."""
        if self._started is not None and not self.is_closed:
            self._end_evaluation(self._started[0])
            if not self._in_this_step:
                self._after_deciding(self._started[1].driver.catch_up(thorough=True, is_the_end=True))

    def close(self, error: BaseException | None = None) -> None:
        self.loop.precision.close()
        super().close(error)

    def _start(self) -> tuple[Guard, PlainAdapter]:
        loop = self.loop
        loop.given.check_at_first_step()
        trackers = getattr(loop.given.accelerator, "trackers", ())  # init_trackers often comes just before the loop
        boards = [tracker.tracker for tracker in trackers if tracker.name == "tensorboard" and self._sink.is_main]
        self._loggers += [board for board in boards if board not in self._loggers]
        self._sink.step, self._scheduled = loop.step, self._scheduler_counts()
        folders = (logger.log_dir for logger in self._loggers if getattr(logger, "log_dir", None))
        guard = self._start_guard(next(folders, getattr(loop.given.accelerator, "project_dir", None) or "."))
        self._started = guard, PlainAdapter(loop, guard, self._patches, self._stop)
        return self._started

    def _stop(self, error: NonFiniteError | None) -> None:
        self.should_stop = True
        self.close(error)

    def _choose(self, optimizer: Any) -> tuple[int, ...]:
        """The positions of the optimizers that a loss is for."""
        loop, chosen = self.loop, self._all
        if optimizer is not None:
            wanted = set(map(id, as_list(optimizer)))
            chosen = tuple(index for index in self._all if id(loop.given.optimizers[index]) in wanted)
            if not chosen or len(chosen) < len(wanted):
                raise ValueError("step's optimizer= must be one that LoopWatch was given, or a list of such.")
        if self._in_this_step and chosen != self._chosen:
            raise ValueError(
                "Gradients are being accumulated for another optimizer. Give one optimizer all the batches of its "
                "update before the next has its turn, or do without accumulation."
            )
        if chosen != self._all and not loop.traits.optimizers_take_turns:
            loop.traits = replace(loop.traits, optimizers_take_turns=True)
        self._chosen = chosen
        return chosen

    def _end_evaluation(self, guard: Guard) -> None:
        """On all ranks."""
        evaluation, self._evaluation = self._evaluation, None
        if self.loop.ranks.any(evaluation is not None):
            (evaluation or Evaluation(self.loop, guard, "validate", self._epoch)).end()

    def _after_deciding(self, outcome: Continue) -> None:
        self._scheduled = self._scheduler_counts()
        if outcome.was_rolled_back:
            self._lower_state_dicts()
            if not self.loop.given.also_restore:
                self.reporter.notice(_NOT_RESTORED)

    def _scheduler_counts(self) -> list[object]:
        ours = self.loop.schedulers[: len(self.loop.given.schedulers)]
        return [getattr(scheduler, "last_epoch", None) for scheduler in ours]

    def _check_the_callers_side(self, update_now: bool) -> None:
        if self.is_closed:
            raise RuntimeError("This LoopWatch has ended its run. Leave the loop when watch.should_stop is true.")
        if torch.is_autocast_enabled(self.loop.ranks.device.type):
            raise ValueError("watch.step() runs the backward pass too. Call it outside autocast, and pass autocast=.")
        if update_now and self.loop.given.accelerator is not None:
            raise ValueError("accelerator.accumulate() decides when to update. Leave update_now out.")
        if self._scheduler_counts() != self._scheduled:
            raise RuntimeError(
                "LoopWatch steps scheduler= after each update. Take scheduler.step() out of your loop, or pass it as "
                "epoch_scheduler=."
            )
