"""The way of a step: record, check, undo, diagnose, decide, report. A loop's adapter calls the public methods."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.optimizers import has_line_search, states_without_momentum
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard import undo
from lightning_nanwatch.guard.account import Account
from lightning_nanwatch.guard.announce import Announcer
from lightning_nanwatch.guard.assemble_failure import FailureBuilder
from lightning_nanwatch.guard.check import Check, Reading
from lightning_nanwatch.guard.crew import HookRegistry
from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.evaluation_guard import EvaluationGuard
from lightning_nanwatch.guard.exceptions import Exceptions
from lightning_nanwatch.guard.flight import TrainingHistory
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.loss_watch import LossWatch
from lightning_nanwatch.guard.open_step import OpenStep
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.recorder import Recorder
from lightning_nanwatch.guard.remedy import Plan
from lightning_nanwatch.guard.spoiled_weights import WeightAudit
from lightning_nanwatch.guard.tolerance import Tolerance, with_its_gradients_judged
from lightning_nanwatch.guard.update_watch import UpdateWatch
from lightning_nanwatch.guard.verdicts import (
    MOST_RETRIES,
    PASSED,
    Failure,
    Fault,
    GoOn,
    Retry,
    Stop,
    Undone,
    Verdict,
)
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics import device_asserts
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer, Unrepeatable
from lightning_nanwatch.replay.upcast import widened
from lightning_nanwatch.reporting.incident_files import IncidentFiles
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.reporting.run_directory import RunDirectory
from lightning_nanwatch.state.finite_state import FiniteStateCheck
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch
from lightning_nanwatch.state.training_state import Inventory

_LONGEST_MANUAL_STEP = 256
_GO_ON = GoOn()
_UNWATCHED = "{} at step {}. The curves leave such steps out. To find the cause and go on, add NanWatch()."


class Guard:
    def __init__(self, loop: Loop, reporter: Reporter, ledger: Ledger, policy: Policy | None, folder: str) -> None:
        """Make it once the model and its optimizers are set up. ``policy`` is ``None`` without a detector."""
        self.loop, self.reporter, self.ledger, self.folder = loop, reporter, ledger, folder
        self.directory = RunDirectory(folder, ledger.run_id or "")
        self.policy = policy or Policy()
        self._attempt: Callable[..., Any] = reporter.attempt
        self.crew = HookRegistry(reporter, policy)
        sharded = loop.traits.shards_the_model
        self.inventory = Inventory(loop.module, lambda: loop.optimizers, loop.keepers, sharded=sharded)
        self.survey, self.soundness = MutableStateTracker(self.inventory), FiniteStateCheck(self.inventory, loop.ranks)
        self.audit = WeightAudit(self.inventory, loop.ranks, loop.step)
        of_the_batch: dict[Hashable, bool] = {}
        unrepeatable = Unrepeatable(reporter.notice)
        self.all_ranks, self.alone = (
            Diagnoser(
                loop,
                Replayer(loop, self.survey, ranks, unrepeatable, allowed=self.policy.replay),
                ledger.find,
                of_the_batch,
            )
            for ranks in (loop.ranks, loop.ranks.alone())
        )
        self._recorder = Recorder(loop, self.survey, reporter)
        early = self._recorder.early_writes
        self._check = Check(loop, self.survey, early, reporter, lambda step: self.all_ranks.is_meant(step.records))
        self._updates = UpdateWatch(loop, self.inventory, self.audit, self.alone.replayer)
        self.flight = TrainingHistory(loop, self.survey)
        self._examiner = FailureBuilder(loop, self.all_ranks, self._updates, early, self.flight, reporter)
        self.search, self.root_cause = self._examiner.search, self._examiner.root_cause
        self.loss_watch = LossWatch(loop, self.flight, self.root_cause, self.all_ranks)
        self._tolerance = Tolerance(loop, self.survey, self.inventory)
        self.account = Account(self.flight)
        self._decider = Decider(self.crew.remedies, loop.precision, reporter)
        self.announcer = Announcer(loop, reporter, ledger, self.policy, self.directory, self.soundness)
        deciding = self.alone, self._examiner, self._decider
        self._exceptions = Exceptions(loop, self.crew, *deciding, self.flight, self.announcer, reporter)
        self.evaluation = EvaluationGuard(
            self.crew, self._recorder, *deciding, self._exceptions, self.announcer, reporter
        )
        self._step: OpenStep | None = None
        self._update: Update | None = None
        self._follows_a_drop = False
        if self.policy.save != "none":
            reporter.files = IncidentFiles(self.directory, loop.ranks.rank)

    def intercept_asserts(self, patches: Patches) -> None:
        """Until ``patches`` close, no step gives a non-finite value to a kernel that would assert on it."""
        self._recorder.survey()
        if self.crew.detects and (devices := self._recorder.devices):
            patches.enter_context(device_asserts.intercepted())
            self._check.asserts = AssertFlags(devices, training=True)
            self.evaluation.asserts = AssertFlags(devices, training=False)

    def writes_early(self) -> bool:
        """Whether a step moves trainable weights before its update."""
        return self._recorder.early_writes.moves_weights

    @property
    def is_in_a_step(self) -> bool:
        return self._step is not None

    @property
    def has_batches(self) -> bool:
        """Whether some batch of the present step, or of its retry, has run."""
        return self._step is not None and bool(self._step.records)

    def may_drop_next(self, optimizer: Optimizer) -> bool:
        """Whether the next check could drop this optimizer's update."""
        return self._step is None or not self._step.checks or not has_line_search(optimizer)

    # Record

    def begin_batch(
        self, place: BatchPosition, portion: MicroBatch, rest: tuple[Any, ...], patches: Patches
    ) -> MicroBatch:
        """Returns what is to run. ``rest`` are the step's other arguments, and ``patches`` close when it has run."""
        step, crew = self._step or self._recorder.open(), self.crew
        self._step, is_new = step, not step.records and not step.retries
        crew.next_batch(self._recorder.number)
        portion = portion if step.retries else crew.screened(place, portion)
        record = self._recorder.add(step, place, portion, rest)
        if is_new:
            self.account.steps += 1
            self.all_ranks.clock += 1
            self.alone.clock += 1
        if is_new and crew.hearers["before_step"]:
            precision = self.loop.precision.name
            crew.tell("before_step", record)
            if self.loop.precision.name != precision:  # the weights have become float32, after the batch was cast
                portion = dataclasses.replace(portion, batch=copy_nested(portion.batch, widened))
                self._step = step = self._recorder.reopen(step)
                record = self._recorder.add(step, place, portion, rest)
        if crew.hearers["before_batch"]:
            crew.tell("before_batch", record, patches)
        if self._check.asserts.has_devices:
            patches.callback(self._check.asserts.watch())
        if signals.HELD:
            signals.release()
        return portion

    def saw_loss(self, loss: Tensor) -> None:
        """Before each backward pass, with the unscaled loss."""
        if step := self._step:
            # A copy, since the next run of a CUDA graph overwrites its outputs.
            step.losses.append((len(step.records) - 1, loss.detach().clone()))
            step.had_backward, step.is_checked = True, False

    # Check

    def before_update(
        self, optimizer: Optimizer | None, scaler: GradScaler | None, gradients: Mapping[str, Tensor] | None = None
    ) -> tuple[Verdict, Reading | None]:
        """After the last backward pass and any unscaling, before clipping. The loop has to obey ``drop``."""
        step = self._step
        assert step is not None
        step.is_checked, self._update, step.checks = True, None, step.checks + 1
        if step.verdict.fault is not None:
            return step.verdict, None
        if step.is_surveyed:
            self._recorder.learn_weights(step)
        crew, reading = self.crew, self._check(step, optimizer, scaler, self._updates.last_total, gradients)
        if crew.detects:
            try:
                self._updates.checked(optimizer, step.records[-1].place, reading.doubts_last_update)
            except Exception as error:
                self.reporter.failed("checking the weights", error)
        if reading.fault is not None:
            crew.wake()
            reading = self._unless_tolerated(step, reading, reading.fault)
        if reading.update is not None:
            crew.tell("before_update", reading.update)
        is_usual = reading.fault is None and not crew.hearers["objects_to"]
        verdict = PASSED if is_usual else self._judge(step, reading, optimizer)
        step.losses, step.verdict = [], step.verdict if verdict is PASSED else step.verdict.then(verdict)
        self._update = reading.update if verdict is PASSED else None
        if self._update is not None and crew.detects:
            try:
                self.flight.saw(self._update)
            except Exception as error:
                self.reporter.failed("recording a step", error)
        return verdict, reading

    def after_update(self, optimizer: Optimizer) -> None:
        step, update, self._update = self._step, self._update, None
        if step is None or update is None:
            return
        step.updated.append(optimizer)
        if self.crew.detects:
            try:
                self._updates.applied()
            except Exception as error:
                self.reporter.failed("checking the weights", error)
        self.crew.tell("after_update", update)

    def overrule(self, verdict: Verdict) -> None:
        """For an engine that tells only after its own step what it has done."""
        assert self._step is not None
        self._step.verdict = verdict
        self.crew.wake()

    def _unless_tolerated(self, step: OpenStep, reading: Reading, fault: Fault) -> Reading:
        if reading.update is None:
            return reading
        fault = with_its_gradients_judged(fault, reading.update.norm, self.flight.points)
        known = self._tolerance.find(fault)
        finite = known and self._attempt(
            "checking a step", self.loop.ranks.all_ranks, self._tolerance.as_if_finite, reading
        )
        if not known or not finite:
            return reading._replace(fault=fault)
        step.tolerated.append(known)
        return finite

    def _judge(self, step: OpenStep, reading: Reading, optimizer: Optimizer | None) -> Verdict:
        fault, update = reading.fault, reading.update
        can_drop = step.checks == 1 or not has_line_search(optimizer)
        if fault is None:
            spike = self.crew.objection(update, self.loop) if update is not None and can_drop else None
            return PASSED if spike is None else Verdict(spike, drop=True)
        if not self.crew.detects:
            if fault.scaler_state is None or fault.scaler_state["scale"] <= 1:
                self.reporter.warn_once("unwatched", _UNWATCHED.format(fault.symptom, fault.step))
            return Verdict(is_unwatched=True)
        if fault.scaler_state is not None:
            step.without_momentum += states_without_momentum(optimizer)
            return Verdict(overflow=fault)
        if can_drop and self.crew.drops(fault):
            # Of a NaN loss a skip is the better cure, so its update is tried only if skipping may get nowhere.
            if optimizer and self.crew.rescues and (fault.symptom.kind == "gradient" or self._follows_a_drop):
                step.dropped = (
                    optimizer,
                    self._attempt("checking a step", self._tolerance.gradients_to_try, fault, optimizer),
                )
            if isinstance(optimizer, LBFGS) and step.checks > 1:  # it failed with the weights that a skip takes back
                fault = self._examiner.with_its_weights(step, fault, optimizer)
            return Verdict(fault, drop=True)
        return Verdict(self._examiner.with_its_weights(step, fault, optimizer))

    def end_batch(self, *, more_follow: bool, loss: Tensor | None = None) -> GoOn | Retry | Stop:
        """After the update if there was one, before schedulers and hooks. ``loss`` is what a manual step returned."""
        step = self._step
        assert step is not None
        try:
            return self._end_batch(step, more_follow, loss)
        except Exception as error:
            self._exceptions.is_fatal(error, step.records)
            raise
        finally:
            if signals.HELD:
                signals.release()

    def _end_batch(self, step: OpenStep, more_follow: bool, loss: Tensor | None) -> GoOn | Retry | Stop:
        go_on = self._undo_stand_in(step) if step.raised or step.records[-1].weightless else _GO_ON
        if more_follow:
            return go_on
        if loss is not None and not step.had_backward and not step.is_checked:
            step.losses.append((len(step.records) - 1, loss.detach()))
        if not step.is_checked and step.verdict.fault is None:
            self.before_update(None, None)
            step.is_checked = False
            if self._waits_for_its_update(step):
                return self._respond(self._news(), go_on)
        self._step = None
        if step.is_surveyed:
            self._recorder.learn_weights(step)
        if step.is_surveyed or step.records[0].state.large_versions:
            self._recorder.learn_state(step.records[0], by_content=step.is_surveyed)
        passed = step.verdict is PASSED or step.verdict.passed
        if not self.crew.detects:
            outcome: GoOn | Retry | Stop = go_on
        else:
            outcome = self._settle_passed(step, go_on) if passed else self._settle(step, go_on)
        if isinstance(outcome, Retry):
            self._step = self._recorder.open(step.retries + 1)
        elif not isinstance(outcome, Stop) or outcome.error is None:
            self.crew.tell("after_step", step.records[-1], passed=passed)
        return outcome

    def _waits_for_its_update(self, step: OpenStep) -> bool:
        """A manual step may accumulate. But one that moves its weights by hand has no update to wait for."""
        by_hand = self._recorder.early_writes.moves_weights or bool(step.weights.moved(step.updated))
        accumulates = self.loop.traits.is_manual and step.had_backward and not by_hand
        return step.verdict.passed and accumulates and len(step.records) < _LONGEST_MANUAL_STEP

    # Undo, diagnose, decide, report

    def _settle_passed(self, step: OpenStep, go_on: GoOn) -> GoOn | Retry | Stop:
        self._follows_a_drop = False
        has_a_loss = not step.tolerated or all(known.bad_gradients for known in step.tolerated)
        point = self.flight.step_ended(step.records, passed=has_a_loss)
        for known in () if step.retries else step.tolerated:
            repeat = dataclasses.replace(known.incident, step=step.records[0].place.step)
            self.announcer.report(repeat, Plan("reported", known.action))
        if step.is_surveyed:
            self._attempt("checking a step", self.all_ranks.learn_harmless, step.records[0])
        failures = self._news() if self._updates.has_news else []
        if not failures and point and self.loss_watch.is_suspicious():
            failures = self._finite_divergence(step)
        return self._respond(failures, go_on) if failures else go_on

    def _settle(self, step: OpenStep, go_on: GoOn) -> GoOn | Retry | Stop:
        for state in step.without_momentum:
            state.pop("momentum_buffer", None)
        verdict = step.verdict
        overflow = None if verdict.fault else verdict.overflow
        if overflow and self._attempt("checking an overflow", self._examiner.hides_a_fault, step, overflow):
            verdict = Verdict(overflow, drop=self.crew.drops(overflow))
        follows_a_drop, self._follows_a_drop = self._follows_a_drop, verdict.drop
        self.flight.step_ended(step.records, passed=False)
        if verdict.fault is None:
            return self._respond(self._news(), go_on)
        signals.hold()
        self._check.asserts.take()  # those of a pass after the one that failed
        undone = self._undo(step, follows_a_drop) if verdict.drop else None
        is_cleaned = self._is_cleaned(step, verdict.fault)
        failure = self._examiner.examine(
            step, verdict.fault, undone, may_retry=step.retries < MOST_RETRIES, is_cleaned=is_cleaned
        )
        if failure.fault is not None:
            replay = self.all_ranks.replayer.of(step.records, failure.fault.weights)
            self._attempt("saving an incident", self.announcer.keep_for_replay, failure.incident, replay)
        if undone is not None:
            go_on = GoOn(True, after_hooks=self.leave_out())
        return self._respond([failure], go_on)

    def _is_cleaned(self, step: OpenStep, fault: Fault) -> bool:
        """Before the replays, which need the memory of the gradients."""
        dropped, step.dropped = step.dropped, None
        if dropped is None or not dropped[1]:
            return False
        return bool(
            self._attempt("trying an update", self.loop.ranks.all_ranks, self._tolerance.is_cleaned, fault, *dropped)
        )

    def _undo(self, step: OpenStep, follows_a_drop: bool) -> Undone:
        # A fault may hang on what a module's generator draws, and must not be drawn again for ever.
        undone = self._attempt(
            "undoing a step", self.loop.ranks.all_ranks, undo.undo, self.loop, step, not follows_a_drop
        )
        return undone or Undone(lost_state=frozenset({"the modules' state"}))

    def _undo_stand_in(self, step: OpenStep) -> GoOn:
        record = step.records[-1]
        if record.weightless:
            self._attempt("undoing a step", record.rewind)
        elif step.raised is None or step.raised.batch_idx != record.place.batch_idx:
            return _GO_ON
        return GoOn(after_hooks=self.leave_out())

    def _respond(self, failures: Sequence[Failure], go_on: GoOn) -> GoOn | Retry | Stop:
        for failure in failures:
            signals.hold()
            self.crew.wake()
            had_half_weights = self.loop.precision.has_half_weights
            plan = self._decider.decide(failure, self.loop.ranks)
            self.account.note(failure, plan)
            if plan is not None and plan.tolerates and failure.fault is not None:
                self._tolerance.add(failure.fault, failure.incident, plan.tolerates)
            if stop := self.announcer.training(failure, plan):
                self.account.gave_up = True
                return dataclasses.replace(stop, meanwhile=go_on)
            if plan is not None and plan.retries and not plan.gives_up:
                if had_half_weights and not self.loop.precision.has_half_weights:
                    return self._examiner.retry_with_master_weights(failure)
                return self._examiner.retry(failure, plan.change)
            if plan is not None and plan.mends:  # the others were found in a state that is gone
                return dataclasses.replace(go_on, was_rolled_back=plan.outcome == "rolled_back")
        return go_on

    def _news(self) -> list[Failure]:
        """The failures that belong to no step."""
        if not self.crew.detects or not self._updates.has_news:
            return []
        failures = self._attempt("checking the weights", self.loop.ranks.all_ranks, self._updates.failures) or []
        return [self._examiner.with_root_cause(failure) for failure in failures]

    def _finite_divergence(self, step: OpenStep) -> list[Failure]:
        found = self._attempt("looking for a divergence", self.loop.ranks.all_ranks, self.loss_watch.look, step.records)
        return [found] if found else []

    def went_back_to(self, step: int) -> None:
        """A remedy has restored the state from before this step."""
        remembered = len(self.flight.points)
        oldest = self.flight.points[0].step if remembered else self.loop.step
        self.flight.went_back_to(step)
        self.account.taken_back += remembered - len(self.flight.points) + max(oldest - step, 0)
        self.audit.was_restored()
        self.loss_watch.start_afresh()

    def catch_up(self, *, thorough: bool) -> GoOn | Stop:
        """Between two steps, before anything else reads the weights. A ``thorough`` look is at all of them."""
        together, look = self.loop.ranks.all_ranks, self._updates.catch_up
        failures = self._attempt("checking the weights", together, look, thorough) if self.crew.detects else None
        outcome = self._respond([self._examiner.with_root_cause(each) for each in failures or []], _GO_ON)
        self.crew.tell("caught_up")
        signals.release()
        assert not isinstance(outcome, Retry)
        return outcome

    def take_precaution(self, plan: Plan, incident: Incident | None) -> None:
        """For a remedy that sees a failure coming. All ranks call it together."""
        self.crew.wake()
        plan = self._decider.apply(plan)
        if incident is None:
            self.reporter.action(plan.action)
        else:
            self.announcer.report(incident, plan)

    # A step that raises

    def raised(self, error: Exception, *, can_go_on: bool, can_restart: bool) -> GoOn | Retry | None:
        """``None``: let the exception go on. ``Retry``: start the batch again. ``GoOn``: as if its loss were NaN."""
        step = self._step
        if step is None or not step.records or self._exceptions.is_fatal(error, step.records):
            return None
        if not self.crew.detects or error is step.let_go:
            return None
        if can_restart and not self.loop.traits.is_manual and (retry := self._exceptions.mend(step.records[-1], error)):
            return retry
        incident, is_sure = self._exceptions.explain(step.records, error)
        if incident is not None and is_sure and can_go_on and self.crew.rescues:
            step.raised = step.raised or incident
            self.saw_loss(torch.full((), math.nan, device=self.loop.ranks.device))
            return _GO_ON
        step.let_go = error
        self._exceptions.let_go(incident, step.records, error)
        return None

    def abandon(self) -> None:
        """The step will not be finished."""
        self._step = None
        with contextlib.suppress(RuntimeError):  # the device may be lost
            self._check.asserts.take()
        signals.release()

    def begin_evaluation(
        self, place: BatchPosition, portion: MicroBatch, rest: tuple[Any, ...], patches: Patches
    ) -> RecordedBatch:
        """``evaluation`` has the rest of its way."""
        if self._step is not None:
            self._step.restart = None
        return self.evaluation.begin(place, portion, rest, patches)

    def leave_out(self) -> Callable[[], None] | None:
        """For a batch of which nothing is left. Returns what is to be called after its hooks."""
        return self._attempt("undoing a step", undo.undo_of_hooks, self.loop, self.survey)
