"""Release 0.1.0's way to join the guard: ``Guard.of(trainer).members.listeners.append(listener)``."""

import functools
import warnings
from types import SimpleNamespace

from lightning.pytorch import Trainer

from lightning_nanwatch.guard import guard as current
from lightning_nanwatch.guard.listener import Listener
from lightning_nanwatch.integrations.lightning.session import Session


class Guard:
    def __init__(self, trainer: Trainer) -> None:
        self.members = SimpleNamespace(listeners=[])
        Session.of(trainer).joiners.append(functools.partial(self._join, trainer))

    @classmethod
    def of(cls, trainer: Trainer) -> "Guard":
        warnings.warn(
            "lightning_nanwatch.step is deprecated. See 'Adding a callback' in docs/architecture.md for today's way.",
            DeprecationWarning,
            stacklevel=2,
        )
        return cls(trainer)

    def _join(self, trainer: Trainer, guard: current.Guard) -> None:
        reporter = guard.reporter
        run = SimpleNamespace(trainer=trainer, reporter=reporter, ranks=guard.loop.ranks, is_logged=reporter.is_logged)
        run.index_of = lambda optimizer: trainer.optimizers.index(optimizer)
        for old in self.members.listeners:
            events = [name for name in vars(Listener) if not name.startswith("_")]
            methods = {name: staticmethod(functools.partial(getattr(old, name), run)) for name in events}
            methods["evaluation_ended"] = staticmethod(lambda stage, old=old: old.evaluation_ended(run))  # type: ignore[misc]
            guard.crew.add(type(type(old).__name__, (Listener,), methods)())
