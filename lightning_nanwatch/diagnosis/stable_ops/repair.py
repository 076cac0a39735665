"""Which stable form goes in place of which calls. It holds no tensor, so that it can be sent and stored."""

import dataclasses
import gc
import hashlib
import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch

from lightning_nanwatch.diagnosis.source_location import Site

_DIGEST = "# sha256 "
"""No operator runs on a line that begins like this."""


@dataclass(frozen=True)
class CallSite:
    """The calls of one operator at one line."""

    op: str
    file: str
    line: int
    source: str | None = None
    """The text of the line. From a checkpoint, its digest."""
    package: str | None = None
    """The name under which the file was imported. It finds the file again when the project has moved."""

    @classmethod
    def of(cls, site: Site | None) -> "CallSite | None":
        if site is None or site.file is None or site.line is None:
            return None
        return cls(site.op, site.file, site.line, site.source, site.package)

    def published(self) -> "CallSite":
        return dataclasses.replace(self, file=os.path.basename(self.file), source=self.source and _digest(self.source))

    def found_again(self) -> "CallSite | None":
        """The same line in this process, also if lines above it have come or gone. ``None`` if it has changed."""
        return next(filter(None, map(self._found_in, self._files())), None) if self.source else None

    def _files(self) -> Iterator[str]:
        name = os.path.basename(self.file)
        imported = getattr(sys.modules.get(self.package or ""), "__file__", None)
        if imported and os.path.basename(imported) == name:
            yield imported
            return
        # Code that runpy, exec or a notebook has run is in no module, and only its functions know their file.
        loaded = {held.__code__.co_filename for held in gc.get_objects() if type(held) is FunctionType}
        alike = [file for file in loaded if os.path.basename(file) == name]
        yield from sorted(alike, key=lambda file: (file != self.file, file))
        yield self.file

    def _found_in(self, file: str) -> "CallSite | None":
        linecache.checkcache(file)
        texts, wanted = [text.strip() for text in linecache.getlines(file)], _digest(self.source or "")
        lines = [number for number, text in enumerate(texts, 1) if _digest(text) == wanted]
        if self.line not in lines and len(lines) != 1:
            return None
        line = self.line if self.line in lines else lines[0]
        return dataclasses.replace(self, file=file, line=line, source=texts[line - 1])

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}"


@dataclass(frozen=True)
class Repair:
    """One stable form at one line."""

    form: str
    """Its name in the table of forms."""
    spots: tuple[CallSite, ...]
    """The call that is replaced, and then any others that the form has to take part in."""
    dtype: str = "float32"
    """The coarsest that the argument has been through, which says what counts as rounding."""
    slack: float = 0.0
    """How far past the edge of its domain rounding can take the argument."""
    is_compiled: bool = False
    """Whether the line is in code that ``torch.compile`` has been given."""
    patch: str | None = dataclasses.field(default=None, compare=False)
    """The edit that makes the repair needless, if one could be written."""

    @property
    def op(self) -> str:
        return self.spots[0].op

    @property
    def file(self) -> str:
        return self.spots[0].file

    @property
    def line(self) -> int:
        return self.spots[0].line

    @property
    def narrow(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def key(self) -> tuple[object, ...]:
        """A newer repair takes the place of one with the same key."""
        return self.form, self.op, self.file, self.line

    def found_again(self) -> "Repair | None":
        """``None`` if one of its lines has changed."""
        spots = tuple(filter(None, (spot.found_again() for spot in self.spots)))
        return dataclasses.replace(self, spots=spots) if len(spots) == len(self.spots) else None

    def published(self) -> "Repair":
        """Without source text and folders. ``found_again`` gives back all but the patch."""
        return dataclasses.replace(self, spots=tuple(spot.published() for spot in self.spots), patch=None)

    def to_primitives(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_primitives(cls, stored: Mapping[str, Any]) -> "Repair":
        return cls(**{**stored, "spots": tuple(CallSite(**spot) for spot in stored["spots"])})


def _digest(source: str) -> str:
    if source.startswith(_DIGEST):
        return source
    return _DIGEST + hashlib.sha256(source.encode(errors="backslashreplace")).hexdigest()


def superseded(old: Sequence[Repair], new: Sequence[Repair]) -> list[Repair]:
    """All of them, with each new one in the place of an old one that has its key."""
    return list({each.key: each for each in (*old, *new)}.values())
