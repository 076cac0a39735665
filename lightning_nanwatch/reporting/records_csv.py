"""``records.csv`` in the incident directory: one row for each bad sample, and no data values."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import fsspec

from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.data.sample_id import SampleId, SampleSet
from lightning_nanwatch.reporting.run_directory import write_whole

FILE_NAME = "records.csv"
HEADER = (
    "record",
    "loader",
    "index_underneath",
    "dataset_underneath",
    "stage",
    "culprit",
    "field",
    "columns",
    "first_step",
)
_ALWAYS_REWRITTEN = 2**12
"""In bytes. A longer list is written again once it has grown by ``_LEAST_GROWTH``, and at the end."""
_LEAST_GROWTH = 0.1
_STAGE = HEADER.index("stage")
# A spreadsheet takes the first six for the start of a formula. With the apostrophe, taking one off gives the id back.
_NEED_AN_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "'")


class RecordsCsv:
    """Only one process may write it. A sample is listed once for each stage, also across resumed runs.

    For each stage it lists as many as a ``SampleSet`` holds: a million, of which 100,000 may have strings as ids.
    """

    def __init__(self, dirpath: str) -> None:
        self._dirpath, self.path = dirpath, f"{dirpath}/{FILE_NAME}"
        self._listed: defaultdict[str, SampleSet] | None = None
        self._unwritten = bytearray()
        self._size = 0

    def append(self, samples: Iterable[BadSample], *, unless_named: bool = False) -> int:
        """Returns how many rows were added. ``unless_named`` leaves out an id that is listed for any loader."""
        rows = list(map(_cells, samples))
        if unless_named:
            self.flush()
            named = {(row[0], row[_STAGE]) for row in _rows(self._dirpath)}
            rows = [row for row in rows if (row[0], row[_STAGE]) not in named]
        return self._add(rows)

    def copy_from(self, dirpath: str) -> None:
        self._add(_rows(dirpath))

    def flush(self) -> None:
        """The file is made with its first row. It is never appended to, since a kill would leave half a row."""
        if not self._unwritten:
            return
        filesystem, path = fsspec.core.url_to_fs(self.path)
        unwritten, self._unwritten = self._unwritten, bytearray()
        listed, self._listed = self._listed, None  # after a failed write, the file is read again
        earlier = filesystem.cat_file(path) if filesystem.exists(path) else b""
        whole = (earlier[: earlier.rfind(b"\n") + 1] or _line(HEADER)) + unwritten
        write_whole(self.path, lambda file: file.write(whole), f"{self._dirpath}/.draft-records")
        self._listed, self._size = listed, len(whole)

    def _add(self, rows: Iterable[list[str]]) -> int:
        if self._listed is None:
            listed = defaultdict[str, SampleSet](SampleSet)
            for row in _rows(self._dirpath):
                listed[row[_STAGE]].add(_key(row))
            self._listed = listed
        lines = [_line(row) for row in rows if self._listed[row[_STAGE]].add(_key(row))]
        self._unwritten += b"".join(lines)
        if self._size < _ALWAYS_REWRITTEN or len(self._unwritten) > _LEAST_GROWTH * self._size:
            self.flush()
        return len(lines)


def count_rows(dirpath: str) -> int:
    """The rows of the list in this directory. 0 if there is none."""
    return sum(1 for _ in _rows(dirpath))


def _rows(dirpath: str) -> Iterator[list[str]]:
    filesystem, root = fsspec.core.url_to_fs(dirpath)
    if filesystem.exists(path := f"{root}/{FILE_NAME}"):
        with filesystem.open(path, "r", encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from (row for row in csv.reader(file) if len(row) >= len(HEADER) and row[0:2] != list(HEADER[:2]))


def _line(row: Iterable[str]) -> bytes:
    csv.writer(text := io.StringIO()).writerow(row)
    return text.getvalue().encode()


def _cells(sample: BadSample) -> list[str]:
    sample_id, underneath = sample.id, sample.id.underneath
    where = (underneath.index, underneath.dataset) if underneath else (None, None)
    columns = " ".join(map(str, sample.columns))
    values = (
        sample_id.value,
        sample_id.loader,
        *where,
        sample.stage,
        sample.culprit,
        sample.field,
        columns,
        sample.first_step,
    )
    return [_as_text(value) for value in values]


def _as_text(value: object) -> str:
    """
    >>> _as_text("=1+1"), _as_text(7), _as_text(None)
    ("'=1+1", '7', '')
    """
    text = "" if value is None else str(value).encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_NEED_AN_APOSTROPHE) else text


def _key(row: list[str]) -> SampleId:
    """From the cells, since a row that is read back doesn't tell 7 from "7"."""
    value, loader = row[:2]
    return SampleId(loader, int(value.lstrip("'")) if re.fullmatch(r"0|('-)?[1-9][0-9]{0,18}", value) else value)
