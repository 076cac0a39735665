"""The tensors that a step reads but does not make: its batch, the parameters and the modules' state."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.numerics.value_range import real_values, worst_of


@dataclass(frozen=True)
class Named:
    phase: str
    """``"input"``, ``"parameter"`` or ``"buffer"``."""
    name: str
    tensor: Tensor


def named_tensors(module: nn.Module, batch: Any, state: dict[str, Tensor]) -> list[Named]:
    """Those that hold floating-point numbers."""
    found = [Named("input", path, tensor) for path, tensor in tensors_in(batch, "batch")]
    found += [Named("parameter", name, parameter) for name, parameter in module.named_parameters()]
    found += [Named("buffer", name, tensor) for name, tensor in state.items()]
    return [named for named in found if real_values(named.tensor) is not None]


class Outside:
    """Finds a name by address, which also survives a trip from a NumPy array to a tensor."""

    def __init__(self, named: list[Named]) -> None:
        self._at: defaultdict[int, list[Named]] = defaultdict(list)
        for each in named:
            values = real_values(each.tensor)
            if values is not None and values.numel():
                self._at[values.untyped_storage().data_ptr()].append(each)

    def find(self, values: Tensor) -> Named | None:
        sharing = self._at.get(values.untyped_storage().data_ptr(), [])
        if len(sharing) > 1:  # a recurrent layer keeps all its weights in one storage
            sharing = sorted(sharing, key=lambda named: not worst_of(named.tensor))
        return sharing[0] if sharing else None


def batch_size_of(batch: Any) -> int | None:
    """The length of the first tensor, as Lightning takes it."""
    return next((len(tensor) for _, tensor in tensors_in(batch) if tensor.dim() and not tensor.is_nested), None)


def owner_of(module: nn.Module, name: str) -> str:
    """The innermost module on the path of a parameter, buffer or attribute."""
    prefixes = [prefix for prefix, _ in module.named_modules() if name.startswith(prefix + ".")]
    return max(prefixes, key=len, default="")
