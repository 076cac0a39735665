"""Keep a run going through a formula that keeps failing, with a stable form of that one line."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.remedies.repair.doubts import RepairDoubts
from lightning_nanwatch.remedies.repair.policy import RepairOperator
from lightning_nanwatch.remedies.skip.policy import ImplicitSkip


class OperatorRepair(NanWatchCallback):
    """Replace a call that keeps making NaN by a numerically stable form, at that one line and for this run only.

    It acts only where the mathematics gives one value, as for the gradient of ``sqrt`` at 0 or the ``log`` of a
    ``softmax``, and only after a replay has shown that the step is then finite. No file is edited.
    """

    _KEPT_IN_STATE = ("_repairs",)
    _VERSION = 2

    def __init__(self) -> None:
        self._reset()

    @property
    def repairs(self) -> list[Repair]:
        """The repairs in force. Each has a ``form``, ``op``, ``file``, ``line`` and ``patch``."""
        return list(self._repairs)

    def _options(self) -> dict[str, Any]:
        return {"repairs": self._repairs}

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        policy = RepairOperator(self._repairs, guard.loop, guard.diagnoser, guard.ledger, guard.reporter)
        policy.resume(guard.ledger.incidents)
        yield from (policy, RepairDoubts(self._repairs, guard.ledger, guard.diagnoser))
        if asked_for:  # NanWatch(without=["StepSkipper"]) asks for no skips, and so gets a repair at the first failure
            yield ImplicitSkip()

    def _reset(self) -> None:
        self._repairs: list[Repair] = []

    def _state(self) -> dict[str, Any]:
        return {"repairs": [repair.published().to_primitives() for repair in self._repairs]}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._repairs[:] = map(Repair.from_primitives, state.get("repairs", ()))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        self._repairs[:] = [repair.relocated() or repair for repair in self._repairs]
