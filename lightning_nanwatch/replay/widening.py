"""Run one step in a wider precision, without touching the live parameters or the precision plugin."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.spans import real_values
from lightning_nanwatch.replay.float32_layers import in_float32, widened

_PRECISIONS = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed", torch.float32: "32-true"}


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


def wider_than(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    order = list(_PRECISIONS)
    return tuple(order[order.index(dtype) + 1 :])


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":  # by default, torch says yes to slow emulation too
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return True


def widen_layers(patches: Patches, root: nn.Module, layers: Iterable[str], device: torch.device) -> None:
    """These modules compute in float32, and their results stay float32, since they may not fit anything less."""
    modules = dict(root.named_modules()) if layers else {}
    for name in filter(modules.__contains__, layers):
        patches.enter_context(in_float32(modules[name], device.type))


def wide_buffers(module: nn.Module) -> contextlib.AbstractContextManager[dict[Tensor, Tensor]]:
    """Bind float32 copies in place of the module's 16-bit buffers."""
    return _stand_ins([torch_internals.buffers_of(each) for each in module.modules()], widened)


def stand_in_parameters(
    module: nn.Module, convert: Callable[[Tensor], Tensor]
) -> contextlib.AbstractContextManager[dict[Tensor, Tensor]]:
    """Bind new parameters in place of the module's, and give each one's stand-in. They have no hooks."""
    tables = [torch_internals.parameters_of(each) for each in module.modules()]

    def stand_in(parameter: Tensor) -> Tensor:
        if not parameter.requires_grad and real_values(parameter) is None:  # it is quantised
            return parameter
        return nn.Parameter(convert(parameter.detach()), parameter.requires_grad)

    return _stand_ins(tables, stand_in)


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
