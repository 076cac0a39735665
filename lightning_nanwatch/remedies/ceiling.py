"""A ceiling on the learning rate. It is kept outside the optimizer, whose rates schedulers overwrite or multiply."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import inner_groups, with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.flight import Rates
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_ROUNDING = 1.01  # of a rate that is a 16-bit tensor


@dataclass
class LrCap:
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
    def from_primitives(cls, stored: dict[str, Any]) -> "LrCap":
        before = stored["before_raise"] and _rates(stored["before_raise"])
        return cls(_rates(stored["rates"]), stored["calm_steps"], before, stored["diverged_at"], stored["is_final"])


def _rows(rates: Rates) -> list[list[float]]:
    return [[*key, rate] for key, rate in rates.items()]


def _rates(rows: list[list[Any]]) -> Rates:
    return {(optimizer, group): rate for optimizer, group, rate in rows}


class UnderCeiling(Listener):
    """It has to hear of an update first, so that the others see the rate that applies."""

    def __init__(self, ceiling: LrCap, reporter: Reporter, retract: Callable[[str], None]) -> None:
        """``retract`` is told once if the cap does not hold, with what was seen."""
        self.overruled: str | None = None
        self._reporter, self._retract = reporter, retract
        self._hidden: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Optimizers that have been seen to step for a wrapper, which keeps them where ``with_inner_optimizers`` does not look."""
        self.is_binding = False
        self._ceiling = ceiling
        self._lowered = Patches()

    def idle_for(self, number: int) -> float:
        return 0 if self._ceiling.rates else float("inf")

    def before_update(self, update: Update) -> None:
        if not self._ceiling.rates or not update.finite:
            return
        self._lift()
        # A wrapper may have copied its rates to its inner optimizer by now, as ZeRO has, or may yet set them.
        for member in (*with_inner_optimizers(update.optimizer), *self._hidden):
            self._lower_all(update, member)
        checked: set[int] = set()
        self._hook(register_optimizer_step_pre_hook, lambda member: self._lower_all(update, member))
        self._hook(register_optimizer_step_post_hook, lambda member: self._check(update, member, checked))

    def after_update(self, update: Update) -> None:
        self._lift()

    def dropped(self) -> None:
        self._lift()

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        self._lift()

    def training_ended(self) -> None:
        self._lift()

    def _hook(self, register: Callable[..., Any], work: Callable[[Optimizer], None]) -> None:
        """On the step of every optimizer, until this update is over."""

        def hook(optimizer: Optimizer, *_: Any) -> None:
            self._reporter.attempt("capping the learning rate", work, optimizer)

        self._lowered.callback(register(torch.compiler.disable(hook)).remove)

    def _capped(self, update: Update, member: Optimizer) -> list[tuple[dict[str, Any], float]]:
        caps = self._ceiling.rates
        groups = inner_groups(update.optimizer, member)
        return [(group, caps[update.index, at]) for at, group in groups if (update.index, at) in caps]

    def _lower_all(self, update: Update, member: Optimizer) -> None:
        for group, limit in self._capped(update, member):
            self._lower(group, limit)

    def _check(self, update: Update, member: Optimizer, checked: set[int]) -> None:
        """The innermost optimizer is the first to finish its step on a parameter."""
        for group, limit in self._capped(update, member):
            if not group["params"] or id(group["params"][0]) in checked:
                continue
            checked.update(map(id, group["params"]))
            rate = group.get("lr")
            if rate is None or not rate > limit * _ROUNDING:
                continue
            if member not in (*with_inner_optimizers(update.optimizer), *self._hidden):
                self._hidden.add(member)
                self._reporter.notice(
                    f"one update ran at a learning rate of {float(rate):g}, before the cap reached it."
                )
            elif self.overruled is None:
                self.overruled = (
                    f"the learning rate cannot be capped: {type(member).__name__}.step() sets its own "
                    f"({float(rate):g}, with a cap of {limit:g}). Lower it there"
                )
                self._retract(self.overruled)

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
