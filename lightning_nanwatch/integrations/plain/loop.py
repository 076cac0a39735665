"""A model, its optimizers and a loss function as the guard's ``Loop``."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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

from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations import ddp, fsdp
from lightning_nanwatch.integrations.plain.accelerator import AcceleratorPrecision
from lightning_nanwatch.integrations.plain.also_restore import StateOnHost
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments, bare_scheduler
from lightning_nanwatch.integrations.plain.precision import PlainPrecision
from lightning_nanwatch.integrations.plain.results import loss_in, watched_in
from lightning_nanwatch.replay.loop import CheckpointFiles, Clipping, Loop, NonFiniteIn, ReplayCallbacks, Traits
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.reporting.run_directory import write_whole
from lightning_nanwatch.state.recorded_batch import RecordedBatch


class PlainLoop(Loop):
    """A recorded step's arguments are its function and, in training, the positions of the optimizers that step."""

    precision: PlainPrecision
    optimizers: Sequence[Optimizer] = ()
    schedulers: Sequence[Any] = ()
    clipping = Clipping()
    step, accumulation, is_accumulating = 0, 1, False

    def __init__(self, given: LoopArguments, own_state: Callable[[], dict[str, Any]]) -> None:
        """``own_state`` is what a checkpoint of ours holds beside the model and the optimizers."""
        self.given, self.wrappers, self.module = given, given.wrappers, given.bare_model
        self.optimizers = given.bare_optimizers
        self.schedulers = list(map(bare_scheduler, (*given.schedulers, *given.epoch_schedulers)))
        self.accumulation = given.accumulate * getattr(given.accelerator, "gradient_accumulation_steps", 1)
        self.clipping = Clipping(given.clip_norm, is_opaque=given.clip_value is not None)
        device, is_spread = next(self.module.parameters()).device, self._is_spread()
        self.ranks = Ranks(device, dist.get_rank(), dist.get_world_size()) if is_spread else Ranks(device)
        self.precision = self._make_precision()
        self.checkpoints = _LastGoodOnly(self, own_state)
        self.traits = Traits(
            name="LoopWatch",
            ranks_on_node=self.ranks.world_size,
            shards_the_model=given.is_sharded,
            can_leave_a_pass=fsdp.recoverable_roots(self.module) is not None,
            watches_gradients=any(wrapper.static_graph for wrapper in self.wrappers),
            hooks_touch_gradients=self.ranks.has_peers,
        )
        self.may_be_reducing = False

    @property
    def scaler(self) -> GradScaler | None:
        return self.precision.scaler

    def transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if self.given.accelerator is not None:
            from accelerate.utils import send_to_device

            return send_to_device(batch, self.given.accelerator.device)
        return batch if self.given.fabric is None else self.given.fabric.to_device(batch)

    def outside_parameters(self) -> Mapping[str, Tensor]:
        """FSDP2 may be showing gathered weights in place of the shards that the optimizers hold."""
        known, found = set(map(id, self.module.parameters())), {}
        for index, optimizer in enumerate(self.optimizers):
            owner = type(optimizer).__name__ + (f" (optimizer {index})" if len(self.optimizers) > 1 else "")
            for position, param in enumerate(parameters_in(optimizer)):
                if id(param) not in known and not fsdp.is_sharded(param):
                    known.add(id(param))
                    found[f"parameter {position} of {owner}"] = param
        return found

    def also_restored(self) -> Sequence[Any]:
        return list(map(StateOnHost, self.given.also_restore))

    def prepare(
        self, patches: Patches, recorded: RecordedBatch, replay: ReplayCallbacks, setting: PrecisionSetting | None
    ) -> None:
        self.precision.override(patches, setting)
        for wrapper in self.wrappers:  # the loss function calls it, and its reducer must not hear of a replay
            patches.set(wrapper, "forward", partial(self._past_the_wrapper, wrapper))

    def sync_buffers(self) -> None:
        for wrapper in self.wrappers:
            ddp.broadcast_buffers(wrapper)

    def recover(self) -> bool:
        for root in fsdp.recoverable_roots(self.module) or ():
            root.reset_iter_state()
        return self.traits.can_leave_a_pass

    def play(self, recorded: RecordedBatch, batch: Any, replay: ReplayCallbacks, *, last: bool) -> None:
        result = self.call(batch, recorded.args[0])
        if recorded.position.stage != "train":
            watched = watched_in(result)
            replay.look(watched.kind, lambda: watched.tensors)
            return
        replay.backward_begins(loss := self.share_of(loss_in(result)))
        if self.may_be_reducing:
            return
        self.precision.backward(loss)
        for index in recorded.args[1] if last else ():
            replay.update_begins(self.optimizers[index])

    @contextlib.contextmanager
    def in_a_forward_pass(self) -> Iterator[None]:
        """If it raises, replays end at the loss. The wrapper may have returned, and would reduce the next gradients."""
        self.may_be_reducing = bool(self.wrappers)
        try:
            yield
        finally:
            self.may_be_reducing = False

    def no_sync(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for wrapper in self.wrappers:
            stack.enter_context(wrapper.no_sync())
        return stack

    def call(self, batch: Any, function: Callable[[Any], Any]) -> Any:
        with self.precision.forward_context():
            return function(batch)

    def share_of(self, loss: Tensor) -> Tensor:
        return loss / self.accumulation if self.accumulation > 1 else loss

    def _is_spread(self) -> bool:
        given = self.given
        return bool(self.wrappers) or given.is_sharded or getattr(given.accelerator, "num_processes", 1) > 1

    def _make_precision(self) -> PlainPrecision:
        return (PlainPrecision if self.given.accelerator is None else AcceleratorPrecision)(self.given, self.ranks)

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
            "optimizer_states": [optimizer.state_dict() for optimizer in loop.optimizers],
            "lr_schedulers": [scheduler.state_dict() for scheduler in loop.schedulers],
            "scaler": loop.scaler and loop.scaler.state_dict(),
            "watch": self.own_state(),
        }
        if outside := loop.outside_parameters():
            stored["outside_parameters"] = {name: param.detach() for name, param in outside.items()}
        if loop.given.also_restore:
            stored["also_restore"] = [owner.state_dict() for owner in loop.given.also_restore]
        if non_finite_in(stored):
            return False
        if loop.traits.shards_the_model:
            loop.ranks.barrier()
            stored = fsdp.gathered(stored, is_wanted=loop.ranks.rank == 0)
        if loop.ranks.rank == 0:
            write_whole(path, partial(torch.save, stored), f"{path}.draft")
        return True
