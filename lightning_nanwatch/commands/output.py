"""What the commands print comes from files, which may hold any character."""

from typing import TextIO

from lightning_nanwatch.base.text import printable


def show(text: str, file: TextIO | None = None) -> None:
    print(printable(text, keep="\n\t"), file=file)
