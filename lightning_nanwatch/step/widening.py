"""Run one step in a wider precision, without touching the live parameters or the precision plugin."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_nanwatch import torch_internals
from lightning_nanwatch.flavours import is_a
from lightning_nanwatch.incident import listed
from lightning_nanwatch.step.float32_layers import HALVES as HALVES
from lightning_nanwatch.step.float32_layers import in_float32
from lightning_nanwatch.step.float32_layers import widened as widened
from lightning_nanwatch.step.patches import Patches

_PRECISIONS = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed", torch.float32: "32-true"}
STEP_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}


@dataclass(frozen=True)
class Setting:
    """Float32 weights, and autocast to ``dtype`` everywhere but in ``layers``."""

    dtype: torch.dtype
    layers: tuple[str, ...] = ()

    @property
    def precision(self) -> str:
        """As Lightning names it."""
        return _PRECISIONS[self.dtype]

    @classmethod
    def named(cls, precision: str, layers: Iterable[str] = ()) -> "Setting":
        return cls(next(dtype for dtype, name in _PRECISIONS.items() if name == precision), tuple(layers))

    def __str__(self) -> str:
        return self.precision + (f" with float32 for {listed(self.layers, most=2)}" if self.layers else "")

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, dtype=self.dtype, cache_enabled=False)

    def impose(self, patches: Patches, trainer: Trainer, hook: str, *, weights: bool = True) -> bool:
        """Until ``patches`` close, ``hook`` runs in this setting. Returns whether its batch has to be widened too."""
        module, context = trainer.lightning_module, functools.partial(self.autocast, trainer.strategy.root_device)
        patches.set(trainer.precision_plugin, STEP_CONTEXTS[hook], context)
        widen_layers(patches, trainer, self.layers)
        if has_half_weights(trainer):
            patches.enter_context(_stand_ins([torch_internals.buffers_of(each) for each in module.modules()], widened))
            if weights:
                patches.enter_context(stand_in_parameters(module, widened))
        return has_half_weights(trainer)


def compute_dtype(trainer: Trainer) -> torch.dtype:
    """What the precision plugin computes in. Anything wider than 16 bits counts as float32."""
    return {"16": torch.float16, "bf16": torch.bfloat16}.get(str(trainer.precision).partition("-")[0], torch.float32)


def wider_than(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    order = list(_PRECISIONS)
    return tuple(order[order.index(dtype) + 1 :])


def has_half_weights(trainer: Trainer) -> bool:
    casts_anyway = is_a(trainer.strategy, "DeepSpeedStrategy") and compute_dtype(trainer) != torch.float32
    return str(trainer.precision).endswith("16-true") or casts_anyway


def can_widen(trainer: Trainer) -> bool:
    """FSDP casts the weights that it gathers by itself, and has no place for stand-ins."""
    strategy = trainer.strategy
    return not is_a(strategy, "FSDPStrategy") and not (
        is_a(strategy, "ModelParallelStrategy") and has_half_weights(trainer)
    )


def widen_layers(patches: Patches, trainer: Trainer, layers: Iterable[str]) -> None:
    """These modules compute in float32, and their results stay float32, since they may not fit anything less."""
    modules = dict(trainer.lightning_module.named_modules()) if layers else {}
    for name in filter(modules.__contains__, layers):
        patches.enter_context(in_float32(modules[name], trainer.strategy.root_device.type))


def stand_in_parameters(
    module: nn.Module, convert: Callable[[Tensor], Tensor]
) -> contextlib.AbstractContextManager[dict[Tensor, Tensor]]:
    """Bind new parameters in place of the module's, and give each one's stand-in. They have no hooks."""
    tables = [torch_internals.parameters_of(each) for each in module.modules()]
    return _stand_ins(tables, lambda parameter: nn.Parameter(convert(parameter.detach()), parameter.requires_grad))


@contextlib.contextmanager
def _stand_ins(tables: list[dict[str, Any]], make: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    slots = [(table, key, each) for table in tables for key, each in table.items() if each is not None]
    copies: dict[Tensor, Tensor] = {}
    try:
        for table, key, tensor in slots:
            if tensor not in copies:
                copies[tensor] = make(tensor)
            table[key] = copies[tensor]
        yield copies
    finally:
        for table, key, tensor in slots:
            table[key] = tensor
