"""W&B and MLflow, with their real clients on local files, and what any logger but TensorBoard's is sent."""

import csv
import dataclasses
import logging
from collections import Counter
from pathlib import Path

import pytest
from kit import NAN, Toy, assert_same, batches, events, fit, put
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import nn

from lightning_nanwatch import LoopWatch, NanWatch


class Logging(Toy):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := self.loss(*batch))
        return loss


class Root(nn.Module):
    def forward(self, proprietary):
        return proprietary.sqrt()


def run(logger, watch=None, spoil=None):
    return fit(Logging(), batches(spoil), watch or NanWatch(), logger=logger, log_every_n_steps=2)


def test_mlflow_has_the_report_the_verdict_and_the_pictures(monkeypatch, tmp_path):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri())
    run(logger, watch := NanWatch(), put(NAN))
    client = logger.experiment
    files = [each.path for each in client.list_artifacts(logger.run_id, "nanwatch")]
    (report,) = [path for path in files if path.startswith("nanwatch/step-0000004-train")]
    without_values = dataclasses.replace(watch.incidents[0], sample_values=None)
    assert Path(client.download_artifacts(logger.run_id, report)).read_text() == str(without_values)
    assert {"nanwatch/summary.txt", "nanwatch/headroom_map.png", "nanwatch/exponents.png"} <= set(files)
    data = client.get_run(logger.run_id).data
    assert "1 of 8 updates were lost" in data.tags["nanwatch/summary"] and data.metrics["nanwatch/skipped_steps"] == 1


def test_an_offline_wandb_run_has_the_report_an_alert_and_the_pictures(monkeypatch):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path(name).resolve()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    model = Logging(lambda model, x, y: getattr(model, "<b>")(model.body(x.abs()).square().mean() * (x.min() + 50)))
    model.add_module("<b>", Root())
    logger = WandbLogger(offline=True, settings=wandb.Settings(console="off", x_disable_stats=True))
    try:
        watched = fit(model, batches(put(-99.0)), NanWatch(), logger=logger, log_every_n_steps=2)
    finally:
        wandb.teardown()
    (folder,) = Path("wandb").glob("offline-run-*")
    pages = [each.read_text() for each in folder.rglob("*.html")]
    assert any("NaN loss at step 4" in page and "&lt;b&gt;" in page for page in pages)
    assert not any(secret in page for page in pages for secret in ("proprietary", str(Path(__file__).parent)))
    assert any("1 of 8 updates were lost" in page for page in pages) and not any("<b>" in page for page in pages)
    assert len(list(folder.rglob("*.png"))) == 3
    assert b"NanWatch: NaN loss at step 4" in next(folder.glob("*.wandb")).read_bytes()
    assert watched.global_step == 8


@pytest.mark.own_failure
def test_a_wandb_run_that_cannot_be_started_is_tried_once():
    pytest.importorskip("wandb")
    tries = []

    class Unreachable(WandbLogger):
        @property
        def experiment(self):
            tries.append(None)
            raise TimeoutError

    model = Toy()
    with LoopWatch(model, model.configure_optimizers(), logger=Unreachable(), log_every_n_steps=1) as watch:
        for batch in batches(put(NAN)):
            watch.step(lambda batch: model.loss(*batch), batch)
    assert len(tries) == 1


def test_a_logged_step_is_one_call_and_one_row_with_the_users_values():
    calls = Counter()

    class Counting(CSVLogger):
        def log_metrics(self, metrics, step=None):
            calls[step] += 1
            super().log_metrics(metrics, step)

    watched = run(logger := Counting("."))
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    assert calls == dict.fromkeys([1, 3, 5, 7], 1)
    assert all(row["loss"] and row["nanwatch/grad_norm"] and row["nanwatch.activation_max/body.0"] for row in rows)
    assert_same(watched, bare := fit(Logging(), batches(), logger=CSVLogger("."), log_every_n_steps=2))
    assert watched.logged_metrics.keys() == bare.logged_metrics.keys()


@pytest.mark.own_failure
def test_a_logger_that_refuses_our_tags_still_gets_the_users(caplog):
    class Strict(CSVLogger):
        def log_metrics(self, metrics, step=None):
            assert not any("/" in tag for tag in metrics)
            super().log_metrics(metrics, step)

    run(logger := Strict("."))
    assert len(list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))) == 4
    assert caplog.text.count("logging to Strict failed") == 1


def test_per_layer_series_can_be_kept_to_tensorboard():
    loggers = table, board = CSVLogger(".", "table"), TensorBoardLogger(".", "board")
    run(list(loggers), NanWatch(per_layer="tensorboard"))
    columns = next(csv.reader(Path(table.log_dir, "metrics.csv").read_text().splitlines()))
    assert "nanwatch/grad_norm" in columns and not [each for each in columns if "body" in each]
    assert "nanwatch.activation_max/body.0" in events(board.log_dir).Tags()["scalars"]


@pytest.mark.parametrize(
    ("muted", "is_heard"), [(lambda name: name.startswith("lightning"), True), ("lightning_nanwatch".__eq__, False)]
)
def test_only_those_who_mute_our_logger_by_name_hear_nothing(muted, is_heard, capsys, caplog):
    for name in filter(muted, list(logging.root.manager.loggerDict)):
        caplog.set_level(logging.ERROR, name)
    run(False, spoil=put(NAN))
    assert ("step skipped" in capsys.readouterr().err) == is_heard
