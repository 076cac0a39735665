"""What a replay may not do, and what becomes of a run whose step cannot be repeated."""

import contextlib
import cProfile
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, batches, fit, fp16, is_finite, marked_line, put, trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import MLFlowLogger
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch, Rollback


def noting(objective):
    def noted(model, x, y):
        with open("notes", "a") as file:  # here
            file.write("x")
        return objective(model, x, y)

    return noted


def log_of_y(model, x, y):
    return F.mse_loss(model.body(x), y.log())


def with_blanks(*rows):
    x, y = torch.rand(2, 48, 3, generator=torch.Generator().manual_seed(0)) + 0.1
    y[list(rows)] = -1
    return DataLoader(TensorDataset(x, y), 6)


def test_the_line_that_reaches_outside_is_named_once(caplog):
    objective = noting(log_of_y)
    fit(Toy(objective), batches(put(-1.0, into="y"), bad=[2, 4]), watch := NanWatch())
    assert Path("notes").read_text() == "x" * 8
    assert f"writes to a file at test_confinement.py:{marked_line(objective)}" in watch.incidents[0].cause
    assert (watch.incidents[0].count, caplog.text.count("training_step: the step writes")) == (2, 1)


def test_a_way_out_that_only_a_trial_takes_is_closed_too():
    def objective(model, x, y):
        if len(x) < 6:
            Path("short").touch()
        return log_of_y(model, x, y)

    trainer(watch := NanWatch()).fit(model := Toy(objective), with_blanks(8, 14, 20, 26))
    assert not Path("short").exists()
    assert (watch.incidents[0].op, is_finite(model)) == ("log", True)


def test_a_transfer_hook_does_not_get_out_of_a_trial():
    class Notes(Toy):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            with open("notes", "a") as file:
                file.write("x")
            return batch[0], batch[1].log()

    trainer(NanWatch()).fit(Notes(), with_blanks(8))
    assert Path("notes").read_text() == "x" * 8


@pytest.mark.parametrize("leave", [sys.exit, lambda model: setattr(model.trainer, "should_stop", True)])
def test_a_trial_cannot_end_the_run(leave):
    def objective(model, x, y):
        if len(x) < 6:
            leave(model)
        return log_of_y(model, x, y)

    (finished := trainer(NanWatch())).fit(Toy(objective), with_blanks(8))
    assert finished.global_step == 8


def test_a_step_that_does_not_repeat_itself_is_replayed_once(caplog):
    calls = []

    def objective(model, x, y):
        calls.append(None)
        return F.mse_loss(model.body(x), y) * (NAN if len(calls) in (3, 6, 8) else 1)

    fit(model := Toy(objective), batches(count=10), watch := NanWatch())
    assert (len(calls), watch.incidents[0].kind, is_finite(model)) == (11, "not_reproduced", True)
    assert "did not repeat itself in a replay (it was finite)" in caplog.text


def test_a_step_that_raises_before_it_writes_is_still_skipped():
    def objective(model, x, y):
        if not (target := y.log()).isfinite().all():
            raise ValueError("no good")
        return noting(lambda *_: F.mse_loss(model.body(x), target))(model, x, y)

    finished = fit(Toy(objective), batches(put(-1.0, into="y"), bad=[2, 4]), NanWatch())
    assert (finished.global_step, Path("notes").read_text()) == (8, "x" * 6)


def test_such_a_run_still_goes_wider():
    objective = noting(lambda model, x, y: (model.body(x) + 400).square().float().mean().log())
    finished = fit(model := Toy(objective, body=lambda: torch.nn.Linear(3, 3)), batches(count=14), NanWatch(), **fp16())
    assert (finished.precision != "16-mixed", is_finite(model), len(Path("notes").read_text())) == (True, True, 14)


def test_such_a_run_is_still_rolled_back():
    class Spoils(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == BAD:
                self.body[0].weight.data[0] = NAN

    fit(model := Spoils(noting(log_of_y)), batches(), NanWatch(), rollback := Rollback())
    assert (rollback.rollbacks, is_finite(model), len(Path("notes").read_text())) == (1, True, 8)


def test_a_progress_bar_and_mlflow_are_silenced_and_cost_no_diagnosis(capsys, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def objective(model, x, y):
        model.print("mark")
        model.logger.experiment.log_metric(model.logger.run_id, "theirs", len(x), step=model.global_step)
        return log_of_y(model, x, y)

    logger = MLFlowLogger(tracking_uri=f"file:{tmp_path}/runs")
    made = trainer(watch := NanWatch(), TQDMProgressBar(), enable_progress_bar=True, logger=logger)
    made.fit(Toy(objective), with_blanks(8))
    history = mlflow.MlflowClient(f"file:{tmp_path}/runs").get_metric_history(logger.run_id, "theirs")
    assert (watch.incidents[0].records, len(history), capsys.readouterr().out.count("mark")) == ((8,), 8, 8)


def test_another_thread_goes_on_printing_and_writing(capsys):
    asked, done = threading.Event(), threading.Event()

    def other():
        asked.wait(20)
        print("mark")
        Path("theirs").touch()
        done.set()

    def objective(model, x, y):
        if sys.getprofile() is not None:
            asked.set()
            done.wait(20)
        return log_of_y(model, x, y)

    threading.Thread(target=other).start()
    fit(Toy(objective), batches(put(-1.0, into="y")), watch := NanWatch())
    assert (Path("theirs").exists(), capsys.readouterr().out.count("mark"), watch.incidents[0].op) == (True, 1, "log")


def test_a_module_that_a_replay_imports_first_may_write_its_cache(monkeypatch):
    Path("imported_late.py").write_text("open('made_by_the_import', 'w').close()")
    monkeypatch.syspath_prepend(os.getcwd())

    def objective(model, x, y):
        if len(x) < 6:
            __import__("imported_late")
        return log_of_y(model, x, y)

    trainer(watch := NanWatch()).fit(Toy(objective), with_blanks(8))
    assert watch.incidents[0].records == (8,)


def test_a_profiler_goes_on_after_a_replay():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        fit(Toy(log_of_y), batches(put(-1.0, into="y")), watch := NanWatch())
        afterwards()
    assert watch.incidents[0].op == "log"
    assert afterwards.__code__ in [entry.code for entry in profile.getstats()]


def test_a_signal_waits_for_the_live_weights_and_its_exception_is_not_swallowed():
    seen = []

    def handler(*_):
        seen.append((model.body[0].weight.clone(), sys.getprofile()))
        raise TimeoutError

    def objective(model, x, y):
        if len(x) < 6:
            signal.raise_signal(signal.SIGUSR2)
        return log_of_y(model, x, y)

    model, before = Toy(objective), signal.signal(signal.SIGUSR2, handler)
    try:
        with pytest.raises(TimeoutError):
            trainer(NanWatch()).fit(model, with_blanks(8))
        assert signal.getsignal(signal.SIGUSR2) is handler
    finally:
        signal.signal(signal.SIGUSR2, before)
    ((weight, profile),) = seen
    assert torch.equal(weight, model.body[0].weight) and profile is None


def test_a_second_ctrl_c_gets_out_of_a_replay():
    replays = []

    def objective(model, x, y):
        if sys.getprofile() is not None:
            replays.append("began")
            signal.raise_signal(signal.SIGINT)
            replays.append("went on")
            signal.raise_signal(signal.SIGINT)
            replays.append("hung")
        return log_of_y(model, x, y)

    before, model = signal.signal(signal.SIGINT, signal.default_int_handler), Toy(objective)
    try:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):  # Lightning 2.2 returns instead
            fit(model, batches(put(-1.0, into="y")), NanWatch())
    finally:
        signal.signal(signal.SIGINT, before)
    assert model.trainer.interrupted and replays == ["began", "went on"]


def test_routine_overflows_are_never_replayed():
    calls = []
    objective = lambda model, x, y: calls.append(None) or F.mse_loss(model.body(x), y)  # noqa: E731
    finished = fit(Toy(objective), batches(count=20), NanWatch(), **fp16(2.0**28))
    assert (len(calls), finished.precision_plugin.scaler.get_scale() < 2**20) == (20, True)


@pytest.mark.parametrize("first_write", [0, BAD])
def test_a_skip_undoes_a_write_to_a_large_array_or_names_it(first_write):
    class Remembers(Toy):
        def training_step(self, batch, batch_idx):
            if batch_idx >= first_write:
                self.bank[batch_idx] = 1
            return super().training_step(batch, batch_idx)

    model = Remembers(bank=lambda: np.zeros((8, 2000)), table=lambda: np.zeros(20_000))
    fit(model, batches(put(NAN), bad=[BAD, 6]), watch := NanWatch())
    notes = " ".join(note for incident in watch.incidents for note in incident.notes)
    assert (model.bank[BAD].any(), "changes bank, which had no copy" in notes) == (bool(first_write),) * 2
    assert model.bank[5].all() and not model.bank[6].any() and model.table.flags.writeable
