"""Find non-finite values and explain them."""

import dataclasses
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.report import DetectorSettings
from lightning_nanwatch.incident import Incident, from_primitives, to_primitives
from lightning_nanwatch.monitors.stalled_training import LostUpdates, StalledTraining, ZeroGradients
from lightning_nanwatch.monitors.startup_checks import StartupChecks
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.publishing import published
from lightning_nanwatch.summary import RunSummary, RunTotals

_NOT_JUDGED = "The run had incidents under an earlier release, which did not judge its model."


class NanDetector(NanWatchCallback):
    """Check every step, and report the operator, line and samples behind a NaN or Inf.

    Args:
        on_incident: What to do when a training step fails: ``"raise"`` a ``NonFiniteError``, ``"stop"`` training
            cleanly, or ``"warn"`` and go on. Beside ``NanWatch``, it applies only when no remedy has helped.
        replay: Whether a failed step may be run again, to find its cause and try remedies. Writes to files, sockets
            and loggers are then blocked. Turn it off if the step has side effects in a C extension.
        save: Which files to write: ``"report"``, ``"none"``, or ``"replay"``. The last adds the weights and the failed
            batch, which is training data, for ``nanwatch replay``.
        dirpath: Where to write them, as a path or an fsspec URL. By default ``nanwatch`` in the log directory. If
            another run has written there, this one gets ``run-2`` in it, and so on.
    """

    _KEPT_IN_STATE = ("ledger",)
    _VERSION = 3

    def __init__(
        self,
        *,
        on_incident: Literal["raise", "stop", "warn"] = "raise",
        replay: bool = True,
        save: Literal["none", "report", "replay"] = "report",
        dirpath: str | os.PathLike | None = None,
    ) -> None:
        arguments.one_of("on_incident", on_incident, ("raise", "stop", "warn"))
        arguments.boolean("replay", replay)
        arguments.one_of("save", save, ("none", "report", "replay"))
        if not isinstance(dirpath, str | os.PathLike | None):
            raise ValueError(f"dirpath must be a path, a URL or None, but is {dirpath!r}")
        self.on_incident, self.replay, self.save = on_incident, replay, save
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self._reset()

    @property
    def incidents(self) -> list[Incident]:
        """One for each operator or tensor that has made a step fail, oldest first."""
        return self.ledger.incidents

    @property
    def summary(self) -> RunSummary:
        """Whether the model can be trusted, and what to change. It is current during the run, too."""
        return self.ledger.summary

    def _begin_training(self, *, is_reused: bool) -> None:
        if is_reused:
            self.ledger.clear()  # a spawned process reports to this very ledger
        self.ledger.run_id = None

    def _options(self) -> dict[str, Any]:
        return {
            "detector": DetectorSettings(self.on_incident, self.replay, self.save, self.dirpath),
            "ledger": self.ledger,
        }

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        if not guard.loop.traits.keeps_weights:  # it would cast and flatten them by design
            yield from (StartupChecks(guard.loop, guard.tracker, guard.reporter.terms), LostUpdates(guard.reporter))
        yield (stalls := StalledTraining(guard.loop, guard.reporter, guard.summarizer.publish))
        yield ZeroGradients(guard.loop, guard.tracker, guard.diagnoser, stalls)

    def _reset(self) -> None:
        self.ledger = Ledger()

    def _state(self) -> dict[str, Any]:
        ledger = self.ledger
        state: dict[str, Any] = {"incidents": [to_primitives(published(incident)) for incident in self.incidents]}
        if not self.incidents and ledger.summary.status == "healthy":
            return state | {"run": None}
        summary = dataclasses.asdict(ledger.summary.published())
        return state | {"run": ledger.run_id, "totals": ledger.totals.to_primitives(), "summary": summary}

    def _load(self, state: Mapping[str, Any]) -> None:
        ledger = self.ledger
        ledger.merge(map(from_primitives, state.get("incidents", ())))
        if state.get("incidents") or "summary" in state:  # version 1 names no run
            ledger.run_id = ledger.run_id or state.get("run") or uuid.uuid4().hex
        if ledger.summary.status != "healthy":  # it knows more than a checkpoint that test(ckpt_path="best") loads
            return
        if "summary" in state:
            ledger.totals = RunTotals.from_primitives(state["totals"])
            ledger.summary = RunSummary.from_primitives(state["summary"])
        elif self.incidents:
            ledger.summary = RunSummary("suspect", (_NOT_JUDGED,))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"address": self.ledger.address}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        super().__setstate__(stored)
        self.ledger.stand_in_for(stored.get("address"))
