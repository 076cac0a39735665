"""Temporary attributes on other people's objects, all of which come off again."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """``close()`` takes them off, the newest first."""

    def set(self, target: object, name: str, value: object) -> None:
        table = vars(target)
        old = table.get(name, _ABSENT)
        self.callback(lambda: table.pop(name, None) if old is _ABSENT else table.update({name: old}))
        table[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper``, with the original as its first argument."""
        original = getattr(target, name)
        self.set(target, name, functools.wraps(original)(functools.partial(wrapper, original)))
