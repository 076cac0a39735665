"""What is kept of a batch, so that it can be undone and run again."""

import dataclasses
import socket
from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.randomness import Randomness
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.state.batch_copies import BatchCopy
from lightning_nanwatch.state.undo_point import UndoPoint


@dataclass(frozen=True)
class Place:
    """Where in the run a batch stands. It is all that outlives the batch's step."""

    stage: str
    """``"train"``, ``"validate"``, ``"test"``, ``"predict"`` or ``"sanity_check"``."""
    step: int
    epoch: int = 0
    batch_idx: int = 0
    dataloader_idx: int = 0
    batches_ready: int = 0
    """How many training batches of this epoch have begun."""
    is_last_batch: bool = False
    """Of the training epoch."""

    def blank_incident(self, ranks: Ranks, symptom: object, step: int | None = None) -> Incident:
        return Incident(
            step=self.step if step is None else step,
            stage=self.stage,
            rank=ranks.rank,
            ranks=ranks.world_size,
            epoch=self.epoch,
            batch_idx=self.batch_idx,
            dataloader_idx=self.dataloader_idx,
            host=socket.gethostname(),
            device=str(ranks.device),
            symptom=str(symptom),
        )


@dataclass(frozen=True)
class Portion:
    """A batch as it goes into a step."""

    batch: Any
    contents: Any = None
    """Which of the dataset's records it holds."""
    weightless: bool = False
    """Whether it only stands in for one that had nothing left: its loss counts zero, and all else is undone."""


@dataclass(frozen=True)
class Record:
    place: Place
    copy: BatchCopy
    rest: tuple[Any, ...]
    """The step's arguments after the batch."""
    randomness: Randomness
    state: UndoPoint
    grad_enabled: bool = True
    inference_mode: bool = False
    contents: Any = None
    weightless: bool = False
    obstacle: str | None = None
    """Why it cannot be run again."""
    batch_id: int | None = None
    """The ``id`` of the batch itself, to which ``state`` may refer."""
    number: int = 0
    """How many training steps this run had begun before the batch's own."""
    outside: UndoPoint | None = None
    """Of the objects outside the model that steps change. They go back for a replay or a retry, but not for a skip."""

    def on_the_host(self) -> "Record":
        """The same, with its batch off the accelerator until it is run again."""
        moved = dataclasses.replace(self, copy=self.copy.on_the_host())
        moved.let_go_of_the_batch()
        moved.state.let_go(id(self.copy.kept), moved.copy.kept)
        return moved

    def let_go_of_the_batch(self) -> None:
        """Once it has run, its copy does as well."""
        if self.batch_id is not None and self.copy.kept is not None:
            self.state.let_go(self.batch_id, self.copy.kept)

    def rewind(self) -> None:
        self.state.restore()
        if self.outside is not None:
            self.outside.restore()
        self.randomness.restore()
