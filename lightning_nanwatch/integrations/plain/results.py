"""Find the loss, or else the outputs, in what a function of the user's has returned."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.guard.evaluation import StepValues


def loss_in(result: Any) -> Any:
    """``result`` is the loss, or a tuple that begins with it."""
    return result[0] if isinstance(result, tuple) and result else result


def watched_in(result: Any) -> StepValues:
    """Of an evaluation. What comes with a loss, such as a precision for each class, may well be NaN."""
    loss = result.get("loss") if isinstance(result, Mapping) else loss_in(result)
    if isinstance(loss, float):
        loss = torch.tensor(loss, dtype=torch.float64, device="cpu")
    if isinstance(loss, Tensor) and loss.dim() == 0 and loss.is_floating_point():
        return StepValues("loss", [("loss", loss)])
    return StepValues("output", [pair for pair in tensors_in(result, "output") if pair[1].is_floating_point()])
