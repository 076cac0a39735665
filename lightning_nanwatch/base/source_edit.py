"""One edit to a source file, which can be made again in a file whose other lines have changed."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class SourceEdit:
    """Texts have Python's own line ends, whatever the file has. Names that ``text`` binds are read only within it."""

    file: str
    line: int
    old: str
    """The whole lines that it touches, from ``line`` on."""
    start: int
    end: int
    """``old[start:end]`` is replaced."""
    text: str
    needs_torch: bool = False
    """Whether the file has yet to import it."""
    calls: str = ""
    """The operators that it repairs, with spaces between them."""

    @property
    def new(self) -> str:
        return self.old[: self.start] + self.text + self.old[self.end :]

    @property
    def last_line(self) -> int:
        return self.line + self.old.removesuffix("\n").count("\n")

    def found_in(self, lines: Sequence[str]) -> "SourceEdit | None":
        """With the line at which it is now. ``None`` if its lines are gone, or have moved and are there twice."""
        wanted = self.old.removesuffix("\n").split("\n")
        texts = [text.removesuffix("\n") for text in lines]
        starts = [index + 1 for index, text in enumerate(texts) if text == wanted[0]]
        found = [line for line in starts if texts[line - 1 : line - 1 + len(wanted)] == wanted]
        if self.line in found:
            return self
        return replace(self, line=found[0]) if len(found) == 1 else None

    def span(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The line and column of its start, and of its end."""

        def position(offset: int) -> tuple[int, int]:
            before = self.old[:offset]
            return self.line + before.count("\n"), len(before.rpartition("\n")[2])

        return position(self.start), position(self.end)

    def overlaps(self, other: "SourceEdit") -> bool:
        (start, end), (other_start, other_end) = self.span(), other.span()
        return self.file == other.file and start < other_end and other_start < end


def with_edits(lines: Sequence[str], edits: Iterable[SourceEdit]) -> str:
    """The text of ``lines``, which keep their own line ends. The edits must not overlap."""
    text, offsets = "".join(lines), [0, 0, *itertools.accumulate(map(len, lines))]
    for edit in sorted(edits, key=SourceEdit.span, reverse=True):
        start, end = (offsets[line] + column for line, column in edit.span())
        text = text[:start] + edit.text.replace("\n", line_end(lines[edit.line - 1])) + text[end:]
    return text


def line_end(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :] or "\n"
