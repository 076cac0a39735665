"""The product turns its own errors into warnings. This collects them from every process of a test, in one file.

The folder is on the ``PYTHONPATH`` of those processes, where ``sitecustomize`` starts the collection.
"""

import json
import logging
import os

VARIABLE = "NANWATCH_SWALLOWED_ERRORS"
"""Has the path of the file."""
PHRASES = ("failed, and the run goes on", "diagnosis itself")


class Collector(logging.Filter):
    """A filter, because a handler would change where the product prints."""

    def __init__(self, path):
        super().__init__()
        # Opened now, because a replay refuses to open files, and some tests break open().
        self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)

    def filter(self, record):
        message = record.getMessage()
        if any(phrase in message for phrase in PHRASES):
            os.write(self.descriptor, f"{json.dumps(f'process {os.getpid()}: {message}')}\n".encode())
        return True


def collect():
    """In this process and its forks. A pytest inside a test calls it again, and keeps its errors to itself."""
    logger = logging.getLogger("lightning_nanwatch")
    logger.filters = [other for other in logger.filters if not isinstance(other, Collector)]
    logger.addFilter(Collector(os.environ[VARIABLE]))


def take():
    """The messages since the last call."""
    with open(os.environ[VARIABLE], "r+") as file:
        messages = [json.loads(line) for line in file]
        file.truncate(0)
    return messages
