"""``nanwatch inspect`` opens every sound file, runs none of its code, and is right about those that it cannot open."""

import argparse
import collections
import dataclasses
import enum
import fractions
import functools
import os
import pickle
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
from kit import NAN, Toy, batches, fit

from lightning_nanwatch.cli import main


class Phase(enum.Enum):
    WARM = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Average:
    value: object


class Table(dict):
    pass


class History(list):
    pass


class Tagged(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "first second")

HOLDERS = {
    "defaultdict": (lambda value: collections.defaultdict(list, a=[value]), '["a"][0]'),
    "deque": (lambda value: collections.deque([1, value], maxlen=3), "[1]"),
    "counter": (lambda value: collections.Counter(a=value), '["a"]'),
    "set": (lambda value: {value}, "[0]"),
    "dataclass": (Average, "[0]"),
    "enum key": (
        lambda value: {Phase.WARM: value},
        "[Phase.WARM]" if b"WARM" in pickle.dumps(Phase.WARM) else "[Phase(1)]",
    ),
    "namespace": (lambda value: argparse.Namespace(a=value, b=Path("data"), c=fractions.Fraction(1, 3)), ".a"),
    "dict subclass": (lambda value: Table(a=value), '["a"]'),
    "list subclass": (lambda value: History([value]), "[0]"),
    "namedtuple": (lambda value: Pair(np.float32(1), value), "[1]"),
    "array": (lambda value: value.numpy().astype(">f8"), ""),
    "parameter": (torch.nn.Parameter, ""),
    "tensor subclass": (lambda value: value.as_subclass(Tagged), ""),
    "sparse": (torch.Tensor.to_sparse, ""),
    "deep": (lambda value: functools.reduce(lambda inner, _: [inner], range(20), value), "[0]" * 20),
}
FORMS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}, "protocol 5": {"pickle_protocol": 5}}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_tensor_is_found_in_whatever_holds_it(holder, form, capsys):
    hold, path = HOLDERS[holder]
    for value, status in ((1.0, 0), (NAN, 1)):
        torch.save({"extra": hold(torch.tensor([2.0, value]))}, "model.ckpt", **FORMS[form])
        assert main(["inspect", "model.ckpt"]) == status
    assert f"non-finite  extra{path} (float" in capsys.readouterr().out


@pytest.mark.parametrize("form", FORMS)
def test_a_trainers_checkpoint_opens_with_odd_things_in_it(form, capsys):
    fit(Toy(), batches()).save_checkpoint("model.ckpt")
    loop = History()
    loop.append(loop)
    odd = [loop, np.random.default_rng(0), np.array([None, "a"]), np.zeros(0), torch.zeros(0), range(3), Table.fromkeys]
    odd += [torch.nn.Linear(2, 2), torch.Generator().get_state(), torch.device("cpu"), torch.ones(1, device="meta")]
    torch.save(torch.load("model.ckpt") | {"odd": odd}, "model.ckpt", **FORMS[form])
    assert main(["inspect", "model.ckpt"]) == 0
    assert capsys.readouterr().out.endswith("tensors of floats, 0 of them non-finite\n")


@pytest.mark.parametrize("form", FORMS)
def test_none_of_the_files_code_runs(form):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    torch.save({"extra": MakesAFolder(), "weight": torch.tensor(NAN)}, "model.ckpt", **FORMS[form])
    assert main(["inspect", "model.ckpt"]) == 1
    assert not Path("made").exists()


@pytest.mark.parametrize("path", ["model.safetensors", "model.bin", "memory://inspected/model.safetensors"])
def test_a_safetensors_file_is_read_whatever_its_name(path, capsys):
    weights = {"a": torch.tensor([1, NAN]).bfloat16(), "b": torch.tensor([3e4]), "ids": torch.arange(2)}
    weights["c"] = torch.tensor([448, NAN]).to(torch.float8_e4m3fn)
    with fsspec.open(path, "wb") as file:
        file.write(safetensors.torch.save(weights, {"format": "pt"}))
    assert main(["inspect", path]) == 1
    said = capsys.readouterr().out
    assert "non-finite  a (bfloat16): 1 of 2" in said
    assert "near limit  b (float32)" in said
    assert "3 tensors of floats, 2 of them non-finite" in said


@pytest.mark.parametrize("kept", [0, 40, 200, -3])
@pytest.mark.parametrize("form", ["zip", "legacy", "safetensors"])
def test_a_file_that_was_cut_short_is_called_truncated(form, kept, capsys):
    save = safetensors.torch.save_file if form == "safetensors" else functools.partial(torch.save, **FORMS[form])
    save(Toy().state_dict(), "model")
    Path("model").write_bytes(Path("model").read_bytes()[:kept])
    assert main(["inspect", "model"]) == 2
    assert "truncated" in capsys.readouterr().err


def zip_of_text(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes/a.txt", "a")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: Path(path).write_text("epoch,loss\n0,1.5\n"), "not a torch checkpoint"),
        (zip_of_text, "not a torch checkpoint"),
        (lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(path), "TorchScript"),
        (lambda path: Path(path).write_bytes(safetensors.torch.save({"a": torch.ones(1)}) + b"more"), "damaged"),
    ],
)
def test_a_whole_file_that_cannot_be_read_is_not_called_truncated(write, cause, capsys):
    write("model")
    assert main(["inspect", "model"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert "truncated" not in line
