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
_IN_QUOTES = re.compile(r"""(?<=['"]).*?(?=['"]?$)""")  # to the end, since a long text is cut before its closing quote


class NoEffect(Exception):
    """A remedy has been applied, and its check shows that it is not in force. The message says what was seen."""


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
    calls = list(_calls(error.__traceback__))
    data = _where_data_may_be(message, error, calls[-1]) if calls else range(len(message))
    is_shown = [at not in data for at in range(len(message))]
    # A helper that checks a condition raises with its caller's words.
    is_helper = bool(calls) and calls[-1].tb_frame.f_globals.get("__name__") == "torch"
    for call in calls[-3 if is_helper else -1 :]:
        for literal in _literals(call.tb_frame.f_code):
            if (start := message.find(literal)) >= 0:
                is_shown[start : start + len(literal)] = [True] * len(literal)
    runs = itertools.groupby(zip(is_shown, message, strict=True), lambda pair: pair[0])
    return "".join("".join(letter for _, letter in run) if shown else "..." for shown, run in runs)


def _where_data_may_be(message: str, error: BaseException, call: TracebackType) -> range:
    """A ``raise`` or an extension may say anything. Python puts data in quotes, and torch's kernels see no text."""
    is_known = type(error).__module__.partition(".")[0] in ("builtins", "torch") and type(error) is not Exception
    if _is_at_a_raise(call) or not is_known:
        return range(len(message))
    names_code = isinstance(error, AttributeError | NameError) and error.name in call.tb_frame.f_code.co_names
    if names_code or isinstance(error, RuntimeError | TypeError) or not (found := _IN_QUOTES.search(message)):
        return range(0)
    return range(*found.span())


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
