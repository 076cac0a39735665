"""What each of Lightning's strategies can do, and what has to be done about its wrapper."""

import dataclasses
from typing import Any

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.integrations import ddp, fsdp
from lightning_nanwatch.integrations.deepspeed import engine
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.flavours import Callback, is_a
from lightning_nanwatch.replay.loop import Traits

_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")


def traits_of(trainer: Trainer) -> Traits:
    """Some are known only once the strategy has wrapped the model."""
    strategy, module = trainer.strategy, trainer.lightning_module
    theirs = [other for other in internals.callbacks_of(trainer) if not isinstance(other, Callback)]
    hooked = any(internals.overrides_callback_hook(other, hook) for other in theirs for hook in _GRADIENT_HOOKS)
    traits = Traits(
        name=type(strategy).__name__,
        ranks_on_node=trainer.num_devices,
        shards_the_model=(is_sharded := is_a(strategy, "FSDPStrategy", "ModelParallelStrategy")),
        can_leave_a_pass=not is_sharded or _recoverable_roots(trainer) is not None,
        keeps_weights=is_a(strategy, "FSDPStrategy"),
        watches_gradients=getattr(ddp_wrapper(trainer), "static_graph", False),
        is_manual=not module.automatic_optimization,
        is_compiled=internals.is_compiled(module),
        hooks_touch_gradients=hooked or trainer.world_size > 1,
    )
    return dataclasses.replace(traits, **engine.traits(strategy)) if engine.is_used(strategy) else traits


def casts_weights(trainer: Trainer) -> bool:
    """Whether the weights are 16-bit in mixed precision too."""
    return engine.is_used(trainer.strategy)


def flat_shards(trainer: Trainer) -> int:
    """Into how many plain tensors ``FSDPStrategy`` cuts each gradient."""
    strategy: Any = trainer.strategy
    if not is_a(strategy, "FSDPStrategy") or strategy.sharding_strategy.name == "NO_SHARD":
        return 1
    return int(getattr(strategy.model, "world_size", trainer.world_size))


def rebuild_wrapper(trainer: Trainer) -> None:
    """After its parameters have changed dtype, DDP stops reducing their gradients, and says nothing."""
    if ddp_wrapper(trainer) is not None and is_a(trainer.strategy, "DDPStrategy"):
        trainer.strategy.model = trainer.lightning_module
        trainer.strategy.configure_ddp()  # type: ignore[attr-defined]


def recover(trainer: Trainer) -> bool:
    roots = _recoverable_roots(trainer)
    for root in roots or ():
        root.reset_iter_state()
    return roots is not None


def _recoverable_roots(trainer: Trainer) -> list[Any] | None:
    """Only FSDP2 has a way out of a pass that was cut short."""
    return fsdp.recoverable_roots(trainer.lightning_module) if is_a(trainer.strategy, "ModelParallelStrategy") else None


def can_go_on_after(trainer: Trainer, phase: str) -> bool:
    """Whether the ranks stay in step if this one's ``"forward"``, ``"backward"`` or ``"update"`` has raised."""
    traits = traits_of(trainer)
    if traits.shards_the_model or traits.keeps_update:
        return False
    if (wrapper := ddp_wrapper(trainer)) is None:
        return trainer.world_size == 1
    return phase == "forward" and not traits.is_manual and ddp.takes_a_placeholder(wrapper)


def ddp_wrapper(trainer: Trainer) -> DistributedDataParallel | None:
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) else None
