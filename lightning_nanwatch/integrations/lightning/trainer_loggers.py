"""A Trainer's loggers, and the folder beside their files in which a run's incidents go by default."""

import contextlib
import functools
import hashlib
import re
import time
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.flavours import is_a
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.loggers import Loggers
from lightning_nanwatch.reporting.reporter import Reporter

_LONGEST_NAME = 80
# What loggers give for a version when they have none. The last two are Neptune's, offline.
_NO_VERSION = frozenset({"", "None", "OFFLINE", "offline-id-1234"})
# A tracker reads every folder in its store as one of its own records.
_STORES = frozenset({"mlruns", ".neptune"})
_MADE_UP_VERSIONS: "weakref.WeakKeyDictionary[Trainer, str]" = weakref.WeakKeyDictionary()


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


def incident_folder(trainer: Trainer) -> str:
    """Every rank calls it, and gets the answer of rank 0, whose loggers alone know the run. It creates nothing."""
    return trainer.strategy.broadcast(_folder(trainer) if trainer.is_global_zero else "")


def _folder(trainer: Trainer) -> str:
    if not trainer.loggers:
        return f"{trainer.default_root_dir}/nanwatch"
    # A tracker may fail to answer, and the other ranks are waiting.
    with contextlib.suppress(Exception):
        return _folder_from_loggers(trainer)
    return f"{trainer.default_root_dir}/nanwatch/{_made_up_version(trainer)}"


def _folder_from_loggers(trainer: Trainer) -> str:
    for logger in trainer.loggers:
        if is_a(logger, "TensorBoardLogger", "CSVLogger"):
            return f"{logger.log_dir}/nanwatch"
    # Lightning has started each logger's experiment before any hook of ours, so these questions start none.
    logger = trainer.loggers[0]
    version = str(logger.version)
    if version in _NO_VERSION:
        version = _made_up_version(trainer)
    names = [_file_name(str(name)) for name in (logger.name, version) if name]
    return "/".join([_save_dir(logger) or trainer.default_root_dir, "nanwatch", *names])


def _save_dir(logger: Logger) -> str | None:
    """The logger's directory, if it is a place for other people's files."""
    if not logger.save_dir or is_a(logger, "MLFlowLogger"):
        return None
    path = str(logger.save_dir)
    if path.startswith(("http://", "https://")) or _STORES.intersection(re.split(r"[/\\:]", path)):
        return None
    return path


def _made_up_version(trainer: Trainer) -> str:
    """One for all that a Trainer runs. ``uuid4`` draws on no generator that the user seeds."""
    return _MADE_UP_VERSIONS.setdefault(trainer, f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}")


def _file_name(text: str) -> str:
    """Safe on any file system, and different for different texts.

    >>> _file_name("run-7"), _file_name("../a b")[:-9]
    ('run-7', 'a_b')
    """
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "_", text)[:_LONGEST_NAME].strip("._")
    if safe == text:
        return text
    return f"{safe or 'run'}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"
