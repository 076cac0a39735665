"""The private names of accelerate that this package touches."""

from collections.abc import Callable
from typing import Any

from torch import nn


def prepared_models(accelerator: Any) -> list[nn.Module]:
    return list(accelerator._models)


def forward_without_autocast(module: nn.Module) -> Callable[..., Any] | None:
    """``None`` unless ``prepare`` has wrapped this module's ``forward``."""
    return vars(module).get("_original_forward")


def set_step_was_skipped(optimizer: Any, was_skipped: bool) -> None:
    """A prepared scheduler, and Hugging Face's Trainer, do not count a step that was."""
    optimizer._is_overflow = was_skipped
