"""Where a loop's numbers go. The defaults are those of one process without a logger."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

Log = Callable[[Mapping[str, float], int], None]
"""Takes values by tag, and their step."""


class Sink(Protocol):
    @property
    def step(self) -> int:
        """The loggers' x axis."""

    @property
    def every_n_steps(self) -> int:
        return 50

    @property
    def is_main(self) -> bool:
        """Whether this process speaks for the job."""
        return True

    def loggers(self) -> list[tuple[str, Log]]:
        """Each with its name."""
        return []

    def boards(self) -> list[Any]:
        """TensorBoard's ``SummaryWriter`` of each logger that has one."""
        return []
