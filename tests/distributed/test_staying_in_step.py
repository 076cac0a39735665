"""What one rank does alone must not cost the others a collective."""

import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from jobs import own_batches, spread
from kit import NAN, Toy, fit, trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import LoopWatch, NanWatch


def synced_values(rank, spoiled, raises, watched):
    class Synced(Toy):
        def validation_step(self, batch, batch_idx):
            if raises and batch[0].isnan().any():
                raise ValueError("NaN in the batch")
            self.log("val_loss", batch[0].mean(), on_step=True, on_epoch=True, sync_dist=True)

    x, seen = torch.full((32, 3), rank + 1.0), []
    x[spoiled if rank else []] = NAN

    class Notes(DummyLogger):
        def log_metrics(self, metrics, step):
            seen.extend(value for name, value in metrics.items() if name == "val_loss_step")

    made = trainer(*[NanWatch()] * watched, logger=Notes(), **spread("ddp"))
    made.fit(Synced(), DataLoader(own_batches(rank, count=2), None), DataLoader(TensorDataset(x), 4))
    return seen, made.callback_metrics["val_loss_epoch"].item()


@pytest.mark.parametrize("raises", [False, True])
def test_a_batch_that_one_rank_runs_again_is_synced_once_with_its_final_value(job, raises):
    assert job.run(synced_values, [], raises, True) == job.run(synced_values, [], raises, False)
    for seen, epoch in job.run(synced_values, [9], raises, True):
        assert (seen, epoch) == ([1.5] * 8, pytest.approx(1.5, abs=0.02))


def test_a_batch_that_raises_and_is_left_out_still_meets_the_other_ranks(job):
    (seen, epoch), _ = job.run(synced_values, [8, 9, 10, 11], True, True)
    assert (seen[3:], epoch) == ([1.5] * 5, pytest.approx(1.5, abs=0.05))


def written_while_the_other_waits(rank):
    class Fails(Toy):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                for _ in range(200 * rank):
                    time.sleep(0 if Path("on_exception.ckpt").exists() else 0.05)
                self.was_there = Path("on_exception.ckpt").exists()
                raise OSError

    with pytest.raises(OSError):  # noqa: PT011
        fit(
            model := Fails(),
            own_batches(rank),
            OnExceptionCheckpoint("."),
            NanWatch(),
            enable_checkpointing=True,
            **spread("ddp"),
        )
    return model.was_there


def test_the_checkpoint_of_an_exception_waits_for_no_other_rank(job):
    assert job.run(written_while_the_other_waits) == [False, True]


def in_a_group_of_its_own(rank):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    own = [dist.new_group([each]) for each in range(2)][rank]
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 3), process_group=own)
    with pytest.raises(ValueError, match="process_group has only some of them"):
        LoopWatch(model, torch.optim.SGD(model.parameters(), 0.1))
    return True


def test_a_plain_loop_on_a_part_of_the_job_is_refused(job):
    assert all(job.run(in_a_group_of_its_own))
