"""A ceiling on the learning rate. It is kept outside the optimizer, whose rates schedulers overwrite or multiply."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.state.record import Record


@dataclass
class Ceiling:
    """What outlives a run."""

    rates: Rates = field(default_factory=dict)
    calm_steps: int = 0
    """Since it last changed."""
    before_raise: Rates | None = None
    """What it was, if its last change was a raise."""
    diverged_at: float = 0.0
    """The highest rate at the last onset."""
    is_final: bool = False
    """Whether a raise has led to a relapse, so that there is no other."""

    @property
    def highest(self) -> float:
        return max(self.rates.values())

    def as_primitives(self) -> dict[str, Any]:
        before = self.before_raise and _rows(self.before_raise)
        return vars(self) | {"rates": _rows(self.rates), "before_raise": before}

    @classmethod
    def from_primitives(cls, stored: dict[str, Any]) -> "Ceiling":
        before = stored["before_raise"] and _rates(stored["before_raise"])
        return cls(_rates(stored["rates"]), stored["calm_steps"], before, stored["diverged_at"], stored["is_final"])


def _rows(rates: Rates) -> list[list[float]]:
    return [[*key, rate] for key, rate in rates.items()]


def _rates(rows: list[list[Any]]) -> Rates:
    return {(optimizer, group): rate for optimizer, group, rate in rows}


class UnderCeiling(Listener):
    """It has to hear of an update first, so that the others see the rate that applies."""

    def __init__(self, ceiling: Ceiling) -> None:
        self.is_binding = False
        self._ceiling = ceiling
        self._lowered: list[tuple[dict[str, Any], Any, Any]] = []

    def idle_for(self, number: int) -> float:
        return 0 if self._ceiling.rates else float("inf")

    def before_update(self, update: Update) -> None:
        if not self._ceiling.rates or not update.finite:
            return
        self._lift()
        for position, group in enumerate(update.optimizer.param_groups):
            limit, rate = self._ceiling.rates.get((update.index, position), self._ceiling.highest), group.get("lr")
            if rate is not None and rate > limit:
                group["lr"] = rate.clamp(max=limit) if isinstance(rate, Tensor) else limit
                self._lowered.append((group, rate, group["lr"]))
                self.is_binding = True

    def after_update(self, update: Update) -> None:
        self._lift()

    def dropped(self) -> None:
        self._lift()

    def after_step(self, record: Record, *, passed: bool) -> None:
        self._lift()

    def training_ended(self) -> None:
        self._lift()

    def _lift(self) -> None:
        while self._lowered:
            group, own, lowered = self._lowered.pop()
            if group["lr"] is lowered:
                group["lr"] = own
