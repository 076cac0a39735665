"""Where a field's non-finite values lie can show that they are no single sample's fault."""

import itertools
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.diagnosis.graph import InputPattern
from lightning_nanwatch.numerics.value_range import non_finite

_LEAST_SAMPLES = 8
"""Fewer may all miss one value by chance."""


def pattern_in(name: str, batch: Mapping[str, Tensor]) -> InputPattern | None:
    """``batch`` has the tensors of every dtype, by name."""
    plain = {key: tensor for key, tensor in batch.items() if _is_plain(tensor)}
    if name not in plain or plain[name].dim() < 2:
        return None
    bad = non_finite(plain.pop(name).detach()).cpu()
    others = ((key, tensor.detach().cpu()) for key, tensor in plain.items() if tensor.shape[:1] == bad.shape[:1])
    if bad.all():
        return None
    if mask := next((key for key, tensor in others if _marks_exactly(tensor, bad)), None):
        return InputPattern(mask=mask)
    for dim in reversed(range(1, bad.dim())) if len(bad) >= _LEAST_SAMPLES else ():
        if columns := bad.movedim(dim, 0).flatten(1).all(1).nonzero().flatten().tolist():
            return InputPattern(columns=tuple(columns), dim=dim)
    return None


def _marks_exactly(other: Tensor, bad: Tensor) -> bool:
    """Whether ``other`` is a mask, or has the lengths, by which just the ``bad`` positions are left out."""
    if other.dim() == 1 and not other.is_floating_point() and other.dtype != torch.bool:
        by_dim = (_along(bad, (0, dim)) for dim in range(1, bad.dim()))
        return any(torch.equal(found, torch.arange(found.shape[1]) >= other[:, None]) for found in by_dim)
    if other.dim() < 2 or not ((other == 0) | (other == 1)).all():
        return False
    mask = other.bool().reshape(len(other), *(size for size in other.shape[1:] if size > 1))
    for dims in itertools.combinations(range(1, bad.dim()), mask.dim() - 1) if mask.dim() > 1 else ():
        if mask.shape[1:] == tuple(bad.shape[dim] for dim in dims):
            found = _along(bad, (0, *dims))
            if torch.equal(found, mask) or torch.equal(found, ~mask):
                return True
    return False


def _along(bad: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Whether any is bad, over all the other dimensions."""
    return bad.movedim(dims, tuple(range(len(dims)))).reshape(*(bad.shape[dim] for dim in dims), -1).any(-1)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    is_dense = is_dense and unexpanded(tensor) is tensor
    return is_dense and not tensor.is_complex() and not tensor.is_meta and tensor.numel() > 0
