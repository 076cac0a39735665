"""Release 0.1.0's ``Listener``, whose methods take the run first. ``guard/listener.py`` has today's."""

from dataclasses import dataclass

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard import listener as current
from lightning_nanwatch.state import recorded_batch
from lightning_nanwatch.step.record import Record
from lightning_nanwatch.step.run import Run


@dataclass(frozen=True)
class Update(current.Update):
    record: Record | None = None


class Listener:
    def before_step(self, run: Run, record: Record) -> None: ...

    def before_batch(self, run: Run, record: Record, patches: Patches) -> None: ...

    def after_backward(self, run: Run) -> None: ...

    def wants_norms(self, run: Run) -> bool:
        return False

    def before_update(self, run: Run, update: Update) -> None: ...

    def after_update(self, run: Run, update: Update) -> None: ...

    def after_step(self, run: Run, record: Record, *, passed: bool) -> None: ...

    def evaluation_ended(self, run: Run) -> None: ...

    def training_ended(self, run: Run) -> None: ...


class ListenerAdapter(current.Listener):
    def __init__(self, old: Listener, run: Run) -> None:
        self._old, self._run = old, run
        self._record: Record | None = None

    def before_step(self, record: recorded_batch.RecordedBatch) -> None:
        self._old.before_step(self._run, Record.of(record))

    def before_batch(self, record: recorded_batch.RecordedBatch, patches: Patches) -> None:
        self._record = Record.of(record)
        self._old.before_batch(self._run, self._record, patches)

    def after_backward(self) -> None:
        self._old.after_backward(self._run)

    def wants_norms(self) -> bool:
        return self._old.wants_norms(self._run)

    def before_update(self, update: current.Update) -> None:
        self._old.before_update(self._run, Update(**vars(update), record=self._record))

    def after_update(self, update: current.Update) -> None:
        self._old.after_update(self._run, Update(**vars(update), record=self._record))

    def after_step(self, record: recorded_batch.RecordedBatch, *, passed: bool) -> None:
        self._old.after_step(self._run, Record.of(record), passed=passed)

    def evaluation_ended(self, stage: str) -> None:
        self._old.evaluation_ended(self._run)

    def training_ended(self) -> None:
        self._old.training_ended(self._run)
