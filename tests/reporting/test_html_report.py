"""``report.html`` stands alone, shows the run, keeps users' text as text, and costs the run nothing."""

import json
import re
import runpy
import subprocess
import sys
import threading
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import swallowed
import torch
from kit import NAN, Toy, batches, fit, is_finite, loader, put
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import Incident, NanDetector, NanWatch, RunSummary, StepSkipper
from lightning_nanwatch.reporting import html_report
from lightning_nanwatch.reporting.axes import value_axis
from lightning_nanwatch.reporting.curves import MOST_ROWS, RunCurves
from lightning_nanwatch.reporting.incident_files import incident_id

PAGE = Path("nanwatch/report.html")


class Page(HTMLParser):
    def __init__(self, html=None):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html or PAGE.read_text())
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += "" if self.lasttag == "style" else data

    def curves(self):
        """As arrays of x and y, in percent from the top left."""
        paths = [found["d"] for _, found in self.tags if found.get("class") == "curve"]
        return [np.array(re.findall(r"([-\d.]+),([-\d.]+)", path), float).T for path in paths]


def stored_curves(folder="nanwatch"):
    return RunCurves.from_primitives(json.loads(Path(folder, ".curves.json").read_text()))


def test_the_page_has_the_status_then_the_curves_then_the_incidents_and_needs_no_other_file():
    losses = {}
    noting = LambdaCallback(on_train_batch_end=lambda _, __, out, batch, index: losses.update({index: out.get("loss")}))
    fit(Toy(), batches(put(NAN), bad=[230, 240], count=260), NanDetector(), StepSkipper(), noting)
    page = Page()
    parts = ["Rescued", "Next steps", "Loss", "Gradient norm", "Learning rate", "step skipped 2 times", "NaN loss at"]
    assert sorted(parts, key=page.text.index) == parts
    assert "so far" not in page.text
    assert all(found.get("href", "#").startswith("#") and "src" not in found for _, found in page.tags)
    assert [len(x) for x, _ in page.curves()] == [258] * 3
    loss = stored_curves().curves["loss"]
    assert loss.values.tolist() == pytest.approx([losses[step].item() for step in loss.steps])


def test_steps_that_a_rollback_took_back_are_drawn_and_shaded():
    def spoil(trainer, model, *_):
        if trainer.global_step == 70:
            model.body[0].weight.data.fill_(NAN)

    fit(Toy(), batches(count=90), watch := NanWatch(), LambdaCallback(on_train_batch_start=spoil))
    assert watch.incidents[-1].outcome == "rolled_back"
    run = stored_curves()
    ((first, last),) = run.rollbacks
    assert first < 70 <= last
    assert set(range(70)) <= set(run.curves["loss"].steps.tolist())
    assert [tag for tag, _ in Page().tags].count("rect") == 3
    assert "rolled back at step 70" in Page().text


def test_a_run_that_is_stopped_at_its_first_step_has_a_page():
    fit(Toy(), batches(put(NAN), bad=[0]), NanDetector(on_incident="stop"))
    assert "Failed" in Page().text
    assert "run stopped at step 0" in Page().text


def test_a_tensor_learning_rate_is_drawn_for_the_highest_and_the_lowest_group():
    def optimizer(parameters):
        first, *others = parameters
        groups = [{"params": [first], "lr": torch.tensor(0.5, device=first.device)}, {"params": others}]
        return torch.optim.SGD(groups, 0.125)

    fit(Toy(optimizer=optimizer), batches(put(NAN), count=70), NanWatch())
    curves = stored_curves().curves
    assert curves["highest_lr"].values.tolist() == [0.5] * 69
    assert curves["lowest_lr"].values.tolist() == [0.125] * 69


def test_a_resumed_run_and_a_later_validation_keep_the_earlier_curves():
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(*batch))

    fit(Validated(), batches(put(NAN)), NanDetector(), StepSkipper(), logger=True).save_checkpoint("last.ckpt")
    parts = NanDetector(), StepSkipper()
    resumed = fit(model := Validated(), batches(), *parts, logger=True, ckpt_path="last.ckpt", max_epochs=2)
    resumed.validate(model, loader(batches(put(NAN))), verbose=False)
    page = Page(("lightning_logs/version_1" / PAGE).read_text())
    assert "(validate)" in page.text
    assert len(page.curves()[0][0]) == 15


def test_hostile_names_and_source_lines_stay_text():
    name, comment = '<img src=x onerror="alert(1)">{{7*7}}\x1b', "</dd></pre><script>alert(2)</script>"
    line = f"return (x * self.scale).square().sum(1).sqrt()  # {comment}"
    Path("<b>.py").write_text(f"def forward(self, x):\n    {line}\n")
    layer = type("Layer", (nn.Module,), {"forward": runpy.run_path(str(Path("<b>.py").resolve()))["forward"]})()
    layer.scale = nn.Parameter(torch.ones(3))
    model = Toy(lambda model, x, y: getattr(model, name)(y).mean(), **{name: lambda: layer})
    fit(model, batches(lambda x, y: y[2].zero_(), bad=range(2, 8)), NanWatch())
    page = Page()
    assert not {"img", "script"} & {tag for tag, _ in page.tags}
    assert '<img src=x onerror="alert(1)">{{7*7}}\\x1b' in page.text
    assert f"<b>.py:2 {' '.join(line.split())}" in page.text
    assert f"- {' '.join(line.split())}" in page.text


def test_a_million_steps_with_every_limit_reached_stay_under_2_mb_and_keep_their_spike():
    run, random = RunCurves(), np.random.default_rng(0)
    for start in range(0, 10**6, 500):
        values = random.random(500) + 1
        values[123] = 1e20 if start == 250_000 else values[123]
        run = run.extended(np.arange(start, start + 500), **dict.fromkeys(run.curves, values))
        run = run.rolled_back(start, start + 10)
    long = '"' * 50_000
    incidents = [Incident(step=line, line=line, file=long, module=long, cause=long, patch=long) for line in range(100)]
    for index in range(MOST_ROWS + 10):
        name, outcome = incident_id(incidents[index % 100]), "skipped" if index < 100 else "rolled_back"
        for step in range(0, 10**6, 5_000):
            run = run.marked(name, outcome, step)
    summary = RunSummary("suspect", (long,) * 20, (long,) * 20, long, (long,) * 20)
    html = html_report.render(summary, incidents, run, f"+{long}\n".encode() * 100)
    assert len(html.encode()) < 2e6
    x, y = Page(html).curves()[0]
    assert x[y.argmin()] == pytest.approx(25.01, abs=0.01)
    assert y.min() < 10 < 90 < np.median(y)


@pytest.mark.parametrize(
    "values",
    [[0.0], [-5, -5], [-3, 1e-9, 2], [-1e12, -2, -1, 0.5], [0, 1e-10, 1e10], [-1e308, 1e308], [1000.001, 1000.002]],
    ids=str,
)
def test_any_finite_values_lie_on_the_chart_in_order_with_distinct_labels(values):
    axis = value_axis(np.array(values, float))
    percent, labels = axis.percent(np.array(values)), [label for _, label in axis.ticks]
    assert ((percent > 0) & (percent < 100)).all()
    assert len(set(percent.round(1))) >= min(len(set(values)), 2)
    assert percent.tolist() == sorted(percent)
    assert 0 < len(labels) == len(set(labels)) <= 7


def test_a_run_that_fails_in_every_other_step_has_a_current_page_from_few_writes_in_another_thread():
    threads, seen = [], []

    def notice(frame, event, _):
        if event == "call" and frame.f_code is html_report.render.__code__:
            threads.append(threading.current_thread())

    def look(trainer, *_):
        if trainer.global_step == 150 and PAGE.exists():
            seen.append(Page().text)

    data = batches(put(NAN), bad=range(1, 160, 2), count=160)
    threading.setprofile(notice)
    try:
        fit(Toy(), data, NanDetector(on_incident="warn"), StepSkipper(), LambdaCallback(on_train_batch_start=look))
    finally:
        threading.setprofile(None)
    assert "so far" in seen[0]
    assert 2 <= len(threads) <= 5
    assert not any(thread.is_alive() for thread in threads)


@pytest.mark.own_failure
def test_a_page_that_cannot_be_written_costs_one_warning():
    data = batches(put(NAN), bad=[0, 60], count=120)
    Path("nanwatch/.draft-report.html").mkdir(parents=True)
    trainer = fit(model := Toy(), data, watch := NanWatch())
    assert len(swallowed.take()) == 1
    assert (trainer.global_step, watch.summary.status) == (120, "rescued")
    assert is_finite(model)
    assert Path("nanwatch/summary.json").exists()


def test_a_loop_that_is_never_closed_has_its_verdict_and_its_final_page_when_python_exits():
    code = (
        "import torch; from lightning_nanwatch import LoopWatch; net = torch.nn.Linear(1, 1);"
        "watch = LoopWatch(net, torch.optim.SGD(net.parameters(), 0.1));"
        "[watch.step(lambda x: net(x).sum(), torch.full((1, 1), float(x))) for x in ('1', 'nan', '1')]"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "1 of 3 updates were lost" in done.stderr
    assert "so far" not in Page().text
