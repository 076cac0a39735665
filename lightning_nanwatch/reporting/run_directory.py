"""The directory that one run has to itself. It is chosen when the first file is written."""

import contextlib
import itertools
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import IO

import fsspec

_MARKER = ".run-"
_OURS = re.compile(
    r"\.run-.*|step-\d{7,}-.*|records\.csv|summary\.json|report\.html|fixes\.patch|last-good\.ckpt|non-finite\.pt"
)


class RunDirectory:
    """The first run gets ``base``, and later ones ``base/run-2`` and so on.

    An empty file that is named after the run marks it. So each rank, and a resumed run, finds it without a collective.
    """

    def __init__(self, base: str, run_id: str) -> None:
        self._base, self._marker = base.rstrip("/") or base, f"{_MARKER}{run_id}"
        self._path: str | None = None

    def claim(self) -> str:
        """Its path. It exists from then on."""
        if self._path is None:
            later = (f"{self._base}/run-{number}" for number in itertools.count(2))
            free = filter(self._mark, itertools.chain([self._base], later))
            self._path = next(itertools.chain(self._marked_in(self._base), free))
        return self._path

    def earlier(self) -> list[str]:
        """Where this run has written before. A logger gives a resumed run a new version, beside the old one."""
        parent, name = posixpath.split(self._base)
        if name == "nanwatch" and re.fullmatch(r"version_\d+", posixpath.basename(parent)):
            bases = [f"{version}/nanwatch" for version in _subfolders(posixpath.dirname(parent) or ".")]
        elif "nanwatch" in parent.split("/")[-2:]:
            bases = _subfolders(parent)
        else:
            bases = [self._base]
        return [path for base in bases for path in self._marked_in(base)]

    def _marked_in(self, base: str) -> list[str]:
        paths = [base, *(f"{base}/{name}" for name in _names_in(base) if name.startswith("run-"))]
        return [path for path in paths if self._marker in _names_in(path)]

    def _mark(self, path: str) -> bool:
        """Of two runs that mark it at once, at least one sees the other's mark, and gives way."""
        names = _names_in(path)
        if self._marker in names:  # another rank has just done so
            return True
        if any(map(_OURS.fullmatch, names)):
            return False
        filesystem, root = fsspec.core.url_to_fs(path)
        filesystem.makedirs(root, exist_ok=True)
        filesystem.touch(f"{root}/{self._marker}")
        if any(name.startswith(_MARKER) and name != self._marker for name in _names_in(path)):
            filesystem.rm(f"{root}/{self._marker}")
            return False
        return True


def write_whole(path: str, write: Callable[[IO[bytes]], object], draft: str) -> None:
    """Write ``draft`` and rename it, so that neither a reader nor a kill ever meets half a file."""
    filesystem, inner = fsspec.core.url_to_fs(draft)
    with renamed_into_place(draft, path):
        filesystem.makedirs(posixpath.dirname(inner), exist_ok=True)
        with filesystem.open(inner, "wb") as file:
            write(file)


@contextlib.contextmanager
def renamed_into_place(draft: str, path: str) -> Iterator[None]:
    """For a body that writes ``draft``. If it fails, ``path`` is as before and no draft is left."""
    (filesystem, source), target = fsspec.core.url_to_fs(draft), fsspec.core.url_to_fs(path)[1]
    try:
        yield
        filesystem.makedirs(posixpath.dirname(target), exist_ok=True)
        filesystem.mv(source, target)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.rm(source)
        raise


def _names_in(path: str) -> list[str]:
    filesystem, root = fsspec.core.url_to_fs(path)
    filesystem.invalidate_cache(root)
    found = filesystem.ls(root, detail=False) if filesystem.isdir(root) else []
    return sorted(posixpath.basename(entry.rstrip("/")) for entry in found)


def _subfolders(path: str) -> list[str]:
    return [f"{path}/{name}" for name in _names_in(path)]
