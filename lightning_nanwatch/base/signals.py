"""Defer signal handlers while the model holds a replay's weights, since a handler may save a checkpoint."""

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
HELD: dict[int, Any] = {}  # the deferred handlers, by signal
_pending: list[int] = []
_SIGNALS = sorted(map(int, signal.valid_signals()))


def hold() -> None:
    """Until ``release``, which the guard calls as it returns to the loop: there all ranks are at one point."""
    if not HELD and threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                HELD[number] = handler
                signal.signal(number, _defer)


def release() -> None:
    """Handle every pending signal now, even if an earlier one's handler raises."""
    if threading.current_thread() is not threading.main_thread():
        return
    handlers = dict(HELD)
    for number, handler in handlers.items():
        if signal.getsignal(number) is _defer:
            signal.signal(number, handler)
    HELD.clear()
    with contextlib.ExitStack() as due:
        while _pending:
            number = _pending.pop()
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


def _defer(number: int, frame: FrameType | None) -> None:
    if number not in _pending:
        _pending.append(number)
    elif number == signal.SIGINT:  # a second Ctrl-C gets out of a replay that hangs
        _pending.remove(number)
        raise KeyboardInterrupt
