"""One rank's step fails, and all take it again under the same change."""

import pytest
import torch
from jobs import assert_equal, own_batches, spread
from kit import NAN, fit, fp16, put
from retries import Counted, HookCounts, assert_same_outcome, bright, cleaning, outcome_of, widening, without_nan


def run(data, *callbacks, plugins=(), **options):
    options |= spread("ddp", plugins) | {"accumulate_grad_batches": 3}
    return outcome_of(fit(Counted(), data, *callbacks, HookCounts(), **options))


def wider(rank, bad):
    data = own_batches(rank, bright, bad=[bad], count=9)
    return run(data, widening(torch.float32), **fp16()), run(data)


def with_other_batches(rank, bad):
    data = own_batches(rank, put(NAN), bad=[bad], count=9)
    return run(data, cleaning(), **fp16()), run(list(map(without_nan, data)), **fp16())


@pytest.mark.parametrize(("change", "bad"), [(wider, 0), (wider, 2), (with_other_batches, 3), (with_other_batches, 5)])
def test_an_accumulation_that_is_retried_is_that_of_a_run_with_the_change_from_the_start(job, change, bad):
    ranks = job.run(change, bad)
    for retried, expected in ranks:
        assert_same_outcome(retried, expected)
    assert_equal(*(retried[0]["model"]["body.0.weight"] for retried, _ in ranks))
