"""Bad records on two ranks."""

import csv
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from jobs import assert_equal, spread, weights_of
from kit import Toy
from lightning.pytorch import strategies
from records import Scaled, blank, in_batches, index_batches, missing, run, table
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_nanwatch import NanWatch, NonFiniteError, SampleFilter

BAD = (3, 12, 17, 18, 29, 42, 45, 51, 60, 70, 85, 93)


needs_fsdp2 = pytest.mark.skipif(
    not hasattr(strategies, "ModelParallelStrategy") or not hasattr(torch.cpu.Stream, "record_event"),
    reason="needs Lightning 2.3, and a torch with FSDP2 for CPUs",
)


class Plain(Scaled):
    def loss(self, x, y):
        self.error.update((scores := self.predict(x)).detach(), y)
        self.log("train_loss", loss := F.mse_loss(scores, y), on_epoch=True, on_step=False)
        return loss


class Sharded(Plain):
    def configure_model(self):
        for part in (self.body[0], self.body[2], self.norm):
            fully_shard(part, mesh=self.device_mesh["data_parallel"])


def own_share(rank, size, bad=(), lost=()):
    return index_batches(96, size, bad, lost, start=rank, step=2)


def all_of(finished):
    module = finished.lightning_module
    return weights_of(finished), dict(module.named_buffers()), module.seen, finished.callback_metrics["train_loss"]


def filtered_and_clean(rank, spoil, strategy, accumulation):
    def options():
        chosen = strategies.ModelParallelStrategy(2, 1) if strategy == "fsdp2" else strategy
        return spread(chosen) | {"accumulate_grad_batches": accumulation, "max_epochs": 2}

    model, size = Sharded if strategy == "fsdp2" else Plain, 8 // accumulation
    data = DataLoader(table(BAD, spoil), size, sampler=DistributedSampler(table(), 2, rank, shuffle=False))
    watched = run(model(), data, own := SampleFilter(), watch := NanWatch(), **options())

    class FirstEpochShorter(list):
        epochs = 0

        def __iter__(self):
            self.epochs += 1
            return iter(self[2 * accumulation :] if self.epochs == 1 else self[:])

    clean = in_batches(table(), FirstEpochShorter(own_share(rank, size, BAD)))
    return all_of(watched), all_of(run(model(), clean, **options())), watch.incidents, own.records


@pytest.mark.parametrize(
    ("spoil", "strategy", "accumulation"),
    [(missing, "ddp", 1), (blank, "ddp", 2), pytest.param(blank, "fsdp2", 1, marks=needs_fsdp2)],
)
def test_a_filtered_step_is_that_of_batches_that_never_held_the_records(job, spoil, strategy, accumulation):
    for watched, clean, (incident,), known in job.run(filtered_and_clean, spoil, strategy, accumulation):
        assert_equal(watched, clean)
        assert (incident.outcome, incident.records) == ("filtered", BAD)
        assert known == list(BAD)
    (path,) = Path().rglob("records.csv")
    assert sorted(int(row["record"]) for row in csv.DictReader(path.open())) == list(BAD)


def with_an_empty_rank(rank, strategy):
    class Simple(Toy):
        def configure_model(self):
            if strategy == "fsdp2":
                fully_shard(self.body, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, batch_idx):
            return self.loss(*batch) * (not self.knows or rank == 0 or batch_idx % 5 != 1)

    def options():
        return spread(strategies.ModelParallelStrategy(2, 1) if strategy == "fsdp2" else strategy)

    bad = [2 * step + 1 for step in range(48) if step % 5 == 1]
    data = in_batches(table(bad), own_share(rank, 1))
    watched = run(Simple(knows=lambda: False), data, watch := NanWatch(), **options())
    clean = in_batches(table(), own_share(rank, 1))

    class Skipping(Simple):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step in (1, 6):
                self.zero_grad()

    return weights_of(watched), weights_of(run(Skipping(knows=lambda: True), clean, **options())), watch.incidents, bad


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp2", marks=needs_fsdp2)])
def test_a_rank_with_nothing_left_adds_nothing(job, strategy):
    for watched, clean, (incident,), bad in job.run(with_an_empty_rank, strategy):
        assert_equal(watched, clean)
        assert (incident.outcome, list(incident.records)) == ("filtered", bad)


def gathering(rank):
    def objective(model, x, y):
        codes = model.body(x)
        everyone = model.all_gather(codes, sync_grads=True).flatten(0, 1)
        return F.cross_entropy(codes @ everyone.T, torch.arange(len(x)) + rank * len(x))

    data = in_batches(table(BAD), own_share(rank, 8))
    finished = run(Toy(objective), data, watch := NanWatch(), max_epochs=3, **spread("ddp"))
    return weights_of(finished), watch.incidents


def test_a_loss_that_gathers_from_all_ranks_gets_batches_of_one_size(job):
    (zero, (incident,)), (one, _) = job.run(gathering)
    assert_equal(zero, one)
    assert all(each.isfinite().all() for each in zero.values())
    assert (incident.outcome, incident.records) == ("filtered", BAD)


def refusing(model, x, y):
    return -torch.distributions.Normal(model.body(x), 1.0).log_prob(y).mean()


def raising_on_one_rank(rank):
    class Validated(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(*batch), sync_dist=True)

    validation = in_batches(table([5, 7]), own_share(rank, 8))
    options = spread("ddp")
    watched = run(
        Validated(refusing),
        in_batches(table(BAD), own_share(rank, 8)),
        watch := NanWatch(),
        validation=validation,
        **options,
    )
    clean = run(Toy(refusing), in_batches(table(), own_share(rank, 8, BAD, lost=(0, 1))), **spread("ddp"))
    return weights_of(watched), weights_of(clean), watched.callback_metrics["val_loss"], watch.incidents


def test_a_step_that_raises_on_one_rank_is_rescued_on_all(job):
    for watched, clean, value, incidents in job.run(raising_on_one_rank):
        assert_equal(watched, clean)
        assert value.isfinite() and [each.records for each in incidents] == [BAD, (5, 7)]


def mostly_bad_on_one_rank(rank):
    data = in_batches(table(range(1, 96, 2)[1:]), own_share(rank, 8))
    with pytest.raises(NonFiniteError) as raised:
        run(Toy(), data, NanWatch(), **spread("ddp"))
    return raised.value.incident.action


def test_all_ranks_stop_when_the_data_is_the_problem(job):
    assert all("too many samples are bad" in action for action in job.run(mostly_bad_on_one_rank))
