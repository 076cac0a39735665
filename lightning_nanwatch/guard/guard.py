"""The pipeline of a training step: record, check, undo, diagnose, decide, report. The step driver calls it."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.optimizers import has_line_search, states_without_momentum
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.guard import undo
from lightning_nanwatch.guard.check import Check, CheckResult, PendingUpdate
from lightning_nanwatch.guard.clock import Clock
from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.evaluation import EvaluationGuard
from lightning_nanwatch.guard.exceptions import ExceptionHandler
from lightning_nanwatch.guard.failure import FailureBuilder
from lightning_nanwatch.guard.grad_scaler import ScalerOverflows
from lightning_nanwatch.guard.history import TrainingHistory
from lightning_nanwatch.guard.plugins import HookRegistry, Plugin
from lightning_nanwatch.guard.record import OpenStep, Recorder
from lightning_nanwatch.guard.report import DetectorSettings, IncidentReporter
from lightning_nanwatch.guard.results import (
    CONTINUE,
    PASSED,
    Continue,
    Failure,
    Fault,
    Plan,
    Retry,
    Stop,
    UndoResult,
    Update,
    Verdict,
)
from lightning_nanwatch.guard.summary import Summarizer
from lightning_nanwatch.guard.weight_check import WeightCheck
from lightning_nanwatch.numerics import device_asserts
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.replay.budget import ReplayBudget
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer, Unrepeatable
from lightning_nanwatch.replay.upcast import widened
from lightning_nanwatch.reporting.incident_files import IncidentFiles
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.reporting.run_directory import RunDirectory
from lightning_nanwatch.state.finite_state import FiniteStateCheck
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs
from lightning_nanwatch.state.training_state import Inventory

T = TypeVar("T")
_LONGEST_MANUAL_STEP = 256
_WEIGHTS = "checking the weights"
_UNWATCHED = "{} at step {}. The curves leave such steps out. To find the cause and go on, add NanWatch()."


class Guard:
    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        ledger: Ledger,
        settings: DetectorSettings | None,
        folder: str,
        repairs: Sequence[Repair] = (),
    ) -> None:
        """Make it once the model and its optimizers are set up. ``repairs`` are those in force, now and later."""
        self.loop, self.reporter, self.ledger = loop, reporter, ledger
        self.detects = settings is not None
        """False if only monitors or the eps tuner are present. Failures are then neither stopped nor reported."""
        self.settings = settings = settings or DetectorSettings()
        self.directory = RunDirectory(folder, ledger.run_id or "")
        if settings.save != "none":
            reporter.save_to(IncidentFiles(self.directory, loop.ranks.rank))
        self.clock = clock = Clock()
        self.hooks = hooks = HookRegistry(reporter, clock)

        self.inventory = Inventory(
            loop.module, lambda: loop.optimizers, loop.keepers, sharded=loop.traits.shards_the_model
        )
        self.tracker = tracker = MutableStateTracker(self.inventory)
        self.finite_check = FiniteStateCheck(self.inventory, loop.ranks)
        self.history = TrainingHistory(loop, tracker)
        self.recorder = Recorder(loop, tracker, clock, reporter)
        early_writes = self.recorder.early_writes

        replayer = partial(Replayer, loop, tracker, Unrepeatable(reporter.notice), repairs, settings.replay)
        self.diagnoser = Diagnoser(loop, replayer(loop.ranks, ReplayBudget(lambda: clock.step)), ledger.find, clock)
        local_replayer = replayer(loop.ranks.local(), ReplayBudget(lambda: clock.step + clock.evaluation_batches))
        self.local_diagnoser = local = Diagnoser(loop, local_replayer, ledger.find, clock, self.diagnoser)
        self._check = Check(loop, tracker, early_writes, self.diagnoser, AssertFlags([], training=True), reporter)
        self.weight_check = WeightCheck(loop, self.inventory, local.replayer)
        self._overflows = ScalerOverflows(self.diagnoser)
        self._builder = FailureBuilder(
            loop, self.diagnoser, self.weight_check, early_writes, self.history, self._overflows
        )

        self._decider = Decider(hooks, loop.precision, reporter)
        self.incidents = IncidentReporter(loop, reporter, ledger, settings, self.directory, self.finite_check)
        self.summarizer = Summarizer(loop, hooks, self.history, clock, ledger, self.incidents, reporter)
        self._exceptions = ExceptionHandler(loop, hooks, local, self.history, self.incidents, reporter)
        stages = self.recorder, AssertFlags([], training=False), local, self._decider, self._exceptions, self.incidents
        self.evaluation = EvaluationGuard(
            hooks, clock, *stages, reporter, lambda: self.detects, self.summarizer.refresh
        )

        self.step: OpenStep | None = None
        self._update: Update | None = None
        self._dropped_last = False

    def add(self, *plugins: Plugin) -> None:
        for plugin in plugins:
            self.hooks.add(plugin)
        self.detects |= self.rescues

    @property
    def rescues(self) -> bool:
        """Whether some policy is there to keep the run alive."""
        return bool(self.hooks.policies)

    @property
    def drops_updates(self) -> bool:
        """Whether a step that fails is kept from the weights."""
        return self.rescues or self.detects and self.settings.on_incident != "warn"

    def intercept_asserts(self, patches: Patches) -> None:
        """Until ``patches`` close, no step gives a non-finite value to a kernel that would assert on it."""
        self.recorder.scan_model()
        if self.detects and (devices := self.recorder.devices):
            patches.enter_context(device_asserts.intercepted())
            self._check.asserts = AssertFlags(devices, training=True)
            self.evaluation.asserts = AssertFlags(devices, training=False)

    def attempt(self, what: str, work: Callable[..., T], *args: Any) -> T | None:
        """Do work on all ranks. If it raises on any, that costs one warning, and all get ``None``."""
        return self.reporter.attempt(what, self.loop.ranks.all_ranks, work, *args)

    # Record

    def begin_batch(
        self, position: BatchPosition, micro_batch: MicroBatch, args: StepArgs, patches: Patches
    ) -> MicroBatch:
        """Returns what is to run. ``patches`` close when it has."""
        hooks, clock, is_new = self.hooks, self.clock, self.step is None
        clock.step += is_new
        clock.micro_batches += 1
        self.step = step = self.step or self.recorder.open(0, self._dropped_last)
        if clock.micro_batches >= hooks.next_review:
            hooks.review()
        if not step.retries:
            micro_batch = hooks.pass_through("filter_batch", micro_batch, position)
        recorded = self.recorder.add(step, position, micro_batch, args)
        if is_new and hooks.due["before_step"]:
            precision = self.loop.precision.name
            hooks.call("before_step", recorded)
            if self.loop.precision.name != precision:  # the weights have become float32, after the batch was cast
                micro_batch = replace(micro_batch, batch=copy_nested(micro_batch.batch, widened))
                self.step = step = self.recorder.reopen(step)
                recorded = self.recorder.add(step, position, micro_batch, args)
        if hooks.due["before_batch"]:
            hooks.call("before_batch", recorded, patches)
        if self._check.asserts.has_devices:
            patches.callback(self._check.asserts.watch())
        if signals.HELD:
            signals.release()
        return micro_batch

    def saw_loss(self, loss: Tensor) -> None:
        """Before each backward pass, with the unscaled loss."""
        if step := self.step:
            # A copy, since the next run of a CUDA graph overwrites its outputs.
            step.losses.append((len(step.batches) - 1, loss.detach().clone()))
            step.had_backward, step.is_checked = True, False
            if self.hooks.due["before_backward"]:
                self.hooks.call("before_backward", loss)

    # Check

    def before_update(
        self,
        optimizer: Optimizer | None,
        scaler: GradScaler | None = None,
        gradients: Mapping[str, Tensor] | None = None,
    ) -> tuple[Verdict, CheckResult | None]:
        """After the last backward pass and any unscaling, before clipping. The loop has to obey ``drop``."""
        step, hooks, history = self.step, self.hooks, self.history
        assert step is not None
        step.is_checked, self._update = True, None
        step.checks += 1
        if step.verdict.fault is not None:
            return step.verdict, None
        if step.is_sampled:
            self.recorder.learn_weights(step)
        position, optimizers = step.batches[-1].position, self.loop.optimizers
        index = optimizers.index(optimizer) if optimizer in optimizers else 0
        if optimizer is not None and hooks.due["before_check"]:
            hooks.call("before_check", optimizer, index, position)
        if self.detects:
            self.weight_check.before_check(optimizer, position)
        result = self._check(
            step, PendingUpdate(optimizer, index, scaler, gradients or {}), self.weight_check.last_total
        )

        # The device is idle from here to the update.
        if self.detects:
            try:
                self.weight_check.after_check(result.doubts_last_update)
            except Exception as error:
                self.reporter.failed(_WEIGHTS, error)
        update, fault = result.update, result.fault
        if fault is not None:
            update, fault = self._unless_excused(step, update, fault)
        elif update is not None and (update.norm > history.jump_norm or update.buffer_norm > history.jump_buffer_norm):
            hooks.wake()
        if update is not None and hooks.due["before_update"]:
            hooks.call("before_update", update)
        verdict = self._judge(step, update, fault) if fault is not None or hooks.due["objects_to"] else PASSED
        step.losses = []
        if verdict is not PASSED:
            step.verdict = step.verdict.then(verdict)
            return verdict, result
        if self.history.needs_weight_norms and self.detects and not step.updates and (update or gradients is not None):
            self.reporter.attempt("recording a step", self.history.keep_weight_norms)
        if update is not None:
            self._update = update
            step.updates.append(update)
        return verdict, result

    def after_update(self, optimizer: Optimizer) -> None:
        step, update, self._update = self.step, self._update, None
        if step is None or update is None:
            return
        step.updated.append(optimizer)
        if self.detects:
            try:
                self.history.note_lrs(update)
                self.weight_check.after_update(update.norm)
            except Exception as error:
                self.reporter.failed(_WEIGHTS, error)
        self.hooks.call("after_update", update)

    def engine_has_stepped(self, update: Update, verdict: Verdict) -> None:
        """For an engine that tells only after its own step what it has done. ``verdict`` replaces the check's."""
        assert self.step is not None
        if verdict is PASSED:
            self.history.note_lrs(update)
            self.step.updates.append(update)
        else:
            self.step.verdict = verdict
            self.hooks.wake()
        self.hooks.call("before_update", update)

    def _unless_excused(
        self, step: OpenStep, update: Update | None, fault: Fault
    ) -> tuple[Update | None, Fault | None]:
        self.hooks.wake()
        if update is None:
            return None, fault
        fault = self._builder.with_gradients_judged(fault, update.norm)
        if (excused := self.hooks.first("excuse", update, fault)) is None:
            return update, fault
        step.has_bad_loss |= not fault.bad_gradients
        return excused, None

    def _judge(self, step: OpenStep, update: Update | None, fault: Fault | None) -> Verdict:
        optimizer = update.optimizer if update else None
        can_drop = step.checks == 1 or not has_line_search(optimizer)
        if fault is None:
            fault = self.hooks.first("objects_to", update) if update is not None and can_drop else None
            if fault is None:
                return PASSED
            self.hooks.wake()
        elif not self.detects:
            if fault.scaler_state is None or fault.scaler_state["scale"] <= 1:
                self.reporter.warn_once("unwatched", _UNWATCHED.format(fault.symptom, fault.step))
            return Verdict(is_unwatched=True)
        elif fault.scaler_state is not None:
            step.without_momentum += states_without_momentum(optimizer)
            return Verdict(overflow=fault)
        elif not can_drop or not self.drops_updates or fault.is_harmless and self.hooks.first("accepts_bad_loss"):
            return Verdict(fault if optimizer is None else self._builder.with_weights(step, fault))
        elif isinstance(optimizer, LBFGS) and step.checks > 1:  # it failed with the weights that a skip takes back
            fault = self._builder.with_weights(step, fault)
        self.hooks.call("dropped", step, fault, optimizer)
        return Verdict(fault, drop=True)

    def end_batch(self, *, more_follow: bool, loss: Tensor | None = None) -> Continue | Retry | Stop:
        """After the update if there was one, before schedulers and hooks. ``loss`` is what a manual step returned."""
        step = self.step
        assert step is not None
        try:
            go_on = self._undo_placeholder(step) if step.raised or step.batches[-1].is_placeholder else CONTINUE
            if more_follow:
                return go_on
            if not step.is_checked and self._check_without_update(step, loss):
                return self._respond_to(self._weight_failures(), go_on)
            return self._end_step(step, go_on)
        except Exception as error:
            self._exceptions.is_fatal(error, step.batches)
            raise
        finally:
            if signals.HELD:
                signals.release()

    def _check_without_update(self, step: OpenStep, loss: Tensor | None) -> bool:
        """Returns whether one is still to come: a manual step may accumulate, unless it moves its weights by hand."""
        if step.verdict.fault is not None:
            return False
        if loss is not None and not step.had_backward:
            step.losses.append((len(step.batches) - 1, loss.detach()))
        self.before_update(None)
        step.is_checked = False
        by_hand = self.recorder.early_writes.moves_weights or bool(step.weights.moved(step.updated))
        accumulates = self.loop.traits.is_manual and step.had_backward and not by_hand
        return step.verdict.passed and accumulates and len(step.batches) < _LONGEST_MANUAL_STEP

    def _end_step(self, step: OpenStep, go_on: Continue) -> Continue | Retry | Stop:
        self.step, first = None, step.batches[0]
        if step.is_sampled:
            self.recorder.learn_weights(step)
        if step.is_sampled or first.undo_point.large_versions:
            self.recorder.learn_state(first, by_content=step.is_sampled)
        passed = step.verdict is PASSED or step.verdict.passed
        outcome: Continue | Retry | Stop = go_on
        if self.detects and passed:
            self._dropped_last = False
            step.is_in_history = self.history.add(step)
            if step.is_sampled:
                self.reporter.attempt("checking a step", self.diagnoser.learn_harmless, first)
            if self.weight_check.unreported or self.weight_check.bad_updates:
                outcome = self._respond_to(self._weight_failures(), go_on)
        elif self.detects:
            outcome = self._handle_fault(step, go_on)
        if isinstance(outcome, Continue) and not outcome.was_rolled_back and (found := self.hooks.call("detect", step)):
            outcome = self._respond_to([failure for failures in found for failure in failures], outcome)
        if isinstance(outcome, Retry):
            self.step = self.recorder.open(step.retries + 1, self._dropped_last)
        elif not isinstance(outcome, Stop) or outcome.error is None:
            self.hooks.call("after_step", step.batches[-1], passed=passed)
            due_at, is_last_batch = self.summarizer.due_at, step.batches[-1].position.is_last_batch
            if is_last_batch and self.loop.ranks.size == 1:  # the ranks' streams may end at different batches
                due_at = min(due_at, self.summarizer.epoch_end_due_at)
            is_due = step.is_sampled or self.clock.step >= due_at
            if is_due and passed and isinstance(outcome, Continue) and not outcome.was_rolled_back:
                self.summarizer.measure(step)
        return outcome

    # Undo and diagnose

    def _handle_fault(self, step: OpenStep, go_on: Continue) -> Continue | Retry | Stop:
        for momentum in step.without_momentum:
            momentum.pop("momentum_buffer", None)
        fault, drop, overflow = step.verdict.fault, step.verdict.drop, step.verdict.overflow
        state = overflow.scaler_state if overflow and fault is None else None
        if state and self.attempt("checking an overflow", self._overflows.is_fault, state, step.batches):
            fault, drop = overflow, self.drops_updates
        self._dropped_last = drop
        if fault is None:
            return self._respond_to(self._weight_failures(), go_on)
        signals.hold()
        self._check.asserts.take()  # those of a pass after the one that failed
        undone = None
        if drop:
            undone = self.attempt("undoing a step", undo.undo, self.loop, step)
            undone = undone or UndoResult(lost_state=frozenset({"the modules' state"}))
        failure = self._diagnose(step, self.hooks.pass_through("after_undo", fault), undone)
        if failure.fault is not None:
            self.reporter.attempt(SAVING, self.incidents.keep_for_replay, failure, self.diagnoser.replayer)
        return self._respond_to([failure], Continue(True, after_hooks=self.leave_out()) if drop else go_on)

    def _diagnose(self, step: OpenStep, fault: Fault, undone: UndoResult | None) -> Failure:
        """A failure of its own leaves the incident unknown."""
        failure = self.attempt("examining a step", self._builder.build, step, fault, undone)
        if failure is None:
            blank = step.batches[-1].position.blank_incident(self.loop.ranks, fault.symptom, fault.step)
            return Failure(blank, fault, step.batches, undone=undone)
        failure = replace(failure, is_a_retry=step.retries > 0)
        if fault.is_cleaned and fault.symptom.kind == "gradient":
            return failure
        return self.hooks.analyze(failure, self.diagnoser)

    def _weight_failures(self) -> list[Failure]:
        """Those that belong to no step."""
        has_any = self.detects and (self.weight_check.unreported or self.weight_check.bad_updates)
        return self._analyzed(self.attempt(_WEIGHTS, self.weight_check.take_failures)) if has_any else []

    def _analyzed(self, failures: list[Failure] | None) -> list[Failure]:
        return [self.hooks.analyze(failure, self.diagnoser) for failure in failures or ()]

    def _undo_placeholder(self, step: OpenStep) -> Continue:
        recorded = step.batches[-1]
        if recorded.is_placeholder:
            self.reporter.attempt("undoing a step", recorded.rewind)
        elif step.raised is None or step.raised.batch_idx != recorded.position.batch_idx:
            return CONTINUE
        return Continue(after_hooks=self.leave_out())

    def leave_out(self) -> Callable[[], None] | None:
        """For a batch of which nothing is left. Returns what is to be called after its hooks."""
        return self.reporter.attempt("undoing a step", undo.undo_of_hooks, self.loop, self.tracker)

    # Decide and report

    def respond(self, failure: Failure) -> tuple[Plan | None, Stop | None]:
        """The one way into deciding, also for a plugin that sees a failure coming. All ranks call it together."""
        signals.hold()
        self.hooks.wake()
        plan = self._decider.decide(failure, self.loop.ranks)
        if failure.ask_only is None:
            self.log_counters()
        stop = self.incidents.training(failure, plan)
        self.summarizer.add(failure, plan, is_news=self.incidents.was_news)
        return plan, stop

    def _respond_to(self, failures: Sequence[Failure], go_on: Continue) -> Continue | Retry | Stop:
        for failure in failures:
            had_half_weights = self.loop.precision.has_half_weights
            plan, stop = self.respond(failure)
            if stop is not None:
                return replace(stop, meanwhile=go_on)
            if plan is not None and plan.retries and not plan.gives_up:
                if had_half_weights and not self.loop.precision.has_half_weights:
                    return undo.rewind_with_master_weights(failure.batches)
                if failure.fault is not None and failure.fault.scaler_state is not None:
                    self.loop.restore_scale(failure.fault.scaler_state)
                return undo.rewind(failure.batches, plan.change)
            if plan is not None and plan.removes_cause:  # the others were found in a state that is gone
                return replace(go_on, was_rolled_back=plan.outcome == "rolled_back")
        return go_on

    def rolled_back_to(self, step: int) -> None:
        """A remedy has restored the state from before this step."""
        self.summarizer.add_rollback(step, self.history.roll_back_to(step))
        self.weight_check.non_finite.was_restored()
        self.hooks.call("rolled_back")

    def catch_up(self, *, thorough: bool, is_the_end: bool = False) -> Continue | Stop:
        """Between two steps, before anything else reads the weights. A ``thorough`` look is at all of them."""
        failures = self.attempt(_WEIGHTS, self.weight_check.catch_up, thorough) if self.detects else None
        outcome = self._respond_to(self._analyzed(failures), CONTINUE)
        if is_the_end and isinstance(outcome, Continue):
            outcome = self._respond_to(self.hooks.call("detect_at_the_end"), outcome)
        self.hooks.call("caught_up")
        if thorough:
            self.summarizer.refresh()
        signals.release()
        assert not isinstance(outcome, Retry)
        return outcome

    def log_counters(self) -> None:
        self.reporter.log_counters({tag: value for own in self.hooks.call("counters") for tag, value in own.items()})

    # A step that raises

    def raised(self, error: Exception, *, can_go_on: bool, can_restart: bool) -> Continue | Retry | None:
        """``None``: let the exception go on. ``Retry``: start the batch again. Else go on as if its loss were NaN."""
        step, exceptions = self.step, self._exceptions
        if step is None or not step.batches or exceptions.is_fatal(error, step.batches):
            return None
        if not self.detects or error is step.reraised:
            return None
        if (
            can_restart
            and not self.loop.traits.is_manual
            and (retry := exceptions.retry_if_ours(step.batches[-1], error))
        ):
            return retry
        incident, is_sure = exceptions.explain(step.batches, error)
        can_drop = not step.checks or not any(map(has_line_search, self.loop.optimizers))
        if incident is not None and is_sure and can_go_on and can_drop and self.rescues:
            step.raised = step.raised or incident
            self.saw_loss(torch.full((), math.nan, device=self.loop.ranks.device))
            return CONTINUE
        step.reraised = error
        exceptions.annotate(incident, step.batches, error)
        return None

    def abandon(self) -> None:
        """The step will not be finished."""
        self.step = None
        with contextlib.suppress(RuntimeError):  # the device may be lost
            self._check.asserts.take()
        signals.release()

    def interrupt(self) -> None:
        """An evaluation runs within this step, and what it changes is not the step's to undo."""
        if self.step is not None:
            self.step.restart = None
