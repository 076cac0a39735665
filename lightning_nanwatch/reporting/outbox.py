"""Calls to a tracker, made in order by a thread of their own, so that a server that is down holds up nobody."""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.process_wide import shared

MOST_WAITING = 256
"""Beyond so many calls, the oldest is dropped."""
PATIENCE = 10.0
"""In seconds. Nobody waits for a call that has been running for longer."""
LONGEST_WAIT = 30.0
"""In seconds, for all the calls that are left when the run ends."""
_JITTERING = ("urllib3.util.retry", "mlflow.utils.request_utils", "mlflow.utils.rest_utils", "mlflow.utils.name_utils")
"""These draw a pause or the name of a run from the global generator of Python, which belongs to training."""
_THREAD_NAME = "nanwatch-tracker"


class Outbox:
    def __init__(self) -> None:
        self._waiting: dict[Hashable, Callable[[], object]] = {}
        self._changed = threading.Condition()
        self._has_a_thread = self._is_closed = False
        self._running_since: float | None = None
        self._error: Exception | None = None

    def post(self, key: Hashable, call: Callable[[], object]) -> None:
        """It takes the place of a waiting call with the same ``key``."""
        with self._changed:
            self._waiting.pop(key, None)
            self._waiting[key] = call
            if len(self._waiting) > MOST_WAITING:
                del self._waiting[next(iter(self._waiting))]
                self._error = TimeoutError(f"over {MOST_WAITING} reports are waiting, so the oldest are dropped")
            if not self._has_a_thread:
                # A daemon, since a client may go on trying for minutes after the program is done.
                threading.Thread(target=self._work, name=_THREAD_NAME, daemon=True).start()
                self._has_a_thread, self._is_closed = True, False
            self._changed.notify_all()

    def take_error(self) -> Exception | None:
        """That of a call that has failed since the last look."""
        with self._changed:
            error, self._error = self._error, None
        return error

    def wait(self) -> bool:
        """As long as the calls get on. Whether all have been made."""
        deadline = time.monotonic() + LONGEST_WAIT
        with self._changed:
            while self._waiting or self._running_since is not None:
                now = time.monotonic()
                left = min(deadline, (self._running_since or now) + PATIENCE) - now
                if left <= 0:
                    return False
                self._changed.wait(left)
        return True

    def close(self) -> bool:
        """``wait``, and let the thread end. It goes on with what is left only until a call fails."""
        is_done = self.wait()
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        return is_done

    def _work(self) -> None:
        while call := self._next():
            try:
                with shared("jitter", _jitter_of_our_own()):
                    call()
            except Exception as error:
                with self._changed:
                    self._error = error
                    if self._is_closed:
                        self._waiting.clear()

    def _next(self) -> Callable[[], object] | None:
        with self._changed:
            self._running_since = None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._is_closed)
            if not self._waiting:
                self._has_a_thread = False
                return None
            self._running_since = time.monotonic()
            return self._waiting.pop(next(iter(self._waiting)))


class _RandomByThread:
    """Stands in for the module ``random``. Only an outbox's thread gets another generator."""

    def __init__(self) -> None:
        self._own = random.Random()

    def __getattr__(self, name: str) -> Any:
        is_ours = threading.current_thread().name == _THREAD_NAME and hasattr(self._own, name)
        return getattr(self._own if is_ours else random, name)


@contextlib.contextmanager
def _jitter_of_our_own() -> Iterator[None]:
    with Patches() as patches:
        for module in map(sys.modules.get, _JITTERING):
            if getattr(module, "random", None) is random:
                patches.set(module, "random", _RandomByThread())
        yield
