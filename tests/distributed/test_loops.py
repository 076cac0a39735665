"""Fabric, and a loop with DDP of its own, on two ranks."""

import pytest
import torch
from jobs import Started, assert_equal
from lightning.fabric import Fabric
from loops import BAD, Net, records_for, with_fabric
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_nanwatch import LoopWatch

TWO = {"devices": 2, "strategy": "ddp"}


def under_fabric(rank, trouble):
    model, incidents = with_fabric(trouble, 5 if trouble == "divergence" else 2, [Started()], **TWO)
    return model.state_dict(), incidents


@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [("raising", "filtered"), ("formula", "repaired"), ("divergence", "rolled_back"), ("overflow", "fallback")],
)
def test_two_fabric_processes_agree(job, trouble, outcome):
    zero, one = job.run(under_fabric, trouble)
    assert_equal(zero[0], one[0])
    assert zero[1] == one[1] and [each.outcome for each in zero[1]] == [outcome]
    assert all(each.isfinite().all() for each in zero[0].values())


def with_its_own_ddp(rank, trouble, is_watched):
    Fabric(accelerator="cpu", plugins=[Started()], **TWO).launch()
    model, records = DistributedDataParallel(Net(trouble)), records_for(trouble)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(records, 16, sampler=DistributedSampler(records))
    if not is_watched:
        with pytest.raises(ValueError, match="in its DistributedDataParallel wrapper"):
            LoopWatch(model.module, optimizer)
        for batch in loader:
            optimizer.zero_grad()
            model(*batch).backward()
            optimizer.step()
        return model.state_dict(), []
    with LoopWatch(model, optimizer, dataloader=loader, accumulate=2 if trouble else 1) as watch:
        for batch in loader:
            watch.step(lambda batch: model(*batch), batch)
    return model.state_dict(), watch.incidents


def test_a_loop_with_its_own_ddp(job):
    (watched, _), (bare, _) = (job.run(with_its_own_ddp, None, each)[1] for each in (True, False))
    assert_equal(watched, bare)
    zero, one = job.run(with_its_own_ddp, "blank records", True)
    assert_equal(zero[0], one[0])
    assert list(zero[1][0].records) == BAD
