"""Whether a failing value is the batch's own, or is computed from the weights. Masks and indices are followed too."""

import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.call import Call
from lightning_nanwatch.diagnosis.graph import Origin, Value

_OF_A_SELECTION = ("empty_reduction", "ctc_lengths", "masked_softmax")
"""In these it is a mask, a label or a length that fails, whatever the numbers beside it."""


class Dependence(NamedTuple):
    """Of one operator's results."""

    from_weights: bool
    selected_by_weights: bool
    """Whether a mask or an index that it reads is from the weights, or an input that such a one has left empty."""


class WeightFlow:
    """Marks the storages of a traced replay whose values descend from a parameter."""

    def __init__(self) -> None:
        self._derived: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._emptied: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, tensors: Iterable[Tensor]) -> None:
        self._derived.update(storage for tensor in tensors for storage in _storages(tensor))

    def is_derived(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or any(storage in self._derived for storage in _storages(tensor))

    def follow(self, call: Call, results: list[Tensor]) -> Dependence:
        derived = [tensor for tensor in call.read if self.is_derived(tensor)]
        selected = any(
            not (tensor.is_floating_point() or tensor.is_complex())
            or any(storage in self._emptied for storage in _storages(tensor))
            for tensor in derived
        )
        if derived:
            self.add(results)
        if selected:
            self._emptied.update(storage for result in results if not result.numel() for storage in _storages(result))
        return Dependence(bool(derived), selected)


def is_of_the_batch(origin: Origin, forward: Value, kind: str) -> bool:
    """Whether the fault would be there with any weights. ``forward`` is the failing operator of the forward pass."""
    if not origin.value.kernel:
        return origin.value.phase == "input"
    if kind in _OF_A_SELECTION:
        mask = origin.fed_by.value if origin.fed_by else forward
        return not (forward.selected_by_weights or mask.selected_by_weights)
    if forward.kernel == "div" and kind != "overflow" and len(forward.operands) == 2:
        return not forward.operands[1].maker.from_weights
    return not forward.from_weights


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    parts = [] if nn.parameter.is_lazy(tensor) else torch_internals.parts_of(tensor)
    return [part.untyped_storage() for part in parts if part.layout == torch.strided and not part.is_nested]
