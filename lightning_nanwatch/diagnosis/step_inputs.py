"""The tensors that a step reads but does not make: its batch, the parameters and the modules' state."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.numerics.value_range import real_values


@dataclass(frozen=True)
class StepTensor:
    phase: str  # "input", "parameter" or "buffer"
    name: str
    tensor: Tensor


def named_tensors(module: nn.Module, batch: Any, state: dict[str, Tensor]) -> list[StepTensor]:
    """Those that hold floating-point numbers."""
    found = [StepTensor("input", path, tensor) for path, tensor in tensors_in(batch, "batch")]
    found += [StepTensor("parameter", name, parameter) for name, parameter in module.named_parameters()]
    found += [StepTensor("buffer", name, tensor) for name, tensor in state.items()]
    return [named for named in found if real_values(named.tensor) is not None]


def owner_of(module: nn.Module, name: str) -> str:
    """The innermost module on the path of a parameter, buffer or attribute."""
    return max((prefix for prefix, _ in module.named_modules() if name.startswith(prefix + ".")), key=len, default="")
