import tracemalloc

import torch

from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.data.record_set import MOST_STRINGS, RecordSet


def test_any_ids_survive_a_checkpoint_in_sorted_order():
    records = [RecordId(loader, value) for loader in ("a", 1, None) for value in ("7", 2**70, 7, -1)]
    torch.save(RecordSet(records).state_dict(), "state.pt")
    loaded = RecordSet([RecordId(None, 99)])
    loaded.load_state_dict(torch.load("state.pt", weights_only=True))
    assert list(loaded) == sorted(records) == records[::-1]
    assert all(record in loaded for record in records) and RecordId(0, 7) not in loaded


def test_an_index_takes_about_eight_bytes():
    tracemalloc.start()
    try:
        records = RecordSet(RecordId(None, 1000 * index) for index in range(100_000))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(records) == 100_000 and used < 1_000_000


def test_it_refuses_strings_beyond_its_limit():
    records = RecordSet(RecordId(None, str(index)) for index in range(MOST_STRINGS))
    assert not records.add(RecordId(None, "more")) and records.add(RecordId(None, 1))
