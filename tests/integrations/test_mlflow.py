"""MLflow's real client, on a local store and against a local server that has stopped answering."""

import http.server
import inspect
import json
import random
import threading

import pytest
import torch
from kit import NAN, Toy, batches, fit, put
from lightning.pytorch.loggers import MLFlowLogger
from torch import nn

from lightning_nanwatch import LoopWatch, NanWatch
from lightning_nanwatch.reporting import loggers

mlflow = pytest.importorskip("mlflow")
NAMES = ["编码", "解码", "a//b", "a", "a/b", "tail/", "x" * 300]


@pytest.fixture(autouse=True)
def _local_only(monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # the logger sets it
    yield
    mlflow.set_tracking_uri(None)


class OddlyNamed(Toy):
    def __init__(self):
        super().__init__()
        for name in NAMES:
            self.add_module(name, nn.Linear(3, 3))

    def training_step(self, batch, batch_idx):
        self.log("loss", loss := sum(getattr(self, name)(batch[0]).square().mean() for name in NAMES))
        return loss


@pytest.mark.parametrize("synchronous", [True, False])
def test_no_name_of_a_layer_costs_a_value_of_the_users_or_of_ours(synchronous, tmp_path):
    options = {"synchronous": synchronous} if "synchronous" in inspect.signature(MLFlowLogger).parameters else {}
    if not options and not synchronous:
        pytest.skip("this Lightning logs to MLflow only synchronously")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "store").as_uri(), prefix="run", **options)
    fit(OddlyNamed(), batches(count=4), NanWatch(), logger=logger, log_every_n_steps=2)
    client = logger.experiment
    client._tracking_client.store.end_async_logging()
    keys = client.get_run(logger.run_id).data.metrics
    assert [value.step for value in client.get_metric_history(logger.run_id, "run-loss")] == [1, 3]
    assert len([key for key in keys if key.startswith("run-nanwatch.activation_max/")]) == len(NAMES)
    assert "run-nanwatch.activation_max/a" in keys


class Outage(http.server.BaseHTTPRequestHandler):
    """It knows one run. Any request to store something is refused once, and its next try gets no answer."""

    def do_GET(self):
        info = {"run_id": "run", "experiment_id": "0", "artifact_uri": "artifacts", "lifecycle_stage": "active"}
        self.answer(200, {"run": {"info": info}})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.endswith("/update"):
            self.answer(200, {})
            return
        self.server.tries += 1
        if self.server.tries > 2:
            self.server.is_stuck.set()
            self.server.is_back.wait(5)
            self.server.was_waited_for |= not self.server.is_back.is_set()
        self.answer(200 if self.server.tries > 2 else 503, {})

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0.001")
    monkeypatch.setattr(loggers, "PATIENCE", 0.3)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Outage) as made:
        made.tries, made.was_waited_for, made.is_stuck, made.is_back = 0, False, threading.Event(), threading.Event()
        made.logger = MLFlowLogger(tracking_uri=f"http://127.0.0.1:{made.server_port}", run_id="run")
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.is_back.set()
        for thread in threading.enumerate():
            if thread.name == "nanwatch-tracker":
                thread.join()
        made.shutdown()


def test_a_fit_ends_while_the_server_is_silent_and_keeps_its_random_numbers(server, caplog):
    drawn = []

    class Draws(Toy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 2:
                server.is_stuck.wait(5)  # by then the client has drawn a pause
            drawn.append(random.random())

    finished = fit(Draws(), batches(put(NAN)), NanWatch(), logger=server.logger, log_every_n_steps=1)
    bare = random.Random(0)
    assert not server.was_waited_for
    assert finished.global_step == 8
    assert drawn == [bare.random() for _ in range(8)]
    assert "MLflow does not answer" in caplog.text


def test_a_plain_loop_ends_while_the_server_is_silent(server):
    model = Toy()
    with LoopWatch(model, torch.optim.SGD(model.parameters(), 0.1), logger=server.logger) as watch:
        for batch in batches(put(NAN)):
            watch.step(lambda batch: model.loss(*batch), batch)
    assert server.is_stuck.wait(5)
    assert not server.was_waited_for
    assert [incident.outcome for incident in watch.incidents] == ["skipped"]


def test_only_the_newest_calls_wait_for_a_tracker():
    box, has_begun, is_back, sent = loggers.Outbox(), threading.Event(), threading.Event(), []
    box.post("first", lambda: (has_begun.set(), is_back.wait()))
    has_begun.wait()
    for number in range(loggers.MOST_WAITING + 10):
        box.post(number, lambda number=number: sent.append(number))
    is_back.set()
    assert box.close()
    assert sent == list(range(10, loggers.MOST_WAITING + 10))
    assert "the oldest are dropped" in str(box.take_error())
