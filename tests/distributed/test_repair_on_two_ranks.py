"""A line that fails on one rank is repaired on all."""

import pytest
import torch
from jobs import assert_equal, own_batches, spread, weights_of
from kit import Toy, fit
from lightning.pytorch import strategies
from torch.distributed import fsdp

from lightning_nanwatch import NanWatch, OperatorRepair


class Sharded(Toy):
    def configure_model(self):
        if (mesh := getattr(self, "device_mesh", None)) is not None:
            fsdp.fully_shard(self.body, mesh=mesh["data_parallel"])


def zero_row(x, y):
    y[2] = 0


def size(model, x, y):
    return (model.body(x) * y).square().sum(1).sqrt().mean()


def mended(model, x, y):
    energy = (model.body(x) * y).square().sum(1)
    return torch.where(energy > 0, energy.where(energy > 0, 1).sqrt(), 0).mean()


def repaired_and_mended(rank, sharded):
    def run(objective, data, *callbacks):
        strategy = strategies.ModelParallelStrategy(2, 1) if sharded else "ddp"
        return weights_of(fit(Sharded(objective), data, *callbacks, **spread(strategy)))

    data = own_batches(rank, zero_row, bad=range(2, 8))
    assert_equal(run(size, data, watch := NanWatch(), repair := OperatorRepair()), run(mended, data[:2] + data[4:]))
    assert "git apply" in watch.summary.next_steps[0]
    return repair.repairs, watch.summary.next_steps, [(each.rank, each.outcome, each.patch) for each in watch.incidents]


@pytest.mark.parametrize("sharded", [False, True])
def test_all_ranks_have_the_same_repair_and_the_run_of_the_mended_formula(job, sharded):
    if sharded and not hasattr(strategies, "ModelParallelStrategy"):
        pytest.skip("needs Lightning 2.3")
    first, second = job.run(repaired_and_mended, sharded)
    (repair,), _, incidents = first
    assert first == second and incidents == [(1, "repaired", repair.patch)]
