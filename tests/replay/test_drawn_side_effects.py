"""Whatever a step does to the world, and whatever fails: only the calls that a bare run makes too get out.

``NANWATCH_DRAWS=200`` runs that many draws. ``-k "seed-17-"`` picks one of them.
"""

import contextlib
import csv
import gzip
import io
import itertools
import logging
import os
import pickle
import queue
import random
import socket
import sqlite3
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from kit import NAN, LossInForward, events, seed, trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from lightning_nanwatch import LoopWatch, NanWatch, StepSkipper

LEAVING, HARMLESS = {}, {}
"""Each is given the model. It yields what the step does with a number, and then how many times that got out."""
BATCHES, BATCH_SIZE = 9, 8


def effect(table):
    return lambda function: table.setdefault(function.__name__, function)


def lines(path="out"):
    return len(Path(path).read_bytes().splitlines())


def files():
    return len(list(Path().glob("out-*")))


@effect(LEAVING)
def appends_to_a_file(model):
    def act(number):
        with open("out", "a") as file:
            file.write(f"{number}\n")

    yield act
    yield lines()


@effect(LEAVING)
def writes_to_an_open_file_and_again_if_that_fails(model):
    def act(number):
        try:
            file.write(f"{number}\n")
        except BaseException:
            file.write("failed\n")
        finally:
            file.write("done\n")

    with open("out", "w") as file:
        yield act
    yield lines() / 2


@effect(LEAVING)
def prints_to_an_open_file(model):
    with open("out", "w") as file:
        yield lambda number: print(number, file=file)
    yield lines()


@effect(LEAVING)
def writes_csv_rows(model):
    with open("out", "w") as file:
        writer = csv.writer(file)
        yield lambda number: writer.writerow([number])
    yield lines()


@effect(LEAVING)
def pickles_into_an_open_file(model):
    with open("out", "wb") as file:
        yield lambda number: pickle.dump("mark", file)
    yield Path("out").read_bytes().count(b"mark")


@effect(LEAVING)
def compresses(model):
    with gzip.open("out", "wb") as file:
        yield lambda number: file.write(random.randbytes(40_000))
    yield len(gzip.decompress(Path("out").read_bytes())) / 40_000


@effect(LEAVING)
def saves_with_torch(model):
    yield lambda number: torch.save(number, Path(f"out-{files()}"))
    yield files()


@effect(LEAVING)
def saves_with_numpy(model):
    yield lambda number: np.save(f"out-{files()}", number)
    yield files()


@effect(LEAVING)
def inserts_into_a_database(model):
    with contextlib.closing(sqlite3.connect("out")) as database:
        database.execute("create table numbers (number)")
        yield lambda number: database.execute("insert into numbers values (?)", [number])
        yield database.execute("select count(*) from numbers").fetchone()[0]


@effect(LEAVING)
def sends(model):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield lambda number: ours.sendall(b"x")
        yield len(theirs.recv(4096))


@effect(LEAVING)
def starts_a_process(model):
    yield lambda number: os.system("echo >> out")
    yield lines()


@effect(LEAVING)
def starts_a_thread(model):
    done = []

    def act(number):
        (thread := threading.Thread(target=done.append, args=[number])).start()
        thread.join()

    yield act
    yield len(done)


@effect(LEAVING)
def fills_a_queue(model):
    yield (waiting := queue.Queue()).put
    yield waiting.qsize()


@effect(LEAVING)
def draws_from_a_generator(model):
    numbers = (number for number in itertools.count())
    yield lambda number: next(numbers)
    yield next(numbers)


@effect(LEAVING)
def slices_an_iterator_of_the_model(model):
    model.numbers = itertools.count()
    yield lambda number: list(itertools.islice(model.numbers, 1))
    yield next(model.numbers)


@effect(LEAVING)
def loops_over_a_second_loader(model):
    others = iter(DataLoader(range(1000)))
    yield lambda number: [batch for _, batch in zip(range(1), others, strict=False)]
    yield int(next(others))


@effect(LEAVING)
def steps_an_environment(model):
    ticks = itertools.count()

    class Environment:
        action_space = range(2)
        tick = ticks.__next__  # as a simulator written in C

        def step(self, action):
            self.tick()

    yield Environment().step
    yield next(ticks)


@effect(HARMLESS)
def prints(model):
    with open("out", "w") as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        yield lambda number: print("mark") or sys.stderr.write("mark\n")
    yield Path("out").read_text().split().count("mark") / 2


@effect(HARMLESS)
def logs(model):
    (log := logging.Logger("theirs")).addHandler(handler := logging.FileHandler("out"))
    yield log.warning
    handler.close()
    yield lines()


@effect(HARMLESS)
def adds_to_tensorboard(model):
    with SummaryWriter("out") as writer:
        yield lambda number: writer.add_scalar("number", number)
    yield len(events("out").Scalars("number"))


@effect(HARMLESS)
def logs_to_a_lightning_logger(model):
    logger = CSVLogger(".", "out", "", flush_logs_every_n_steps=1)
    yield lambda number: logger.log_metrics({"number": number})
    yield lines("out/metrics.csv") - 1


@effect(HARMLESS)
def updates_a_metric_outside_the_model(model):
    metric = torchmetrics.SumMetric()
    yield lambda number: metric.update(1.0)
    yield metric.compute().item()


@effect(HARMLESS)
def updates_a_meter(model):
    class Meter:
        def __init__(self):
            self.count, self.values = 0, []

        def update(self, value):
            self.count += 1
            self.values.append(value)

    yield (meter := Meter()).update
    yield (meter.count + len(meter.values)) / 2


@effect(HARMLESS)
def only_looks_like_it(model):
    def act(number):
        torch.save(next(model.parameters()), io.BytesIO())
        pickle.dumps(torch.ones(1))
        print(number, file=(text := io.StringIO()))
        csv.writer(text).writerow([next(iter([1])), Path(__file__).read_text()[:9]])
        os.makedirs(".", exist_ok=True)

    yield act
    yield None


@dataclass(frozen=True)
class Draw:
    seed: int
    effect: str
    loop: str
    stage: str
    fault: str

    def __str__(self):
        return f"seed-{self.seed}-{self.effect}-{self.loop}-{self.stage}-{self.fault}"


def draw(number):
    chance, names = random.Random(number), [*LEAVING, *HARMLESS]
    loop = chance.choice(["trainer", "trainer", "trainer", "manual", "accumulating", "plain"])
    stage = chance.choice(["train", "validate", "test", "predict"]) if loop == "trainer" else "train"
    faults = ["nan", "blank", "gradient", "raises"] if stage == "train" else ["nan", "blank"]
    return Draw(number, names[number % len(names)], loop, stage, chance.choice(faults))


class Acts(LossInForward):
    def __init__(self, drawn):
        super().__init__()
        seed()
        self.net, self.drawn, self.automatic_optimization = nn.Linear(3, 3), drawn, drawn.loop != "manual"

    def forward(self, batch):
        x, y = batch
        self.act(len(x))
        if self.drawn.fault == "gradient":
            return (self.net(y) * x).square().sum(1).sqrt().mean()
        out = self.net(x / x.norm(dim=1, keepdim=True))
        if self.drawn.fault == "raises":
            return -torch.distributions.Normal(out, 1.0).log_prob(y).mean()
        return F.mse_loss(out, y)

    def validation_step(self, batch, batch_idx):
        return self(batch)

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def run(drawn, model, callbacks):
    x, y = torch.rand(2, BATCHES * BATCH_SIZE, 3, generator=torch.Generator().manual_seed(0)) + 0.1
    for batch in random.Random(drawn.seed).sample(range(BATCHES), 4):
        x[batch * BATCH_SIZE + 3] = NAN if drawn.fault == "nan" else 0
    loader = DataLoader(TensorDataset(x, y), BATCH_SIZE)
    if drawn.loop == "plain":
        with LoopWatch(model, model.configure_optimizers(), callbacks=callbacks, dataloader=loader) as watch:
            for batch in loader:
                watch.step(model, batch)
        return
    made = trainer(*callbacks, accelerator="cpu", accumulate_grad_batches=2 if drawn.loop == "accumulating" else 1)
    getattr(made, {"train": "fit"}.get(drawn.stage, drawn.stage))(model, loader)


DRAWS = [draw(number) for number in range(int(os.environ.get("NANWATCH_DRAWS", len(LEAVING) + len(HARMLESS))))]


@pytest.mark.parametrize("drawn", DRAWS, ids=str)
def test_nothing_gets_out_of_a_replay(drawn, caplog):
    model, watch, skipper, real_calls = Acts(drawn), NanWatch(), StepSkipper(), []
    steps = (LEAVING | HARMLESS)[drawn.effect](model)
    act = next(steps)
    model.act = lambda number: (sys.getprofile() is None and real_calls.append(number), act(number))
    run(drawn, model, [watch, skipper])
    got_out, (incident, *_) = next(steps), watch.incidents
    assert all(param.isfinite().all() for param in model.parameters())
    if drawn.effect in LEAVING:
        assert got_out == len(real_calls) == BATCHES
        assert caplog.text.count("looked for in the batch and the weights alone") == 1
        assert f"at {Path(__file__).name}:" in caplog.text
        assert (incident.phase == "input") == (drawn.fault == "nan")
        return
    assert incident.phase == {"nan": "input", "gradient": "backward"}.get(drawn.fault, "forward")
    assert "not run again" not in caplog.text
    if "metric" in drawn.effect or "meter" in drawn.effect:  # they are undone for a retry
        assert BATCHES - skipper.skipped_steps * 2 <= got_out <= BATCHES
    else:
        assert got_out in (len(real_calls), None)
        assert len(real_calls) <= BATCHES + 4
