"""The private names of ``DistributedDataParallel`` and of the trackers' loggers that this package touches."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch.base.patches import Patches


def rebuild_buckets(wrapper: DistributedDataParallel) -> None:
    """Once in a run this is a collective. DDP would call it at the start of its next forward pass."""
    if hasattr(wrapper, "reducer"):
        wrapper.reducer._rebuild_buckets()


def sync_buffers(wrapper: DistributedDataParallel) -> None:
    wrapper._sync_buffers()


def wrap_buffer_sync(
    patches: Patches, wrapper: DistributedDataParallel, around: Callable[[Callable[[], None]], None]
) -> None:
    patches.wrap(wrapper, "_sync_buffers", torch.compiler.disable(around))


def is_under_join(joinable: object) -> bool:
    """Whether a ``Join`` has been made for this wrapper or optimizer."""
    config = getattr(joinable, "_join_config", None)
    return config is not None and config.enable


def communication_hooks(wrapper: DistributedDataParallel) -> list[tuple[Callable[..., Any], Any]]:
    """Each with the state that it was registered with."""
    return wrapper._comm_hooks


def key_prefix(logger: Any) -> str:
    """What a logger of Lightning's puts before each key."""
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def has_a_wandb_run(logger: Any) -> bool:
    return getattr(logger, "_experiment", None) is not None
