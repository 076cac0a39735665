"""The batches that make up one optimizer step, and what has happened to them so far."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.guard.verdicts import PASSED, Tolerated, Verdict
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.state.early_writes import WeightsBefore
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.undo_point import UndoPoint


@dataclass
class OpenStep:
    """The recorder and the guard write to it. The other stages read it, and return what they find."""

    is_surveyed: bool
    """Whether this is one of the sampled steps, on which the model and its weights are looked over."""
    weights: WeightsBefore
    retries: int = 0
    records: list[RecordedBatch] = field(default_factory=list)
    restart: UndoPoint | None = None
    """Where an undo goes back to: the first batch, or the first after a validation run within the step."""
    losses: list[tuple[int, Tensor]] = field(default_factory=list)
    """Those that have not been checked yet, each with the position of its batch."""
    had_backward: bool = False
    """In the current batch."""
    is_checked: bool = False
    """Whether an update has been checked since the last backward pass."""
    updated: list[Optimizer] = field(default_factory=list)
    raised: Incident | None = None
    """Why a batch raised on this rank, if the step went on without it."""
    let_go: Exception | None = None
    """An exception that has been looked at, and is on its way out."""
    tolerated: list[Tolerated] = field(default_factory=list)
    """The known faults with which its updates have been applied all the same."""
    dropped: tuple[Optimizer, dict[Tensor, Tensor]] | None = None
    """The optimizer whose update was dropped, with its gradients, if it is to be tried with them."""
    verdict: Verdict = PASSED
    checks: int = 0
    without_momentum: list[dict[str, Any]] = field(default_factory=list)
    """States of fused SGD that are to have no momentum after an update that the scaler skips."""

    @property
    def was_interrupted(self) -> bool:
        """By a validation run."""
        return self.restart is not self.records[0].undo_point
