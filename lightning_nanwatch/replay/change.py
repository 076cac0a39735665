"""What is different about a step that is run again. The same object is tried in a replay, and then used for real."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.recorded_batch import MicroBatch


@dataclass(frozen=True)
class Change:
    setting: PrecisionSetting | None = None
    """A wider precision."""
    weights: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """Other values for parameters and buffers."""
    micro_batches: Mapping[int, MicroBatch | None] | None = None
    """Other batches, by position in the step. ``None`` leaves one out. If any rank has some, all have a mapping."""
    is_uneven: bool = False
    """Whether they differ in size between the ranks."""
    repairs: tuple[Repair, ...] = ()
    """Stable forms in place of some calls, beside those that are in force."""
    in_eval_mode: Collection[nn.Module] = ()
    """Modules that run as after ``eval()``."""

    def __str__(self) -> str:
        parts = [
            str(self.setting or ""),
            "other weights" if self.weights else "",
            "fewer samples" if self.micro_batches else "",
            *(f"a stable form of {repair.spots[0]}" for repair in self.repairs),
        ]
        return " and ".join(filter(None, parts))


NO_CHANGE = Change()


def random_weights(sizes: Mapping[Any, float], generator: torch.Generator) -> dict[Tensor, Tensor]:
    """For each parameter, values of that root mean square, on the host."""
    return {
        param: (torch.randn(param.shape, generator=generator, device="cpu") * size).to(param.dtype)
        for param, size in sizes.items()
    }
