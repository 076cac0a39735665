"""The loggers of Lightning and Fabric, and a bare ``SummaryWriter``, as a ``Sink``."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lightning_nanwatch.integrations import trackers
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.reporting import board
from lightning_nanwatch.reporting.sink import Outlet, Sink, Tracker


class Loggers(Sink):
    def __init__(self, loggers: Callable[[], Sequence[Any]]) -> None:
        self._loggers = loggers

    def loggers(self) -> list[Outlet]:
        return [Outlet(each, functools.partial(_log, each), _is_a_board(each)) for each in self._loggers()]

    def boards(self) -> list[Any]:
        return [getattr(each, "experiment", each) for each in self._loggers() if _is_a_board(each)]

    def trackers(self) -> list[Tracker]:
        kinds = {"WandbLogger": trackers.WeightsAndBiases, "MLFlowLogger": trackers.MLflow}
        return [kind(each) for each in self._loggers() for name, kind in kinds.items() if _is_named(each, name)]


def _is_named(logger: object, *names: str) -> bool:
    return any(cls.__name__ in names for cls in type(logger).__mro__)


def _is_a_board(logger: object) -> bool:
    return _is_named(logger, "TensorBoardLogger", "SummaryWriter")


def _log(logger: Any, values: Mapping[str, float], step: int) -> None:
    is_a_writer = _is_named(logger, "SummaryWriter")
    if not is_a_writer and not internals.is_plain_tensorboard(logger):
        logger.log_metrics(dict(values), step)
    elif type(writer := logger if is_a_writer else logger.experiment).__module__.startswith("torch."):
        board.add_scalars(writer, values, step)
    else:
        for tag, value in values.items():
            writer.add_scalar(tag, value, step)
