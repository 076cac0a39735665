"""A model, an optimizer and a loss function as the guard's ``Loop``."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.plain.precision import PlainPrecision
from lightning_nanwatch.integrations.plain.recipe import Recipe
from lightning_nanwatch.replay.loop import Clipping, Loop, Take, Traits
from lightning_nanwatch.replay.upcast import Setting
from lightning_nanwatch.reporting.run_directory import write_whole
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class PlainLoop(Loop):
    def __init__(self, recipe: Recipe, own_state: Callable[[], dict[str, Any]]) -> None:
        """``own_state`` is what a checkpoint of ours holds beside the model and the optimizer."""
        self.recipe, self.steps, self.more_follow = recipe, 0, False
        self.wrapper = recipe.wrapper
        self._module, self._own_state = recipe.bare_model, own_state
        self._may_be_reducing = False
        device = next(self._module.parameters()).device
        self._ranks = Ranks(device, dist.get_rank(), dist.get_world_size()) if self.wrapper else Ranks(device)
        self._precision = PlainPrecision(recipe, self._ranks)
        self._traits = Traits(
            name="LoopWatch",
            ranks_on_node=self._ranks.world_size,
            watches_gradients=self.wrapper is not None and self.wrapper.static_graph,
            hooks_touch_gradients=self._ranks.has_peers,
        )

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return [self.recipe.bare_optimizer]

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    @property
    def precision(self) -> PlainPrecision:
        return self._precision

    @property
    def step(self) -> int:
        return self.steps

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def clipping(self) -> Clipping:
        return Clipping(self.recipe.clip_norm, is_opaque=self.recipe.clip_value is not None)

    @property
    def accumulation(self) -> int:
        return self.recipe.accumulate

    @property
    def is_accumulating(self) -> bool:
        return self.more_follow

    @property
    def schedulers(self) -> Sequence[Any]:
        return [each for each in (self.recipe.scheduler, self.recipe.epoch_scheduler) if each is not None]

    @property
    def scaler(self) -> GradScaler | None:
        return self._precision.scaler

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if self.recipe.fabric is None else self.recipe.fabric.to_device(batch)

    def prepare(
        self, patches: Patches, record: RecordedBatch, take: Take, setting: Setting | None, *, syncs: bool
    ) -> None:
        patches.enter_context(self._precision.replaying(setting))
        if self.wrapper is not None:  # the loss function calls it, and its reducer must not hear of a replay
            patches.set(self.wrapper, "forward", self._past_the_wrapper)
        if syncs:
            self._ranks.barrier()
            ddp.broadcast_buffers(self.wrapper)

    def play(self, record: RecordedBatch, batch: Any, take: Take, *, last: bool) -> None:
        take.backward_begins(loss := self.share_of(self.loss_of(batch, *record.rest)))
        if self._may_be_reducing:
            return
        self._precision.backward(loss)
        if last:
            take.update_begins(self.optimizers[0])

    @contextlib.contextmanager
    def after_a_forward_that_raised(self) -> Iterator[None]:
        """Replays end at the loss. The wrapper may have returned, and would reduce the next gradients that it sees."""
        with Patches() as patches:
            patches.set(self, "_may_be_reducing", self.wrapper is not None)
            yield

    def loss_of(self, batch: Any, loss_fn: Callable[[Any], Any]) -> Any:
        with self._precision.forward_context():
            return loss_fn(batch)

    def share_of(self, loss: Tensor) -> Tensor:
        return loss / self.accumulation if self.accumulation > 1 else loss

    def save(self, path: str, poison_in: Callable[[Mapping[str, Any]], list[str]]) -> bool:
        stored = {
            "state_dict": self._module.state_dict(),
            "optimizer_states": [self.optimizers[0].state_dict()],
            "lr_schedulers": [each.state_dict() for each in self.schedulers],
            "scaler": self.scaler and self.scaler.state_dict(),
            "watch": self._own_state(),
        }
        if poison_in(stored):
            return False
        if self._ranks.rank == 0:
            write_whole(path, lambda file: torch.save(stored, file), f"{path}.draft")
        return True

    def last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        """The loop's own checkpoints are not known here."""
        return None

    def _past_the_wrapper(self, *args: Any, **kwargs: Any) -> Any:
        assert self.wrapper is not None
        if self.wrapper.device_ids:
            args, kwargs = move_data_to_device((args, kwargs), self._ranks.device)
        return self.wrapper.module(*args, **kwargs)
