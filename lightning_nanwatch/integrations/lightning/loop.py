"""A Trainer as the guard's ``Loop``."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations.deepspeed import strategy as engine
from lightning_nanwatch.integrations.lightning import internals, loaders, strategies
from lightning_nanwatch.integrations.lightning.checkpoints import Checkpoints
from lightning_nanwatch.integrations.lightning.flavours import Callback
from lightning_nanwatch.integrations.lightning.player import Player
from lightning_nanwatch.integrations.lightning.precision import LivePrecision
from lightning_nanwatch.replay.loop import Clipping, Loop, Take, Traits
from lightning_nanwatch.replay.upcast import Setting
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class TrainerLoop(Loop):
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._ranks = Ranks(trainer.strategy.root_device, trainer.global_rank, trainer.world_size)
        self._precision, self._traits = LivePrecision(trainer, self._ranks), strategies.traits_of(trainer)
        self._player = Player(trainer, self._precision)
        is_sharded = self._traits.shards_the_model or self._traits.keeps_weights
        self.checkpoints = Checkpoints(trainer, self._ranks, is_sharded=is_sharded)

    def start(self) -> None:
        """On all ranks, once the strategy has wrapped the model."""
        self._traits, self._ranks.flat_shards = strategies.traits_of(self.trainer), strategies.flat_shards(self.trainer)
        self._precision.agree()
        self.checkpoints.start()

    @property
    def module(self) -> LightningModule:
        return self.trainer.lightning_module

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    @property
    def precision(self) -> LivePrecision:
        return self._precision

    @property
    def step(self) -> int:
        return self.trainer.global_step

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def clipping(self) -> Clipping:
        overrides, limit = functools.partial(internals.overrides, self.module), self.trainer.gradient_clip_val
        by_value = bool(limit) and self.trainer.gradient_clip_algorithm == "value"
        is_early = self._traits.is_manual or overrides("on_after_backward") or overrides("on_before_optimizer_step")
        is_custom = overrides("configure_gradient_clipping")
        return Clipping(limit, by_value or is_custom, is_early, is_custom)

    def clip(self, optimizer: Optimizer) -> None:
        internals.clip_gradients(self.trainer, optimizer)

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
        callbacks = internals.callbacks_of(self.trainer)
        return {
            f"{type(each).__name__}[{at}]": each for at, each in enumerate(callbacks) if not isinstance(each, Callback)
        }

    def prepare(
        self, patches: Patches, record: RecordedBatch, take: Take, setting: Setting | None, *, syncs: bool
    ) -> None:
        self._player.prepare(patches, record, take, setting)
        if syncs:
            self._ranks.barrier()
            strategies.broadcast_buffers(self.trainer)

    def play(self, record: RecordedBatch, batch: Any, take: Take, *, last: bool) -> None:
        self._player.play(record, batch, take, last=last)

    def recover(self) -> bool:
        return strategies.recover(self.trainer)

    def save(self, path: str, poison_in: Callable[[Mapping[str, Any]], list[str]]) -> bool:
        return self.checkpoints.save(path, poison_in)

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        return self.checkpoints.last_good(by)

    def load(self, path: str) -> list[str]:
        return self.checkpoints.load(path, sharded=self._traits.shards_the_model)
