"""The step driver's adapter for a hand-written loop: forward, backward, update, and the schedulers."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import is_scheduler_of
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import Adapter, Phase, StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.loop_arguments import bare_scheduler, is_accelerates
from lightning_nanwatch.integrations.plain.results import loss_in
from lightning_nanwatch.integrations.plain.updates import Updates
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs

LossFunction = Callable[[Any], Any]


class PlainAdapter(Adapter):
    def __init__(
        self, loop: PlainLoop, guard: Guard, patches: Patches, stop: Callable[[NonFiniteError | None], None]
    ) -> None:
        self.driver = StepDriver(guard, self)
        self._loop, self._guard, self._given, self._stop = loop, guard, loop.given, stop
        self._updates = Updates(loop, guard)
        self._wrapper = loop.wrappers[0] if len(loop.wrappers) == 1 else None
        self._is_alone = not loop.wrappers and not loop.traits.shards_the_model
        self._wrapper_takes_a_placeholder = self._wrapper is not None and ddp.takes_a_placeholder(self._wrapper)
        self._collectives: ddp.ForwardCollectives | None = None
        self._last: BatchPosition | None = None
        """While ``step`` runs, the micro-batch that the update follows."""
        self._is_stepping = False
        self._extras: dict[Sequence[int], int] = {}
        """By the optimizers that it was for, how many further results the loss function last gave."""
        self._schedulers = [(scheduler, self._owners_of(scheduler)) for scheduler in loop.given.schedulers]
        for optimizer in filter(torch_internals.takes_step_hooks, loop.optimizers):
            patches.callback(optimizer.register_step_pre_hook(torch.compiler.disable(self._refuse_step)).remove)

    def step(
        self,
        position: BatchPosition,
        micro_batch: MicroBatch,
        loss_fn: LossFunction,
        chosen: tuple[int, ...],
        *,
        last: bool,
    ) -> Any:
        """``chosen`` are the positions of the optimizers that this loss is for."""
        self._last, self._loop.is_accumulating, self._is_stepping = position if last else None, not last, True
        try:
            result = self.driver.run(position, micro_batch, (loss_fn, chosen))
        finally:
            self._is_stepping = False
        self.driver.undo_hooks()
        for scheduler, owners in self._schedulers:
            is_due = self.driver.steps_scheduler() if last else _counts_micro_batches(scheduler)
            if is_due and not owners.isdisjoint(chosen):
                scheduler.step()
        output = result.output
        if isinstance(output, tuple):
            self._extras[chosen] = len(output) - 1
            return output[0].detach(), *output[1:]
        if result.has_raised and (count := self._extras.get(chosen)):
            return output.detach(), *[None] * count
        self._extras[chosen] = 0
        return output.detach()

    def run_micro_batch(
        self, position: BatchPosition, batch: Any, args: StepArgs, is_changed: bool
    ) -> tuple[Any, bool]:
        loop, step, last, (loss_fn, chosen) = self._loop, self._guard.step, position is self._last, args
        assert step is not None
        for index in chosen if len(step.batches) == 1 else ():
            loop.optimizers[index].zero_grad()
        loop.is_accumulating = not last
        leaves_sync = last or not loop.wrappers or self._given.accelerator is not None and not step.retries
        with contextlib.nullcontext() if leaves_sync else loop.no_sync():
            with loop.in_a_forward_pass():
                output = self.driver.forward(self._forward, batch, loss_fn)
            loss = _checked(loss_in(output))
            has_gradients = self.driver.backward(loop.precision.backward, loop.share_of(loss)) is None
        if has_gradients:
            self._guard.hooks.call("after_backward")
        if last:
            self._updates.apply(chosen, loop.scaler if has_gradients else None)
            loop.step += 1
        return output, not last

    def can_go_on_after(self, phase: Phase) -> bool:
        return self._is_alone or phase == "forward" and self._takes_a_placeholder

    def placeholder_loss(self) -> Tensor:
        if self._collectives is not None:
            return self._collectives.placeholder_loss(self._loop.module)
        return ddp.placeholder_loss(self._loop.module, self._wrapper, self._loop.ranks.device)

    def stop(self, error: NonFiniteError | None) -> None:
        self._stop(error)

    def begin_retry(self, first: BatchPosition) -> None:
        self._loop.step = first.step

    @property
    def _takes_a_placeholder(self) -> bool:
        """If optimizers take turns, the other ranks' loss may never have called the wrapper."""
        return self._wrapper_takes_a_placeholder and not self._loop.traits.optimizers_take_turns

    def _forward(self, batch: Any, loss_fn: LossFunction) -> Any:
        loop = self._loop
        if self._wrapper is None or not loop.ranks.has_peers or not self._takes_a_placeholder:
            return loop.call(batch, loss_fn)
        self._collectives = ddp.ForwardCollectives(self._wrapper, loop.ranks.device)
        return self._collectives.run(partial(loop.call, batch, loss_fn))

    def _owners_of(self, scheduler: Any) -> set[int]:
        """One that names no optimizer counts every update."""
        optimizers, bare = self._loop.optimizers, bare_scheduler(scheduler)
        owners = {index for index, optimizer in enumerate(optimizers) if is_scheduler_of(bare, optimizer)}
        return owners or set(range(len(optimizers)))

    def _refuse_step(self, *_: Any) -> None:
        """A line of the old loop that was left in would apply the same gradients again."""
        if not self._is_stepping:
            raise RuntimeError("watch.step() has updated the weights. Take optimizer.step() out of your loop.")


def _counts_micro_batches(scheduler: Any) -> bool:
    """A prepared one is stepped after each, and knows by itself when the learning rate is to move."""
    return is_accelerates(scheduler) and scheduler.step_with_optimizer


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
        given = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss).__name__)
        raise ValueError(
            "loss_fn must return the loss, as one number with its graph, or (loss, extra), and leave backward() to "
            f"LoopWatch. It returned {given}."
        )
    return loss
