"""A model, an optimizer and a loss function as the guard's ``Loop``."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations import ddp
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.integrations.plain.precision import PlainPrecision
from lightning_nanwatch.replay.loop import CheckpointFiles, Clipping, Loop, NonFiniteIn, ReplayCallbacks, Traits
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.reporting.run_directory import write_whole
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class PlainLoop(Loop):
    precision: PlainPrecision
    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    clipping = Clipping()
    step, accumulation, is_accumulating = 0, 1, False

    def __init__(self, given: LoopArguments, own_state: Callable[[], dict[str, Any]]) -> None:
        """``own_state`` is what a checkpoint of ours holds beside the model and the optimizer."""
        self.given, self.wrapper, self.module = given, given.wrapper, given.bare_model
        self.optimizers = [given.bare_optimizer]
        self.schedulers = [scheduler for scheduler in (given.scheduler, given.epoch_scheduler) if scheduler is not None]
        self.accumulation = given.accumulate
        self.clipping = Clipping(given.clip_norm, is_opaque=given.clip_value is not None)
        device = next(self.module.parameters()).device
        self.ranks = Ranks(device, dist.get_rank(), dist.get_world_size()) if self.wrapper else Ranks(device)
        self.precision = PlainPrecision(given, self.ranks)
        self.checkpoints = _LastGoodOnly(self, own_state)
        self.traits = Traits(
            name="LoopWatch",
            ranks_on_node=self.ranks.world_size,
            watches_gradients=self.wrapper is not None and self.wrapper.static_graph,
            hooks_touch_gradients=self.ranks.has_peers,
        )
        self._may_be_reducing = False

    @property
    def scaler(self) -> GradScaler | None:
        return self.precision.scaler

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        return batch if self.given.fabric is None else self.given.fabric.to_device(batch)

    def prepare(
        self, patches: Patches, recorded: RecordedBatch, replay: ReplayCallbacks, setting: PrecisionSetting | None
    ) -> None:
        self.precision.override(patches, setting)
        if self.wrapper is not None:  # the loss function calls it, and its reducer must not hear of a replay
            patches.set(self.wrapper, "forward", partial(self._past_the_wrapper, self.wrapper))

    def sync_buffers(self) -> None:
        ddp.broadcast_buffers(self.wrapper)

    def play(self, recorded: RecordedBatch, batch: Any, replay: ReplayCallbacks, *, last: bool) -> None:
        replay.backward_begins(loss := self.share_of(self.loss_of(batch, *recorded.args)))
        if self._may_be_reducing:
            return
        self.precision.backward(loss)
        if last:
            replay.update_begins(self.optimizers[0])

    @contextlib.contextmanager
    def in_a_forward_pass(self) -> Iterator[None]:
        """If it raises, replays end at the loss. The wrapper may have returned, and would reduce the next gradients."""
        self._may_be_reducing = self.wrapper is not None
        try:
            yield
        finally:
            self._may_be_reducing = False

    def loss_of(self, batch: Any, loss_fn: Callable[[Any], Any]) -> Any:
        with self.precision.forward_context():
            return loss_fn(batch)

    def share_of(self, loss: Tensor) -> Tensor:
        return loss / self.accumulation if self.accumulation > 1 else loss

    def _past_the_wrapper(self, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.device_ids:
            args, kwargs = move_data_to_device((args, kwargs), self.ranks.device)
        return wrapper.module(*args, **kwargs)


@dataclass
class _LastGoodOnly(CheckpointFiles):
    """The loop's own checkpoints are not known here."""

    loop: PlainLoop
    own_state: Callable[[], dict[str, Any]]

    def save(self, path: str, non_finite_in: NonFiniteIn) -> bool:
        loop = self.loop
        stored = {
            "state_dict": loop.module.state_dict(),
            "optimizer_states": [loop.optimizers[0].state_dict()],
            "lr_schedulers": [scheduler.state_dict() for scheduler in loop.schedulers],
            "scaler": loop.scaler and loop.scaler.state_dict(),
            "watch": self.own_state(),
        }
        if non_finite_in(stored):
            return False
        if loop.ranks.rank == 0:
            write_whole(path, partial(torch.save, stored), f"{path}.draft")
        return True
