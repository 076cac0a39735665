"""How a guard is set up, and which steps get a closer look."""

from dataclasses import dataclass

FIRST_STEPS = 3
SAMPLE_INTERVAL = 200


def is_sampled(count: int) -> bool:
    """Whether the step with this number gets the closer look that every step cannot afford.

    >>> [count for count in range(500) if is_sampled(count)]
    [0, 1, 2, 8, 32, 200, 400]
    """
    return next_sampled(count) == count


def next_sampled(count: int) -> int:
    """The first such number from ``count`` on."""
    if count < FIRST_STEPS:
        return count
    return next((early for early in (8, 32) if early >= count), count + -count % SAMPLE_INTERVAL)


@dataclass(frozen=True)
class Policy:
    """``NanDetector``'s arguments. The defaults hold for the other callbacks when there is no detector."""

    on_incident: str = "raise"
    replay: bool = True
    save: str = "report"
    dirpath: str | None = None
