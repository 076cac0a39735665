"""A step's batches are copied within a limit, and are let go when it ends."""

import gc
import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import BAD, NAN, Toy, assert_same, batches, fit, put

from lightning_nanwatch import NanWatch
from lightning_nanwatch.base.rng import HostRngCache, RngState
from lightning_nanwatch.state.recorded_batch import MOST_BYTES, BatchCopier, RecordedBatch


class WithExtras(Toy):
    def training_step(self, batch, batch_idx):
        return self.loss(*batch[:2])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch[:2]))


def through_log(model, x, y):
    return F.mse_loss(model.body(x), y.log())


@pytest.mark.parametrize(
    "large",
    [
        torch.ones(1, 1000).expand(10**6, -1),
        torch.ones(30_000).unfold(0, 15_000, 1),
        np.broadcast_to(np.ones(9), (10**8, 9)),
    ],
    ids=["expanded", "windows", "broadcast array"],
)
def test_what_shows_more_than_it_stores_is_copied_as_it_is_stored(large):
    copy = BatchCopier().copy({"mask": large}, MOST_BYTES)
    for made in (copy.batch["mask"], copy.fresh()["mask"]):
        assert made is not large and made.shape == large.shape
        assert (made.base.nbytes if isinstance(made, np.ndarray) else made.untyped_storage().nbytes()) <= 120_000


def test_what_every_batch_shares_is_copied_once_and_a_refilled_buffer_each_time():
    copier, graph, buffer = BatchCopier(), torch.ones(100_000), torch.ones(50_000)
    sizes = [copier.copy((graph, buffer.add_(1)), MOST_BYTES).copied_bytes for _ in range(3)]
    assert sizes == [600_000, 200_000, 200_000]


def test_a_step_that_changes_what_every_batch_shares_is_not_replayed_on_the_changed_values():
    class Changes(WithExtras):
        def training_step(self, batch, batch_idx):
            if batch_idx == BAD:
                batch[2].neg_()
            return super().training_step(batch, batch_idx)

    shared = torch.ones(100_000)
    fit(Changes(through_log), [(*batch, shared) for batch in batches(put(-1.0, into="y"))], watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.phase, incident.outcome) == (
        "unknown",
        "skipped",
    ) and "changed a part of its batch" in incident.cause


class Heavy(torch.utils.data.Dataset):
    """Each batch has 100 MB of its own, which the system hands out only when they are written."""

    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return *self.data[index], torch.empty(100 * 10**6, dtype=torch.uint8)


def test_beyond_256_mib_a_step_is_checked_and_skipped_but_not_replayed():
    data = batches(put(-1.0, into="y"), bad=[0], count=5)
    rescued = fit(WithExtras(through_log), Heavy(data), watch := NanWatch(), accumulate_grad_batches=4)
    (incident,) = watch.incidents
    assert (incident.phase, incident.outcome) == ("unknown", "skipped") and "256 MiB" in incident.cause
    assert_same(rescued, fit(Toy(through_log), data[4:], accumulate_grad_batches=4))


@pytest.mark.parametrize("spoil", [None, put(NAN)], ids=["healthy", "with faults"])
def test_no_recorded_batch_and_no_copy_outlives_its_step(spoil):
    alive = []

    class Marked:
        def __init__(self):
            self.values = torch.ones(2)

    class Counting(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx in (4, 6):  # the first step is kept until the second has shown that it was no spike
                self.on_validation_end()

        def on_validation_end(self, *args):
            gc.collect()
            kinds = [type(obj) for obj in gc.get_objects()]
            alive.append((kinds.count(RecordedBatch) - before, kinds.count(Marked) - len(data)))

    data = [(*batch, Marked()) for batch in batches(spoil)]
    gc.collect()
    before = sum(type(obj) is RecordedBatch for obj in gc.get_objects())
    fit(WithExtras(), data, NanWatch(), Counting(), validation=data, accumulate_grad_batches=2)
    assert alive == [(0, 0)] * 3


def test_each_recorded_batch_has_the_random_state_of_its_own_moment():
    """One that has not changed is not copied again. A cached normal number changes it without a new draw."""
    host = HostRngCache()
    draws = [random.random, np.random.rand, *[np.random.randn] * 2, *[lambda: random.gauss(0, 1)] * 2, lambda: None]
    for draw in [*draws, lambda: np.random.seed(3), lambda: random.seed(3)]:
        draw()
        kept = RngState(host=host)
        expected = [draw() for draw in draws]
        kept.restore()
        assert [draw() for draw in draws] == expected
        kept.restore()
