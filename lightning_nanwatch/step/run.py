"""What the parts of the guard share during one ``fit``, ``validate``, ``test`` or ``predict``."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting.files import MOST_REPLAY_BYTES, MOST_REPLAYS, IncidentFiles
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.step.capture import Capturer
from lightning_nanwatch.step.checkpoints import Checkpoints
from lightning_nanwatch.step.folders import incident_folder
from lightning_nanwatch.step.investigation import Investigator
from lightning_nanwatch.step.listener import Listener
from lightning_nanwatch.step.patches import Patches
from lightning_nanwatch.step.precision import LivePrecision
from lightning_nanwatch.step.ranks import Ranks
from lightning_nanwatch.step.record import Record
from lightning_nanwatch.step.rerun import Rerun
from lightning_nanwatch.step.response import Rescuer, Responder
from lightning_nanwatch.step.survey import Survey
from lightning_nanwatch.step.trials import Trials
from lightning_nanwatch.step.weights import WeightAudit

FIRST_STEPS = 3
SAMPLE_INTERVAL = 200

T = TypeVar("T")


def is_sampled(count: int) -> bool:
    """Whether the step with this number gets the closer look that every step cannot afford."""
    return count < FIRST_STEPS or count % SAMPLE_INTERVAL == 0


@dataclass(frozen=True)
class Settings:
    """``NanDetector``'s arguments. The defaults hold for the other callbacks when there is no detector."""

    on_incident: str = "raise"
    replay: bool = True
    save: str = "report"
    dirpath: str | None = None


@dataclass
class Members:
    """What the public callbacks bring, each in its ``setup``."""

    settings: Settings | None = None
    ledger: Ledger = field(default_factory=Ledger)
    rescuers: list[Rescuer] = field(default_factory=list)
    listeners: list[Listener] = field(default_factory=list)
    hold_schedulers: bool = False


class Run:
    def __init__(
        self,
        trainer: Trainer,
        members: Members,
        reporter: Reporter,
        precision: LivePrecision,
        is_active: Callable[[], bool],
    ) -> None:
        self.trainer, self.members, self.reporter, self.precision = trainer, members, reporter, precision
        self.is_active = is_active
        """False while the Tuner has taken the callbacks away, for its searches diverge on purpose."""
        self.detects = members.settings is not None or bool(members.rescuers)
        """False if only loggers or the eps tuner are present. Failures are then neither stopped nor reported."""
        self.settings = members.settings or Settings()
        self.folder = self.settings.dirpath or incident_folder(trainer)
        self.patches = Patches()
        self.ranks = Ranks(trainer)
        precision.agree(self.ranks)
        self.survey = Survey(trainer.lightning_module)
        self.investigator, self.evaluation_investigator = (
            Investigator(trainer, self.survey, ranks, members.ledger.find, may_replay=self.settings.replay)
            for ranks in (self.ranks, Ranks(trainer, alone=True))
        )
        self.responder = Responder(self)
        self.interrupted: Sequence[Record] = ()
        """The batches of a step that has raised."""
        self.just_restored = False
        """Whether a rollback has set the schedulers during this batch, which is then not theirs to count."""
        self.checkpoints = Checkpoints(trainer, self.ranks)
        self._capturer = Capturer(trainer.lightning_module) if self.settings.save == "replay" else None
        if self.settings.save != "none":
            reporter.files = IncidentFiles(self.folder, self.ranks.rank)

    @functools.cached_property
    def audit(self) -> WeightAudit:
        """Made when training starts, since it takes the weights as they are then for its baseline."""
        return WeightAudit(self.trainer.lightning_module, self.ranks, self.trainer.global_step)

    @property
    def scaler(self) -> torch.amp.GradScaler | None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    def is_logged(self, every_n_steps: int | None) -> bool:
        """Whether the running training step is one of these. ``None`` means those on which Lightning logs."""
        interval = every_n_steps or self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return bool(interval) and (self.reporter.step() + 1) % interval == 0

    def index_of(self, optimizer: Optimizer) -> int:
        return next((index for index, each in enumerate(self.trainer.optimizers) if each is optimizer), 0)

    def rerun(self, records: Sequence[Record], weights: Mapping[Tensor, Tensor] | None = None) -> Rerun | None:
        """``None`` if these batches may not be run again."""
        return None if self.investigator.why_no_replay(records) else self.investigator.rerun(records, weights)

    def trials(self, records: Sequence[Record]) -> Trials | None:
        rerun = self.rerun(records)
        return None if rerun is None else Trials(rerun)

    def keep_for_replay(
        self, incident: Incident, records: Sequence[Record], weights: Mapping[Tensor, Tensor] | None = None
    ) -> None:
        """With ``save="replay"``, take what a new culprit's step saw, before any remedy changes it."""
        files, module = self.reporter.files, self.trainer.lightning_module
        if not self._capturer or not files or self.members.ledger.find(incident) or incident.rank != self.ranks.rank:
            return
        size = sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())
        if self.ranks.shards_the_model or records[0].fetches_its_own_batches:
            self.reporter.notice("no replay is saved for a sharded model, or for a step that takes dataloader_iter.")
        elif self.attempt("saving an incident", files.room_for_replay, size) is False:
            self.reporter.notice(f"no replay is saved beyond {MOST_REPLAYS} files or {MOST_REPLAY_BYTES / 1e9:g} GB.")
        else:
            rerun = self.investigator.rerun(records, weights)
            if payload := self.attempt("saving an incident", self._capturer.capture, rerun, self.precision.layers):
                self.reporter.replays[incident.key] = payload

    def add_listener(self, make: Callable[[], Listener]) -> None:
        if listener := self.attempt_together("setting up a logger", make):
            self.members.listeners.append(listener)

    def tell(self, event: Callable[[Listener], None]) -> None:
        for listener in self.members.listeners:
            try:
                event(listener)
            except Exception as error:
                self.reporter.failed(type(listener).__name__, error)

    def mends(self, record: Record, error: BaseException) -> bool:
        """Whether a rescuer has mended the cause of this exception. The batch's state is then back at its start."""
        if not isinstance(error, Exception) or self.investigator.why_no_replay([record]) or self.ranks.size > 1:
            return False
        if not any(rescuer.rescue_exception(self, record, error) for rescuer in self.responder.rescuers):
            return False
        record.rewind()
        return True

    def attempt(self, what: str, work: Callable[..., T], *args: Any) -> T | None:
        """Do some work of our own, whose failure costs a warning and not the run."""
        return self.reporter.attempt(what, work, *args)

    def attempt_together(self, what: str, work: Callable[..., T], *args: Any) -> T | None:
        """For work that holds collectives. A rank that swallowed its failure would leave the others waiting."""
        return work(*args) if self.ranks.size > 1 else self.attempt(what, work, *args)
