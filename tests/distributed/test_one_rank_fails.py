"""An exception on one rank, in the step or in our own work on it, hangs nobody and lets no NaN through."""

from collections import Counter
from unittest import mock

import pytest
import torch.nn.functional as F
from jobs import assert_equal, own_batches, spread, weights_of
from kit import NAN, Toy, fit, put
from lightning.pytorch import strategies
from torch.distributed import fsdp

from lightning_nanwatch import NanWatch


class Sharded(Toy):
    def configure_model(self):
        if (mesh := getattr(self, "device_mesh", None)) is not None:
            for part in (self.body[0], self.body):
                fsdp.fully_shard(part, mesh=mesh["data_parallel"])


def rescued_and_clean(rank, make, strategy=lambda: "ddp"):
    rescued = fit(make(), own_batches(rank, put(NAN)), watch := NanWatch(), **spread(strategy()))
    clean = fit(make(), own_batches(rank, without_bad=True), **spread(strategy()))
    assert_equal(weights_of(rescued), weights_of(clean))
    return [(each.phase, each.outcome) for each in watch.incidents]


def with_a_broken_part(rank, part, broken_rank):
    if rank != broken_rank:
        return rescued_and_clean(rank, Toy)
    with mock.patch(f"lightning_nanwatch.{part}", side_effect=NotImplementedError("no kernel")):
        return rescued_and_clean(rank, Toy)


@pytest.mark.own_failure
@pytest.mark.parametrize("broken_rank", [0, 1])
@pytest.mark.parametrize(
    "part",
    [
        "guard.check.Check._sums",
        "guard.check.Check._symptoms",
        "state.recorded_batch.BatchCopier.copy",
        "state.undo_point.UndoPoint.restore_non_finite",
        "diagnosis.tracer.Tracer.culprit",
        "state.snapshot.Snapshot.__init__",
        "reporting.reporter.Reporter.incident",
    ],
)
def test_a_bad_step_is_skipped_on_all_ranks_whichever_part_of_ours_fails_on_one(job, part, broken_rank):
    first, second = job.run(with_a_broken_part, part, broken_rank)
    assert first == second and [outcome for _, outcome in first] == ["skipped"]


def with_a_step_that_raises(rank):
    return rescued_and_clean(rank, lambda: Toy(lambda it, x, y: F.binary_cross_entropy(it.body(x).sigmoid(), y - 0.5)))


def test_a_forward_pass_that_raises_on_a_nan_is_skipped_on_all_ranks(job):
    assert job.run(with_a_step_that_raises) == [[("input", "skipped")]] * 2


def with_a_sharded_replay_that_raises(rank):
    def make():
        calls = Counter()

        def once_only(module, inputs):
            calls[model.global_step] += 1
            assert rank == 0 or calls[model.global_step] == 1

        (model := Sharded()).body[1].register_forward_pre_hook(once_only)
        return model

    return rescued_and_clean(rank, make, lambda: strategies.ModelParallelStrategy(2, 1))


@pytest.mark.skipif(not hasattr(fsdp.FSDPModule, "reset_iter_state"), reason="this torch's FSDP2 cannot recover")
def test_fsdp2_goes_on_after_a_replay_that_raises_in_mid_pass(job):
    assert job.run(with_a_sharded_replay_that_raises) == [[("input", "skipped")]] * 2
