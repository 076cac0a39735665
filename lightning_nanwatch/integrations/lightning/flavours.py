"""Lightning ships twice, as ``lightning.pytorch`` and ``pytorch_lightning``, with classes that differ."""

import contextlib
import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _import_both() -> list[ModuleType]:
    """Each package takes ``rank_zero_info`` over for its own logger. It is to stay with the one that the user has."""
    first, second = sorted(_PACKAGES, key=lambda name: name not in sys.modules)
    found, log = [importlib.import_module(first)], rank_zero.log
    with contextlib.suppress(ImportError):
        found.append(importlib.import_module(second))
    rank_zero.log = log
    return found


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*(package.Callback for package in _import_both())):
        """A callback to either Trainer, and to either LightningCLI."""


def is_a(value: object, *names: str) -> bool:
    """``isinstance`` for a class of Lightning's, from either package.

    >>> from lightning.pytorch.callbacks import ModelCheckpoint
    >>> is_a(ModelCheckpoint(), "Checkpoint")
    True
    """
    return any(cls.__name__ in names and cls.__module__.startswith(_PACKAGES) for cls in type(value).__mro__)


def package_of(value: object) -> ModuleType:
    """The package that a Trainer or a LightningModule belongs to."""
    standalone = any(cls.__module__.startswith(f"{_PACKAGES[1]}.") for cls in type(value).__mro__)
    return importlib.import_module(_PACKAGES[standalone])
