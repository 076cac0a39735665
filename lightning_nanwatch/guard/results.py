"""What each stage hands to the next, and what the guard hands back to the step driver."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.incident import Incident, NonFiniteError, listed
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch

MAX_RETRIES = 3
GroupKey = tuple[int, int]
"""The position of an optimizer, and that of one of its parameter groups."""
LearningRates = dict[GroupKey, float]


@dataclass(frozen=True)
class Update:
    """What the step's one check has read, just before an optimizer's update and before the loop's own clipping."""

    optimizer: Optimizer
    index: int
    """The optimizer's position among the loop's."""
    position: BatchPosition
    loss: float | None
    """The sum of the unscaled losses that were backpropagated for it."""
    norm: float
    """The 2-norm of its gradients, unscaled."""
    finite: bool
    """Whether the loss and the norm are."""
    loss_scale: float | None = None
    still_scaled_by: float = 1.0
    """What ``.grad`` has to be divided by: a fused optimizer unscales by itself."""
    has_gradients: bool = True
    """False if an engine keeps the gradients and the update to itself."""
    parameter_norms: Mapping[str, float] = field(default_factory=dict)
    """In that case, the 2-norms by parameter, if a plugin wanted them."""
    buffer_norm: float = 0.0
    """The 2-norm of the buffers that a step may change, after its forward passes."""


@dataclass(frozen=True)
class Fault:
    """What the check saw. It is the same on all ranks, but for the losses and ``weights``."""

    symptom: Symptom
    step: int
    rank: int | None = None
    """The lowest rank that had the symptom, if that says anything."""
    non_finite: frozenset[str] = frozenset()
    """The tensors of the symptom's kind, which have to be non-finite in a replay too."""
    bad_gradients: tuple[str, ...] = ()
    bad_losses: frozenset[int] = frozenset()
    """The positions of this rank's micro-batches whose loss was not finite."""
    is_harmless: bool = False
    """Whether only the loss is non-finite, so that the update would have been a good one."""
    has_gradients: bool = False
    """In that case, whether they are not all zero."""
    may_be_cleaned: bool = False
    """Whether gradients are non-finite, and nothing else that lasts, and no GradScaler is about to skip them."""
    is_cleaned: bool = False
    """Whether the user's own clipping or optimizer has been seen to keep them from the weights."""
    losses: tuple[float, ...] | None = None
    """The failed update's losses, newest first, if an earlier optimizer had moved weights in the same batch."""
    weights: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The weights that the step saw, if its update was allowed to go on."""
    finite_before: frozenset[str] = frozenset()
    """If those could not be kept, the parameters that were finite before the update."""
    scaler_state: dict[str, Any] | None = None
    """If a GradScaler skips these gradients by itself, its state beforehand."""
    incident: Incident | None = None
    """If it needs no further diagnosis."""


@dataclass(frozen=True)
class Verdict:
    """Of the check before an update. Those of one step are merged."""

    fault: Fault | None = None
    drop: bool = False
    """Whether the loop has to keep the update from happening."""
    overflow: Fault | None = None
    """Gradients that the GradScaler is about to skip, which may be routine."""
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
class UndoResult:
    """What remains of a dropped step."""

    lost_state: frozenset[str] = frozenset()
    """Buffers and other tensors that had never changed before, and so had no copy."""
    lost_weights: frozenset[str] = frozenset()
    """Likewise, parameters that the step wrote before its check."""
    restored_weights: frozenset[str] = frozenset()
    earlier_updates: tuple[str, ...] = ()
    """The optimizers that had stepped before the failure."""

    @property
    def is_complete(self) -> bool:
        return not (self.lost_state or self.lost_weights or self.earlier_updates)

    def __str__(self) -> str:
        left = [f"the earlier update of {listed(self.earlier_updates)} stays"] if self.earlier_updates else []
        if self.lost_weights:
            left.append(f"what the step wrote to {listed(sorted(self.lost_weights), most=3)} could not be put back")
        return "but " + " and ".join(left) if left else "weights untouched"


@dataclass(frozen=True)
class BadSamples:
    """The samples that a step fails on, on all ranks together."""

    named: tuple[BadSample, ...]
    left_out: int
    size: int
    is_own: bool
    """Whether the failing value is their own. If not they are good samples, on which the model fails."""
    change: Change | None = None
    """The step without them, if that is known to be rid of this fault."""
    positions: tuple[SamplePosition, ...] = ()


@dataclass(frozen=True)
class Onset:
    """Of a divergence, or of an outlier's damage."""

    step: int
    best_step: int
    """The last at which the loss was at its best. A rollback goes at least this far."""
    lr_caps: LearningRates
    """The learning rates that are advised."""
    lr: float = 0.0
    """The highest at the onset."""
    outlier_norm: float | None = None
    high_loss: float = -math.inf
    """The run has not come back while its loss is above this."""
    is_lost: bool = True
    """If not, it may yet come back by itself."""


@dataclass(frozen=True)
class EvaluationContext:
    """What may still be done about an evaluation's batch."""

    can_leave_out: bool = False
    """Whether the loop has, or may yet get, values from another batch."""
    batches: float = math.inf
    """How many this dataloader gives in this loop."""
    retries: int = 0


class Priority(IntEnum):
    """The order in which policies get their turn."""

    DIVERGENCE = 1  # in float16 it fails in 16 bits only at first, and a wider dtype would just let it go further
    PRECISION = 2
    ROLLBACK = 3
    REPAIR = 4
    FILTER = 5
    SKIP = 6
    IMPLICIT_SKIP = 7  # for a callback that is used without a StepSkipper


@dataclass(frozen=True)
class Plan:
    outcome: str
    action: str
    change: Change | None = None
    """It is tried in a replay, if there can be one. The plan is passed over unless the step is finite with it."""
    is_confirmed: bool = False
    """Whether that has been done already."""
    apply: Callable[[], str | None] | None = None
    """Called once the plan is chosen, for what the change does not cover. It may return a remark.

    It checks its own effect, and raises ``NoEffect`` on all ranks if there is none. The next plan then has its turn.
    """
    retries: bool = False
    """Whether the step is taken again, under the change."""
    removes_cause: bool = False
    """If so, earlier failures no longer count."""
    tolerates: str = ""
    """If later steps with the same symptoms do no harm, and are to be applied: what to say of them."""
    gives_up: bool = False
    may_go_on: str = ""
    """For a plan that ``gives_up`` only to call on the other policies: what to say if none has anything to offer."""

    def adding(self, remark: str | None) -> "Plan":
        return replace(self, action=f"{self.action}; {remark}") if remark else self


@dataclass(frozen=True)
class Decline:
    """A policy that has nothing to offer can still amend the plan that is left."""

    skip_plan: Plan


@dataclass(frozen=True)
class Failure:
    """One occurrence, diagnosed. The ledger keeps the culprit."""

    incident: Incident
    fault: Fault | None = None
    """``None`` if no check saw it: it was found between two steps, or is yet to come."""
    batches: Sequence[RecordedBatch] = ()
    replay: Replay | None = None
    """``None`` if the step may not be run again."""
    undone: UndoResult | None = None
    """``None`` if the step was not dropped."""
    is_damaged: bool = False
    """Whether the model now holds non-finite values that no skip removes."""
    may_retry: bool = False
    is_a_retry: bool = False
    evaluation: EvaluationContext = EvaluationContext()
    is_data_fault: bool = False
    """Whether the failing value is known not to depend on the weights."""
    awaits_repair: bool = False
    """Whether a stable form is confirmed, and will be used if the fault recurs. No other remedy need be sought."""
    bad_samples: BadSamples | None = None
    redraw: Change | None = None
    """The step with other random numbers, if that is rid of this fault."""
    onset: Onset | None = None
    """If it comes of a divergence."""
    default_plan: Plan | None = None
    """For a step that is finite: what is done if no policy has a plan. Any other failure then ends the run."""
    ask_only: Collection[Priority] | None = None
    """If not every policy has a say in it."""

    @property
    def is_dropped(self) -> bool:
        return self.undone is not None

    @property
    def is_evaluation(self) -> bool:
        return self.incident.stage != "train"

    @property
    def skipped(self) -> str:
        """The truth about a skip."""
        return f"step skipped, {self.undone}"


@dataclass(frozen=True)
class Continue:
    was_dropped: bool = False
    was_rolled_back: bool = False
    """If so, the schedulers have been set, and this batch is not theirs to count."""
    after_hooks: Callable[[], None] | None = None
    """To be called after the batch-end hooks, which are given the output of a batch that does not count."""


CONTINUE = Continue()


@dataclass(frozen=True)
class Retry:
    """Take the same step again, for real. It has been undone, and the lasting part of the change is in force."""

    batches: Sequence[tuple[RecordedBatch, MicroBatch | None]]
    """Each micro-batch as it first ran, and what is to run in its place. Only an evaluation may leave one out."""


@dataclass(frozen=True)
class Stop:
    error: NonFiniteError | None = None
    """To be raised. Without one, the loop ends cleanly."""
    meanwhile: Continue = CONTINUE


def with_notes(incident: Incident, *notes: str) -> Incident:
    return replace(incident, notes=(*incident.notes, *notes))


def as_outlier(blank: Incident, cause: str) -> Incident:
    advice = "repair or remove this sample: a sentinel for a missing value, or a wrong unit, looks like this"
    return replace(blank, phase="input", kind="outlier", cause=cause, advice=advice, onset=blank.step)
