"""Each run has its own directory, its files are whole, and a disk that fails costs one warning."""

import csv
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from kit import NAN, Toy, batches, fit, loader, put, trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import LoopWatch, NanDetector, NanWatch, SampleFilter, StepSkipper
from lightning_nanwatch.reporting import incident_files


def giving_up(**options):
    return [NanDetector(on_incident="stop", **options), StepSkipper(max_consecutive=2)]


def failing_from(step):
    return batches(put(NAN), bad=range(step, 8))


def by_hand(model, data, callbacks):
    with LoopWatch(model, model.configure_optimizers(), callbacks=callbacks) as watch:
        for batch in data:
            if not watch.should_stop:
                watch.step(lambda batch: model.loss(*batch), batch)


def by_trainer(model, data, callbacks):
    fit(model, data, *callbacks)


def samples(*bad):
    x, y = map(torch.cat, zip(*batches(), strict=True))
    x[list(bad)] = NAN
    return DataLoader(TensorDataset(x, y), batch_size=6)


def listed(directory):
    rows = csv.DictReader(Path(directory, "records.csv").read_text().splitlines())
    return sorted((row["stage"], int(row["record"])) for row in rows)


class Validated(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


@pytest.mark.parametrize("run", [by_hand, by_trainer])
@pytest.mark.parametrize("dirpath", [None, "named"])
def test_later_runs_leave_the_first_ones_files_alone(run, dirpath):
    base, callbacks = Path(dirpath or "nanwatch"), giving_up(dirpath=dirpath)
    run(Toy(), failing_from(5), callbacks)
    first = {path: path.read_bytes() for path in base.rglob("*") if path.is_file()}
    run(Toy(), failing_from(1), callbacks)
    run(Toy(), failing_from(2), giving_up(dirpath=dirpath))
    assert {path: path.read_bytes() for path in first} == first
    assert sorted(path.parent for path in base.rglob("last-good.ckpt")) == [base, base / "run-2", base / "run-3"]


def test_two_runs_that_began_together_have_a_directory_each():
    models = Toy(), Toy()
    watches = [LoopWatch(model, model.configure_optimizers()) for model in models]
    for batch in batches(put(NAN)):
        for model, watch in zip(models, watches, strict=True):
            watch.step(lambda batch, model=model: model.loss(*batch), batch)
    for watch in watches:
        watch.close()
    assert sorted(str(path.parents[1]) for path in Path().rglob("report.md")) == ["nanwatch", "nanwatch/run-2"]


def test_all_that_one_trainer_runs_has_one_directory():
    made, model = trainer(SampleFilter()), Validated()
    made.fit(model, samples(1, 8))
    made.validate(model, samples(3), verbose=False)
    assert not Path("nanwatch/run-2").exists()


@pytest.mark.parametrize(("logger", "has_files"), [(False, True), (True, True), (False, False)])
def test_after_a_resume_the_list_has_the_samples_that_have_not_come_again(logger, has_files):
    first = trainer(NanWatch(), logger=logger)
    first.fit(Validated(), samples(1, 8, 20), samples(3))
    first.save_checkpoint("half.ckpt")
    if not has_files:
        shutil.rmtree("nanwatch")
    resumed = trainer(NanWatch(), logger=logger, max_epochs=2)
    resumed.fit(Validated(), samples(40), samples(), ckpt_path="half.ckpt")
    directory = Path(resumed.log_dir, "nanwatch")
    assert listed(directory) == [("train", 1), ("train", 8), ("train", 20), ("train", 40), ("validate", 3)]
    assert sorted(incident.stage for incident in incident_files.incidents_in(str(directory))) == ["train", "validate"]


def test_the_incident_that_ends_a_run_is_saved_beyond_the_cap(monkeypatch):
    monkeypatch.setattr(incident_files, "MOST_FOLDERS", 0)
    fit(Toy(), failing_from(3), *giving_up())
    assert [incident.outcome for incident in incident_files.incidents_in("nanwatch")] == ["stopped"]


@pytest.mark.own_failure
@pytest.mark.parametrize("run", [by_hand, by_trainer])
def test_a_full_disk_leaves_no_part_of_a_file(run, caplog):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        run(Toy(large=lambda: nn.Linear(600, 600)), failing_from(3), giving_up())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    written = {path.name for path in Path("nanwatch").rglob("*") if path.is_file() and path.stat().st_size}
    assert written == {"incident.json", "report.md", "summary.json", "report.html", ".curves.json"}
    assert "last good state is in" not in caplog.text


@pytest.mark.own_failure
@pytest.mark.parametrize("plugins", [list, lambda: [AsyncCheckpointIO()]], ids=["plain", "asynchronous"])
def test_a_directory_that_cannot_be_made_costs_one_warning_for_all_its_files(plugins, caplog):
    Path("nanwatch").touch()
    spare = Toy(spare=lambda: nn.Linear(1, 1))
    spoil = LambdaCallback(on_train_epoch_end=lambda _, model: model.spare.bias.data.fill_(NAN))
    saver = ModelCheckpoint("saved", every_n_train_steps=2)
    made = trainer(
        StepSkipper(), SampleFilter(), spoil, saver, enable_checkpointing=True, max_epochs=2, plugins=plugins()
    )
    made.fit(spare, samples(1, 8))
    assert made.global_step == 16
    assert caplog.text.count("failed, and the run goes on") == 1
    assert "saves nothing" in caplog.text
    assert "That state goes to" not in caplog.text


def test_the_last_good_state_is_there_when_checkpoints_are_written_by_a_thread():
    trainer(*giving_up(), plugins=[AsyncCheckpointIO()]).fit(Toy(), loader(failing_from(3)))
    assert torch.load("nanwatch/last-good.ckpt")["state_dict"]
