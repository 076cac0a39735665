"""An exception in words, without the text of a sample that its message may hold."""

import dis
import itertools
import re
from collections.abc import Iterator
from types import CodeType, TracebackType

from lightning_nanwatch.base.text import printable, quoted

_LONGEST_MESSAGE = 200
_SHORTEST_LITERAL = 3
_PLACEHOLDER = re.compile(r"%[-#0-9.]*[a-z]|\{[^{}]*\}|\n")
_IN_QUOTES = re.compile(r"""(?<=['"]).*(?=['"])""")


class PeerError(RuntimeError):
    """Another rank has failed. The message is that rank's ``described`` error."""


def described(error: BaseException, place: str = "") -> str:
    """The type, and what the program itself has written of the message's first line.

    >>> def parse(text):
    ...     raise ValueError(f"cannot parse {text} as a date")
    >>> try:
    ...     parse("Ann's diagnosis")
    ... except ValueError as error:
    ...     described(error)
    'ValueError: `cannot parse ... as a date`'
    """
    if isinstance(error, PeerError):
        return str(error)
    message = _without_data(str(error).partition("\n")[0], error)[:_LONGEST_MESSAGE]
    return f"{type(error).__name__}{place}" + (f": {quoted(printable(message))}" if message else "")


def _without_data(message: str, error: BaseException) -> str:
    """A ``raise`` may put anything into its message. Python's own errors put data in quotes, and torch's hold none."""
    calls = list(_calls(error.__traceback__))
    is_shown = [False] * len(message)
    if calls and not _is_at_a_raise(calls[-1]):
        data = None if isinstance(error, RuntimeError) else _IN_QUOTES.search(message)
        is_shown = [data is None or not data.start() <= at < data.end() for at in range(len(message))]
    # A helper such as torch._check raises with its caller's words.
    is_helper = bool(calls) and calls[-1].tb_frame.f_globals.get("__name__") == "torch"
    for call in calls[-3 if is_helper else -1 :]:
        for literal in _literals(call.tb_frame.f_code):
            if (start := message.find(literal)) >= 0:
                is_shown[start : start + len(literal)] = [True] * len(literal)
    runs = itertools.groupby(zip(is_shown, message, strict=True), lambda pair: pair[0])
    return "".join("".join(letter for _, letter in run) if shown else "..." for shown, run in runs)


def _calls(call: TracebackType | None) -> Iterator[TracebackType]:
    while call is not None:
        yield call
        call = call.tb_next


def _is_at_a_raise(call: TracebackType) -> bool:
    return dis.opname[call.tb_frame.f_code.co_code[call.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")


def _literals(code: CodeType) -> list[str]:
    pieces = (
        piece for constant in code.co_consts if isinstance(constant, str) for piece in _PLACEHOLDER.split(constant)
    )
    return [piece for piece in pieces if len(piece) >= _SHORTEST_LITERAL]
