"""Steps that a skip reaches although they raise, and steps on which it stops insisting."""

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, marked_line, put
from records import run, table
from torch.utils.data import DataLoader

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, NonFiniteError, SampleFilter, StepSkipper


def cross_entropy(model, x, y):
    return F.binary_cross_entropy(model.body(x).sigmoid(), y - 0.5)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_step_that_raises_on_a_nan_is_skipped(accumulation):
    data, options = batches(put(NAN)), {"accumulate_grad_batches": accumulation}
    rescued = fit(Toy(cross_entropy), data, StepSkipper(), detector := NanDetector(), **options)
    assert [(each.phase, each.outcome) for each in detector.incidents] == [("input", "skipped")]
    assert_same(rescued, fit(Toy(cross_entropy), data[:4] + data[4 + accumulation :], **options))


def switched_off(model, x, y):
    return F.mse_loss(model.body(x), y) + 0 * (-y).log().mean()  # here


@pytest.mark.parametrize("callback", [StepSkipper, NanWatch])
def test_a_nan_loss_with_sound_gradients_costs_one_update(callback):
    finished = fit(Toy(switched_off), batches(count=40), callback(), detector := NanDetector())
    assert_same(finished, fit(Toy(switched_off), batches(count=40)[1:]))
    (incident,) = detector.incidents
    assert (incident.op, incident.line) == ("log", marked_line(switched_off))
    assert (incident.count, incident.outcome) == (40, "reported")


def test_after_a_resume_such_a_loss_costs_none():
    fit(Toy(switched_off), batches(), NanWatch()).save_checkpoint("first.ckpt")
    resumed = fit(Toy(switched_off), batches(), NanWatch(), ckpt_path="first.ckpt", max_epochs=2)
    assert_same(resumed, fit(Toy(switched_off), batches()[1:] + batches()))


def test_samples_are_not_left_out_for_a_term_of_the_models_that_has_no_gradient():
    def objective(model, x, y):
        return F.mse_loss(out := model.body(x), y) + 0 * (out[:, 0] + 0.3).detach().log().mean()

    finished = run(Toy(objective), DataLoader(table(count=320), 16), samples := SampleFilter(), watch := NanWatch())
    assert samples.filtered_records == 0
    assert [(incident.kind, incident.records) for incident in watch.incidents] == [("domain", ())]
    assert finished.optimizers[0].state_dict()["state"][0]["step"] == 19


def test_a_loss_that_overflows_is_applied_only_where_skipping_would_give_up():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + (y * 1000).exp().mean()

    finished = fit(Toy(objective), batches(), skipper := StepSkipper(max_consecutive=3))
    assert (skipper.skipped_steps, skipper.state_dict()["applies_bad_losses"]) == (3, True)
    assert_same(finished, fit(Toy(objective), batches()[3:]))


def test_a_nan_loss_is_not_let_through_once_its_gradients_explode():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + 0 * (2.5 - model.global_step + 0 * y).log().mean()

    fit(Toy(objective), batches(put(1e6, into="y"), bad=[6]), skipper := StepSkipper())
    assert skipper.skipped_steps == 2


def at_a_root(model, x, y):
    return F.mse_loss(model.body(x), y) + (model.body[2].bias * 0).sqrt().sum()


def clean(parameters):
    for param in parameters:
        param.grad.nan_to_num_(0, 0, 0)


class CleansWhenItClips(Toy):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        clean(self.parameters())


class CleaningAdam(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, 1e-2)
        self.calls = []

    def step(self, closure):
        closure()
        self.calls.append(None)
        clean(self.param_groups[0]["params"])
        super().step()


@pytest.mark.parametrize(
    "make", [CleansWhenItClips, lambda loss: Toy(loss, CleaningAdam)], ids=["clipping", "optimizer"]
)
def test_gradients_that_the_user_cleans_are_reported_and_the_run_is_the_bare_one(make):
    watched = fit(make(at_a_root), batches(count=15), watch := NanWatch())
    assert_same(watched, fit(make(at_a_root), batches(count=15)))
    assert [(incident.op, incident.count, incident.outcome) for incident in watch.incidents] == [
        ("sqrt", 15, "reported")
    ]
    assert len(getattr(watched.optimizers[0], "calls", range(15))) == 15


def test_a_hook_of_the_optimizer_may_clean_them_in_a_plain_loop():
    def train(is_watched):
        optimizer = torch.optim.SGD((model := Toy(at_a_root)).parameters(), 0.1, momentum=0.9)
        optimizer.register_step_pre_hook(lambda *_: clean(model.parameters()))
        watch = is_watched and LoopWatch(model, optimizer)
        for batch in batches(count=15):
            if watch:
                watch.step(lambda batch: model.loss(*batch), batch)
            else:
                optimizer.zero_grad()
                model.loss(*batch).backward()
                optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


class Forwarding(torch.optim.Adam):
    def step(self, closure):
        return super().step(closure)


class Insists(Toy):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0, error_if_nonfinite=True)


@pytest.mark.parametrize("make", [Insists, lambda loss: Toy(loss, Forwarding)], ids=["raises", "writes NaN"])
def test_an_update_that_is_not_cleaned_leaves_no_trace_of_its_trial(make):
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + (model.body[2].bias.abs() * y.min()).sqrt().sum()

    watched = fit(make(objective), batches(put(0.0, into="y")), watch := NanWatch())
    assert_same(watched, fit(make(objective), batches(put(0.0, into="y"), without_bad=True)))
    assert [incident.outcome for incident in watch.incidents] == ["skipped"]


def test_a_bad_batch_is_still_skipped_where_the_user_cleans_gradients():
    watched = fit(CleansWhenItClips(), batches(put(NAN), bad=[3, 4]), NanWatch())
    assert_same(watched, fit(CleansWhenItClips(), batches(put(NAN), bad=[3, 4], without_bad=True)))


def of_the_positives(model, x, y):
    is_positive = y[:, 0] > 0
    return (model.body(x).square().sum(1) * is_positive).sum() / is_positive.sum()


def without_positives(x, y):
    y.zero_()


@pytest.mark.parametrize("empty", [[at for at in range(120) if at % 15 < 14], range(40), range(60, 120)])
def test_a_run_goes_on_while_its_other_batches_train(empty, caplog):
    watched = fit(Toy(of_the_positives), batches(without_positives, bad=empty, count=120), NanWatch())
    assert_same(watched, fit(Toy(of_the_positives), batches(without_positives, bad=empty, count=120, without_bad=True)))
    assert "training goes on for as long as" in " ".join(caplog.text.split())


def test_a_fault_of_the_weights_that_comes_and_goes_does_not_end_the_run():
    def objective(model, x, y):
        return F.mse_loss(out := model.body(x), y) * (1 + 1e-3 * (out.abs() + y).mean().log())

    failing = [at for at in range(100) if at % 4 and at < 48 or 49 <= at < 64]
    data = batches(lambda x, y: y.fill_(-9), bad=failing, count=100)
    fit(Toy(objective), data, skipper := StepSkipper())
    assert skipper.skipped_steps == len(failing)


@pytest.mark.parametrize(("count", "failing", "ends_at"), [(15, range(15), 14), (230, range(5, 230), 204)])
def test_it_gives_up_after_an_epoch_without_an_update_or_200_batches_of_nan(count, failing, ends_at):
    with pytest.raises(NonFiniteError, match="steps in a row"):
        fit(model := Toy(), batches(put(NAN), bad=failing, count=count), StepSkipper(), max_epochs=3)
    assert model.trainer.fit_loop.epoch_loop.batch_idx == ends_at
