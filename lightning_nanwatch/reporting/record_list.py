"""``records.csv`` in the incident directory: one row for each guilty record, and no data values."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import fsspec

from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.data.record_set import RecordSet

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
_STAGE = HEADER.index("stage")
# A spreadsheet takes the first six for the start of a formula. With the apostrophe, taking one off gives the id back.
_NEED_AN_APOSTROPHE = ("=", "+", "-", "@", "\t", "\r", "'")


@dataclass(frozen=True)
class Entry:
    record: RecordId
    stage: str
    culprit: str
    first_step: int
    field: str | None = None
    columns: tuple[int, ...] = ()


class RecordList:
    """Only one process may write it. A record is listed once for each stage, also across resumed runs.

    For each stage it lists as many as a ``RecordSet`` holds: a million, of which 100,000 may have strings as ids.
    """

    def __init__(self, dirpath: str) -> None:
        self._dirpath, self.path = dirpath, f"{dirpath}/{FILE_NAME}"
        self._listed: dict[str, RecordSet] | None = None

    def append(self, entries: Iterable[Entry]) -> int:
        """Returns how many rows were added. The file is made with its first row."""
        # After a failed write, the file is read again to learn what it holds.
        listed, self._listed = self._listed, None
        if listed is None:
            listed = defaultdict(RecordSet)
            for row in _rows(self._dirpath):
                listed[row[_STAGE]].add(_key(row))
        rows = [row for row in map(_cells, entries) if listed[row[_STAGE]].add(_key(row))]
        if rows:
            self._write(rows)
        self._listed = listed
        return len(rows)

    def _write(self, rows: list[list[str]]) -> None:
        filesystem, root = fsspec.core.url_to_fs(self._dirpath)
        path, text = f"{root}/{FILE_NAME}", io.StringIO()
        size = filesystem.size(path) if filesystem.exists(path) else 0
        if not size:
            filesystem.makedirs(root, exist_ok=True)
            csv.writer(text).writerow(HEADER)
        elif filesystem.cat_file(path, start=size - 1) != b"\n":  # a run was killed while it wrote
            text.write("\r\n")
        csv.writer(text).writerows(rows)
        with filesystem.open(path, "ab" if size else "wb") as file:
            file.write(text.getvalue().encode())


def count_records(dirpath: str) -> int:
    """The rows of the list in this directory. 0 if there is none."""
    return sum(1 for _ in _rows(dirpath))


def _rows(dirpath: str) -> Iterator[list[str]]:
    filesystem, root = fsspec.core.url_to_fs(dirpath)
    if filesystem.exists(path := f"{root}/{FILE_NAME}"):
        with filesystem.open(path, "r", encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from (row for row in csv.reader(file) if len(row) >= len(HEADER) and row[0:2] != list(HEADER[:2]))


def _cells(entry: Entry) -> list[str]:
    record, underneath = entry.record, entry.record.underneath
    where = (underneath.index, underneath.dataset) if underneath else (None, None)
    columns = " ".join(map(str, entry.columns))
    values = (record.value, record.loader, *where, entry.stage, entry.culprit, entry.field, columns, entry.first_step)
    return [_as_text(value) for value in values]


def _as_text(value: object) -> str:
    """
    >>> _as_text("=1+1"), _as_text(7), _as_text(None)
    ("'=1+1", '7', '')
    """
    text = "" if value is None else str(value).encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_NEED_AN_APOSTROPHE) else text


def _key(row: list[str]) -> RecordId:
    """From the cells, since a row that is read back doesn't tell 7 from "7"."""
    record, loader = row[:2]
    return RecordId(loader, int(record.lstrip("'")) if re.fullmatch(r"0|('-)?[1-9][0-9]{0,18}", record) else record)
