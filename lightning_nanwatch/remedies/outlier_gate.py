"""Once an outlier has wrecked the weights, stop its like before they write."""

import math
from dataclasses import dataclass

from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.remedy import Objection, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.numerics.time_series import Baseline
from lightning_nanwatch.numerics.value_range import number

FACTOR = 30
"""An update is stopped if its gradient norm is this many times the usual."""
_MOST_IN_A_ROW = 3


@dataclass
class Gate:
    """What outlives a run."""

    outlier_norm: float | None = None
    """That of the smallest outlier so far."""


class CatchOutliers(Remedy):
    def __init__(self, gate: Gate) -> None:
        self._gate, self._usual, self._unexplained = gate, dict[int, Baseline](), 0

    def idle_for(self, number: int) -> float:
        return math.inf if self._gate.outlier_norm is None else 0

    def objects_to(self, update: Update) -> Objection | None:
        if self._gate.outlier_norm is None:
            return None
        usual = self._usual.setdefault(update.index, Baseline())
        limit = self._gate.outlier_norm / FACTOR if math.isnan(usual.median) else FACTOR * usual.median
        if update.norm <= limit or limit <= 0 or self._unexplained >= _MOST_IN_A_ROW:
            usual.add(update.norm)
            self._unexplained *= update.norm > limit
            return None
        cause = f"the gradient norm was {number(update.norm)}, and has been limited to {number(limit)} since an outlier"
        return Objection("gradient norm", cause, "outlier")

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if failure.onset is None:
            # If no record accounts for several running, the whole level has changed.
            self._unexplained += failure.incident.kind == "outlier" and failure.guilt is None
        elif failure.onset.outlier_norm is not None and plan is not None and plan.outcome == "rolled_back":
            self._gate.outlier_norm = min(failure.onset.outlier_norm, self._gate.outlier_norm or math.inf)
            self._usual.clear()
