"""Changes to what all threads share. Two Trainers in two threads may begin and end them in any order."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from typing import Any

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
