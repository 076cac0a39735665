"""Use a stable form at a line for the rest of the run, once its culprit recurs and a replay has confirmed the form."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.diagnosis.diagnose import prove
from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair, edits_of, patch_of, superseded
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS, describe_repairs
from lightning_nanwatch.guard.clock import RecentEvents
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Analyzer, Findings, Policy
from lightning_nanwatch.guard.results import Decline, Failure, Plan, Priority
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.remedies.repair.scope import RepairScope
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.summary import Finding

FAILURES = 3
"""Steps that have to fail at one line, within ``WINDOW`` steps."""
MOST_REPAIRS = 32
_MOST_REFUTED = 3
"""How many trials may fail at one line, likewise."""
_WHOLE_BATCHES = (
    "a repaired line may have been reached by a new way, which a replay would cover and this step did not; "
    "the repairs cover whole batches from now on"
)
_STAYS_COMPILED = (
    "a stable form is known, but the line is in compiled code, which a repair would have to run uncompiled; "
    "that is done only if skipping gets nowhere"
)


class RepairOperator(Policy, Analyzer, Findings):
    priority = Priority.REPAIR

    def __init__(
        self, repairs: list[Repair], loop: Loop, diagnoser: Diagnoser, ledger: Ledger, reporter: Reporter
    ) -> None:
        """``repairs`` are those in force. The list outlives the run, and is changed in place."""
        self._repairs, self._loop, self._diagnoser, self._reporter = repairs, loop, diagnoser, reporter
        self._ledger = ledger
        self._scope = RepairScope(loop, repairs)
        self._failures, self._refuted = RecentEvents(), RecentEvents()

    def idle_for(self, step: int) -> float:
        return 0 if self._repairs else math.inf

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        if not self._repairs:
            return
        if any(repair.is_compiled for repair in self._repairs):
            patches.enter_context(shared("uncompiled", torch_internals.uncompiled()))
        mode = patches.enter_context(RepairMode(self._repairs, on_error=partial(self._reporter.failed, "a repair")))
        if recorded.position.stage == "train":
            self._scope.begin_batch(mode, patches)

    def after_backward(self) -> None:
        if self._repairs:
            self._scope.after_backward()

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        if self._repairs and passed:
            self._scope.step_passed()

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """A fault of the data is sought among the samples all the same, since the user will want to know them."""
        incident = failure.incident
        candidates = () if failure.is_evaluation or not incident.patch else diagnoser.stable_forms(incident)
        if not candidates or candidates[0].is_compiled or diagnoser.is_data_fault(incident):
            return failure
        earlier = self._failures.steps(diagnoser.now, candidates[0].spots[0])
        return replace(failure, awaits_repair=len(earlier) < FAILURES)

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        replay, retries = failure.replay, failure.may_retry
        if replay is None or failure.is_evaluation:
            return
        # A replay has the repairs everywhere, and so would not fail where they were wrongly left out.
        if failure.incident.kind == "not_reproduced" and self._repairs and replay.ranks.any(self._scope.is_narrowed):
            yield Plan("repaired", _WHOLE_BATCHES, apply=self._scope.never_narrow, retries=retries, removes_cause=True)
        candidates = self._diagnoser.stable_forms(failure.incident)
        if not candidates or failure.is_damaged:
            return
        # One line serves all the layers of a class, and so the failures of all count together.
        line, now = candidates[0].spots[0], self._diagnoser.now
        if skip_plan is not None and not skip_plan.gives_up and not failure.is_a_retry:
            failures, refuted = (set(events.steps(now, line)) - {now} for events in (self._failures, self._refuted))
            if len(failures) + 1 < FAILURES or len(refuted) >= _MOST_REFUTED:
                return
            if candidates[0].is_compiled:
                yield Decline(skip_plan.adding(_STAYS_COMPILED))
        confirmed = prove(replay, candidates, failure.incident)
        if not confirmed:
            self._refuted.add(now, line)
        elif len(superseded(self._repairs, confirmed)) <= MOST_REPAIRS:
            action, apply = _action(failure, confirmed), partial(self._apply, confirmed, failure.incident)
            yield Plan("repaired", action, Change(repairs=confirmed), True, apply, retries, removes_cause=True)
        elif skip_plan is not None:
            yield Decline(skip_plan.adding(f"no more than {MOST_REPAIRS} lines are repaired"))

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if not failure.is_evaluation and (candidates := self._diagnoser.stable_forms(failure.incident)):
            self._failures.add(self._diagnoser.now, candidates[0].spots[0])

    def counters(self) -> dict[str, float]:
        return {"nanwatch/repairs": len(self._repairs)} if self._repairs else {}

    def findings(self) -> list[Finding]:
        return [Finding("changed", f"{repair.spots[0]} is repaired") for repair in self._repairs]

    def resume(self, incidents: Sequence[Incident]) -> None:
        """Keep the repairs of an earlier run whose lines are still what they were, on every rank."""
        ranks, reporter = self._loop.ranks, self._reporter
        stored, self._repairs[:] = ranks.gather(list(self._repairs))[0], []
        for repair in stored:
            found = reporter.attempt("finding a repair's line", repair.relocated)
            if ranks.any(found is None or found.form not in FORMS) or found is None:
                reporter.notice(
                    f"the repair of {repair.spots[0]} is dropped, since that code has changed or is not imported."
                )
                continue
            reports = (
                incident for incident in incidents if (incident.file, incident.line) == (found.file, repair.line)
            )
            patch = found.patch or next((report.patch for report in reports if report.outcome == "repaired"), None)
            self._repairs.append(replace(found, patch=patch))
            edit = f"; the edit to make is: {quoted(patch)}" if patch else "."
            reporter.action(f"{found.spots[0]} was repaired earlier in this run, and stays so{edit}")
        self._scope.reset(self._repairs)

    def _apply(self, confirmed: Sequence[Repair], incident: Incident) -> None:
        self._ledger.set_edits(incident, edits_of(confirmed))
        self._repairs[:] = superseded(self._repairs, confirmed)
        self._scope.reset(self._repairs)


def _action(failure: Failure, repairs: Sequence[Repair]) -> str:
    parts = [f"{repairs[0].spots[0]} is repaired for the rest of the run: {describe_repairs(repairs)}"]
    if failure.is_dropped:
        parts.append("This step was taken again" if failure.may_retry else f"This {failure.skipped}")
    if any(repair.is_compiled for repair in repairs):
        parts.append("The line is in compiled code, so steps run uncompiled from now on")
    patch = patch_of(repairs)
    parts.append(f"No file was changed; the edit to make is: {quoted(patch)}" if patch else "No file was changed")
    return ". ".join(parts)
