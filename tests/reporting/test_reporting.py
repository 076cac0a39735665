import json
from pathlib import Path

import forks
import fsspec
import pytest
import torch.nn.functional as F
from kit import BAD, NAN, Toy, batches, fit, put, scalars, texts
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn

from lightning_nanwatch import Incident, NanDetector, NanWatch
from lightning_nanwatch.incident import from_primitives
from lightning_nanwatch.reporting.ledger import CAPACITY, Ledger


def test_one_report_then_a_count_then_a_summary(capsys):
    fit(Toy(), batches(put(NAN), bad=[1, 3, 5, 7, 9], count=12), NanWatch(without=["SampleFilter"]))
    said = capsys.readouterr().err
    assert said.count("bad data in the batch") == 1
    assert [said.count(f"({count} times so far)") for count in (2, 3, 4)] == [1, 0, 1]
    assert "5 x batch[0] (train, bad_data), from step 1: skipped" in said


@pytest.mark.parametrize("bar", ["TQDMProgressBar", "RichProgressBar"])
def test_the_report_starts_on_a_line_of_its_own_beside_a_progress_bar(bar):
    Path("script.py").write_text(
        "from kit import *; import lightning_nanwatch as n;"
        f"fit(Toy(), batches(put(NAN)), n.NanWatch(), pl.callbacks.{bar}(), enable_progress_bar=True)"
    )
    run = forks.run("script.py", env={"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "150"}, merge=True)
    before, report, _ = run.stdout.partition("NaN loss at step 4")
    assert report
    assert "Epoch" in before
    assert "Epoch" not in before.rpartition("\r")[2]


def test_tensorboard_and_other_loggers_get_it_on_lightnings_axis():
    class Logging(Toy):
        def training_step(self, batch, batch_idx):
            self.log("index", float(batch_idx))
            return self.loss(*batch)

    board, table = TensorBoardLogger("."), CSVLogger("csv")
    finished = fit(Logging(), batches(put(NAN)), NanWatch(), logger=[board, table], log_every_n_steps=1)
    assert scalars(board.log_dir, "nanwatch/skipped_steps") == {step: step >= BAD for step in range(8)}
    assert scalars(board.log_dir, "index") == {step: step for step in range(8) if step != BAD}
    assert "bad data in the batch" in texts(board.log_dir, "nanwatch/incident")[0]
    assert "nanwatch/skipped_steps" in Path(table.log_dir, "metrics.csv").read_text()
    assert set(finished.callback_metrics) == {"index"}


def test_users_text_stays_text():
    class Log(nn.Module):
        def forward(self, y):
            return y.log()  # ``` <b>bold</b>

    name = "<img src=x>/```\n# *a*"
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), model.parts[name](y)))
    model.parts = nn.ModuleDict({name: Log()})
    fit(model, batches(put(-1.0, into="y")), NanWatch(), logger=(board := TensorBoardLogger(".")))
    html = markdown_to_safe_html(texts(board.log_dir, "nanwatch/incident")[0])
    assert html.count("<") == len(["<pre>", "<code>", "</code>", "</pre>"])
    assert "&lt;b&gt;bold" in html
    (folder,) = Path(board.log_dir, "nanwatch").glob("step-*")
    assert sorted(file.name for file in folder.iterdir()) == ["incident.json", "report.md"]


@pytest.mark.parametrize("dirpath", ["reports", "memory://reports"])
def test_an_incident_file_holds_the_whole_incident_and_its_last_count(dirpath):
    fit(Toy(), batches(put(NAN), bad=[1, 3, 5]), watch := NanWatch(), NanDetector(dirpath=dirpath))
    (file,) = fsspec.open_files(f"{dirpath}/*/incident.json")
    with file as opened:
        stored = json.load(opened)
    assert (stored["version"], stored["incident"]["count"]) == (1, 3)
    assert [from_primitives(stored["incident"])] == watch.incidents


def test_save_none_writes_nothing():
    fit(Toy(), batches(put(NAN)), NanWatch(), NanDetector(save="none"))
    assert not list(Path().iterdir())


@pytest.mark.own_failure
def test_a_broken_logger_and_an_unwritable_folder_cost_one_warning_each(capsys):
    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise OSError("disk full")

    Path("file").touch()
    callbacks = NanWatch(), NanDetector(dirpath="file/below")
    assert fit(Toy(), batches(put(NAN), bad=[1, 3]), *callbacks, logger=Broken(".")).global_step == 8
    said = capsys.readouterr().err
    assert (said.count("disk full"), said.count("saving an incident failed")) == (1, 1)


def test_the_ledger_is_capped_and_keeps_the_first_and_the_latest():
    ledger = Ledger()
    for step in range(300):
        ledger.add(Incident(step=step, line=step))
    assert [incident.step for incident in ledger.incidents] == [*range(20), *range(320 - CAPACITY, 300)]
