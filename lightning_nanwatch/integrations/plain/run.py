"""One run of a hand-written loop: its counters, its scheduler, its logging, and its end."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.verdicts import GoOn, Stop
from lightning_nanwatch.integrations.hook_state import guard_hook_state
from lightning_nanwatch.integrations.loggers import Loggers
from lightning_nanwatch.integrations.plain.batches import Batches
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.saved_rates import lower_in_state_dicts
from lightning_nanwatch.integrations.plain.stepper import LossFunction, Stepper
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch


class PlainSink(Loggers):
    def __init__(self, loggers: list[Any], every_n_steps: int, rank: int) -> None:
        super().__init__(lambda: loggers)
        self.steps, self._every_n_steps, self._rank = 0, every_n_steps, rank

    @property
    def step(self) -> int:
        return self.steps

    @property
    def every_n_steps(self) -> int:
        return self._every_n_steps

    @property
    def is_main(self) -> bool:
        return self._rank == 0


class PlainRun(Setup):
    loop: PlainLoop

    def __init__(self, loop: PlainLoop, loggers: list[Any], every_n_steps: int) -> None:
        self._sink = PlainSink(loggers, every_n_steps, loop.ranks.rank)
        super().__init__(loop, Reporter(self._sink))
        self.batches_seen = 0
        self.should_stop = self.is_closed = False
        self._folder = (
            next((str(each.log_dir) for each in loggers if getattr(each, "log_dir", None)), ".") + "/nanwatch"
        )
        self._batches = Batches(None, Patches(), None)
        self._started: tuple[Guard, Stepper] | None = None
        self._in_this_step = 0
        self._scheduled: object = None
        self._lowers_saved_rates = False

    @property
    def has_started(self) -> bool:
        return self._started is not None

    def watch(self, dataloader: Any) -> None:
        self._batches = Batches(dataloader, self._patches, self.id_key)

    def step(self, loss_fn: LossFunction, batch: Any, *, update_now: bool) -> Tensor:
        self.loop.recipe.refuse_join()
        guard, stepper = self._started or self._start()
        self._check_the_callers_side()
        loop, length = self.loop, self._batches.in_an_epoch
        epoch, batch_idx = divmod(self.batches_seen, length) if length else (0, self.batches_seen)
        self.batches_seen, self._in_this_step = self.batches_seen + 1, self._in_this_step + 1
        last = update_now or self._in_this_step == loop.accumulation
        place = BatchPosition("train", loop.steps, epoch, batch_idx, 0, batch_idx + 1, batch_idx + 1 == length)
        contents = self.reporter.attempt("telling a batch's records", self._batches.contents, batch)
        self._in_this_step, so_far = 0, self._in_this_step  # an exception abandons the whole step
        loss, outcome = stepper.run(place, MicroBatch(batch, contents), loss_fn, last=last)
        self._in_this_step = 0 if last else so_far
        if last:
            self._after_update(guard, self._obey(outcome))
        return loss

    def catch_up(self) -> None:
        """On all ranks, between two steps."""
        if self._started is not None and not self.is_closed and not self._in_this_step:
            self._obey(self._started[0].catch_up(thorough=True))

    def close(self, error: BaseException | None = None) -> None:
        """It holds no collective."""
        if self.is_closed:
            return
        self.is_closed = True
        self.loop.precision.close()
        self._patches.close()
        if self._started is not None:
            guard = self._started[0]
            guard.crew.tell("training_ended")
            # No cap is applied from here on, and the loop may yet save its state or go on by itself.
            edits = self.lowered_rates()
            self.lowered_rates = edits.copy
            if edits:
                loop = self.loop
                self.reporter.attempt(
                    "lowering the learning rate", saved_lr.apply, loop.optimizers, loop.schedulers, edits
                )
            self.reporter.finish(lambda: guard.account.verdict(error))

    def _start(self) -> tuple[Guard, Stepper]:
        self.loop.recipe.check_at_first_step()
        self._sink.steps, self._scheduled = self.loop.steps, self._scheduler_count()
        folder = self.policy and self.policy.dirpath or self.loop.ranks.gather(self._folder)[0]
        guard = self.make_guard(folder, fits=True)
        guard_hook_state(guard, lambda: self.loop.wrapper)
        self._started = guard, (stepper := Stepper(self.loop, guard))
        stepper.refuse_other_updates(self._patches)
        self._lower_saved_rates()
        return self._started

    def _lower_saved_rates(self) -> None:
        if self.is_capped() and not self._lowers_saved_rates:
            self._lowers_saved_rates = True
            lower_in_state_dicts(self._patches, self.loop, self.lowered_rates)

    def _check_the_callers_side(self) -> None:
        if self.is_closed:
            raise RuntimeError("This LoopWatch has ended its run. Leave the loop when watch.should_stop is true.")
        if torch.is_autocast_enabled(self.loop.ranks.device.type):
            raise ValueError("watch.step() runs the backward pass too. Call it outside autocast, and pass autocast=.")
        if self._scheduler_count() != self._scheduled:
            raise RuntimeError(
                "LoopWatch steps scheduler= after each update. Take scheduler.step() out of your loop, or pass it as "
                "epoch_scheduler=."
            )

    def _scheduler_count(self) -> object:
        return getattr(self.loop.recipe.scheduler, "last_epoch", None)

    def _obey(self, outcome: GoOn | Stop) -> GoOn:
        self._scheduled = self._scheduler_count()  # a rollback sets it
        if isinstance(outcome, GoOn):
            if outcome.was_rolled_back:
                self._lower_saved_rates()
            return outcome
        self.should_stop = True
        self.close(outcome.error)
        if outcome.error is not None:
            raise outcome.error
        return outcome.meanwhile

    def _after_update(self, guard: Guard, go_on: GoOn) -> None:
        scheduler, is_held = self.loop.recipe.scheduler, go_on.was_dropped and guard.crew.holds_schedulers
        if scheduler is not None and not is_held and not go_on.was_rolled_back:
            scheduler.step()
            self._scheduled = self._scheduler_count()
        if self.reporter.is_logged(None):
            self.reporter.log_counters()
        self.reporter.flush()
        self._sink.steps += 1
