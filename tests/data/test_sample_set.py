import tracemalloc

import torch

from lightning_nanwatch.data.sample_id import MOST_STRINGS, SampleId, SampleSet


def test_any_ids_survive_a_checkpoint_in_sorted_order():
    records = [SampleId(loader, value) for loader in ("a", 1, None) for value in ("7", 2**70, 7, -1)]
    torch.save(SampleSet(records).state_dict(), "state.pt")
    loaded = SampleSet([SampleId(None, 99)])
    loaded.load_state_dict(torch.load("state.pt", weights_only=True))
    assert list(loaded) == sorted(records) == records[::-1]
    assert all(record in loaded for record in records) and SampleId(0, 7) not in loaded


def test_an_index_takes_about_eight_bytes():
    tracemalloc.start()
    try:
        records = SampleSet(SampleId(None, 1000 * index) for index in range(100_000))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(records) == 100_000 and used < 1_000_000


def test_it_refuses_strings_beyond_its_limit():
    records = SampleSet(SampleId(None, str(index)) for index in range(MOST_STRINGS))
    assert not records.add(SampleId(None, "more")) and records.add(SampleId(None, 1))
