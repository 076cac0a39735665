"""Whole reports stay on the user's disk. No report quotes a sample's text, and no name commands the terminal."""

import csv
import json
import pickle
import shutil
import socket
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, events, fit, put, texts
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger
from torch import nn

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, OperatorRepair, SampleFilter
from lightning_nanwatch.base import errors
from lightning_nanwatch.base.text import publishable
from lightning_nanwatch.cli import main

TEXT = "Patient Ann Lee"


def dose(model, x, y):
    proprietary = y - 0.25
    return F.mse_loss(model.body(x), proprietary.log())


def length(model, x, y):
    proprietary = (model.body(x) * y).square().sum(1)
    return proprietary.sqrt().mean()


def overdosed():
    return batches(put(-7341.75, into="y"))


def blank():
    return batches(lambda x, y: y[2].zero_(), bad=range(2, 8))


def secrets_in(stored):
    secrets = ["proprietary", "7,342", str(Path(__file__).parent), str(Path.cwd()), socket.gethostname()]
    return [secret for secret in secrets if len(secret) > 4 and secret.encode() in stored]


def files_under(folder):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize(("objective", "data"), [(dose, overdosed), (length, blank)])
def test_only_the_local_files_have_the_whole_report(objective, data):
    board, watch = TensorBoardLogger(Path.cwd()), NanWatch(without="SampleFilter")
    fit(Toy(objective), data(), watch, logger=board).save_checkpoint("shared.ckpt")
    assert secrets_in(Path("shared.ckpt").read_bytes()) == []
    assert secrets_in(pickle.dumps(watch)) == []
    (stored,) = torch.load("shared.ckpt")["callbacks"]["NanDetector"]["incidents"]
    assert (stored["file"], stored["line"]) == ("test_publishing.py", watch.incidents[0].line)
    assert "proprietary" in secrets_in(files_under(f"{board.log_dir}/nanwatch"))
    assert "proprietary" in texts(board.log_dir, "nanwatch/incident")[0]


def test_a_plain_loops_state_and_its_tracker_get_no_secret(monkeypatch, tmp_path):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    model, logger = Toy(length), MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri())
    callbacks = [NanWatch(without="SampleFilter"), repair := OperatorRepair()]
    with LoopWatch(model, model.configure_optimizers(), logger=logger, callbacks=callbacks) as watch:
        for batch in blank():
            watch.step(lambda batch: model.loss(*batch), batch)
    assert repair.repairs
    assert secrets_in(json.dumps(watch.state_dict()).encode()) == []
    sent = b"".join(path.read_bytes() for path in Path("store").rglob("*.txt"))
    assert b"test_publishing.py" in sent
    assert secrets_in(sent) == []


@pytest.mark.parametrize("logger", [False, True])
def test_a_resumed_run_has_its_whole_reports_back_from_the_disk(logger):
    first, second = NanWatch(without="SampleFilter"), NanWatch(without="SampleFilter")
    fit(Toy(length), blank(), first, logger=logger).save_checkpoint("shared.ckpt")
    fit(Toy(length), blank(), second, repair := OperatorRepair(), logger=logger, ckpt_path="shared.ckpt", max_epochs=2)
    assert second.incidents == first.incidents
    assert repair.repairs[0].patch == first.incidents[0].patch is not None


def test_a_run_that_is_resumed_elsewhere_counts_on_and_finds_the_line_again():
    fit(Toy(dose), overdosed(), NanWatch()).save_checkpoint("shared.ckpt")
    shutil.rmtree("nanwatch")
    fit(Toy(dose), overdosed(), watch := NanWatch(), ckpt_path="shared.ckpt", max_epochs=2)
    (incident,) = watch.incidents
    assert (incident.count, incident.file) == (2, __file__)
    assert "proprietary" in incident.source


def test_ids_that_are_absolute_paths_stay_in_the_list_alone():
    class ByPath(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch[:2])

    named = enumerate(batches(put(NAN), bad=[1, 3, 5]))
    data = [(x, y, [f"{Path.cwd()}/{index}-{row}.png" for row in range(6)]) for index, (x, y) in named]
    fit(ByPath(), data, NanWatch(), SampleFilter(id_key=2)).save_checkpoint("shared.ckpt")
    assert secrets_in(Path("shared.ckpt").read_bytes()) == []
    assert f"{Path.cwd()}/1-2.png" in Path("nanwatch/records.csv").read_text()


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (r"at C:\Users\Ann Lee\net.py:3, and (/a/b.py:4)", "at net.py:3, and (b.py:4)"),
        ("/a/b.py:3 is repaired; sqrt at /c/d.py:4", "b.py:3 is repaired; sqrt at d.py:4"),
        ("0/0 in enc/head, or x / y", "0/0 in enc/head, or x / y"),
        ("a`b in `x = '`'`.", "a...."),
    ],
)
def test_paths_and_quotes_go_and_formulas_stay(text, left):
    assert publishable(text) == left


def by_format(text):
    raise ValueError("no dose in %s, so give up" % text.upper())  # noqa: UP031


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (by_format, "ValueError: `no dose in ..., so give up`"),
        (float, "ValueError: `could not convert string to float: '...'`"),
        (lambda text: int(text * 20), "ValueError: `invalid literal for int() with base 10: '...`"),
        (lambda text: text.shape, "AttributeError: `'str' object has no attribute 'shape'`"),
        (lambda text: getattr(torch.ones(1), text), "AttributeError: `'...'`"),
        ({}.__getitem__, "KeyError: `'...'`"),
        (lambda text: torch._check(False, lambda: text), "RuntimeError: `...`"),
        (lambda text: torch.ones(2).view(3), "RuntimeError: `shape '[3]' is invalid for input of size 2`"),
    ],
)
def test_an_exception_keeps_the_programs_words_and_not_the_samples(work, words):
    with pytest.raises((ValueError, KeyError, RuntimeError, AttributeError)) as raised:
        work(TEXT)
    assert errors.describe(raised.value) == words


def test_a_replay_that_raises_with_a_samples_text_is_reported_without_it(caplog):
    seen = set()

    class Once(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx in seen:
                raise ValueError(f"twice: {batch[2]}")
            seen.add(batch_idx)
            return self.loss(*batch[:2])

    fit(Once(), [(*batch, TEXT) for batch in batches(put(NAN))], watch := NanWatch())
    assert "ValueError" in str(watch.incidents[0])
    assert TEXT not in caplog.text
    assert TEXT.encode() not in files_under("nanwatch")


def test_control_characters_in_a_name_are_spelled_out(capsys):
    name = "head\x1b[2J\x9b\r\nforged"
    model = Toy(lambda model, x, y: F.mse_loss(model.parts[name](model.body(x) + y * 1e38), y))
    model.parts = nn.ModuleDict({name: nn.Linear(3, 3)})
    model.parts[name].weight.data.fill_(9)
    loggers = table, board = CSVLogger("table"), TensorBoardLogger("board")
    data = [(x, y * (index == 4)) for index, (x, y) in enumerate(batches())]
    finished = fit(model, data, NanWatch(), NanDetector(dirpath="saved"), logger=loggers, log_every_n_steps=2)
    model.parts[name].bias.data.fill_(NAN)
    finished.save_checkpoint("last.ckpt")
    assert (main(["show", "saved"]), main(["inspect", "last.ckpt"])) == (0, 1)
    with open(f"{table.log_dir}/metrics.csv", newline="") as file:
        columns = next(csv.reader(file))
    for output in (*capsys.readouterr(), " ".join(columns), " ".join(events(board.log_dir).Tags()["scalars"])):
        assert r"head\x1b[2J\x9b\r\nforged" in output
        assert not set(output) & set("\x1b\x9b\r")
