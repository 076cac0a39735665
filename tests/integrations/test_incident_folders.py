"""No run overwrites another's incidents, whatever the logger."""

import contextlib
from pathlib import Path

import fsspec
import pytest
import torch
from jobs import own_batches, spread
from kit import BAD, NAN, Toy, batches, fit, put
from lightning.pytorch.loggers import CSVLogger, Logger

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.reporting import incident_files


class Tracker(Logger):
    """Like the loggers of W&B, MLflow, Comet and Neptune, it has no folder for each run."""

    name = version = save_dir = None

    def __init__(self, version, save_dir=None, name="project"):
        self.version, self.save_dir, self.name = version, save_dir, name

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        pass


class Unreachable(Tracker):
    def __init__(self):
        pass

    @property
    def version(self):
        raise ConnectionError


def fail(**options):
    return fit(Toy(), batches(put(NAN)), NanWatch(), **options)


def directories():
    return sorted(str(report.parents[1]) for report in Path().rglob("report.md"))


@pytest.mark.parametrize(
    ("save_dir", "expected"),
    [
        ("shared", "shared/nanwatch"),
        (None, "nanwatch"),
        ("./mlruns", "nanwatch"),
        ("work/.neptune", "nanwatch"),
    ],
)
def test_each_run_of_a_tracker_has_a_folder_outside_the_trackers_store(save_dir, expected):
    for version in ("a", 0):
        fail(logger=Tracker(version, save_dir))
    assert directories() == [f"{expected}/project/0", f"{expected}/project/a"]


def test_odd_and_missing_names_stay_apart_and_inside_the_folder():
    versions = ["../../up", "a/b", "a:b", "..", "x" * 300, None, None, ""]
    for version in versions:
        fail(logger=Tracker(version, "logs", name="../team/ü?"))
    assert len(set(directories())) == len(versions)
    for directory in map(Path, directories()):
        assert directory.parents[1] == Path("logs/nanwatch")
        assert str(directory).isascii() and not set(str(directory)) & set(":?") and directory.name != "None"


def test_a_logger_that_cannot_answer_costs_no_incident():
    fail(logger=Unreachable())
    (directory,) = directories()
    assert Path(directory).parent == Path("nanwatch")


def test_of_several_loggers_the_one_with_a_folder_for_the_run_is_used():
    fail(logger=[Tracker("a"), CSVLogger("logs")])
    assert directories() == ["logs/lightning_logs/version_0/nanwatch"]


def test_a_remote_directory_gets_a_folder_for_the_run():
    fail(logger=Tracker("a", "memory://tracked"))
    assert fsspec.filesystem("memory").glob("/tracked/nanwatch/project/a/*/report.md")


def test_a_healthy_run_creates_nothing():
    fit(Toy(), batches(), NanWatch(), logger=Tracker("a", "shared"))
    assert not list(Path().iterdir())


def stored():
    return [
        (each.samples, each.count)
        for each in map(incident_files.read_incident, incident_files.incident_folders("nanwatch"))
    ]


def test_runs_without_a_logger_keep_their_incidents_and_a_resumed_one_updates_its_own():
    def run(row, **options):
        return fit(Toy(), batches(put(NAN, at=(row, 0))), NanWatch(), **options)

    run(1).save_checkpoint("first.ckpt")
    run(2)
    run(2)
    assert sorted(stored()) == [((1,), 1), ((2,), 1), ((2,), 1)]
    run(1, ckpt_path="first.ckpt", max_epochs=2)
    assert sorted(stored()) == [((1,), 2), ((2,), 1), ((2,), 1)]


def fail_on_rank_1(rank, tracked):
    logger = tracked and Tracker(None if rank else "a")
    callbacks = NanWatch(), NanDetector(save="replay")
    fit(Toy(), own_batches(rank, put(NAN)), *callbacks, logger=logger, **spread("ddp"))


def test_a_replay_that_another_rank_saves_lies_beside_its_report(job):
    for tracked in (True, False, False):
        job.run(fail_on_rank_1, tracked)
    assert directories() == ["nanwatch", "nanwatch/project/a", "nanwatch/run-2"]
    assert list(map(incident_files.has_replay, incident_files.incident_folders("nanwatch"))) == [True, True, True]


def raise_on_rank_1(rank):
    def strict(model, x, y):
        if rank == 0 and model.global_step == BAD:  # as the launcher would end it
            raise InterruptedError
        return torch.distributions.Normal(model.body(x), 1.0).log_prob(y).mean()

    with contextlib.suppress(ValueError, InterruptedError):
        fit(Toy(strict), own_batches(rank, put(NAN)), NanDetector(), **spread("ddp"))


def test_an_exception_that_only_another_rank_sees_is_saved(job):
    job.run(raise_on_rank_1)
    assert [(each.rank, each.outcome) for each in incident_files.incidents_in("nanwatch")] == [(1, "raised")]
