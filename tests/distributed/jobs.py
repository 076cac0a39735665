"""Run a function in several real processes, which stay up for a whole test module."""

import os
import queue
import socket
import tempfile
import traceback
import warnings

import forks
import lightning.pytorch as pl
import pytest
import quick
import torch
from kit import batches
from lightning.pytorch.plugins.environments import LightningEnvironment

TIMEOUT = 120


class Started(LightningEnvironment):
    """Tells Lightning that the processes are there already."""

    creates_processes_externally = True

    def teardown(self):
        pass


class Job:
    def __init__(self, size):
        self.size, self._processes = size, []

    def run(self, function, *args, **kwargs):
        """Each rank's result. A rank that raises or hangs fails the test, and the next gets new processes."""
        if not self._processes:
            self._start()
        folder, results = os.getcwd(), {}
        for tasks in self._tasks:
            tasks.put((function.__module__.rpartition(".")[2], function.__name__, folder, args, kwargs))
        try:
            while len(results) < self.size:
                rank, error, results[rank] = self._results.get(timeout=TIMEOUT)
                assert error is None, f"rank {rank}:\n{error}"
        except (queue.Empty, AssertionError) as error:
            self.stop()
            pytest.fail(str(error) or f"no answer in {TIMEOUT} s")
        return [torch.load(results[rank], weights_only=False) for rank in range(self.size)]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes = []

    def _start(self):
        context = forks.CONTEXT
        self._tasks, self._results = [context.Queue() for _ in range(self.size)], context.Queue()
        port = free_port()
        for rank, tasks in enumerate(self._tasks):
            self._processes.append(context.Process(target=serve, args=(rank, self.size, port, tasks, self._results)))
            self._processes[-1].start()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def serve(rank, size, port, tasks, results):
    numbers = {"LOCAL_RANK": rank, "RANK": rank, "WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update(
        {name: str(value) for name, value in numbers.items()}, MASTER_ADDR="127.0.0.1", DS_ACCELERATOR="cpu"
    )
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    forks.settle()
    while True:
        module, name, folder, args, kwargs = tasks.get()
        try:
            os.chdir(folder)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                function = getattr(__import__(module), name)
                torch.save(quick.on_a_roomy_stack(function, rank, *args, **kwargs), file)
            results.put((rank, None, file.name))
        except BaseException:
            results.put((rank, traceback.format_exc(), None))


def spread(strategy, plugins=()):
    """Trainer options for this job."""
    size = int(os.environ["WORLD_SIZE"])
    return {"strategy": strategy, "devices": size, "use_distributed_sampler": False, "plugins": [Started(), *plugins]}


def own_batches(rank, spoil=None, *, bad=(4,), on=(1,), count=8, without_bad=False):
    """Different data on each rank. Only the ranks in ``on`` have it spoiled."""
    made = [(x + 0.1 * rank, y) for x, y in batches(count=count)]
    for index in bad if spoil and rank in on else ():
        spoil(*made[index])
    return [batch for index, batch in enumerate(made) if not (without_bad and index in bad)]


def weights_of(finished: pl.Trainer):
    named = finished.lightning_module.named_parameters()
    return {
        name: (each.full_tensor() if hasattr(each, "full_tensor") else each).detach().clone() for name, each in named
    }


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
