"""Make users' text safe for a terminal, a logger or a file that may be published."""

import re
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_QUOTED = re.compile(r"`.*`", re.DOTALL)  # from the first to the last, since what is quoted may hold backticks
_ROOT = r"(?:[A-Za-z][\w+.:-]*://+|~?/+|[A-Za-z]:[\\/]+|\\\\+)"
_FOLDER = r"(?:[^\s\\/:;]+ +)*[^\s\\/]+[\\/]+"
_FOLDERS_OF_A_PATH = re.compile(rf"(?<![^\s(\['\"=<]){_ROOT}(?:{_FOLDER})*(?=[^\s\\/])")


def printable(text: str, keep: str = "") -> str:
    r"""With control characters spelled out, except those in ``keep``.

    >>> print(printable("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return _CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def quoted(text: str) -> str:
    """Mark source code or an exception's message, so that ``publishable`` leaves it out."""
    return f"`{text}`"


def publishable(text: str) -> str:
    """Without what is ``quoted``, and with only the last name of each absolute path or URL.

    >>> publishable("a / b in /home/Ann Lee/net.py:7 and s3://bucket/runs/last.ckpt: `x / y`")
    'a / b in net.py:7 and last.ckpt: ...'
    """
    return _FOLDERS_OF_A_PATH.sub("", _QUOTED.sub("...", text))


def is_absolute_path(value: object) -> bool:
    return isinstance(value, str) and _FOLDERS_OF_A_PATH.match(value) is not None


def show(text: str, file: TextIO | None = None) -> None:
    """Print text that comes from a file, and so may hold any character."""
    print(printable(text, keep="\n\t"), file=file)
