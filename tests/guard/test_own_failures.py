"""Whatever goes past the check or wrong in it, no NaN reaches the weights in silence."""

import threading
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, diagnose, fit, is_finite, loader, put, trainer

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, StepSkipper
from lightning_nanwatch.guard import check, undo
from lightning_nanwatch.state import early_writes, recorded_batch


class PassesTheClosureOn(pl.plugins.Precision):
    def optimizer_step(self, optimizer, model, closure, **kwargs):
        return optimizer.step(closure)


class PastTheStrategy(Toy):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.optimizer.step()


class ByHand(Toy):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        for parameter in self.parameters():
            parameter.data.sub_(parameter.grad, alpha=0.1)


class InTheBackwardPass(Toy):
    def on_train_start(self):
        for parameter in self.parameters():
            parameter.register_post_accumulate_grad_hook(self.update)

    def update(self, parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None


@pytest.mark.parametrize(
    ("make", "plugins"), [(Toy, [PassesTheClosureOn]), (PastTheStrategy, []), (ByHand, []), (InTheBackwardPass, [])]
)
def test_an_update_that_goes_past_lightnings_own_is_skipped_all_the_same(make, plugins):
    rescued = fit(make(), batches(put(NAN)), watch := NanWatch(), plugins=[each() for each in plugins])
    assert [(each.phase, each.outcome) for each in watch.incidents] == [("input", "skipped")]
    assert_same(rescued, fit(make(), batches(put(NAN), without_bad=True), plugins=[each() for each in plugins]))


def broken(*args, **kwargs):
    raise NotImplementedError("no kernel for this tensor")


@pytest.mark.own_failure
@pytest.mark.parametrize(
    ("owner", "name"), [(check.Check, "_sums"), (recorded_batch.BatchCopier, "copy")], ids=["sums", "record"]
)
def test_when_the_quick_check_or_the_record_fails_a_bad_step_is_still_skipped(owner, name, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, broken)
    rescued = fit(Toy(), batches(put(NAN)), skipper := StepSkipper())
    assert skipper.skipped_steps == 1 and "no kernel for this tensor" in caplog.text
    assert_same(rescued, fit(Toy(), batches(put(NAN), without_bad=True)))


@pytest.mark.own_failure
def test_an_update_that_could_not_be_checked_at_all_is_not_applied(monkeypatch):
    monkeypatch.setattr(check.Check, "_sums", broken)
    monkeypatch.setattr(check, "symptoms", broken)
    with pytest.raises(NonFiniteError, match="no kernel for this tensor"):
        fit(model := Toy(), batches(), StepSkipper(max_consecutive=3))
    torch.testing.assert_close(model.state_dict(), Toy().state_dict(), rtol=0, atol=0)


@pytest.mark.own_failure
def test_an_undo_that_fails_is_not_reported_as_whole(monkeypatch):
    monkeypatch.setattr(undo, "undo", broken)
    fit(model := Toy(), batches(put(NAN)), watch := NanWatch())
    assert is_finite(model) and "could not be put back" in " ".join(watch.incidents[0].notes)


def test_bad_data_is_named_by_inspection_when_the_replay_raises():
    tickets = list(range(9))

    def objective(model, x, y):
        assert tickets.pop(0) == model.global_step, "a ticket serves once"
        return F.mse_loss(model.body(x), y)

    incident = diagnose(Toy(objective), batches(put(NAN)))
    assert (incident.phase, incident.tensor, incident.samples) == ("input", "batch[0]", (2,))
    assert "found by inspection" in incident.notes[0] and "a ticket serves once" in incident.notes[0]


def test_a_replay_that_spoils_other_gradients_than_the_step_did_is_not_believed():
    layers = [0, 2, 2, 2, 2, 2]

    def objective(model, x, y):
        loss = F.mse_loss(model.body(x), y)
        return loss + (model.body[layers.pop(0)].bias * 0).sqrt().sum() if model.global_step == BAD else loss

    incident = diagnose(Toy(objective), batches())
    assert (incident.phase, incident.op) == ("unknown", None) and "failed in another way" in incident.cause


def test_a_repeat_that_is_not_replayed_carries_the_rows_of_its_own_batch():
    class Noting(StepSkipper):
        def _plugins(self, guard, stage, *, asked_for):
            policy, detector = super()._plugins(guard, stage, asked_for=asked_for)
            policy.decided = lambda failure, plan: seen.append(failure.incident)
            return policy, detector

    seen, data = [], batches(count=24)
    for index in range(0, 24, 3):
        data[index][0][index // 3 % 6, 0] = NAN
    fit(Toy(), data, Noting(), detector := NanDetector())
    assert [(each.batch_idx, each.samples) for each in seen] == [(3 * each, (each % 6,)) for each in range(8)]
    assert "not replayed" in seen[-1].notes[-1]
    assert [(each.batch_idx, each.samples, each.count) for each in detector.incidents] == [(0, (0,), 8)]


def test_process_wide_settings_come_back_when_the_replays_of_two_trainers_overlap():
    """The first to begin its replay is the first to end it, which two nested ``with`` blocks would get wrong."""
    first_is_in, second_is_in, first_is_done = threading.Event(), threading.Event(), threading.Event()
    found = {}

    def train(name, before, announce, awaited):
        calls = []

        def objective(model, x, y):
            calls.append(model.global_step)
            if calls.count(BAD) == 1:
                assert before.wait(60)
            elif calls.count(BAD) == 2:
                announce.set()
                assert awaited.wait(60)
            return F.mse_loss(model.body(x), y.log())

        model, detector = Toy(objective), NanDetector(on_incident="stop", save="none")
        trainer(detector).fit(model, loader(batches(put(-1.0, into="y"))))
        found[name] = [each.op for each in detector.incidents]
        first_is_done.set()

    def settings():
        dispatch = torch.utils._python_dispatch
        stance = torch._dynamo.eval_frame._stance.stance
        return stance, torch.is_anomaly_enabled(), list(warnings.filters), dispatch.is_in_torch_dispatch_mode()

    (at_once := threading.Event()).set()
    threads = [
        threading.Thread(target=train, args=("first", at_once, first_is_in, second_is_in)),
        threading.Thread(target=train, args=("second", first_is_in, second_is_in, first_is_done)),
    ]
    before = settings()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {"first": ["log"], "second": ["log"]}
    assert settings() == before


def test_a_plugin_with_a_scaler_and_an_update_of_its_own_is_guarded():
    class Own(pl.plugins.MixedPrecision):
        def optimizer_step(self, optimizer, model, closure, **kwargs):
            loss = closure()
            self.scaler.step(optimizer)
            self.scaler.update()
            return loss

    def run(data, *callbacks, fused):
        model = Toy(optimizer=lambda parameters: torch.optim.Adam(parameters, 1e-2, fused=fused))
        return fit(model, data, *callbacks, plugins=[Own("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128.0))])

    for fused in (False, True):
        rescued = run(batches(put(NAN)), watch := NanWatch(), fused=fused)
        assert [(each.phase, each.outcome) for each in watch.incidents] == [("input", "skipped")]
        assert_same(rescued, run(batches(put(NAN), without_bad=True), fused=fused))


@pytest.mark.parametrize("make", [ByHand, InTheBackwardPass])
def test_an_update_by_hand_that_cannot_be_undone_is_said_to_have_spoiled_the_weights(make, monkeypatch):
    monkeypatch.setattr(early_writes, "MOST_BYTES", 0)
    with pytest.raises(NonFiniteError, match="no longer finite") as raised:
        fit(make(), batches(put(NAN)), StepSkipper())
    assert (raised.value.incident.step, raised.value.incident.phase) == (BAD, "input")
    assert "untouched" not in str(raised.value)
