"""What a model that FSDP2 has sharded needs of a replay and of a checkpoint."""

from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn


def roots_in(model: nn.Module) -> list[Any]:
    """The outermost modules that ``fully_shard`` was called on."""
    roots, inside = [], set()
    for module in model.modules():
        if id(module) not in inside and any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
            roots.append(module)
            inside |= set(map(id, module.modules()))
    return roots


def recoverable_roots(model: nn.Module) -> list[Any] | None:
    """``None`` in a release of torch that has no way out of a pass that was cut short."""
    roots = roots_in(model)
    return roots if all(hasattr(root, "reset_iter_state") for root in roots) else None


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")


def gathered(state: Any, *, is_wanted: bool) -> Any:
    """With whole tensors, on the host. All ranks call it, and those on which it is not wanted keep their shards."""

    def gather(tensor: Any) -> Tensor:
        whole = tensor.full_tensor() if is_sharded(tensor) else tensor
        return whole.cpu() if is_wanted else tensor

    return apply_to_collection(state, Tensor, gather)
