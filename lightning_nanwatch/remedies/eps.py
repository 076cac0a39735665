"""Keep an adaptive optimizer's eps large enough for its dtype, and small enough for its gradients."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import inner_groups, with_inner_optimizers
from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.policy import next_sampled
from lightning_nanwatch.guard.remedy import Plan, Remedy
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.numerics.value_range import dtype_name, number
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter

HARMFUL_UPDATE = 10
"""An eps is raised if it lets an update exceed the learning rate this many times."""
SMOTHERED, RELIEVED = 0.1, 10.0
"""In units of eps: lowering starts when the denominator is under the first twice running, and ends at the second."""
LARGEST_MOVE = 100
FLOOR = 1e-16
_CLOSE_INTERVAL, _USUAL_INTERVAL, _ADVICE_INTERVAL = 5, 25, 500


class TunedEps(Remedy):
    """It takes precautions only: once an eps has failed, the weights are gone."""

    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        take_precaution: Callable[[Plan, Incident | None], None],
        retract: Callable[[str, str], None],
        changes: list[dict[str, Any]],
        *,
        adapts: bool,
        asked_for: bool,
    ) -> None:
        """Each change is appended to ``changes``."""
        self._loop, self._reporter, self._take_precaution = loop, reporter, take_precaution
        self._changes, self._adapts, self._asked_for = changes, adapts, asked_for
        self._retract = retract
        self._unchecked: dict[tuple[int, int], tuple[str, dict[str, Any]]] = {}
        """The changes that no update has used yet."""
        self._overruled: set[tuple[int, int]] = set()
        self._updates: Counter[int] = Counter()
        self._next_look: Counter[int] = Counter()
        self._low_looks: Counter[tuple[int, int]] = Counter()
        self._first_dtypes: dict[tuple[int, int], torch.dtype] = {}

    def before_update(self, update: Update) -> None:
        """Here, and not at the start, since a step may cast its model, and groups may be added at any time."""
        index = update.index
        is_due = self._updates[index] == self._next_look[index]
        for position, group in enumerate(update.optimizer.param_groups):
            first = group["params"][0].dtype if group["params"] else torch.float32
            if self._first_dtypes.get((index, position)) != first or is_due:
                self._first_dtypes[index, position] = first
                self._raise_if_needed(update, position, group)

    def after_update(self, update: Update) -> None:
        index = update.index
        if self._unchecked:
            self._check(update)
        self._updates[index] += 1
        count = self._updates[index]
        if count > self._next_look[index]:
            self._next_look[index] = next_sampled(count)
        for position, group in enumerate(update.optimizer.param_groups):
            interval = _USUAL_INTERVAL if self._adapts else _ADVICE_INTERVAL
            if count <= _CLOSE_INTERVAL or self._low_looks[index, position]:
                interval = _CLOSE_INTERVAL
            if count % interval == 0:
                self._loop.ranks.all_ranks(self._lower_if_needed, update, position, group)

    def _check(self, update: Update) -> None:
        """A step of the user's optimizer, or a hook, may set eps again."""
        for key in [key for key in self._unchecked if key[0] == update.index]:
            action, change = self._unchecked.pop(key)
            worker, group = _innermost(update.optimizer, key[1])
            if group["eps"] != change["new"]:
                self._overruled.add(key)
                self._changes.remove(change)
                seen = f"{type(worker).__name__} was given {change['new']:g}, and has {group['eps']:g} after its update"
                self._retract(action, f"eps cannot be changed: {seen}. Change it where it is set")

    def _raise_if_needed(self, update: Update, position: int, group: dict[str, Any]) -> None:
        worker, inner = _innermost(update.optimizer, position)
        name, dtype = type(worker).__name__, _dtype_of(inner, group)
        denominator = eps_rules.denominator_of(worker, inner)
        if (update.index, position) in self._overruled:
            return
        if denominator is None:
            if self._asked_for or dtype == torch.float16 and "eps" in group:
                self._reporter.say_once(
                    f"no eps in {name}", f"NanWatch: AdamEpsTuner leaves {name} alone: it knows of no eps there."
                )
            return
        old, needed = inner["eps"], eps_rules.bounding_eps(denominator, dtype)
        held = eps_rules.can_hold(old, denominator, dtype)
        if held and (old * HARMFUL_UPDATE >= needed or dtype != torch.float16):
            return
        cause = f"{name} keeps group {position}'s state in {dtype_name(dtype)}, where "
        if held:
            cause += f"small second moments round to 0, and eps={old:g} allows updates of {needed / old:.0f} x lr"
        else:
            cause += f"eps={old:g} is too small to hold, so a second moment that rounds to 0 is a division by zero"
        advice = "keep the parameters in float32 and use mixed precision: a large eps learns as slowly as SGD"
        if held and not self._asked_for:  # the user chose this eps, and the run is finite with it
            self._reporter.say_once(cause, f"NanWatch: {cause}. Raise it to {needed:g}, or {advice}.")
            return
        incident = dataclasses.replace(
            update.place.blank_incident(self._loop.ranks, "Unsafe eps"),
            phase="setup",
            op=name.lower(),
            tensor=f"param_groups[{position}]",
            kind="eps_underflow",
            cause=cause,
            advice=advice if dtype == torch.float16 else "give the optimizer a larger eps",
        )
        new = max(needed, FLOOR)
        self._take_precaution(
            self._plan("eps_raised", f"eps raised from {old:g} to {new:g}", update, position, new), incident
        )

    def _lower_if_needed(self, update: Update, position: int, group: dict[str, Any]) -> None:
        worker, inner = _innermost(update.optimizer, position)
        key, denominator = (update.index, position), eps_rules.denominator_of(worker, inner)
        if key in self._overruled:
            return
        if denominator is None or denominator.eps_under_root or not denominator.squared:
            return  # Adadelta's eps sets its step size, and Adamax's is part of its state
        floor = max(FLOOR, eps_rules.bounding_eps(denominator, _dtype_of(inner, group)))
        old = inner["eps"]
        typical = eps_rules.typical_denominator(worker, inner) if old > floor and inner["params"] else None
        typical = max((each for each in self._loop.ranks.gather(typical) if each is not None), default=None)
        if typical is None or typical >= old * (RELIEVED if self._low_looks[key] >= 2 else SMOTHERED):
            self._low_looks[key] = 0
            return
        self._low_looks[key] += 1
        if self._low_looks[key] < 2:
            return
        seen = (
            f"{type(worker).__name__}'s eps of {old:g} smothers the updates of group {position}: "
            f"nine in ten of the values of sqrt(v) are under {number(typical)}"
        )
        if self._adapts:
            new = max(float(f"{old / LARGEST_MOVE:.1e}"), floor)
            action = f"{seen}. Lowered to {new:g} at step {self._loop.step}."
            self._take_precaution(self._plan("eps_lowered", action, update, position, new), None)
        else:
            self._low_looks[key] = 0
            advice = f"Lower it to about {max(typical / 100, floor):.0e}, or add AdamEpsTuner() to have that done."
            self._reporter.say_once(f"smothered {key}", f"NanWatch: {seen}. {advice}")

    def _plan(self, outcome: str, action: str, update: Update, position: int, new: float) -> Plan:
        def adopt() -> None:
            where = {"step": self._loop.step, "optimizer": update.index, "group": position}
            self._changes.append(where | {"old": float(_innermost(update.optimizer, position)[1]["eps"]), "new": new})
            for _, group in _groups_with_eps(update.optimizer, position):
                group["eps"] = new  # the optimizer's own state_dict takes it into checkpoints
            self._unchecked[update.index, position] = action, self._changes[-1]
            self._reporter.scalars({f"nanwatch.eps/optimizer{update.index}.group{position}": new})

        return Plan(outcome, action, adopt=adopt)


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


def _dtype_of(inner: dict[str, Any], group: dict[str, Any]) -> torch.dtype:
    """All ranks have to judge by the same parameters, and not by their shards. A wrapper may have float32 copies."""
    is_shard = inner is group or set(map(id, inner["params"])) <= set(map(id, group["params"]))
    return eps_rules.narrowest_dtype(group if is_shard else inner)
