"""What the commands make of the objects that a file holds."""

import gc
from pathlib import Path

import pytest
import torch
from kit import INF, NAN, Toy, batches, fit, put

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.cli import main

CALLS = []


def noting(base, *names):
    def method(name):
        def noted(*args, **kwargs):
            CALLS.append(name)
            return getattr(base, name, lambda self: None)(*args, **kwargs)

        return noted

    return {name: method(name) for name in names}


Note = type("Note", (), noting(object, "__new__", "__reduce_ex__", "__setattr__"))
Handle = type("Handle", (), noting(object, "__del__"))
Table = type("Table", (dict,), noting(dict, "__new__", "__init__", "__setitem__"))
Row = type("Row", (list,), noting(list, "extend", "append"))


class Picky(Toy):
    def training_step(self, batch, batch_idx):
        assert batch[2].text == batch[3].text == batch[4]["row"][0]
        return self.loss(*batch[:2])


def test_replay_runs_no_method_that_makes_copies_or_finalises_a_stored_object():
    note, handle = Note(), Handle()
    note.text = handle.text = "a"
    data = [(*batch, note, handle, Table(row=Row("a"))) for batch in batches(put(NAN))]
    fit(Picky(), data, NanWatch(), NanDetector(save="replay"))
    gc.collect()
    CALLS.clear()
    assert main(["replay", ".", "--model", f"{__name__}:Picky"]) == 1
    gc.collect()
    assert CALLS == []


@pytest.mark.parametrize(
    ("state", "status"),
    [
        ({"copies": [torch.zeros(4, 3), torch.full((4,), NAN)]}, 1),
        ({"flat_ema": torch.full((7,), NAN)}, 1),
        ({"copies": [torch.zeros(4, 3)], "best_score": torch.tensor(INF), "avg_loss": torch.tensor(NAN)}, 0),
        ({"losses": torch.full((4,), NAN)}, 0),
    ],
)
def test_inspect_sees_a_callbacks_copy_of_the_weights_and_not_its_scores(state, status):
    weights = {"weight": torch.zeros(4, 3), "bias": torch.zeros(4)}
    torch.save({"state_dict": weights, "callbacks": {"Keeper": state}}, path := Path("last.ckpt"))
    assert main(["inspect", str(path)]) == status
