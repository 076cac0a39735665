import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, fp16, is_finite, marked_line, put
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch, StepSkipper


class Manual(Toy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(*batch))
        self.clip_gradients(optimizer, 1.0, "value")
        optimizer.step()


class WithClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.loss(*batch))
            return loss

        self.optimizers().step(closure=closure)


class PastLightning(Manual):
    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        optimizer.zero_grad()
        self.loss(*batch).backward()
        optimizer.step()


class Gan(Manual):
    def __init__(self):
        super().__init__(critic=lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 1e-2) for net in (self.critic, self.body)]

    def training_step(self, batch, batch_idx):
        (x, y), (for_critic, for_body) = batch, self.optimizers()
        self.toggle_optimizer(for_critic)
        for_critic.zero_grad()
        self.manual_backward(self.critic(self.body(x)).square().mean())
        for_critic.step()
        self.untoggle_optimizer(for_critic)
        self.toggle_optimizer(for_body)
        for_body.zero_grad()
        score = (self.critic(self.body(x)) * y).square().sqrt()  # here
        self.manual_backward(score.mean())
        for_body.step()
        self.untoggle_optimizer(for_body)


@pytest.mark.parametrize("make", [Manual, WithClosure, PastLightning, Gan])
def test_a_bad_batch_leaves_no_trace(make):
    watched = fit(make(), batches(put(NAN)), watch := NanWatch())
    assert [(each.phase, each.samples) for each in watch.incidents] == [("input", (2,))]
    assert_same(watched, fit(make(), batches(put(NAN), without_bad=True)))
    assert all(parameter.requires_grad for parameter in watched.lightning_module.parameters())


@pytest.mark.parametrize("make", [WithClosure, Gan])
def test_a_bad_batch_leaves_no_trace_under_a_scaler(make):
    watched = fit(make(), batches(put(NAN)), NanWatch(), **fp16(16.0))
    assert_same(watched, fit(make(), batches(put(NAN), without_bad=True), **fp16(16.0)))


def test_the_second_optimizers_fault_is_named_and_the_firsts_update_stays():
    finished = fit(model := Gan(), batches(put(0.0, into="y")), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.step, incident.op, incident.line) == (2 * BAD + 1, "sqrt", marked_line(Gan))
    assert [int(next(iter(each.state.values()))["step"]) for each in finished.optimizers] == [8, 7]
    assert is_finite(model)


def test_a_replay_that_comes_to_another_loss_is_not_trusted():
    class StaleOutput(Gan):
        def configure_optimizers(self):
            return [torch.optim.SGD(net.parameters(), 0.3) for net in (self.critic, self.body)]

        def training_step(self, batch, batch_idx):
            (x, y), (for_critic, for_body) = batch, self.optimizers()
            self.zero_grad()
            self.manual_backward((score := self.critic(x) - 50).abs().mean())
            for_critic.step()
            self.manual_backward(((self.body(x) * y).square().sqrt() * 1e-3 + score.detach() % 1).mean())
            for_body.step()

    incident = diagnose(StaleOutput(), batches(put(0.0, into="y")))
    assert incident.phase == "unknown"
    assert "another loss" in incident.cause


def test_gradients_accumulated_by_hand_are_traced_to_their_batch():
    class Accumulating(Manual):
        def training_step(self, batch, batch_idx):
            self.manual_backward((self.body(batch[0]) * batch[1]).square().sqrt().mean())
            if batch_idx % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    fit(model := Accumulating(), batches(put(0.0, into="y"), bad=[3], count=9), watch := NanWatch())
    assert [(each.step, each.batch_idx, each.op) for each in watch.incidents] == [(1, 3, "sqrt")]
    assert is_finite(model)


@pytest.mark.parametrize(("hold", "counted"), [(False, 8), (True, 7)])
def test_a_scheduler_stepped_by_hand_is_not_advanced_by_the_replay(hold, counted):
    class Scheduled(Manual):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.lr_schedulers().step()

    finished = fit(Scheduled(), batches(put(NAN)), StepSkipper(hold_schedulers=hold))
    assert finished.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-2 * 0.9**counted)


def test_a_compiled_manual_step_is_skipped_too():
    torch.compiler.reset()
    watched = fit(torch.compile(Manual(), backend="eager"), batches(put(NAN)), watch := NanWatch())
    assert [each.phase for each in watch.incidents] == ["input"]
    assert_same(watched, fit(Manual(), batches(put(NAN), without_bad=True)))


def test_lbfgs_is_bit_identical_when_healthy_and_skipped_when_not():
    def make():
        return Toy(
            lambda model, x, y: F.mse_loss(model.body(x), y.log()),
            lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=3),
        )

    assert_same(fit(make(), batches(), NanWatch()), fit(make(), batches()))
    watched = fit(make(), batches(put(-1.0, into="y")), StepSkipper())
    assert_same(watched, fit(make(), batches(put(-1.0, into="y"), without_bad=True)))


def test_a_step_that_fetches_its_own_batches_is_skipped_without_a_replay():
    class Fetching(Toy):
        def training_step(self, dataloader_iter):
            return self.loss(*next(dataloader_iter)[0])

    watched = fit(Fetching(), batches(put(NAN)), StepSkipper(), detector := NanDetector())
    assert "dataloader_iter" in detector.incidents[0].cause
    assert_same(watched, fit(Fetching(), batches(put(NAN), without_bad=True)))
