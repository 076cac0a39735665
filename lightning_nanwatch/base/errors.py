"""Describe an exception without the user's data, which its message may hold."""

import dis
import itertools
import re
from types import TracebackType

from lightning_nanwatch.base.text import printable, quoted

_MAX_MESSAGE = 200
_MIN_LITERAL = 3
_PLACEHOLDER = re.compile(r"%[-#0-9.]*[a-z]|\{[^{}]*\}|\n")
_IN_QUOTES = re.compile(r"""(?<=['"]).*?(?=['"]?$)""")  # to the end, since a long text is cut before its closing quote


class NoEffect(Exception):
    """A remedy was applied, but its check shows that it had no effect. The message says what was seen."""


class PeerError(RuntimeError):
    """Another rank has failed. The message describes that rank's error."""


def describe(error: BaseException, place: str = "") -> str:
    """The type, and those parts of the message's first line that are literals of the program."""
    if isinstance(error, PeerError):
        return str(error)
    message = _without_data(str(error).partition("\n")[0], error)[:_MAX_MESSAGE]
    return f"{type(error).__name__}{place}" + (f": {quoted(printable(message))}" if message else "")


def _without_data(message: str, error: BaseException) -> str:
    calls = [error.__traceback__] if error.__traceback__ else []
    while calls and calls[-1].tb_next:
        calls.append(calls[-1].tb_next)
    data = _where_data_may_be(message, error, calls[-1]) if calls else range(len(message))
    is_shown = [index not in data for index in range(len(message))]
    # A helper that checks a condition raises with its caller's words.
    is_helper = calls and calls[-1].tb_frame.f_globals.get("__name__") == "torch"
    for call in calls[-3 if is_helper else -1 :]:
        texts = [constant for constant in call.tb_frame.f_code.co_consts if isinstance(constant, str)]
        for literal in itertools.chain.from_iterable(map(_PLACEHOLDER.split, texts)):
            if len(literal) >= _MIN_LITERAL and (start := message.find(literal)) >= 0:
                is_shown[start : start + len(literal)] = [True] * len(literal)
    runs = itertools.groupby(zip(is_shown, message, strict=True), lambda pair: pair[0])
    return "".join("".join(letter for _, letter in run) if shown else "..." for shown, run in runs)


def _where_data_may_be(message: str, error: BaseException, call: TracebackType) -> range:
    """A ``raise`` or an extension may say anything. Python puts data in quotes, and torch's kernels see no text."""
    code = call.tb_frame.f_code
    is_known = type(error).__module__.partition(".")[0] in ("builtins", "torch") and type(error) is not Exception
    if not is_known or dis.opname[code.co_code[call.tb_lasti]] in ("RAISE_VARARGS", "RERAISE"):
        return range(len(message))
    names_code = isinstance(error, AttributeError | NameError) and error.name in code.co_names
    if names_code or isinstance(error, RuntimeError | TypeError) or not (found := _IN_QUOTES.search(message)):
        return range(0)
    return range(*found.span())
