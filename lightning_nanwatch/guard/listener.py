"""How monitors and remedies hear of a step."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.state.recorded_batch import BatchPosition, RecordedBatch


@dataclass(frozen=True)
class Update:
    """What the step's one check has read, just before an optimizer's update and before the loop's own clipping."""

    optimizer: Optimizer
    index: int
    """The optimizer's position among the loop's."""
    place: BatchPosition
    loss: float | None
    """The sum of the unscaled losses that were backpropagated for it."""
    norm: float
    """The 2-norm of its gradients, unscaled."""
    loss_scale: float | None = None
    still_scaled_by: float = 1.0
    """What ``.grad`` has to be divided by: a fused optimizer unscales by itself."""
    has_gradients: bool = True
    """False if an engine keeps the gradients and the update to itself."""
    parameter_norms: Mapping[str, float] = field(default_factory=dict)
    """In that case, the 2-norms by parameter, if a listener wanted them."""

    finite: bool = True
    """Whether the loss and the norm are."""


class Listener:
    """Override what you need. An exception in any of these costs one warning, and not the run."""

    ignores: Collection[str] = ()
    """Methods that are overridden, but that this instance need not have called."""

    def idle_for(self, number: int) -> float:
        """For how many training batches from this one on it need hear nothing. ``number`` is that of the ``Record``.

        It is asked again then. A failure or an evaluation ends the pause at once, also in the middle of a step.
        """
        return 0

    def before_step(self, record: RecordedBatch) -> None:
        """The first batch of a training step is about to run. A retry is the same step."""

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        """A batch of any stage is about to run. ``patches`` come off as soon as it has, before any replay."""

    def after_backward(self) -> None:
        """The gradients are still scaled, and no hook of the user's has seen them."""

    def wants_norms(self) -> bool:
        """Whether this step's ``Update`` is to have ``parameter_norms``."""
        return False

    def before_update(self, update: Update) -> None:
        """Also called for an update that is about to be skipped."""

    def dropped(self) -> None:
        """A finite update is not applied after all, since a remedy has objected to it."""

    def after_update(self, update: Update) -> None:
        """The optimizer has applied finite gradients."""

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        """The last batch of a training step has run. No scheduler has stepped, and no batch-end hook has run."""

    def caught_up(self) -> None:
        """Between two steps, on all ranks, before an evaluation, a checkpoint or the end of training."""

    def evaluation_ended(self, stage: str) -> None:
        """A validation, test or prediction loop has ended, on all ranks."""

    def training_ended(self) -> None:
        """Also after an exception, so this must hold no collective."""
