"""What a hand-written loop has, and the errors for what it has forgotten to pass."""

import functools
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
from lightning_nanwatch.integrations import internals
from lightning_nanwatch.numerics.value_range import HALF_DTYPES

_SHARDING = ("FSDPModule", "FullyShardedDataParallel")
_FABRIC_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")


@dataclass(frozen=True)
class LoopArguments:
    model: nn.Module
    optimizer: Optimizer
    fabric: Any
    autocast: torch.dtype | None
    scaler: GradScaler | None
    clip_norm: float | None
    clip_value: float | None
    accumulate: int
    scheduler: Any
    epoch_scheduler: Any

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module) or not isinstance(self.optimizer, Optimizer):
            given = f"{type(self.model).__name__} and {type(self.optimizer).__name__}"
            raise ValueError(f"LoopWatch takes a torch module and then one optimizer, but was given {given}")
        arguments.integer("accumulate", self.accumulate, least=1)
        arguments.number("clip_norm", self.clip_norm, least=0, optional=True)
        arguments.number("clip_value", self.clip_value, least=0, optional=True)
        if problem := self._fabric_problem() or self._precision_problem() or self._model_problem():
            raise ValueError(problem)
        self.refuse_join()

    @functools.cached_property
    def wrapper(self) -> DistributedDataParallel | None:
        return next((module for module in self.model.modules() if isinstance(module, DistributedDataParallel)), None)

    @property
    def bare_model(self) -> nn.Module:
        """Without the wrappers of Fabric and DDP, so that modules have the names that their author gave them."""
        model: Any = self.model
        while is_fabrics(model) or isinstance(model, DistributedDataParallel):
            model = model.module
        return model

    @property
    def bare_optimizer(self) -> Optimizer:
        optimizer: Any = self.optimizer
        return optimizer.optimizer if is_fabrics(optimizer) else optimizer

    def check_at_first_step(self) -> None:
        """A scheduler may be made after the watch."""
        is_scheduled = any("initial_lr" in group for group in self.bare_optimizer.param_groups)
        if is_scheduled and self.scheduler is None and self.epoch_scheduler is None:
            raise ValueError(
                "The optimizer has a scheduler, which a rollback has to take back too. Pass it as scheduler=, to have "
                "it stepped after each update, or as epoch_scheduler=, if your loop steps it."
            )

    def refuse_join(self) -> None:
        """The loop may enter ``join`` after the watch was made, and anew in each epoch."""
        is_joining = internals.is_under_join(self.wrapper) or internals.is_under_join(self.bare_optimizer)
        if is_joining and dist.get_world_size() > 1:
            raise ValueError(
                "LoopWatch does not work under model.join() or Join: a rank that has run out of batches would miss "
                "the check that all ranks make at each step, and the job would hang. Take join() out, and give every "
                "rank the same number of batches, as DistributedSampler does."
            )

    def _fabric_problem(self) -> str | None:
        if self.fabric is None:
            is_set_up = is_fabrics(self.model) or is_fabrics(self.optimizer)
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
        modules = list(self.model.modules())
        if any(cls.__name__ in _SHARDING for module in modules for cls in type(module).__mro__):
            return "LoopWatch does not work with a sharded model. Use DDP, or a Trainer."
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        if has_peers and self.wrapper is None:
            return "This job has several processes. Pass the model in its DistributedDataParallel wrapper."
        if self.wrapper is not None and dist.get_world_size(self.wrapper.process_group) < dist.get_world_size():
            return (
                "LoopWatch checks each step on all processes of the job, but this model's process_group has only some "
                "of them. Run each group as a job of its own."
            )
        if any(_is_accelerates(member) for member in with_inner_optimizers(self.optimizer)):
            return (
                "LoopWatch cannot use an optimizer that accelerator.prepare() has returned: its zero_grad() and step() "
                "obey the accelerator, so gradients would pile up. Take the accelerator out of this loop, and pass the "
                "plain model and optimizer, with accumulate=, autocast= and scaler= as needed."
            )
        if isinstance(self.bare_optimizer, LBFGS):
            return "LBFGS needs a closure, which LoopWatch does not give. Use a Trainer."
        if set(map(id, parameters_in(self.optimizer))).isdisjoint(map(id, self.model.parameters())):
            return "The optimizer has none of this model's parameters. Pass the model that it trains."
        if isinstance(self.scheduler, ReduceLROnPlateau):
            return "ReduceLROnPlateau needs a metric. Pass it as epoch_scheduler=, and step it in your loop."
        return None


def _is_accelerates(optimizer: Optimizer) -> bool:
    return any(cls.__name__ == "AcceleratedOptimizer" for cls in type(optimizer).__mro__)


def is_fabrics(value: object) -> bool:
    """Whether it is one of the wrappers that ``fabric.setup`` and ``fabric.setup_dataloaders`` return."""
    return any(
        cls.__name__.startswith("_Fabric") and cls.__module__.endswith(".wrappers") for cls in type(value).__mro__
    )
