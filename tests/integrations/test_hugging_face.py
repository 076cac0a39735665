"""watch_hf_trainer, with real Trainers and tiny models. Two processes are in tests/distributed/test_conformance.py."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from hugging_face import OLDEST, DictNet, forget_accelerate, language, on_digits, rows_of
from jobs import assert_equal
from kit import NAN, events, is_finite, scalars, texts
from loops import BAD

import lightning_nanwatch
from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, Rollback, SampleFilter, StepSkipper
from lightning_nanwatch import watch_hf_trainer as watch_trainer
from lightning_nanwatch.integrations.huggingface import patch_table

transformers = pytest.importorskip("transformers", OLDEST)


@pytest.fixture(autouse=True)
def _leave_no_accelerator():
    yield
    forget_accelerate()


def trained(trainer, callbacks=None, **options):
    watch = watch_trainer(trainer, callbacks)
    trainer.train(**options)
    return watch


def logged(trainer, key="loss"):
    return [row[key] for row in trainer.state.log_history if key in row]


def assert_same_weights(one, other):
    assert_equal(one.model.state_dict(), other.model.state_dict())


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.seen.append([float(param.grad.sum()) for param in model.parameters()])

    def on_save(self, args, state, control, **kwargs):
        self.seen.append(state.global_step)


@pytest.mark.parametrize("arguments", [{"fp16": True}, {"bf16": True, "gradient_accumulation_steps": 5}])
def test_a_healthy_run_has_the_same_weights_logs_events_and_files(arguments, caplog):
    def run(is_watched):
        trainer = language(save_strategy="epoch", **arguments)
        trainer.add_callback(heard := Events())
        if arguments.get("fp16"):
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)  # it overflows at first
        if is_watched:
            assert trained(trainer).summary.status == "healthy"
        else:
            trainer.train()
        files = {str(file): file.read_bytes() for file in Path("run").rglob("*.*") if file.suffix != ".json"}
        rest = repr((trainer.state.log_history[:-1], heard.seen, sorted(Path().rglob("*"))))
        return trainer, {name: content for name, content in files.items() if "rng" not in name}, rest

    bare, watched = run(False), run(True)
    assert_same_weights(watched[0], bare[0])
    assert watched[1:] == bare[1:]
    assert "NanWatch" not in caplog.text
    assert {"training_step", "compute_loss", "log"}.isdisjoint(vars(watched[0]))


@pytest.mark.parametrize(
    ("trouble", "kind", "outcome"),
    [
        ("raising", "bad_data", "filtered"),
        ("formula", "singular_derivative", "repaired"),
        ("divergence", "divergence", "rolled_back"),
        ("overflow", "overflow", "fallback"),
    ],
)
def test_each_trouble_gets_its_remedy(trouble, kind, outcome):
    watch = trained(trainer := on_digits(trouble, max_steps=20 if trouble == "divergence" else 10))
    assert [(incident.kind, incident.outcome) for incident in watch.incidents] == [(kind, outcome)]
    assert is_finite(trainer.model)


def test_each_model_of_a_search_starts_afresh():
    trainer = on_digits("overflow", max_steps=8)
    watch = trained(trainer)
    assert watch.incidents[0].outcome == "fallback"
    trainer.model_init = lambda: DictNet(None)
    trainer.train()
    assert (watch.incidents, watch.summary.status) == ([], "healthy")


def test_tokens_are_counted_without_the_samples_that_were_left_out():
    """Two steps are skipped and one is retried. Then samples are left out beforehand, at last a whole micro-batch."""
    bad = (1, 14, 21, 30, 33, 44, 45, 46, 47)
    watch = trained(trainer := language(bad), [NanWatch(), SampleFilter(max_share=0.5)])
    mended = language(bad, without_bad=True)
    mended.train_dataset = mended.train_dataset[16:44]
    mended.train()
    assert watch.incidents[0].records == bad
    torch.testing.assert_close(trainer.model.state_dict(), mended.model.state_dict())
    assert logged(trainer)[2:] == pytest.approx(logged(mended))


def test_the_logged_loss_is_that_of_the_applied_steps_and_nan_if_there_was_none():
    trained(each_step := language((9,)), [StepSkipper()])
    losses = logged(each_step)
    assert [math.isnan(loss) for loss in losses] == [False, True, False, False, False, False]
    watch_trainer(every_third := language((9,), logging_steps=3), [StepSkipper()])
    output = every_third.train()
    assert logged(every_third)[0] == pytest.approx((losses[0] + losses[2]) / 2)
    assert output.training_loss == pytest.approx((losses[0] + sum(losses[2:])) / 5)


def test_metrics_that_compute_loss_keeps_as_trl_does_count_each_applied_batch_once():
    class Counting(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            loss = super().compute_loss(model, inputs, **options)
            self._metrics["train"]["loss"].append(loss.item())
            self._total_train_tokens += inputs["labels"].numel()
            return loss

    trainer = language((1, 14, 21, 30), kind=Counting)
    trainer._metrics, trainer._total_train_tokens = {"train": {"loss": []}}, 0
    assert trained(trainer).incidents[0].outcome == "filtered"
    losses = trainer._metrics["train"]["loss"]
    assert sum(losses) == pytest.approx(sum(loss for loss in logged(trainer) if not math.isnan(loss)))
    assert trainer._total_train_tokens == 8 * (4 * len(losses) - 2)


@pytest.mark.parametrize("holds", [False, True])
def test_the_scheduler_counts_a_skipped_step_unless_it_is_held(holds):
    trained(trainer := language((9,)), [StepSkipper(hold_schedulers=holds)])
    assert trainer.lr_scheduler.last_epoch == 6 - holds


def in_float16(**arguments):
    model = DictNet(None).half()
    return on_digits(None, model, optimizers=(torch.optim.AdamW(model.parameters(), 1e-2), None), **arguments)


RESUMED = {
    "samples": lambda **arguments: on_digits("missing values", **arguments),
    "cap": lambda **arguments: on_digits("divergence", **arguments),
    "autocast": lambda **arguments: on_digits("overflow", **arguments),
    "master weights": in_float16,
}


@pytest.mark.parametrize("remedy", RESUMED)
def test_a_run_that_resumes_in_mid_epoch_goes_on_as_if_it_had_never_stopped(remedy):
    first = trained(whole := RESUMED[remedy](save_strategy="steps", save_steps=30))
    watch = trained(resumed := RESUMED[remedy](), resume_from_checkpoint="run/checkpoint-30")
    assert_same_weights(resumed, whole)
    assert [(one.step, one.records) for one in watch.incidents] == [(one.step, one.records) for one in first.incidents]
    stored = Path("run/checkpoint-30/nanwatch.json").read_text()
    assert json.loads(stored)["version"] == 1
    assert str(Path(__file__).parents[1]) not in stored


def test_float16_weights_that_adam_would_ruin_get_master_weights():
    (bare := in_float16(max_steps=2)).train()
    assert not is_finite(bare.model)
    watch = trained(trainer := in_float16())
    assert [(incident.kind, incident.outcome) for incident in watch.incidents] == [("eps_underflow", "fallback")]
    (wide := in_float16()).model.float()
    wide.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(wide.evaluate()["eval_loss"], rel=0.02)


class Ruin(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 10:
            model.layers[0].weight.data[0, 0] = NAN


@pytest.mark.parametrize("room", [None, 0])
def test_ruined_weights_are_rolled_back_before_a_checkpoint_to_a_snapshot_or_a_file(room):
    trainer = on_digits(None, save_strategy="steps", save_steps=5, max_steps=12)
    trainer.add_callback(Ruin())
    watch = trained(trainer, [NanWatch(), Rollback(max_host_gb=room)])
    assert ("step 0" if room is None else "checkpoint-5") in watch.incidents[0].action
    assert is_finite(trainer.model)
    assert watch.summary.checkpoint == "run/checkpoint-12"


def test_a_non_finite_model_is_not_saved_and_costs_no_earlier_checkpoint():
    trainer = on_digits(None, save_strategy="steps", save_steps=5, save_total_limit=1)
    trainer.add_callback(Ruin())
    trainer.add_callback(heard := Events())
    watch = trained(trainer, [NanDetector(on_incident="stop"), StepSkipper()])
    assert [folder.name for folder in Path("run").glob("checkpoint-*")] == ["checkpoint-5"]
    assert [event for event in heard.seen if isinstance(event, int)] == [5]
    assert watch.summary.status == "failed"


def test_when_it_gives_up_it_leaves_a_checkpoint_that_the_trainer_can_resume_from():
    watch = watch_trainer(failed := on_digits("missing values"), [NanWatch(), SampleFilter(0.001)])
    with pytest.raises(NonFiniteError):
        failed.train()
    assert "training_step" not in vars(failed)
    (mended := on_digits(None)).train(resume_from_checkpoint=watch.summary.checkpoint)
    assert mended.model.steps == failed.model.steps + 40 - failed.state.global_step


def test_an_evaluation_leaves_bad_samples_out_during_training_and_only_reports_them_afterwards():
    trainer = on_digits(None, num_train_epochs=1, eval_strategy="epoch", logging_nan_inf_filter=False)
    trainer.eval_dataset = rows_of("missing values")[:64]
    watch = trained(trainer)
    (incident,) = watch.incidents
    assert (incident.stage, list(incident.records), incident.outcome) == ("validate", BAD[:2], "filtered")
    good = [row for row in trainer.eval_dataset if row["x"].isfinite().all()]
    (during_training,) = logged(trainer, "eval_loss")
    assert during_training == pytest.approx(trainer.evaluate(good)["eval_loss"], rel=1e-2)
    assert math.isnan(trainer.predict(trainer.eval_dataset).metrics["test_loss"])
    assert (watch.incidents[-1].stage, watch.incidents[-1].outcome) == ("predict", "reported")


def test_curves_go_through_report_to_on_the_trainers_own_axis_and_stay_out_of_its_history():
    class Tracker(transformers.integrations.AzureMLCallback):
        def __init__(self):
            self.rows = {}

        def on_log(self, args, state, control, logs, **kwargs):
            self.rows.setdefault(state.global_step, {}).update(logs)

    trainer = on_digits("missing values", report_to="tensorboard", logging_steps=5, num_train_epochs=1)
    trainer.add_callback(tracker := Tracker())
    trained(trainer)
    (folder,) = Path("run/runs").iterdir()
    assert list(scalars(folder, "nanwatch/grad_norm")) == list(scalars(folder, "train/loss")) == [5, 10, 15, 20]
    assert "nanwatch.activation_max/layers.0" in events(folder).Tags()["scalars"]
    assert "updates were lost" in texts(folder, "nanwatch/summary")[0]
    assert {"loss", "nanwatch/grad_norm", "nanwatch.activation_max/layers.0"} <= tracker.rows[10].keys()
    assert "nanwatch" not in repr(trainer.state.log_history)


def test_a_stream_whose_rows_are_not_its_samples_is_never_cut():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows_of("missing values"))

    def outcome(copies):
        trainer = on_digits(None, max_steps=8)
        trainer.train_dataset, collate = Stream(), trainer.data_collator
        trainer.data_collator = lambda rows: collate(rows * copies)
        return trained(trainer).incidents[0].outcome

    assert (outcome(1), outcome(2)) == ("filtered", "skipped")


class OwnLoop(transformers.Trainer):
    def _run_epoch(self, **arguments):
        pass


class OwnBackward(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        (loss := self.compute_loss(model, inputs)).backward()
        return loss.detach()


class OwnUpdate(transformers.Trainer):
    def training_step(self, *args):
        loss = super().training_step(*args)
        self.optimizer.step()
        return loss


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda: watch_trainer(torch.nn.Linear(1, 1)), "takes a transformers.Trainer"),
        (lambda: watch_trainer(language(kind=OwnLoop)), "training loop of its own"),
        (lambda: trained(language(kind=OwnBackward)), r"calls loss.backward\(\)"),
        (lambda: trained(language(kind=OwnUpdate)), r"calls optimizer.step\(\)"),
        (lambda: watch_trainer(language(optim="galore_adamw_layerwise")), "during the backward pass"),
        (lambda: watch_trainer(language(), NanWatch()), "a list of callbacks"),
        (lambda: watch_trainer(language(), [NanDetector(save="replay")]), "needs a LightningModule"),
        (lambda: list(map(watch_trainer, [language()] * 2)), "watched already"),
    ],
)
def test_what_cannot_be_guarded_is_refused(mistake, named):
    with pytest.raises(ValueError, match=named):
        mistake()


def test_a_callback_of_ours_among_the_trainers_says_what_to_call():
    (trainer := language()).add_callback(StepSkipper())
    with pytest.raises(TypeError, match="watch_hf_trainer"):
        trainer.train()


def test_the_table_of_patches_is_what_the_adapter_uses():
    folder = Path(lightning_nanwatch.__file__).parent / "integrations" / "huggingface"
    sources = "".join(file.read_text() for file in folder.glob("*.py") if file.name != "patch_table.py")
    assert set(re.findall(r'"(trainer\.[\w.]+)"', sources)) == patch_table.PATCHES.keys()
