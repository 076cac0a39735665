"""Run this folder, and a part of the Trainer tests, on the simulated accelerator: once as CUDA and once as MPS."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import hardware
import pytest
import torch.utils.backend_registration

TESTS = Path(__file__).parents[1]
ALSO = [
    "callbacks/test_grad_norm_logger.py::test_how_often_clipping_bites",
    "callbacks/test_grad_norm_logger.py::test_the_loss_scale_is_logged_and_overflowed_steps_are_left_out",
    "diagnosis/test_causes.py::test_the_report_gives_ranges_path_samples_and_wider_dtypes",
    "diagnosis/test_causes.py::test_true_half_is_tried_wider_without_casting_the_parameters",
    "remedies/test_redraw.py::test_no_update_is_lost_to_a_timestep_even_if_every_batch_draws_it",
]
"""Trainer tests whose own models mix no devices."""
MAY_SKIP = (
    "needs NANWATCH_DEVICE=cuda",
    "this run is on a device already",
    "torch's scaler uses float64 on any device that is not named mps",
)
"""What the simulator cannot stand in for. A skip for another reason is a failure."""


@pytest.mark.timeout(600)
@pytest.mark.skipif(hardware.CHOICE != "cpu", reason="this run is on a device already")
@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no backends in Python",
)
def test_the_simulated_device_passes():
    paths = [str(TESTS / each) for each in ("device", *ALSO)]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths]
    command.append("--junitxml=results.xml")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(command, env=environment | {"NANWATCH_DEVICE": "simulated"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]
    tests = list(ElementTree.parse("results.xml").iter("testcase"))
    skips = Counter(skip.get("message") for test in tests for skip in test.iter("skipped"))
    assert set(skips) <= set(MAY_SKIP)
    assert skips.total() < len(tests) / 4, skips
