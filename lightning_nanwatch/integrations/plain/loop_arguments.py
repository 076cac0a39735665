"""What a hand-written loop has, and the errors for what it has forgotten to pass."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_nanwatch.base import arguments
from lightning_nanwatch.base.optimizers import parameters_in, with_inner_optimizers
from lightning_nanwatch.integrations import fsdp, internals
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

_FABRIC_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


@dataclass(frozen=True)
class LoopArguments:
    """As the loop holds them, in any wrappers."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    fabric: Any = None
    accelerator: Any = None
    autocast: torch.dtype | None = None
    scaler: GradScaler | None = None
    clip_norm: float | None = None
    clip_value: float | None = None
    accumulate: int = 1
    schedulers: Sequence[Any] = ()
    epoch_schedulers: Sequence[Any] = ()
    also_restore: Sequence[Any] = ()

    def check(self) -> None:
        are_optimizers = self.optimizers and all(isinstance(optimizer, Optimizer) for optimizer in self.optimizers)
        if not isinstance(self.model, nn.Module) or not are_optimizers:
            given = ", ".join(type(value).__name__ for value in self.optimizers) or "no optimizer"
            raise ValueError(
                "LoopWatch takes a torch module and then one optimizer or a list of them, but was given "
                f"{type(self.model).__name__} and {given}. Put several models into one torch.nn.ModuleDict."
            )
        arguments.integer("accumulate", self.accumulate, least=1)
        arguments.number("clip_norm", self.clip_norm, least=0, optional=True)
        arguments.number("clip_value", self.clip_value, least=0, optional=True)
        finders = self._accelerator_problem, self._fabric_problem, self._precision_problem, self._model_problem
        for find in (*finders, self._update_problem):
            if problem := find():
                raise ValueError(problem)
        self.refuse_join()

    @functools.cached_property
    def wrappers(self) -> list[DistributedDataParallel]:
        return [module for module in self.model.modules() if isinstance(module, DistributedDataParallel)]

    @functools.cached_property
    def is_sharded(self) -> bool:
        return bool(fsdp.roots_in(self.model))

    @property
    def bare_model(self) -> nn.Module:
        """Without the wrappers of Fabric and DDP, so that modules have the names that their author gave them."""
        model: Any = self.model
        while is_fabrics(model) or isinstance(model, DistributedDataParallel):
            model = model.module
        return model

    @functools.cached_property
    def bare_optimizers(self) -> list[Optimizer]:
        given: Sequence[Any] = self.optimizers
        return [outer.optimizer if is_fabrics(outer) or is_accelerates(outer) else outer for outer in given]

    def check_at_first_step(self) -> None:
        """A scheduler may be made after the watch."""
        scheduled = [any("initial_lr" in group for group in bare.param_groups) for bare in self.bare_optimizers]
        if sum(scheduled) > len(self.schedulers) + len(self.epoch_schedulers):
            raise ValueError(
                "An optimizer has a scheduler, which a rollback has to take back too. Pass it as scheduler=, to have "
                "it stepped after each update, or as epoch_scheduler=, if your loop steps it. Each takes a list too."
            )

    def refuse_join(self) -> None:
        """The loop may enter ``join`` after the watch was made, and anew in each epoch."""
        is_joining = any(map(internals.is_under_join, (*self.wrappers, *self.bare_optimizers)))
        if is_joining and dist.get_world_size() > 1:
            raise ValueError(
                "LoopWatch does not work under model.join() or Join: a rank that has run out of batches would miss "
                "the check that all ranks make at each step, and the job would hang. Take join() out, and give every "
                "rank the same number of batches, as DistributedSampler does."
            )

    def _accelerator_problem(self) -> str | None:
        if self.accelerator is None:
            members = [member for optimizer in self.optimizers for member in with_inner_optimizers(optimizer)]
            if any(map(is_accelerates, members)):
                return "The optimizer has been through accelerator.prepare(), and obeys it. Pass accelerator= too."
            return None
        if not is_accelerates(self.accelerator):
            return f"accelerator must be an accelerate.Accelerator or None, but is {self.accelerator!r}"
        if unsupported := unsupported_in(self.accelerator):
            return f"LoopWatch does not work with an Accelerator that uses {unsupported}. Use DDP, or one process."
        if not all(map(is_accelerates, self.optimizers)):
            return "With accelerator=, pass each optimizer as accelerator.prepare() has returned it."
        if any(value is not None for value in (self.fabric, self.autocast, self.scaler)) or self.accumulate > 1:
            return (
                "The accelerator has its own precision and accumulation. Leave fabric, autocast, scaler and accumulate "
                "out, and set Accelerator(mixed_precision=..., gradient_accumulation_steps=...)."
            )
        return None

    def _fabric_problem(self) -> str | None:
        if self.fabric is None:
            is_set_up = any(map(is_fabrics, (self.model, *self.optimizers)))
            return (
                "The model or the optimizer has been set up by Fabric. Pass fabric=fabric too." if is_set_up else None
            )
        if not any(cls.__name__ in _FABRIC_STRATEGIES for cls in type(self.fabric.strategy).__mro__[:1]):
            return f"LoopWatch does not work with {type(self.fabric.strategy).__name__}. Use DDP, or a Trainer."
        if not is_fabrics(self.model):
            return "Pass the model that fabric.setup() has returned."
        if self.autocast is not None or self.scaler is not None:
            return "Fabric has its own precision. Leave autocast and scaler out, and set Fabric(precision=...)."
        return None

    def _precision_problem(self) -> str | None:
        if self.autocast is not None and self.autocast not in HALF_DTYPES:
            return f"autocast must be torch.float16, torch.bfloat16 or None, but is {self.autocast!r}"
        if self.scaler is not None and not isinstance(self.scaler, GradScaler):
            return f"scaler must be a torch.amp.GradScaler or None, but is {self.scaler!r}"
        if self.autocast == torch.float16 and self.scaler is None:
            return "float16 needs your loop's scaler=. To do without one, pass torch.amp.GradScaler(enabled=False)."
        if self.scaler is not None and self.scaler.is_enabled() and self.autocast is None:
            return "With a scaler, pass autocast=torch.float16 too, and take your own autocast block out."
        return None

    def _model_problem(self) -> str | None:
        modules = self.model.modules()
        if any(cls.__name__ == "FullyShardedDataParallel" for module in modules for cls in type(module).__mro__):
            return "LoopWatch does not work with FullyShardedDataParallel. Use fully_shard (FSDP2), or a Trainer."
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_peers and not self.wrappers and not self.is_sharded:
            return (
                "This job has several processes. Pass the model in its DistributedDataParallel wrapper, or after "
                "fully_shard."
            )
        sizes = [dist.get_world_size(wrapper.process_group) for wrapper in self.wrappers]
        weights: list[Any] = [param for optimizer in self.bare_optimizers for param in parameters_in(optimizer)]
        sizes += [param.device_mesh.size() for param in weights if fsdp.is_sharded(param)]
        if sizes and min(sizes) < dist.get_world_size():
            return (
                "LoopWatch checks each step on all processes of the job, but this model's process_group has only some "
                "of them. Run each group as a job of its own."
            )
        if not self.is_sharded and set(map(id, weights)).isdisjoint(map(id, self.model.parameters())):
            return "The optimizer has none of this model's parameters. Pass the model that it trains."
        if self.is_sharded and not any(map(fsdp.is_sharded, weights)):
            return "The optimizer has none of this model's sharded parameters. Make it after fully_shard."
        return None

    def _update_problem(self) -> str | None:
        if len(set(map(id, self.bare_optimizers))) < len(self.optimizers):
            return "The list of optimizers holds one of them twice."
        if any(isinstance(optimizer, LBFGS) for optimizer in self.bare_optimizers):
            return "LBFGS needs a closure, which LoopWatch does not give. Use a Trainer."
        if any(isinstance(bare_scheduler(scheduler), ReduceLROnPlateau) for scheduler in self.schedulers):
            return "ReduceLROnPlateau needs a metric. Pass it as epoch_scheduler=, and step it in your loop."
        for owner in self.also_restore:
            if not all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict")):
                return (
                    "also_restore takes objects with state_dict() and load_state_dict(), but was given a "
                    f"{type(owner).__name__}"
                )
        return None


def as_list(value: Any) -> list[Any]:
    """Of an argument that takes none, one or several."""
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


def unsupported_in(accelerator: Any) -> str | None:
    """What it uses beyond DDP and 16-bit autocast."""
    kind = accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        return str(kind)
    if getattr(getattr(accelerator, "parallelism_config", None), "non_data_parallel_size", 1) > 1:
        return "tensor, context or sequence parallelism"
    return "fp8" if accelerator.mixed_precision == "fp8" else None


def bare_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if is_accelerates(scheduler) else scheduler


def is_accelerates(value: object) -> bool:
    """Whether it is an ``Accelerator``, or one of the wrappers that its ``prepare`` returns."""
    return any(cls.__module__.startswith("accelerate.") for cls in type(value).__mro__)


def is_fabrics(value: object) -> bool:
    """Whether it is one of the wrappers that ``fabric.setup`` and ``fabric.setup_dataloaders`` return."""
    return any(
        cls.__name__.startswith("_Fabric") and cls.__module__.endswith(".wrappers") for cls in type(value).__mro__
    )
