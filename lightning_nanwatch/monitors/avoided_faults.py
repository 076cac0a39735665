"""Reasons to doubt a run whose fault kept coming back, and was stepped around and not removed."""

from collections.abc import Hashable
from typing import NamedTuple

from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay import at_a_line
from lightning_nanwatch.reporting.ledger import CAPACITY, Ledger
from lightning_nanwatch.summary import Finding

LEAST_FAILURES, LEAST_SHARE = 3, 0.01
"""Of the steps, for a fault that depends on the weights."""
NEARLY_ALL = 0.9
"""Likewise for one that does not: a selection may rightly be empty in many steps, but not in all."""
_AVOIDED = {"skipped": "skipping those steps", "filtered": "leaving samples out", "reported": "ignoring that loss"}
_AVOIDED["redrawn"] = "drawing other random numbers"


class _Fault(NamedTuple):
    incident: Incident
    depends_on_weights: bool
    is_excused: bool


class AvoidedFaults(Findings):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._faults: dict[Hashable, _Fault] = {}

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        incident, bad, fault = failure.incident, failure.bad_samples, failure.fault
        if failure.is_evaluation or fault is None or incident.phase not in ("forward", "backward", "unknown"):
            return
        is_excused = bad is not None and bad.is_own
        if plan is not None and plan.tolerates:
            # The user's own code deals with it; or only the loss's value is too large; or its weight is 0.
            is_excused = fault.is_cleaned or incident.kind == "overflow"
            if not is_excused and failure.replay is not None and incident.file:
                is_excused = failure.replay.ranks.all_ranks(at_a_line.is_switched_off, failure.replay, incident)
        elif plan is not None and plan.outcome == "rolled_back":
            return
        elif incident.key in self._faults:
            is_excused |= self._faults[incident.key].is_excused
        if len(self._faults) < CAPACITY or incident.key in self._faults:
            self._faults[incident.key] = _Fault(incident, not failure.is_data_fault, is_excused)

    def findings(self) -> list[Finding]:
        return [finding for fault in self._faults.values() if (finding := self._judge(fault))]

    def _judge(self, fault: _Fault) -> Finding | None:
        entry, steps = self._ledger.find(fault.incident), self._ledger.totals.steps
        if entry is None:
            return None
        place = f"{entry.culprit} at {entry.file}:{entry.line}" if entry.file else entry.culprit
        topic = f"avoided {entry.culprit} {entry.line}"
        least = max(LEAST_FAILURES, steps * (LEAST_SHARE if fault.depends_on_weights else NEARLY_ALL))
        if fault.is_excused or entry.outcome not in _AVOIDED or entry.count < least:
            return Finding("cleared", topic=topic)
        seen = f"{place} failed {entry.count} times in {steps} steps, and was only avoided by {_AVOIDED[entry.outcome]}"
        if entry.phase == "unknown":
            return Finding("doubt", f"a fault whose cause is unknown came {entry.count} times in {steps} steps", topic)
        if fault.depends_on_weights:
            return Finding(
                "doubt", f"{seen}. It depends on the weights, so the formula or the model may be wrong", topic
            )
        return Finding("doubt", f"{seen}. A term that fails in nearly every step teaches the model nothing", topic)
