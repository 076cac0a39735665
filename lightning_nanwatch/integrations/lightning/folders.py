"""Where a run's incident files go by default."""

import contextlib
import hashlib
import re
import time
import uuid
import weakref

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from lightning_nanwatch.integrations.lightning.flavours import is_a

_LONGEST_NAME = 80
# What loggers give for a version when they have none. The last two are Neptune's, offline.
_NO_VERSION = frozenset({"", "None", "OFFLINE", "offline-id-1234"})
# A tracker reads every folder in its store as one of its own records.
_STORES = frozenset({"mlruns", ".neptune"})
_MADE_UP_VERSIONS: "weakref.WeakKeyDictionary[Trainer, str]" = weakref.WeakKeyDictionary()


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
    names = [_file_name(str(each)) for each in (logger.name, version) if each]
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
