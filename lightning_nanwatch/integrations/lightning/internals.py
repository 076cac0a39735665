"""Every private name of Lightning that this package reads or calls. ``patch_table.py`` has those it replaces."""

import inspect
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities.core.overrides import is_overridden

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning.flavours import package_of
from lightning_nanwatch.integrations.lightning.patch_table import replace, wrap
from lightning_nanwatch.state.recorded_batch import BatchPosition


def is_control_flow(error: BaseException) -> bool:
    """Whether the exception says nothing about a step's arithmetic."""
    return type(error).__name__ in ("_TunerExitException", "MisconfigurationException", "StopIteration")


def overrides(module: LightningModule, hook: str) -> bool:
    return is_overridden(hook, module, package_of(module).LightningModule)


def overrides_callback_hook(callback: Callback, hook: str) -> bool:
    return hook in vars(callback) or is_overridden(hook, callback, package_of(callback).Callback)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def send_to_parent(trainer: Trainer, make: Callable[[], object]) -> None:
    """In a spawned process, have rank 0's ``make()`` unpickled in the parent when the run has ended."""
    launcher: Any = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        collect = type(launcher).get_extra_results

        def with_ours(trainer: Trainer) -> dict[str, Any]:
            return collect(launcher, trainer) | {"nanwatch": make()}

        # It is called after the session has ended, and so stays on until this process does.
        replace(Patches(), launcher, "launcher.get_extra_results", with_ours)


def load_own_checkpoint(trainer: Trainer, path: str) -> dict[str, Any]:
    """A file that this run wrote or started from, which may hold any hyperparameter."""
    load = trainer.strategy.load_checkpoint
    return load(path, weights_only=False) if "weights_only" in inspect.signature(load).parameters else load(path)


def wrap_logging(
    patches: Patches, trainer: Trainer, listener: Callable[[str, Any], None], *, logs: bool = True
) -> None:
    """Tell ``listener`` the name and value of each ``self.log`` in the running loop, and log it if ``logs``."""
    results = trainer._results
    if results is None:
        return

    def update_metrics(original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
        listener(results._forked_name(results[key], False)[0], value)
        if logs:
            original(key, value, batch_size)

    wrap(patches, results, "results.update_metrics", update_metrics)


class StepSyncs:
    """``self.log(on_step=True, sync_dist=True)`` all-reduces at once. It is put off until an evaluation batch is done
    with, since one rank alone may run that again."""

    def __init__(self, trainer: Trainer) -> None:
        self._results: Any = trainer._results
        self._due: dict[str, tuple[Any, Any]] = {}

    def put_off(self, patches: Patches) -> None:
        def update_metrics(original: Callable[..., None], key: str, value: Any, batch_size: int) -> None:
            result = self._results[key]
            if not _syncs_each_step(result):
                original(key, value, batch_size)
                return
            result.meta.sync.should = False
            try:
                original(key, value, batch_size)
            finally:
                result.meta.sync.should = True
            self._due[key] = result, result._forward_cache

        wrap(patches, self._results, "results.update_metrics", update_metrics)

    def run(self, before: "StepSyncs | None") -> None:
        """A batch that raised before it logged owes the other ranks what the batch ``before`` it did."""
        owed = {key: (result, value * math.nan) for key, (result, value) in before._due.items()} if before else {}
        self._due = owed | self._due
        for result, value in self._due.values():
            synced = result.meta.sync(value.clone())
            if result._forward_cache is value:
                result._forward_cache = synced
                result.value = result.value if result.meta.on_epoch else synced


def _syncs_each_step(result: Any) -> bool:
    return result.is_tensor and result.meta.on_step and result.meta.sync.should


def logged_tables(trainer: Trainer) -> list[dict[Any, Any]]:
    """The dicts that ``self.log`` changes. It rebinds their entries and never writes to a tensor."""
    connector, results = trainer._logger_connector, trainer._results
    tables = [vars(connector), connector._callback_metrics, connector._logged_metrics, connector._progress_bar_metrics]
    if results is not None:
        tables += [results, vars(results), *map(attrgetter("__dict__"), results.values())]
    return tables


def clear_step_values(trainer: Trainer) -> None:
    """Keep the loggers from taking the previous step's values for this step's."""
    for result in (trainer._results or {}).values():
        result._forward_cache = None


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def skips_backward(trainer: Trainer) -> bool:
    """As in the epoch that ``StochasticWeightAveraging`` adds for batch norm."""
    return trainer.fit_loop._skip_backward


def is_finding_a_rate(trainer: Trainer) -> bool:
    return any(type(callback).__name__ == "_LRCallback" for callback in callbacks_of(trainer))


def logged_step(trainer: Trainer) -> int | None:
    """What the last training step has logged as ``"step"``, which Lightning takes for the x axis."""
    results = trainer.fit_loop.epoch_loop._results.values()
    values = [result._forward_cache for result in results if result.meta.name == "step" and result.meta.on_step]
    return None if not values or values[0] is None else int(values[0])


def logging_step(trainer: Trainer) -> int:
    """The x axis of ``self.log``, unless a ``"step"`` is logged."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_logging_step(trainer: Trainer) -> bool:
    """Whether Lightning sends this training batch's values to the loggers."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return trainer._logger_connector.should_update_logs and not (is_automatic and is_accumulating(trainer))


def is_compiled(module: object) -> bool:
    """Whether the Trainer was given ``torch.compile(module)``."""
    return getattr(module, "_compiler_ctx", None) is not None


def is_plain_tensorboard(logger: Any) -> bool:
    """Whether writing past its ``log_metrics`` would lose nothing."""
    kind = type(logger)
    exact = kind.__name__ == "TensorBoardLogger" and kind.__module__.startswith(("lightning", "pytorch_lightning."))
    return exact and not logger._prefix and "log_metrics" not in vars(logger)


def set_hook_name(patches: Patches, module: LightningModule, name: str) -> None:
    """``self.log`` takes its defaults from it, and refuses to work without it."""
    replace(patches, module, "module._current_fx_name", name)


def call_module_hook(module: LightningModule, name: str, *args: Any) -> None:
    with Patches() as patches:
        set_hook_name(patches, module, name)
        getattr(module, name)(*args)


def untoggle(module: LightningModule) -> None:
    """Finish a ``toggle_optimizer`` that an exception cut short."""
    for parameter, required in module._param_requires_grad_state.items():
        parameter.requires_grad = required  # type: ignore[attr-defined]


def allow_early_stop(patches: Patches, trainer: Trainer) -> None:
    """``should_stop`` is ignored until ``min_epochs`` and ``min_steps`` are reached."""
    replace(patches, trainer, "trainer.fit_loop.min_epochs", 0)
    replace(patches, trainer, "trainer.fit_loop.epoch_loop.min_steps", None)


def logged_in_this_loop(trainer: Trainer) -> dict[str, Any]:
    """The epoch's values of the evaluation loop that is ending. ``callback_metrics`` also holds older ones."""
    results: dict[str, Any] = trainer._results or {}
    names = {result.meta.name for result in results.values() if not result.has_reset}
    values = trainer._logger_connector._callback_metrics
    return {name: value for name, value in values.items() if name.partition("/dataloader_idx_")[0] in names}


def logged_metrics(trainer: Trainer) -> dict[str, Any]:
    """The torchmetrics that the running loop has logged as objects, by the names of their values for the epoch."""
    results: Any = trainer._results or {}
    objects = [result for result in results.values() if not result.is_tensor and not result.has_reset]
    return {name: result.value for result in objects for name in results._forked_name(result, False)}


def clip_gradients(trainer: Trainer, optimizer: Any) -> None:
    """As Lightning does before an update, but past our own check."""
    plugin, settings = trainer.precision_plugin, (trainer.gradient_clip_val, trainer.gradient_clip_algorithm)
    type(plugin)._clip_gradients(plugin, trainer.lightning_module, optimizer, *settings)


def session_of(trainer: Trainer) -> Any:
    return vars(trainer).get("_nanwatch")


def loaded_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


def begin_logged_batch(trainer: Trainer, batch: Any, *, is_new: bool) -> None:
    """``self.log`` weighs its values by the size of this batch."""
    if is_new:
        trainer._logger_connector.on_batch_start(batch)
    elif trainer._results is not None:
        trainer._results.batch, trainer._results.batch_size = batch, None


def end_logged_batch(trainer: Trainer) -> None:
    connector = trainer._logger_connector
    type(connector).on_batch_end(connector)


def position_of(trainer: Trainer, stage: str, batch_idx: int, dataloader_idx: int = 0) -> BatchPosition:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    in_the_epoch = batch_idx, dataloader_idx, progress.current.ready, progress.is_last_batch
    return BatchPosition(stage, trainer.global_step, trainer.current_epoch, *in_the_epoch)


def is_last_evaluation_batch(trainer: Trainer) -> bool:
    return bool(trainer._active_loop.batch_progress.is_last_batch)  # type: ignore[union-attr]


def evaluation_batches(trainer: Trainer, dataloader_idx: int) -> float:
    """How many this dataloader gives in the running loop. It is infinite for one without a length."""
    return trainer._active_loop.max_batches[dataloader_idx]  # type: ignore[union-attr,index]


def impose_batch_position(patches: Patches, trainer: Trainer, position: BatchPosition) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    replace(patches, progress.current, "progress.ready", position.batches_ready)
    replace(patches, progress, "progress.is_last_batch", position.is_last_batch)


def impose_position(patches: Patches, trainer: Trainer, position: BatchPosition) -> None:
    """All that a step can read of its own position."""
    impose_batch_position(patches, trainer, position)
    for progress in _step_progresses(trainer):
        replace(patches, progress.total, "progress.completed", position.step)
    for counter in ("processed", "completed"):
        replace(patches, trainer.fit_loop.epoch_progress.current, f"progress.{counter}", position.epoch)
    manual = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.total
    for optimizer in trainer.strategy._lightning_optimizers:
        replace(patches, optimizer, "optimizer._on_before_step", lambda: None)
        replace(patches, optimizer, "optimizer._on_after_step", lambda: _add(manual, 1, ["completed"]))


def uncount_step(trainer: Trainer, first: BatchPosition) -> None:
    """Before a retry, take back what Lightning has counted since the step's first batch."""
    automatic, manual = _step_progresses(trainer)
    is_automatic, counted = trainer.lightning_module.automatic_optimization, trainer.global_step - first.step
    progress = automatic if is_automatic else manual
    for tracker in (progress.total, progress.current):
        _add(tracker, -counted, ["ready", "completed"])
    if is_automatic and not skips_backward(trainer) and first.batch_idx % trainer.accumulate_grad_batches == 0:
        zero_grad = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad
        for tracker in (zero_grad.total, zero_grad.current):
            _add(tracker, -1, ["ready", "started", "completed"])


def finish_manual_step(trainer: Trainer) -> None:
    """One whose closure has raised is still open, in the counters and in the profiler."""
    loop = trainer.fit_loop.epoch_loop.manual_optimization
    if loop.optim_step_progress.current.ready > loop.optim_step_progress.current.completed:
        loop._on_after_step()


def _step_progresses(trainer: Trainer) -> tuple[Any, Any]:
    loop = trainer.fit_loop.epoch_loop
    return loop.automatic_optimization.optim_progress.optimizer.step, loop.manual_optimization.optim_step_progress


def _add(tracker: object, count: int, counters: list[str]) -> None:
    for counter in counters:
        setattr(tracker, counter, getattr(tracker, counter) + count)
