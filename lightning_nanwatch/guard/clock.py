"""The run's one clock, and the ways to ration work by it. It counts steps, never time, so all ranks decide alike."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from lightning_nanwatch.replay.budget import WINDOW

FIRST_STEPS = 3
SAMPLE_INTERVAL = 200


@dataclass
class Clock:
    step: int = -1
    """The number of the current training step within this run. A retry is the same step."""
    micro_batches: int = 0
    evaluation_batches: int = 0


def next_sampled(step: int) -> int:
    """From ``step`` on, the first that gets the closer look which every step cannot afford.

    >>> [step for step in range(500) if next_sampled(step) == step]
    [0, 1, 2, 8, 32, 200, 400]
    """
    if step < FIRST_STEPS:
        return step
    return next((early for early in (8, 32) if early >= step), step + -step % SAMPLE_INTERVAL)


class RecentEvents:
    """Tells a stray event from one that keeps coming back.

    >>> failures = RecentEvents(window=100)
    >>> for step in (0, 150, 160):
    ...     failures.add(step, "log")
    >>> failures.steps(249, "log"), failures.steps(250, "log")
    ([150, 160], [160])
    """

    def __init__(self, window: int = WINDOW) -> None:
        self._window = window
        self._events: deque[tuple[int, Hashable]] = deque(maxlen=4 * max(window, WINDOW))

    def add(self, step: int, key: Hashable = None) -> None:
        self._events.append((step, key))

    def steps(self, now: int, key: Hashable = None) -> list[int]:
        return [step for step, other in self._events if other == key and now - step < self._window]


@dataclass
class Backoff:
    """Work that finds nothing is repeated after ever longer pauses."""

    shortest: int
    longest: float = math.inf
    pause: float = 0
    due_at: float = 0

    def postpone(self, now: int) -> None:
        self.pause = min(max(2 * self.pause, self.shortest), self.longest)
        self.due_at = now + self.pause

    def postpone_longest(self, now: int) -> None:
        self.pause = self.longest
        self.postpone(now)

    def shorten(self) -> None:
        """The next pause is the shortest again."""
        self.pause = 0
