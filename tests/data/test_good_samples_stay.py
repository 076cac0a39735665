"""Filtering takes the bad samples and no others, whatever the dataset, the loader and the loop do."""

import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import Toy, assert_same, is_finite
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback
from records import blank, in_batches, index_batches, missing, run, table
from torch.utils.data import BatchSampler, DataLoader, Dataset, SequentialSampler, TensorDataset

from lightning_nanwatch import LoopWatch, NanWatch, SampleFilter

BAD = (3, 12, 17, 18, 29, 42, 44, 51, 60, 70, 85, 93)


def unit_length(model, x, y):
    return F.mse_loss(model.body(x / x.norm(dim=1, keepdim=True)), y)


def by_hand(samples):
    return tuple(torch.stack(column) for column in zip(*samples, strict=True))


def sizes_of_the_last_epoch():
    sizes = []
    return sizes, LambdaCallback(
        on_train_epoch_start=lambda *_: sizes.clear(),
        on_train_batch_end=lambda trainer, module, output, batch, index: sizes.append(len(batch[0])),
    )


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize("mended", ["data", "code"])
def test_what_was_mended_before_a_resume_is_trained_on_again(spoil, mended):
    def forgiving(model, x, y):
        return F.mse_loss(model.body(F.normalize(x.nan_to_num())), y)

    run(Toy(unit_length), DataLoader(table(BAD, spoil), 8), NanWatch()).save_checkpoint("first.ckpt")
    sizes, counting = sizes_of_the_last_epoch()
    model, data = (Toy(unit_length), table()) if mended == "data" else (Toy(forgiving), table(BAD, spoil))
    run(
        model,
        DataLoader(data, 8),
        samples := SampleFilter(),
        NanWatch(),
        counting,
        ckpt_path="first.ckpt",
        max_epochs=2,
    )
    assert sizes == [8] * 12
    assert samples.records == []


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize("collate_fn", [None, by_hand])
def test_in_a_dataset_that_is_rolled_in_place_the_bad_samples_are_followed(spoil, collate_fn):
    def roll(trainer, module):
        data.tensors = tuple(tensor.roll(5 * bool(trainer.current_epoch), 0) for tensor in data.tensors)

    data, (sizes, counting) = table(BAD, spoil), sizes_of_the_last_epoch()
    callbacks = (samples := SampleFilter()), NanWatch(), LambdaCallback(on_train_epoch_start=roll), counting
    run(Toy(unit_length), DataLoader(data, 8, collate_fn=collate_fn), *callbacks, max_epochs=3)
    assert sum(sizes) == 96 - len(BAD)
    assert samples.records == sorted((index + 10) % 96 for index in BAD)


class OpensLazily(Dataset):
    def __init__(self, data):
        torch.cat(data.tensors, 1).numpy().tofile("rows.bin")
        self.file, self.worker = None, None

    def __len__(self):
        return 96

    def __getitem__(self, index):
        assert self.worker is not None, "worker_init_fn has not run"
        self.file = self.file or open("rows.bin", "rb", buffering=0)  # noqa: SIM115
        self.file.seek(24 * index)
        return torch.frombuffer(bytearray(self.file.read(24)), dtype=torch.float32).split(3)


def name_the_worker(worker):
    torch.utils.data.get_worker_info().dataset.worker = worker


@pytest.mark.parametrize(("spoil", "collate_fn"), [(missing, by_hand), (blank, by_hand), (blank, None)])
def test_with_workers_samples_are_fetched_again_in_a_worker(spoil, collate_fn):
    options = {"collate_fn": collate_fn, "num_workers": 1, "worker_init_fn": name_the_worker}
    loader = DataLoader(data := OpensLazily(table(BAD, spoil)), 8, **options)
    watched = run(Toy(unit_length), loader, samples := SampleFilter())
    assert_same(watched, run(Toy(unit_length), in_batches(table(), index_batches(96, 8, BAD, lost=(0, 1)))))
    assert samples.records == list(BAD)
    assert pickle.loads(pickle.dumps(data)).file is None


def flipped(batch):
    return [tensor.flip(0) for tensor in batch]


def flipped_in_place(batch):
    for tensor in batch:
        tensor.copy_(tensor.flip(0))
    return batch


CHANGES = {
    "flipped": flipped,
    "flipped in place": flipped_in_place,
    "flipped and scaled": lambda batch: [tensor * 2 for tensor in flipped(batch)],
    "cast and shortened": lambda batch: [tensor.double().float().roll(1, 0)[:8] for tensor in batch],
    "mixed": lambda batch: [(tensor + tensor.flip(0)) / 2 for tensor in batch],
}


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("skips_batches", [False, True])
def test_a_loop_that_changes_its_batches_gets_the_right_names_or_none(spoil, change, skips_batches):
    model, loader = Toy(unit_length), DataLoader(table(BAD, spoil), 8)
    with LoopWatch(model, model.configure_optimizers(), dataloader=loader) as watch:
        for index, batch in enumerate(loader):
            if not skips_batches or index % 3:
                watch.step(lambda batch: model.loss(*batch), CHANGES[change](batch))
    named = {record for incident in watch.incidents for record in incident.records}
    met = {index for index in BAD if not skips_batches or index // 8 % 3}
    assert named <= met
    is_recognisable = change != "mixed" and (change != "flipped and scaled" or spoil is missing and not skips_batches)
    assert named == met or not is_recognisable
    assert is_finite(model)


def test_rows_that_a_hook_sorts_in_place_keep_their_names():
    sorting = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: flipped_in_place(batch))
    run(Toy(), DataLoader(table(BAD), 8), sorting, watch := NanWatch())
    assert watch.incidents[0].records == BAD


def through_a_relu(model, x, y):
    scores = (x @ model.weight).relu()
    return F.mse_loss(scores / scores.sum(1, keepdim=True), y)


def of_the_confident(model, x, y):
    scores = x @ model.weight
    return sum(row[row > 0].mean() for row in scores) + F.mse_loss(scores, y)


def log_of_a_prediction(model, x, y):
    return (x @ model.weight + 1).log().mean()


@pytest.mark.parametrize("objective", [through_a_relu, of_the_confident, log_of_a_prediction])
def test_a_sample_on_which_the_model_fails_is_not_called_bad(objective):
    model = Toy(
        objective, lambda weights: torch.optim.SGD(weights, 1e-4), weight=lambda: torch.nn.Parameter(torch.eye(3) / 2)
    )
    run(model, DataLoader(table(), 8), samples := SampleFilter(), watch := NanWatch())
    assert watch.incidents
    assert [record for incident in watch.incidents for record in incident.records] == samples.records == []
    assert not [incident for incident in watch.incidents if "batch[0]" in f"{incident.advice} {incident.cause}"]
    assert not list(Path().rglob("records.csv"))


def test_a_blank_sample_that_stays_zero_through_any_weights_is_bad():
    def objective(model, x, y):
        codes = x @ model.body[0].weight.T
        return (codes / codes.norm(dim=1, keepdim=True)).mean()

    run(Toy(objective), DataLoader(table(BAD, blank), 8), samples := SampleFilter())
    assert samples.records == list(BAD)


class Validated(Toy):
    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.body(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))
        self.log("samples", float(len(batch[0])), reduce_fx="sum")


def validated(objective, data, *callbacks, size=8, **options):
    loader = data if isinstance(data, DataLoader) else DataLoader(data, size)
    return run(Validated(objective), DataLoader(table(count=32), 16), *callbacks, validation=loader, **options)


@pytest.mark.parametrize("spoil", [missing, blank])
def test_validation_keeps_what_the_model_fails_on_beside_a_bad_sample(spoil):
    def objective(model, x, y):
        predicted = model.body(x / x.norm(dim=1, keepdim=True))
        return (predicted[:, 0] * 0 + y[:, 0] - 0.25).log().mean()

    finished = validated(objective, table(BAD[:7], spoil, count=48), watch := NanWatch())
    assert finished.callback_metrics["samples"] == 48 - 7
    assert finished.callback_metrics["val_loss"].isnan()
    assert {record for incident in watch.incidents for record in incident.records} == set(BAD[:7])


def absolute_error(model, x, y):
    return F.l1_loss(x @ model.body[0].weight[:3].T, y)


def squared_error(model, x, y):
    return F.mse_loss(x @ model.body[0].weight[:3].T, y)


@pytest.mark.parametrize("objective", [absolute_error, squared_error])
@pytest.mark.parametrize(("field", "value"), [(0, 1e30), (0, -99999.0), (1, 1e12)])
@pytest.mark.parametrize("size", [1, 8])
def test_validation_leaves_out_a_finite_sample_that_swamps_its_loss(objective, field, value, size):
    bad, options = (5, 20), {"max_epochs": 2}
    data = table(bad, lambda *sample: sample[field][1:2].fill_(value), count=32)
    watched = validated(objective, data, watch := NanWatch(), EarlyStopping("val_loss"), size=size, **options)
    clean = in_batches(table(count=32), list(filter(None, index_batches(32, size, bad))))
    assert_same(watched, validated(objective, clean, **options))
    assert [(incident.records, incident.outcome) for incident in watch.incidents] == [(bad, "filtered")]


@pytest.mark.parametrize("case", ["has no effect", "is the only one that is not zero", "is merely large"])
def test_validation_keeps_a_large_value_that(case):
    x, y = table(count=32).tensors
    y = y * (case != "is the only one that is not zero")
    y[5, 0] = 300 if case == "is merely large" else 1e6
    objective = (
        (lambda model, x, y: absolute_error(model, x, y.clamp(max=1))) if case == "has no effect" else absolute_error
    )
    assert validated(objective, TensorDataset(x, y), watch := NanWatch()).callback_metrics["samples"] == 32
    assert not watch.incidents


@pytest.mark.parametrize(("max_share", "is_filtered"), [(0.125, True), (0.12, False)])
def test_max_share_holds_for_validation(max_share, is_filtered, caplog):
    finished = validated(squared_error, table(BAD), SampleFilter(max_share), NanWatch(), max_epochs=2)
    assert finished.callback_metrics["val_loss"].isfinite() == is_filtered
    assert ("of the validation data is bad" in " ".join(caplog.text.split())) != is_filtered


FULL = {
    "drop_last": lambda data: DataLoader(data, 8, drop_last=True),
    "collate_fn": lambda data: DataLoader(data, 8, drop_last=True, collate_fn=by_hand),
    "batch_sampler": lambda data: DataLoader(data, batch_sampler=BatchSampler(SequentialSampler(data), 8, True)),
    "lists": lambda data: DataLoader(data, None, sampler=BatchSampler(SequentialSampler(data), 8, True)),
}


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize("loader", FULL)
def test_batches_that_are_promised_full_stay_full(spoil, loader):
    def objective(model, x, y):
        return unit_length(model, x.view(2, 4, 3).flatten(0, 1), y)

    def note(trainer, module, output, batch, index):
        if trainer.current_epoch:
            seen.update(map(tuple, batch[1].tolist()))

    seen, data, model = set(), table(BAD, spoil), Validated(objective)
    model.training_step = lambda batch, batch_idx: model.loss(*batch)
    callbacks = (watch := NanWatch()), LambdaCallback(on_train_batch_end=note)
    finished = run(model, FULL[loader](data), *callbacks, validation=FULL[loader](data), max_epochs=2)
    assert seen == {tuple(y.tolist()) for index, (_, y) in enumerate(data) if index not in BAD}
    assert finished.callback_metrics["val_loss"].isfinite()
    assert [(incident.records, incident.outcome) for incident in watch.incidents] == [(BAD, "filtered")] * 2
    assert "drop_last=True" in watch.incidents[0].action


def test_where_a_repeated_sample_would_fail_the_step_is_skipped():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) * torch.pdist(y).log().mean().abs()

    watched = run(Toy(objective), FULL["drop_last"](table(BAD[::2])), watch := NanWatch())
    lost = [index // 8 for index in BAD[::2]]
    assert_same(watched, run(Toy(objective), in_batches(table(), index_batches(96, 8, lost=lost))))
    assert [incident.kind for incident in watch.incidents] == ["bad_data"]
