"""Where the guard meets Lightning's validation, test and prediction steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import evaluate
from lightning_nanwatch.guard.evaluation import StepValues
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import EvaluationContext
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.training import hand_to_end_hooks
from lightning_nanwatch.integrations.lightning.watched_values import MetricStates, WatchedValues, epoch_values
from lightning_nanwatch.state.recorded_batch import MicroBatch


class EvaluationAdapter:
    def __init__(
        self, loop: TrainerLoop, guard: Guard, loaders: Loaders, patches: Patches, is_active: Callable[[], bool]
    ) -> None:
        self._loop, self._trainer, self._guard = loop, loop.trainer, guard
        self._loaders, self._is_active = loaders, is_active
        self._hook_patches = patches.enter_context(Patches())
        self._metrics = MetricStates(loop.trainer, loop.ranks, patches)
        self._indices = 0, 0
        self._after_hooks: Callable[[], None] | None = None
        self._with_values: set[int] = set()
        """The dataloaders of which a batch has counted in this loop."""
        self._syncs: dict[int, internals.StepSyncs] = {}
        """Those of each dataloader's last batch."""
        for hook in ("validation_step", "test_step", "predict_step"):
            wrap(patches, self._trainer, f"trainer.strategy.{hook}", partial(self._step, hook))
        wrap(patches, self._trainer, "trainer._logger_connector.on_batch_end", self._batch_end)

    def next_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        self._indices = batch_idx, dataloader_idx

    def loop_ended(self) -> None:
        self._with_values.clear()
        self._syncs.clear()
        self._guard.evaluation.loop_ended(self._stage(), partial(epoch_values, self._trainer), self._metrics.trace)
        self._metrics.forget()

    def _stage(self) -> str:
        return str(self._trainer.state.stage and self._trainer.state.stage.value)

    def _step(self, hook: str, step: Callable[..., Any], batch: Any, *args: Any) -> Any:
        if not self._is_active():
            return step(batch, *args)
        trainer, position = self._trainer, internals.position_of(self._trainer, self._stage(), *self._indices)
        index, context = position.dataloader_idx, EvaluationContext()
        if hook == "validation_step":
            can_leave_out = index in self._with_values or not internals.is_last_evaluation_batch(trainer)
            context = EvaluationContext(can_leave_out, internals.evaluation_batches(trainer, index))
        syncs = internals.StepSyncs(trainer) if trainer.world_size > 1 and hook != "predict_step" else None

        def run(given: Any, patches: Patches) -> tuple[Any, StepValues]:
            watched = WatchedValues(trainer, hook)
            if given is not batch:
                internals.begin_logged_batch(trainer, given, is_new=False)
            if syncs:
                syncs.put_off(patches)
            internals.wrap_logging(patches, trainer, watched.on_logged)
            output = step(self._loop.precision.for_evaluation(patches, hook, given), *args)
            watched.on_returned(output)
            return output, StepValues(watched.kind, watched.tensors, watched.metrics)

        micro_batch = MicroBatch(batch, self._loaders.samples(batch, hook.removesuffix("_step"), index))
        result = evaluate(self._guard, position, micro_batch, args, context, run, internals.is_control_flow)
        if syncs:
            syncs.run(self._syncs.get(index) if result.is_left_out and result.has_raised else None)
            self._syncs[index] = syncs
        if result.is_left_out:
            self._after_hooks = self._guard.leave_out()
            hand_to_end_hooks(self._hook_patches, trainer, "on_validation_batch_end", batch, self._guard.reporter)
            return None
        self._with_values.add(index)
        if hook == "validation_step" and result.batch is not batch:
            hand_to_end_hooks(self._hook_patches, trainer, "on_validation_batch_end", result.batch, None)
        return result.output

    def _batch_end(self, batch_end: Callable[[], None]) -> None:
        if not self._trainer.training:
            self._hook_patches.close()
            after_hooks, self._after_hooks = self._after_hooks, None
            if after_hooks is not None:
                self._guard.reporter.attempt("undoing a step", after_hooks)
                internals.clear_step_values(self._trainer)
        batch_end()
