import csv
from pathlib import Path

import pytest

from lightning_nanwatch.data.sample_id import SampleId, SourceIndex
from lightning_nanwatch.reporting.records_csv import HEADER, BadSample, RecordsCsv, count_rows


def entry(value, loader=None, stage="train"):
    return BadSample(SampleId(loader, value), stage, "body.0 (linear)", 3)


def rows():
    with open("out/records.csv", newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_row_says_where_the_sample_is_and_what_it_did():
    record = SampleId("a", 7, SourceIndex("Digits", 40))
    RecordsCsv("out").append([BadSample(record, "train", "input", 12, 'batch["x"]', (1, 5))])
    assert rows() == [list(HEADER), ["7", "a", "40", "Digits", "train", "input", 'batch["x"]', "1 5", "12"]]


@pytest.mark.parametrize("start", "=+-@\t\r")
def test_a_formula_stays_text(start):
    text = f"{start}SUM(1,2)"
    RecordsCsv("out").append([BadSample(SampleId(text, text), "train", text, 0, text)])
    assert rows()[1].count(f"'{text}") == 4


@pytest.mark.parametrize("folder", ["out", "memory://record-list"])
def test_no_sample_is_listed_twice_after_a_resume(folder):
    ids = [5, -5, "05", "=a", "'=a", 'two\nlines, "é"', "\udc80", 2**70]
    entries = [*map(entry, ids), entry(5, 0), entry(5, stage="validation")]
    assert RecordsCsv(folder).append(entries + entries) == 10
    assert RecordsCsv(folder).append([*entries, entry(6)]) == 1
    assert count_rows(folder) == 11


def test_a_row_that_a_kill_cut_short_is_written_again():
    RecordsCsv("out").append([entry(1), entry(2)])
    file = Path("out/records.csv")
    file.write_bytes(file.read_bytes()[:-10])
    assert RecordsCsv("out").append([entry(1), entry(2)]) == 1
    assert count_rows("out") == 2


def test_a_sample_whose_write_failed_can_be_added_later():
    records = RecordsCsv("out")
    Path("out").touch()
    with pytest.raises(OSError, match="out"):
        records.append([entry(1)])
    Path("out").unlink()
    assert records.append([entry(1)]) == 1


def test_there_is_no_file_without_a_sample():
    assert RecordsCsv("out").append([]) == count_rows("out") == 0 and not Path("out").exists()


def test_a_long_list_is_written_in_larger_pieces_and_is_whole_at_the_end():
    records = RecordsCsv("out")
    records.append(entry(f"{index:01000}") for index in range(1100))
    records.append([entry(1)])
    assert count_rows("out") == 1100
    records.flush()
    assert count_rows("out") == 1101
