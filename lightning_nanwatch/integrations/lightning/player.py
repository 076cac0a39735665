"""Play a recorded step as Lightning would: the module's step and backward hooks, but no callback and no update."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning import internals, strategies
from lightning_nanwatch.integrations.lightning.patch_table import replace
from lightning_nanwatch.integrations.lightning.precision import STEP_CONTEXTS, LivePrecision
from lightning_nanwatch.integrations.lightning.watched import WatchedValues
from lightning_nanwatch.replay.loop import HOOKS, Take
from lightning_nanwatch.replay.upcast import Setting
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class Player:
    def __init__(self, trainer: Trainer, precision: LivePrecision) -> None:
        self._trainer, self._precision = trainer, precision
        self._had_backward = False

    def prepare(self, patches: Patches, record: RecordedBatch, take: Take, setting: Setting | None) -> None:
        trainer, hook = self._trainer, HOOKS[record.place.stage]
        replace(patches, trainer, "trainer.should_stop", trainer.should_stop)
        internals.untoggle(trainer.lightning_module)
        replace(patches, trainer, "trainer.strategy.backward", functools.partial(self._backward, take))
        replace(patches, trainer, "trainer.strategy.optimizer_step", functools.partial(self._update, take))
        for optimizer in trainer.optimizers:
            for member in with_inner_optimizers(optimizer):
                replace(patches, member, "optimizer.step", functools.partial(self._update, take, optimizer))
        internals.impose_place(patches, trainer, record.place)
        internals.set_hook_name(patches, trainer.lightning_module, hook)
        if setting is not None:
            self._precision.impose(patches, setting, hook)

    def play(self, record: RecordedBatch, batch: Any, take: Take, *, last: bool) -> None:
        trainer, hook, self._had_backward = self._trainer, HOOKS[record.place.stage], False
        if hook != "training_step":
            watched = WatchedValues(trainer, hook)
            with Patches() as patches:
                internals.wrap_logging(patches, trainer, watched.on_logged, logs=False)
                watched.on_returned(self._step(hook, batch, record))
            take.look(watched.kind, lambda: watched.values)
            return
        output = self._step(hook, batch, record)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not trainer.lightning_module.automatic_optimization:
            if isinstance(loss, Tensor) and not self._had_backward:
                take.look("loss", lambda: [("loss", loss)])
            return
        if loss is not None:
            accumulated = trainer.accumulate_grad_batches
            self._backward(take, loss / accumulated if accumulated > 1 else loss, None)
        if last:
            self._update(take, trainer.optimizers[0])

    def _step(self, hook: str, batch: Any, record: RecordedBatch) -> Any:
        trainer = self._trainer
        if strategies.needs_its_wrapper(trainer):
            return getattr(type(trainer.strategy), hook)(trainer.strategy, batch, *record.rest)
        with getattr(trainer.precision_plugin, STEP_CONTEXTS[hook])():
            return getattr(trainer.lightning_module, hook)(batch, *record.rest)

    def _backward(self, take: Take, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        self._had_backward = True
        take.backward_begins(loss)
        self._trainer.lightning_module.backward(loss, *args, **kwargs)
        self._hook(take, "backward", "on_after_backward")
        return loss.detach()

    def _update(self, take: Take, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        result = closure() if closure else None
        self._hook(take, "optimizer", "on_before_optimizer_step", optimizer)
        take.update_begins(optimizer)
        return result

    def _hook(self, take: Take, phase: str, name: str, *args: Any) -> None:
        """The module's hooks around the backward pass can spoil gradients, and can repair them."""
        with Patches() as patches, take.phase(phase):
            internals.set_hook_name(patches, self._trainer.lightning_module, name)
            getattr(self._trainer.lightning_module, name)(*args)
