"""A custom optimizer, a clipping rule and a metric's ``compute`` get their operator and line."""

import pytest
import torch
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, marked_line
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torchmetrics import Metric

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.replay import hooks_and_updates


def silence(x, y):
    y.zero_()


def weighted(model, x, y):
    return (model.body(x) * y).square().mean()


class Normalised(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["steps"] = state.get("steps", 0) + 1
            direction = weight.grad * weight.norm() / weight.grad.norm()  # here
            weight.sub_(state.setdefault("momentum", torch.zeros_like(weight)).lerp_(direction, 0.1), alpha=1e-2)
        return loss


class Clips(Toy):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        for weight in self.parameters():
            size = weight.grad.norm()
            weight.grad.mul_(size.clamp(max=1) / size)  # here


@pytest.mark.parametrize("at", [0, BAD, 7])
@pytest.mark.parametrize(
    ("make", "code", "where"),
    [
        (lambda: Toy(weighted, Normalised), Normalised, "Normalised.step"),
        (lambda: Clips(weighted), Clips, "configure_gradient_clipping"),
    ],
)
def test_an_update_in_the_users_own_code_is_traced_to_its_line(make, code, where, at):
    incident = diagnose(make(), batches(silence, bad=[at]))
    assert (incident.step, incident.phase, incident.kind) == (at, "optimizer", "division_by_zero")
    assert (incident.op, incident.file, incident.line) == ("div", __file__, marked_line(code))
    assert where in incident.cause and where in incident.advice


@pytest.mark.parametrize("spoil", [None, silence])
def test_copying_and_tracing_an_update_leave_no_trace(spoil):
    def run(replay):
        finished = fit(Toy(weighted, Normalised), batches(spoil), NanWatch(), NanDetector(replay=replay))
        return finished, [state["steps"] for state in finished.optimizers[0].state.values()]

    (traced, steps), (untraced, expected) = run(True), run(False)
    assert_same(traced, untraced)
    assert steps == expected


def test_a_large_update_is_traced_in_the_first_steps_and_after_a_bad_one(monkeypatch):
    monkeypatch.setattr(hooks_and_updates, "ALWAYS_BYTES", 0)
    assert diagnose(Toy(weighted, Normalised), batches(silence, bad=[1])).op == "div"
    fit(Toy(weighted, Normalised), batches(silence, bad=[4, 11], count=14), watch := NanWatch())
    assert [(each.step, each.op) for each in watch.incidents] == [(4, "normalised"), (11, "div")]


class Recall(Metric):
    def __init__(self, classes=3):
        super().__init__()
        self.add_state("found", torch.zeros(classes), "sum")
        self.add_state("present", torch.zeros(classes), "sum")

    def update(self, scores):
        self.found[:2] += (scores > 0).sum()
        self.present[:2] += scores.numel()

    def compute(self):
        return (self.found / self.present).mean()  # here


class Measured(Toy):
    def __init__(self, at_the_end=None, classes=(3, 2)):
        super().__init__(recalls=lambda: nn.ModuleList(map(Recall, classes)))
        self.at_the_end = at_the_end

    def validation_step(self, batch, batch_idx):
        for recall in self.recalls:
            recall.update(self.body(batch[0]))
        if self.at_the_end is None:
            self.log_dict({"score": self.recalls[0], "other": self.recalls[1]})

    def on_validation_epoch_end(self):
        if self.at_the_end is not None:
            self.log("score", self.at_the_end([recall.compute() for recall in self.recalls]))
            for recall in self.recalls:
                recall.reset()


def incident_of(model):
    callbacks, unsync = (watch := NanWatch(), ModelCheckpoint(monitor="score")), Metric.unsync
    fit(model, batches(count=2), *callbacks, validation=batches(count=2), enable_checkpointing=True)
    assert Metric.unsync is unsync
    return watch.incidents[0]


@pytest.mark.parametrize(("at_the_end", "classes"), [(None, (3, 3)), (lambda values: values[0], (3, 2))])
def test_a_metrics_compute_is_traced_whether_it_is_logged_or_computed_and_reset(at_the_end, classes):
    incident = incident_of(Measured(at_the_end, classes))
    assert (incident.module, incident.op, incident.line) == ("recalls.0", "div", marked_line(Recall))
    assert (incident.stage, incident.kind) == ("validate", "division_by_zero")


@pytest.mark.parametrize(("at_the_end", "classes"), [(lambda values: NAN, (2, 2)), (lambda values: values[0], (3, 3))])
def test_no_metric_is_blamed_if_none_or_several_could_be(at_the_end, classes):
    assert incident_of(Measured(at_the_end, classes)).line is None
