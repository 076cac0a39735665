"""Undo: take back what a dropped step has done, say what remains, and go back to its start for a retry."""

from collections.abc import Callable, Sequence

from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Retry, UndoResult
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.upcast import widened
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch


def undo(loop: Loop, step: OpenStep) -> UndoResult:
    """The global random state is not put back here: whether it should be depends on the diagnosis."""
    first = step.batches[0].undo_point
    lost_state = first.lost()
    loop.module.zero_grad(set_to_none=True)
    for optimizer in loop.optimizers:
        optimizer.zero_grad(set_to_none=True)
    # A fault may hang on what a module's generator draws, and must not be drawn again for ever.
    (step.restart or first).restore(generators=not step.follows_a_drop)
    if step.was_interrupted:  # what the validation changed in the modules is not this step's to undo
        first.restore_non_finite()
    states, weights = zip(*loop.ranks.gather((lost_state, step.weights.restore(step.updated))), strict=True)
    updated = tuple(dict.fromkeys(type(optimizer).__name__ for optimizer in step.updated))
    return UndoResult(
        frozenset().union(*states), frozenset().union(*weights), frozenset(step.weights.copies()), updated
    )


def undo_of_hooks(loop: Loop, tracker: MutableStateTracker) -> Callable[[], None]:
    """The batch-end hooks are still given the output of a batch that does not count, and may log or accumulate it."""
    metrics, state = tracker.metrics_point(loop.logged_tables()), tracker.undo_point([])

    def after_hooks() -> None:
        metrics.restore()
        state.restore_non_finite()

    return after_hooks


def rewind(batches: Sequence[RecordedBatch], change: Change | None = None) -> Retry:
    batches[0].rewind()
    others = change and change.micro_batches or {}
    return Retry([(batch, others[at] if at in others else batch.again()) for at, batch in enumerate(batches)])


def rewind_with_master_weights(batches: Sequence[RecordedBatch]) -> Retry:
    """The step was undone before the model was cast to float32. To rewind it now would bring 16-bit tensors back."""
    batches[0].randomness.restore()
    return Retry([(batch, batch.again(widened)) for batch in batches])
