"""Make the calls by which a step prints and logs do nothing. Most steps have some, and are replayed all the same."""

import functools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.replay import internals


def terminal_streams() -> list[Any]:
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return list({id(stream): stream for stream in streams if stream is not None}.values())


def silence(patches: Patches, applies: Callable[[], object]) -> None:
    """Until ``patches`` close, for the calls during which ``applies()``. Other threads go on logging."""
    for stream in terminal_streams():
        for name in ("write", "writelines"):
            if hasattr(stream, "__dict__") and hasattr(stream, name):
                patches.set(stream, name, _silenced(getattr(stream, name), applies, returns=0))
    for owner, name in dict.fromkeys([(logging.Logger, "callHandlers"), *_functions()]):
        own = vars(owner)[name]
        patches.callback(setattr, owner, name, own)
        if isinstance(own, classmethod | staticmethod):
            setattr(owner, name, type(own)(_silenced(own.__func__, applies)))
        else:
            setattr(owner, name, _silenced(own, applies))


def _silenced(function: Callable[..., Any], applies: Callable[[], object], returns: Any = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: returns if applies() else function(*args, **kwargs)


def _functions() -> Iterator[tuple[Any, str]]:
    owners: list[tuple[Any, re.Pattern[str]]] = []
    for name in filter(sys.modules.get, internals.TRACKERS):
        classes = [each for each in vars(sys.modules[name]).values() if issubclass(type(each), type)]
        own = [each for each in classes if each.__module__.startswith(name)]
        owners += [(each, internals.LOGS) for each in (sys.modules[name], *own)]
    for (module, name), pattern in internals.LOGGER_CLASSES.items():
        if base := getattr(sys.modules.get(module), name, None):
            owners += [(each, pattern) for each in _with_subclasses(base)]
    for owner, pattern in owners:
        for name, value in list(vars(owner).items()):
            if type(value) in (FunctionType, MethodType, classmethod, staticmethod) and _matches(pattern, name):
                yield owner, name


@functools.lru_cache(maxsize=4096)
def _matches(pattern: re.Pattern[str], name: str) -> bool:
    return bool(pattern.fullmatch(name))


def _with_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *(each for child in children for each in _with_subclasses(child))]
