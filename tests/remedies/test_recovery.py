import functools
import re

import pytest
import torch
from kit import is_finite, scalars
from learning import Learner, entropy, gaussian, learn, squared, stepwise, training_data
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import optim
from torch.optim import lr_scheduler

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, Rollback, StepSkipper
from lightning_nanwatch.remedies.divergence import policy


def sgd(rate, **options):
    return lambda model: optim.SGD(model.parameters(), rate, **{"momentum": 0.9} | options)


def scheduled(make, scheduler, *args, **kwargs):
    return lambda model: stepwise(optimizer := make(model), scheduler(optimizer, *args, **kwargs))


def adam(rate):
    return lambda model: optim.AdamW(model.parameters(), rate)


def two_groups(model):
    groups = [{"params": model.net[0].parameters(), "lr": 1.0}, {"params": model.net[2:].parameters()}]
    return optim.SGD(groups, 4.0, momentum=0.9, nesterov=True)


WARM_UP = scheduled(sgd(4.0), lr_scheduler.LinearLR, 0.005, total_iters=120)
DIVERGING = {
    "sgd": (sgd(2.0), squared),
    "far too high": (sgd(1e4), squared),
    "plain sgd": (sgd(5.0, momentum=0), squared),
    "warm-up": (WARM_UP, squared),
    "one cycle": (scheduled(sgd(3.0), lr_scheduler.OneCycleLR, 3.0, total_steps=240), squared),
    "multiplying": (scheduled(sgd(0.02), lr_scheduler.ExponentialLR, 1.05), squared),
    "two groups": (two_groups, squared),
    "adam": (adam(8.0), gaussian),
    "rmsprop": (lambda model: optim.RMSprop(model.parameters(), 1.0), gaussian),
}


@pytest.mark.parametrize("name", DIVERGING)
def test_a_run_that_diverges_ends_with_a_good_model(name):
    make = functools.partial(Learner, *DIVERGING[name])
    assert not is_finite(learn(make).lightning_module)
    finished = learn(make, watch := NanWatch())
    assert [(each.kind, each.outcome) for each in watch.incidents] == [("divergence", "rolled_back")]
    assert finished.lightning_module.accuracy() > 0.9


def test_the_report_has_the_onset_the_losses_the_rate_and_the_layers_without_any_snapshot():
    with pytest.raises(NonFiniteError) as raised:
        learn(functools.partial(Learner, WARM_UP), NanDetector())
    incident = raised.value.incident
    assert incident.kind == "divergence" and 10 < incident.onset < incident.step
    assert re.fullmatch(r"from step \d+, at a learning rate of \S+ the loss went .* grow were net.*", incident.cause)
    assert 0.01 < float(re.search(r"peak learning rate of ([\d.]+)", incident.advice)[1]) < 0.3
    assert "the operator that failed in the end was" in incident.notes[0] and "float32" not in str(incident)


def test_the_ceiling_is_logged_and_leaves_the_schedule_as_it_is(caplog):
    rates = []
    seeing = LambdaCallback(on_train_batch_end=lambda made, *_: rates.append(made.optimizers[0].param_groups[0]["lr"]))
    options = {"logger": TensorBoardLogger(".", "run", 0), "log_every_n_steps": 20}
    learn(functools.partial(Learner, WARM_UP), NanWatch(), seeing, **options)
    ceiling = scalars("run/version_0", "nanwatch/rate_ceiling")[239]
    assert rates[-1] == pytest.approx(4.0) and ceiling < 0.3
    assert f"changed: the learning rate is held to {ceiling:.2g}" in caplog.text
    assert re.search(r"\d+ of 240 updates were lost", caplog.text)
    assert "NanWatch summary: rescued" in caplog.text


def test_a_run_that_is_killed_after_a_cut_resumes_under_the_same_ceiling(caplog):
    def killing(made, module, batch, batch_idx):
        if made.global_step == 130:
            raise SystemExit

    make, data = functools.partial(Learner, WARM_UP), training_data(shuffle=False)
    whole = learn(make, NanWatch(), data=data)
    callbacks = NanWatch(), ModelCheckpoint("saved", save_last=True), LambdaCallback(on_train_batch_start=killing)
    with pytest.raises(SystemExit):
        learn(make, *callbacks, data=data, enable_checkpointing=True)
    resumed = learn(make, Rollback(), StepSkipper(), data=data, ckpt_path="saved/last.ckpt")
    assert "this run diverged earlier, so the learning rate is held to" in caplog.text
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_without_lower_rate_it_stops_and_last_good_is_from_before_the_onset(caplog):
    with pytest.raises(NonFiniteError, match="max_rollbacks") as raised:
        learn(functools.partial(Learner, sgd(9.0)), NanWatch(), Rollback(lower_rate=False, max_rollbacks=1))
    stored = torch.load(raised.value.incident.action.rpartition(" is in ")[2])["state_dict"]
    assert max(each.abs().max() for each in stored.values()) < 1
    assert "NanWatch ended the run" in caplog.text


def test_diverged_weights_are_never_saved_as_last_good(caplog):
    with pytest.raises(NonFiniteError, match=r"not\s+saved\s+as\s+last-good"):
        learn(functools.partial(Learner, sgd(9.0)), StepSkipper())
    assert "NanWatch summary: failed" in caplog.text


def test_without_a_snapshot_it_goes_back_to_a_checkpoint_from_before_the_onset():
    callbacks = Rollback(max_host_gb=0), ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1)
    finished = learn(functools.partial(Learner, WARM_UP), watch := NanWatch(), *callbacks, enable_checkpointing=True)
    assert "rolled back to" in watch.incidents[0].action and "saved" in watch.incidents[0].action
    assert finished.lightning_module.accuracy() > 0.9


def one_bad_moment(model):
    return stepwise(optimizer := sgd(0.05)(model), lr_scheduler.LambdaLR(optimizer, lambda step: 1))


@pytest.mark.parametrize("is_passing", [True, False])
def test_the_ceiling_rises_after_a_long_calm_and_falls_back_for_good_if_that_fails(is_passing, monkeypatch, caplog):
    monkeypatch.setattr(policy, "CALM", 20)

    def set_rate(made, module, batch, batch_idx):
        is_bad = 30 <= made.global_step < 33 or not is_passing and made.global_step >= 30
        made.optimizers[0].param_groups[0]["lr"] = 50.0 if is_bad else 0.05 + 0.05 * (made.global_step >= 33)

    callbacks = (watch := NanWatch()), (rollback := Rollback()), LambdaCallback(on_train_batch_start=set_rate)
    finished = learn(functools.partial(Learner, sgd(0.05)), *callbacks, max_epochs=25)
    ceiling = rollback.state_dict()["ceiling"]
    assert "the cap on the learning rate rises to" in caplog.text
    assert ceiling["rates"][0][2] > 0.05 if is_passing else ceiling["rates"][0][2] < 0.8
    free_rollbacks = sum(each.count for each in watch.incidents) - rollback.rollbacks
    assert free_rollbacks + caplog.text.count("goes back to") == (0 if is_passing else 1)
    assert ceiling["is_final"] is not is_passing
    assert finished.lightning_module.accuracy() > 0.9


JUMP = scheduled(adam(3e-3), lr_scheduler.LambdaLR, lambda step: 1 if step < 100 else 500)


@pytest.mark.parametrize("objective", [squared, entropy])
def test_a_finite_divergence_is_rolled_back_and_changes_no_bit_if_only_a_warning_is_asked_for(objective):
    make = functools.partial(Learner, JUMP, objective)
    bare, warned = learn(make), learn(make, watch := NanWatch(), Rollback(on_divergence="warn"))
    torch.testing.assert_close(warned.model.state_dict(), bare.model.state_dict(), rtol=0, atol=0)
    assert [(each.kind, each.outcome, each.onset) for each in watch.incidents] == [("divergence", "reported", 100)]
    assert watch.summary.status == "failed"
    assert bare.lightning_module.accuracy() < 0.3
    assert learn(make, Rollback()).lightning_module.accuracy() > 0.9
    learn(make, watch := NanWatch(), Rollback(on_divergence="ignore"))
    assert not watch.incidents


@pytest.mark.parametrize("sentinels", [(700,), (5, 300, 640, 641, 900, 1200)])
def test_after_an_outlier_the_rate_stays_and_its_like_never_write(sentinels):
    callbacks = watch, rollback = NanWatch(without=["SampleFilter"]), Rollback()
    finished = learn(functools.partial(Learner, sgd(0.05)), *callbacks, sentinels=sentinels)
    assert {each.kind for each in watch.incidents} == {"outlier"} and "column 11" in watch.incidents[0].cause
    assert {record for each in watch.incidents for record in each.records} == set(sentinels)
    assert rollback.rollbacks == 1 and "ceiling" not in rollback.state_dict()
    assert finished.lightning_module.accuracy() > 0.92


@pytest.mark.parametrize("record", [3, 70, 700])
def test_the_detector_alone_names_an_outlier_also_in_the_first_steps(record):
    with pytest.raises(NonFiniteError) as raised:
        learn(functools.partial(Learner, sgd(0.05)), NanDetector(), data=training_data([record], shuffle=False))
    incident = raised.value.incident
    assert (incident.kind, incident.records, incident.onset) == ("outlier", (record,), record // 64)
    assert incident.tensor == "batch[0]"


@pytest.mark.parametrize(
    "fault", [lambda loss: loss + (loss * 0).sqrt(), lambda loss: loss * (-loss).log()], ids=["backward", "forward"]
)
def test_a_fault_of_a_formula_in_a_rough_run_is_no_divergence(fault):
    def objective(model, x, y):
        loss = squared(model, x, y) * (1000 if model.global_step >= 60 else 1)
        return fault(loss) if model.global_step == 70 else loss

    learn(functools.partial(Learner, adam(1e-2), objective), watch := NanWatch(), max_epochs=4)
    assert [each.onset for each in watch.incidents] == [None]
