"""Changes to what all threads share. Two Trainers in two threads may begin and end them in any order.

Temporary attributes on other people's objects, all of which come off again.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator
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


_LOCK = threading.RLock()
_HOLDERS: dict[Hashable, tuple[int, contextlib.ExitStack]] = {}
"""For each change, how many need it and what undoes it."""


@contextlib.contextmanager
def shared(key: Hashable, change: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """The first to come with this ``key`` enters its ``change``, and the last to go leaves it."""
    with _LOCK:
        count, undo = _HOLDERS.get(key, (0, contextlib.ExitStack()))
        if not count:
            undo.enter_context(change)
        _HOLDERS[key] = count + 1, undo
    try:
        yield
    finally:
        with _LOCK:
            count, undo = _HOLDERS.pop(key)
            if count > 1:
                _HOLDERS[key] = count - 1, undo
            else:
                undo.close()
