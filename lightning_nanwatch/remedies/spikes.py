"""Count the steps whose loss or gradient norm is far above the usual, and object to them if that is asked for."""

from collections import defaultdict

from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.remedy import Objection, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.numerics.time_series import Outliers
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.remedies.skip import Skips

_COUNTED_SIGMA = 6.0


class Spikes(Remedy):
    def __init__(self, skips: Skips, sigma: float | None, longest: int) -> None:
        self._skips = skips
        self.ignores = ["objects_to" if sigma is None else "after_update"]
        self._outliers: defaultdict[int, Outliers] = defaultdict(lambda: Outliers(sigma or _COUNTED_SIGMA, longest))

    def objects_to(self, update: Update) -> Objection | None:
        values = {"gradient norm": update.norm}
        if update.loss is not None:
            values = {"loss": update.loss, **values}
        outliers = self._outliers[update.index]
        if (name := outliers.add(values)) is None:
            return None
        self._skips.spikes += 1
        usual, value = outliers.usual[name], values[name]
        above = f"{usual.sigmas(value):,.0f} sigma above its recent median of {number(usual.median)}"
        return Objection(name, f"the {name} was {number(value)}, which is {above}")

    def after_update(self, update: Update) -> None:
        """Mere counting does not keep the device waiting for its update."""
        self.objects_to(update)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if plan is not None and plan.mends and not failure.is_evaluation:
            self._outliers.clear()
