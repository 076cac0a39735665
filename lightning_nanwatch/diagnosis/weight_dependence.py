"""Whether a failing value is the batch's own, or is computed from the weights. Masks and indices are followed too."""

import itertools
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.graph import Dependence, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import Call

_OF_A_SELECTION = ("empty_reduction", "ctc_lengths", "masked_softmax")
"""In these it is a mask, a label or a length that fails, whatever the numbers beside it."""
AT_A_ZERO = ("division_by_zero", "singular_derivative", "discarded_branch")
"""A zero may pass through any weights, as a blank input or a mask's does. Of these, the trace alone cannot tell."""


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
        flags = tuple(map(self.is_derived, call.read))
        derived = list(itertools.compress(call.read, flags))
        selected = any(
            not (tensor.is_floating_point() or tensor.is_complex())
            or any(storage in self._emptied for storage in _storages(tensor))
            for tensor in derived
        )
        if derived:
            self.add(results)
        if selected:
            self._emptied.update(storage for result in results if not result.numel() for storage in _storages(result))
        return Dependence(flags, selected)


def is_of_the_batch(origin: Origin, forward: Value, kind: str) -> bool:
    """Whether the fault would be there with any weights. ``forward`` is the failing operator of the forward pass."""
    if not origin.value.kernel:
        return origin.value.phase == "input"
    if kind in _OF_A_SELECTION:
        mask = origin.fed_by.value if origin.fed_by else forward
        return not (forward.dependence.selects or mask.dependence.selects)
    if forward.kernel == "div" and kind != "overflow" and len(forward.dependence.arguments) == 2:
        return not forward.dependence.arguments[1]
    return not forward.from_weights


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    parts = [] if nn.parameter.is_lazy(tensor) else torch_internals.parts_of(tensor)
    return [part.untyped_storage() for part in parts if part.layout == torch.strided and not part.is_nested]
