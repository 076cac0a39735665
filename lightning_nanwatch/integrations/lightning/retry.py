"""Take an optimizer step again, for real, within the Lightning batch that ended it."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.verdicts import GoOn, Retry, Stop
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch
from lightning_nanwatch.state.undo_point import UndoPoint


class _Ran(Protocol):
    @property
    def batch(self) -> Any: ...

    @property
    def output(self) -> Any: ...

    @property
    def outcome(self) -> GoOn | Retry | Stop: ...


R = TypeVar("R", bound=_Ran)


def rates_point(loop: Loop) -> UndoPoint:
    """A step may step its schedulers or set a rate by hand, and its retry would then do so a second time."""
    schedulers = list(loop.schedulers)
    for scheduler in schedulers:
        lists = [value for value in vars(scheduler).values() if isinstance(value, list | tuple)]
        schedulers += [each for value in lists for each in value[:8] if hasattr(each, "last_epoch")]
    groups = [group for optimizer in loop.optimizers for group in optimizer.param_groups]
    tables = [*(vars(scheduler) for scheduler in schedulers), *groups]
    point = UndoPoint(tables, lambda name, tensor: True)
    # Schedulers write a tensor rate in place.
    tensors = {id(value): value for group in groups for value in group.values() if isinstance(value, Tensor)}
    for identity, tensor in tensors.items():
        point.add(str(identity), tensor)
    point.seal()
    return point


def _restore_rates(trainer: Trainer, rates: UndoPoint) -> None:
    """An eps that was raised during the step stays raised."""
    eps = [
        (group, group["eps"]) for optimizer in trainer.optimizers for group in optimizer.param_groups if "eps" in group
    ]
    rates.restore()
    for group, value in eps:
        group["eps"] = value


def take_again(
    trainer: Trainer,
    retry: Retry,
    run: Callable[[BatchPosition, MicroBatch, tuple[Any, ...]], R],
    rates: UndoPoint | None,
) -> R:
    """Returns how the last batch ran.

    Between two batches the module's own hooks run again, since what they did has been undone. Callbacks hear only of
    the backward passes and the update.
    """
    internals.uncount_step(trainer, retry.batches[0][0].position)
    if rates is not None:
        _restore_rates(trainer, rates)
    for position, (record, portion) in enumerate(retry.batches):
        assert portion is not None
        with Patches() as patches:
            internals.impose_batch_position(patches, trainer, record.position)
            internals.begin_logged_batch(trainer, portion.batch, is_new=position > 0)
            if position:
                _hook(trainer, "on_train_batch_start", portion.batch, record.position.batch_idx)
            ran = run(record.position, portion, record.args)
            if position == len(retry.batches) - 1 or not isinstance(ran.outcome, GoOn) or ran.outcome.was_dropped:
                break
            if ran.outcome.after_hooks is None:
                _hook(trainer, "on_train_batch_end", ran.output, ran.batch, record.position.batch_idx)
                internals.end_logged_batch(trainer)
    return ran


def _hook(trainer: Trainer, name: str, *args: Any) -> None:
    with Patches() as patches:
        internals.set_hook_name(patches, trainer.lightning_module, name)
        getattr(trainer.lightning_module, name)(*args)
