"""Training that is healthy but rough raises no alarm. NANWATCH_SEEDS=5 runs each kind on five seeds."""

import copy
import functools
import os

import pytest
import torch
import torch.nn.functional as F
from kit import fp16
from learning import Learner, entropy, gaussian, learn, squared, stepwise, training_data
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch, Rollback


def adam(rate):
    return lambda model: optim.Adam(model.parameters(), rate)


def learner(objective, rate=5e-3, scheduler=None):
    def optimizer(model):
        made = adam(rate)(model)
        return stepwise(made, scheduler(made)) if scheduler else made

    return functools.partial(Learner, optimizer, objective)


def curriculum(model, x, y):
    return entropy(model, x + model.current_epoch // 3 * 0.4 * torch.randn_like(x), y)


def new_task(model, x, y):
    return entropy(model, x, (y + model.current_epoch // 4) % 10)


def new_term(model, x, y):
    return entropy(model, x, y) + (model.current_epoch >= 5) * 30 * model(x).square().mean()


def heavy_tail(model, x, y):
    return squared(model, x, y) * torch.randn(()).mul(1.5).exp()


def reinforce(model, x, y):
    policy = torch.distributions.Categorical(logits=model(x))
    reward = ((action := policy.sample()) == y).float()
    return -(policy.log_prob(action) * (reward - reward.mean())).mean() - 0.01 * policy.entropy().mean()


class Bootstrapping(Learner):
    """Q-learning, whose targets and so whose loss grow for a long time."""

    def __init__(self):
        super().__init__(adam(5e-3))
        self.target = copy.deepcopy(self.net).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        if self.global_step % 10 == 0:
            self.target.load_state_dict(self.net.state_dict())
        action = torch.randint(10, (len(x),))
        goal = (action == y) * 5.0 + 0.97 * self.target(x.roll(1, 0)).amax(1)
        return F.mse_loss(self(x).gather(1, action[:, None])[:, 0], goal)


class Adversarial(Learner):
    def __init__(self, wasserstein):
        super().__init__(None)
        self.maker = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 64), nn.Sigmoid())
        self.wasserstein, self.automatic_optimization = wasserstein, False

    def penalty(self, x, sign):
        score = sign * self(x)[:, 0]
        return (0.01 * score.square() - score).mean() if self.wasserstein else F.softplus(-score).mean()

    def training_step(self, batch, batch_idx):
        fake = self.maker(torch.randn(len(batch[0]), 8))
        losses = lambda: self.penalty(batch[0], 1) + self.penalty(fake.detach(), -1), lambda: self.penalty(fake, 1)
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [optim.Adam(each.parameters(), 4e-3, (0.5, 0.999)) for each in (self.net, self.maker)]


class Unfreezing(Learner):
    def __init__(self):
        super().__init__(adam(2e-2), entropy)

    def on_train_epoch_start(self):
        self.net[:3].requires_grad_(self.current_epoch >= 5)


class Resetting(Learner):
    def __init__(self):
        super().__init__(adam(5e-3), entropy)

    def on_train_epoch_start(self):
        if self.current_epoch % 4 == 3:
            self.net[4].reset_parameters()


def by_class():
    data = training_data().dataset
    return {"data": DataLoader(data, 64, sampler=data.tensors[1].argsort().tolist())}


KINDS = {
    "warm restarts": (learner(entropy, 5e-2, lambda it: lr_scheduler.CosineAnnealingWarmRestarts(it, 60)), dict),
    "cyclic rate": (learner(squared, 3e-2, lambda it: lr_scheduler.CyclicLR(it, 1e-4, 4e-2, 30)), dict),
    "high rate": (learner(entropy, 6e-2), dict),
    "curriculum": (learner(curriculum), dict),
    "change of task": (learner(new_task, 2e-2), dict),
    "a new term": (learner(new_term), dict),
    "heavy tail": (learner(heavy_tail), dict),
    "loss that crosses zero": (learner(gaussian, 1e-2), dict),
    "policy gradient": (learner(reinforce, 1e-2), dict),
    "q-learning": (Bootstrapping, dict),
    "gan": (functools.partial(Adversarial, False), dict),
    "wasserstein gan": (functools.partial(Adversarial, True), dict),
    "unfreezing": (Unfreezing, dict),
    "reset head": (Resetting, dict),
    "sorted by class": (learner(entropy), by_class),
    "batches of two": (learner(entropy), lambda: {"data": training_data(batch_size=2), "max_steps": 400}),
    "loss scaling": (learner(squared), lambda: fp16(2.0**22, growth_interval=10)),
}


@pytest.mark.parametrize("number", range(int(os.environ.get("NANWATCH_SEEDS", 1))))
@pytest.mark.parametrize("kind", KINDS)
def test_it_raises_no_alarm_and_stays_bit_identical(kind, number, caplog):
    make, options = KINDS[kind]
    watched = learn(make, watch := NanWatch(), Rollback(on_divergence="rollback"), number=number, **options())
    assert watch.summary.status == "healthy"
    assert not caplog.text
    bare = learn(make, number=number, **options())
    torch.testing.assert_close(watched.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)
