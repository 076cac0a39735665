"""What is asked of an accelerator: launches, waits and memory."""

import gc
from typing import NamedTuple

import hardware
import pytest
import torch
import torch.nn.functional as F
from kit import Toy, batches, fit, fp16, is_finite
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from lightning_nanwatch import NanWatch, Rollback, StepSkipper
from lightning_nanwatch.state.host_copies import Staging

pytestmark = [hardware.needs_the_simulator, pytest.mark.as_cuda_only]
MB = 2**20


class Demand(NamedTuple):
    launches: int
    waits: int
    transferred: int
    peak: int


class Meter(Callback):
    """``steps`` has each batch's demand, up to the start of the next."""

    def __init__(self):
        gc.collect()
        self.card, self.steps = hardware.simulator.card, {}
        self.others = self.card.allocated

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        card = self.card
        self.steps[batch_idx - 1] = Demand(card.launches, card.waits, card.transferred, card.peak - self.others)
        card.start_counting()


def bare_and_watched(model, data, *callbacks, options=dict):
    found = []
    for watchers in ([], [NanWatch()]):
        fit(model(), data, *watchers, *callbacks, meter := Meter(), logger=True, **options())
        found.append(meter.steps)
    return found


def tower(blocks, width, rows, foreach=True):
    def layers():
        return nn.Sequential(*(each for _ in range(blocks) for each in (nn.Linear(width, width), nn.Tanh())))

    def objective(model, x, y):
        return model.layers(model.body(x).sum().expand(rows, width)).square().mean()

    return lambda: Toy(objective, lambda weights: torch.optim.Adam(weights, foreach=foreach), layers=layers)


@pytest.mark.parametrize("rows", [8, 600])
def test_a_usual_step_waits_once_and_a_logged_one_three_times(rows):
    bare, watched = bare_and_watched(tower(12, 16, rows), batches(), options=lambda: {"log_every_n_steps": 7})
    assert watched[5].launches - bare[5].launches <= 11 and watched[5].waits - bare[5].waits == 1
    assert watched[6].launches - bare[6].launches <= 11 + 6 * 28 + 40 and watched[6].waits - bare[6].waits == 3


@pytest.mark.parametrize("masks", [False, True])
def test_a_logged_step_makes_no_large_temporary(masks):
    class Head(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits.masked_fill_(torch.arange(2048, device=x.device) > 2000, -torch.inf) if masks else logits

    def model():
        def objective(model, x, y):
            return F.cross_entropy(model.head(model.body(x).repeat(100, 1)), y.new_zeros(600, dtype=torch.long))

        return Toy(objective, head=lambda: Head(3, 2048))

    bare, watched = bare_and_watched(model, batches(count=7), options=lambda: {"log_every_n_steps": 6})
    assert watched[5].peak / bare[5].peak < 1.03


def test_an_accumulation_keeps_its_batches_on_the_host():
    data = [(x, y, torch.ones(MB // 4)) for x, y in batches(count=17)]

    class Wasteful(Toy):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(*batch[:2]), on_epoch=True, batch_size=6)
            return loss

    bare, watched = bare_and_watched(Wasteful, data, options=lambda: {"accumulate_grad_batches": 8})
    assert watched[15].peak - bare[15].peak < 2.5 * MB


def test_looking_into_a_routine_overflow_takes_no_second_set_of_gradients():
    def overflow(trainer, module, batch, batch_idx):
        if batch_idx == 4:
            trainer.precision_plugin.scaler.update(2.0**40)

    runs = bare_and_watched(
        tower(6, 256, 2, foreach=False), batches(count=6), LambdaCallback(on_train_batch_start=overflow), options=fp16
    )
    bare, watched = (max(step.peak for at, step in each.items() if at >= 0) for each in runs)
    assert watched / bare < 1.03


def with_a_large_weight(trainable):
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + model.gate.sqrt()

    model = Toy(objective, gate=lambda: nn.Parameter(torch.ones(())))
    model.large = nn.Parameter(torch.ones(MB), requires_grad=trainable)
    return model


def shut_the_gate(trainer, module, batch, batch_idx):
    if batch_idx == 5:
        module.gate.data.fill_(-1)


@pytest.mark.filterwarnings("ignore:NanWatch")
@pytest.mark.parametrize("trainable", [False, True])
def test_a_rollback_fits_on_a_full_device(trainable):
    meter, watch = Meter(), NanWatch()
    meter.card.capacity = meter.others + 5 * MB
    callbacks = watch, StepSkipper(max_consecutive=2), LambdaCallback(on_train_batch_start=shut_the_gate)
    fit(model := with_a_large_weight(trainable), batches(count=10), *callbacks)
    assert "rolled_back" in [each.outcome for each in watch.incidents] and model.gate > 0 and is_finite(model)


def test_a_frozen_weight_crosses_to_the_host_once_and_never_back():
    callbacks = Rollback(every_n_steps=2), StepSkipper(max_consecutive=2), (meter := Meter())
    spoil = LambdaCallback(on_train_batch_start=shut_the_gate)
    fit(model := with_a_large_weight(False), batches(count=10), *callbacks, spoil)
    assert model.gate > 0 and sum(meter.steps[at].transferred for at in range(1, 9)) < MB


def test_an_operator_that_asserts_adds_no_wait():
    def model():
        return Toy(lambda model, x, y: F.binary_cross_entropy(model.body(x).sigmoid(), y / 2))

    bare, watched = bare_and_watched(model, batches())
    assert watched[5].waits - bare[5].waits == 1


def test_a_tensor_learning_rate_is_not_read():
    class Descent(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                closure()
            for param in self.param_groups[0]["params"]:
                param -= self.param_groups[0]["lr"] * param.grad

    def model():
        return Toy(optimizer=lambda weights: Descent(weights, torch.tensor(0.01, device=hardware.TYPE)))

    bare, watched = bare_and_watched(model, batches(count=14))
    assert watched[12].waits - bare[12].waits == 1


def test_an_evaluation_batch_waits_once():
    class Validated(Toy):
        waits = []

        def validation_step(self, batch, batch_idx):
            self.waits.append(hardware.simulator.card.waits)
            self.log("val_loss", self.loss(*batch), batch_size=6)

    def between_two_batches(*callbacks):
        fit(Validated(), batches(count=1), *callbacks, validation=batches(count=4))
        return Validated.waits[-1] - Validated.waits[-2]

    assert between_two_batches(NanWatch()) - between_two_batches() == 1


def test_a_snapshot_waits_as_seldom_for_many_tensors_as_for_few():
    def waits(blocks):
        fit(tower(blocks, 16, 8)(), batches(count=7), Rollback(every_n_steps=1), meter := Meter())
        return meter.steps[5].waits

    assert waits(30) == waits(2)


def test_a_snapshots_memory_is_taken_once_and_holds_the_right_step(monkeypatch):
    sizes, add_block = [], Staging._add_block
    monkeypatch.setattr(Staging, "_add_block", lambda staging, size: (sizes.append(size), add_block(staging, size)))
    seen = {}

    def note_and_spoil(trainer, module, batch, batch_idx):
        seen[batch_idx] = len(sizes), module.body[0].weight.detach().cpu().clone()
        if batch_idx == 13:
            module.body[0].weight.data.fill_(torch.nan)

    fit(Toy(), batches(count=15), LambdaCallback(on_train_batch_start=note_and_spoil), Rollback(every_n_steps=2))
    assert seen[14][0] == seen[7][0]
    assert torch.equal(seen[14][1], seen[12][1])
