"""The way of a validation, test or prediction step. Each rank goes it alone, until the loop ends."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data import fingerprints
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.announce import Announcer
from lightning_nanwatch.guard.assemble_failure import FailureBuilder
from lightning_nanwatch.guard.crew import HookRegistry
from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.evaluation_check import BirthOf, EvaluationCheck, Values
from lightning_nanwatch.guard.exceptions import Exceptions
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.recorder import Recorder
from lightning_nanwatch.guard.remedy import Plan
from lightning_nanwatch.guard.verdicts import MOST_RETRIES, Failure, Fault, GoOn, Leeway, Retry
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch


class EvaluationGuard:
    def __init__(
        self,
        crew: HookRegistry,
        recorder: Recorder,
        alone: Diagnoser,
        examiner: FailureBuilder,
        decider: Decider,
        exceptions: Exceptions,
        announcer: Announcer,
        reporter: Reporter,
    ) -> None:
        self.asserts = AssertFlags([], training=False)
        self._crew, self._recorder, self._alone, self._examiner = crew, recorder, alone, examiner
        self._decider, self._exceptions, self._announcer = decider, exceptions, announcer
        self._attempt: Callable[..., Any] = reporter.attempt
        self._check = EvaluationCheck(alone.ranks)

    @signals.releasing
    def begin(
        self, place: BatchPosition, portion: MicroBatch, rest: tuple[Any, ...], patches: Patches
    ) -> RecordedBatch:
        if self._check.last is None:
            self._recorder.survey()
        self._alone.clock += 1
        record = self._recorder.take(place, portion, rest)
        self._crew.wake()
        self._crew.tell("before_batch", record, patches)
        if self.asserts.has_devices:
            patches.callback(self.asserts.watch())
        return record

    @signals.releasing
    def end(self, record: RecordedBatch, values: Values, leeway: Leeway) -> GoOn | Retry:
        """It is reported on, and stopped only where it would have raised."""
        is_first = self._check.last is None
        self._recorder.learn_state(record, by_content=is_first)
        values = values if self._crew.detects else Values(values.kind, ())
        fault, peaks = self._attempt("checking a step", self._checked, record, values) or (None, {})
        if fault is None and is_first:
            self._attempt("checking a step", self._alone.learn_harmless, record)
        if fault is None:
            look = self._examiner.of_extreme_inputs
            failure = self._attempt("checking a step", look, self._alone, record, peaks, leeway)
        else:
            failure = self._examiner.examine_evaluation(self._alone, record, fault, leeway)
        if failure is None:
            return GoOn()
        plan = self._decide(failure)
        if plan is not None and plan.retries:
            self._announcer.evaluation(failure, plan)
            return self._examiner.retry(failure, plan.change)
        if fault is not None and fault.symptom.kind == "argument":
            # The step's results come from numbers of ours. On a CPU the operator would have raised.
            error = RuntimeError(f"{fault.symptom}, which would have been a failed assertion on the device")
            self._attempt("explaining an exception", self._announcer.exception, failure, error)
            raise error
        self._announcer.evaluation(failure, plan)
        self._check.left_as_it_was(values)
        return GoOn()

    @signals.releasing
    def raised(self, record: RecordedBatch, error: Exception, leeway: Leeway) -> Retry | None:
        """``None``: let the exception go on."""
        if self._exceptions.is_fatal(error, [record]) or not self._crew.detects:
            return None
        self.asserts.take()
        if leeway.retries < MOST_RETRIES and (retry := self._exceptions.mend(record, error)):
            return retry
        incident, is_sure = self._exceptions.explain([record], error)
        if incident is not None and is_sure:
            fault = Fault(Symptom("exception", type(error).__name__), record.place.step, incident=incident)
            failure = self._examiner.examine_evaluation(self._alone, record, fault, leeway)
            plan = self._decide(failure)
            if plan is not None and plan.retries:
                self._announcer.evaluation(failure, plan)
                return self._examiner.retry(failure, plan.change)
        self._exceptions.let_go(incident, [record], error)
        return None

    @signals.releasing
    def loop_ended(
        self, stage: str, values: Callable[[], Sequence[tuple[str, Tensor]]], birth_of: BirthOf | None = None
    ) -> None:
        """On all ranks. ``values`` gives the epoch's."""
        check, self._check = self._check, EvaluationCheck(self._alone.ranks)
        if self._crew.detects:
            found = self._attempt("checking an epoch's values", lambda: check.of_the_epoch(values(), birth_of))
            for incident in found or ():
                self._announcer.evaluation(Failure(incident), None)
        self._announcer.evaluation_ended()
        self._crew.tell("evaluation_ended", stage)

    def _checked(self, record: RecordedBatch, values: Values) -> tuple[Fault | None, dict[str, Tensor]]:
        may_filter = bool(values.tensors) and self._crew.filters_validation and record.contents is not None
        peaks = fingerprints.row_peaks(record.copy.batch) if may_filter else {}
        return self._check(record.place, values, self.asserts.take(), peaks)

    def _decide(self, failure: Failure) -> Plan | None:
        replay = self._alone.replayer.of(failure.records)
        self._attempt("saving an incident", self._announcer.keep_for_replay, failure.incident, replay)
        return self._decider.decide(failure, self._alone.ranks)
