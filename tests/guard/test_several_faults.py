"""A remedy that removes its own culprit counts, although the step then fails on another."""

import torch
import torch.nn.functional as F
from kit import Toy, batches, diagnose, fit, fp16, is_finite, put
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch, Rollback, StepSkipper


def wide():
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.eye(3) * 100
    return layer


def bright_and_blank(x, y):
    x[2, 1] = 2000.0
    y[4] = 0


def overflow_then_root(model, x, y):
    h = model.body(model.grow(x) / 1e5).float()
    return (h * y).square().sum(1).sqrt().mean()


def logarithm_then_overflow(model, x, y):
    h = model.body(x.clamp(-3, 3)).float()
    loss = -(h + 200 * (y - 1)).softmax(1).log().mean() / 200
    return loss + (model.grow(x) / 1e5).float().square().mean()


def outcomes(watch):
    return {incident.op: incident.outcome for incident in watch.incidents}


def updates(finished):
    return int(next(iter(finished.optimizers[0].state.values()))["step"])


def test_a_wider_dtype_counts_although_a_root_fails_next():
    data = batches(bright_and_blank, bad=range(2, 16), count=16)
    finished = fit(model := Toy(overflow_then_root, grow=wide), data, watch := NanWatch(), **fp16(1.0))
    assert outcomes(watch) == {"linear": "fallback", "sqrt": "repaired"}
    assert updates(finished) >= 12
    assert is_finite(model)


def test_the_report_does_not_call_such_a_step_finite():
    incident = diagnose(Toy(overflow_then_root, grow=wide), batches(bright_and_blank), **fp16(1.0))
    assert (incident.finite_in, incident.gone_in, incident.fails_in) == ((), ("bfloat16", "float32"), ())
    assert "is rid of this fault in bfloat16 and float32, but has another" in str(incident)


def test_a_stable_form_counts_although_a_layer_overflows_next():
    data = batches(put(2000.0), bad=range(16), count=16)
    finished = fit(Toy(logarithm_then_overflow, grow=wide), data, watch := NanWatch(), **fp16(1.0))
    assert outcomes(watch) == {"log": "repaired", "linear": "fallback"}
    assert updates(finished) >= 12


def test_an_overflow_that_only_moves_to_a_later_layer_is_not_gone():
    def objective(model, x, y):
        h = model.grow(x)
        return F.mse_loss(model.body(h * h * 1e30), y)

    incident = diagnose(Toy(objective, grow=wide), [(torch.full((6, 3), 2000.0), torch.ones(6, 3))], **fp16(1.0))
    assert (incident.gone_in, incident.fails_in) == ((), ("bfloat16", "float32"))


def test_a_rollback_counts_although_the_batch_has_a_fault_of_its_own():
    class Drifting(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.gain.data.fill_(-1.0)

        def loss(self, x, y):
            return self.gain.log() * 0.01 + F.mse_loss(self.body(x), y / y.amax(1, keepdim=True))

    model = Drifting(gain=lambda: nn.Parameter(torch.ones(())))
    data = batches(lambda x, y: y[4].zero_(), bad=range(3, 7), count=10)
    fit(model, data, StepSkipper(max_consecutive=3), Rollback(), detector := NanDetector())
    assert outcomes(detector)["log"] == "rolled_back"
    assert model.gain > 0


def test_two_formulas_that_fail_in_one_step_get_an_incident_each_and_cost_what_one_does():
    def objective(model, x, y):
        h = model.body(x)
        entropy = -(h + 200 * (y - 1)).softmax(1).log().mean() / 200
        return entropy + (h[:, None] - h).square().sum(-1).sqrt().mean()

    data = batches(lambda x, y: y[0].copy_(torch.tensor([0.5, 1.5, 1.0])), bad=range(8))
    finished = fit(Toy(objective), data, watch := NanWatch())
    assert (outcomes(watch), updates(finished)) == ({"log": "repaired", "sqrt": "repaired"}, 6)
