"""A Trainer as the guard's ``Loop``. It replays a step with the Trainer's own ``training_step``, but no callback."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.huggingface import internals, patch_table
from lightning_nanwatch.integrations.huggingface.checkpoints import Checkpoints
from lightning_nanwatch.integrations.huggingface.precision import HfPrecision
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.replay.loop import ReplayCallbacks
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.recorded_batch import RecordedBatch


@dataclass
class LossDivisors:
    """What the micro-batches of one step share, and the one argument of each. A retry counts the tokens again."""

    micro_batches: int
    tokens: Any


class HfLoop(PlainLoop):
    checkpoints: Checkpoints

    def __init__(self, trainer: Any, model: nn.Module, own_state: Callable[[], dict[str, Any]], *, fits: bool) -> None:
        """``model`` is in its wrappers."""
        given = LoopArguments(
            model,
            [trainer.optimizer] if fits else [],
            accelerator=trainer.accelerator,
            clip_norm=trainer.args.max_grad_norm or None,
            accumulate=trainer.args.gradient_accumulation_steps,
            schedulers=[trainer.lr_scheduler] if fits else [],
        )
        super().__init__(given, own_state)
        self.trainer, self.step = trainer, trainer.state.global_step
        self.traits = replace(self.traits, name=type(trainer).__name__, filters_ahead=True)
        self.checkpoints = Checkpoints(trainer, self, own_state)
        self.training_step = partial(trainer.training_step, model)
        """As it was before any patch of ours."""

    def prepare(
        self, patches: Patches, recorded: RecordedBatch, replay: ReplayCallbacks, setting: PrecisionSetting | None
    ) -> None:
        super().prepare(patches, recorded, replay, setting)
        trainer = self.trainer
        patches.callback(internals.save_metrics(trainer))
        if recorded.position.stage == "train":
            patch_table.replace(patches, trainer, "trainer.accelerator.backward", partial(self._backward, replay))
            if (count := recorded.args[0].micro_batches) != trainer.current_gradient_accumulation_steps:
                patch_table.replace(patches, trainer, "trainer.current_gradient_accumulation_steps", count)

    def play(self, recorded: RecordedBatch, batch: Any, replay: ReplayCallbacks, *, last: bool) -> None:
        if recorded.position.stage != "train":
            super().play(recorded, batch, replay, last=last)
            return
        self.training_step(batch, recorded.args[0].tokens)
        if last and not self.may_be_reducing:
            replay.update_begins(self.optimizers[0])

    def _make_precision(self) -> HfPrecision:
        return HfPrecision(self.given, self.ranks)

    def _backward(self, replay: ReplayCallbacks, loss: Tensor, **options: Any) -> None:
        replay.backward_begins(loss)
        if not self.may_be_reducing:
            self.precision.backward(loss, **options)
