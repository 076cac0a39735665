"""Undo: take back what a dropped step has done, and say what remains."""

from collections.abc import Callable

from lightning_nanwatch.guard.open_step import OpenStep
from lightning_nanwatch.guard.verdicts import Undone
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.mutable_state import MutableStateTracker


def undo(loop: Loop, step: OpenStep, generators: bool) -> Undone:
    """The global random state is not put back here: whether it should be depends on the diagnosis."""
    first = step.records[0].undo_point
    lost_state = first.lost()
    loop.module.zero_grad(set_to_none=True)
    for optimizer in loop.optimizers:
        optimizer.zero_grad(set_to_none=True)
    (step.restart or first).restore(generators=generators)
    if step.was_interrupted:  # what the validation changed in the modules is not this step's to undo
        first.restore_poisoned()
    lost_weights = step.weights.restore(step.updated)
    everyone = loop.ranks.gather((lost_state, lost_weights))
    return Undone(
        frozenset().union(*(state for state, _ in everyone)),
        frozenset().union(*(weights for _, weights in everyone)),
        frozenset(step.weights.copies()),
        tuple(dict.fromkeys(type(optimizer).__name__ for optimizer in step.updated)),
    )


def undo_of_hooks(loop: Loop, survey: MutableStateTracker) -> Callable[[], None]:
    """The batch-end hooks are still given the output of a batch that does not count, and may log or accumulate it."""
    metrics, state = survey.metrics_point(loop.logged_tables()), survey.undo_point([])

    def after_hooks() -> None:
        metrics.restore()
        state.restore_poisoned()

    return after_hooks
