"""Keep an adaptive optimizer's eps large enough for its dtype, and small enough for its gradients."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.remedies.eps import EpsTuner
from lightning_nanwatch.replay.loop import Loop


class AdamEpsTuner(NanWatchCallback):
    """Keep the eps of Adam and its relatives large enough for their dtype, and small enough for the gradients.

    An eps that would round to 0, as 1e-8 does in float16, is raised before the first update. It works per parameter
    group, on Adam, AdamW, NAdam, RAdam, SparseAdam, Adamax, RMSprop, Adagrad and Adadelta.

    Args:
        adapt: Also lower an eps that is so large that the updates are too small. If false, that only gets a warning.

    Attributes:
        changes: Each change so far: its ``step``, ``optimizer`` and ``group`` indices, ``old`` and ``new`` eps.
    """

    _KEPT_IN_STATE = ("changes",)

    def __init__(self, *, adapt: bool = True) -> None:
        arguments.boolean("adapt", adapt)
        self.adapt = adapt
        self._reset()

    def _why_not(self, loop: Loop) -> str | None:
        traits = loop.traits
        if traits.keeps_update:
            return f"{traits.name} keeps the optimizer's state to itself, in float32. Set eps in the optimizer"
        return None

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        yield EpsTuner(
            guard.loop, guard.reporter, guard.respond, guard.incidents.retract, self.changes, self.adapt, asked_for
        )

    def _reset(self) -> None:
        self.changes: list[dict[str, Any]] = []

    def _state(self) -> dict[str, Any]:
        return {"changes": list(self.changes)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.changes[:] = state.get("changes", ())
