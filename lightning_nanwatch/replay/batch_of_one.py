"""Whether a step fails because an epoch's last batch has a single sample, which has no variance and no pairs."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.diagnosis.diagnose import CONFIRMED
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import MicroBatch


def with_two_samples(replay: Replay) -> Change | None:
    """``None`` unless the step ends with such a batch, on every rank."""
    last = replay.batches[-1]
    is_last = last.position.is_last_batch and last.position.batch_idx > 0
    if not all(replay.gather(is_last and last.samples is not None and last.samples.size == 1)):
        return None
    return Change(micro_batches={len(replay.batches) - 1: MicroBatch(copy_nested(last.copy.fresh(), _twice))})


def blame_the_batch_size(incident: Incident) -> Incident:
    """For a fault that is gone ``with_two_samples``."""
    return replace(
        incident,
        samples=(),
        cause=f"this is the last batch of the epoch, and has only one sample: {incident.cause}",
        about_records="none is named: the step passes with a second sample that is made from the first",
        advice=f"{CONFIRMED}: have no batch of one. Set drop_last=True in the DataLoader",
    )


def _twice(tensor: Tensor) -> Tensor:
    """Half of a sample differs from it, and keeps what may be wrong with it: zeros, signs and equal values."""
    if not tensor.dim() or tensor.layout != torch.strided or tensor.is_nested or len(tensor) != 1:
        return tensor
    return torch.cat([tensor, tensor / 2 if tensor.is_floating_point() else tensor])
