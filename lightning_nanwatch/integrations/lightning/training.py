"""Where the guard meets Lightning's training loop: around each batch, and at its end."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.base.optimizers import hold_schedulers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.verdicts import GoOn, Retry, Stop
from lightning_nanwatch.integrations.deepspeed import strategy as engine
from lightning_nanwatch.integrations.deepspeed.updates import EngineUpdates
from lightning_nanwatch.integrations.lightning import end_hooks, internals, retry, strategies
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.updates import Updates, eager
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch
from lightning_nanwatch.state.undo_point import UndoPoint

_GO_ON = GoOn()


class Ran(NamedTuple):
    """One batch, after it has run."""

    batch: Any
    output: Any
    outcome: GoOn | Retry | Stop
    has_raised: bool


class Training:
    def __init__(
        self, loop: TrainerLoop, guard: Guard, loaders: Loaders, patches: Patches, is_active: Callable[[], bool]
    ) -> None:
        self._loop, self._trainer, self._guard, self._loaders = loop, loop.trainer, guard, loaders
        self._patches, self._is_active = patches, is_active
        self._batch_patches, self._hook_patches = Patches(), patches.enter_context(Patches())
        self._go_on, self._is_weightless, self._has_raised = GoOn(), False, False
        self._has_hook_patches = self._is_guarded = False
        self._is_manual = loop.traits.is_manual
        self._rates: UndoPoint | None = None
        self._may_set_rates = True
        """Under automatic optimization, the first step shows whether ``training_step`` does."""
        trainer = self._trainer
        self._updates: Updates | EngineUpdates
        if engine.is_used(trainer.strategy):
            self._updates = EngineUpdates(trainer, guard)
        else:
            self._updates = Updates(trainer, guard, self._hold_manual_schedulers, self._survives_in_update)
        self._updates.install(patches)
        loop.precision.keep_patched(self._install_in_plugin)
        for kind in ("automatic", "manual"):
            wrap(patches, trainer, f"trainer.fit_loop.epoch_loop.{kind}_optimization.run", self._batch)
        wrap(patches, trainer, "trainer.strategy.training_step", self._training_step)
        wrap(patches, trainer, "trainer.strategy.backward", eager(self._backward))
        wrap(patches, trainer, "trainer.fit_loop.epoch_loop.update_lr_schedulers", self._update_schedulers)
        wrap(patches, trainer, "trainer._logger_connector.on_batch_end", self._batch_end)

    def obey(self, outcome: GoOn | Stop) -> GoOn:
        if isinstance(outcome, GoOn):
            return outcome
        if outcome.error is not None:
            raise outcome.error
        self._trainer.should_stop = True
        internals.allow_early_stop(self._patches, self._trainer)
        return outcome.meanwhile

    def _install_in_plugin(self, patches: Patches) -> None:
        self._updates.install_in_plugin(patches)
        wrap(patches, self._trainer, "trainer.precision_plugin.post_backward", eager(self._post_backward))

    def _batch(self, run: Callable[..., Any], *args: Any) -> Any:
        """The last argument holds those of ``training_step``, by name."""
        self._go_on, self._is_guarded = _GO_ON, self._is_active()
        if not self._is_guarded:
            return run(*args)
        trainer, (batch, *rest) = self._trainer, args[-1].values()
        place = internals.place_of(trainer, "train", trainer.fit_loop.epoch_loop.batch_idx)
        if self._may_set_rates and not self._guard.is_in_a_step:
            self._rates = retry.rates_point(self._loop)
        ran = self._run(run, args, place, MicroBatch(batch, self._loaders.contents(batch, "train")), tuple(rest))
        while isinstance(ran.outcome, Retry):
            ran = retry.take_again(trainer, ran.outcome, functools.partial(self._run, run, args), self._rates)
        if self._rates and not self._is_manual and not self._guard.is_in_a_step and not self._rates.rebound():
            self._rates, self._may_set_rates = None, False
        self._go_on = ran.outcome if isinstance(ran.outcome, GoOn) else self.obey(ran.outcome)
        if ran.has_raised or ran.batch is not batch:
            self._has_hook_patches = True
            without_output = self._guard.reporter if ran.has_raised else None
            end_hooks.hand_over(self._hook_patches, trainer, "on_train_batch_end", ran.batch, without_output)
        return ran.output

    def _run(
        self,
        run: Callable[..., Any],
        args: tuple[Any, ...],
        place: BatchPosition,
        given: MicroBatch,
        rest: tuple[Any, ...],
    ) -> Ran:
        guard, is_manual, self._has_raised = self._guard, self._is_manual, False
        try:
            with self._batch_patches as patches:
                portion = guard.begin_batch(place, given, rest, patches)
                if portion.batch is not given.batch:
                    internals.begin_logged_batch(self._trainer, portion.batch, is_new=False)
                arguments = OrderedDict(zip(args[-1], (portion.batch, *rest), strict=True))
                self._updates.gradients_changed()
                self._updates.is_watching, self._is_weightless = True, portion.is_placeholder
                output = run(arguments) if is_manual else run(args[0], place.batch_idx, arguments)
        except BaseException as error:
            self._updates.is_watching = False
            if isinstance(error, Exception):
                self._raised(error, None)
            guard.abandon()
            raise
        self._updates.is_watching = False
        has_ended = self._updates.has_ended
        more_follow = not is_manual and internals.is_accumulating(self._trainer) if has_ended is None else not has_ended
        more_follow = more_follow and not internals.skips_backward(self._trainer)  # no update joins such batches
        loss = output.get("loss") if is_manual else None
        return Ran(portion.batch, output, guard.end_batch(more_follow=more_follow, loss=loss), self._has_raised)

    def _raised(self, error: Exception, where: str | None) -> GoOn | Retry | None:
        if internals.is_control_flow(error):
            return None
        may_drop = all(map(self._guard.may_drop_next, self._trainer.optimizers))
        can_go_on = where is not None and may_drop and strategies.can_go_on_after(self._trainer, where)
        watching, self._updates.is_watching = self._updates.is_watching, False
        self._batch_patches.close()  # what watches the batch is not to see the replays
        try:
            outcome = self._guard.raised(error, can_go_on=can_go_on, can_restart=can_go_on and where == "forward")
        finally:
            self._updates.is_watching = watching
        self._has_raised |= isinstance(outcome, GoOn)
        return outcome

    def _training_step(self, step: Callable[..., Any], *args: Any) -> Any:
        try:
            return step(*args)
        except Exception as error:
            outcome = self._raised(error, "forward") if self._updates.is_watching else None
            if outcome is None:
                raise
        if isinstance(outcome, Retry):
            ((_, portion),) = outcome.batches
            assert portion is not None
            return step(portion.batch, *args[1:])
        if not self._is_manual:
            return strategies.stand_in_loss(self._trainer)
        internals.untoggle(self._loop.module)
        internals.finish_manual_step(self._trainer)
        return torch.full((), math.nan, device=self._loop.ranks.device)

    def _backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._updates.is_watching:
            return backward(loss, *args, **kwargs)
        loss = loss * 0 if self._is_weightless else loss
        self._guard.saw_loss(loss)
        self._updates.gradients_changed()
        try:
            return backward(loss, *args, **kwargs)
        except Exception as error:
            if self._is_manual or self._raised(error, "backward") is None:  # a manual step may catch it
                raise
        return loss.detach()

    def _survives_in_update(self, error: Exception) -> bool:
        return not self._is_manual and self._raised(error, "update") is not None

    def _post_backward(self, post_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._updates.is_watching and self._guard.crew.hearers["after_backward"]:
            self._guard.crew.tell("after_backward")
        return post_backward(*args, **kwargs)

    def _hold_manual_schedulers(self) -> None:
        """For the rest of a dropped step that steps its schedulers itself."""
        if self._is_manual and self._guard.crew.holds_schedulers:
            is_last = self._trainer.is_last_batch  # there it may be the epoch's step
            held = [each for each in self._trainer.lr_scheduler_configs if each.interval == "step" or not is_last]
            hold_schedulers(self._batch_patches, [config.scheduler for config in held])

    def _update_schedulers(self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        # A dropped step logs nothing for a plateau scheduler to read.
        holds = self._go_on.was_dropped and (update_plateau_schedulers or self._guard.crew.holds_schedulers)
        if interval != "step" or not (holds or self._go_on.was_rolled_back):
            update(interval, update_plateau_schedulers)

    def _batch_end(self, batch_end: Callable[[], None]) -> None:
        if self._trainer.training and self._is_guarded:
            if self._has_hook_patches:
                self._has_hook_patches = False
                self._hook_patches.close()
            if self._go_on.after_hooks is not None:
                self._guard.reporter.attempt("undoing a step", self._go_on.after_hooks)
                internals.clear_step_values(self._trainer)
            if internals.is_logging_step(self._trainer):
                self._guard.reporter.log_counters()
        batch_end()
