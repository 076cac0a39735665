"""Release 0.1.0's ``Rescuer``, which acts while it is asked. ``guard/remedy.py`` has what takes its place."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard import listener, remedy, verdicts
from lightning_nanwatch.guard.remedy import Pass, Plan
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.state import recorded_batch
from lightning_nanwatch.step.listener import Update
from lightning_nanwatch.step.record import Record
from lightning_nanwatch.step.run import Run
from lightning_nanwatch.step.spikes import Spike

_SEVERITY_OF_ROLLBACK = 2


@dataclass(frozen=True)
class Failure:
    incident: Incident
    dropped: bool
    damaged: bool
    recorded_batch: Sequence[Record] = ()
    at_lowest_scale: bool = False


@dataclass(frozen=True)
class Remedy:
    outcome: str
    action: str
    gives_up: bool = False
    mends: bool = False

    def adding(self, remark: str) -> "Remedy":
        return dataclasses.replace(self, action=f"{self.action}; {remark}") if remark else self


class Rescuer:
    severity: ClassVar[int]

    def rescue(self, run: Run, failure: Failure, so_far: Remedy | None) -> Remedy | None:
        return so_far

    def objects_to(self, run: Run, update: Update) -> Spike | None:
        return None

    def rescue_evaluation(self, run: Run, incident: Incident) -> Remedy | None:
        return None

    def rescue_exception(self, run: Run, record: Record, error: Exception) -> bool:
        return False

    def step_passed(self) -> None: ...

    def fresh_start(self) -> None: ...


class RescuerAdapter(remedy.Remedy):
    def __init__(self, old: Rescuer, run: Run) -> None:
        self.rung = "precision" if old.severity < _SEVERITY_OF_ROLLBACK else "rollback"
        self._old, self._run = old, run
        self._record: Record | None = None

    def propose(
        self, failure: verdicts.Failure, otherwise: Plan | None, refusals: Sequence[str]
    ) -> Iterator[Plan | Pass]:
        if failure.is_evaluation:
            if failure.may_retry and (answer := self._old.rescue_evaluation(self._run, failure.incident)):
                yield Plan(answer.outcome, answer.action, retries=True, mends=answer.mends)
            return
        seen = [Record.of(record) for record in failure.records]
        told = Failure(failure.incident, failure.is_dropped, failure.is_damaged, seen, failure.is_at_lowest_scale)
        so_far = Remedy(otherwise.outcome, otherwise.action, otherwise.gives_up, otherwise.mends) if otherwise else None
        answer = self._old.rescue(self._run, told, so_far)
        if answer is not None and answer != so_far:
            yield Pass(Plan(answer.outcome, answer.action, mends=answer.mends, gives_up=answer.gives_up))

    def decided(self, failure: verdicts.Failure, plan: Plan | None) -> None:
        if plan is not None and plan.mends and not failure.is_evaluation:
            self._old.fresh_start()

    def before_batch(self, record: recorded_batch.RecordedBatch, patches: Patches) -> None:
        self._record = Record.of(record)

    def objects_to(self, update: listener.Update) -> Spike | None:
        return self._old.objects_to(self._run, Update(**vars(update), record=self._record))

    def after_step(self, record: recorded_batch.RecordedBatch, *, passed: bool) -> None:
        if passed:
            self._old.step_passed()

    def mend(self, record: recorded_batch.RecordedBatch, error: Exception) -> Plan | None:
        if not self._old.rescue_exception(self._run, Record.of(record), error):
            return None
        return Plan(
            "fallback", f"{type(self._old).__name__} has mended a {type(error).__name__}; the step starts again."
        )
