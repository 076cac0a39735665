"""Make room on an accelerator for a replay, so that it needs no more memory there than the step did."""

import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_nanwatch.base import memory
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.state.host_copies import HostCopy

_WORTH_MOVING = 2**16  # bytes


def lend_weights(patches: Patches, tensors: Sequence[Tensor], weights: Mapping[Tensor, Tensor]) -> None:
    """Until ``patches`` close, the tensors have these values. Those on the host take turns in the same memory."""
    for tensor in filter(weights.__contains__, tensors):
        if weights[tensor].device == tensor.device:
            patches.callback(setattr, tensor, "data", tensor.data)
            tensor.data = weights[tensor]
        else:
            patches.callback(HostCopy.of(tensor).write_to, tensor)
            HostCopy((weights[tensor],)).write_to(tensor)


def set_gradients_aside(patches: Patches, parameters: Sequence[Tensor], *, may_move: bool) -> None:
    """Until ``patches`` close, the parameters have none. Where two sets might not fit, they wait on the host."""
    sizes: dict[torch.device, int] = {}
    for each in filter(_can_move, parameters) if may_move else ():
        sizes[each.device] = sizes.get(each.device, 0) + each.nbytes
    full = {device for device, size in sizes.items() if not memory.has_room_beside_a_step(device, size)}
    if full and sum(sizes[device] for device in full) > memory.free_host_bytes() / 2:
        full = set()
    kept: list[tuple[Tensor, Tensor | None, weakref.ref[Tensor] | None]] = []
    patches.callback(_put_back, kept)
    for each in parameters:
        if each.device in full and each.grad is not None and _can_move(each):
            kept.append((each, each.grad.cpu(), weakref.ref(each.grad)))
        else:
            kept.append((each, each.grad, None))
        each.grad = None


def _can_move(parameter: Tensor) -> bool:
    """A view of DDP's bucket would free nothing, and has to stay one."""
    gradient = parameter.grad
    if type(gradient) is not Tensor or gradient.is_cpu or gradient.layout != torch.strided or gradient.requires_grad:
        return False
    return _WORTH_MOVING <= gradient.nbytes == gradient.untyped_storage().nbytes()


def _put_back(kept: list[tuple[Tensor, Tensor | None, "weakref.ref[Tensor] | None"]]) -> None:
    for parameter, _, _ in kept:
        parameter.grad = None
    for parameter, gradient, original in kept:
        if original is not None and gradient is not None:
            held_by_another = original()
            gradient = gradient.to(parameter.device) if held_by_another is None else held_by_another
        parameter.grad = gradient
