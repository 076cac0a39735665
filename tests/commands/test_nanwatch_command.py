import argparse
import collections
import dataclasses
import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import forks
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, fp16, loader, put, trainer

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.cli import main
from lightning_nanwatch.replay import saved_steps
from lightning_nanwatch.reporting import incident_files

ROOT = Path(__file__).parents[2]


def saving():
    return NanWatch(), NanDetector(save="replay", dirpath="saved")


def nanwatch(*arguments):
    return forks.run(Path(sys.executable).with_name("nanwatch"), *arguments)


def test_the_demos_incident_replays_in_a_fresh_process_and_passes_once_the_line_is_fixed():
    digits = pytest.importorskip("digits")
    digits.train("demo", list(saving()), max_steps=45, enable_progress_bar=False)
    source = Path(shutil.copy(ROOT / "examples/digits.py", "."))
    before = nanwatch("replay", "saved", "--model", "digits:Digits")
    assert (before.returncode, before.stderr) == (1, "")
    assert "standardize, div" in before.stdout
    assert "the same culprit" in before.stdout
    source.write_text(
        source.read_text().replace("centred.std(1, keepdim=True)", "(centred.std(1, keepdim=True) + 1e-6)")
    )
    assert nanwatch("replay", "saved", "--model", "digits:Digits").returncode == 0


@dataclasses.dataclass(frozen=True)
class Pair:
    x: np.ndarray
    y: dict


class Chancy(Toy):
    """Fails only with the same random numbers, carried state and position."""

    def __init__(self, floor: float = 0.0):
        super().__init__()
        self.floor, self.calls, self.generator = floor, 0, torch.Generator().manual_seed(0)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        draws = random.random() + np.random.rand() + torch.rand(()) + torch.rand((), generator=self.generator)
        chance = (draws * 1000 + self.calls + self.global_step + batch_idx + self.current_epoch).floor() % 29
        return F.mse_loss(self.body(torch.from_numpy(batch.x)), batch.y["y"]) / (chance + self.floor)

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setitem(sys.modules, "here", sys.modules[__name__])


@pytest.mark.parametrize("accumulate", [1, 3])
def test_randomness_state_and_dataclasses_are_restored_and_a_config_can_hold_the_fix(accumulate, here, capsys):
    pytest.importorskip("jsonargparse")
    data = [Pair(x.numpy(), {"y": y}) for x, y in batches(count=9)]
    fit(Chancy(), data, *saving(), max_epochs=12, accumulate_grad_batches=accumulate)
    assert main(["replay", "saved", "--model", "here:Chancy"]) == 1
    assert "the same culprit" in capsys.readouterr().out
    Path("fixed.yaml").write_text("model:\n  floor: 1e-4\n")
    assert main(["replay", "saved", "--model", "here:Chancy", "--config", "fixed.yaml"]) == 0
    assert main(["replay", "saved", "--config", "fixed.yaml"]) == 2
    assert "add --model" in capsys.readouterr().err


def test_a_config_that_names_its_class_needs_no_model(capsys):
    digits = pytest.importorskip("digits")
    pytest.importorskip("jsonargparse")
    fit(digits.Digits(width=8), [(torch.zeros(4, 64), torch.zeros(4).long())], *saving())
    Path("config.yaml").write_text("model:\n  class_path: digits.Digits\n  init_args: {width: 8, lr: 1e-4}\n")
    assert main(["replay", "saved", "--config", "config.yaml"]) == 1
    assert main(["replay", "saved", "--model", "digits:Digits"]) == 2
    assert "[8" in capsys.readouterr().err


class Bright(Toy):
    def loss(self, x, y):
        hidden = self.body[0](x)
        return self.body[2](hidden).mean() * 1e-4

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


@pytest.mark.parametrize("stage", ["fit", "validate"])
def test_another_precision_can_be_tried(stage, here):
    getattr(trainer(*saving(), **fp16()), stage)(Bright(), loader(batches(put(1e5))))
    assert main(["replay", "saved", "--model", "here:Bright"]) == 1
    assert main(["replay", "saved", "--model", "here:Bright", "--precision", "bf16-mixed"]) == 0


def test_pdb_stops_in_the_users_frame(here, monkeypatch, capsys):
    fit(Bright(), batches(put(1e5)), *saving(), **fp16())
    monkeypatch.setattr("sys.stdin", io.StringIO("p x.max().item(), 'hidden' in locals()\nc\n"))
    assert main(["replay", "saved", "--model", "here:Bright", "--pdb"]) == 1
    assert "(100000.0, False)" in capsys.readouterr().out


def test_training_data_is_written_only_on_request(capsys):
    fit(Toy(), batches(put(NAN)), NanWatch())
    written = {file.name for file in Path().rglob("[!.]*") if file.is_file()}
    assert written == {"incident.json", "report.md", "summary.json", "report.html"}
    assert main(["show", "."]) == 0
    assert "bad data in the batch" in capsys.readouterr().out
    assert main(["replay", ".", "--model", "kit:Toy"]) == 2
    assert "save='replay'" in capsys.readouterr().err


def test_folders_and_replays_are_capped(monkeypatch):
    monkeypatch.setattr(incident_files, "MOST_FOLDERS", 4)
    monkeypatch.setattr(incident_files, "MOST_REPLAYS", 2)

    class Keyed(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch[batch_idx])

    fit(Keyed(), [{index: batch} for index, batch in enumerate(batches(put(NAN), bad=range(6)))], *saving())
    assert (len(list(Path("saved").glob("step-*"))), len(list(Path("saved").glob("*/replay.pt")))) == (4, 2)


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("incident.json", lambda file: file.write_bytes(file.read_bytes()[:50]), "truncated"),
        ("incident.json", lambda file: file.write_text("[1]"), "not a file of"),
        (
            "incident.json",
            lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 2})),
            "newer",
        ),
        ("replay.pt", lambda file: file.write_bytes(file.read_bytes()[:500]), "truncated"),
        ("replay.pt", lambda file: torch.save(argparse.Namespace(), file), "not a file of"),
        ("replay.pt", lambda file: torch.save(torch.load(file) | {"version": 2}, file), "newer"),
    ],
)
def test_a_damaged_file_gets_one_line_that_names_the_cause(name, damage, cause, capsys):
    fit(Toy(), batches(put(NAN)), *saving())
    damage(next(Path("saved").glob(f"*/{name}")))
    capsys.readouterr()
    assert main(["replay", "saved", "--model", "kit:Toy"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line
    assert cause in line


def test_inspect_lists_what_is_wrong_in_any_checkpoint(capsys):
    fit(Toy(), batches()).save_checkpoint("model.ckpt")
    assert main(["inspect", "model.ckpt"]) == 0
    stored = torch.load("model.ckpt") | {"hyper_parameters": argparse.Namespace(folder=Path("data"))}
    stored["optimizer_states"][0]["state"][2]["exp_avg_sq"][0, :2] = NAN
    stored["state_dict"]["body.0.bias"] = torch.full((10,), 40_000.0).half()
    torch.save(stored, "model.ckpt")
    assert main(["inspect", "model.ckpt"]) == 1
    said = capsys.readouterr().out
    assert 'non-finite  optimizer_states[0]["state"][2]["exp_avg_sq"] (float32): 2 of 30' in said
    assert 'near limit  state_dict["body.0.bias"] (float16): reaches 40,000, 0.7 bits left' in said
    Path("model.ckpt").write_bytes(Path("model.ckpt").read_bytes()[:999])
    assert main(["inspect", "model.ckpt"]) == 2
    assert "truncated" in capsys.readouterr().err


def test_any_batch_survives_a_file_that_loads_with_weights_only():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    batch = [collections.OrderedDict(a=(1, None, "b")), collections.UserDict({3: {2.5}}), np.float32(2), packed]
    torch.save(saved_steps.encode(batch), "batch.pt")
    back = saved_steps.decode(torch.load("batch.pt", weights_only=True), torch.device("cpu"))
    assert (back[:3], list(map(type, back))) == (batch[:3], list(map(type, batch)))
    assert back[3].batch_sizes.tolist() == [2, 1]


def test_a_config_without_jsonargparse_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jsonargparse", None)
    assert main(["replay", str(ROOT / "tests/stored/incident-v1"), "--config", "config.yaml"]) == 2
    assert "pip install 'jsonargparse[signatures]'" in capsys.readouterr().err


def test_a_reader_that_stops_early_gets_no_complaint():
    command = [Path(sys.executable).with_name("nanwatch"), "show", ROOT / "tests/stored"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


class Rooted(Toy):
    def loss(self, x, y):
        size = (self.body(x) * y).square().sum(1).sqrt().mean()
        return size + x.std(1).log().mean()


def zero_row(x, y):
    y[2] = 0


def test_the_stable_form_can_be_tried(here, capsys):
    fit(Rooted(), batches(zero_row), *saving())
    assert main(["replay", "saved", "--model", "here:Rooted"]) == 1
    assert ".masked_fill(edge, 0)" in capsys.readouterr().out
    assert main(["replay", "saved", "--model", "here:Rooted", "--repair"]) == 0
    assert "With a stable form of sqrt at" in capsys.readouterr().out


def test_a_step_is_replayed_with_the_repairs_that_it_ran_under(here, capsys):
    data = batches(zero_row, bad=range(8))
    data[6][0][1] = 1
    fit(Rooted(), data, *saving())
    (later,) = Path("saved").glob("*0006*")
    assert main(["replay", str(later), "--model", "here:Rooted", "--repair"]) == 1
    said = capsys.readouterr().out
    assert "is repaired, as it was" in said and "the same culprit" in said and "No stable form applies" in said
