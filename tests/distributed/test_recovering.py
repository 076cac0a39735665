"""A divergence and an outlier on two ranks."""

import functools

import pytest
import torch
from jobs import assert_equal, spread, weights_of
from learning import Learner, learn, stepwise, training_data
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
