"""Which stable form goes in place of which calls. It holds no tensor, so that it can be sent and stored."""

import gc
import hashlib
import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from types import FunctionType
from typing import Any

from lightning_nanwatch.base.source_edit import SourceEdit

_DIGEST = "# sha256 "  # no operator runs on a line that begins like this


@dataclass(frozen=True)
class CallSite:
    """The calls of one operator at one line."""

    op: str
    file: str
    line: int
    source: str | None = None  # the text of the line; from a checkpoint, its digest
    package: str | None = None  # the name under which the file was imported, which finds it in a project that has moved

    def published(self) -> "CallSite":
        return replace(self, file=os.path.basename(self.file), source=self.source and _digest(self.source))

    def relocated(self) -> "CallSite | None":
        """The same line in this process, also if lines above it have come or gone. ``None`` if it has changed."""
        for file in self._possible_files() if self.source else ():
            linecache.checkcache(file)
            texts = [text.strip() for text in linecache.getlines(file)]
            lines = [number for number, text in enumerate(texts, 1) if _digest(text) == _digest(self.source or "")]
            if self.line in lines or len(lines) == 1:
                line = self.line if self.line in lines else lines[0]
                return replace(self, file=file, line=line, source=texts[line - 1])
        return None

    def _possible_files(self) -> list[str]:
        name = os.path.basename(self.file)
        imported = getattr(sys.modules.get(self.package or ""), "__file__", None)
        if imported and os.path.basename(imported) == name:
            return [imported]
        # Code that runpy, exec or a notebook has run is in no module, and only its functions know their file.
        loaded = {held.__code__.co_filename for held in gc.get_objects() if type(held) is FunctionType}
        alike = [file for file in loaded if os.path.basename(file) == name]
        return [*sorted(alike, key=lambda file: (file != self.file, file)), self.file]

    def __str__(self) -> str:
        return f"{self.op} at {self.file}:{self.line}"


@dataclass(frozen=True)
class Repair:
    """One stable form at one line."""

    form: str  # its name in the table of forms
    spots: tuple[CallSite, ...]  # the call that is replaced, and then any others that the form has to take part in
    dtype: str = "float32"  # the coarsest that the argument has been through, which says what counts as rounding
    slack: float = 0.0  # how far past the edge of its domain rounding can take the argument
    is_compiled: bool = False  # the line is in code that torch.compile has been given
    patch: str | None = field(default=None, compare=False)  # the edit that makes it needless, if one could be written
    edits: tuple[SourceEdit, ...] = field(default=(), compare=False, repr=False)  # the same, for fixes.patch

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
    def key(self) -> tuple[object, ...]:
        return self.form, self.op, self.file, self.line

    def relocated(self) -> "Repair | None":
        spots = tuple(filter(None, (spot.relocated() for spot in self.spots)))
        return replace(self, spots=spots) if len(spots) == len(self.spots) else None

    def published(self) -> "Repair":
        """Without source text and folders. ``relocated`` gives back all but the patch."""
        return replace(self, spots=tuple(spot.published() for spot in self.spots), patch=None, edits=())

    def to_primitives(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name != "edits"}

    @classmethod
    def from_primitives(cls, stored: Mapping[str, Any]) -> "Repair":
        return cls(**{**stored, "spots": tuple(CallSite(**spot) for spot in stored["spots"])})


def _digest(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return text if text.startswith(_DIGEST) else _DIGEST + digest


def superseded(old: Sequence[Repair], new: Sequence[Repair]) -> list[Repair]:
    """All of them, with each new one in the place of an old one that has its key."""
    return list({repair.key: repair for repair in (*old, *new)}.values())


def patch_of(repairs: Sequence[Repair]) -> str | None:
    """All of their edits, or none: a part would not have been tried."""
    patches = [repair.patch for repair in repairs]
    return "\n".join(dict.fromkeys(filter(None, patches))) if patches and None not in patches else None


def edits_of(repairs: Sequence[Repair]) -> tuple[SourceEdit, ...]:
    """Those of ``patch_of``."""
    return tuple(dict.fromkeys(edit for repair in repairs for edit in repair.edits)) if patch_of(repairs) else ()
