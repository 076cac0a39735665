"""What the callbacks of one run agree on before its guard exists, whoever runs the loop."""

from collections.abc import Callable
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.monitors.lookouts import post_lookouts
from lightning_nanwatch.replay import signals
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import Reporter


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

    def is_hosted(self, callback: object) -> bool:
        """Whether the callback came with ``NanWatch``, and was not asked for by name."""
        return any(callback is each for each in self.hosted)

    def make_guard(self, folder: str) -> Guard:
        guard = Guard(self.loop, self.reporter, self.ledger, self.policy, folder)
        self._patches.callback(signals.release)
        for join in self.joiners:
            join(guard)
        post_lookouts(guard)
        self.reporter.attempt("intercepting device-side asserts", guard.intercept_asserts, self._patches)
        return guard
