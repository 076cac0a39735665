"""The step driver's adapter for a Trainer.

A retry has to follow the update, and the Trainer's loop cannot be left and entered again. So the update is made here,
by the Trainer's own methods, and the Trainer's calls of them are then passed over.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import gradients_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import Adapter, MicroBatchResult, Phase, StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.huggingface import internals
from lightning_nanwatch.integrations.huggingface.batches import TrainingBatches, as_counted
from lightning_nanwatch.integrations.huggingface.loggers import LoggedLoss
from lightning_nanwatch.integrations.huggingface.loop import HfLoop, LossDivisors
from lightning_nanwatch.integrations.huggingface.patch_table import wrap
from lightning_nanwatch.integrations.plain.accelerator import prepare_update
from lightning_nanwatch.integrations.plain.internals import set_step_was_skipped
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs

_OWN_STEP = (
    "watch_hf_trainer cannot guard this {}: its training_step {}. Leave the backward pass to "
    "self.accelerator.backward(loss), and the update to the Trainer."
)


class HfAdapter(Adapter):
    def __init__(
        self, loop: HfLoop, guard: Guard, batches: TrainingBatches, logged_loss: LoggedLoss, patches: Patches
    ) -> None:
        self.driver = StepDriver(guard, self)
        self._loop, self._guard, self._batches, self._logged_loss = loop, guard, batches, logged_loss
        self._trainer = trainer = loop.trainer
        self._divisors = LossDivisors(0, None)
        self._undo_logs: Callable[[], object] = bool
        self._last: BatchPosition | None = None
        """The micro-batch that the update follows."""
        self._has_gradients = self._has_failed = self._is_updating = self._has_updated = False
        self._norm: Any = None
        wrap(patches, trainer, "trainer.training_step", self._training_step)
        wrap(patches, trainer, "trainer.compute_loss", self._compute_loss)
        wrap(patches, trainer, "trainer.accelerator.backward", self._backward)
        wrap(patches, trainer, "trainer._clip_grad_norm", self._gradient_norm)
        wrap(patches, trainer, "trainer._get_grad_norm", self._gradient_norm)
        wrap(patches, trainer, "trainer.callback_handler.on_pre_optimizer_step", self._on_pre_optimizer_step)
        wrap(patches, trainer, "trainer.optimizer.step", self._optimizer_step)

    def run_micro_batch(
        self, position: BatchPosition, batch: Any, args: StepArgs, is_changed: bool
    ) -> tuple[Any, bool]:
        loop, step, last = self._loop, self._guard.step, position is self._last
        assert step is not None
        loop.is_accumulating, self._has_gradients = not last, False
        with loop.no_sync() if step.retries and not last else contextlib.nullcontext():
            loss = loop.training_step(batch, args[0].tokens)
        if self._has_gradients:
            self._guard.hooks.call("after_backward")
        elif not step.losses and not self._guard.clock.step and gradients_in(loop.optimizers[0]):
            raise ValueError(_OWN_STEP.format(loop.traits.name, "calls loss.backward()"))
        if last:
            self._update()
            loop.step += 1
        return torch.zeros_like(loss) if step.batches[-1].is_placeholder else loss, not last

    def can_go_on_after(self, phase: Phase) -> bool:
        """A ``compute_loss`` often gathers its metrics, which a rank that has raised would miss."""
        return not self._loop.ranks.has_peers and not self._loop.wrappers

    def placeholder_loss(self) -> Tensor:
        return ddp.placeholder_loss(self._loop.module, None, self._loop.ranks.device)

    def stop(self, error: NonFiniteError | None) -> None:
        self._trainer.control.should_training_stop = True

    def begin_retry(self, first: BatchPosition) -> None:
        self._loop.step = first.step
        self._undo_logs()

    def before_retry(self, micro_batches: Sequence[MicroBatch]) -> None:
        if self._divisors.tokens is not None and not internals.overriders(self._trainer, "get_batch_samples"):
            self._divisors.tokens = internals.count_tokens(self._trainer, as_counted(micro_batches))

    def between_retried_batches(self, position: BatchPosition, result: MicroBatchResult) -> None:
        internals.running_loss(self._trainer).add_(result.output)

    def _training_step(self, _: object, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer, driver = self._trainer, self.driver
        position, micro_batch = self._batches.take(inputs)
        if self._guard.step is None:
            self._loop.step = position.step
            self._divisors = LossDivisors(trainer.current_gradient_accumulation_steps, num_items_in_batch)
            self._undo_logs = self._save_logs()
        self._last = position if trainer.accelerator.sync_gradients else None
        undo_metrics = internals.save_metrics(trainer) if micro_batch.is_placeholder else None
        loss: Tensor = driver.run(position, micro_batch, (self._divisors,)).output
        driver.undo_hooks()
        if undo_metrics is not None:
            undo_metrics()
        if self._last is None:
            return loss
        self._has_updated, is_lost = True, self._has_failed or driver.outcome.was_dropped
        if driver.outcome.was_dropped or driver.outcome.was_rolled_back:
            set_step_was_skipped(trainer.optimizer, not driver.steps_scheduler())
        self._logged_loss.count(has_a_loss=not is_lost)
        if is_lost:
            self._undo_logs()
        return torch.zeros_like(loss) if is_lost else loss

    def _save_logs(self) -> Callable[[], None]:
        """Returns what takes a step's share out of all that the Trainer will log."""
        running, undo_metrics = internals.running_loss(self._trainer), internals.save_metrics(self._trainer)
        before = running.clone()

        def undo() -> None:
            running.copy_(before)
            undo_metrics()

        return undo

    def _compute_loss(self, compute: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def of_batch(batch: Any) -> Any:
            return compute(model, batch, *args, **kwargs)

        loop = self._loop
        if not self.driver.is_running or self._is_updating:
            return loop.call(inputs, of_batch)
        with loop.in_a_forward_pass():
            return self.driver.forward(partial(loop.call, function=of_batch), inputs)

    def _backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        if not self.driver.is_running:
            backward(loss, **options)
        elif self.driver.backward(self._loop.precision.backward, loss, **options) is None:
            self._has_gradients = True

    def _update(self) -> None:
        trainer, optimizer, self._norm = self._trainer, self._loop.optimizers[0], None
        scaler = self._loop.scaler if self._has_gradients else None
        if scaler is not None:
            scaler.unscale_(optimizer)
        verdict = self._guard.before_update(optimizer, scaler)[0]
        self._has_failed = verdict.fault is not None
        if verdict.drop:
            if scaler is not None:
                torch_internals.forget_scaler_step(scaler)
            return
        with Patches() as patches:
            patches.set(self, "_is_updating", True)
            prepare_update(patches, trainer.accelerator, [trainer.optimizer], scaler)
            self._norm = internals.clip_gradients(trainer, self._loop.given.model)
            handler = trainer.callback_handler
            trainer.control = handler.on_pre_optimizer_step(trainer.args, trainer.state, trainer.control)
            trainer.optimizer.step()
        self._guard.after_update(optimizer)

    def _gradient_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._norm if self._has_updated else original(*args, **kwargs)

    def _on_pre_optimizer_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._trainer.control if self._has_updated else original(*args, **kwargs)

    def _optimizer_step(self, step: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._has_updated:
            self._has_updated = False
        elif self.driver.is_running and not self._is_updating:
            raise ValueError(_OWN_STEP.format(self._loop.traits.name, "calls optimizer.step()"))
        else:
            step(*args, **kwargs)
