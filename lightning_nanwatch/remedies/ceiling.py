"""A ceiling on the learning rate. It is kept outside the optimizer, whose rates schedulers overwrite or multiply."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import family
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.state.record import Record


@dataclass
class Ceiling:
    """What outlives a run."""

    rates: Rates = field(default_factory=dict)
    """Only of the groups that are capped."""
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

    def lowered_to(self, rates: Rates) -> Rates:
        return self.rates | {key: min(rate, self.rates.get(key, rate)) for key, rate in rates.items()}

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
        self._lowered = Patches()

    def idle_for(self, number: int) -> float:
        return 0 if self._ceiling.rates else float("inf")

    def before_update(self, update: Update) -> None:
        if not self._ceiling.rates or not update.finite:
            return
        self._lift()
        count = len(update.optimizer.param_groups)
        # ZeRO has copied its rates to its inner optimizer by now.
        members = [member for member in family(update.optimizer) if len(member.param_groups) == count]
        for (index, position), limit in self._ceiling.rates.items():
            for member in members if index == update.index and position < count else ():
                self._lower(member.param_groups[position], limit)

    def after_update(self, update: Update) -> None:
        self._lift()

    def dropped(self) -> None:
        self._lift()

    def after_step(self, record: Record, *, passed: bool) -> None:
        self._lift()

    def training_ended(self) -> None:
        self._lift()

    def _lower(self, group: dict[str, Any], limit: float) -> None:
        rate = group.get("lr")
        if rate is None or not rate > limit:
            return
        self.is_binding = True
        if isinstance(rate, Tensor):  # in place, since schedulers, users and captured graphs hold it
            values = rate.detach()
            own = values.clone()
            values.fill_(limit)
            self._lowered.callback(_put_back_values, values, own, torch_internals.version(values))
        else:
            group["lr"] = limit
            self._lowered.callback(_put_back, group, rate, limit)

    def _lift(self) -> None:
        self._lowered.close()


def _put_back(group: dict[str, Any], own: float, limit: float) -> None:
    """Unless the optimizer has set a rate of its own."""
    if group["lr"] is limit:
        group["lr"] = own


def _put_back_values(rate: Tensor, own: Tensor, version: int) -> None:
    if torch_internals.version(rate) == version:
        rate.copy_(own)
