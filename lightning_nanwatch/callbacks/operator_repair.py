"""Keep a run going through a formula that keeps failing, with a stable form of that one line."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.callbacks.base import StatefulCallback
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.remedies.repair import StableForms
from lightning_nanwatch.remedies.repair_reach import Reach
from lightning_nanwatch.remedies.skip import Skip, Skips


class OperatorRepair(StatefulCallback):
    """Put a stable form in place of one call at one line, when that call fails for the third time in 100 steps.

    It acts only where the mathematics gives one value, as for ``sqrt`` at 0 or the ``log`` of a ``softmax``, and only
    after a replay has shown that the form makes the step finite. No file is edited. The number of repairs in force is
    logged as ``nanwatch/repairs``.
    """

    _KEPT_IN_STATE = ("_repairs",)
    _VERSION = 2

    def __init__(self) -> None:
        self._forget()

    @property
    def repairs(self) -> list[Repair]:
        """Those in force, at most 32. Each has a ``form``, ``op``, ``file``, ``line`` and ``patch``."""
        return list(self._repairs)

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        self._continue(guard)
        guard.all_ranks.replayer.repairs = guard.alone.replayer.repairs = self._repairs
        guard.crew.add(StableForms(self._repairs, Reach(guard.loop, intercepting), guard.all_ranks, guard.reporter))
        guard.reporter.counters.append(lambda: {"nanwatch/repairs": len(self._repairs)} if self._repairs else {})
        guard.account.settings.append(lambda: "; ".join(f"{each.spots[0]} is repaired" for each in self._repairs))
        if asked_for:  # NanWatch(without=["StepSkipper"]) asks for no skips, and so gets a repair at the first failure
            guard.crew.add(Skip(Skips(), stands_in=lambda: True))

    def _continue(self, guard: Guard) -> None:
        """Keep the repairs of an earlier run whose lines are still what they were, on every rank."""
        stored, self._repairs[:] = guard.loop.ranks.gather(self.repairs)[0], []
        for repair in stored:
            found = guard.reporter.attempt("finding a repair's line", repair.relocated)
            if guard.loop.ranks.any(found is None or found.form not in FORMS) or found is None:
                guard.reporter.notice(
                    f"the repair of {repair.spots[0]} is dropped, since that code has changed or is not imported."
                )
                continue
            reports = (each for each in guard.ledger.incidents if (each.file, each.line) == (found.file, repair.line))
            patch = found.patch or next((report.patch for report in reports if report.outcome == "repaired"), None)
            self._repairs.append(dataclasses.replace(found, patch=patch))
            edit = f"; the edit to make is: {quoted(patch)}" if patch else "."
            guard.reporter.action(f"{found.spots[0]} was repaired earlier in this run, and stays so{edit}")

    def _forget(self) -> None:
        self._repairs: list[Repair] = []

    def _state(self) -> dict[str, Any]:
        return {"repairs": [repair.published().to_primitives() for repair in self._repairs]}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._repairs[:] = map(Repair.from_primitives, state.get("repairs", ()))

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        self._repairs[:] = [repair.relocated() or repair for repair in self._repairs]
