"""Where the guard meets Lightning's validation, test and prediction steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.verdicts import MOST_RETRIES, GoOn, Leeway, Retry
from lightning_nanwatch.integrations.lightning import end_hooks, internals
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.metric_computes import MetricComputes
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.watched import WatchedValues, is_watched, monitored_names
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.upcast import widened
from lightning_nanwatch.state.recorded_batch import MicroBatch


class Evaluation:
    def __init__(
        self, loop: TrainerLoop, guard: Guard, loaders: Loaders, patches: Patches, is_active: Callable[[], bool]
    ) -> None:
        self.position = 0, 0
        """The running batch's index, and its dataloader's."""
        self._loop, self._trainer, self._guard = loop, loop.trainer, guard
        self._loaders, self._is_active = loaders, is_active
        self._hook_patches = patches.enter_context(Patches())
        self._computes = MetricComputes(loop, patches)
        self._after_hooks: Callable[[], None] | None = None
        self._with_values: set[int] = set()
        """The dataloaders of which a batch has counted in this loop."""
        self._syncs: dict[int, internals.StepSyncs] = {}
        """Those of each dataloader's last batch."""
        for hook in ("validation_step", "test_step", "predict_step"):
            wrap(patches, self._trainer, f"trainer.strategy.{hook}", functools.partial(self._step, hook))
        wrap(patches, self._trainer, "trainer._logger_connector.on_batch_end", self._batch_end)

    def loop_ended(self) -> None:
        self._with_values.clear()
        self._syncs.clear()
        self._guard.evaluation.loop_ended(self._stage(), self._values_of_the_epoch, self._computes.birth_of)
        self._computes.forget()

    def _stage(self) -> str:
        return str(self._trainer.state.stage and self._trainer.state.stage.value)

    def _values_of_the_epoch(self) -> list[tuple[str, Tensor]]:
        monitored, logged = monitored_names(self._trainer), internals.logged_in_this_loop(self._trainer).items()
        return [(name, value) for name, value in logged if isinstance(value, Tensor) and is_watched(name, monitored)]

    def _step(self, hook: str, step: Callable[..., Any], batch: Any, *rest: Any) -> Any:
        if not self._is_active():
            return step(batch, *rest)
        trainer, place = self._trainer, internals.place_of(self._trainer, self._stage(), *self.position)
        portion = MicroBatch(batch, self._loaders.contents(batch, hook.removesuffix("_step"), place.dataloader_idx))
        may_go = hook == "validation_step" and (
            place.dataloader_idx in self._with_values or not internals.is_last_evaluation_batch(trainer)
        )
        batches = internals.evaluation_batches(trainer, place.dataloader_idx) if hook == "validation_step" else math.inf
        syncs = internals.StepSyncs(trainer) if trainer.world_size > 1 and hook != "predict_step" else None
        has_raised = False
        for retries in range(MOST_RETRIES + 1):
            watched, leeway = WatchedValues(trainer, hook), Leeway(retries, may_go, batches)
            outcome: GoOn | Retry | None
            try:
                with Patches() as patches:
                    record = self._guard.begin_evaluation(place, portion, rest, patches)
                    if syncs:
                        syncs.put_off(patches)
                    output = step(self._prepared(patches, hook, portion.batch, watched), *rest)
            except Exception as error:
                is_ours, has_raised = not internals.is_control_flow(error), True
                outcome = self._guard.evaluation.raised(record, error, leeway) if is_ours else None
                if outcome is None:
                    raise
            else:
                watched.on_returned(output)
                outcome = self._guard.evaluation.end(record, watched.collected(), leeway)
            if isinstance(outcome, GoOn):
                break
            ((_, other),) = outcome.batches
            if other is None:
                self._sync(syncs, place.dataloader_idx, has_raised=has_raised)
                self._after_hooks = self._guard.leave_out()
                end_hooks.hand_over(self._hook_patches, trainer, "on_validation_batch_end", batch, self._guard.reporter)
                return None
            portion = other
            internals.begin_logged_batch(trainer, portion.batch, is_new=False)
        self._sync(syncs, place.dataloader_idx, has_raised=False)
        self._with_values.add(place.dataloader_idx)
        if hook == "validation_step" and portion.batch is not batch:
            end_hooks.hand_over(self._hook_patches, trainer, "on_validation_batch_end", portion.batch, None)
        return output

    def _sync(self, syncs: internals.StepSyncs | None, dataloader_idx: int, *, has_raised: bool) -> None:
        if syncs:
            syncs.run(self._syncs.get(dataloader_idx) if has_raised else None)
            self._syncs[dataloader_idx] = syncs

    def _prepared(self, patches: Patches, hook: str, batch: Any, watched: WatchedValues) -> Any:
        precision = self._loop.precision
        internals.wrap_logging(patches, self._trainer, watched.on_logged)
        if precision.evaluation is None:
            return batch
        precision.impose(patches, precision.evaluation, hook)
        if not precision.has_half_weights:
            return batch
        patches.enter_context(upcast.stand_in_parameters(self._loop.module, widened))
        return copy_nested(batch, widened)

    def _batch_end(self, batch_end: Callable[[], None]) -> None:
        if not self._trainer.training:
            self._hook_patches.close()
            after_hooks, self._after_hooks = self._after_hooks, None
            if after_hooks is not None:
                self._guard.reporter.attempt("undoing a step", after_hooks)
                internals.clear_step_values(self._trainer)
        batch_end()
