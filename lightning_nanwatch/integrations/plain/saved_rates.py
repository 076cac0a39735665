"""A plain loop writes its own checkpoints, so a cap on the learning rate has to be in each ``state_dict()``."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.state.saved_lr import Edit
from lightning_nanwatch.state.training_state import state_of


@dataclass(frozen=True)
class _LoweredStateDict:
    owner: Any
    original: Callable[[], Any]
    at: tuple[str, int]
    edits: Callable[[], Sequence[Edit]]

    def __call__(self) -> Any:
        return saved_lr.edited(self.original(), self.edits(), at=self.at)

    def __reduce__(self) -> tuple[Any, ...]:
        """A scheduler that is pickled or copied whole has its own method back."""
        return functools.partial, (type(self.owner).state_dict, self.owner)


def lower_in_state_dicts(patches: Patches, loop: Loop, edits: Callable[[], Sequence[Edit]]) -> None:
    for index, optimizer in enumerate(loop.optimizers):
        lowered = _LoweredStateDict(optimizer, optimizer.state_dict, ("optimizer_states", index), edits)
        patches.set(optimizer, "state_dict", lowered)
    for index, scheduler in enumerate(loop.schedulers):
        original = functools.partial(state_of, scheduler)
        patches.set(scheduler, "state_dict", _LoweredStateDict(scheduler, original, ("lr_schedulers", index), edits))
