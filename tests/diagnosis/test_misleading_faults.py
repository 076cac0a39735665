"""Faults whose operator, or whose samples, are not what has to be changed."""

import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, fp16, is_finite, marked_line, put, trainer
from torch import nn
from torch.distributions import Categorical, Normal, kl_divergence
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, OperatorRepair


def zero_row(x, y):
    y[2] = 0


def fit_samples(model, tensors, *callbacks, batch_size=8, **options):
    made = trainer(*callbacks, **options)
    made.fit(model, DataLoader(TensorDataset(*tensors), batch_size))
    return made


def samples(count, *shape):
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(0)) + 0.5


# A step that raises on finite values


def spread_of_zero(model, x, y):
    spread = (model.body(x) + x).exp()
    return -Normal(model.body(x), spread).log_prob(y).mean()  # here


def singular_matrix(model, x, y):
    return torch.linalg.inv(torch.diag_embed(model.body(x).exp() * y)).mean()  # here


def not_positive_definite(model, x, y):
    return torch.linalg.cholesky(torch.diag_embed(model.body(x).exp() * y)).mean()  # here


def target_above_one(model, x, y):
    return F.binary_cross_entropy(model.body(x).sigmoid(), y / 2)  # here


def nothing_to_draw_from(model, x, y):
    return model.body(x).gather(1, torch.multinomial(y, 1)).mean()  # here


@pytest.mark.parametrize(
    ("objective", "spoil", "op", "kind", "said"),
    [
        (spread_of_zero, put(-200.0), "Normal", "underflow", "exp (test_misleading_faults.py"),
        (singular_matrix, zero_row, "inv", "domain", "multiple of the identity"),
        (not_positive_definite, zero_row, "cholesky", "domain", "multiple of the identity"),
        (target_above_one, put(510.0, into="y"), "binary_cross_entropy", "domain", "to 255"),
        (nothing_to_draw_from, zero_row, "multinomial", "domain", "computed from batch[1]"),
    ],
)
def test_a_step_that_raises_on_finite_values_is_reported_and_skipped(objective, spoil, op, kind, said):
    finished = fit(Toy(objective), batches(spoil), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.step, incident.op, incident.line) == (BAD, op, marked_line(objective))
    assert (incident.kind, incident.outcome, finished.global_step) == (kind, "skipped", 8)
    assert said in f"{incident.cause} {incident.advice}"


def test_without_a_rescue_its_exception_goes_on_with_the_report():
    with pytest.raises(ValueError, match="Expected parameter scale") as raised:
        fit(Toy(spread_of_zero), batches(put(-200.0)), NanDetector())
    assert "its scale has to satisfy GreaterThan(lower_bound=0.0)" in " ".join(raised.value.__notes__[0].split())


def test_a_spread_that_only_float16_rounds_to_zero_ends_in_a_wider_precision():
    def objective(model, x, y):
        spread = (model.body(x) + x.to(model.body(x).dtype)).exp()
        return Normal(model.body(x), spread).rsample().float().square().mean()

    finished = fit(Toy(objective), batches(put(-30.0), bad=range(2, 8)), watch := NanWatch(), **fp16(1.0))
    assert (finished.precision, watch.incidents[0].count) == ("bf16-mixed", 2)


def a_wrong_shape(model, x, y):
    return F.mse_loss(model.body(x if y.all() else x[:, :2]), y)


def an_assertion(model, x, y):
    assert y.min() > 0
    return F.mse_loss(model.body(x), y)


def a_sample_of_another_shape(model, x, y):
    return Normal(model.body(x), 1.0).log_prob(y if y.all() else y[:4]).mean()


@pytest.mark.parametrize("objective", [a_wrong_shape, an_assertion, a_sample_of_another_shape])
def test_any_other_exception_ends_the_run_as_it_would_have(objective):
    with pytest.raises((RuntimeError, AssertionError, ValueError)):
        fit(Toy(objective), batches(zero_row), watch := NanWatch())
    assert watch.incidents == []


# Weights that were never initialised


@pytest.mark.parametrize(("garbage", "options"), [(3e38, dict), (1e30, dict), (1e30, fp16), (NAN, dict)])
def test_weights_that_were_never_initialised_are_named_and_no_clamp_is_advised(garbage, options):
    model = Toy(best_loss=lambda: nn.Parameter(torch.tensor(1e20), requires_grad=False))
    model.body[2].weight.data[1] = garbage
    with pytest.raises(NonFiniteError):
        fit(model, batches(), watch := NanWatch(), **options())
    (incident,) = watch.incidents
    assert (incident.kind, incident.tensor, incident.count) == ("bad_state", "body.2.weight", 3)
    assert "initialise body.2.weight" in incident.advice
    assert "clamp" not in incident.advice


def test_a_buffer_that_to_empty_has_left_is_named_in_the_sanity_check():
    class Rotary(Toy):
        def loss(self, x, y):
            return F.mse_loss(self.body((x * self.frequencies).sin()), y)

        def validation_step(self, batch, batch_idx):
            return self.loss(*batch)

    model = Rotary()
    model.register_buffer("best_loss", torch.tensor(1e20))
    model.register_buffer("frequencies", torch.tensor([0.0, 3.3e38, 1e-44]), persistent=False)
    fit(model, batches(), detector := NanDetector(on_incident="stop"), validation=batches(), num_sanity_val_steps=2)
    assert (detector.incidents[0].stage, detector.incidents[0].tensor) == ("sanity_check", "frequencies")
    assert "best_loss" not in detector.incidents[0].advice


def test_a_huge_constant_is_not_blamed_for_another_fault():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), y.log()))
    model.register_buffer("best_loss", torch.tensor(1e20))
    assert diagnose(model, batches(zero_row)).op == "log"


# A mean over nothing


class Labelled(Toy):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.body(batch["inputs"])[:-1], batch["labels"][1:].contiguous())


def with_labels(ignored):
    labels = [torch.full((6,), -100 if at in ignored else 1) for at in range(8)]
    return [{"inputs": x, "labels": own} for (x, _), own in zip(batches(), labels, strict=True)]


def test_labels_that_are_all_ignored_in_every_step_are_named_as_the_mistake():
    fit(Labelled(), with_labels(range(8)), watch := NanWatch())
    assert watch.incidents[0].emptied_by == ('batch["labels"]',)
    assert any(
        'every step of 8: nothing is ever selected by batch["labels"]' in reason for reason in watch.summary.reasons
    )
    assert any("would only hide that" in step for step in watch.summary.next_steps)


def test_a_selection_that_is_empty_now_and_then_is_no_mistake():
    fit(Labelled(), with_labels({1, 3, 4}), watch := NanWatch())
    assert watch.summary.status == "rescued"


def test_a_selection_by_the_models_own_output_names_no_field():
    incident = diagnose(Toy(lambda model, x, y: y[model.body(x) > 100].mean() + model.body(x).mean()), batches())
    assert incident.emptied_by == ()
    assert "the model's own output" in incident.cause


# log(1 - exp(x)) at 0


def test_the_odds_of_a_certain_answer_are_repaired():
    def objective(model, x, y):
        log_p = -(model.body(x) * y).square().mean(1) - y[:, 0]
        return -F.logsigmoid(log_p - torch.log1p(-torch.exp(log_p))).mean()

    fit(model := Toy(objective), batches(zero_row, bad=range(8)), repair := OperatorRepair(), detector := NanDetector())
    assert [each.form for each in repair.repairs] == ["log1mexp"]
    assert "log_p.masked_fill(log_p == 0, -1e-07).expm1().neg().log()" in detector.incidents[0].patch
    assert is_finite(model)


# NaN that is no sample's fault


@pytest.mark.parametrize("replay", [True, False])
def test_columns_that_are_nan_in_every_sample_are_blamed_on_the_scaler(replay):
    x = samples(32, 3).index_fill(1, torch.tensor(1), 2.0)
    scaled = (x - x.mean(0)) / x.std(0)
    fit_samples(Toy(), (scaled, samples(32, 3)), watch := NanWatch(), NanDetector(replay=replay))
    (incident,) = watch.incidents
    assert "Every sample of the batch has them in column 1" in incident.cause
    assert "constant column" in incident.advice
    assert incident.records == ()
    assert not any("remove the bad samples" in step for step in watch.summary.next_steps)


@pytest.mark.parametrize("marked_by", ["mask", "padding mask", "lengths"])
def test_nan_that_lies_only_in_padding_is_blamed_on_the_padding(marked_by):
    class Pooled(Toy):
        def training_step(self, batch, batch_idx):
            tokens, marks = batch
            places = torch.arange(4, device=marks.device)
            real = places < marks[:, None] if marks.dim() == 1 else marks.bool() == marks.bool()[:, :1]
            return (self.body(tokens) * real[..., None]).square().mean()

    lengths = torch.tensor([4, 4, 4, 3, 4, 4, 4, 4, 2, 4, 4, 4, 4, 4, 4, 4] * 3)
    real = torch.arange(4) < lengths[:, None]
    tokens = samples(48, 4, 3).masked_fill(~real[..., None], NAN)
    marks = {"mask": real.long(), "padding mask": ~real, "lengths": lengths}[marked_by]
    fit_samples(Pooled(), (tokens, marks), watch := NanWatch(), max_epochs=2)
    (incident,) = watch.incidents
    assert "exactly where batch[1] marks padding" in incident.cause
    assert "fill those positions of batch[0] with 0" in incident.advice
    assert (incident.records, incident.outcome) == ((), "filtered")


def test_nan_beside_a_mask_that_does_not_cover_it_is_its_samples():
    class Pooled(Toy):
        def training_step(self, batch, batch_idx):
            return (self.body(batch[0]) * batch[1][..., None]).square().mean()

    tokens, real = samples(16, 4, 3), torch.arange(4).expand(16, 4) < 3
    tokens[5, 3] = NAN
    fit_samples(Pooled(), (tokens, real), watch := NanWatch())
    assert (watch.incidents[0].kind, watch.incidents[0].records) == ("bad_data", (5,))


def standardised(model, x, y):
    h = model.body(x)
    return F.mse_loss((h - h.mean(0)) / h.std(0, correction=0), y)


def unbiased_by_hand(model, x, y):
    h = model.body(x)
    return F.mse_loss(h, y) + (h - h.mean(0)).square().sum() / (len(h) - 1)


def batch_norm(model, x, y):
    return F.mse_loss(model.norm(model.body(x)), y)


@pytest.mark.parametrize("objective", [standardised, unbiased_by_hand, batch_norm])
def test_a_last_batch_of_one_is_named_and_costs_what_drop_last_would(objective):
    def run(count, *callbacks):
        tensors = samples(17, 3)[:count], samples(17, 3)[:count]
        return fit_samples(Toy(objective, norm=lambda: nn.BatchNorm1d(3)), tensors, *callbacks, max_epochs=4)

    assert_same(run(17, watch := NanWatch()), run(16))
    (incident,) = watch.incidents
    assert "drop_last=True" in incident.advice
    assert incident.records == ()
    assert not any("depends on the weights" in reason for reason in watch.summary.reasons)


def test_a_bad_sample_that_is_alone_in_the_last_batch_is_still_named():
    y = samples(17, 3).index_fill(0, torch.tensor(16), 0)
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x), y / y.sum(1, keepdim=True)))
    fit_samples(model, (samples(17, 3), y), watch := NanWatch())
    assert watch.incidents[0].records == (16,)
    assert "drop_last" not in watch.incidents[0].advice


def test_an_infinity_that_the_models_own_probabilities_select_is_no_samples_fault():
    def objective(model, x, y):
        own, other = (Categorical(logits=model.body(x) * scale + y * (scale - 1)) for scale in (1, 2))
        return kl_divergence(own, other).mean()

    y = samples(16, 3)
    y[5, 0] = -300
    fit_samples(Toy(objective), (samples(16, 3), y), detector := NanDetector(on_incident="stop"))
    assert (detector.incidents[0].op, detector.incidents[0].records) == ("index_put", ())
