"""What a step writes to weights or optimizer state before its check is put back, or else named."""

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, is_finite, put
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch, StepSkipper
from lightning_nanwatch.state import early_writes


def frozen(*shape):
    return lambda: nn.Parameter(torch.ones(*shape), requires_grad=False)


def centred_in_place(model, x, y):
    model.centre.lerp_(x.mean(0), 0.1)
    return F.mse_loss(model.body(x - model.centre.mean(0)), y)


def centred_through_data(model, x, y):
    model.centre.data.lerp_(x.mean(0), 0.1)
    return F.mse_loss(model.body(x - model.centre.mean(0)), y)


def centred_by_rebinding_data(model, x, y):
    model.centre.data = model.centre.data.lerp(x.mean(0).expand_as(model.centre), 0.1)
    return F.mse_loss(model.body(x - model.centre.mean(0)), y)


def rolled(model, x, y):
    """A queue whose norm never changes."""
    model.centre.data.copy_(model.centre.roll(1, 0))
    return F.mse_loss(model.body(x - model.centre[0]), y)


def renormalised(model, x, y):
    weight = model.body[0].weight
    weight.data.div_(weight.data.norm() * x.square().mean() ** 0.01)
    return F.mse_loss(model.body(x), y)


def queue(rows):
    return lambda: nn.Parameter(torch.arange(rows * 3.0).view(rows, 3) % 7, requires_grad=False)


@pytest.mark.parametrize("bad", [0, 6])
@pytest.mark.parametrize("rows", [4, 5000])
@pytest.mark.parametrize(
    "objective", [centred_in_place, centred_through_data, centred_by_rebinding_data, rolled, renormalised]
)
def test_a_parameter_that_the_step_writes_is_put_back_and_not_blamed(objective, rows, bad):
    rescued = fit(Toy(objective, centre=queue(rows)), batches(put(NAN), bad=[bad]), watch := NanWatch())
    assert [(incident.phase, incident.action) for incident in watch.incidents] == [
        ("input", "step skipped, weights untouched")
    ]
    assert_same(rescued, fit(Toy(objective, centre=queue(rows)), batches(put(NAN), bad=[bad], without_bad=True)))


def test_an_embedding_with_max_norm_is_put_back():
    def objective(model, x, y):
        return F.mse_loss(model.body(x + model.table((y[:, 0] * 3000).long())), y)

    def make():
        return Toy(objective, table=lambda: nn.Embedding(5000, 3, max_norm=0.1))

    assert_same(fit(make(), batches(put(NAN)), NanWatch()), fit(make(), batches(put(NAN), without_bad=True)))


class Sharp(torch.optim.Optimizer):
    """Sharpness-aware minimisation in two calls around an inner optimizer, as most people have it."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9)

    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.data.clone()
            parameter.data.add_(parameter.grad, alpha=0.05)
        self.zero_grad()

    def step(self, closure=None):
        closure()
        for parameter in self.param_groups[0]["params"]:
            parameter.data = self.state[parameter]["before"]
        self.inner.step()
        self.zero_grad()


class TwoPasses(Toy):
    def __init__(self):
        super().__init__(optimizer=Sharp)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(*batch))
        self.optimizers().climb()
        self.manual_backward(self.loss(*batch))
        self.optimizers().step()


class BetweenTwoPoints(torch.optim.Optimizer):
    """As a schedule-free optimizer, it moves the weights to another point for its closure, and back afterwards."""

    def __init__(self, parameters):
        super().__init__(parameters, {"steps": 0})

    @torch.no_grad()
    def step(self, closure):
        (group,) = self.param_groups
        group["steps"] += 1
        for parameter in group["params"]:
            state = self.state[parameter]
            state.setdefault("fast", parameter.clone()).mul_(0.99)
            parameter.lerp_(state["fast"], 0.1)
        with torch.enable_grad():
            closure()
        for parameter in group["params"]:
            fast = self.state[parameter]["fast"]
            parameter.lerp_(fast, -1 / 9).lerp_(fast.sub_(parameter.grad, alpha=0.1), 1 / group["steps"])


@pytest.mark.parametrize("bad", [0, 1, 6])
@pytest.mark.parametrize("make", [TwoPasses, lambda: Toy(optimizer=BetweenTwoPoints)], ids=["SAM", "schedule-free"])
def test_an_optimizer_that_moves_the_weights_around_its_closure_is_skipped_whole(make, bad):
    rescued = fit(make(), batches(put(NAN), bad=[bad]), watch := NanWatch())
    assert [(incident.phase, incident.action) for incident in watch.incidents] == [
        ("input", "step skipped, weights untouched")
    ]
    assert_same(rescued, fit(make(), batches(put(NAN), bad=[bad], without_bad=True)))


def late_writer(write):
    def objective(model, x, y):
        if model.global_step == 5:
            write(model.centre, x.mean(0))
        return F.mse_loss(model.body(x - model.centre.mean(0)), y)

    return Toy(objective, centre=frozen(5000, 3))


@pytest.mark.parametrize(
    ("write", "replay"),
    [(torch.Tensor.add_, True), (torch.Tensor.add_, False), (lambda weight, x: weight.data.add_(x), True)],
    ids=["in place", "in place, without a replay", "through data"],
)
def test_a_first_write_that_has_no_copy_is_named_and_the_parameter_is_not_blamed(write, replay):
    detector = NanDetector(on_incident="stop", replay=replay)
    fit(late_writer(write), batches(put(NAN), bad=[5]), detector, StepSkipper())
    first = detector.incidents[0]
    assert first.phase == "input" and "weights untouched" not in str(first)
    assert "centre" in " ".join(first.notes)


def test_a_rollback_mends_what_could_not_be_put_back():
    fit(model := late_writer(torch.Tensor.add_), batches(put(NAN), bad=[5]), watch := NanWatch())
    assert is_finite(model) and [incident.outcome for incident in watch.incidents] == ["rolled_back"]


def test_weights_beyond_the_limit_of_copies_are_said_to_stay_written(monkeypatch):
    monkeypatch.setattr(early_writes, "MOST_BYTES", 1000)
    fit(Toy(centred_through_data, centre=frozen(5000, 3)), batches(put(NAN, into="y")), watch := NanWatch())
    assert watch.incidents[0].action == "step skipped, but what the step wrote to centre could not be put back"
    assert "never changed before" not in " ".join(watch.incidents[0].notes)


def test_optimizer_state_beyond_the_limit_is_named_too(monkeypatch):
    monkeypatch.setattr(early_writes, "MOST_BYTES", 1000)
    model = Toy(
        lambda model, x, y: F.mse_loss(model.body(x + model.wide.mean(0)), y), BetweenTwoPoints, wide=queue(5000)
    )
    fit(model.requires_grad_(), batches(put(NAN)), watch := NanWatch())
    assert "what the step wrote to BetweenTwoPoints.state['fast'] and wide could not" in watch.incidents[0].action
