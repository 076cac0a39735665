"""Where a loop's numbers go. The defaults are those of one process without a logger."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_nanwatch.reporting.outbox import Outbox

Log = Callable[[Mapping[str, float], int], None]
"""Takes values by tag, and their step."""


class Outlet(NamedTuple):
    logger: object
    log: Log
    is_a_board: bool = False
    """Whether it is TensorBoard's, which takes any number of calls and series."""
    joins_rows: bool = True
    """Whether our values may go into the call that logs the user's."""


class Tracker(Protocol):
    """A service that keeps text and pictures beside a run's curves. Its methods may block, so use ``outbox``."""

    outbox: Outbox

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        """``name`` is safe for a file, and a later text of that name replaces this one."""

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None: ...


class Sink(Protocol):
    @property
    def step(self) -> int:
        """How many steps the loop has counted, by which it decides when to log."""

    @property
    def axis(self) -> int:
        """Where the loggers put this step."""
        return self.step

    @property
    def every_n_steps(self) -> int:
        return 50

    @property
    def is_main(self) -> bool:
        """Whether this process speaks for the job."""
        return True

    def loggers(self) -> list[Outlet]:
        return []

    def trackers(self) -> list[Tracker]:
        return []

    def trackers_in_use(self) -> list[Tracker]:
        """Those that have been asked for."""
        return []

    def boards(self) -> list[Any]:
        """TensorBoard's ``SummaryWriter`` of each logger that has one."""
        return []
