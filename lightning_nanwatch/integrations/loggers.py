"""The loggers of Lightning and Fabric, and a bare ``SummaryWriter``, as a ``Sink``."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_nanwatch.integrations import trackers
from lightning_nanwatch.integrations.internals import has_a_wandb_run
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.reporting import tensorboard
from lightning_nanwatch.reporting.loggers import LoggerOutput, Sink, Tracker


class Loggers(Sink):
    def __init__(self, loggers: Callable[[], Sequence[Any]]) -> None:
        self._all_loggers = loggers
        self._not_started: set[int] = set()
        self._trackers: dict[int, Any] = {}

    def loggers(self) -> list[LoggerOutput]:
        return [self._outlet(logger) for logger in self._loggers()]

    def tensorboard_writers(self) -> list[Any]:
        return [getattr(logger, "experiment", logger) for logger in self._loggers() if _is_a_board(logger)]

    def trackers(self) -> list[Tracker]:
        return [self._tracker(logger) for logger in self._loggers() if _is_named(logger, "WandbLogger", "MLFlowLogger")]

    def trackers_in_use(self) -> list[Tracker]:
        return list(self._trackers.values())

    def _loggers(self) -> list[Any]:
        """Each use of a W&B logger that has no run would try to start one again, and wait until that times out."""
        loggers = self._all_loggers()
        return [logger for logger in loggers if id(logger) not in self._not_started or has_a_wandb_run(logger)]

    def _tracker(self, logger: object) -> Any:
        if id(logger) not in self._trackers:
            kind = trackers.MLflow if _is_named(logger, "MLFlowLogger") else trackers.WeightsAndBiases
            self._not_started.add(id(logger))
            self._trackers[id(logger)] = kind(logger)
            self._not_started.remove(id(logger))
        return self._trackers[id(logger)]

    def _outlet(self, logger: object) -> LoggerOutput:
        if _is_named(logger, "MLFlowLogger"):
            return LoggerOutput(logger, lambda *row: self._tracker(logger).post_scalars(*row), joins_rows=False)
        log = self._log_to_wandb if _is_named(logger, "WandbLogger") else _log
        return LoggerOutput(logger, functools.partial(log, logger), _is_a_board(logger))

    def _log_to_wandb(self, logger: Any, values: Mapping[str, float], step: int) -> None:
        self._tracker(logger)
        _log(logger, values, step)


def _is_named(logger: object, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(logger).__mro__)


def _is_a_board(logger: object) -> bool:
    return _is_named(logger, "TensorBoardLogger", "SummaryWriter")


def _log(logger: Any, values: Mapping[str, float], step: int) -> None:
    is_a_writer = _is_named(logger, "SummaryWriter")
    if not is_a_writer and not internals.is_plain_tensorboard(logger):
        logger.log_metrics(dict(values), step)
    elif type(writer := logger if is_a_writer else logger.experiment).__module__.startswith("torch."):
        tensorboard.add_scalars(writer, values, step)
    else:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step)
