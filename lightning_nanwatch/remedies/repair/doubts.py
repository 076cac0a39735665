"""Reasons to doubt a repaired run: its model is not finite without the repair, or the repair is the rule."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.diagnosis.replay_protocol import symptoms
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.replay import at_a_line
from lightning_nanwatch.replay.change import NO_CHANGE, Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.summary import Finding

PROBES = 6
"""A repair is the rule if its whole result is undefined in each of so many steps."""
_CONVENTIONS = ("masked_softmax", "empty_reduction", "division_by_zero")
"""For these a repair supplies a value where there is none. The others only compute the same value in a better way."""


class RepairDoubts(Findings):
    def __init__(self, repairs: Sequence[Repair], ledger: Ledger, diagnoser: Diagnoser) -> None:
        self._repairs, self._ledger, self._diagnoser = repairs, ledger, diagnoser
        self._non_finite_module: str | None = None
        self._has_looked = False
        self._probes: defaultdict[Hashable, list[bool]] = defaultdict(list)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        is_repaired = plan is not None and plan.outcome == "repaired"
        if plan is not None and is_repaired and failure.replay is not None and _is_in_a_forward(failure.incident):
            failure.replay.ranks.all_ranks(self._look_at_outputs, failure.replay, plan.change)

    def measure(self, step: OpenStep) -> bool:
        repaired = [
            entry for entry in self._ledger.incidents if entry.outcome == "repaired" and entry.phase == "forward"
        ]
        if not self._repairs or not repaired or (replay := self._diagnoser.replay_of(step.batches)) is None:
            return False
        if not self._has_looked and any(map(_is_in_a_forward, repaired)):  # after a resume
            self._look_at_outputs(replay, None)
        wants_more = False
        for incident in repaired:
            if incident.kind in _CONVENTIONS and all(probes := self._probes[incident.key]):
                probes.append(at_a_line.is_wholly_non_finite(dataclasses.replace(replay, repairs=()), incident))
                wants_more |= probes[-1] and len(probes) < PROBES
        return wants_more

    def findings(self) -> list[Finding]:
        found = []
        if self._non_finite_module is not None:
            lines = listed([str(repair.spots[0]) for repair in self._repairs], most=3)
            text = (
                f"without the repair of {lines}, the output of {self._non_finite_module} is not finite. The repair "
                "is not saved with the weights, so the model will give NaN when it is loaded, until that line is edited"
            )
            found.append(Finding("doubt", text, "needs a repair"))
        for incident in self._ledger.incidents if self._probes else ():
            if len(probes := self._probes.get(incident.key, ())) >= PROBES and all(probes):
                text = (
                    f"the repair of {incident.culprit} at {incident.file}:{incident.line} is the rule: in every step "
                    f"of the {len(probes)} that were looked at, none of its result was defined"
                )
                advice = f"check why the mask or the selection at {incident.file}:{incident.line} never leaves anything"
                found.append(Finding("doubt", text, f"repair is the rule {incident.line}", advice=advice))
        return found

    def _look_at_outputs(self, replay: Replay, change: Change | None) -> None:
        """Only a fault that goes with the repairs counts: the batch may have another."""
        self._has_looked = True
        if self._non_finite_module is None:
            found = _non_finite_output(dataclasses.replace(replay, repairs=()), NO_CHANGE)
            if found is not None and _non_finite_output(replay, change or NO_CHANGE) is None:
                self._non_finite_module = found


def _is_in_a_forward(incident: Incident) -> bool:
    return incident.phase == "forward" and incident.module is not None


def _non_finite_output(replay: Replay, change: Change) -> str | None:
    """An outermost module that returns one. A module that returns only scalars computes a loss, and is looked into."""
    names = {id(module): name or "the model" for name, module in replay.module.named_modules()}
    found: list[str] = []

    def around(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before, output = len(found), call(*args, **kwargs)
        if tensors := [(name, tensor) for name, tensor in tensors_in(output) if tensor.numel() > 1]:
            found[before:] = [names[id(module)]] if any(symptoms("output", tensors)) else []
        return output

    with intercepting(lambda module: id(module) in names and torch_internals.running_node() is None, around):
        replay.run(looking_for="loss", change=change)
    return replay.ranks.first(found[0] if found else None)
