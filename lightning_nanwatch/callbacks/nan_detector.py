"""Find non-finite values and explain them."""

import os
from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch import arguments
from lightning_nanwatch.callbacks.state import check_version, versioned
from lightning_nanwatch.flavours import Callback, is_a
from lightning_nanwatch.incident import Incident, from_primitives, to_primitives
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.step.guard import Guard
from lightning_nanwatch.step.run import Settings
from lightning_nanwatch.step.startup import StartupChecks


class NanDetector(Callback):
    """Check every step, and name the operator and line behind a NaN or Inf.

    Args:
        on_incident: What a failed training step leads to: ``"raise"`` a ``NonFiniteError``, ``"stop"`` the fit
            cleanly, or ``"warn"`` and change nothing. Beside a rescuing callback it applies when the rescue gives up.
        replay: Whether a step may be run again. Turn it off if the step acts on the outside world; no callback will
            then replay, and reports hold what inspection alone shows.
        save: ``"report"`` writes a folder for each incident, and ``"none"`` nothing. ``"replay"`` adds what
            ``nanwatch replay`` needs, which includes the weights and the failed batch, and so training data.
        dirpath: Where those folders go, as a path or an fsspec URL. By default a ``nanwatch`` folder for the run.
    """

    def __init__(
        self,
        *,
        on_incident: Literal["raise", "stop", "warn"] = "raise",
        replay: bool = True,
        save: Literal["none", "report", "replay"] = "report",
        dirpath: str | os.PathLike | None = None,
    ) -> None:
        arguments.one_of("on_incident", on_incident, ("raise", "stop", "warn"))
        arguments.boolean("replay", replay)
        arguments.one_of("save", save, ("none", "report", "replay"))
        if not isinstance(dirpath, str | os.PathLike | None):
            raise ValueError(f"dirpath must be a path, a URL or None, but is {dirpath!r}")
        self.on_incident, self.replay, self.save = on_incident, replay, save
        self.dirpath = None if dirpath is None else os.fspath(dirpath)
        self.ledger = Ledger()

    @property
    def incidents(self) -> list[Incident]:
        """One for each culprit, oldest first, and at most 100."""
        return self.ledger.incidents

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        guard = Guard.of(trainer)
        guard.members.settings = Settings(self.on_incident, self.replay, self.save, self.dirpath)
        guard.members.ledger = self.ledger
        if not is_a(trainer.strategy, "DeepSpeedStrategy", "FSDPStrategy"):  # these cast and flatten by design
            guard.members.listeners.append(StartupChecks())

    def state_dict(self) -> dict[str, Any]:
        return versioned(incidents=[to_primitives(incident) for incident in self.incidents])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict, "NanDetector")
        self.ledger.merge(map(from_primitives, state_dict.get("incidents", ())))
