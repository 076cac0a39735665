"""Release 0.1.0's way to join the guard: ``Guard.of(trainer).members.listeners.append(listener)``."""

import functools
import warnings
from dataclasses import dataclass, field

from lightning.pytorch import Trainer

from lightning_nanwatch.guard import guard as current
from lightning_nanwatch.integrations.lightning.session import Session
from lightning_nanwatch.step.listener import Listener, ListenerAdapter
from lightning_nanwatch.step.response import Rescuer, RescuerAdapter
from lightning_nanwatch.step.run import Run


@dataclass
class Members:
    listeners: list[Listener] = field(default_factory=list)
    rescuers: list[Rescuer] = field(default_factory=list)


class Guard:
    def __init__(self, trainer: Trainer) -> None:
        session = Session.of(trainer)
        self.members, self.reporter = Members(), session.reporter
        session.joiners.append(functools.partial(self._join, trainer))

    @classmethod
    def of(cls, trainer: Trainer) -> "Guard":
        warnings.warn(
            "lightning_nanwatch.step is deprecated. See 'Adding a callback' in docs/architecture.md for today's way.",
            DeprecationWarning,
            stacklevel=2,
        )
        return cls(trainer)

    def _join(self, trainer: Trainer, guard: current.Guard) -> None:
        run = Run(trainer, guard)
        for listener in self.members.listeners:
            guard.crew.add(_named_after(listener, ListenerAdapter)(listener, run))
        for rescuer in self.members.rescuers:
            guard.crew.add(_named_after(rescuer, RescuerAdapter)(rescuer, run))


def _named_after(old: object, adapter: type) -> type:
    """A warning about a member that fails gives the name of its class."""
    return type(type(old).__name__, (adapter,), {})
