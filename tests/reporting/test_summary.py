"""Whether the model can be trusted: each reason for doubt is found, and a good model is left without one."""

import functools
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, put, trainer
from learning import Learner, entropy, learn, squared, training_data
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn, optim
from torch.utils.data import DataLoader

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, NonFiniteError, Rollback, RunSummary
from lightning_nanwatch.cli import main


def learner(objective=entropy, lr=5e-3):
    return functools.partial(Learner, lambda model: optim.Adam(model.parameters(), lr), objective)


def summary_of(make, *callbacks, watch=None, **options):
    learn(make, watch := watch or NanWatch(), *callbacks, **{"max_epochs": 3} | options)
    return watch.summary


def with_nan(choose):
    data = training_data()
    x, y = data.dataset.tensors
    x[choose(y), 9] = NAN
    return data


def stored():
    return json.loads(Path("nanwatch/summary.json").read_text())


def test_a_healthy_run_names_its_checkpoint_and_leaves_no_trace():
    fit(Toy(), batches(), watch := NanWatch(), saving := ModelCheckpoint("saved"), enable_checkpointing=True)
    assert watch.summary == RunSummary(checkpoint=saving.best_model_path, is_final=True)
    assert list(torch.load(saving.best_model_path)["callbacks"]) == [saving.state_key]
    assert not Path("nanwatch").exists()
    assert main(["check", "."]) == 0


def test_the_summary_and_its_file_are_current_during_the_run():
    seen = []
    reading = LambdaCallback(
        on_train_batch_start=lambda *_: seen.append((watch.summary.status, Path("nanwatch").exists() and stored()))
    )
    fit(Toy(), batches(put(NAN)), watch := NanWatch(), reading)
    assert [status for status, _ in seen] == ["healthy"] * 5 + ["rescued"] * 3
    assert (seen[5][1]["status"], seen[5][1]["is_final"], seen[5][1]["version"]) == ("rescued", False, 1)
    assert RunSummary.from_primitives(stored()) == watch.summary
    assert watch.summary.is_final


def test_scattered_bad_samples_are_a_rescue_and_can_be_found():
    summary = summary_of(learner(), data=with_nan(lambda y: slice(0, None, 25)))
    assert (summary.status, summary.reasons) == ("rescued", ())
    (step,) = summary.next_steps
    assert "nanwatch/records.csv" in step
    assert "split or shuffled" in step
    assert "batch[0] has" in step
    assert "batch[0] has" not in str(summary.published())


@pytest.mark.parametrize("share", [1, 0.5])
def test_losing_much_of_one_class_is_a_reason_for_doubt(share):
    summary = summary_of(learner(), data=with_nan(lambda y: (y == 7) & (torch.arange(len(y)) < share * len(y))))
    assert summary.status == "suspect"
    assert "batch[1] is `7` in 100% of them" in summary.reasons[0]
    assert "7`" not in str(summary.published())
    assert main(["check", "."]) == 1


@pytest.mark.parametrize("share", [1, 0.5])
def test_losing_much_of_a_class_whose_label_is_negative_is_a_reason_for_doubt(share):
    x, signs = torch.ones(640, 3), torch.where(torch.arange(640) % 8 == 0, -1, 1)
    x[: int(640 * share) : 8] = NAN
    model = Toy(lambda model, x, signs: F.soft_margin_loss(model.body(x)[:, 0], signs.float()))
    trainer(watch := NanWatch()).fit(model, DataLoader(list(zip(x, signs, strict=True)), 32, shuffle=True))
    assert "batch[1] is `-1` in 100% of them" in watch.summary.reasons[0]


@pytest.mark.parametrize(("every", "status"), [(8, "suspect"), (25, "rescued")])
def test_the_line_gets_its_advice_too_if_dropping_its_samples_leaves_a_doubt(every, status):
    x, labels = torch.ones(640, 3), torch.arange(640) % 8
    x[::every] = 0
    model = Toy(lambda model, x, labels: model.body(x / x.sum(1, keepdim=True)).square().mean())
    data = DataLoader(list(zip(x, labels, strict=True)), 32, shuffle=True)
    trainer(watch := NanWatch(without=["OperatorRepair"])).fit(model, data)
    samples, *others = watch.summary.next_steps
    assert (watch.summary.status, "records.csv" in samples) == (status, True)
    assert any("eps to the denominator" in step for step in others) == (status == "suspect")


def test_losing_the_batches_that_have_no_label_is_no_reason_for_doubt():
    x, labels = torch.ones(1600, 3), torch.where(torch.arange(1600) // 4 % 12 == 5, -1, 1)
    model = Toy(lambda model, x, labels: F.cross_entropy(model.body(x), labels, ignore_index=-1))
    trainer(watch := NanWatch(without=["OperatorRepair"])).fit(model, DataLoader(list(zip(x, labels, strict=True)), 4))
    assert watch.summary.status == "rescued"


def test_losing_the_longest_sequences_is_a_reason_for_doubt():
    def pad(samples):
        samples = sorted(samples, key=lambda sample: -len(sample[1]))
        tokens = nn.utils.rnn.pad_sequence([sample[1] for sample in samples], batch_first=True)
        return torch.stack([sample[0] for sample in samples]), tokens

    lengths = torch.randint(2, 100, (640,), generator=torch.Generator().manual_seed(0)).tolist()
    samples = [(torch.full((3,), NAN if size > 90 else size / 99), torch.ones(size).long()) for size in lengths]
    model = Toy(lambda model, x, tokens: model.body(x).square().mean())
    trainer(watch := NanWatch()).fit(model, DataLoader(samples, 32, collate_fn=pad))
    assert "the length of batch[1] is above" in watch.summary.reasons[0]


def test_skipping_much_of_the_run_is_a_reason_for_doubt():
    fit(Toy(), batches(put(NAN), bad=range(0, 36, 3), count=36), watch := NanWatch(without=["SampleFilter"]))
    assert watch.summary.reasons == ("12 of 36 steps were skipped, so the model has missed much of its training.",)


def test_a_short_run_without_any_update_is_no_rescue():
    fit(Toy(), batches(put(NAN), bad=[0, 1], count=2), watch := NanWatch())
    assert watch.summary.status == "suspect"


@pytest.mark.parametrize(("weight", "status"), [(1.0, "suspect"), (0.0, "rescued")])
def test_a_wrong_formula_that_was_only_avoided_is_a_reason_for_doubt_unless_it_is_switched_off(weight, status):
    def objective(model, x, y):
        return entropy(model, x, y) + weight * F.nll_loss((model(x) - 20).log(), y)

    summary = summary_of(learner(objective), max_epochs=2)
    assert summary.status == status
    assert status == "rescued" or "the formula or the model may be wrong" in summary.reasons[0]


@pytest.mark.parametrize(("masked", "reasons"), [(slice(0, 1), 1), (slice(None), 2)])
def test_a_model_that_needs_its_repair_is_in_doubt_and_more_so_if_that_is_the_rule(masked, reasons):
    class Attending(nn.Module):
        def forward(self, scores):
            mask = torch.zeros_like(scores)
            mask[masked] = -torch.inf
            return (scores + mask).softmax(1)

    model = Toy(lambda model, x, y: F.mse_loss(model.attend(model.body(x)) + model.body(x), y), attend=Attending)
    fit(model, batches(count=60), watch := NanWatch(without=["SampleFilter"]))
    found = [reason for reason in watch.summary.reasons if "repair" in reason]
    assert len(found) == reasons
    assert "the output of attend is not finite" in found[0]


def test_a_repair_in_the_loss_is_a_rescue():
    def objective(model, x, y):
        scores = model(x)
        return F.cross_entropy(scores, y) + 1e-3 * (scores[:, None] - scores).square().sum(2).sqrt().mean()

    summary = summary_of(learner(objective))
    assert summary.status == "rescued"
    assert "test_summary.py" in summary.next_steps[0] or "fixes.patch" in summary.next_steps[0]


def test_wrecked_running_statistics_are_a_reason_for_doubt():
    def make():
        model = learner()()
        model.net.insert(1, nn.BatchNorm1d(48))
        return model

    summary = summary_of(make, watch=NanWatch(without=["SampleFilter"]), sentinels=range(5, 1280, 200), max_epochs=4)
    assert summary.status == "suspect"
    assert any(reason.startswith("In eval() the model's loss") for reason in summary.reasons)
    assert any("trained on an outlier" in reason for reason in summary.reasons)


@pytest.mark.parametrize(
    ("factor", "words"), [(NAN, "val_loss was not finite"), (1e3, "val_loss has risen"), (1, None)]
)
def test_the_last_validation_counts(factor, words):
    def make():
        model = learner()()
        model.val_dataloader = lambda: training_data(batch_size=1280)
        model.validation_step = lambda batch, *_: model.log(
            "val_loss", entropy(model, *batch) * [1, NAN, factor][model.current_epoch]
        )
        return model

    reasons = summary_of(make).reasons
    assert words in reasons[0] if words else reasons == ()


def test_a_loss_without_a_floor_is_a_reason_for_doubt_although_nothing_is_nan():
    summary = summary_of(learner(lambda model, x, y: -model(x).square().mean()), max_epochs=7)
    assert summary.status == "suspect"
    assert "ever faster below zero" in summary.reasons[0]


def test_a_loss_that_never_fell_is_a_reason_for_doubt_after_a_fault_of_the_model():
    def objective(model, x, y):
        loss = squared(model, x, y) + model.global_step * 1e-3
        return loss * (-loss).log() if model.global_step == 5 else loss

    assert "no better than" in summary_of(learner(objective, lr=0.0)).reasons[0]


def test_a_stopped_run_has_failed_and_names_the_checkpoint_to_resume_from():
    with pytest.raises(NonFiniteError):
        fit(Toy(), batches(put(NAN, at=...), bad=range(3, 40), count=40), watch := NanWatch())
    assert watch.summary.status == "failed"
    assert watch.summary.checkpoint.endswith("last-good.ckpt")
    assert "The run was stopped at step" in watch.summary.reasons[0]


def jumping(model):
    optimizer = optim.AdamW(model.parameters(), 3e-3)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 if step < 45 else 500)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def test_a_divergence_outlives_a_resume_a_test_and_a_pickle_and_the_checkpoint_is_from_before_it():
    make, saving = functools.partial(Learner, jumping, entropy), ModelCheckpoint("saved", save_top_k=-1)
    options = {"enable_checkpointing": True, "max_epochs": 5}
    summary = summary_of(make, saving, watch=NanDetector(), **options)
    assert summary.status == "failed"
    assert summary.checkpoint.endswith("step=40.ckpt")
    assert "saved/" not in str(torch.load(saving.best_model_path)["callbacks"]["NanDetector"])
    finished = learn(
        make, watch := NanWatch(), Rollback(on_divergence="ignore"), ckpt_path=saving.best_model_path, max_epochs=6
    )
    assert "diverged from step 45" in watch.summary.reasons[0]
    assert any(" of 120 updates" in line for line in watch.summary.details)
    finished.lightning_module.test_step = lambda batch, *_: entropy(finished.lightning_module, *batch)
    finished.test(finished.lightning_module, training_data(), verbose=False)
    assert watch.summary.status == "failed"
    assert pickle.loads(pickle.dumps(watch)).summary == watch.summary.published()


def test_a_plain_loop_has_a_summary():
    model = Toy()
    with LoopWatch(model, model.configure_optimizers()) as watch:
        for batch in batches(put(NAN)):
            watch.step(lambda batch: model.loss(*batch), batch)
    assert (watch.summary.status, stored()["status"]) == ("rescued", "rescued")


def test_check_cannot_tell_from_a_damaged_newer_or_missing_summary_and_ignores_other_tools(capsys):
    Path("other").mkdir()
    Path("other/summary.json").write_text('{"loss": 1}')
    fit(Toy(), batches(put(NAN)), NanWatch())
    path, whole = Path("nanwatch/summary.json"), stored()
    assert main(["check", "."]) == 0
    for text in ("{", json.dumps(whole | {"version": 99}), json.dumps(whole | {"status": "fine"})):
        path.write_text(text)
        assert main(["check", "."]) == 2
    path.unlink()
    assert main(["check", "."]) == 2
    assert main(["check", "nowhere"]) == 2
    assert "upgrade lightning_nanwatch" in capsys.readouterr().err
