"""The one step driver. For every loop it owns retrying, exceptions, stopping, and holding the schedulers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.evaluation import StepValues
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import CONTINUE, Continue, EvaluationContext, Retry, Stop
from lightning_nanwatch.incident import NonFiniteError
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, StepArgs
from lightning_nanwatch.state.undo_point import UndoPoint

Phase = Literal["forward", "backward", "update"]


class MicroBatchResult(NamedTuple):
    batch: Any
    """What it really ran on."""
    output: Any
    outcome: Continue | Retry | Stop
    has_raised: bool
    """If so, its output is not the user's."""


class Adapter(Protocol):
    """What a loop supplies, beside its ``Loop``, whose ``traits`` declare what it can do."""

    def run_micro_batch(
        self, position: BatchPosition, batch: Any, args: StepArgs, is_changed: bool
    ) -> tuple[Any, bool]:
        """Forward, backward and any update. Returns the output, and whether the step has more micro-batches.

        It goes through the driver's ``forward``, ``backward`` and ``check``. ``is_changed``: the batch is not the one
        that the driver was given.
        """

    def can_go_on_after(self, phase: Phase) -> bool:
        """Whether the ranks stay in step if this one has raised there."""

    def placeholder_loss(self) -> Tensor:
        """In place of the result of a forward pass that has raised."""

    def stop(self, error: NonFiniteError | None) -> None:
        """End the run. The driver raises the error afterwards, if there is one."""

    def begin_retry(self, first: BatchPosition) -> None:
        """Take back what the loop has counted since the step's first micro-batch."""

    def before_retry(self, micro_batches: Sequence[MicroBatch]) -> None:
        """With all that are about to run, on all ranks."""
        return None

    def before_retried_batch(self, patches: Patches, position: BatchPosition, batch: Any, is_first: bool) -> None:
        """Put the loop where it stood, until ``patches`` close."""
        return None

    def between_retried_batches(self, position: BatchPosition, result: MicroBatchResult) -> None:
        """After one that counts, and is not the last."""
        return None

    def is_control_flow(self, error: Exception) -> bool:
        """Whether the exception says nothing about a step's arithmetic."""
        return False


class StepDriver:
    def __init__(self, guard: Guard, adapter: Adapter) -> None:
        self.is_running = False
        """Whether a guarded micro-batch is, and no replay of it."""
        self.patches = Patches()
        """They close when that has run."""
        self.outcome = CONTINUE
        """Of the last micro-batch."""
        self._guard, self._loop, self._adapter = guard, guard.loop, adapter
        self._is_manual = guard.loop.traits.is_manual
        self._is_placeholder = self._has_raised = False
        self._schedule: UndoPoint | None = None
        self._may_set_lr = True
        """Under automatic optimization, the first step shows whether the user's step does."""

    @property
    def holds_schedulers(self) -> bool:
        """Whether per-step schedulers are not to count a dropped step."""
        return any(policy.holds_schedulers for policy in self._guard.hooks.policies)

    def run(self, position: BatchPosition, micro_batch: MicroBatch, args: StepArgs) -> MicroBatchResult:
        """One micro-batch, and any retries of the step that it ends."""
        self.outcome = CONTINUE
        if self._may_set_lr and self._guard.step is None:
            self._schedule = _save_schedule(self._loop)
        result = self._run_once(position, micro_batch, args)
        while isinstance(result.outcome, Retry):
            result = self._retry(result.outcome)
        if self._schedule and not self._is_manual and self._guard.step is None and not self._schedule.rebound():
            self._schedule, self._may_set_lr = None, False
        self.outcome = result.outcome if isinstance(result.outcome, Continue) else self._stop(result.outcome)
        return result

    def forward(self, compute: Callable[..., Any], batch: Any, *args: Any) -> Any:
        try:
            return compute(batch, *args)
        except Exception as error:
            if (outcome := self.handle(error, "forward") if self.is_running else None) is None:
                raise
        if isinstance(outcome, Retry) and (again := outcome.batches[0][1]):
            return compute(again.batch, *args)
        return self._adapter.placeholder_loss()

    def backward(self, backward: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """``loss`` is unscaled."""
        if not self.is_running:
            return backward(loss, *args, **kwargs)
        loss = loss * 0 if self._is_placeholder else loss
        self._guard.saw_loss(loss)
        try:
            return backward(loss, *args, **kwargs)
        except Exception as error:
            if self._is_manual or self.handle(error, "backward") is None:  # a manual step may catch it
                raise
        return loss.detach()

    def handle(self, error: Exception, phase: Phase | None) -> Continue | Retry | None:
        """``None``: let the exception go on."""
        if self._adapter.is_control_flow(error):
            return None
        can_go_on = phase is not None and self._adapter.can_go_on_after(phase)
        was_running, self.is_running = self.is_running, False
        self.patches.close()  # what watches the batch is not to see the replays
        try:
            outcome = self._guard.raised(error, can_go_on=can_go_on, can_restart=can_go_on and phase == "forward")
        finally:
            self.is_running = was_running
        self._has_raised |= isinstance(outcome, Continue)
        return outcome

    def steps_scheduler(self, *, reads_a_metric: bool = False) -> bool:
        """Whether a per-step scheduler is to count the last step. A dropped one logs no metric."""
        is_held = self.outcome.was_dropped and (reads_a_metric or self.holds_schedulers)
        return not is_held and not self.outcome.was_rolled_back

    def undo_hooks(self) -> None:
        """After the loop's batch-end hooks, if ``outcome.after_hooks`` says that the batch does not count."""
        if self.outcome.after_hooks is not None:
            self._guard.reporter.attempt("undoing a step", self.outcome.after_hooks)

    def catch_up(self, *, thorough: bool, is_the_end: bool = False) -> Continue:
        outcome = self._guard.catch_up(thorough=thorough, is_the_end=is_the_end)
        return outcome if isinstance(outcome, Continue) else self._stop(outcome)

    def _run_once(self, position: BatchPosition, given: MicroBatch, args: StepArgs) -> MicroBatchResult:
        guard, self._has_raised = self._guard, False
        try:
            with self.patches:
                micro_batch = guard.begin_batch(position, given, args, self.patches)
                batch, self._is_placeholder, self.is_running = micro_batch.batch, micro_batch.is_placeholder, True
                output, more_follow = self._adapter.run_micro_batch(position, batch, args, batch is not given.batch)
        except BaseException as error:
            self.is_running = False
            if isinstance(error, Exception):
                self.handle(error, None)
            guard.abandon()
            raise
        self.is_running = False
        outcome = guard.end_batch(more_follow=more_follow, loss=output.get("loss") if self._is_manual else None)
        return MicroBatchResult(batch, output, outcome, self._has_raised)

    def _retry(self, retry: Retry) -> MicroBatchResult:
        self._adapter.begin_retry(retry.batches[0][0].position)
        self._adapter.before_retry([micro_batch for _, micro_batch in retry.batches if micro_batch is not None])
        if self._schedule is not None:
            _restore_schedule(self._loop, self._schedule)
        for at, (recorded, micro_batch) in enumerate(retry.batches):
            assert micro_batch is not None
            with Patches() as patches:
                self._adapter.before_retried_batch(patches, recorded.position, micro_batch.batch, at == 0)
                result = self._run_once(recorded.position, micro_batch, recorded.args)
                if (
                    at == len(retry.batches) - 1
                    or not isinstance(result.outcome, Continue)
                    or result.outcome.was_dropped
                ):
                    break
                if result.outcome.after_hooks is None:
                    self._adapter.between_retried_batches(recorded.position, result)
        return result

    def _stop(self, stop: Stop) -> Continue:
        self._adapter.stop(stop.error)
        if stop.error is not None:
            raise stop.error
        return stop.meanwhile


def _save_schedule(loop: Loop) -> UndoPoint:
    """A step may step its schedulers or set a learning rate by hand, and its retry would do so a second time."""
    schedulers = list(loop.schedulers)
    for scheduler in schedulers:
        lists = [value for value in vars(scheduler).values() if isinstance(value, list | tuple)]
        schedulers += [inner for value in lists for inner in value[:8] if hasattr(inner, "last_epoch")]
    groups = [group for optimizer in loop.optimizers for group in optimizer.param_groups]
    point = UndoPoint([vars(scheduler) for scheduler in schedulers] + groups, lambda name, tensor: True)
    # Schedulers write a tensor learning rate in place.
    tensors = {id(value): value for group in groups for value in group.values() if isinstance(value, Tensor)}
    for identity, tensor in tensors.items():
        point.add(str(identity), tensor)
    point.seal()
    return point


def _restore_schedule(loop: Loop, schedule: UndoPoint) -> None:
    """An eps that was raised during the step stays raised."""
    eps = [(group, group["eps"]) for optimizer in loop.optimizers for group in optimizer.param_groups if "eps" in group]
    schedule.restore()
    for group, value in eps:
        group["eps"] = value


class EvaluationResult(NamedTuple):
    batch: Any
    """What it really ran on."""
    output: Any
    is_left_out: bool
    has_raised: bool


def evaluate(
    guard: Guard,
    position: BatchPosition,
    micro_batch: MicroBatch,
    args: StepArgs,
    context: EvaluationContext,
    run: Callable[[Any, Patches], tuple[Any, StepValues]],
    is_control_flow: Callable[[Exception], bool],
) -> EvaluationResult:
    """One batch of an evaluation, and any retries. ``run`` returns its output, and the values that are watched."""
    guard.interrupt()
    has_raised, output = False, None
    while True:
        try:
            with Patches() as patches:
                recorded = guard.evaluation.begin(position, micro_batch, args, patches)
                output, values = run(micro_batch.batch, patches)
        except Exception as error:
            has_raised = True
            if is_control_flow(error) or (retry := guard.evaluation.raised(recorded, error, context)) is None:
                raise
        else:
            if (retry := guard.evaluation.end(recorded, values, context)) is None:
                return EvaluationResult(micro_batch.batch, output, False, has_raised)
        if (again := retry.batches[0][1]) is None:
            return EvaluationResult(micro_batch.batch, None, True, has_raised)
        micro_batch, context = again, replace(context, retries=context.retries + 1)
