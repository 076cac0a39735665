"""A state that was saved under a cap on the learning rate keeps to it without us, and is the user's own with us."""

import copy
import functools

import pytest
import torch
from kit import seed
from learning import Learner, learn, squared, stepwise, training_data
from lightning.pytorch.callbacks import LambdaCallback
from torch.optim import SGD, lr_scheduler

from lightning_nanwatch import LoopWatch, NanWatch, Rollback

SCHEDULES = {
    "lambda": lambda made: lr_scheduler.LambdaLR(made, lambda step: min(1 + step / 50, 2)),
    "one cycle": lambda made: lr_scheduler.OneCycleLR(made, 9.0, total_steps=200, div_factor=2),
    "sequential": lambda made: lr_scheduler.SequentialLR(
        made, [lr_scheduler.LinearLR(made, 0.5, total_iters=25), lr_scheduler.CosineAnnealingLR(made, 100)], [25]
    ),
}


def scheduled(schedule, model):
    return stepwise(made := SGD(model.parameters(), 9.0, momentum=0.9), schedule(made))


def rates_of(make, *callbacks, **options):
    rates = []
    noting = LambdaCallback(
        on_train_batch_start=lambda made, *_: rates.append(made.optimizers[0].param_groups[0]["lr"])
    )
    return learn(make, noting, *callbacks, **options), rates


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_checkpoint_resumes_under_the_cap_without_us_and_on_its_own_schedule_with_us(name):
    make = functools.partial(Learner, functools.partial(scheduled, SCHEDULES[name]))
    finished, _ = rates_of(make, NanWatch(), rollback := Rollback(), max_epochs=1)
    finished.save_checkpoint("rescued.ckpt")
    ((*_, cap),) = rollback.state_dict()["ceiling"]["rates"]
    _, alone = rates_of(make, ckpt_path="rescued.ckpt", max_epochs=4)
    assert cap / 2 < max(alone) <= cap * 1.001
    _, with_us = rates_of(make, NanWatch(), ckpt_path="rescued.ckpt", max_epochs=2)
    assert with_us[0] == finished.optimizers[0].param_groups[0]["lr"]
    assert min(with_us) > 4


def test_a_schedule_that_cannot_be_lowered_gets_a_warning(caplog):
    class Fixed(lr_scheduler.LRScheduler):
        def get_lr(self):
            return [9.0]

    make = functools.partial(Learner, functools.partial(scheduled, Fixed))
    learn(make, NanWatch(), max_epochs=1).save_checkpoint("rescued.ckpt")
    assert "cannot be lowered in a checkpoint" in caplog.text


@pytest.mark.parametrize("closes", [False, True])
def test_a_plain_loops_own_checkpoint_holds_the_cap(closes):
    def start():
        seed()
        model = Learner(None)
        (optimizer,), (config,) = scheduled(SCHEDULES["lambda"], model)
        return model, optimizer, config["scheduler"]

    def train(watch, model):
        for batch in training_data():
            watch.step(lambda batch: squared(model, *batch), batch)

    model, optimizer, scheduler = parts = start()
    train(watch := LoopWatch(model, optimizer, scheduler=scheduler), model)
    assert copy.deepcopy(scheduler).state_dict()["base_lrs"] == [9.0]
    if closes:
        watch.close()
    torch.save([part.state_dict() for part in (*parts, watch)], "saved.pt")
    *states, own = torch.load("saved.pt")
    model, optimizer, scheduler = parts = start()
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    ((*_, cap),) = own["callbacks"]["Rollback"]["ceiling"]["rates"]
    assert optimizer.param_groups[0]["lr"] <= cap
    assert 2 * scheduler.base_lrs[0] == pytest.approx(cap)
    (resumed := LoopWatch(model, optimizer, scheduler=scheduler)).load_state_dict(own)
    train(resumed, model)
    assert scheduler.base_lrs == [9.0]
