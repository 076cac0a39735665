"""Real loaders under a real Trainer. Every sample holds its own index, so a wrong name shows."""

import copy
import gc
import multiprocessing
import pickle
import random
from collections import namedtuple

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from kit import INF, NAN, seed, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.batch_samples import NonFiniteField
from lightning_nanwatch.data.fetching import BatchIndices
from lightning_nanwatch.data.sample_id import SampleId, SourceIndex
from lightning_nanwatch.integrations.lightning.loaders import Loaders, transfer


class Records(Dataset):
    """Record i is 3 columns wide. If ``ragged``, it has 1 to 3 rows. The records in ``bad`` have a NaN in column 1."""

    def __init__(self, size=12, *, bad=(), ragged=False, noisy=False):
        self.size, self.bad, self.ragged, self.noisy = size, bad, ragged, noisy

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = torch.full((1 + index % 3, 3) if self.ragged else (3,), float(index))
        if self.noisy:
            x += torch.rand(()) + random.random() + np.random.rand()
        if index in self.bad:
            x[..., 1] = NAN
        return {"x": x, "index": index, "name": f"r{index}"}


class Stream(IterableDataset):
    def __init__(self, **options):
        self.records = Records(**options)

    def __iter__(self):
        return (self.records[index] for index in range(len(self.records)))


class Idle(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * torch.rand(())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Evaluating(Idle):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        pass

    test_step = predict_step = validation_step


Seen = namedtuple("Seen", "batch contents stage")


class Watch(pl.Callback):
    """Keeps each batch with its contents. ``on_batch(watch, batch, contents)`` runs as a training batch starts."""

    def __init__(self, on_batch=None, *, hook="setup", **options):
        self.on_batch, self.hook, self.options, self.seen = on_batch, hook, options, []

    def setup(self, trainer, module, stage):
        self.patches = Patches()
        if self.hook == "setup":
            self.loaders = Loaders(trainer, self.patches, **self.options)

    def on_fit_start(self, trainer, module):
        if self.hook == "on_fit_start":
            self.loaders = Loaders(trainer, self.patches, **self.options)

    def teardown(self, trainer, module, stage):
        self.patches.close()

    def look(self, batch, stage, dataloader_idx=0):
        self.seen.append(Seen(batch, self.loaders.samples(batch, stage, dataloader_idx), stage))

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.look(batch, "train")
        if self.on_batch:
            self.on_batch(self, batch, self.seen[-1].contents)

    def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self.look(batch, "validation", dataloader_idx)

    def on_test_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self.look(batch, "test", dataloader_idx)

    def on_predict_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
        self.look(batch, "predict", dataloader_idx)


def watched(loader, watch=None, *, module=None, validation=None, ckpt_path=None, **options):
    watch = watch or Watch()
    seed()
    trainer(watch, **options).fit(module or Idle(), loader, validation, ckpt_path=ckpt_path)
    return watch.seen


def first(loader, *, module=None, **options):
    return watched(loader, Watch(**options), module=module, limit_train_batches=1)[0][:2]


def values(contents):
    return [record.value for record in contents.ids()]


def assert_named(seen):
    assert seen
    assert [values(contents) for _, contents, _ in seen] == [batch["index"].tolist() for batch, _, _ in seen]


def assert_same_batch(one, other):
    assert type(one) is type(other) and one.keys() == other.keys()
    for key in one:
        if key == "name":
            assert one[key] == other[key]
        else:
            torch.testing.assert_close(one[key], other[key], rtol=0, atol=0, equal_nan=True)


def randomness():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def arranged(arrange):
    def collate(records):
        labels = default_collate([{"index": item["index"], "name": item["name"]} for item in records])
        return {"x": arrange([item["x"] for item in records]), **labels}

    return collate


joined, time_first = arranged(torch.cat), arranged(pad_sequence)
padded = arranged(lambda xs: pad_sequence(xs, batch_first=True))


def longest_first(records):
    return padded(sorted(records, key=lambda record: -len(record["x"])))


class Batched(Records):
    """As scvi-tools has it: the dataset is indexed with a list."""

    def __getitem__(self, indices):
        return default_collate([Records.__getitem__(self, index) for index in indices])


class Bulk(Records):
    def __getitem__(self, index):
        raise NotImplementedError

    def __getitems__(self, indices):
        return [Records.__getitem__(self, index) for index in indices]


class NoLength:
    """Lightning fetches one batch ahead from a loader without a length."""

    def __iter__(self):
        return iter(torch.randperm(12).view(3, 4))


class Resumable(DataLoader):
    done = 0

    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            if number >= self.done:
                self.done = (number + 1) % len(self)
                yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


LOADERS = {
    "shuffled": lambda: DataLoader(Records(noisy=True), 5, shuffle=True),
    "weighted": lambda: DataLoader(Records(), 4, sampler=WeightedRandomSampler(range(12), 16)),
    "workers": lambda: DataLoader(Records(noisy=True), 2, shuffle=True, num_workers=2),
    "persistent": lambda: DataLoader(Records(), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "lists": lambda: DataLoader(Batched(), None, sampler=BatchSampler(RandomSampler(range(12)), 4, False)),
    "no length": lambda: DataLoader(Records(), batch_sampler=NoLength()),
    "generator": lambda: Resumable(Records(), 3, shuffle=True, num_workers=1),
}


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_samples_are_named_and_the_run_is_the_same(make, limit):
    class Bare(pl.Callback):
        seen = []

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.seen.append(batch)

    bare, after_bare = watched(make(), Bare(), max_epochs=2, limit_train_batches=limit), randomness()
    seen = watched(make(), max_epochs=2, limit_train_batches=limit)
    assert randomness() == after_bare
    assert_named(seen)
    for one, other in zip(bare, seen, strict=True):
        assert_same_batch(one, other.batch)


def test_batches_that_workers_deliver_out_of_order_are_named():
    assert_named(watched(DataLoader(Records(60), 2, num_workers=2, in_order=False)))


def test_the_index_underneath_is_given():
    dataset = Subset(ConcatDataset([Records(3), Subset(Records(), np.array([9, 7]))]), [4, 1])
    _, contents = first(DataLoader(dataset, 2))
    assert [record.underneath for record in contents.ids()] == [
        SourceIndex("Records (part 1)", 7),
        SourceIndex("Records (part 0)", 1),
    ]
    assert contents.ids() == [SampleId(None, 0), SampleId(None, 1)]


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
def test_positions_run_over_all_loaders(mode):
    loaders = {"a": DataLoader(Records(), 3, shuffle=True), "b": [DataLoader(Records(4), 2, shuffle=True)]}
    for batch, contents, _ in watched(CombinedLoader(loaders, mode), max_epochs=2):
        shares = {"a": batch["a"], "b/0": batch["b"][0]}
        expected = [SampleId(name, i) for name, share in shares.items() if share for i in share["index"].tolist()]
        assert contents.ids() == expected and contents.size == len(expected)


def test_a_sample_is_taken_from_the_loader_that_gave_it():
    ragged = Records(bad=[1], ragged=True)
    batch, contents = first([DataLoader(Records(noisy=True), 2), DataLoader(ragged, 3, collate_fn=joined)])
    assert contents.non_finite(batch) == {3: (NonFiniteField('batch[1]["x"]', (1,)),)}
    (candidate,) = contents.without(batch, [3])
    assert candidate.batch[0] is batch[0]
    assert_same_batch(candidate.batch[1], joined([ragged[0], ragged[2]]))
    assert contents.less([0, 3]).ids() == [SampleId(0, 1), SampleId(1, 0), SampleId(1, 2)]
    assert not list(contents.without(batch, [0, 1]))


def test_evaluation_is_named():
    loaders, watch = [DataLoader(Records(6), 3), DataLoader(Records(4), 4)], Watch()
    options = {"val_check_interval": 2, "num_sanity_val_steps": 1}
    assert_named(watched(DataLoader(Records(), 3), watch, module=Evaluating(), validation=loaders, **options))
    trainer(watch).test(Evaluating(), loaders, verbose=False)
    trainer(watch).predict(Evaluating(), loaders)
    assert_named(watch.seen)
    assert {stage for _, _, stage in watch.seen} == {"train", "validation", "test", "predict"}


def test_loaders_may_be_reloaded():
    class Reloading(Idle):
        def train_dataloader(self):
            return DataLoader(Records(4 + self.current_epoch), 2, shuffle=True)

    seen = watched(None, module=Reloading(), max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert_named(seen)
    assert len(seen) == 2 + 3 + 3


def test_a_stateful_loader_resumes_in_mid_epoch():
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(saver, Watch(), enable_checkpointing=True).fit(Idle(), Resumable(Records(), 2))
    seen = watched(Resumable(Records(), 2), ckpt_path="step=2.ckpt")
    assert_named(seen)
    assert values(seen[0].contents) == [4, 5]


@pytest.mark.parametrize(
    ("hook", "workers", "unknown"), [("setup", 1, 0), ("on_fit_start", 0, 0), ("on_fit_start", 1, 2)]
)
def test_the_loader_may_be_started_early(hook, workers, unknown):
    class Planning(Idle):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    loader = DataLoader(Records(), 3, shuffle=True, num_workers=workers)
    seen = watched(loader, Watch(hook=hook), module=Planning(), max_epochs=2)
    assert all("before it was watched" in contents.why_unknown for _, contents, _ in seen[:unknown])
    assert_named(seen[unknown:])


def test_the_loader_stays_clean_and_its_workers_end():
    def check(watch, batch, contents):
        assert vars(loader) == before
        assert b"nanwatch" not in pickle.dumps(combined)
        assert sum(len(batch["x"]) for batch in copy.copy(loader)) == 12
        assert contents.reproducible(batch, contents.named(batch, [1])) == [1]  # which takes a further worker

    children = set(multiprocessing.active_children())
    loader = DataLoader(Records(), 4, num_workers=1)
    combined, before = CombinedLoader([loader]), dict(vars(loader))
    gc.disable()
    try:
        watched(combined, Watch(check), max_epochs=2, limit_train_batches=1)
        assert set(multiprocessing.active_children()) <= children
    finally:
        gc.enable()
    assert vars(loader) == before and combined.flattened == [loader]


def test_a_stacked_batch_is_sliced_and_keeps_its_augmentations():
    batch, contents = first(DataLoader(Records(bad=[2], noisy=True), 3))
    assert contents.non_finite(batch) == {2: (NonFiniteField('batch["x"]', (1,)),)}
    assert contents.non_finite(batch, fields=[]) == {}
    (candidate,) = contents.without(batch, [2])
    assert not candidate.collated_anew
    assert_same_batch(candidate.batch, {key: value[:2] for key, value in batch.items()})


@pytest.mark.parametrize("collate", [joined, padded, time_first, longest_first])
@pytest.mark.parametrize("kind", [Records, Bulk])
def test_any_other_batch_is_collated_anew(kind, collate):
    records = Records(bad=[2], ragged=True)
    batch, contents = first(DataLoader(kind(bad=[2], ragged=True), 4, collate_fn=collate))
    assert contents.non_finite(batch) == {2: (NonFiniteField('batch["x"]', (1,)),)}
    (candidate,) = contents.without(batch, [2])
    assert candidate.collated_anew
    assert_same_batch(candidate.batch, collate([records[0], records[1], records[3]]))
    (smaller,) = contents.less([2]).without(candidate.batch, [0])
    assert_same_batch(smaller.batch, collate([records[1], records[3]]))


def test_the_bad_sample_of_a_packed_sequence_is_found():
    collate = arranged(lambda xs: pack_sequence(xs, enforce_sorted=False))
    batch, contents = first(DataLoader(Records(bad=[1], ragged=True), 3, collate_fn=collate))
    assert list(contents.non_finite(batch)) == [1]


def test_fetching_again_leaves_the_random_state_alone():
    batch, contents = first(DataLoader(Batched(bad=[5], noisy=True), None, sampler=[[4, 5, 6]]))
    before = randomness()
    assert list(contents.non_finite(batch)) == [1]
    (candidate,) = contents.without(batch, [1])
    assert candidate.batch["index"].tolist() == [4, 6] and randomness() == before


def test_own_ids_stay_with_their_samples_when_the_collate_fn_sorts():
    records = Records(bad=[2], ragged=True)
    batch, contents = first(DataLoader(records, 4, collate_fn=longest_first), id_key="name")
    assert values(contents) == ["r2", "r1", "r0", "r3"]
    assert list(contents.non_finite(batch)) == [0]
    (candidate,) = contents.without(batch, [0])
    assert candidate.batch["name"] == values(contents.less([0])) == ["r1", "r0", "r3"]


def test_a_batch_that_hooks_have_changed_is_collated_and_transferred_again():
    class Flipping(Idle):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            batch["a"] = {"x": batch["a"]["x"].flip(0) + 0 * torch.rand(())}
            return batch

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch | {"b": batch["b"]["x"] * 2}

    def check(watch, batch, contents):
        assert list(contents.non_finite(batch)) == [0]
        (candidate,), before = contents.without(batch, [0]), randomness()
        moved = transfer(watch.loaders._trainer, candidate.batch)
        assert candidate.collated_anew and randomness() == before
        assert moved["a"]["x"][:, 0].tolist() == [2, 1] and moved["b"][:, 0].tolist() == [0, 2]
        assert moved["b"].dtype == torch.float64

    loaders = {"a": DataLoader(Records(3, bad=[0]), 3), "b": DataLoader(Records(2), 2)}
    assert watched(loaders, Watch(check), module=Flipping(), precision="64-true")


def test_a_stream_without_ids_can_still_be_sliced():
    seen = watched(DataLoader(Stream(size=7, bad=[1]), 4))
    assert [contents.size for _, contents, _ in seen] == [4, 3]
    batch, contents, _ = seen[0]
    assert contents.ids() is None and "iterable" in contents.why_unknown and "id_key" in contents.why_unknown
    assert list(contents.non_finite(batch)) == [1]
    assert [candidate.batch["name"] for candidate in contents.without(batch, [1])] == [["r0", "r2", "r3"]]


def test_a_stream_is_sliced_along_the_axis_that_has_its_length():
    batch, contents = first(DataLoader(Stream(bad=[3], ragged=True), 4, collate_fn=time_first), id_key="index")
    assert values(contents) == [0, 1, 2, 3] and list(contents.non_finite(batch)) == [3]
    (candidate,) = contents.without(batch, [3])
    assert torch.equal(candidate.batch["x"], batch["x"][:, :3])


def test_if_either_axis_could_hold_the_samples_both_are_offered_and_none_is_named():
    batch, contents = first(DataLoader(Stream(bad=[1], ragged=True), 3, collate_fn=time_first), id_key="index")
    assert contents.non_finite(batch) == {}
    assert [candidate.batch["x"].shape[:2] for candidate in contents.without(batch, [1])] == [(2, 3), (3, 2)]


def test_a_joined_stream_is_not_sliced():
    batch, contents = first(DataLoader(Stream(bad=[1], ragged=True), 4, collate_fn=joined), id_key="index")
    assert contents.non_finite(batch) == {} and not list(contents.without(batch, [1]))


class Copying(DataLoader):
    def __iter__(self):
        return (dict(batch) for batch in super().__iter__())


@pytest.mark.parametrize(
    ("loader", "id_key", "words"),
    [
        (DataLoader([torch.full((2, 3), INF)], None), None, "batch_size=None"),
        (Copying(Records(), 2), None, "Copying doesn't hand on"),
        (range(3), None, "not a DataLoader"),
        (DataLoader(Records(), 2), "uid", "no field 'uid'"),
        (DataLoader(Records(), 2), "x", "one integer or string"),
        (DataLoader({(0, 1): 1.0}, sampler=[(0, 1)]), None, "neither integers nor strings"),
    ],
)
def test_unknown_samples_come_with_a_reason(loader, id_key, words):
    batch, contents = first(loader, id_key=id_key)
    assert contents.ids() is None and words in contents.why_unknown and "id_key" in contents.why_unknown
    assert list(contents.non_finite(batch)) == ([0, 1] if words == "batch_size=None" else [])


def test_a_step_that_fetches_for_itself_has_unknown_samples():
    class Fetching(Idle):
        def training_step(self, dataloader_iter):
            return self.weight * next(dataloader_iter)[0]["x"].sum()

    _, contents = first(DataLoader(Records(), 2), module=Fetching())
    assert contents.size is None and "dataloader_iter" in contents.why_unknown


def test_a_dataset_that_fails_the_second_time_costs_only_the_answer():
    records = Records(bad=[1], ragged=True)
    batch, contents = first(DataLoader(records, 3, collate_fn=joined))
    del records.bad
    assert contents.non_finite(batch) == {} and not list(contents.without(batch, [1]))


def test_a_failure_while_observing_does_not_end_the_fit(monkeypatch):
    monkeypatch.setattr(BatchIndices, "of", None)
    seen = watched(DataLoader(Records(), 4))
    assert len(seen) == 3 and all("TypeError" in contents.why_unknown for _, contents, _ in seen)


def test_a_new_precision_plugin_changes_nothing():
    def swap(watch, batch, contents):
        module.trainer.strategy.precision_plugin = pl.plugins.HalfPrecision("bf16-true")

    module = Idle()
    assert_named(watched(DataLoader(Records(), 4, shuffle=True), Watch(swap), module=module))
