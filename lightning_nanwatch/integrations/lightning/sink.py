"""A Trainer's loggers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.loggers import Loggers
from lightning_nanwatch.reporting.reporter import Reporter


class TrainerSink(Loggers):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(lambda: trainer.loggers)
        self._trainer = trainer
        self._logged_step: int | None = None

    @property
    def step(self) -> int:
        return internals.logging_step(self._trainer)

    @property
    def axis(self) -> int:
        """A skipped step has logged none, and keeps that of the step before."""
        if (logged := internals.logged_step(self._trainer)) is not None:
            self._logged_step = logged
        return self.step if self._logged_step is None else self._logged_step

    @property
    def every_n_steps(self) -> int:
        return self._trainer.log_every_n_steps  # type: ignore[attr-defined]

    @property
    def is_main(self) -> bool:
        return self._trainer.is_global_zero


def on_the_users_row(reporter: Reporter, log_step: Callable[[], None]) -> None:
    """While Lightning logs a training step, what is waiting for each logger goes into the same call."""

    def joined(logger: Any, log: Callable[..., None], metrics: Mapping[str, float], step: int | None = None) -> None:
        ours = reporter.rows.take(logger, step)
        if ours:
            try:
                log(metrics={**metrics, **ours}, step=step)
                return
            except Exception as error:  # it may be one of our tags that it refuses
                reporter.failed(f"logging to {type(logger).__name__}", error)
        log(metrics=metrics, step=step)

    if reporter.rows.is_empty:
        log_step()
        return
    with Patches() as patches:
        for logger in reporter.rows.waiting:
            wrap(patches, logger, "logger.log_metrics", functools.partial(joined, logger))
        log_step()
    reporter.flush()
