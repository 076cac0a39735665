"""A logger of ours that fails on one rank costs a warning there, and no rank a hang or a false number."""

import contextlib
import io
import math
import re

import pytest
import torch
import torch.nn.functional as F
from jobs import assert_equal, own_batches, spread, weights_of
from kit import IS_THOROUGH, Toy, events, fit
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_nanwatch import GradNormLogger, NumericsLogger

PLACES = 20 if IS_THOROUGH else 7


class Scarce(TorchDispatchMode):
    """A device on which the loggers' double precision runs out of memory, from the ``start``th operator on."""

    def __init__(self, start, length):
        super().__init__()
        self.failing, self.count = range(start, start + length), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        reduces = func.overloadpacket.__name__ in ("linalg_vector_norm", "amax", "cat", "stack", "index_put_", "sqrt")
        if reduces and result.dtype == torch.float64:
            self.count += 1
            if self.count - 1 in self.failing:
                raise torch.OutOfMemoryError("no room for float64")
        return result


class Validating(Toy):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch), sync_dist=True)


class ClipsEarly(Validating):
    def on_after_backward(self):
        nn.utils.clip_grad_value_(self.parameters(), 0.5)


SETUPS = {
    "numerics": (NumericsLogger, Validating, {}),
    "norms": (GradNormLogger, Validating, {"gradient_clip_val": 0.1}),
    "inf": (
        lambda: GradNormLogger(norm_type="inf"),
        ClipsEarly,
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    ),
}


def train(rank, setup, name, *, logs=True):
    callback, model, options = SETUPS[setup]
    return fit(
        model(),
        own_batches(rank, count=4),
        callback(),
        validation=own_batches(rank, count=1),
        logger=logs and TensorBoardLogger(".", name, 0),
        log_every_n_steps=2,
        **spread("ddp"),
        **options,
    )


def points(name):
    logged = events(f"{name}/version_0")
    tags = [tag for tag in logged.Tags()["scalars"] if tag.startswith("nanwatch")]
    return {(tag, event.step): event.value for tag in tags for event in logged.Scalars(tag)}


def failing_everywhere_in_turn(rank, setup, on):
    """For each place, and for all at once: the run's name, its warnings on this rank, and its weights."""
    with Scarce(0, 0) as counting:
        healthy = weights_of(train(rank, setup, "healthy"))
    count = torch.tensor(counting.count)
    torch.distributed.broadcast(count, on)
    runs = []
    for start, length in [*((start, 1) for start in range(0, count, count // PLACES + 1)), (0, 10**6)]:
        with Scarce(start, length if rank == on else 0), contextlib.redirect_stderr(said := io.StringIO()):
            finished = train(rank, setup, name := f"{start}+{length}")
        runs.append((name, re.findall(r"(.*) failed, and the run goes on", said.getvalue()), weights_of(finished)))
    return healthy, runs


@pytest.mark.own_failure
@pytest.mark.parametrize(("setup", "on"), [("numerics", 1), ("numerics", 0), ("norms", 1), ("inf", 0), ("inf", 1)])
def test_wherever_one_rank_fails_the_run_goes_on_and_what_is_logged_is_true(job, setup, on):
    results, truth = job.run(failing_everywhere_in_turn, setup, on), points("healthy")
    assert all(map(math.isfinite, truth.values()))
    for rank, (healthy, runs) in enumerate(results):
        for name, warnings, weights in runs:
            assert bool(warnings) == (rank == on), name
            assert len(warnings) == len(set(warnings)), name
            assert_equal(weights, healthy)
    for name, _, _ in results[0][1]:
        assert points(name).items() <= truth.items(), name
    first = results[0][1][0][0]
    assert {key for key in truth if key[1] == 3} <= points(first).keys()


def with_a_logger_on_rank_0(rank, setup):
    train(rank, setup, "both")
    train(rank, setup, "first", logs=rank == 0)


@pytest.mark.parametrize("setup", SETUPS)
def test_a_logger_on_rank_0_alone_gets_the_numbers_of_all_ranks(job, setup):
    job.run(with_a_logger_on_rank_0, setup)
    assert points("first") == points("both") != {}


def with_a_layer_of_its_own(rank):
    def objective(model, x, y):
        return F.mse_loss(model.body(model.spare(x) if rank == 1 else x), y)

    model = Toy(objective, spare=lambda: nn.Linear(3, 3))
    model._ddp_params_and_buffers_to_ignore = ["spare.weight", "spare.bias"]
    options = {"logger": TensorBoardLogger(".", "own", 0), "log_every_n_steps": 2} | spread("ddp")
    fit(model, own_batches(rank, count=2), GradNormLogger(), NumericsLogger(), **options)
    return None if model.spare.weight.grad is None else model.spare.weight.grad.norm().item()


def test_ranks_may_have_gradients_and_readings_for_different_layers(job):
    zero, one = job.run(with_a_layer_of_its_own)
    logged = points("own")
    assert zero is None
    assert logged["nanwatch.grad_norm/spare.weight", 1] == pytest.approx(one / math.sqrt(2))
    assert logged["nanwatch.activation_max/spare", 1] > 0
