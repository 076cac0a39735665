"""The step driver's adapter for a hand-written loop: forward, backward, update, and the scheduler."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import Adapter, Phase, StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs

LossFunction = Callable[[Any], Tensor]


class PlainAdapter(Adapter):
    def __init__(
        self, loop: PlainLoop, guard: Guard, patches: Patches, stop: Callable[[NonFiniteError | None], None]
    ) -> None:
        self.driver = StepDriver(guard, self)
        self._loop, self._guard, self._given, self._stop = loop, guard, loop.given, stop
        self._optimizer = loop.optimizers[0]
        self._takes_a_placeholder = loop.wrapper is None or ddp.takes_a_placeholder(loop.wrapper)
        self._collectives: ddp.ForwardCollectives | None = None
        self._last: BatchPosition | None = None
        """While ``step`` runs, the micro-batch that the update follows."""
        self._is_stepping = False
        if torch_internals.takes_step_hooks(self._optimizer):
            patches.callback(self._optimizer.register_step_pre_hook(torch.compiler.disable(self._refuse_step)).remove)

    def step(self, position: BatchPosition, micro_batch: MicroBatch, loss_fn: LossFunction, *, last: bool) -> Tensor:
        self._last, self._loop.is_accumulating, self._is_stepping = position if last else None, not last, True
        try:
            loss: Tensor = self.driver.run(position, micro_batch, (loss_fn,)).output
        finally:
            self._is_stepping = False
        self.driver.undo_hooks()
        if last and self._given.scheduler is not None and self.driver.steps_scheduler():
            self._given.scheduler.step()
        return loss.detach()

    def run_micro_batch(
        self, position: BatchPosition, batch: Any, args: StepArgs, is_changed: bool
    ) -> tuple[Any, bool]:
        loop, step, last = self._loop, self._guard.step, position is self._last
        if step is not None and len(step.batches) == 1:
            self._optimizer.zero_grad()
        loop.is_accumulating = not last
        with loop.wrapper.no_sync() if loop.wrapper and not last else contextlib.nullcontext():
            with loop.in_a_forward_pass():
                loss = self.driver.forward(self._forward, batch, *args)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
                given = (
                    f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss).__name__)
                )
                raise ValueError(
                    f"loss_fn must return the loss, as one number with its graph, and leave backward() to LoopWatch. "
                    f"It returned {given}."
                )
            has_gradients = self.driver.backward(loop.precision.backward, loop.share_of(loss)) is None
        if has_gradients:
            self._guard.hooks.call("after_backward")
        if last:
            self._update(loop.scaler if has_gradients else None)
            loop.step += 1
        return loss, not last

    def can_go_on_after(self, phase: Phase) -> bool:
        return self._takes_a_placeholder if phase == "forward" else self._loop.wrapper is None

    def placeholder_loss(self) -> Tensor:
        if self._collectives is not None:
            return self._collectives.placeholder_loss(self._loop.module)
        return ddp.placeholder_loss(self._loop.module, self._loop.wrapper, self._loop.ranks.device)

    def stop(self, error: NonFiniteError | None) -> None:
        self._stop(error)

    def begin_retry(self, first: BatchPosition) -> None:
        self._loop.step = first.step

    def _forward(self, batch: Any, loss_fn: LossFunction) -> Tensor:
        loop = self._loop
        if loop.wrapper is None or not loop.ranks.has_peers or not self._takes_a_placeholder:
            return loop.loss_of(batch, loss_fn)
        self._collectives = ddp.ForwardCollectives(loop.wrapper, loop.ranks.device)
        return self._collectives.run(partial(loop.loss_of, batch, loss_fn))

    def _update(self, scaler: GradScaler | None) -> None:
        optimizer, given = self._optimizer, self._given
        if scaler is not None:
            scaler.unscale_(optimizer)
        if self._guard.before_update(optimizer, scaler)[0].drop:
            if scaler is not None:
                torch_internals.forget_scaler_step(scaler)
            return
        if given.clip_value is not None:
            nn.utils.clip_grad_value_(parameters_in(optimizer), given.clip_value)
        if given.clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters_in(optimizer), given.clip_norm)
        if scaler is None or given.fabric is not None:  # Fabric's optimizer sees to its scaler
            given.optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        self._guard.after_update(optimizer)

    def _refuse_step(self, *_: Any) -> None:
        """A line of the old loop that was left in would apply the same gradients again."""
        if not self._is_stepping:
            raise RuntimeError("watch.step() has updated the weights. Take optimizer.step() out of your loop.")
