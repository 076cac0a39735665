"""Keep signal handlers waiting while the model holds a trial's weights. A handler may save a checkpoint."""

import contextlib
import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
HELD: dict[int, Any] = {}
"""The handlers that have been set aside, by signal."""
_waiting: list[int] = []
_SIGNALS = sorted(map(int, signal.valid_signals()))


def hold() -> None:
    """Until ``release``, which the guard calls as it hands back to the loop: there all ranks are at one point."""
    if not HELD and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                HELD[number] = handler
                signal.signal(number, _wait)


def release() -> None:
    """Each signal that has come is handled now, also if an earlier one's handler raises."""
    if threading.current_thread() is not threading.main_thread():
        return
    handlers = dict(HELD)
    for number, handler in handlers.items():
        if signal.getsignal(number) is _wait:
            signal.signal(number, handler)
    HELD.clear()
    with contextlib.ExitStack() as due:
        while _waiting:
            number = _waiting.pop()
            due.callback(handlers[number], number, sys._getframe())


def releasing(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        finally:
            if HELD:
                release()

    return wrapper


def _wait(number: int, frame: FrameType | None) -> None:
    if number not in _waiting:
        _waiting.append(number)
    elif number == signal.SIGINT:  # a second Ctrl-C gets out of a replay that hangs
        _waiting.remove(number)
        raise KeyboardInterrupt
