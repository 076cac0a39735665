"""A Trainer as the guard's ``Loop``. It replays a step with the module's own hooks, but no callback and no update."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.deepspeed import engine
from lightning_nanwatch.integrations.lightning import internals, loaders, strategies
from lightning_nanwatch.integrations.lightning.checkpoints import Checkpoints
from lightning_nanwatch.integrations.lightning.flavours import Callback, is_a
from lightning_nanwatch.integrations.lightning.patch_table import replace
from lightning_nanwatch.integrations.lightning.precision import STEP_CONTEXTS, TrainerPrecision
from lightning_nanwatch.integrations.lightning.watched_values import WatchedValues
from lightning_nanwatch.replay.loop import HOOKS, Clipping, Loop, ReplayCallbacks
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class TrainerLoop(Loop):
    module: LightningModule
    precision: TrainerPrecision
    checkpoints: Checkpoints

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.module, self.traits = trainer, trainer.lightning_module, strategies.traits_of(trainer)
        self.ranks = Ranks(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)
        self.precision = TrainerPrecision(trainer, self.ranks)
        self.checkpoints = Checkpoints(trainer, self.ranks, self.traits)
        self._had_backward = False

    def start(self) -> None:
        """On all ranks, once the strategy has wrapped the model."""
        self.traits, self.ranks.flat_shards = strategies.traits_of(self.trainer), strategies.flat_shards(self.trainer)
        self.precision.ask_devices(self.ranks)
        self.checkpoints.start()

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def clipping(self) -> Clipping:
        overrides, limit = partial(internals.overrides, self.module), self.trainer.gradient_clip_val
        by_value = bool(limit) and self.trainer.gradient_clip_algorithm == "value"
        is_early = self.traits.is_manual or overrides("on_after_backward") or overrides("on_before_optimizer_step")
        is_custom = overrides("configure_gradient_clipping")
        return Clipping(limit, by_value or is_custom, is_early, is_custom)

    @property
    def accumulation(self) -> int:
        return self.trainer.accumulate_grad_batches

    @property
    def is_accumulating(self) -> bool:
        return internals.is_accumulating(self.trainer)

    @property
    def schedulers(self) -> Sequence[Any]:
        return [config.scheduler for config in self.trainer.lr_scheduler_configs]

    @property
    def scaler(self) -> GradScaler | None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    def clip(self, optimizer: Optimizer) -> None:
        internals.clip_gradients(self.trainer, optimizer)

    def restore_scale(self, state: dict[str, Any]) -> None:
        if engine.is_used(self.trainer.strategy):
            engine.restore_scale(self.trainer.strategy, state)
        else:
            super().restore_scale(state)

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return loaders.transfer(self.trainer, batch, dataloader_idx)

    def logged_tables(self) -> list[dict[Any, Any]]:
        return internals.logged_tables(self.trainer)

    def keepers(self) -> Mapping[str, object]:
        callbacks = enumerate(internals.callbacks_of(self.trainer))
        return {f"{type(other).__name__}[{at}]": other for at, other in callbacks if not isinstance(other, Callback)}

    def recover(self) -> bool:
        return strategies.recover(self.trainer)

    def prepare(
        self, patches: Patches, recorded: RecordedBatch, replay: ReplayCallbacks, setting: PrecisionSetting | None
    ) -> None:
        trainer, hook = self.trainer, HOOKS[recorded.position.stage]
        replace(patches, trainer, "trainer.should_stop", trainer.should_stop)
        internals.untoggle(self.module)
        replace(patches, trainer, "trainer.strategy.backward", partial(self._backward, replay))
        replace(patches, trainer, "trainer.strategy.optimizer_step", partial(self._update, replay))
        for optimizer in trainer.optimizers:
            for member in with_inner_optimizers(optimizer):
                replace(patches, member, "optimizer.step", partial(self._update, replay, optimizer))
        internals.impose_position(patches, trainer, recorded.position)
        internals.set_hook_name(patches, self.module, hook)
        if setting is not None:
            self.precision.override(patches, setting, hook)

    def sync_buffers(self) -> None:
        ddp.broadcast_buffers(strategies.ddp_wrapper(self.trainer))

    def play(self, recorded: RecordedBatch, batch: Any, replay: ReplayCallbacks, *, last: bool) -> None:
        trainer, hook, self._had_backward = self.trainer, HOOKS[recorded.position.stage], False
        if hook != "training_step":
            watched = WatchedValues(trainer, hook)
            with Patches() as patches:
                internals.wrap_logging(patches, trainer, watched.on_logged, logs=False)
                watched.on_returned(self._step(hook, batch, *recorded.args))
            replay.look(watched.kind, lambda: watched.tensors)
            return
        output = self._step(hook, batch, *recorded.args)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not self.module.automatic_optimization:
            if isinstance(loss, Tensor) and not self._had_backward:
                replay.look("loss", lambda: [("loss", loss)])
            return
        if loss is not None:
            self._backward(replay, loss / self.accumulation if self.accumulation > 1 else loss, None)
        if last:
            self._update(replay, trainer.optimizers[0])

    def _step(self, hook: str, *args: Any) -> Any:
        strategy = self.trainer.strategy
        if is_a(strategy, "FSDPStrategy"):  # it gathers the outermost weights in its own forward
            return getattr(type(strategy), hook)(strategy, *args)
        with getattr(self.trainer.precision_plugin, STEP_CONTEXTS[hook])():
            return getattr(self.module, hook)(*args)

    def _backward(
        self, replay: ReplayCallbacks, loss: Tensor, _: Optimizer | None, *args: Any, **kwargs: Any
    ) -> Tensor:
        self._had_backward = True
        replay.backward_begins(loss)
        self.module.backward(loss, *args, **kwargs)
        with replay.phase("backward"):  # the hooks around the backward pass can break gradients, and can repair them
            internals.call_module_hook(self.module, "on_after_backward")
        return loss.detach()

    def _update(
        self, replay: ReplayCallbacks, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **_: Any
    ) -> Any:
        result = closure() if closure else None
        with replay.phase("optimizer"):
            internals.call_module_hook(self.module, "on_before_optimizer_step", optimizer)
        replay.update_begins(optimizer)
        return result
