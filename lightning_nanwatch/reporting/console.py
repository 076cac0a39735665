"""Reports as text: on the terminal, through the logger ``lightning_nanwatch``, and as Markdown."""

import logging
import sys
import textwrap

from tqdm import tqdm

from lightning_nanwatch.base.text import printable

_log = logging.getLogger("lightning_nanwatch")
_canary = logging.getLogger("lightning_nanwatch_canary")
"""Nobody mutes it by name. If it is muted, a library has swept over Lightning's loggers, and did not mean ours."""


def say(message: str) -> None:
    message = printable(message, keep="\n\t")
    # tqdm's bars are cleared and drawn again. Rich's redirects sys.stderr, which is therefore looked up each time.
    with tqdm.external_write_mode(file=sys.stderr):
        _log.warning("%s", message)
        if _log.isEnabledFor(logging.WARNING):
            would_be_missed = _log.hasHandlers() and not _reaches_console()
        else:
            would_be_missed = _canary.disabled or _canary.level > logging.WARNING
        if would_be_missed:
            print(message, file=sys.stderr, flush=True)


def _reaches_console() -> bool:
    """Without any handler, logging prints by itself. With only a log file, a report would go unseen."""
    consoles = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
    handlers = _log.handlers + (logging.getLogger().handlers if _log.propagate else [])
    return any(getattr(handler, "stream", None) in consoles or hasattr(handler, "console") for handler in handlers)


def code_block(text: str) -> str:
    """An indented block. Unlike a fence, nothing inside it can end it.

    >>> code_block("a\\n```")
    '    a\\n    ```'
    """
    lines = text.splitlines()
    if len(lines) == 1:  # a block does not wrap by itself
        lines = textwrap.wrap(text, 110, break_long_words=False, break_on_hyphens=False)
    return "\n".join("    " + line for line in lines)
