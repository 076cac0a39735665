"""Weights that are gathered for validation, and optimizer state of which each rank has a part."""

from pathlib import Path

import pytest
import torch
from jobs import assert_equal, own_batches, spread, weights_of
from kit import NAN, Toy, fit, put
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_nanwatch import NanWatch, Rollback, StepSkipper

needs_fsdp2 = pytest.mark.skipif(
    not hasattr(strategies, "ModelParallelStrategy") or not hasattr(torch.cpu.Stream, "record_event"),
    reason="needs Lightning 2.3, and a torch with FSDP2 for CPUs",
)


class Sharded(Toy):
    spoiled_batch = None

    def configure_model(self):
        if (mesh := getattr(self, "device_mesh", None)) is not None:
            fully_shard(self.body[0], mesh=mesh["data_parallel"], reshard_after_forward=False)
            fully_shard(self.body, mesh=mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch), sync_dist=True)

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.trainer.fit_loop.epoch_loop.batch_idx == self.spoiled_batch:
            self.body[2].weight.grad.mul_(NAN)


def options_for(strategy, rank):
    """Validation comes before every step, so that each survey and snapshot follows one."""
    chosen = strategies.ModelParallelStrategy(2, 1) if strategy == "fsdp2" else "ddp"
    validation = {"validation": own_batches(rank, count=1), "val_check_interval": 1, "num_sanity_val_steps": 1}
    return spread(chosen) | validation


def make(strategy, spoiled_batch=None):
    zero = strategy == "zero"
    model = Sharded(optimizer=zero and (lambda each: ZeroRedundancyOptimizer(each, torch.optim.Adam, lr=1e-2)))
    model.spoiled_batch = spoiled_batch
    return model


def skip(rank):
    watched = fit(make("fsdp2"), own_batches(rank, put(NAN)), watch := NanWatch(), **options_for("fsdp2", rank))
    clean = fit(make("fsdp2"), own_batches(rank, without_bad=True), **options_for("fsdp2", rank))
    return weights_of(watched), weights_of(clean), watch.incidents


@needs_fsdp2
def test_fsdp2_skips_and_diagnoses_a_step_that_follows_a_validation(job):
    for watched, clean, incidents in job.run(skip):
        assert [(each.phase, each.rank, each.action) for each in incidents] == [
            ("input", 1, "step skipped, weights untouched")
        ]
        assert_equal(watched, clean)


def roll_back(rank, strategy):
    data, callbacks = own_batches(rank, count=10), (NanWatch(), Rollback(every_n_steps=4))
    watched = fit(make(strategy, 6), data, *callbacks, **options_for(strategy, rank))
    clean = fit(make(strategy), data[:4] + data[7:], **options_for(strategy, rank))
    return weights_of(watched), weights_of(clean), callbacks[0].incidents


@pytest.mark.parametrize("strategy", [pytest.param("fsdp2", marks=needs_fsdp2), "zero"])
def test_a_rollback_between_validations_restores_every_shard_of_weights_and_state(job, strategy):
    for watched, clean, incidents in job.run(roll_back, strategy):
        assert [(each.step, each.phase, each.outcome) for each in incidents] == [(6, "optimizer", "rolled_back")]
        assert "could not" not in incidents[0].action
        assert_equal(watched, clean)


def save_with_poison_on_rank_1(rank, strategy):
    def poison(trainer, module, outputs, batch, batch_idx):
        (optimizer,) = trainer.optimizers
        if rank == 1 and batch_idx == 5:
            moment = next(iter(getattr(optimizer, "optim", optimizer).state.values()))["exp_avg"]
            (moment.to_local() if strategy == "fsdp2" else moment).fill_(NAN)

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=3)
    callbacks = LambdaCallback(on_train_batch_end=poison), StepSkipper(), saver
    fit(
        make(strategy), own_batches(rank, count=6), *callbacks, enable_checkpointing=True, **options_for(strategy, rank)
    )
    return Path(saver.best_model_path).name


@pytest.mark.parametrize("strategy", [pytest.param("fsdp2", marks=needs_fsdp2), "zero"])
def test_poison_in_one_ranks_part_of_the_state_makes_all_keep_the_older_checkpoint(job, strategy):
    assert job.run(save_with_poison_on_rank_1, strategy) == ["step=3.ckpt"] * 2
    assert [file.name for file in Path("saved").iterdir()] == ["step=3.ckpt"]
