"""A divergence and an outlier on two ranks."""

import functools

import pytest
import torch
from jobs import assert_equal, own_batches, spread, weights_of
from kit import NAN, Toy, fit
from learning import Learner, learn, stepwise, training_data
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler

from lightning_nanwatch import NanWatch, Rollback


def recovering(rank, rate, sentinels):
    def optimizer(model):
        made = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
        return stepwise(made, torch.optim.lr_scheduler.LinearLR(made, 0.05 / rate, total_iters=10))

    records = training_data(sentinels).dataset
    data = DataLoader(records, 32, sampler=DistributedSampler(records, 2, rank))
    callbacks = watch, rollback = NanWatch(), Rollback()
    finished = learn(functools.partial(Learner, optimizer), *callbacks, data=data, max_epochs=6, **spread("ddp"))
    return weights_of(finished), watch.incidents, rollback.state_dict(), finished.lightning_module.accuracy()


@pytest.mark.parametrize(("rate", "sentinels", "kind"), [(9.0, (), "divergence"), (0.05, (700, 701), "outlier")])
def test_both_ranks_recover_alike(job, rate, sentinels, kind):
    zero, one = job.run(recovering, rate, sentinels)
    assert_equal(zero[0], one[0])
    assert zero[1:] == one[1:] and zero[3] > 0.85
    assert [(each.kind, each.records) for each in zero[1]] == [(kind, sentinels)]


def recovering_one_group(rank):
    def optimizer(model):
        groups = [{"params": model.net[:4].parameters()}, {"params": model.net[4].parameters(), "lr": 30.0}]
        return ZeroRedundancyOptimizer(
            [{**group, "params": [*group["params"]]} for group in groups], torch.optim.SGD, lr=0.03, momentum=0.9
        )

    samples = training_data().dataset
    data = DataLoader(samples, 32, sampler=DistributedSampler(samples, 2, rank))
    callbacks = NanWatch(), (rollback := Rollback())
    finished = learn(functools.partial(Learner, optimizer), *callbacks, data=data, max_epochs=5, **spread("ddp"))
    return [group for _, group, _ in rollback.state_dict()["ceiling"]["rates"]], finished.lightning_module.accuracy()


def rolling_back_zero(rank, room, folder):
    class Spoiling(Toy):
        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            if self.global_step == self.at:
                self.body[0].weight.grad.mul_(NAN)

    def make(at):
        return Spoiling(optimizer=lambda params: ZeroRedundancyOptimizer(params, torch.optim.Adam), at=lambda: at)

    data, saver = own_batches(rank, count=12), ModelCheckpoint(folder, every_n_train_steps=5)
    callbacks = NanWatch(), Rollback(every_n_steps=5, max_host_gb=room), saver
    watched = fit(make(7), data, *callbacks, enable_checkpointing=True, **spread("ddp"))
    return weights_of(watched), weights_of(fit(make(None), data[:5] + data[9:], **spread("ddp")))


@pytest.mark.parametrize("room", [None, 0], ids=["snapshot", "checkpoint"])
def test_each_ranks_shard_of_the_optimizers_state_goes_back(job, room, tmp_path):
    for watched, clean in job.run(rolling_back_zero, room, str(tmp_path)):
        assert_equal(watched, clean)


def test_both_ranks_cap_the_same_group_and_the_cap_reaches_zeros_inner_optimizer(job):
    zero, one = job.run(recovering_one_group)
    assert zero == one
    assert zero[0] == [1]
    assert zero[1] > 0.85
