import functools

import pytest
import torch
from kit import NAN
from learning import Learner, learn, squared
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanwatch import NanDetector


def plain(objective=squared):
    return functools.partial(Learner, lambda model: torch.optim.SGD(model.parameters(), 0.05), objective)


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda made, module, *_: made.global_step == step and action(made))


@pytest.mark.parametrize(("rate", "said"), [(-1e-4, "is negative (-0.0001)"), (NAN, "is NaN")])
def test_a_learning_rate_that_goes_wrong_late_is_told(rate, said, caplog):
    setting = at_step(70, lambda made: made.optimizers[0].param_groups[0].update(lr=rate))
    learn(plain(), NanDetector(on_incident="stop"), setting, max_epochs=4)
    assert f"learning has stopped by step 70: the learning rate of SGD's group 0 {said}" in caplog.text


def test_clipping_by_an_infinite_norm_is_told(caplog):
    def objective(model, x, y):
        return squared(model, x, y) * (1e25 if model.global_step >= 30 else 1)

    learn(plain(objective), NanDetector(), max_epochs=2, gradient_clip_val=1.0)
    assert "by step 30: clipping has made every gradient zero" in caplog.text


def test_dead_layers_are_told_and_the_run_has_failed(caplog):
    killing = at_step(40, lambda made: made.model.net[2].bias.data.fill_(-100).any())
    learn(plain(), detector := NanDetector(), killing, max_epochs=8)
    assert "the gradients of net.4.weight and everything before it are all zero" in caplog.text
    assert detector.summary.status == "failed"
    assert "the gradients of net.4.weight" in detector.summary.reasons[0]
    assert not detector.incidents  # SGD's updates cannot have written that


def test_layers_whose_loss_is_switched_off_are_no_stall(caplog):
    def objective(model, x, y):
        return 0.0 * squared(model, x, y) + model.spread(x).square().mean()

    def make():
        model = plain(objective)()
        model.spread = torch.nn.Linear(64, 1)
        return model

    learn(make, detector := NanDetector(), max_epochs=4)
    assert not caplog.text
    assert detector.summary.status == "healthy"


def test_a_loss_that_has_reached_zero_is_no_stall(caplog):
    learn(plain(lambda model, x, y: (squared(model, x, y) - 5).relu()), NanDetector(), max_epochs=4)
    assert not caplog.text
