"""Fabric, and a loop with DDP or FSDP2 of its own, on two ranks."""

import pytest
import torch
from jobs import Started, assert_equal, own_batches
from kit import NAN, put
from lightning.fabric import Fabric
from loops import BAD, Net, records_for, with_fabric
from test_sharded_state import needs_fsdp2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from lightning_nanwatch import LoopWatch, NonFiniteError, StepSkipper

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


def in_turns(rank):
    Fabric(accelerator="cpu", plugins=[Started()], **TWO).launch()
    models = torch.nn.ModuleList(DistributedDataParallel(torch.nn.Linear(3, 3)) for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    with LoopWatch(models, optimizers, callbacks=[StepSkipper()]) as watch:
        for x, _ in own_batches(rank, put(NAN), count=6):
            for model, optimizer in zip(models, optimizers, strict=True):
                watch.step(lambda x, model=model: model(x).square().mean(), x, optimizer=optimizer)
        if rank == 1:
            watch.evaluate(lambda x: models[0].module(x).mul(0).log().mean(), x)
    return models.state_dict(), [(one.stage, one.rank, one.count, one.outcome) for one in watch.incidents]


def test_two_wrappers_take_turns_and_one_rank_evaluates_alone(job):
    zero, one = job.run(in_turns)
    assert_equal(zero[0], one[0])
    assert zero[1] == one[1] == [("train", 1, 2, "skipped"), ("validate", 1, 1, "reported")]


def gives_up_with_fsdp2(rank):
    Fabric(accelerator="cpu", plugins=[Started()], **TWO).launch()
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(3, 4), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    watch = LoopWatch(model, optimizer, clip_norm=0.1, callbacks=[StepSkipper(max_consecutive=2)])
    *earlier, last = own_batches(rank, put(NAN), bad=(2, 3), count=4)
    for x, _ in earlier:
        watch.step(lambda x: model(x).square().mean(), x)
    with pytest.raises(NonFiniteError):
        watch.step(lambda x: model(x).square().mean(), last[0])
    return model.state_dict()["weight"].full_tensor()


@needs_fsdp2
def test_a_sharded_loop_that_gives_up_saves_whole_tensors(job):
    weight, _ = job.run(gives_up_with_fsdp2)
    stored = torch.load("nanwatch/last-good.ckpt")
    assert_equal(stored["state_dict"]["weight"], weight)
    assert stored["optimizer_states"][0]["state"][0]["exp_avg"].shape == (4, 3)
