import logging

import hardware
import pytest
import torch
from jobs import Job

collect_ignore = ["simulator.py"]  # importing it registers a device for the whole process


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _our_own_work_never_fails(request, caplog):
    """The product turns its own errors into warnings, which would hide them from every other test."""
    yield
    if not request.node.get_closest_marker("own_failure"):
        messages = [record.getMessage() for record in caplog.get_records("call")]
        assert not [text for text in messages if "failed, and the run goes on" in text or "diagnosis itself" in text]


@pytest.fixture(scope="module")
def job():
    yield (two := Job(2))
    two.stop()


def pytest_generate_tests(metafunc):
    if hardware.IS_SIMULATED:
        kinds = ["cuda"] if metafunc.definition.get_closest_marker("as_cuda_only") else ["cuda", "mps"]
        metafunc.parametrize("_on_a_new_card", kinds, indirect=True)


@pytest.fixture(autouse=True)
def _on_a_new_card(request):
    if hardware.IS_SIMULATED:
        hardware.simulator.card.as_new(getattr(request, "param", "cuda"))
