"""Count the steps whose loss or gradient norm is far above the usual, and have them skipped if that is asked for."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.plugins import Detector, Findings
from lightning_nanwatch.guard.results import Failure, Fault, Plan, Update
from lightning_nanwatch.numerics.time_series import Outliers
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.remedies.skip.policy import SkipState
from lightning_nanwatch.replay.loop import Loop

_COUNTED_SIGMA = 6.0
_ADVICE = "look for bad labels or outliers in this batch; if spikes are frequent, lower the learning rate"


class SpikeDetector(Detector, Findings):
    def __init__(self, loop: Loop, state: SkipState, sigma: float | None, longest: int) -> None:
        self._loop, self._state = loop, state
        self.ignores = ["objects_to" if sigma is None else "after_update"]  # mere counting need not delay the update
        self._outliers: defaultdict[int, Outliers] = defaultdict(lambda: Outliers(sigma or _COUNTED_SIGMA, longest))

    def objects_to(self, update: Update) -> Fault | None:
        if (name := self._count(update)) is None:
            return None
        usual, value = self._outliers[update.index].usual[name], _values(update)[name]
        above = f"{usual.sigmas(value):,.0f} sigma above its recent median of {number(usual.median)}"
        symptom, step = Symptom("spike", name), self._loop.step
        blank = update.position.blank_incident(self._loop.ranks, symptom, step)
        incident = replace(
            blank, kind="spike", cause=f"the {name} was {number(value)}, which is {above}", advice=_ADVICE
        )
        return Fault(symptom, step, incident=incident)

    def _count(self, update: Update) -> Any:
        """Returns the name of the value that is a spike, if one is."""
        name = self._outliers[update.index].add(_values(update))
        self._state.spikes += name is not None
        return name

    after_update = _count

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if plan is not None and plan.removes_cause and not failure.is_evaluation:
            self._outliers.clear()

    def counters(self) -> dict[str, float]:
        return {"nanwatch/skipped_steps": self._state.skipped_steps, "nanwatch/spikes": self._state.spikes}


def _values(update: Update) -> dict[str, float]:
    return (
        {"gradient norm": update.norm} if update.loss is None else {"loss": update.loss, "gradient norm": update.norm}
    )
