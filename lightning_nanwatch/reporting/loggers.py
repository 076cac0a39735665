"""Where a loop's numbers and reports go: its loggers, and trackers that are called from a thread of their own."""

import contextlib
import random
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from lightning_nanwatch.base.patches import Patches, shared

MOST_WAITING = 256
"""Beyond so many calls, the oldest is dropped."""
PATIENCE = 10.0
"""In seconds. Nobody waits for a call that has been running for longer."""
LONGEST_WAIT = 30.0
"""In seconds, for all the calls that are left when the run ends."""
_JITTERING = ("urllib3.util.retry", "mlflow.utils.request_utils", "mlflow.utils.rest_utils", "mlflow.utils.name_utils")
"""These draw a pause or the name of a run from the global generator of Python, which belongs to training."""
_THREAD_NAME = "nanwatch-tracker"
Log = Callable[[Mapping[str, float], int], None]
"""Takes values by tag, and their step."""


class LoggerOutput(NamedTuple):
    logger: object
    log: Log
    is_tensorboard: bool = False
    """Whether it is TensorBoard's, which takes any number of calls and series."""
    joins_rows: bool = True
    """Whether our values may go into the call that logs the user's."""


class Tracker(Protocol):
    """A service that keeps text and pictures beside a run's curves. Its methods may block, so use ``outbox``."""

    outbox: "Outbox"

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        """``name`` is safe for a file, and a later text of that name replaces this one."""

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None: ...


class Sink(Protocol):
    """A loop's loggers and its step count. The defaults are those of one process without a logger."""

    @property
    def step(self) -> int:
        """How many steps the loop has counted, by which it decides when to log."""

    @property
    def axis(self) -> int:
        """Where the loggers put this step."""
        return self.step

    @property
    def every_n_steps(self) -> int:
        return 50

    @property
    def is_main(self) -> bool:
        """Whether this process speaks for the job."""
        return True

    def loggers(self) -> list[LoggerOutput]:
        return []

    def trackers(self) -> list[Tracker]:
        return []

    def trackers_in_use(self) -> list[Tracker]:
        """Those that have been asked for."""
        return []

    def tensorboard_writers(self) -> list[Any]:
        """TensorBoard's ``SummaryWriter`` of each logger that has one."""
        return []


class PendingRows:
    """Gathers a step's numbers for the loggers that pay for each call, or that make a row of each."""

    def __init__(self) -> None:
        self._rows: dict[int, tuple[LoggerOutput, int, dict[str, float]]] = {}

    @property
    def waiting(self) -> list[object]:
        """The loggers that have a row which may join the user's."""
        return [output.logger for output, _, _ in self._rows.values() if output.joins_rows]

    @property
    def is_empty(self) -> bool:
        return not self._rows

    def is_of_another_step(self, step: int) -> bool:
        return any(row_step != step for _, row_step, _ in self._rows.values())

    def add(self, output: LoggerOutput, values: Mapping[str, float], step: int) -> None:
        self._rows.setdefault(id(output.logger), (output, step, {}))[2].update(values)

    def take(self, logger: object, step: int | None) -> dict[str, float]:
        is_there = id(logger) in self._rows and self._rows[id(logger)][1] == step
        return self._rows.pop(id(logger))[2] if is_there else {}

    def take_all(self) -> Iterator[tuple[LoggerOutput, int, dict[str, float]]]:
        while self._rows:
            yield self._rows.pop(next(iter(self._rows)))


class Outbox:
    """Calls to a tracker, made in order by a thread of their own, so that a server that is down holds up nobody."""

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
                # Not a ThreadPoolExecutor, which is joined at exit: a client may go on retrying for minutes.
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
                with shared("jitter", _separate_jitter()):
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
def _separate_jitter() -> Iterator[None]:
    with Patches() as patches:
        for module in map(sys.modules.get, _JITTERING):
            if getattr(module, "random", None) is random:
                patches.set(module, "random", _RandomByThread())
        yield
