"""The pipeline of a validation, test or prediction step. Each rank works alone, until the loop ends."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.diagnose import unknown
from lightning_nanwatch.diagnosis.replay_protocol import Symptom, SymptomKind, symptom_label, symptoms
from lightning_nanwatch.guard import undo
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.exceptions import ExceptionHandler
from lightning_nanwatch.guard.plugins import HookRegistry
from lightning_nanwatch.guard.record import Recorder
from lightning_nanwatch.guard.report import IncidentReporter
from lightning_nanwatch.guard.results import MAX_RETRIES, EvaluationContext, Failure, Fault, Plan, Retry
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.norms import sum_of_squares
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch, StepArgs

_CHECKING = "checking a step"
NamedTensors = Sequence[tuple[str, Tensor]]
TraceEpochValue = Callable[[str, Incident], Incident | None]
"""Fills in a blank incident for the epoch's value of this name, if it can."""


@dataclass(frozen=True)
class StepValues:
    """Those that one step has logged or returned, and that are watched."""

    kind: SymptomKind
    tensors: NamedTensors
    cumulative: Collection[str] = ()
    """The names of metrics, whose states stay NaN after the step that made them so."""


@dataclass
class EvaluationGuard:
    hooks: HookRegistry
    clock: Clock
    recorder: Recorder
    asserts: AssertFlags
    diagnoser: Diagnoser
    decider: Decider
    exceptions: ExceptionHandler
    incidents: IncidentReporter
    reporter: Reporter
    detects: Callable[[], bool]
    refresh_summary: Callable[[], None]

    def __post_init__(self) -> None:
        self._ranks = self.diagnoser.ranks
        self._last: BatchPosition | None = None
        """Of the running loop."""
        self._left_non_finite: set[str] = set()

    @signals.releasing
    def begin(
        self, position: BatchPosition, micro_batch: MicroBatch, args: StepArgs, patches: Patches
    ) -> RecordedBatch:
        if self._last is None:
            self.recorder.scan_model()
        self.clock.evaluation_batches += 1
        recorded = self.recorder.record(position, micro_batch, args)
        self.hooks.wake()
        self.hooks.call("before_batch", recorded, patches)
        if self.asserts.has_devices:
            patches.callback(self.asserts.watch())
        return recorded

    @signals.releasing
    def end(self, recorded: RecordedBatch, values: StepValues, context: EvaluationContext) -> Retry | None:
        """It is reported on, and stopped only where it would have raised."""
        is_first, self._last = self._last is None, recorded.position
        self.recorder.learn_state(recorded, by_content=is_first)
        values = values if self.detects() else StepValues(values.kind, ())
        fault, read = self.reporter.attempt(_CHECKING, self._check, recorded, values) or (None, {})
        if fault is None and is_first:
            self.reporter.attempt(_CHECKING, self.diagnoser.learn_harmless, recorded)
        if fault is not None:
            failure = self._diagnose(recorded, fault, context)
        elif (failure := self.hooks.first("detect_in_evaluation", recorded, read, context)) is None:
            return None
        plan, retry = self._decide(failure)
        if retry is not None:
            return retry
        if fault is not None and fault.symptom.kind == "argument":
            # The step's results come from numbers of ours. On a CPU the operator would have raised.
            error = RuntimeError(f"{fault.symptom}, which would have been a failed assertion on the device")
            self.reporter.attempt("explaining an exception", self.incidents.exception, failure, error)
            raise error
        self.incidents.evaluation(failure, plan)
        self._left_non_finite.update(symptom.name for symptom, _ in symptoms(values.kind, values.tensors))
        return None

    @signals.releasing
    def raised(self, recorded: RecordedBatch, error: Exception, context: EvaluationContext) -> Retry | None:
        """``None``: let the exception go on."""
        if self.exceptions.is_fatal(error, [recorded]) or not self.detects():
            return None
        self.asserts.take()
        if context.retries < MAX_RETRIES and (retry := self.exceptions.retry_if_ours(recorded, error)):
            return retry
        incident, is_sure = self.exceptions.explain([recorded], error)
        if incident is not None and is_sure:
            fault = Fault(Symptom("exception", type(error).__name__), recorded.position.step, incident=incident)
            if retry := self._decide(self._diagnose(recorded, fault, context))[1]:
                return retry
        self.exceptions.annotate(incident, [recorded], error)
        return None

    @signals.releasing
    def loop_ended(self, stage: str, values: Callable[[], NamedTensors], trace: TraceEpochValue) -> None:
        """On all ranks. ``values`` gives the epoch's."""
        last, non_finite = self._last, self._left_non_finite
        self._last, self._left_non_finite = None, set()
        if self.detects() and last is not None and last.stage != "sanity_check":
            self.reporter.attempt("checking an epoch's values", self._check_epoch, last, non_finite, values, trace)
        self.incidents.evaluation_ended()
        self.hooks.call("evaluation_ended", stage)
        self.refresh_summary()

    def _check(self, recorded: RecordedBatch, values: StepValues) -> tuple[Fault | None, dict[str, Tensor]]:
        wanted: dict[str, Tensor] = self.hooks.pass_through("values_to_read", {}, recorded) if values.tensors else {}
        asserted, known = self.asserts.take(), self._left_non_finite.intersection(values.cumulative)
        tensors = [(name, value) for name, value in values.tensors if name not in known]
        if not tensors and not asserted:
            return None, {}
        watched = [value for _, value in (*tensors, *asserted)]
        total, *arrived = to_host([sum_of_squares(watched, self._ranks.device), *wanted.values()])
        found = [] if total.isfinite() else list(symptoms("argument", asserted)) or list(symptoms(values.kind, tensors))
        if not found:
            return None, dict(zip(wanted, arrived, strict=True))
        names = () if known else (symptom_label(symptom, self._ranks.rank, 0) for symptom, _ in found)
        return Fault(found[0][0], recorded.position.step, non_finite=frozenset(names)), {}

    def _check_epoch(
        self, last: BatchPosition, non_finite: set[str], values: Callable[[], NamedTensors], trace: TraceEpochValue
    ) -> None:
        """A value that is computed at the end of the epoch belongs to no step, so only ``trace`` can follow it."""
        tensors = () if non_finite else values()
        found = [symptom for symptom, _ in symptoms("loss", tensors)]
        self.hooks.call("evaluated", last.stage, non_finite.union(symptom.name for symptom in found), tensors)
        for symptom in found:
            reason = f"every step was finite; {symptom.name} went wrong when it was computed at the end of the epoch"
            blank = replace(last.blank_incident(self._ranks, symptom), batch_idx=None)
            self.incidents.evaluation(Failure(trace(symptom.name, blank) or unknown(blank, reason)), None)

    def _diagnose(self, recorded: RecordedBatch, fault: Fault, context: EvaluationContext) -> Failure:
        first = self.diagnoser.replay_of([recorded])
        incident = self.diagnoser.diagnose([recorded], fault, first)
        replay = first and self.diagnoser.replay_of([recorded])  # it may have proved unrepeatable
        may_retry = first is not None and replay is not None and not first.unrecorded and context.retries < MAX_RETRIES
        failure = Failure(incident, fault, [recorded], replay, None, False, may_retry, context.retries > 0, context)
        return self.hooks.analyze(failure, self.diagnoser)

    def _decide(self, failure: Failure) -> tuple[Plan | None, Retry | None]:
        """A plan that retries has been reported."""
        self.reporter.attempt(SAVING, self.incidents.keep_for_replay, failure, self.diagnoser.replayer)
        plan = self.decider.decide(failure, self._ranks)
        if plan is None or not plan.retries:
            return plan, None
        self.incidents.evaluation(failure, plan)
        return plan, undo.rewind(failure.batches, plan.change)
