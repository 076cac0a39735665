"""The check in ``conftest.py`` hears the product's own failures, in its present words and from any process."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import swallowed
from kit import NAN, Toy, batches, fit, put

from lightning_nanwatch import NanDetector, NanWatch

WARN = "import logging; logging.getLogger('lightning_nanwatch').warning('the diagnosis itself failed')"


def fail_to_save():
    Path("file").touch()
    fit(Toy(), batches(put(NAN)), NanWatch(), NanDetector(dirpath="file/below"))


def fail_on_rank_1(rank):
    if rank == 1:
        with mock.patch.dict(os.environ, clear=True):  # a run of its own
            fail_to_save()


def test_a_failure_in_this_process_is_heard():
    fail_to_save()
    (message,) = swallowed.take()
    assert "saving an incident failed" in message


def test_a_failure_on_one_rank_of_a_job_is_heard(job):
    job.run(fail_on_rank_1)
    (message,) = swallowed.take()
    assert "saving an incident failed" in message


@pytest.mark.parametrize("environment", [None, {}, {"PYTHONPATH": "."}], ids=["inherited", "empty", "own path"])
def test_a_failure_in_a_subprocess_is_heard(environment):
    subprocess.run([sys.executable, "-c", WARN], env=environment, check=True)
    assert len(swallowed.take()) == 1


@pytest.mark.parametrize("phrase", swallowed.PHRASES)
def test_the_product_still_uses_the_words_that_are_listened_for(phrase):
    sources = (Path(__file__).parents[1] / "lightning_nanwatch").rglob("*.py")
    assert any(phrase in source.read_text() for source in sources)
