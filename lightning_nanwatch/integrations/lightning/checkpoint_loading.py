"""Load a checkpoint into a running Trainer, whose model and optimizers may have changed since it was written."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.optimizers import reset_state, with_inner_optimizers
from lightning_nanwatch.incident import listed
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.state import saved_lr, training_state
from lightning_nanwatch.state.host_copies import same_bits
from lightning_nanwatch.state.training_state import Inventory


def load(trainer: Trainer, path: str, known: Sequence[object], *, sharded: bool) -> list[str]:
    """What a snapshot restores. The loops' counters stay, so that the data goes on. Returns what the file lacks.

    ``known`` are the optimizers and schedulers whose state it holds, or ``None`` for each that is gone.
    """
    eps = [[group.get("eps") for group in optimizer.param_groups] for optimizer in trainer.optimizers]
    checkpoint = internals.load_own_checkpoint(trainer, path)
    lowered = checkpoint.get(saved_lr.KEY, ())
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    if sharded:
        trainer.strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
    left = [] if sharded else _load_model(trainer, checkpoint)
    stored = checkpoint.get("optimizer_states", ())
    group_counts = [len(state.get("param_groups", ())) for state in stored]
    if sharded:
        trainer.strategy.load_optimizer_state_dict(checkpoint)
    else:
        left += _load_optimizers(trainer.optimizers, stored, known)
    for optimizer, values in zip(trainer.optimizers, eps, strict=True):
        for group, value in zip(optimizer.param_groups, values, strict=False):
            group.update({} if value is None else {"eps": value})
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    counts = dict(zip(map(id, trainer.optimizers), group_counts, strict=False))
    for scheduler, state in zip(schedulers, checkpoint.get("lr_schedulers", ()), strict=False):
        if scheduler in known:
            _load_scheduler(scheduler, state, counts.get(id(scheduler.optimizer), 0))
    saved_lr.apply(trainer.optimizers, schedulers, saved_lr.reverse(lowered))
    trainer.precision_plugin.on_load_checkpoint(checkpoint)
    if state := checkpoint.get(type(trainer.precision_plugin).__qualname__):
        trainer.precision_plugin.load_state_dict(state)
    _load_averages(trainer, checkpoint)
    return left


def _load_model(trainer: Trainer, checkpoint: dict[str, Any]) -> list[str]:
    module, stored = trainer.lightning_module, checkpoint["state_dict"]
    live = module.state_dict()
    _follow_pruning(stored, live)
    fitting = [name for name in live if name in stored and _shape(stored[name]) == _shape(live[name])]
    for name in live.keys() & stored.keys() - set(fitting):
        del stored[name]
    trainer.strategy.load_model_state_dict(checkpoint, strict=False)
    if stored and not fitting:
        raise NoEffect("none of the names in its state_dict is the model's")
    live = module.state_dict()
    if differing := [name for name in fitting if not _is_loaded(live[name], stored[name])]:
        raise NoEffect(f"{listed(differing, most=3)} did not take the saved values")
    trainable = [name for name, param in module.named_parameters() if param.requires_grad]
    return [f"{name}, which the file lacks" for name in trainable if name in live and name not in stored]


def _follow_pruning(stored: dict[str, Any], live: dict[str, Any]) -> None:
    """``torch.nn.utils.prune`` keeps a weight as ``weight_orig`` and ``weight_mask``, until it is made permanent."""
    for name in live.keys() - stored.keys():
        if name.endswith("_orig") and name.removesuffix("_orig") in stored:
            stored[name] = stored.pop(name.removesuffix("_orig"))
        elif f"{name}_orig" in stored and f"{name}_mask" in stored:
            stored[name] = stored.pop(f"{name}_orig") * stored.pop(f"{name}_mask")


def _shape(value: object) -> object:
    return getattr(value, "shape", None)


def _is_loaded(live: object, stored: object) -> bool:
    if not isinstance(live, Tensor) or not isinstance(stored, Tensor) or torch_internals.is_wrapper(live):
        return True
    return same_bits(live, stored)


def _load_optimizers(optimizers: Sequence[Optimizer], stored: Sequence[Any], known: Sequence[object]) -> list[str]:
    left = []
    for index, optimizer in enumerate(optimizers):
        for member in with_inner_optimizers(optimizer):  # a wrapper may load only the entries that the file has
            reset_state(member)
        if index < len(stored) and index < len(known) and known[index] is optimizer:
            optimizer.load_state_dict(_with_added_groups(stored[index], optimizer))
        elif stored:
            left.append(f"the newer {type(optimizer).__name__}, whose state starts afresh")
    return left


def _with_added_groups(state: dict[str, Any], optimizer: Optimizer) -> dict[str, Any]:
    if "param_groups" not in state:
        return state
    groups = list(state["param_groups"])
    for group in optimizer.param_groups[len(groups) :]:
        first = sum(len(earlier["params"]) for earlier in groups)
        groups.append(group | {"params": list(range(first, first + len(group["params"])))})
    return state | {"param_groups": groups}


def _load_scheduler(scheduler: Any, state: dict[str, Any], groups: int) -> None:
    """A scheduler that another holds comes out of the file with a copy of the optimizer, which it must not drive."""
    live, own = training_state.state_of(scheduler), dict(state)
    for key, value in state.items():
        if hasattr(value, "optimizer") and hasattr(live.get(key), "load_state_dict"):
            _load_scheduler(live[key], training_state.state_of(value), groups)
            del own[key]
        elif isinstance(value, Optimizer):
            del own[key]
    training_state.load(scheduler, live | own, groups)


def _load_averages(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Only the callbacks that keep one are given the checkpoint: the others would go back in time for nothing."""
    module = trainer.lightning_module
    in_module = Inventory(module).averages().keys()
    for callback in internals.callbacks_of(trainer):
        keepers = {"callback": callback}.copy
        if "callbacks" in checkpoint and Inventory(module, keepers=keepers).averages().keys() - in_module:
            callback.on_load_checkpoint(trainer, module, checkpoint)
            if state := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(state)
