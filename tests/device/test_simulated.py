"""Run this folder, and a part of the Trainer tests, on the simulated accelerator: once as CUDA and once as MPS."""

import os
import subprocess
import sys
from pathlib import Path

import hardware
import pytest
import torch.utils.backend_registration

TESTS = Path(__file__).parents[1]
ALSO = [
    "callbacks/test_grad_norm_logger.py::test_how_often_clipping_bites",
    "callbacks/test_grad_norm_logger.py::test_the_loss_scale_is_logged_and_overflowed_steps_are_left_out",
    "diagnosis/test_causes.py::test_the_report_gives_ranges_path_samples_and_wider_dtypes",
    "diagnosis/test_causes.py::test_true_half_is_tried_wider_without_casting_the_parameters",
]
"""Trainer tests whose own models mix no devices."""


@pytest.mark.timeout(600)
@pytest.mark.skipif(hardware.CHOICE != "cpu", reason="this run is on a device already")
@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no backends in Python",
)
def test_the_simulated_device_passes():
    paths = [str(TESTS / each) for each in ("device", *ALSO)]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    run = subprocess.run(command, env=environment | {"NANWATCH_DEVICE": "simulated"}, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-8000:] + run.stderr[-2000:]
