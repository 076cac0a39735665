"""Whatever the source of the data and the loop, every good sample is trained on, and no good sample is named.

``NANWATCH_DRAWS=200`` runs that many draws. ``-k "seed-17-"`` picks one of them.
"""

import os
import random
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import spread
from kit import INF, NAN, LossInForward, seed, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_nanwatch import LoopWatch, NanWatch, SampleFilter, StepSkipper

DRAWS = int(os.environ.get("NANWATCH_DRAWS", 12))
SIZE, EPOCHS = 96, 3
SOURCES = ["indexed", "reshuffled", "reloaded", "sharded", "stream", "files"]
LOOPS = ["trainer", "manual", "accumulating", "plain", "plain that sorts", "plain that skips"]
FAULTS = ["nan input", "inf target", "blank"]


@dataclass(frozen=True)
class Draw:
    seed: int
    source: str
    loop: str
    faults: tuple[str, ...]
    bad: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    own_collate: bool
    id_key: str | None

    def __str__(self):
        return f"seed-{self.seed}-{self.source}-{self.loop}"


def draw(number):
    chance = random.Random(number)
    source, loop = SOURCES[number % len(SOURCES)], chance.choice(LOOPS)
    # A batch is cut up by its rows or collated anew, so a loop that has its own collate_fn has to pass it as it comes.
    own_collate = source != "stream" and loop != "plain that sorts" and chance.random() < 0.3
    return Draw(
        number,
        source,
        loop,
        tuple(chance.sample(FAULTS, chance.choice([1, 1, 2]))),
        chance.randint(2, 8),
        chance.choice([7, 10, 16]),
        source != "stream" and chance.random() < 0.6,
        chance.random() < 0.3,
        own_collate,
        chance.choice([None, "name"]) if source == "stream" else None,
    )


def table(drawn, rank, *, spoiled):
    """A row is a name, an input and a target. Only the last rank's shard has bad samples."""
    generator, chance = torch.Generator().manual_seed(rank), random.Random(drawn.seed)
    rows = torch.cat([torch.arange(SIZE)[:, None], torch.rand(SIZE, 6, generator=generator) + 0.1], 1)
    bad = chance.sample(range(SIZE), drawn.bad) if rank == (drawn.source == "sharded") else []
    for index in bad if spoiled else ():
        columns, value = {"nan input": (2, NAN), "inf target": (5, INF), "blank": (slice(1, 4), 0)}[
            chance.choice(drawn.faults)
        ]
        rows[index, columns] = value
    return rows, set(bad)


def sample(row):
    return {"name": int(row[0]), "x": row[1:4], "y": row[4:]}


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return sample(self.rows[index])


class InAFile(Rows):
    def __init__(self, rows):
        super().__init__(rows)
        rows.numpy().tofile("rows.bin")
        self.file = None

    def __getitem__(self, index):
        self.file = self.file or open("rows.bin", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(28 * index)
        return sample(torch.frombuffer(bytearray(self.file.read(28)), dtype=torch.float32))


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return map(sample, self.rows)


def by_hand(samples):
    return {key: torch.stack([torch.as_tensor(one[key]) for one in samples]) for key in samples[0]}


class Run(LossInForward):
    def __init__(self, drawn, rank, *, watched):
        super().__init__()
        seed()
        self.net, self.automatic_optimization = nn.Linear(3, 3), drawn.loop != "manual"
        self.trained = [], [], []
        """By epoch. As part of the model's state, it loses what a skip or a replay has added."""
        rows, bad = table(drawn, rank, spoiled=watched)
        self.notes = notes = Notes(drawn, {"stream": Stream, "files": InAFile}.get(drawn.source, Rows)(rows), bad)
        notes.callbacks = [NanWatch(), SampleFilter(id_key=drawn.id_key), StepSkipper()] if watched else []

    def forward(self, batch):
        self.trained[self.notes.epoch].extend(names := batch["name"].tolist())
        self.notes.seen[self.notes.epoch].update(names)
        return F.mse_loss(self.net(batch["x"] / batch["x"].norm(dim=1, keepdim=True)), batch["y"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return self.notes.loader()

    def on_train_epoch_end(self):
        self.notes.end_epoch(self.notes.callbacks and self.notes.callbacks[0].incidents)


class Notes:
    def __init__(self, drawn, dataset, bad):
        self.drawn, self.dataset, self.bad, self.epoch = drawn, dataset, bad, 0
        self.seen, self.named, self.wrongly_named = defaultdict(set), set(), set()

    def loader(self):
        drawn = self.drawn
        options = {"drop_last": drawn.drop_last, "collate_fn": by_hand if drawn.own_collate else None}
        options |= {"num_workers": int(drawn.source == "files"), "generator": torch.Generator().manual_seed(self.epoch)}
        return DataLoader(self.dataset, drawn.batch_size, drawn.shuffle, **options)

    def end_epoch(self, incidents):
        is_bad = [int(name) in self.bad for name in self.dataset.rows[:, 0]]
        new = {record for incident in incidents for record in incident.records} - self.named
        self.named |= new
        self.wrongly_named |= {record for record in new if not is_bad[record]}
        self.epoch += 1
        if self.drawn.source in ("reshuffled", "reloaded"):
            order = torch.randperm(SIZE, generator=torch.Generator().manual_seed(self.epoch))
            self.dataset.rows = self.dataset.rows[order]


def with_a_trainer(drawn, run):
    options = {"max_epochs": EPOCHS, "accumulate_grad_batches": 2 if drawn.loop == "accumulating" else 1}
    options |= {"reload_dataloaders_every_n_epochs": int(drawn.source == "reloaded")}
    trainer(
        *run.notes.callbacks, **options, **spread("ddp") if drawn.source == "sharded" else {"accelerator": "cpu"}
    ).fit(run)


def with_a_plain_loop(drawn, run):
    if drawn.source == "sharded" and not dist.is_initialized():
        dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(run) if drawn.source == "sharded" else run
    loader = run.notes.loader()
    with LoopWatch(model, run.configure_optimizers(), callbacks=run.notes.callbacks, dataloader=loader) as watch:
        for _ in range(EPOCHS):
            for index, batch in enumerate(loader):
                if drawn.loop == "plain that sorts":
                    batch = {key: values[batch["y"][:, 0].argsort()] for key, values in batch.items()}
                if drawn.loop != "plain that skips" or index % 3:
                    watch.step(model, batch)
            run.notes.end_epoch(watch.incidents)


def check(rank, number):
    drawn = draw(number)
    runs = []
    for watched in (False, True):
        runs.append(run := Run(drawn, rank, watched=watched))
        (with_a_plain_loop if drawn.loop.startswith("plain") else with_a_trainer)(drawn, run)
    bare, run = runs
    good = [set(names) - run.notes.bad for names in bare.trained]
    assert all(map(len, good))
    assert [run.notes.seen[epoch] - run.notes.bad for epoch in range(EPOCHS)] == good
    assert not run.notes.bad & {name for names in run.trained for name in names}
    # The first two steps that a culprit spoils are skipped whole, which is announced.
    skipped, step_size = run.notes.callbacks[2].skipped_steps, drawn.batch_size * (1 + (drawn.loop == "accumulating"))
    assert skipped <= 2 * len(drawn.faults)
    assert (
        sum(len(names - set(trained)) for names, trained in zip(good, run.trained, strict=True)) <= skipped * step_size
    )
    if run.notes.bad:
        assert not run.notes.wrongly_named
        assert run.notes.named or drawn.source == "stream" and not drawn.id_key or not skipped
    assert getattr(run.notes.dataset, "file", None) is None


@pytest.mark.parametrize("drawn", [draw(number) for number in range(DRAWS)], ids=str)
def test_every_good_sample_is_seen_and_none_is_named(drawn, job):
    if drawn.source == "sharded":
        job.run(check, drawn.seed)
    else:
        check(0, drawn.seed)
