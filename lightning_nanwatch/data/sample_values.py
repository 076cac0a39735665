"""What samples hold: a few values by which a user can find one, and their labels and lengths."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import leaves_in, tensors_in, unexpanded
from lightning_nanwatch.numerics.value_range import number

Attributes = dict[str, list[Any]]
"""By name, one value for each sample."""
_SHOWN_FIELDS, _SHOWN_VALUES, _LONGEST_TEXT = 3, 6, 60


def preview(single: Any, path: str) -> str:
    """Of a batch of one sample. Zeros tell no sample from another, and text may be private, so neither is shown.

    >>> preview([torch.tensor([[0, 0.5, 0, torch.nan]]), torch.tensor([7]), ["a.png"]], "batch")
    'batch[0] has 0.5 at 1, nan at 3; batch[1] is 7'
    """
    parts = []
    for name, leaf in leaves_in(single, path):
        if _is_dense(leaf) and leaf.numel() == 1:
            parts.append(f"{name} is {number(leaf.item())}")
        elif _is_dense(leaf):
            values = unexpanded(leaf.detach()).flatten().cpu()
            shown = [f"{number(values[at].item())} at {at}" for at in values.nonzero()[:_SHOWN_VALUES, 0].tolist()]
            parts.append(f"{name} has {', '.join(shown)}" if shown else f"{name} is all 0")
        if len(parts) == _SHOWN_FIELDS:
            break
    return "; ".join(parts)


def extreme_columns(single: Any, field: str, path: str) -> tuple[int, ...]:
    """Of a batch of one sample: along the field's last axis, those that come near its largest magnitude."""
    values = unexpanded(dict(tensors_in(single, path))[field].detach()).abs().nan_to_num(0, 0)
    is_extreme = (values > values.max() / 10).reshape(-1, values.shape[-1]).any(0)
    return tuple(is_extreme.nonzero()[:_SHOWN_VALUES, 0].tolist()) if values.dim() > 1 else ()


def attributes(batch: Any, size: int, path: str) -> Attributes:
    """Scalars and strings, the class of a one-hot row, and the length of a padded row of integers or of a mask.

    >>> attributes([torch.rand(2, 3), torch.tensor([[5, 0, 0], [5, 6, 0]]), torch.eye(2), ["a", "b"]], 2, "batch")
    {'the length of batch[1]': [1, 2], 'the class in batch[2]': [0, 1], 'batch[3]': ['a', 'b']}
    """
    found: Attributes = {}
    for name, leaf in leaves_in(batch, path):
        if isinstance(leaf, str):
            found.setdefault(name.rpartition("[")[0], []).append(leaf[:_LONGEST_TEXT])
        elif not _is_dense(leaf) or leaf.dim() == 0 or len(leaf) != size:
            continue
        elif leaf.numel() == size:
            found[name] = leaf.flatten().tolist()
        elif leaf.dim() == 2 and not leaf.is_floating_point():
            found[f"the length of {name}"] = (leaf > 0).sum(1).tolist()
        elif leaf.dim() == 2 and bool(((leaf.amax(1) == 1) & (leaf.sum(1) == 1)).all()):
            found[f"the class in {name}"] = leaf.argmax(1).tolist()
    return {name: values for name, values in found.items() if len(values) == size}


def _is_dense(leaf: Any) -> bool:
    is_plain = isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested
    return is_plain and leaf.numel() > 0 and not leaf.is_complex()
