"""What samples hold: a few values by which a user can find one, and their labels and lengths."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import leaves_in
from lightning_nanwatch.numerics.value_range import number

Attributes = dict[str, list[Any]]
"""By name, one value for each sample."""
_SHOWN_FIELDS, _SHOWN_VALUES, _LONGEST_TEXT = 3, 6, 60


def preview(single: Any, path: str) -> str:
    """Of a batch of one sample. Zeros are passed over, since they tell no sample from another.

    >>> preview({"x": torch.tensor([[0, 0.5, 0, torch.nan]]), "y": torch.tensor([7]), "name": ["a.png"]}, "batch")
    "batch['x'] has 0.5 at 1, nan at 3; batch['y'] is 7; batch['name'][0] is 'a.png'"
    """
    parts = []
    for name, leaf in leaves_in(single, path):
        if isinstance(leaf, str):
            parts.append(f"{name} is {leaf[:_LONGEST_TEXT]!r}")
        elif _is_dense(leaf) and leaf.numel() == 1:
            parts.append(f"{name} is {number(leaf.item())}")
        elif _is_dense(leaf):
            values = leaf.detach()[(*(slice(1 if stride == 0 else None) for stride in leaf.stride()),)].flatten().cpu()
            shown = [f"{number(values[at].item())} at {at}" for at in values.nonzero()[:_SHOWN_VALUES, 0].tolist()]
            parts.append(f"{name} has {', '.join(shown)}" if shown else f"{name} is all 0")
        if len(parts) == _SHOWN_FIELDS:
            break
    return "; ".join(parts)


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
