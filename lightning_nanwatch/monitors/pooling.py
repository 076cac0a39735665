"""Reduce the loggers' numbers over the ranks, by collectives that no rank's failure can change."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.numerics.norms import widest_float

Attempt = Callable[..., Any]
"""Calls a function with arguments. If that raises, it warns once and returns ``None``."""

UNKNOWN = math.inf
"""Stands for a number that a rank could not get. Unlike NaN, it survives every backend's maximum and sum."""


def contribution(attempt: Attempt, make: Callable[[], Tensor], length: int, device: torch.device) -> Tensor:
    """This rank's vector for a collective. It has the ``length`` that all ranks expect, whatever ``make`` does."""
    dtype = widest_float(device)
    made = attempt(lambda: make().to(device, dtype).reshape(length))
    return torch.full((length,), UNKNOWN, dtype=dtype, device=device) if made is None else made
