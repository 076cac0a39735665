"""The text of running code. Its file may have been edited since it was imported."""

import functools
import linecache
import os
import time
import warnings
from collections.abc import Iterator
from types import CodeType

_IMPORTED_AT = time.time()


def line_of(code: CodeType, line: int) -> str | None:
    """``None`` if there is no source, or if it is no longer that of this code."""
    lines = _lines_of(code, code.co_filename)
    return lines[line - 1].strip() or None if 0 < line <= len(lines) else None


@functools.lru_cache(maxsize=1024)
def _lines_of(code: CodeType, file: str) -> list[str]:
    """``file`` is for the cache: the code of two files can be equal."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    # An import hook, such as pytest's or a type checker's, runs other code than the text compiles to.
    if not _may_be_edited(file) or any(_is_same(code, other) for other in _compiled("".join(lines), file)):
        return lines
    return []


def _may_be_edited(file: str) -> bool:
    """A notebook's cell has no file, and its text is kept as it ran."""
    return os.path.isfile(file) and max(os.path.getmtime(file), os.path.getctime(file)) >= _IMPORTED_AT


def _compiled(text: str, file: str) -> Iterator[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [compile(text, file, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return
    for code in found:
        yield code
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _is_same(one: CodeType, other: CodeType) -> bool:
    """Before Python 3.11, equal code may lie on other lines."""
    return one == other and list(one.co_lines()) == list(other.co_lines())
