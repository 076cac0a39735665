"""The monitors and remedies of one run, and what is asked of all of them at once."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard import outlier
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.remedy import Plan, Remedy
from lightning_nanwatch.guard.verdicts import Fault
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch

_SPIKE_ADVICE = "look for bad labels or outliers in this batch; if spikes are frequent, lower the learning rate"
_STEP_EVENTS = (
    *("before_step", "before_batch", "after_backward", "before_update", "objects_to", "after_update", "after_step"),
)
"""Of these an idle listener hears nothing."""
_EVENTS = (*_STEP_EVENTS, "idle_for", "screened", "dropped", "caught_up", "evaluation_ended", "training_ended")


class HookRegistry:
    def __init__(self, reporter: Reporter, policy: Policy | None) -> None:
        self.remedies: list[Remedy] = []
        self.rescues = False
        """Whether some remedy is there to keep the run alive."""
        self.detects = policy is not None
        """False if only monitors or the eps tuner are present. Failures are then neither stopped nor reported."""
        self._reporter, self._warns = reporter, policy is not None and policy.on_incident == "warn"
        self._listeners: list[Listener] = []
        self.hearers: dict[str, list[Any]] = {}
        """By event, those that are to hear of it now."""
        self._everyone: dict[str, list[Listener]] = dict.fromkeys(_EVENTS, [])
        self._batches = 0
        self._next_review = 0.0
        self.wake()

    @property
    def holds_schedulers(self) -> bool:
        return any(remedy.holds_schedulers for remedy in self.remedies)

    @property
    def filters_validation(self) -> bool:
        return any(remedy.filters_validation for remedy in self.remedies)

    def add(self, listener: Listener, *, first: bool = False) -> None:
        self._listeners.insert(0 if first else len(self._listeners), listener)
        self._everyone = {event: [it for it in self._listeners if _overrides(it, event)] for event in _EVENTS}
        self.wake()
        if isinstance(listener, Remedy):
            self.remedies.append(listener)
            if listener.rung is not None:
                self.rescues = self.detects = True

    def add_monitor(self, make: Callable[[], Listener], ranks: Ranks) -> None:
        """On all ranks or on none, since a monitor holds collectives."""
        if monitor := self._reporter.attempt("setting up a logger", ranks.all_ranks, make):
            self.add(monitor)

    def next_batch(self, number: int) -> None:
        """The one clock: it decides who hears of this training batch, which belongs to the step of that number."""
        self._batches += 1
        if self._batches >= self._next_review:
            self._review(number)

    def wake(self) -> None:
        """Something unusual has happened. Everyone hears of what follows, and is asked again before the next batch."""
        self.hearers, self._next_review = self._everyone, 0

    def tell(self, event: str, *args: Any, **kwargs: Any) -> None:
        """``event`` is a method of ``Listener``."""
        for listener in self.hearers[event]:
            try:
                getattr(listener, event)(*args, **kwargs)
            except Exception as error:
                self._reporter.failed(type(listener).__name__, error)

    def wants_norms(self) -> bool:
        return any(listener.wants_norms() for listener in self._listeners)

    def drops(self, fault: Fault | None = None) -> bool:
        """Whether a step with this fault, or with any, is kept from the weights."""
        if fault is not None and fault.is_harmless and any(remedy.tolerates_bad_loss() for remedy in self.remedies):
            return False
        return self.rescues or not self._warns

    def screened(self, place: BatchPosition, portion: MicroBatch) -> MicroBatch:
        for remedy in self.hearers["screened"]:
            try:
                portion = remedy.screened(place, portion)
            except Exception as error:
                self._reporter.failed(type(remedy).__name__, error)
        return portion

    def objection(self, update: Update, loop: Loop) -> Fault | None:
        for remedy in self.hearers["objects_to"]:
            if objection := self._reporter.attempt(type(remedy).__name__, remedy.objects_to, update):
                symptom = Symptom("spike", objection.what)
                blank = update.place.blank_incident(loop.ranks, symptom, loop.step)
                incident = dataclasses.replace(blank, kind="spike", cause=objection.cause, advice=_SPIKE_ADVICE)
                if objection.kind == "outlier":
                    incident = outlier.as_outlier(blank, objection.cause)
                self.wake()
                self.tell("dropped")
                return Fault(symptom, loop.step, incident=incident)
        return None

    def mend(self, record: RecordedBatch, error: Exception) -> Plan | None:
        return next(filter(None, (remedy.mend(record, error) for remedy in self.remedies)), None)

    def _review(self, number: int) -> None:
        pauses = {
            listener: self._reporter.attempt(type(listener).__name__, listener.idle_for, number) or 0
            for listener in self._everyone["idle_for"]
        }
        idle = {listener for listener, pause in pauses.items() if pause > 0}
        awake = {event: [it for it in self._everyone[event] if it not in idle] for event in _STEP_EVENTS}
        self.hearers = self._everyone | awake
        self._next_review = self._batches + min(pauses.values(), default=math.inf)


def _overrides(listener: Listener, event: str) -> bool:
    default = getattr(Remedy, event)
    return getattr(type(listener), event, default) is not default and event not in listener.ignores
