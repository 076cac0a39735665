"""Keep an adaptive optimizer's eps large enough for its dtype, and small enough for its gradients."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import inner_groups, with_inner_optimizers
from lightning_nanwatch.guard.clock import next_sampled
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.results import Failure, GroupKey, Plan, Update
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.numerics.value_range import dtype_name, number
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition
from lightning_nanwatch.summary import Finding

HARMFUL_UPDATE = 10
"""An eps is raised if it lets an update exceed the learning rate this many times."""
TOO_LARGE, SMALL_ENOUGH = 0.1, 10.0
"""In units of eps: lowering starts when the denominator is under the first twice running, and ends at the second."""
LARGEST_MOVE = 100
FLOOR = 1e-16
_CLOSE_INTERVAL, _USUAL_INTERVAL, _ADVICE_INTERVAL = 5, 25, 500


@dataclass(eq=False)
class EpsTuner(Findings):
    """It acts beforehand: once an eps has failed, the weights are gone."""

    loop: Loop
    reporter: Reporter
    respond: Callable[[Failure], object]
    retract: Callable[[str, str], None]
    changes: list[dict[str, Any]]
    """Each change is appended."""
    adapts: bool
    asked_for: bool

    def __post_init__(self) -> None:
        self._unchecked: dict[GroupKey, tuple[str, dict[str, Any]]] = {}
        """The changes that no update has used yet."""
        self._overruled: set[GroupKey] = set()
        self._updates: Counter[int] = Counter()
        self._next_sampled: Counter[int] = Counter()
        self._low_readings: Counter[GroupKey] = Counter()
        self._dtypes: dict[GroupKey, torch.dtype] = {}

    def before_check(self, optimizer: Optimizer, index: int, position: BatchPosition) -> None:
        """Here, and not at the start, since a step may cast its model, and groups may be added at any time."""
        is_due = self._updates[index] == self._next_sampled[index]
        for at, group in enumerate(optimizer.param_groups):
            dtype = group["params"][0].dtype if group["params"] else torch.float32
            if (self._dtypes.get((index, at)) != dtype or is_due) and (index, at) not in self._overruled:
                self._dtypes[index, at] = dtype
                self._raise_if_needed(optimizer, (index, at), position)

    def after_update(self, update: Update) -> None:
        index = update.index
        if self._unchecked:
            self._check_changes(update)
        self._updates[index] += 1
        count = self._updates[index]
        if count > self._next_sampled[index]:
            self._next_sampled[index] = next_sampled(count)
        for at in () if count % _CLOSE_INTERVAL else range(len(update.optimizer.param_groups)):
            is_watched = count == _CLOSE_INTERVAL or self._low_readings[index, at]
            is_due = is_watched or count % (_USUAL_INTERVAL if self.adapts else _ADVICE_INTERVAL) == 0
            if is_due and (index, at) not in self._overruled:
                self.loop.ranks.all_ranks(self._lower_if_needed, update.optimizer, (index, at))

    def findings(self) -> list[Finding]:
        return [Finding("changed", f"eps is {change['new']:g}") for change in self.changes[-1:]]

    def _check_changes(self, update: Update) -> None:
        """A step of the user's optimizer, or a hook, may set eps again."""
        for key in [key for key in self._unchecked if key[0] == update.index]:
            action, change = self._unchecked.pop(key)
            inner, group = _innermost(update.optimizer, key[1])
            if group["eps"] != change["new"]:
                self._overruled.add(key)
                self.changes.remove(change)
                seen = f"{type(inner).__name__} was given {change['new']:g}, and has {group['eps']:g} after its update"
                self.retract(action, f"eps cannot be changed: {seen}. Change it where it is set")

    def _raise_if_needed(self, optimizer: Optimizer, key: GroupKey, position: BatchPosition) -> None:
        inner, group = _innermost(optimizer, at := key[1])
        name, dtype = type(inner).__name__, _dtype_of(group, optimizer.param_groups[at])
        if (denominator := eps_rules.denominator_of(inner, group)) is None:
            if self.asked_for or dtype == torch.float16 and "eps" in optimizer.param_groups[at]:
                message = f"NanWatch: AdamEpsTuner leaves {name} alone: it knows of no eps there."
                self.reporter.say_once(message, message)
            return
        old, needed = group["eps"], eps_rules.bounding_eps(denominator, dtype)
        fits = eps_rules.can_hold(old, denominator, dtype)
        if fits and (old * HARMFUL_UPDATE >= needed or dtype != torch.float16):
            return
        cause = f"{name} keeps group {at}'s state in {dtype_name(dtype)}, where "
        if fits:
            cause += f"small second moments round to 0, and eps={old:g} allows updates of {needed / old:.0f} x lr"
        else:
            cause += f"eps={old:g} is too small to hold, so a second moment that rounds to 0 is a division by zero"
        advice = "keep the parameters in float32 and use mixed precision: a large eps learns as slowly as SGD"
        if fits and not self.asked_for:  # the user chose this eps, and the run is finite with it
            self.reporter.say_once(cause, f"NanWatch: {cause}. Raise it to {needed:g}, or {advice}.")
            return
        incident = replace(
            position.blank_incident(self.loop.ranks, "Unsafe eps"),
            phase="setup",
            op=name.lower(),
            tensor=f"param_groups[{at}]",
            kind="eps_underflow",
            cause=cause,
            advice=advice if dtype == torch.float16 else "give the optimizer a larger eps",
        )
        new = max(needed, FLOOR)
        action = f"eps raised from {old:g} to {new:g}"
        plan = Plan("eps_raised", action, apply=partial(self._set, optimizer, key, new, action))
        self.respond(Failure(incident, default_plan=plan, ask_only=()))

    def _lower_if_needed(self, optimizer: Optimizer, key: GroupKey) -> None:
        inner, group = _innermost(optimizer, at := key[1])
        denominator = eps_rules.denominator_of(inner, group)
        if denominator is None or denominator.eps_under_root or not denominator.squared:
            return  # Adadelta's eps sets its step size, and Adamax's is part of its state
        floor = max(FLOOR, eps_rules.bounding_eps(denominator, _dtype_of(group, optimizer.param_groups[at])))
        old = group["eps"]
        typical = eps_rules.typical_denominator(inner, group) if old > floor and group["params"] else None
        typical = max((value for value in self.loop.ranks.gather(typical) if value is not None), default=None)
        if typical is None or typical >= old * (SMALL_ENOUGH if self._low_readings[key] >= 2 else TOO_LARGE):
            self._low_readings[key] = 0
            return
        self._low_readings[key] += 1
        if self._low_readings[key] < 2:
            return
        seen = (
            f"{type(inner).__name__}'s eps of {old:g} is much larger than sqrt(v) in group {at}, so the updates are "
            f"too small: nine in ten of its values are under {number(typical)}"
        )
        if self.adapts:
            new = max(float(f"{old / LARGEST_MOVE:.1e}"), floor)
            self._set(optimizer, key, new, action := f"{seen}. Lowered to {new:g} at step {self.loop.step}.")
            self.reporter.action(action)
        else:
            self._low_readings[key] = 0
            advice = f"Lower it to about {max(typical / 100, floor):.0e}, or add AdamEpsTuner() to have that done."
            self.reporter.say_once(f"large eps {key}", f"NanWatch: {seen}. {advice}")

    def _set(self, optimizer: Optimizer, key: GroupKey, new: float, action: str) -> None:
        index, at = key
        old = float(_innermost(optimizer, at)[1]["eps"])
        self.changes.append({"step": self.loop.step, "optimizer": index, "group": at, "old": old, "new": new})
        for _, group in _groups_with_eps(optimizer, at):
            group["eps"] = new  # the optimizer's own state_dict takes it into checkpoints
        self._unchecked[key] = action, self.changes[-1]
        self.reporter.scalars({f"nanwatch.eps/optimizer{index}.group{at}": new})


def _groups_with_eps(optimizer: Optimizer, position: int) -> list[tuple[Optimizer, dict[str, Any]]]:
    """Outermost first. ZeRO copies settings both ways, so all of them have to change together."""
    groups = [
        (member, at, group)
        for member in with_inner_optimizers(optimizer)
        for at, group in inner_groups(optimizer, member)
    ]
    return [(member, group) for member, at, group in groups if at == position and "eps" in group]


def _innermost(optimizer: Optimizer, position: int) -> tuple[Optimizer, dict[str, Any]]:
    return (_groups_with_eps(optimizer, position) or [(optimizer, optimizer.param_groups[position])])[-1]


def _dtype_of(inner: dict[str, Any], outer: dict[str, Any]) -> torch.dtype:
    """All ranks have to judge by the same parameters, and not by their shards. A wrapper may have float32 copies."""
    is_shard = set(map(id, inner["params"])) <= set(map(id, outer["params"]))
    return eps_rules.narrowest_dtype(outer if is_shard else inner)
