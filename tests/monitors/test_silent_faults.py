"""Faults that leave the loss and the gradients finite."""

import pytest
import torch
import torch.nn.functional as F
from kit import INF, NAN, Toy, assert_same, batches, fit, fp16, marked_line
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch, OperatorRepair, PrecisionFallback


def hidden(model, x):
    return model.body[0](x) * 3000


def by_rsqrt(model, x, y):
    h = hidden(model, x)
    power = (h * h).mean(1, keepdim=True)  # here
    return F.mse_loss(model.body[2](h * torch.rsqrt(power + 1e-4)), y)


def by_a_root(model, x, y):
    h = hidden(model, x)
    return F.mse_loss(model.body[2](h / h.square().sum(1, keepdim=True).sqrt()), y)  # here


def by_a_negative_power(model, x, y):
    h = hidden(model, x)
    return F.mse_loss(model.body[2](h * (1 + (h * h).mean(1, keepdim=True)) ** -0.5), y)  # here


def by_normalize(model, x, y):
    return F.mse_loss(model.body[2](F.normalize(hidden(model, x).tanh() * 4e4)), y)  # here


@pytest.mark.parametrize("objective", [by_rsqrt, by_a_root, by_a_negative_power, by_normalize])
def test_an_overflow_that_ends_in_zero_is_named_and_the_run_goes_wider(objective):
    fit(Toy(objective), batches(), watch := NanWatch(), **fp16(1.0))
    (incident,) = watch.incidents
    assert (incident.step, incident.kind, incident.outcome) == (0, "overflow", "fallback")
    assert incident.line == marked_line(objective) and "are finite, but wrong" in incident.notes[0]


@pytest.mark.parametrize("callback", [OperatorRepair, PrecisionFallback])
def test_the_layer_before_it_learns_again(callback):
    def moves(*callbacks):
        fit(model := Toy(by_rsqrt), batches(), *callbacks, **fp16(1.0))
        return not torch.equal(model.body[0].weight, Toy().body[0].weight)

    assert moves(callback()) and not moves()


def test_in_true_float16_a_repair_gives_the_next_layer_its_dtype():
    model = Toy(by_rsqrt, lambda parameters: torch.optim.SGD(parameters, 1e-2))
    fit(model, batches(), repair := OperatorRepair(), precision="16-true")
    assert [(made.form, len(made.spots)) for made in repair.repairs] == [("square_in_float32", 2)]
    assert ".float()" in repair.repairs[0].patch and ".half()" in repair.repairs[0].patch


def test_a_detector_alone_reports_it_and_changes_nothing():
    watched = fit(Toy(by_rsqrt), batches(), detector := NanDetector(), **fp16())
    assert [incident.outcome for incident in detector.incidents] == ["reported"] and ".float()" in detector.incidents[
        0
    ].patch
    assert_same(watched, fit(Toy(by_rsqrt), batches(), **fp16()))


def test_one_that_begins_later_is_found_on_the_next_sampled_step():
    def objective(model, x, y):
        return by_rsqrt(model, x, y) if model.global_step >= 20 else F.mse_loss(model.body(x), y)

    fit(Toy(objective), batches(count=34), watch := NanWatch(), **fp16(1.0))
    assert [incident.step for incident in watch.incidents] == [32]


@pytest.mark.parametrize(
    ("weights", "is_replayed"),
    [
        (lambda h: torch.rsqrt((h * h).mean(1, keepdim=True) + 1e-2), False),
        (lambda h: 1 / (1 + torch.exp(-200 * h)), False),
        (lambda h: torch.rsqrt(1 + torch.exp(-200 * h)), True),
        (lambda h: h.abs().add(1).masked_fill(h > 0, INF).pow(-0.5), True),
        (lambda h: 1 + torch.rsqrt(1 + (h * 1e4) * (h * 1e4)) * 0.1, True),
    ],
)
def test_saturation_that_changes_nothing_raises_no_alarm(weights, is_replayed, caplog):
    def objective(model, x, y):
        calls.append(1)
        prediction = model.body(x)
        return F.mse_loss(prediction * weights(prediction.detach()), y)

    calls = []
    watched = fit(Toy(objective), batches(), watch := NanWatch(), **fp16())
    assert (watch.incidents, len(calls) > 8) == ([], is_replayed) and len(calls) <= 11 and "NanWatch" not in caplog.text
    assert_same(watched, fit(Toy(objective), batches(), **fp16()))


def test_attention_in_eval_mode_keeps_its_fused_path():
    def objective(model, x, y):
        with torch.no_grad():
            y = model.teacher.eval()(F.pad(y, (0, 1))[None])[0, :, :3]
        return F.mse_loss(model.body(x), y)

    def run(*callbacks):
        teacher = lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)  # noqa: E731
        model = Toy(objective, lambda parameters: torch.optim.SGD(parameters, 0.1), teacher=teacher)
        return fit(model, batches(), *callbacks, precision="16-true")

    assert_same(run(NanDetector()), run())


class Keeps(Toy):
    def __init__(self, value, in_validation=lambda model: None):
        super().__init__()
        self.register_buffer("kept", torch.full((4,), value))
        self.in_validation = in_validation

    def validation_step(self, batch, batch_idx):
        self.in_validation(self)


def test_a_buffer_that_a_validation_casts_is_named_with_when(caplog):
    fit(
        Keeps(1e6, lambda model: model.half().float()), batches(), NanWatch(), validation=batches(count=1), max_epochs=2
    )
    assert caplog.text.count("kept became inf between the start of the validation at step 8 and the end of") == 1


def test_a_buffer_that_a_hook_makes_nan_is_named_with_when(caplog):
    def spoil(trainer, model, batch, batch_idx):
        model.kept[1] = NAN if batch_idx == 5 else model.kept[1]

    fit(Keeps(1.0), batches(count=10), NanWatch(), LambdaCallback(on_train_batch_start=spoil))
    assert "kept became nan between the start of step 2 and the start of step 8" in caplog.text


def test_a_running_minimum_that_is_reset_is_no_news(caplog):
    fit(Keeps(1.0, lambda model: model.kept.fill_(INF)), batches(), NanWatch(), validation=batches(count=1))
    assert "NanWatch" not in caplog.text
