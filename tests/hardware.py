"""Where the tests' Trainers run: ``NANWATCH_DEVICE`` is ``cpu`` (the default), ``cuda``, ``mps`` or ``simulated``."""

import os

import lightning.pytorch as pl
import pytest
import torch

CHOICE = os.environ.get("NANWATCH_DEVICE", "cpu")
IS_SIMULATED = CHOICE == "simulated"
if IS_SIMULATED:
    import simulator

TYPE = simulator.NAME if IS_SIMULATED else CHOICE

needs_a_device = pytest.mark.skipif(CHOICE == "cpu", reason="needs NANWATCH_DEVICE")
needs_the_simulator = pytest.mark.skipif(not IS_SIMULATED, reason="needs NANWATCH_DEVICE=simulated")
needs_cuda = pytest.mark.skipif(CHOICE != "cuda", reason="needs NANWATCH_DEVICE=cuda")


class _AnyDevice(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    if IS_SIMULATED:
        return {"accelerator": _AnyDevice(), "strategy": pl.strategies.SingleDeviceStrategy(torch.device(TYPE, 0))}
    return {"accelerator": CHOICE} | ({} if CHOICE == "cpu" else {"devices": 1})
