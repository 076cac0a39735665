"""What an ``Accelerator`` does to a loop: its autocast, its scaler, and the optimizers that obey it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.integrations.plain import internals
from lightning_nanwatch.integrations.plain.loop_arguments import LoopArguments
from lightning_nanwatch.integrations.plain.precision import PlainPrecision

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class AcceleratorPrecision(PlainPrecision):
    """A fallback holds only inside our steps. The accelerator keeps its scaler, which ``load_state`` looks for."""

    def __init__(self, given: LoopArguments, ranks: Ranks) -> None:
        super().__init__(given, ranks)
        self._accelerator = accelerator = given.accelerator
        # On a CPU, mixed_precision="fp16" does nothing.
        self._autocast = self._prepared = _DTYPES[accelerator.mixed_precision] if accelerator.native_amp else None
        self._scaler = accelerator.scaler

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """A prepared model enters its own."""
        return contextlib.nullcontext() if self._autocast == self._prepared else self._in_another_dtype()

    @contextlib.contextmanager
    def _in_another_dtype(self) -> Iterator[None]:
        from accelerate.utils import convert_outputs_to_fp32

        def autocast(autocast_handler: object = None) -> torch.autocast:
            return torch.autocast(self._device.type, self._autocast, self._autocast is not None)

        with Patches() as patches:
            patches.set(self._accelerator, "autocast", autocast)
            for module in self._autocast_modules:
                forward = internals.forward_without_autocast(module) or module.forward
                patches.set(module, "forward", convert_outputs_to_fp32(autocast()(forward)))
            yield

    @functools.cached_property
    def _autocast_modules(self) -> list[nn.Module]:
        models = (self._module, *internals.prepared_models(self._accelerator))
        modules = dict.fromkeys(module for model in models for module in model.modules())
        return list(filter(internals.forward_without_autocast, modules)) or [self._module]


def prepare_update(
    patches: Patches, accelerator: Any, optimizers: Sequence[Optimizer], scaler: GradScaler | None
) -> None:
    """Until ``patches`` close, prepared optimizers step with this scaler, by which the gradients have been unscaled."""
    patches.set(accelerator, "unscale_gradients", lambda optimizer=None: None)
    for optimizer in optimizers:
        patches.set(optimizer, "scaler", scaler)
        internals.set_step_was_skipped(optimizer, False)
