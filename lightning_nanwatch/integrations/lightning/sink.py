"""A Trainer's loggers."""

import functools
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.flavours import is_a
from lightning_nanwatch.reporting import board
from lightning_nanwatch.reporting.sink import Log, Sink


class TrainerSink(Sink):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def step(self) -> int:
        return internals.logging_step(self._trainer)

    @property
    def every_n_steps(self) -> int:
        return self._trainer.log_every_n_steps  # type: ignore[attr-defined]

    @property
    def is_main(self) -> bool:
        return self._trainer.is_global_zero

    def loggers(self) -> list[tuple[str, Log]]:
        return [(type(logger).__name__, functools.partial(_log, logger)) for logger in self._trainer.loggers]

    def boards(self) -> list[Any]:
        loggers: list[Any] = self._trainer.loggers
        return [logger.experiment for logger in loggers if is_a(logger, "TensorBoardLogger")]


def _log(logger: Any, values: Mapping[str, float], step: int) -> None:
    if internals.is_plain_tensorboard(logger) and type(logger.experiment).__module__.startswith("torch."):
        board.add_scalars(logger.experiment, values, step)
    else:
        logger.log_metrics(dict(values), step)
