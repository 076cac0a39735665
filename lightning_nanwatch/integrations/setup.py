"""What the callbacks of one run agree on before its guard exists, whoever runs the loop."""

import uuid
from collections.abc import Callable
from typing import Any

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.monitors.lookouts import post_lookouts
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting import resuming
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.state import saved_lr


class Setup:
    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self.loop, self.reporter = loop, reporter
        self._patches = Patches()
        """They come off when the run ends."""
        self.policy: Policy | None = None
        self.ledger = Ledger()
        self.joiners: list[Callable[[Guard], None]] = []
        """They are called when the first loop starts."""
        self.hosted: list[Any] = []
        """The parts of ``NanWatch``, of which the loop does not know."""
        self.id_key: str | int | None = None
        self.is_capped: Callable[[], bool] = bool
        self.lowered_rates: Callable[[], list[saved_lr.Edit]] = list
        """What a saved state needs, so that a cap on the learning rate holds without us."""
        self.rescues = False
        """Whether some callback skips steps or leaves samples out."""
        self.run_id = uuid.uuid4().hex  # it draws on no generator that the user seeds
        """Unless the ledger continues an earlier run."""

    def is_hosted(self, callback: object) -> bool:
        """Whether the callback came with ``NanWatch``, and was not asked for by name."""
        return any(callback is each for each in self.hosted)

    def put_rates_back(self, lowered: list[saved_lr.Edit]) -> None:
        """Once the optimizers and schedulers have been loaded, take back what ``lowered_rates`` did to their state."""

        def put_back(guard: Guard) -> None:
            loop, edits = self.loop, saved_lr.reverse(lowered)
            self.reporter.attempt("resuming the schedule", saved_lr.apply, loop.optimizers, loop.schedulers, edits)

        self.joiners += [put_back] if lowered else []

    def make_guard(self, folder: str, *, fits: bool) -> Guard:
        ledger, ranks = self.ledger, self.loop.ranks
        own = ledger.run_id or self.run_id, ledger.run_id is not None and bool(ledger.incidents)
        ledger.run_id, is_resumed = ranks.gather(own)[0]
        guard = Guard(self.loop, self.reporter, ledger, self.policy, folder)
        if is_resumed:
            whole = None if ranks.rank else self.reporter.attempt(SAVING, self._whole_incidents, guard)
            ledger.replace(ranks.first(whole) or ledger.incidents)
        self._patches.callback(signals.release)
        for join in self.joiners:
            join(guard)
        known, files = guard.search.guilty["train"].records, self.reporter.files
        if fits and (is_resumed or known) and files is not None and ranks.rank == 0:
            self.reporter.attempt(SAVING, resuming.carry_over, files, ledger.incidents if is_resumed else [], known)
        post_lookouts(guard)
        self.reporter.attempt("intercepting device-side asserts", guard.intercept_asserts, self._patches)
        return guard

    def _whole_incidents(self, guard: Guard) -> list[Incident]:
        return resuming.whole_incidents(self.ledger.incidents, guard.directory.earlier())
