"""The monitors and remedies of one run, and what is asked of all of them at once."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.protocols import Symptom
from lightning_nanwatch.guard import outlier
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.remedy import Plan, Remedy
from lightning_nanwatch.guard.verdicts import Fault
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.record import Place, Portion, Record

_SPIKE_ADVICE = "look for bad labels or outliers in this batch; if spikes are frequent, lower the learning rate"


class Crew:
    def __init__(self, reporter: Reporter, policy: Policy | None) -> None:
        self.remedies: list[Remedy] = []
        self.rescues = False
        """Whether some remedy is there to keep the run alive."""
        self.detects = policy is not None
        """False if only monitors or the eps tuner are present. Failures are then neither stopped nor reported."""
        self._reporter, self._warns = reporter, policy is not None and policy.on_incident == "warn"
        self._listeners: list[Listener] = []
        self._hearers: dict[str, list[Listener]] = {}
        self._calls: dict[str, dict[Callable[..., None], Listener]] = {}

    @property
    def holds_schedulers(self) -> bool:
        return any(remedy.holds_schedulers for remedy in self.remedies)

    def add(self, listener: Listener, *, first: bool = False) -> None:
        self._listeners.insert(0 if first else len(self._listeners), listener)
        self._hearers.clear()
        self._calls.clear()
        if isinstance(listener, Remedy):
            self.remedies.append(listener)
            if listener.rung is not None:
                self.rescues = self.detects = True

    def add_monitor(self, make: Callable[[], Listener], ranks: Ranks) -> None:
        """On all ranks or on none, since a monitor holds collectives."""
        if monitor := self._reporter.attempt("setting up a logger", ranks.together, make):
            self.add(monitor)

    def tell(self, event: str, *args: Any, **kwargs: Any) -> None:
        """``event`` is a method of ``Listener``."""
        if event not in self._calls:
            self._calls[event] = {getattr(each, event): each for each in self._overriding(event, Listener)}
        for call in (calls := self._calls[event]):
            try:
                call(*args, **kwargs)
            except Exception as error:
                self._reporter.failed(type(calls[call]).__name__, error)

    def wants_norms(self) -> bool:
        return any(listener.wants_norms() for listener in self._listeners)

    def drops(self, fault: Fault | None = None) -> bool:
        """Whether a step with this fault, or with any, is kept from the weights."""
        if fault is not None and fault.is_harmless and any(remedy.tolerates_bad_loss() for remedy in self.remedies):
            return False
        return self.rescues or not self._warns

    def screened(self, place: Place, portion: Portion) -> Portion:
        for remedy in self._overriding("screened", Remedy):
            portion = self._reporter.attempt(type(remedy).__name__, remedy.screened, place, portion) or portion
        return portion

    def objection(self, update: Update, loop: Loop) -> Fault | None:
        for remedy in self._overriding("objects_to", Remedy):
            if objection := self._reporter.attempt(type(remedy).__name__, remedy.objects_to, update):
                symptom = Symptom("spike", objection.what)
                blank = update.place.blank_incident(loop.ranks, symptom, loop.step)
                incident = dataclasses.replace(blank, kind="spike", cause=objection.cause, advice=_SPIKE_ADVICE)
                if objection.kind == "outlier":
                    incident = outlier.as_outlier(blank, objection.cause)
                self.tell("dropped")
                return Fault(symptom, loop.step, incident=incident)
        return None

    def mend(self, record: Record, error: Exception) -> Plan | None:
        return next(filter(None, (remedy.mend(record, error) for remedy in self.remedies)), None)

    def _overriding(self, method: str, base: type) -> list[Any]:
        if method not in self._hearers:
            default = getattr(base, method)
            self._hearers[method] = [
                each for each in self._listeners if getattr(type(each), method, default) is not default
            ]
        return self._hearers[method]
