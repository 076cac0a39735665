"""Files that a release wrote, one sample for each format version. They are never rewritten."""

import json
import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
from kit import Toy, batches, fit, fp16, trainer

from lightning_nanwatch import AdamEpsTuner, LoopWatch, NanWatch, OperatorRepair, Rollback, SampleFilter, StepSkipper
from lightning_nanwatch.cli import main
from lightning_nanwatch.reporting import incident_files

STORED = Path(__file__).parent / "stored"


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


def troubled():
    """Under a relative name, which is what the samples hold."""
    Path("sample.py").write_text(source := (STORED / "sample.py").read_text())
    exec(compile(source, "sample.py", "exec"), names := {"__name__": "sample"})
    return names["Troubled"]()


def assert_whole(incidents, sample_filter, repair, rollback):
    assert [each.outcome for each in incidents] == ["repaired", "rolled_back", "filtered"]
    assert incidents[0].patch and incidents[1].onset is not None
    assert list(incidents[2].records) == sample_filter.records == list(range(150, 240, 15))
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
