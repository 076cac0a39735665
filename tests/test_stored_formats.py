"""Files that a release wrote, at least one sample for each format version. They are never rewritten."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hugging_face import forget_accelerate, needs_its_trainer
from kit import Toy, batches, fit, fp16, trainer
from stored.make_samples import hf_trainer, named_samples, troubled

from lightning_nanwatch import (
    AdamEpsTuner,
    LoopWatch,
    NanDetector,
    NanWatch,
    OperatorRepair,
    Rollback,
    SampleFilter,
    StepSkipper,
    watch_hf_trainer,
)
from lightning_nanwatch.cli import main
from lightning_nanwatch.reporting import incident_files
from lightning_nanwatch.reporting.curves import RunCurves

STORED = Path(__file__).parent / "stored"
BAD_SAMPLES = list(range(150, 240, 15))
each_release = pytest.mark.parametrize("release", sorted(STORED.glob("[0-9]*")), ids=lambda folder: folder.name)
"""The folders that stored/make_samples.py has written."""


class Sample(Toy):
    """The model of the samples. Its gradients are faint, and a bright batch overflows float16."""

    def loss(self, x, y):
        return F.mse_loss(self.body[2](self.body[0](x)), y) * 1e-13


def test_incident_files_of_version_1_show_and_replay(capsys):
    (folder,) = incident_files.incident_folders(str(STORED / "incident-v1"))
    incident = incident_files.read_incident(folder)
    assert (incident.step, incident.module, incident.op, incident.samples) == (20, "body.0", "linear", (2,))
    assert (incident.finite_in, incident.count, incident.outcome) == (("bfloat16", "float32"), 2, "fallback")
    assert main(["replay", folder, "--model", f"{__file__}:Sample"]) == 1
    assert "the same culprit" in capsys.readouterr().out


def test_callback_state_of_version_1_resumes_whole():
    parts = watch, skipper, tuner, rollback = NanWatch(), StepSkipper(), AdamEpsTuner(), Rollback()
    resumed = fit(Sample(), batches(count=1), *parts, ckpt_path=STORED / "state-v1.ckpt", max_epochs=2, **fp16())
    assert [each.outcome for each in watch.incidents] == ["fallback", "rolled_back"]
    assert (resumed.precision, skipper.skipped_steps, rollback.rollbacks) == ("bf16-mixed", 3, 1)
    assert resumed.optimizers[0].param_groups[0]["eps"] == tuner.changes[-1]["new"] < 1e-8
    assert {each["version"] for each in torch.load(STORED / "state-v1.ckpt")["callbacks"].values()} == {1}


def assert_whole(incidents, sample_filter, repair, rollback):
    assert [each.outcome for each in incidents] == ["repaired", "rolled_back", "filtered"]
    assert incidents[0].patch and incidents[1].onset is not None
    assert list(incidents[2].records) == sample_filter.records == BAD_SAMPLES
    assert [each.op for each in repair.repairs] == ["sqrt"] and rollback.state_dict()["ceiling"]["rates"][0][2] < 1


def test_callback_state_of_release_0_2_resumes_whole():
    watch, *parts = NanWatch(), SampleFilter(), OperatorRepair(), Rollback()
    trainer(watch, *parts, max_epochs=2).fit(troubled(), ckpt_path=STORED / "state-v1-0.2.0.ckpt")
    assert_whole(watch.incidents, *parts)
    assert [each.count for each in watch.incidents] == [3, 1, 10]  # its bad samples have each failed once more


def test_pickled_callbacks_of_version_1_open_whole():
    watch, *parts = pickle.loads((STORED / "callbacks-v1.pkl").read_bytes())
    assert_whole(watch.incidents, *parts)


def test_loop_watch_state_of_version_1_resumes_whole():
    model, parts = troubled(), [SampleFilter(), OperatorRepair(), Rollback()]
    loader = model.train_dataloader()
    watch = LoopWatch(model, model.configure_optimizers(), callbacks=[NanWatch(), *parts], dataloader=loader)
    watch.load_state_dict(json.loads((STORED / "loop-watch-v1.json").read_text()))
    assert all(watch.step(model.loss, batch).isfinite() for batch in loader)
    assert_whole(watch.incidents, *parts)


def test_incident_files_of_release_0_2_show(capsys):
    assert main(["show", str(STORED / "incident-v1-0.2.0")]) == 0
    shown = capsys.readouterr().out
    assert "3 incidents" in shown and "records 150, 165" in shown and "6 records are listed" in shown


def test_callback_state_of_version_2_finds_its_repaired_line_by_the_digest():
    watch, repair = NanWatch(), OperatorRepair()
    trainer(watch, repair, max_epochs=2).fit(troubled(), ckpt_path=STORED / "state-v2.ckpt")
    assert [each.outcome for each in watch.incidents] == ["repaired", "rolled_back", "filtered"]
    assert [(each.op, each.file) for each in repair.repairs] == [("sqrt", "sample.py")]


def test_callback_state_of_version_3_resumes_with_its_totals():
    trainer(watch := NanWatch(), max_epochs=2).fit(troubled(), ckpt_path=STORED / "state-v3.ckpt")
    assert any(" of 60 updates were lost" in line for line in watch.summary.details)
    assert torch.load(STORED / "state-v3.ckpt")["callbacks"]["NanDetector"]["version"] == 3


def test_a_summary_of_version_1_is_checked(capsys):
    assert main(["check", str(STORED / "summary-v1")]) == 0
    assert "NanWatch summary: rescued" in capsys.readouterr().out


def test_state_of_version_1_loses_its_secrets_when_it_is_saved_again():
    watch, *parts = pickle.loads((STORED / "callbacks-v1.pkl").read_bytes())
    first, again = watch.incidents[0], pickle.dumps([watch, *parts])
    assert [text for text in (first.source, first.patch) if text.encode() in again] == []


@each_release
def test_a_releases_checkpoint_resumes_under_its_cap_and_lists_its_bad_samples(release):
    shutil.copytree(release / "nanwatch", "nanwatch")
    watch, *parts = NanWatch(), SampleFilter(), OperatorRepair(), Rollback()
    resumed = trainer(watch, *parts, NanDetector(dirpath="nanwatch"), max_epochs=2)
    resumed.fit(troubled(), ckpt_path=release / "lightning.ckpt")
    assert_whole(watch.incidents, *parts)
    assert parts[-1].rollbacks == 1
    assert resumed.optimizers[0].param_groups[0]["lr"] == 300  # the cap is applied around each update
    assert Path("nanwatch/records.csv").read_bytes() == (release / "nanwatch/records.csv").read_bytes()
    (listed,) = [line.split()[-1] for line in watch.summary.details if "are listed in" in line]
    assert [int(row["record"]) for row in csv.DictReader(Path(listed).read_text().splitlines())] == BAD_SAMPLES


@each_release
def test_a_releases_pickled_callbacks_open_whole(release):
    watch, *parts = pickle.loads((release / "callbacks.pkl").read_bytes())
    assert [incident.outcome for incident in watch.incidents] == ["repaired", "rolled_back", "filtered"]
    sample_filter, repair, rollback = parts
    assert sample_filter.records == BAD_SAMPLES
    assert [(applied.op, applied.line) for applied in repair.repairs] == [("sqrt", 16)]
    assert rollback.state_dict()["ceiling"]["rates"] == [[0, 0, 0.018]]


@each_release
def test_a_releases_loop_watch_state_resumes_with_its_filters_own_ids(release):
    model, sample_filter, rollback = troubled(), SampleFilter(id_key="name"), Rollback()
    loader, callbacks = named_samples(model), [NanWatch(), sample_filter, rollback]
    with LoopWatch(model, model.configure_optimizers(), callbacks=callbacks, dataloader=loader) as watch:
        watch.load_state_dict(json.loads((release / "loop-watch.json").read_text()))
        assert sample_filter.records == [f"scan-{index}" for index in BAD_SAMPLES]
        assert sample_filter.filtered_records == 4
        assert all(watch.step(lambda batch: model.loss(batch["x"]), batch).isfinite() for batch in loader)
        assert watch.state_dict()["steps"] == 60
    assert [incident.outcome for incident in watch.incidents] == ["repaired", "rolled_back", "filtered"]
    assert rollback.rollbacks == 1


@each_release
def test_a_releases_incident_files_show_and_replay(release, capsys):
    assert main(["show", str(release)]) == 0
    shown = capsys.readouterr().out
    assert "3 incidents" in shown
    assert "6 records are listed" in shown
    (folder,) = release.glob("nanwatch/*sqrt*")
    assert main(["replay", str(folder), "--model", f"{__file__}:troubled"]) == 1
    assert "the same culprit" in capsys.readouterr().out


def test_the_summary_the_edits_and_the_curves_of_release_0_3_outlive_a_resume():
    shutil.copytree(STORED / "0.3.0/nanwatch", "nanwatch")
    assert main(["check", "nanwatch"]) == 0
    Path("nanwatch/fixes.patch").unlink()
    resumed = trainer(NanWatch(), NanDetector(dirpath="nanwatch"), max_epochs=2)
    resumed.fit(troubled(), ckpt_path=STORED / "0.3.0/lightning.ckpt")
    assert Path("nanwatch/fixes.patch").read_bytes() == (STORED / "0.3.0/nanwatch/fixes.patch").read_bytes()
    curves = RunCurves.from_primitives(json.loads(Path("nanwatch/.curves.json").read_text()))
    assert curves.curves["loss"].steps.min() < 30 < curves.curves["loss"].steps.max()


@needs_its_trainer
def test_the_state_in_a_hugging_face_checkpoint_of_release_0_3_resumes_whole():
    forget_accelerate()
    try:
        # The Trainer's own files differ between its releases, and are not stored.
        (first := hf_trainer(max_steps=1)).compute_loss = lambda model, inputs, **kwargs: model.body.bias.sum() * 0
        first.train()
        shutil.copy(STORED / "0.3.0/hugging-face.json", "run/checkpoint-1/nanwatch.json")
        sample_filter, repair, rollback = SampleFilter(), OperatorRepair(), Rollback()
        watch = watch_hf_trainer(resumed := hf_trainer(max_steps=3), [NanWatch(), sample_filter, repair, rollback])
        resumed.train(resume_from_checkpoint="run/checkpoint-1")
    finally:
        forget_accelerate()
    assert [incident.outcome for incident in watch.incidents] == ["repaired", "filtered", "rolled_back"]
    assert sample_filter.records == BAD_SAMPLES
    assert [applied.op for applied in repair.repairs] == ["sqrt"]
    assert rollback.state_dict()["ceiling"]["rates"] == [[0, 0, 0.021]]
