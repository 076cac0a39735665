"""Temporary changes to other people's objects, and to state that all threads share."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

_LOCK = threading.RLock()
_USERS: Counter[Hashable] = Counter()
_UNDO: dict[Hashable, contextlib.ExitStack] = {}


class Patches(contextlib.ExitStack):
    """``close()`` removes them, the newest first."""

    def set(self, target: object, name: str, value: object) -> None:
        table = vars(target)
        if name in table:
            self.callback(table.__setitem__, name, table[name])
        else:
            self.callback(table.pop, name, None)
        table[name] = value

    def wrap(self, target: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of a method to ``wrapper``, with the original as its first argument."""
        original = getattr(target, name)
        self.set(target, name, functools.wraps(original)(functools.partial(wrapper, original)))


@contextlib.contextmanager
def shared(key: Hashable, change: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """The first user of ``key`` enters its ``change`` and the last one exits it: Trainers in threads may overlap."""
    with _LOCK:
        if not _USERS[key]:
            _UNDO[key] = contextlib.ExitStack()
            _UNDO[key].enter_context(change)
        _USERS[key] += 1
    try:
        yield
    finally:
        with _LOCK:
            _USERS[key] -= 1
            if not _USERS[key]:
                del _USERS[key]
                _UNDO.pop(key).close()


class PatchTable(dict[str, str]):
    """The attributes of a library that may be replaced, by path, each with the reason."""

    def wrap(self, patches: Patches, root: object, path: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to ``wrapper``, with the original as its first argument."""
        patches.wrap(*self.resolved(root, path), wrapper)

    def replace(self, patches: Patches, root: object, path: str, value: object) -> None:
        patches.set(*self.resolved(root, path), value)

    def resolved(self, root: object, path: str) -> tuple[object, str]:
        if path not in self:
            raise KeyError(f"{path} is not in the table of patches")
        _, *between, name = path.split(".")
        return functools.reduce(getattr, between, root), name
