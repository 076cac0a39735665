import functools
import logging
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import hardware
import pytest
import quick
import swallowed
import torch
from jobs import Job

collect_ignore = ["simulator.py", "startup"]  # importing them changes the whole process

TESTS = Path(__file__).parent
LONGEST = ["test_simulated.py", "test_filtering.py", "test_failing_monitors.py", "test_ddp_and_fsdp2.py"]
"""Files that take long for their number of tests. One that started last would leave the other cores idle."""


def pytest_configure(config):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes to come
    config.option.loadscopereorder = False  # or xdist would undo the order below
    quick.collect_less()
    quick.read_entry_points_once()


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        counts = Counter(item.path for item in items)
        items.sort(key=lambda item: (item.path.name not in LONGEST, -counts[item.path], item.path))


def pytest_runtest_setup(item):
    item.runtest = functools.partial(quick.on_a_roomy_stack, item.runtest)


@pytest.fixture(scope="module", autouse=True)
def _with_a_small_heap():
    quick.freeze_survivors()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # as seed_everything has left them
        os.environ.pop(name, None)
    torch.set_num_threads(1)
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(scope="session", autouse=True)
def _listen_in_every_process():
    """They all import the package beside these tests too, whichever copy is installed."""
    run, ours = subprocess.run, [str(TESTS / "startup"), str(TESTS.parent)]

    def listening(environment):
        path = os.pathsep.join(filter(None, [*ours, environment.get("PYTHONPATH")]))
        return {"PYTHONPATH": path, swallowed.VARIABLE: file.name}

    def run_listening(*args, env=None, **kwargs):
        return run(*args, env=None if env is None else {**env, **listening(env)}, **kwargs)

    with tempfile.NamedTemporaryFile() as file, pytest.MonkeyPatch.context() as patch:
        for name, value in listening(os.environ).items():
            patch.setenv(name, value)
        patch.setattr(subprocess, "run", run_listening)
        swallowed.collect()
        yield


@pytest.fixture(autouse=True)
def _our_own_work_never_fails(request):
    """The product turns its own errors into warnings, which would hide them from every other test."""
    yield
    messages = swallowed.take()
    if messages and not request.node.get_closest_marker("own_failure"):
        pytest.fail("\n".join(["the product swallowed an error of its own:", *messages]), pytrace=False)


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


@pytest.fixture(autouse=True)
def distributions_validate():
    """torch.compile turns that off for the whole process, and so for the tests that follow."""
    torch.distributions.Distribution.set_default_validate_args(True)
