"""Bad data as it really comes: without ids, in bursts, finite, beside another fault, and in large batches."""

import functools

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, is_finite, put, trainer
from learning import Learner, entropy, learn, training_data
from torch import nn, optim
from torch.utils.data import DataLoader, default_collate

from lightning_nanwatch import LoopWatch, NanWatch, NonFiniteError, SampleFilter, StepSkipper
from lightning_nanwatch.replay.budget import SAVED_REPLAYS

WHOLLY = put(NAN, at=...)


def test_rows_without_ids_are_filtered_in_a_plain_loop():
    def train(data, **options):
        model = Toy()
        with LoopWatch(model, model.configure_optimizers(), **options) as watch:
            for batch in data:
                watch.step(lambda batch: model.loss(*batch), batch)
        return model.state_dict(), watch

    weights, watch = train(batches(put(NAN), bad=range(20), count=20))
    clean = [tuple(part[[0, 1, 3, 4, 5]] for part in batch) for batch in batches(count=20)[2:]]
    torch.testing.assert_close(weights, train(clean, callbacks=[])[0], rtol=0, atol=0)
    assert "nan at 1" in watch.summary.next_steps[0]


@pytest.mark.parametrize("first", [0, 30])
def test_a_burst_is_waited_out_with_few_replays(first):
    calls = []
    model = Toy(lambda model, x, y: calls.append(1) or F.mse_loss(model.body(x), y))
    data = functools.partial(batches, WHOLLY, bad=range(first, first + 60), count=120)
    assert_same(fit(model, data(), NanWatch()), fit(Toy(), data(without_bad=True)))
    assert len(calls) < 120 + 20


def test_an_explicit_max_consecutive_holds_in_a_burst():
    with pytest.raises(NonFiniteError, match=r"max_consecutive=12"):
        fit(Toy(), batches(WHOLLY, bad=range(5, 25), count=40), NanWatch(), StepSkipper(max_consecutive=12))


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([at for at in range(60) if at % 10 > 2], "too many"),
        (range(5, 50), "have had bad data"),
        (range(28, 60), "end"),
    ],
    ids=["scattered", "in a row", "up to the end"],
)
def test_whole_batches_that_are_mostly_bad_stop_the_run(bad, words):
    with pytest.raises(NonFiniteError) as raised:
        fit(Toy(), batches(WHOLLY, bad=bad, count=60), NanWatch(), max_epochs=1 if words == "end" else 3)
    assert words in raised.value.incident.action


@pytest.mark.parametrize("value", [-99999.0, 1e30])
@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_a_finite_outlier_never_writes_even_in_the_first_step(value, has_batch_norm):
    def make():
        model = Learner(lambda model: optim.Adam(model.parameters(), 5e-3), entropy)
        model.net.insert(1, nn.BatchNorm1d(48) if has_batch_norm else nn.Identity())
        return model

    data, bad = training_data(shuffle=False), list(range(3, 1280, 150))
    data.dataset.tensors[0][bad, 11] = value
    model = learn(make, watch := NanWatch(), own := SampleFilter(), data=data, max_epochs=4).lightning_module
    assert own.records == bad
    assert value == 1e30 or "times as much as in the other samples" in watch.incidents[0].cause
    assert model.eval().accuracy() > 0.85
    assert watch.summary.status == "rescued"


def test_an_extreme_field_that_changes_nothing_is_left_alone(caplog):
    data = batches(put(1e9, into="y"), bad=range(8))
    objective = lambda model, x, y: F.mse_loss(model.body(x), y.clamp(max=1))  # noqa: E731
    assert_same(fit(Toy(objective), data, NanWatch()), fit(Toy(objective), data))
    assert not caplog.text


def test_a_constant_that_good_samples_hold_too_does_not_get_them_dropped():
    def spoil(x, y):
        x[2], y[2], y[4] = 0, 1, 1

    model = Toy(lambda model, x, y: F.mse_loss(model.body(x / x.norm(dim=1, keepdim=True)), y))
    fit(model, batches(spoil, bad=range(20), count=20), watch := NanWatch(), own := SampleFilter())
    assert own.filtered_records == 18
    assert watch.incidents[0].count == 5


def test_bad_samples_and_a_formula_that_fails_in_every_step_each_get_their_incident():
    def objective(model, x, y):
        scores = model.body(x / x.norm(dim=1, keepdim=True))
        return F.mse_loss(scores, y) + 1e-2 * (scores[:, None] - scores).square().sum(2).sqrt().mean()

    def spoil(x, y):
        x[2, 1] = NAN

    finished = fit(Toy(objective), batches(spoil, bad=range(30), count=30), watch := NanWatch())
    assert [(one.kind, one.outcome) for one in watch.incidents] == [
        ("bad_data", "filtered"),
        ("singular_derivative", "repaired"),
    ]
    assert is_finite(finished.lightning_module)
    assert finished.optimizers[0].state_dict()["state"][0]["step"] >= 25


def test_all_replays_together_keep_to_their_budget():
    """The batch norm hides which rows are bad, and there are many, so each search would take its 120 trials."""
    calls = []

    def objective(model, x, y):
        calls.append(1)
        return F.mse_loss(model.body(x), y) * y.sqrt().mean()

    generator = torch.Generator().manual_seed(0)
    data = [
        (torch.randn(200, 3, generator=generator), torch.rand(200, 1, generator=generator).expand(-1, 3) - 0.1)
        for _ in range(9)
    ]
    fit(Toy(objective), data, NanWatch())
    assert len(calls) < SAVED_REPLAYS + 100


def test_a_formula_that_fails_on_many_good_samples_is_searched_once_and_briefly():
    """Every row has a NaN at the line, though only a sixth of them use it, so nothing hints at which those are."""
    calls = []

    def objective(model, x, y):
        calls.append(1)
        scores = 1 + x + 0.1 * model.body(x)
        return torch.cat([scores, -scores], 1).log()[:, 0].square().mean()

    generator = torch.Generator().manual_seed(0)
    data = [(torch.randn(64, 3, generator=generator), torch.zeros(64, 3)) for _ in range(9)]
    fit(Toy(objective), data, watch := NanWatch(without=["OperatorRepair"]))
    assert not watch.incidents[0].records
    assert len(calls) < 100


def test_the_same_row_of_every_ready_made_batch_is_no_sample():
    with pytest.raises(NonFiniteError) as raised:
        fit(Toy(), batches(put(NAN), bad=range(3, 40), count=40), NanWatch())
    assert "hardly samples" in raised.value.incident.action


def test_a_burst_may_outlast_an_epoch():
    class Delivering(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch)

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return (batch[0] * NAN, batch[1]) if 30 <= self.global_step < 50 else batch

    assert fit(Delivering(), batches(), NanWatch(), max_epochs=8).global_step == 64


def test_two_faults_in_different_micro_batches_are_each_learnt_and_not_taken_for_the_other():
    data = batches(put(NAN), bad=range(1, 80, 2), count=80)
    for x, _ in data:
        x[0] = 0
    model = Toy(lambda model, x, y: F.mse_loss(model.body(x / x.norm(dim=1, keepdim=True)), y))
    fit(model, data, watch := NanWatch(), SampleFilter(max_share=0.5), accumulate_grad_batches=2)
    assert {incident.kind for incident in watch.incidents} == {"bad_data", "division_by_zero"}
    assert max(incident.count for incident in watch.incidents) <= 12


@pytest.mark.parametrize("value", [NAN, -99999.0])
@pytest.mark.parametrize("reverses", [False, True])
def test_under_a_collate_fn_that_keeps_the_order_only_the_bad_samples_are_fetched_alone(value, reverses):
    fetched_alone = set()

    def collate(samples):
        if len(samples) == 1:
            fetched_alone.add(samples[0][2])
        return default_collate([sample[:2] for sample in (samples[::-1] if reverses else samples)])

    x, y = (torch.cat(field) for field in zip(*batches(count=20), strict=True))
    y[(bad := list(range(1, 120, 12))), 1] = value
    data = DataLoader(list(zip(x, y, range(120), strict=True)), 6, collate_fn=collate)
    trainer(watch := NanWatch()).fit(Toy(), data)
    assert sorted({record for incident in watch.incidents for record in incident.records}) == bad
    assert (fetched_alone == set(bad)) != reverses
