"""One batch of a hand-written loop: forward, backward and update, with the guard's calls between them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.verdicts import GoOn, Retry, Stop
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch

LossFunction = Callable[[Any], Tensor]


class Stepper:
    def __init__(self, loop: PlainLoop, guard: Guard) -> None:
        self.is_running = False
        self._loop, self._guard, self._recipe = loop, guard, loop.recipe
        self._optimizer = loop.optimizers[0]
        self._takes_a_stand_in = loop.wrapper is None or ddp.takes_a_stand_in(loop.wrapper)

    def run(
        self, place: BatchPosition, portion: MicroBatch, loss_fn: LossFunction, *, last: bool
    ) -> tuple[Tensor, GoOn | Stop]:
        """``last``: whether the update follows this batch."""
        self.is_running = True
        try:
            loss, outcome = self._batch(place, portion, loss_fn, last)
            while isinstance(outcome, Retry):
                self._loop.steps, batches = place.step, outcome.batches
                for at, (record, again) in enumerate(batches):
                    assert again is not None
                    loss, outcome = self._batch(record.position, again, record.args[0], at == len(batches) - 1)
        except BaseException:
            self._guard.abandon()
            raise
        finally:
            self.is_running = False
        return loss.detach(), outcome

    def _batch(
        self, place: BatchPosition, given: MicroBatch, loss_fn: LossFunction, last: bool
    ) -> tuple[Tensor, GoOn | Retry | Stop]:
        loop, guard = self._loop, self._guard
        if not guard.has_batches:
            self._optimizer.zero_grad()
        loop.more_follow = not last
        with Patches() as patches:
            portion = guard.begin_batch(place, given, (loss_fn,), patches)
            with loop.wrapper.no_sync() if loop.wrapper and not last else contextlib.nullcontext():
                loss = self._forward(portion.batch, loss_fn, patches)
                share = loop.share_of(loss)
                is_whole = self._backward(share * 0 if portion.is_placeholder else share, patches)
            if last:
                self._update(is_whole)
                loop.steps += 1
        outcome = guard.end_batch(more_follow=not last)
        if isinstance(outcome, GoOn) and outcome.after_hooks is not None:
            guard.reporter.attempt("undoing a step", outcome.after_hooks)
        return loss, outcome

    def _forward(self, batch: Any, loss_fn: LossFunction, patches: Patches) -> Tensor:
        loop, collectives = self._loop, None
        if loop.wrapper is not None and loop.ranks.has_peers and self._takes_a_stand_in:
            collectives = ddp.ForwardCollectives(loop.wrapper, loop.ranks.device)
        try:
            compute_loss = functools.partial(loop.loss_of, batch, loss_fn)
            loss = compute_loss() if collectives is None else collectives.run(compute_loss)
        except Exception as error:
            patches.close()  # what watches the batch is not to see the replays
            can_go_on = self._takes_a_stand_in
            with loop.after_a_forward_that_raised():
                outcome = self._guard.raised(error, can_go_on=can_go_on, can_restart=can_go_on)
            if outcome is None:
                raise
            if isinstance(outcome, GoOn) and collectives is not None:
                return collectives.stand_in_loss(loop.module)
            if isinstance(outcome, GoOn):
                return ddp.stand_in_loss(loop.module, loop.wrapper, loop.ranks.device)
            loss = loop.loss_of(outcome.batches[0][1].batch, loss_fn)  # type: ignore[union-attr]
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss).__name__)
            raise ValueError(
                f"loss_fn must return the loss, as one number with its graph, and leave backward() to LoopWatch. "
                f"It returned {given}."
            )
        return loss

    def _backward(self, loss: Tensor, patches: Patches) -> bool:
        """Whether it came to its end."""
        self._guard.saw_loss(loss)
        try:
            self._loop.precision.backward(loss)
        except Exception as error:
            patches.close()
            if self._guard.raised(error, can_go_on=self._loop.wrapper is None, can_restart=False) is None:
                raise
            return False
        self._guard.crew.tell("after_backward")
        return True

    def _update(self, has_gradients: bool) -> None:
        optimizer, recipe = self._optimizer, self._recipe
        scaler = self._loop.scaler if has_gradients else None
        if scaler is not None:
            scaler.unscale_(optimizer)
        if self._guard.before_update(optimizer, scaler)[0].drop:
            if scaler is not None:
                torch_internals.forget_scaler_step(scaler)
            return
        if recipe.clip_value is not None:
            nn.utils.clip_grad_value_(parameters_in(optimizer), recipe.clip_value)
        if recipe.clip_norm is not None:
            nn.utils.clip_grad_norm_(parameters_in(optimizer), recipe.clip_norm)
        if scaler is None or recipe.fabric is not None:  # Fabric's optimizer sees to its scaler
            recipe.optimizer.step()
        else:
            scaler.step(optimizer)
            scaler.update()
        self._guard.after_update(optimizer)

    def refuse_other_updates(self, patches: Patches) -> None:
        """A line of the old loop that was left in would apply the same gradients again."""

        def refuse(*_: Any) -> None:
            if not self.is_running:
                raise RuntimeError("watch.step() has updated the weights. Take optimizer.step() out of your loop.")

        if torch_internals.takes_step_hooks(self._optimizer):
            patches.callback(self._optimizer.register_step_pre_hook(torch.compiler.disable(refuse)).remove)
