"""Python's and NumPy's random states are not copied for every step of a run that has not drawn from them."""

import random

import numpy as np
import pytest
import torch.nn.functional as F
from kit import Toy, batches, fit, seed

from lightning_nanwatch import NanDetector, StepSkipper
from lightning_nanwatch.base.rng import HostRngCache, RngState

GENERATORS = pytest.mark.parametrize("draw", [random.random, np.random.rand], ids=["python", "numpy"])


def run(draw, *, draws_at, fails_at):
    """The numbers that each step drew, in the step and its first replay, and the incidents."""
    drawn = {step: [] for step in draws_at}

    def objective(model, x, y):
        if model.global_step in drawn:
            drawn[model.global_step].append(draw())
        if model.global_step in fails_at:
            y = (y - 100).log()
        return F.mse_loss(model.body(x), y)

    fit(Toy(objective), batches(count=60), detector := NanDetector(), StepSkipper())
    return {step: set(numbers[:2]) for step, numbers in drawn.items()}, detector.incidents


@GENERATORS
@pytest.mark.parametrize("draws_at", [range(60), [3, 50], [50]], ids=["always", "also early", "for the first time"])
def test_a_step_is_replayed_with_its_own_draws(draw, draws_at):
    drawn, (incident,) = run(draw, draws_at=draws_at, fails_at=[50])
    assert len(drawn[50]) == 1
    assert incident.op == "log"


@GENERATORS
def test_a_replay_with_other_draws_is_not_believed_and_the_next_one_is_exact(draw):
    drawn, (first, second) = run(draw, draws_at=[40, 50, 55], fails_at=[50, 55])
    assert first.kind == "unknown"
    assert "drew from random or numpy.random" in first.cause
    assert len(drawn[55]) == 1
    assert second.op == "log"


@GENERATORS
def test_earlier_draws_cost_a_step_that_draws_nothing_no_diagnosis_and_are_not_repeated(draw):
    drawn, (incident,) = run(draw, draws_at=[40, 55], fails_at=[50])
    assert incident.op == "log"
    seed()
    assert [drawn[40], drawn[55]] == [{draw()}, {draw()}]


def test_the_states_of_a_run_that_never_draws_are_shared():
    cache = HostRngCache()
    states = [RngState(host=cache).states()["python"] for _ in range(300)]
    assert len(set(map(id, states[32:]))) == 1
