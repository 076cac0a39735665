"""One call of a Trainer's ``train``, or one evaluation outside it."""

import math
from collections.abc import Callable, Sequence, Sized
from typing import Any

from torch import nn

from lightning_nanwatch.base.loop_terms import HUGGING_FACE
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.hosted_run import HostedRun
from lightning_nanwatch.integrations.huggingface import internals
from lightning_nanwatch.integrations.huggingface.batches import LoaderSamples, TrainingBatches
from lightning_nanwatch.integrations.huggingface.checkpoints import stored_state
from lightning_nanwatch.integrations.huggingface.loggers import HfSink, LoggedLoss
from lightning_nanwatch.integrations.huggingface.loop import HfLoop
from lightning_nanwatch.integrations.huggingface.patch_table import wrap
from lightning_nanwatch.integrations.huggingface.training import HfAdapter
from lightning_nanwatch.integrations.plain.evaluation import Evaluation
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import MicroBatch


class HfRun(HostedRun):
    loop: HfLoop

    def __init__(self, trainer: Any, model: nn.Module, callbacks: Sequence[Any], stage: str, run_id: str) -> None:
        self._trainer, self._sink = trainer, HfSink(trainer)
        loop = HfLoop(trainer, model, self.state_dict, fits=stage == "fit")
        super().__init__(loop, Reporter(self._sink, HUGGING_FACE), run_id)
        self._adapter: HfAdapter | None = None
        self.enter(callbacks, stage)

    def resume_from(self, folder: str) -> None:
        """The Trainer has loaded this checkpoint."""
        self.loop.checkpoints.remember(folder)
        if (state := stored_state(folder)) is None:
            return
        dtypes = [param.dtype for param in self.loop.module.parameters()]
        self.load_state_dict(state)
        if dtypes != [param.dtype for param in self.loop.module.parameters()]:  # they were rounded to 16 bits
            internals.load_weights_and_optimizer(self._trainer, folder)

    def begin_training(self, loader: Any, logged_loss: LoggedLoss) -> None:
        loop, patches, guard = self.loop, self._patches, self._start_guard(self._trainer.args.output_dir)
        batches = TrainingBatches(loop, guard, loader, patches, self.options.id_key)
        self._adapter = HfAdapter(loop, guard, batches, logged_loss, patches)
        loop.checkpoints.protect(patches, guard, lambda: self.catch_up(thorough=True))
        wrap(patches, self._trainer, "trainer._maybe_log_save_evaluate", self._after_step)

    def catch_up(self, *, thorough: bool, is_the_end: bool = False) -> None:
        """On all ranks. A callback may have cut a step short."""
        if self._adapter is not None and self._guard is not None and self._guard.step is None:
            self._adapter.driver.catch_up(thorough=thorough, is_the_end=is_the_end)
            self._lower_state_dicts()

    def evaluate(self, stage: str, loader: Any, run_loop: Callable[[], Any]) -> Any:
        trainer = self._trainer
        guard = self._guard or self._start_guard(trainer.args.output_dir, fits=False)
        self.catch_up(thorough=False)
        evaluation = Evaluation(self.loop, guard, stage, int(trainer.state.epoch or 0), _length(loader))
        with Patches() as patches:
            samples = LoaderSamples(loader, patches, self.options.id_key, self.reporter, trainer.args.eval_batch_size)

            def step(predict: Callable[..., Any], model: Any, inputs: Any, loss_only: bool, **options: Any) -> Any:
                undo_metrics = internals.save_metrics(trainer)

                def once(batch: Any) -> Any:
                    undo_metrics()
                    return predict(model, batch, loss_only, **options)

                # The Trainer joins the results with other ranks', or with the inputs, row by row.
                keeps_rows = not loss_only and (self.loop.ranks.has_peers or trainer.args.include_for_metrics)
                return evaluation.run(once, MicroBatch(inputs, None if keeps_rows else samples.of(inputs)))

            wrap(patches, trainer, "trainer.prediction_step", step)
            output = run_loop()
        evaluation.end()
        return output

    def _after_step(self, log_save_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """It also follows an epoch."""
        guard, steps = self._guard, self._trainer.state.global_step
        assert guard is not None
        assert self._adapter is not None
        if steps > self._sink.step:
            if self._adapter.driver.outcome.was_rolled_back:
                self._lower_state_dicts()
            if self.reporter.is_logged(None):
                guard.log_counters()
            self.reporter.flush()
            self._sink.step = steps
        log_save_evaluate(*args, **kwargs)


def _length(loader: Any) -> float:
    try:
        return len(loader) if isinstance(loader, Sized) else math.inf
    except TypeError:  # its dataset has none
        return math.inf
