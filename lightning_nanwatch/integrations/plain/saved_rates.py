"""A plain loop writes its own checkpoints, so a cap on the learning rate has to be in each ``state_dict()``."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state import saved_rates
from lightning_nanwatch.state.saved_rates import Edit
from lightning_nanwatch.state.schedules import state_of


def lower_in_state_dicts(patches: Patches, loop: Loop, edits: Callable[[], Sequence[Edit]]) -> None:
    def replace(owner: Any, original: Callable[[], Any], *at: Any) -> None:
        patches.set(owner, "state_dict", lambda: saved_rates.edited(original(), edits(), at=at))

    for index, optimizer in enumerate(loop.optimizers):
        replace(optimizer, optimizer.state_dict, "optimizer_states", index)
    for index, scheduler in enumerate(loop.schedulers):
        replace(scheduler, functools.partial(state_of, scheduler), "lr_schedulers", index)
