"""A cap on the learning rate. It is applied around each update, since schedulers overwrite or multiply ``lr``."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import inner_groups, with_inner_optimizers
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.results import GroupKey, LearningRates, Update
from lightning_nanwatch.incident import listed
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import saved_lr
from lightning_nanwatch.summary import Finding

PROBATION = 500
"""For so many steps after a change, a relapse is acted on even if it stays finite."""
_ROUNDING = 1.01  # of a learning rate that is a 16-bit tensor


@dataclass
class LrCap:
    """What outlives a run. Checkpoints hold these fields by name."""

    rates: LearningRates = field(default_factory=dict)
    """Only of the groups that are capped."""
    calm_steps: int = 0
    """Since it last changed."""
    before_raise: LearningRates | None = None
    """What it was, if its last change was a raise."""
    diverged_at: float = 0.0
    """The highest learning rate at the last onset."""
    is_final: bool = False
    """Whether a raise has led to a relapse, so that there is no other."""

    @property
    def is_on_probation(self) -> bool:
        return bool(self.rates) and self.calm_steps < PROBATION

    def state_dict(self) -> dict[str, Any]:
        return {
            name: [[*key, lr] for key, lr in value.items()] if isinstance(value, dict) else value
            for name, value in vars(self).items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, {(index, at): lr for index, at, lr in value} if isinstance(value, list) else value)

    def edits_for_saving(self, loop: Loop, reporter: Reporter) -> list[saved_lr.Edit]:
        """What a saved state needs, so that the cap holds for whoever resumes without this package."""
        if not self.rates:
            return []
        arguments = loop.optimizers, loop.schedulers, self.rates
        edits, hold = reporter.attempt("lowering the saved learning rate", saved_lr.edits_for, *arguments) or (
            [],
            False,
        )
        if not hold:
            reporter.say_once(
                "saved learning rates",
                "NanWatch: the schedule of the learning rate cannot be lowered in a checkpoint. Resume with Rollback, "
                f"or keep the learning rate under {describe_lrs(self.rates, loop.optimizers)}.",
            )
        return edits


def all_groups(optimizers: Sequence[Optimizer]) -> dict[GroupKey, dict[str, Any]]:
    return {(index, at): group for index, owner in enumerate(optimizers) for at, group in enumerate(owner.param_groups)}


def describe_lrs(lrs: LearningRates, optimizers: Sequence[Optimizer]) -> str:
    """Each with its group, if the run has several.

    >>> import torch
    >>> groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "name": "head"}]
    >>> describe_lrs({(0, 1): 0.05}, [torch.optim.SGD(groups)])
    '0.05 for group 1 (head)'
    """
    groups, parts = all_groups(optimizers), []
    if len(lrs) == 1 and len(groups) <= 1:
        return f"{max(lrs.values()):g}"
    for (index, at), lr in sorted(lrs.items()):
        given = groups.get((index, at), {}).get("name")
        name = f"group {at} ({given})" if given else f"group {at}"
        parts.append(f"{lr:g} for {name} of optimizer {index}" if len(optimizers) > 1 else f"{lr:g} for {name}")
    return listed(parts, most=len(parts))


class ApplyLrCap(Findings):
    runs_first = True  # so that the others see the learning rate that applies

    def __init__(self, cap: LrCap, loop: Loop, reporter: Reporter, retract: Callable[[str], None]) -> None:
        """``retract`` is told once if the cap does not hold, with what was seen."""
        self._cap, self._loop, self._reporter, self._retract = cap, loop, reporter, retract
        self.overruled: str | None = None
        self.is_binding = False
        self._hidden: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """Optimizers that have been seen to step for a wrapper, which keeps them out of sight."""
        self._lowered = Patches()

    def idle_for(self, step: int) -> float:
        return 0 if self._cap.rates else math.inf

    def before_update(self, update: Update) -> None:
        if not self._cap.rates or not update.finite:
            return
        self._lift()
        # A wrapper may have copied its learning rates to its inner optimizer by now, as ZeRO has, or may yet set them.
        for member in (*with_inner_optimizers(update.optimizer), *self._hidden):
            self._lower(update, member)
        self._hook(register_optimizer_step_pre_hook, partial(self._lower, update))
        self._hook(register_optimizer_step_post_hook, partial(self._check, update, set()))

    def _lift(self, *args: Any, **kwargs: Any) -> None:
        self._lowered.close()

    after_update = dropped = after_step = training_ended = _lift

    def counters(self) -> dict[str, float]:
        caps = self._cap.rates
        by_group = {f"nanwatch.rate_ceiling/optimizer{index}.group{at}": lr for (index, at), lr in caps.items()}
        highest = {"nanwatch/rate_ceiling": max(caps.values())} if caps else {}
        return highest | by_group if caps and len(all_groups(self._loop.optimizers)) > 1 else highest

    def findings(self) -> list[Finding]:
        if self.overruled or not self._cap.rates:
            return []
        return [
            Finding("changed", f"the learning rate is held to {describe_lrs(self._cap.rates, self._loop.optimizers)}")
        ]

    def _hook(self, register: Callable[..., Any], work: Callable[[Optimizer], None]) -> None:
        """On the step of every optimizer, until this update is over."""

        def hook(optimizer: Optimizer, *_: Any) -> None:
            self._reporter.attempt("capping the learning rate", work, optimizer)

        self._lowered.callback(register(torch.compiler.disable(hook)).remove)

    def _capped(self, update: Update, member: Optimizer) -> list[tuple[dict[str, Any], float]]:
        caps, groups = self._cap.rates, inner_groups(update.optimizer, member)
        return [(group, caps[update.index, at]) for at, group in groups if (update.index, at) in caps]

    def _lower(self, update: Update, member: Optimizer) -> None:
        for group, limit in self._capped(update, member):
            lr = group.get("lr")
            if lr is None or not lr > limit:
                continue
            self.is_binding = True
            if isinstance(lr, Tensor):  # in place, since schedulers, users and captured graphs hold it
                values, own = lr.detach(), lr.detach().clone()
                values.fill_(limit)
                self._lowered.callback(_restore_tensor, values, own, torch_internals.version(values))
            else:
                group["lr"] = limit
                self._lowered.callback(_restore_number, group, lr, limit)

    def _check(self, update: Update, checked: set[int], member: Optimizer) -> None:
        """The innermost optimizer is the first to finish its step on a parameter."""
        for group, limit in self._capped(update, member):
            if not group["params"] or id(group["params"][0]) in checked:
                continue
            checked.update(map(id, group["params"]))
            lr = group.get("lr")
            if lr is None or not lr > limit * _ROUNDING:
                continue
            if member not in (*with_inner_optimizers(update.optimizer), *self._hidden):
                self._hidden.add(member)
                self._reporter.notice(f"one update ran at a learning rate of {float(lr):g}, before the cap reached it.")
            elif self.overruled is None:
                self.overruled = (
                    f"the learning rate cannot be capped: {type(member).__name__}.step() sets its own "
                    f"({float(lr):g}, with a cap of {limit:g}). Lower it there"
                )
                self._retract(self.overruled)


def _restore_number(group: dict[str, Any], own: float, limit: float) -> None:
    if group["lr"] is limit:  # else the optimizer has set one of its own
        group["lr"] = own


def _restore_tensor(lr: Tensor, own: Tensor, version: int) -> None:
    if torch_internals.version(lr) == version:
        lr.copy_(own)
