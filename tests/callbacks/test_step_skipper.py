import collections
import functools

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, fit, fp16, is_finite, put
from torch import nn
from torchmetrics import MeanMetric, MeanSquaredError, MetricCollection, SpearmanCorrCoef
from torchmetrics.classification import BinaryAccuracy

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, StepSkipper

bad_input = put(NAN)


class Stateful(Toy):
    """Carries state of every sort from step to step."""

    def __init__(self, optimizer=None):
        super().__init__(optimizer=optimizer, norm=lambda: nn.BatchNorm1d(3))
        self.metrics = MetricCollection({"error": MeanSquaredError(), "rank": SpearmanCorrCoef()})
        self.norm.history = collections.deque(maxlen=3)
        self.register_buffer("bank", torch.zeros(10_000))
        self.hidden, self.table, self.long = torch.zeros(6, 3), {"sums": [torch.zeros(())]}, list(range(2000))
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, x, y):
        noise = torch.randn(6, 3, generator=self.generator) * 0.1
        h = self.body(F.dropout(self.norm(x + self.hidden + noise), 0.1)).float()
        loss = F.mse_loss(h, y)
        self.hidden = h.detach() * 0.1
        self.norm.history.append(loss.item())
        self.bank[:3] += h.detach().mean(0)
        self.table["sums"][0] += loss.detach()
        self.table[len(self.table)] = loss.item()
        self.long.append(loss.item())
        self.metrics(h.detach().flatten(), y.flatten())
        self.log_dict(self.metrics, on_step=False, on_epoch=True)
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        carried = [*self.norm.history, *self.long[2000:], len(self.table), self.table["sums"][0].item()]
        self.log("carried", sum(carried))


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
@pytest.mark.parametrize("bad", [0, BAD])
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (None, dict),
        (functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1), dict),
        (None, lambda: {"gradient_clip_val": 0.1}),
        (None, lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}),
        (None, lambda: fp16(growth_interval=3) | {"gradient_clip_val": 0.1}),
        (functools.partial(torch.optim.AdamW, fused=True), fp16),
        (None, lambda: {"precision": "bf16-mixed"}),
    ],
)
def test_a_skipped_step_leaves_no_trace(optimizer, options, bad):
    watched = fit(Stateful(optimizer), batches(bad_input, bad=[bad]), skipper := StepSkipper(), **options())
    clean = fit(Stateful(optimizer), batches(bad_input, bad=[bad], without_bad=True), **options())
    assert_same(watched, clean)
    assert watched.precision_plugin.state_dict() == clean.precision_plugin.state_dict()
    assert skipper.skipped_steps == 1


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
def test_the_whole_of_an_accumulation_is_undone():
    def run(data, *callbacks):
        return fit(Stateful(), data, *callbacks, accumulate_grad_batches=2)

    data = batches(bad_input, bad=[6])
    assert_same(run(data, StepSkipper()), run(data[:6]))


def test_what_validation_did_within_a_skipped_accumulation_stays():
    class Validating(Toy):
        def loss(self, x, y):
            return F.mse_loss(self.body(self.norm(x)), y)

        def validation_step(self, batch, batch_idx):
            self.validated += 1

    model = Validating(norm=lambda: nn.BatchNorm1d(3), validated=int)
    data, options = batches(bad_input, bad=[3], count=6), {"accumulate_grad_batches": 3, "val_check_interval": 2}
    fit(model, data, NanWatch(), validation=batches(count=1), **options)
    assert model.validated == 3
    assert is_finite(model)


def test_what_the_batch_end_hook_does_with_the_bad_loss_is_undone_too():
    class Late(Toy):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("loss", outputs["loss"], on_step=False, on_epoch=True)
            self.accuracy.update(outputs["loss"][None] > 1, torch.ones(1))
            self.losses.append(outputs["loss"])
            self.total += outputs["loss"].item()

        def on_train_epoch_end(self):
            self.log_dict({"sum": sum(self.losses), "total": self.total, "accuracy": self.accuracy.compute()})

    def make():
        return Late(losses=list, total=float, accuracy=BinaryAccuracy, unused=MeanMetric)

    assert_same(fit(make(), batches(bad_input), NanWatch()), fit(make(), batches(bad_input, without_bad=True)))


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_weight_averaging_that_stands_before_us_never_sees_the_bad_buffers():
    model = Toy(lambda model, x, y: F.mse_loss(model.body(model.norm(x)), y), norm=lambda: nn.BatchNorm1d(3))
    fit(model, batches(bad_input), pl.callbacks.EMAWeightAveraging(decay=0.5), NanWatch())
    assert is_finite(model)


def test_a_large_tensor_that_changes_for_the_first_time_is_said_to_be_lost():
    def objective(model, x, y):
        if x.isnan().any():
            model.bank += 1
        return F.mse_loss(model.body(x), y)

    fit(Toy(objective, bank=lambda: torch.zeros(10_000)), batches(bad_input), watch := NanWatch())
    assert "bank had never changed before" in watch.incidents[0].notes[-1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module_is_watched_and_undone():
    def make():
        scripted = torch.jit.script(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
        return Toy(lambda model, x, y: F.mse_loss(model.body(model.first(x)), y), first=lambda: scripted)

    def run(data, *callbacks):
        torch.manual_seed(0)
        return fit(make(), data, *callbacks, logger=True, log_every_n_steps=2)

    assert_same(run(batches(bad_input), NanWatch()), run(batches(bad_input, without_bad=True)))


def test_a_lazy_module_survives_a_bad_first_batch():
    model = Toy(lambda model, x, y: F.mse_loss(model.lazy(x), y), lazy=lambda: nn.LazyLinear(3))
    fit(model, batches(bad_input, bad=[0]), watch := NanWatch())
    assert (watch.incidents[0].phase, model.lazy.in_features, is_finite(model)) == ("input", 3, True)


@pytest.mark.parametrize(("hold", "counted"), [(False, 8), (True, 7)])
def test_hold_schedulers(hold, counted):
    def optimizers(parameters):
        optimizer = torch.optim.SGD(parameters, 0.1)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for _ in range(2)]
        return [optimizer], [{"scheduler": schedulers[0], "interval": "step"}, schedulers[1]]

    finished = fit(Toy(optimizer=optimizers), batches(bad_input, bad=[7]), StepSkipper(hold_schedulers=hold))
    assert [config.scheduler.last_epoch for config in finished.lr_scheduler_configs] == [counted, 1]


def test_it_gives_up_at_max_consecutive_with_clean_weights():
    fit(Toy(), batches(bad_input, bad=[1, 2, 4, 5]), StepSkipper(max_consecutive=3))
    with pytest.raises(NonFiniteError, match="3 steps in a row") as raised:
        fit(model := Toy(), batches(bad_input, bad=[1, 2, 3]), StepSkipper(max_consecutive=3))
    assert (raised.value.incident.count, raised.value.incident.outcome, is_finite(model)) == (3, "raised", True)


def test_given_a_limit_it_gives_up_when_most_recent_steps_fail():
    fit(Toy(), batches(bad_input, bad=range(0, 70, 2), count=70), StepSkipper(max_consecutive=10))
    most = batches(bad_input, bad=[index for index in range(70) if index % 3], count=70)
    with pytest.raises(NonFiniteError, match="20 of the last 30 steps"):
        fit(Toy(), most, StepSkipper(max_consecutive=10))


def test_it_gives_up_early_on_a_bad_parameter():
    model = Toy()
    model.body[0].bias.data[0] = NAN
    with pytest.raises(NonFiniteError, match="3 steps in a row"):
        fit(model, batches(), NanWatch())


@pytest.mark.parametrize(("policy", "steps"), [("stop", 3), ("warn", 8)])
def test_the_detectors_policy_applies_when_it_gives_up_and_no_nan_is_accepted(policy, steps):
    callbacks = StepSkipper(max_consecutive=2), NanDetector(on_incident=policy)
    finished = fit(model := Toy(), batches(bad_input, bad=range(1, 8)), *callbacks)
    assert (finished.global_step, is_finite(model)) == (steps, True)


def test_routine_overflows_count_toward_no_limit():
    fit(Toy(), batches(count=30), skipper := StepSkipper(max_consecutive=2), **fp16(2.0**30))
    assert skipper.skipped_steps == 0
