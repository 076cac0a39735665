"""Make ``fixes.patch`` from the incidents' edits, for the user's files as they are on the disk now."""

import ast
import contextlib
import difflib
import io
import os
import re
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from lightning_nanwatch.base.source_edit import SourceEdit, line_end, with_edits
from lightning_nanwatch.diagnosis.source_location import is_installed
from lightning_nanwatch.incident import Incident

FILE_NAME = "fixes.patch"
IncidentKeys = frozenset[tuple[object, ...]]


@dataclass(frozen=True)
class PatchFile:
    diff: bytes = b""
    root: str | None = None
    """Where ``git apply`` has to be run, unless that is the working directory."""
    path: str = ""
    """Once it is saved."""
    fixes: IncidentKeys = field(default_factory=frozenset)
    applied: IncidentKeys = field(default_factory=frozenset)
    """The incidents whose edits the user has made since."""


class _File:
    def __init__(self, path: Path) -> None:
        self.stored = path.read_bytes()
        self._encoding = tokenize.detect_encoding(iter(self.stored.splitlines(keepends=True)).__next__)[0]
        text = self.stored.decode(self._encoding)
        self._own_lines = io.StringIO(text, newline="").readlines()
        self.lines = io.StringIO(text, newline=None).readlines()

    def has(self, edit: SourceEdit) -> bool:
        return edit.text in "".join(self.lines) and edit.found_in(self.lines) is None

    def edited(self, edits: Sequence[SourceEdit]) -> bytes:
        """It raises ``SyntaxError`` for a file that the user has left in mid-edit."""
        lines = io.StringIO(text := with_edits(self._own_lines, edits), newline="").readlines()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        if needy := [edit.line for edit in edits if edit.needs_torch]:
            _import_torch(lines, tree, min(needy))
        return "".join(lines).encode(self._encoding)


def make_patch(incidents: Sequence[Incident]) -> PatchFile:
    """An incident's edits are all in it, or none is. Of two that overlap, the one that repairs more calls is."""
    paths = {edit.file: Path(edit.file).resolve() for incident in incidents for edit in incident.edits}
    paths = {name: path for name, path in paths.items() if _is_the_users(name, path)}
    if not paths:
        return PatchFile()
    root, files = _root_of(list(paths.values())), dict[str, _File]()
    for name, path in paths.items():
        with contextlib.suppress(OSError, SyntaxError, UnicodeError):
            if path.is_relative_to(root):
                files[name] = _File(path)

    chosen: list[SourceEdit] = []
    fixes, applied = set(), set()
    readable = [entry for entry in incidents if entry.edits and all(edit.file in files for edit in entry.edits)]
    for incident in sorted(readable, key=lambda entry: -max(len(edit.calls.split()) for edit in entry.edits)):
        left = [edit for edit in incident.edits if not files[edit.file].has(edit)]
        found = [edit for wanted in left if (edit := wanted.found_in(files[wanted.file].lines))]
        new = [edit for edit in found if not any(_includes(other, edit) for other in chosen)]
        if not left:
            applied.add(incident.key)
        elif len(found) == len(left) and _can_add(new, chosen, files):
            chosen += new
            fixes.add(incident.key)

    by_file = defaultdict(list)
    for edit in chosen:
        by_file[edit.file].append(edit)
    diffs = [
        line
        for name, edits in sorted(by_file.items())
        for line in _diff(paths[name].relative_to(root).as_posix(), files[name].stored, files[name].edited(edits))
    ]
    patch = PatchFile(b"".join(diffs), fixes=frozenset(fixes), applied=frozenset(applied))
    return patch if root == Path.cwd().resolve() else replace(patch, root=str(root))


def inputs_of(incidents: Sequence[Incident]) -> object:
    """While this is the same, so is their patch."""
    files = [edit.file for incident in incidents for edit in incident.edits]
    stats = [os.stat(file) for file in files if os.path.isfile(file)]
    return [(entry.key, entry.edits) for entry in incidents], [
        (stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for stat in stats
    ]


def _is_the_users(name: str, path: Path) -> bool:
    """A notebook's cell has no file, or one that a debugger has left in a temporary folder."""
    is_a_cell = path.parent.name.startswith(("ipykernel_", "xpython_"))
    return os.path.isfile(path) and not is_a_cell and not is_installed(name) and not is_installed(str(path))


def _root_of(paths: Sequence[Path]) -> Path:
    """Git takes a patch's paths from the top of the repository, and outside of one from the working directory."""

    def top(folder: Path) -> Path:
        return next((above for above in (folder, *folder.parents) if os.path.exists(above / ".git")), folder)

    here = top(Path.cwd().resolve())
    return here if any(path.is_relative_to(here) for path in paths) else top(paths[0].parent)


def _includes(larger: SourceEdit, edit: SourceEdit) -> bool:
    (start, end), (inner_start, inner_end) = larger.span(), edit.span()
    is_around = larger.file == edit.file and start <= inner_start and inner_end <= end
    return is_around and set(edit.calls.split()) <= set(larger.calls.split())


def _can_add(new: Sequence[SourceEdit], chosen: Sequence[SourceEdit], files: dict[str, _File]) -> bool:
    if any(edit.overlaps(other) for edit in new for other in chosen):
        return False
    try:
        for name in {edit.file for edit in new}:
            files[name].edited([edit for edit in (*chosen, *new) if edit.file == name])
    except (SyntaxError, ValueError):
        return False
    return True


def _import_torch(lines: list[str], tree: ast.Module, before_line: int) -> None:
    """After the file's other imports, which may have to come first, or else just above the statement that needs it."""
    above = [statement for statement in tree.body if statement.lineno <= before_line]
    imports = [statement for statement in above[:-1] if isinstance(statement, ast.Import | ast.ImportFrom)]
    if any(alias.name == "torch" and not alias.asname for statement in imports for alias in statement.names):
        return
    end = line_end(lines[0])
    if imports:
        lines.insert(imports[-1].end_lineno or 0, f"import torch{end}")
    else:
        first = min(node.lineno for node in [above[-1], *getattr(above[-1], "decorator_list", ())])
        lines.insert(first - 1, f"import torch{end * 3}")


def _diff(name: str, old: bytes, new: bytes) -> Iterator[bytes]:
    """For git, only a line feed ends a line."""
    names = _git_name(f"a/{name}"), _git_name(f"b/{name}")
    yield b"diff --git %s %s\n" % names
    for line in difflib.diff_bytes(difflib.unified_diff, list(io.BytesIO(old)), list(io.BytesIO(new)), *names):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _git_name(name: str) -> bytes:
    r"""
    >>> print(_git_name("a/net.py").decode(), _git_name('a/my "é".py').decode())
    a/net.py "a/my \042\303\251\042.py"
    """
    stored = os.fsencode(name)
    if re.fullmatch(rb"[\w./-]+", stored):
        return stored
    return b'"%s"' % re.sub(rb"[^\w./ -]", lambda found: b"\\%03o" % found[0][0], stored)
