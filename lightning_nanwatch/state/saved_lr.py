"""Write a cap on the learning rate into a saved state, so that it holds for whoever resumes without this package.

A scheduler would overwrite a learning rate that was merely lowered. So the whole schedule of a capped group is scaled,
until its highest future value is the cap. A run that resumes with the cap takes these edits back.
"""

import contextlib
import copy
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import is_scheduler_of, with_inner_optimizers
from lightning_nanwatch.state.training_state import SavedSchedule, keeping_lr_tensors, state_of
from lightning_nanwatch.state.undo_point import refill_table

Group = tuple[int, int]
Edit = tuple[list[Any], float, float]
"""The keys that lead to a learning rate in a Lightning checkpoint, its old value, and its new one."""

KEY = "lowered_rates"
LOOK_AHEAD, LONGEST_WARM_UP = 1_000, 50_000
"""In steps of a scheduler. It is followed beyond the first for as long as the learning rate rises."""
_LR_NAME = re.compile(r"(^|_)(lrs?|learning_rates?|eta_min|base_values|lr_(max|min|start|end|init|peak|base))$")
_ROUNDING = 1.001


def edits_for(
    optimizers: Sequence[Optimizer], schedulers: Sequence[Any], caps: Mapping[Group, float]
) -> tuple[list[Edit], bool]:
    """The edits, and whether a dry run with them has kept every learning rate under its cap."""
    peaks = _peaks(optimizers, schedulers, [])
    now = _lrs(optimizers)
    # A schedule that rises for ever cannot be scaled to fit.
    highest = {key: peak if math.isfinite(peak) else now[key] for key, peak in peaks.items()}
    factors = {key: cap / highest[key] for key, cap in caps.items() if highest.get(key, 0) > cap}
    edits: list[Edit] = []
    for index, optimizer in enumerate(optimizers):
        own = [factors.get((index, position), 1.0) for position in range(len(optimizer.param_groups))]
        for position, group in enumerate(optimizer.param_groups):
            settings = {key: value for key, value in group.items() if key != "params"}
            edits += _scaled(settings, ["optimizer_states", index, "param_groups", position], [own[position]])
        for at, scheduler in enumerate(schedulers):
            if is_scheduler_of(scheduler, optimizer):
                edits += _scaled(state_of(scheduler), ["lr_schedulers", at], own)
    peaks = _peaks(optimizers, schedulers, edits) if edits else peaks
    return edits, all(peaks.get(key, 0) <= cap * _ROUNDING for key, cap in caps.items())


def reverse(edits: Sequence[Edit]) -> list[Edit]:
    return [(path, new, old) for path, old, new in edits]


def edited(state: Any, edits: Sequence[Edit], *, at: Sequence[Any] = ()) -> Any:
    """A copy of a checkpoint, or of its part ``at`` these keys. A value that someone else has changed stays."""
    for path, old, new in edits:
        if path[: len(at)] == list(at):
            state = _replaced(state, path[len(at) :], old, new)
    return state


def apply(optimizers: Sequence[Optimizer], schedulers: Sequence[Any], edits: Sequence[Edit]) -> None:
    """To the live objects."""
    with keeping_lr_tensors(optimizers):
        for index, optimizer in enumerate(optimizers):
            for position, group in enumerate(optimizer.param_groups):
                group.update(edited(group, edits, at=("optimizer_states", index, "param_groups", position)))
    for at, scheduler in enumerate(schedulers):
        state = state_of(scheduler)
        if (changed := edited(state, edits, at=("lr_schedulers", at))) is not state:
            scheduler.load_state_dict(changed)


def _scaled(state: Any, path: list[Any], factors: list[float]) -> Iterator[Edit]:
    """A list of learning rates has one for each group. A single one serves all groups, and is scaled if all are."""
    entries = state.items() if isinstance(state, dict) else enumerate(state) if type(state) is list else ()
    for key, value in entries:
        if not isinstance(key, str) or not _LR_NAME.search(key):
            yield from _scaled(value, [*path, key], factors) if isinstance(key, str | int) else ()
        elif _is_number(value) and max(factors) < 1 and value:
            yield [*path, key], float(value), float(value) * min(factors)
        elif type(value) is list and len(value) == len(factors):
            for position, (lr, factor) in enumerate(zip(value, factors, strict=True)):
                if _is_number(lr) and factor < 1:
                    yield [*path, key, position], float(lr), float(lr) * factor


def _is_number(value: object) -> bool:
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return is_scalar or isinstance(value, float | int) and not isinstance(value, bool)


def _replaced(state: Any, path: Sequence[Any], old: float, new: float) -> Any:
    """Only what is on the path is copied, since a ``state_dict`` shares its lists with the live object."""
    if not path:
        if not _is_number(state) or not math.isclose(float(state), old, rel_tol=1e-6):
            return state
        return torch.full_like(state, new) if isinstance(state, Tensor) else new
    try:
        item = state[path[0]]
    except (LookupError, TypeError):
        return state
    if (changed := _replaced(item, path[1:], old, new)) is item:
        return state
    state = copy.copy(state)
    state[path[0]] = changed
    return state


def _lrs(optimizers: Sequence[Optimizer]) -> dict[Group, float]:
    return {
        (index, position): float(group["lr"])
        for index, optimizer in enumerate(optimizers)
        for position, group in enumerate(optimizer.param_groups)
        if group.get("lr") is not None
    }


def _peaks(optimizers: Sequence[Optimizer], schedulers: Sequence[Any], edits: Sequence[Edit]) -> dict[Group, float]:
    """The highest learning rate that each group will reach, with these edits. Infinite if it does not stop rising."""
    with _dry_run(optimizers, schedulers):
        apply(optimizers, schedulers, edits)
        peaks = _lrs(optimizers)
        running = list(schedulers)
        rising = set[Group]()
        for step in range(LONGEST_WARM_UP):
            if not running or step >= LOOK_AHEAD and not rising:
                return peaks
            running = list(filter(_has_stepped, running))
            lrs = _lrs(optimizers)
            rising = {key for key, lr in lrs.items() if lr > peaks[key]}
            peaks |= {key: lrs[key] for key in rising}
        return peaks | dict.fromkeys(rising, math.inf)


def _has_stepped(scheduler: Any) -> bool:
    """One that has reached its end raises, and so does one that waits for a metric."""
    try:
        scheduler.step()
    except Exception:
        return False
    return True


@contextlib.contextmanager
def _dry_run(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> Iterator[None]:
    groups = [
        group
        for optimizer in optimizers
        for member in with_inner_optimizers(optimizer)
        for group in member.param_groups
    ]
    settings = [dict(group) for group in groups]
    saved = list(map(SavedSchedule, schedulers))
    try:
        for group in groups:  # schedulers write to tensors in place
            group.update({key: float(value) for key, value in group.items() if key == "lr" and _is_number(value)})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for schedule in saved:
            schedule.restore()
        for group, old in zip(groups, settings, strict=True):
            refill_table(group, old)
