"""Tell a stray failure from a culprit that keeps coming back."""

from collections import deque

from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting.ledger import CAPACITY

STRIKES, WITHIN = 3, 100


class Recurrence:
    """A culprit recurs when it strikes for the third time within 100 steps, and from then on.

    >>> recurrence, incident = Recurrence(), Incident(step=0)
    >>> for step in (0, 150, 160):
    ...     recurrence.strike(incident, step)
    >>> recurrence.recurs_with(incident, 249), recurrence.recurs_with(incident, 250)
    (True, False)
    """

    def __init__(self) -> None:
        self._strikes: dict[tuple[object, ...], deque[int]] = {}
        self._recurring: set[tuple[object, ...]] = set()

    def recurs_with(self, incident: Incident, step: int) -> bool:
        """With this strike, which has not been counted yet."""
        earlier = self._strikes.get(incident.key, ())
        return incident.key in self._recurring or sum(step - each < WITHIN for each in earlier) >= STRIKES - 1

    def strike(self, incident: Incident, step: int) -> None:
        if len(self._strikes) >= CAPACITY and incident.key not in self._strikes:
            self._recurring.discard(oldest := next(iter(self._strikes)))
            del self._strikes[oldest]
        if self.recurs_with(incident, step):
            self._recurring.add(incident.key)
        self._strikes.setdefault(incident.key, deque(maxlen=STRIKES - 1)).append(step)
