"""Gather the curves of ``report.html`` from the training history, and say when the page is to be written again."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_nanwatch.guard.clock import Backoff, Clock
from lightning_nanwatch.guard.history import StepStats, TrainingHistory
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.curves import RunCurves
from lightning_nanwatch.reporting.incident_files import incident_id
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

INTERVAL = 50
"""The history is read after so many steps. They end where Lightning logs by default, when other plugins run too."""
SHORTEST_PAUSE, LONGEST_PAUSE = 50, 1_000
"""Between two writes of the page, in steps, since rendering holds the GIL. Only news get the shortest."""
_MOST_UNREAD = 256


class RunReport(Plugin):
    def __init__(
        self, loop: Loop, history: TrainingHistory, clock: Clock, ledger: Ledger, reporter: Reporter, *, fits: bool
    ) -> None:
        self._loop, self._history, self._clock, self._ledger, self._reporter = loop, history, clock, ledger, reporter
        self._run = RunCurves()
        self._read = 0
        """How many of the history's steps."""
        self._unread_lrs: list[StepStats] = []
        """Steps whose learning rates are on a device. Only a run that has a page waits for them."""
        self._lr_stride = 1
        self._pauses = Backoff(SHORTEST_PAUSE, LONGEST_PAUSE)
        self._written_at = -math.inf
        self._news: object = None
        reporter.page_content = lambda: (ledger.incidents, self._curves())
        if ledger.incidents or ledger.summary.status != "healthy":
            earlier = reporter.attempt(SAVING, reporter.earlier_curves) or self._run
            self._run = earlier.before(loop.step) if fits else earlier

    def idle_for(self, step: int) -> float:
        return -(step + 1) % INTERVAL

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        step, summary = self._clock.step, self._ledger.summary
        if self._history.count - self._read >= INTERVAL:
            self._read_history(self._history.steps)
        if summary.status == "healthy" or step < self._written_at + SHORTEST_PAUSE:
            return
        news = summary.status, len(self._ledger.incidents), len(self._run.marks), len(self._run.rollbacks)
        if news != self._news:
            self._pauses.shorten()
        elif step < self._pauses.due_at:
            return
        if self._reporter.save_page():
            self._news, self._written_at = news, step
            self._pauses.postpone(step)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        """Without a plan, the outcome is decided later, and the page takes the incident's."""
        outcome = "" if plan is None or plan.gives_up else plan.outcome
        self._run = self._run.marked(incident_id(failure.incident), outcome, failure.incident.step)

    def rolled_back(self) -> None:
        self._read_history([*self._history.steps, *self._history.taken_back])
        self._run = self._run.rolled_back(self._history.rolled_back_to, self._loop.step)

    def _read_history(self, recent: Sequence[StepStats]) -> None:
        count, self._read = self._history.count - self._read, self._history.count
        if not count or not self._reporter.sink.is_main:
            return
        new = list(recent)[-count:]
        losses, norms = [stats.loss for stats in new], [stats.norm for stats in new]
        self._run = self._run.extended([stats.step for stats in new], loss=losses, norm=norms)
        tensors = [lr for stats in new for lr in stats.unread_lrs.values() if isinstance(lr, Tensor)]
        if self._unread_lrs or not all(tensor.is_cpu for tensor in tensors):
            self._unread_lrs += new[(count - self._read) % self._lr_stride :: self._lr_stride]
            if len(self._unread_lrs) > _MOST_UNREAD:
                self._unread_lrs, self._lr_stride = self._unread_lrs[::2], 2 * self._lr_stride
        else:
            self._add_lrs({stats.step: list(map(float, stats.unread_lrs.values())) for stats in new})

    def _add_lrs(self, by_step: dict[int, list[float]]) -> None:
        known = {step: lrs for step, lrs in by_step.items() if lrs}
        highest, lowest = list(map(max, known.values())), list(map(min, known.values()))
        self._run = self._run.extended(list(known), highest_lr=highest, lowest_lr=lowest)

    def _curves(self) -> RunCurves:
        self._read_history(self._history.steps)
        unread, self._unread_lrs, self._lr_stride = self._unread_lrs, [], 1
        on_host = iter(to_host([lr for stats in unread for lr in stats.unread_lrs.values() if isinstance(lr, Tensor)]))
        self._add_lrs(
            {
                stats.step: [float(next(on_host) if isinstance(lr, Tensor) else lr) for lr in stats.unread_lrs.values()]
                for stats in unread
            }
        )
        return self._run
