"""How often a run may be replayed. Limits count steps, never time, so that every rank decides alike."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from lightning_nanwatch.incident import Incident

FREE_REPEATS, FREE_REPEATS_OF_BAD_DATA = 5, 2
WINDOW = 100
MOST_IN_WINDOW = 16
SAVED_REPLAYS = 300
_MOST_SIGNATURES = 256


@dataclass
class _Signature:
    """What the last replay of a signature found, how many in a row have found that, and at which step."""

    incident: Incident
    replays: int
    last: int

    @property
    def is_settled(self) -> bool:
        """A NaN in the batch is part of the signature, and so needs less repeating."""
        return self.replays >= (FREE_REPEATS_OF_BAD_DATA if self.incident.phase == "input" else FREE_REPEATS)


class ReplayBudget:
    """For all replays together: one for each step that the run has taken, of which ``SAVED_REPLAYS`` can be saved up.

    Searches and trials end when it is used up. The first diagnosis of a failure may overdraw it.

    >>> steps = 0
    >>> budget = ReplayBudget(lambda: steps)
    >>> budget.spend(SAVED_REPLAYS + 5)
    >>> steps = 20
    >>> budget.left
    15
    """

    def __init__(self, now: Callable[[], int] = int) -> None:
        self._now, self._at, self._left = now, now(), SAVED_REPLAYS

    @property
    def left(self) -> int:
        return min(self._left + self._now() - self._at, SAVED_REPLAYS)

    def spend(self, replays: int = 1) -> None:
        self._left, self._at = self.left - replays, self._now()


class TracedFailures:
    """A signature is what a failure shows without a replay: its symptom, and which tensors are bad."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, _Signature] = {}
        self._recent: deque[int] = deque(maxlen=MOST_IN_WINDOW)

    def allows(self, signature: Hashable, now: int) -> bool:
        seen = self._seen.get(signature)
        if seen and seen.is_settled and now - seen.last < (10 * WINDOW if seen.incident.phase == "input" else WINDOW):
            return False
        return len(self._recent) < MOST_IN_WINDOW or now - self._recent[0] >= WINDOW

    def spend(self, signature: Hashable, now: int, found: Incident) -> None:
        seen = self._seen.pop(signature, None)
        repeats = seen.replays if seen and seen.incident.key == found.key else 0
        self._seen[signature] = _Signature(found, repeats + 1, now)
        self._recent.append(now)
        if len(self._seen) > _MOST_SIGNATURES:
            del self._seen[next(iter(self._seen))]

    def usual_culprit(self, signature: Hashable) -> Incident | None:
        """The culprit that the last several replays of this signature have all found."""
        seen = self._seen.get(signature)
        return seen.incident if seen and seen.is_settled else None
