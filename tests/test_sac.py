"""Reinforcement learning with three optimizers. It takes minutes, so it runs with the real models."""

import runpy
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.download, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def sac():
    return runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "sac.py"))


def test_a_healthy_run_is_bit_identical(sac):
    bare, _ = sac["train"](700, 0, is_watched=False)
    watched, watch = sac["train"](700, 0, is_watched=True)
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)
    assert watch.summary.status == "healthy"


def test_with_nan_rewards_it_learns_as_its_clean_run_does(sac):
    with pytest.raises(ValueError, match="nan"):
        sac["train"](700, 0.01, is_watched=False)
    clean = sac["mean_return"](sac["train"](4000, 0, is_watched=False)[0])
    actor, watch = sac["train"](4000, 0.01, is_watched=True)
    rescued = sac["mean_return"](actor)
    print(f"mean return: clean {clean:.0f}, with 1% NaN rewards {rescued:.0f}")
    assert clean > -300
    assert rescued > clean - 50
    assert [(incident.tensor, incident.outcome) for incident in watch.incidents] == [('batch["reward"]', "filtered")]
    assert watch.summary.status == "rescued"
