"""The step driver's adapter for Lightning's training loop."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import Adapter, MicroBatchResult, Phase, StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import CONTINUE
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.deepspeed import engine
from lightning_nanwatch.integrations.lightning import internals, strategies
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.updates import Updates, eager
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs


class TrainingAdapter(Adapter):
    def __init__(
        self, loop: TrainerLoop, guard: Guard, loaders: Loaders, patches: Patches, is_active: Callable[[], bool]
    ) -> None:
        self.driver = driver = StepDriver(guard, self)
        self._loop, self._trainer, self._guard, self._loaders = loop, loop.trainer, guard, loaders
        self._patches, self._is_active, self._is_manual = patches, is_active, loop.traits.is_manual
        self._hook_patches = patches.enter_context(Patches())
        self._has_hook_patches = self._is_guarded = False
        self._running: tuple[Callable[..., Any], tuple[Any, ...]] = (bool, ())
        """Lightning's own way to run the present batch, and its arguments."""
        trainer = loop.trainer
        self._updates = (engine.EngineUpdates if engine.is_used(trainer.strategy) else Updates)(trainer, guard, driver)
        self._updates.install(patches)
        loop.precision.keep_patched(self._install_in_plugin)
        for kind in ("automatic", "manual"):
            wrap(patches, trainer, f"trainer.fit_loop.epoch_loop.{kind}_optimization.run", self._batch)
        wrap(patches, trainer, "trainer.strategy.training_step", driver.forward)
        wrap(patches, trainer, "trainer.strategy.backward", eager(driver.backward))
        wrap(patches, trainer, "trainer.fit_loop.epoch_loop.update_lr_schedulers", self._update_schedulers)
        wrap(patches, trainer, "trainer._logger_connector.on_batch_end", self._batch_end)

    def run_micro_batch(
        self, position: BatchPosition, batch: Any, args: StepArgs, is_changed: bool
    ) -> tuple[Any, bool]:
        (run, given), trainer = self._running, self._trainer
        if is_changed:
            internals.begin_logged_batch(trainer, batch, is_new=False)
        by_name = OrderedDict(zip(given[-1], (batch, *args), strict=True))
        self._updates.gradients_changed()
        output = run(by_name) if self._is_manual else run(given[0], position.batch_idx, by_name)
        has_ended = self._updates.has_ended
        more_follow = not self._is_manual and internals.is_accumulating(trainer) if has_ended is None else not has_ended
        return output, more_follow and not internals.skips_backward(trainer)  # no update joins such batches

    def can_go_on_after(self, phase: Phase) -> bool:
        return strategies.can_go_on_after(self._trainer, phase)

    def placeholder_loss(self) -> Tensor:
        module, device = self._loop.module, self._loop.ranks.device
        if not self._is_manual:
            return ddp.placeholder_loss(module, strategies.ddp_wrapper(self._trainer), device)
        internals.untoggle(module)
        internals.finish_manual_step(self._trainer)
        return torch.full((), math.nan, device=device)

    def stop(self, error: NonFiniteError | None) -> None:
        if error is None:
            self._trainer.should_stop = True
            internals.allow_early_stop(self._patches, self._trainer)

    def begin_retry(self, first: BatchPosition) -> None:
        internals.uncount_step(self._trainer, first)

    def before_retried_batch(self, patches: Patches, position: BatchPosition, batch: Any, is_first: bool) -> None:
        """The module's own hooks run again, since what they did has been undone. Callbacks do not hear of them."""
        internals.impose_batch_position(patches, self._trainer, position)
        internals.begin_logged_batch(self._trainer, batch, is_new=not is_first)
        if not is_first:
            internals.call_module_hook(self._loop.module, "on_train_batch_start", batch, position.batch_idx)

    def between_retried_batches(self, position: BatchPosition, result: MicroBatchResult) -> None:
        internals.call_module_hook(
            self._loop.module, "on_train_batch_end", result.output, result.batch, position.batch_idx
        )
        internals.end_logged_batch(self._trainer)

    def is_control_flow(self, error: Exception) -> bool:
        return internals.is_control_flow(error)

    def _install_in_plugin(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.precision_plugin._clip_gradients", eager(self._updates.clip))
        wrap(patches, self._trainer, "trainer.precision_plugin.post_backward", eager(self._post_backward))

    def _batch(self, run: Callable[..., Any], *given: Any) -> Any:
        """The last argument holds those of ``training_step``, by name."""
        self._is_guarded = self._is_active()
        if not self._is_guarded:
            return run(*given)
        trainer, (batch, *args), self._running = self._trainer, given[-1].values(), (run, given)
        position = internals.position_of(trainer, "train", trainer.fit_loop.epoch_loop.batch_idx)
        try:
            result = self.driver.run(position, MicroBatch(batch, self._loaders.samples(batch, "train")), tuple(args))
        finally:
            self._running = bool, ()  # it holds the batch
        if result.has_raised or result.batch is not batch:
            self._has_hook_patches = True
            without_output = self._guard.reporter if result.has_raised else None
            hand_to_end_hooks(self._hook_patches, trainer, "on_train_batch_end", result.batch, without_output)
        return result.output

    def _post_backward(self, post_backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.driver.is_running:
            self._updates.gradients_changed()
            if self._guard.hooks.due["after_backward"]:
                self._guard.hooks.call("after_backward")
        return post_backward(*args, **kwargs)

    def _update_schedulers(self, update: Callable[..., None], interval: str, update_plateau_schedulers: bool) -> None:
        is_usual = self.driver.outcome is CONTINUE or not self._is_guarded or interval != "step"
        if is_usual or self.driver.steps_scheduler(reads_a_metric=update_plateau_schedulers):
            update(interval, update_plateau_schedulers)

    def _batch_end(self, batch_end: Callable[[], None]) -> None:
        if self._trainer.training and self._is_guarded:
            if self._has_hook_patches:
                self._has_hook_patches = False
                self._hook_patches.close()
            if self.driver.outcome.after_hooks is not None:
                self.driver.undo_hooks()
                internals.clear_step_values(self._trainer)
            if internals.is_logging_step(self._trainer):
                self._guard.log_counters()
        batch_end()


def hand_to_end_hooks(
    patches: Patches, trainer: Trainer, hook: str, batch: Any, without_output: Reporter | None
) -> None:
    """Give the batch-end hooks the batch that a step really ran on. Lightning would give them the one that it fetched.

    ``without_output`` is given if the step has none of its own. A hook that then misses a value is passed over.
    Only the next hook is ever wrapped, and not while it runs, since any of them may copy or save the module.
    """
    owners = [*internals.callbacks_of(trainer), trainer.lightning_module]

    def wrap_next(at: int) -> None:
        def once(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            own.close()
            position = 1 if owners[at] is trainer.lightning_module else 3
            try:
                original(*args[:position], batch, *args[position + 1 :], **kwargs)
            except (LookupError, TypeError, AttributeError) as error:
                if without_output is None:
                    raise
                name = f"{type(owners[at]).__name__}.{hook}"
                without_output.notice(
                    f"{name} is passed over for a batch that has no output ({errors.describe(error)})."
                )
            if at + 1 < len(owners):
                wrap_next(at + 1)

        own = patches.enter_context(Patches())
        wrap(own, owners[at], f"hooks.{hook}", once)

    wrap_next(0)
