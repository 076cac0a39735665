"""Follow a Trainer through its calls of ``train``, ``evaluate`` and ``predict``, with one run for each."""

import uuid
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.huggingface import refusals
from lightning_nanwatch.integrations.huggingface.loggers import LoggedLoss
from lightning_nanwatch.integrations.huggingface.patch_table import wrap
from lightning_nanwatch.integrations.huggingface.run import HfRun
from lightning_nanwatch.reporting.ledger import Ledger

_WATCHED: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Session:
    def __init__(self, trainer: Any, callbacks: Sequence[Any]) -> None:
        refusals.check(trainer)
        if trainer in _WATCHED:
            raise ValueError("This Trainer is watched already. Call watch_hf_trainer once.")
        _WATCHED.add(trainer)
        self._trainer, self._callbacks = trainer, callbacks
        self._run_id = uuid.uuid4().hex
        self._run: HfRun | None = None
        self._ledger, self._logged_loss = Ledger(), LoggedLoss()
        for_good = Patches()
        wrap(for_good, trainer, "trainer.train", self._train)
        wrap(for_good, trainer, "trainer.evaluation_loop", self._evaluation_loop)

    @property
    def ledger(self) -> Ledger:
        return self._ledger if self._run is None else self._run.options.ledger

    def _begin(self, model: nn.Module, stage: str) -> HfRun:
        if self._run is not None:
            self._run.close()
            # Not sooner: a model with float32 layers among 16-bit ones runs only with these patches.
            self._run.loop.precision.close()
            if stage == "fit" and self._trainer.model_init is not None:  # another model, as in a search
                self._run_id = uuid.uuid4().hex
        self._run = HfRun(self._trainer, model, self._callbacks, stage, self._run_id)
        return self._run

    def _train(self, train: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        trainer, self._logged_loss = self._trainer, LoggedLoss()
        refusals.check(trainer)
        with Patches() as patches:
            wrap(patches, trainer, "trainer._prepare_for_training", self._prepare_for_training)
            wrap(patches, trainer, "trainer._finalize_training", self._finalize_training)
            wrap(patches, trainer, "trainer.log", self._logged_loss.log)
            try:
                return train(*args, **kwargs)
            except BaseException as error:
                if self._run is not None:
                    self._run.close(error)
                raise

    def _prepare_for_training(self, prepare: Callable[..., Any], steps: int, loader: Any, folder: Any) -> Any:
        model, loader = prepare(steps, loader, folder)
        run = self._begin(model, "fit")
        if folder is not None:
            run.resume_from(str(folder))
        run.begin_training(loader, self._logged_loss)
        return model, loader

    def _finalize_training(self, finalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self._run is not None
        self._run.catch_up(thorough=True, is_the_end=True)
        self._run.close()
        output = finalize(*args, **kwargs)
        return output._replace(training_loss=output.metrics.get("train_loss", output.training_loss))

    def _evaluation_loop(
        self, loop: Callable[..., Any], dataloader: Any, description: str, *args: Any, **kwargs: Any
    ) -> Any:
        stage = "predict" if description == "Prediction" else "validate"
        run_loop = partial(loop, dataloader, description, *args, **kwargs)
        if self._run is not None and not self._run.is_closed:
            return self._run.evaluate(stage, dataloader, run_loop)
        run = self._begin(self._trainer.model, stage)
        try:
            output = run.evaluate(stage, dataloader, run_loop)
        except BaseException as error:
            run.close(error)
            raise
        run.close()
        return output
