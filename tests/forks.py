"""New processes that need not import torch and Lightning, as that takes longer than most tests."""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile

import quick
import swallowed

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["lightning_nanwatch", "torch._dynamo", "pytest", "tensorboard.backend.event_processing.event_accumulator"]
)
_ENVIRONMENT = dict(os.environ)
"""From before any test, as Lightning leaves ranks and ports in it."""


def settle():
    """To be called first in a new process."""
    quick.read_entry_points_once()
    gc.freeze()  # a collection would also copy the pages that are shared with the fork server


def run(script, *arguments, env=None, merge=False):
    """Like ``python script``, but not for tests of imports or of the interpreter's exit.

    ``env`` is added to the environment. With ``merge``, stderr goes to stdout.
    """
    command = [os.path.abspath(script), *map(str, arguments)]
    environment = _ENVIRONMENT | {name: os.environ[name] for name in ("PYTHONPATH", swallowed.VARIABLE)} | (env or {})
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        streams = {1: out.name, 2: out.name if merge else err.name}
        process = CONTEXT.Process(target=_main, args=(command, environment, streams))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, process.exitcode, out.read().decode(), err.read().decode())


def _main(command, environment, streams):
    settle()
    for number, path in streams.items():
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), number)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = command
    sys.path.insert(0, os.path.dirname(command[0]))
    quick.on_a_roomy_stack(runpy.run_path, command[0], run_name="__main__")
