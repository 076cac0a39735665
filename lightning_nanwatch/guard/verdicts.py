"""What each stage hands to the next, and what the guard hands back to the loop."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.incident import Incident, NonFiniteError, listed
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.records_csv import Entry
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch

MOST_RETRIES = 3


@dataclass(frozen=True)
class Leeway:
    """What may still be done about an evaluation's batch."""

    retries: int = 0
    """So far."""
    may_go: bool = False
    """Whether the loop has, or may yet get, values from another batch."""
    batches: float = math.inf
    """How many this dataloader gives in this loop."""


@dataclass(frozen=True)
class Fault:
    """What the check saw. It is the same on all ranks, but for the losses and ``weights``."""

    symptom: Symptom
    step: int
    rank: int | None = None
    """The lowest rank that had the symptom, if that says anything."""
    spoiled: frozenset[str] = frozenset()
    """The tensors of the symptom's kind that a replay has to spoil too."""
    bad_gradients: tuple[str, ...] = ()
    is_harmless: bool = False
    """Whether only the loss is non-finite, so that the update would have been a good one."""
    has_gradients: bool = False
    """In that case, whether they are not all zero."""
    may_be_cleaned: bool = False
    """Whether gradients are non-finite, and nothing else that lasts, and no scaler is about to skip them."""
    losses: tuple[float, ...] | None = None
    """The failed update's losses, newest first, if an earlier optimizer had moved weights in the same batch."""
    weights: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The weights that the step saw, if its update was allowed to go on."""
    innocent: frozenset[str] = frozenset()
    """In that case, the parameters that were finite before it."""
    scaler_state: dict[str, Any] | None = None
    """If a loss scaler skips these gradients by itself, its state beforehand."""
    incident: Incident | None = None
    """If it needs no further diagnosis."""
    bad_losses: frozenset[int] = frozenset()
    """The positions of this rank's batches whose loss was not finite."""


@dataclass(frozen=True)
class Verdict:
    """Of the check before an update. Those of one step are merged."""

    fault: Fault | None = None
    drop: bool = False
    """Whether the loop has to keep the update from happening."""
    overflow: Fault | None = None
    """Gradients that the loss scaler is about to skip, which may be routine."""
    is_unwatched: bool = False
    """Something is non-finite, in a run that has no callback to detect or rescue."""

    @property
    def passed(self) -> bool:
        return self.fault is None and self.overflow is None and not self.is_unwatched

    def then(self, later: "Verdict") -> "Verdict":
        unwatched = self.is_unwatched or later.is_unwatched
        return Verdict(self.fault or later.fault, self.drop or later.drop, self.overflow or later.overflow, unwatched)


PASSED = Verdict()


@dataclass(frozen=True)
class Tolerated:
    """A fault that has been seen to do the weights no harm."""

    incident: Incident
    action: str
    bad_gradients: frozenset[str]


@dataclass(frozen=True)
class Undone:
    """What remains of a dropped step."""

    lost_state: frozenset[str] = frozenset()
    """Buffers and other tensors that had never changed before, and so had no copy."""
    lost_weights: frozenset[str] = frozenset()
    """Likewise, parameters that the step wrote before its check."""
    restored_weights: frozenset[str] = frozenset()
    earlier_updates: tuple[str, ...] = ()
    """The optimizers that had stepped before the failure."""

    @property
    def is_whole(self) -> bool:
        return not (self.lost_state or self.lost_weights or self.earlier_updates)

    def __str__(self) -> str:
        left = [f"the earlier update of {listed(self.earlier_updates)} stays"] if self.earlier_updates else []
        if self.lost_weights:
            left.append(f"what the step wrote to {listed(sorted(self.lost_weights), most=3)} could not be put back")
        return "but " + " and ".join(left) if left else "weights untouched"


@dataclass(frozen=True)
class BadSamples:
    """The records that a failed step is owed to, on all ranks together."""

    entries: tuple[Entry, ...]
    """Those that can be named."""
    left_out: int
    size: int
    is_own: bool
    """Whether the failing value is their own. If not they are good samples, on which the model fails."""
    change: Change | None = None
    """The step without them, if that is known to be rid of this fault."""


@dataclass(frozen=True)
class Onset:
    """Of a divergence, or of an outlier's damage."""

    step: int
    calm_step: int
    """The last at which the loss was at its best. A rollback goes at least this far."""
    ceilings: dict[tuple[int, int], float]
    """The rates that are advised, by optimizer and group."""
    rate: float = 0.0
    """The highest at the onset."""
    outlier_norm: float | None = None


@dataclass(frozen=True)
class Failure:
    """This occurrence, diagnosed. The ledger keeps the culprit."""

    incident: Incident
    undone: Undone | None = None
    """``None`` if the step was not dropped."""
    is_damaged: bool = False
    """Whether the model now holds non-finite values that no skip removes."""
    fault: Fault | None = None
    """``None`` if it was found between two steps."""
    records: Sequence[RecordedBatch] = ()
    replay: Replay | None = None
    """``None`` if the step may not be run again."""
    may_retry: bool = False
    is_a_retry: bool = False
    leeway: Leeway = Leeway()
    """For an evaluation's batch."""
    is_data_fault: bool = False
    """Whether the failing value is known to owe nothing to the weights."""
    guilt: BadSamples | None = None
    onset: Onset | None = None
    """If the weights have grown into it."""
    is_cleaned: bool = False
    """Whether the user's own clipping or optimizer has been seen to keep the gradients from the weights."""

    @property
    def is_dropped(self) -> bool:
        return self.undone is not None

    @property
    def is_evaluation(self) -> bool:
        return self.incident.stage != "train"

    @property
    def is_at_lowest_scale(self) -> bool:
        """Whether the gradients overflowed although the loss scale had fallen to 1."""
        return bool(self.fault and self.fault.scaler_state and self.fault.scaler_state["scale"] <= 1)

    @property
    def skipped(self) -> str:
        """The truth about a skip."""
        return f"step skipped, {self.undone}"


@dataclass(frozen=True)
class GoOn:
    was_dropped: bool = False
    was_rolled_back: bool = False
    """If so, the schedulers have been set, and this batch is not theirs to count."""
    after_hooks: Callable[[], None] | None = None
    """To be called after the batch-end hooks, which are given the output of a batch that does not count."""


@dataclass(frozen=True)
class Retry:
    """Take the same step again, for real. It has been undone, and the lasting part of the change is in force."""

    batches: Sequence[tuple[RecordedBatch, MicroBatch | None]]
    """Each batch as it first ran, and what is to run in its place."""


@dataclass(frozen=True)
class Stop:
    error: NonFiniteError | None = None
    """To be raised. Without one, the loop ends cleanly."""
    meanwhile: GoOn = GoOn()
