import csv
import logging
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, fp16, is_finite, marked_line, put, scalars, trainer
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from records import Scaled, blank, in_batches, index_batches, missing, run, table
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset, WeightedRandomSampler

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, SampleFilter, StepSkipper, cli

BAD = (3, 12, 17, 18, 29, 42, 44, 51, 60, 70, 85, 93)


def listed_records(folder="."):
    (path,) = Path(folder).rglob("records.csv")
    return list(csv.DictReader(path.open()))


def counting(model):
    """The sizes of the batches that the model's step is run on, replays included."""
    sizes, step = [], model.training_step
    model.training_step = lambda batch, batch_idx: sizes.append(len(batch[0])) or step(batch, batch_idx)
    return sizes


class Undropped(Scaled):
    """Without dropout, since a skipped step keeps the numbers that it drew."""

    def loss(self, x, y):
        self.error.update((scores := self.predict(x)).detach(), y)
        self.log("train_loss", loss := F.mse_loss(scores, y), on_epoch=True, on_step=False)
        return loss


class Manual(Undropped):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(*batch))
        optimizer.step()


def by_hand(records):
    return tuple(torch.stack(column) for column in zip(*records, strict=True))


@pytest.mark.parametrize(
    ("model", "spoil", "loading", "options"),
    [
        (Scaled, missing, {}, dict),
        (Scaled, missing, {"collate_fn": by_hand}, dict),
        (Undropped, missing, {"num_workers": 1}, fp16),
        (Undropped, blank, {}, dict),
        (Undropped, blank, {"collate_fn": by_hand}, fp16),
        (Manual, blank, {}, dict),
    ],
)
def test_a_filtered_step_is_that_of_a_batch_that_never_held_the_records(model, spoil, loading, options):
    data = in_batches(table(BAD, spoil), index_batches(96, 8), **loading)
    watched = run(model(), data, watch := NanWatch(), own := SampleFilter(), **options())
    clean = in_batches(table(), index_batches(96, 8, BAD, lost=(0, 1)), **loading)
    assert_same(watched, bare := run(model(), clean, **options()))
    assert watched.lightning_module.seen == bare.lightning_module.seen
    (incident,) = watch.incidents
    assert (incident.outcome, incident.records, own.records) == ("filtered", BAD, list(BAD))
    assert (own.filtered_records, watched.global_step) == (len(BAD) - 2, 12)


@pytest.mark.parametrize("spoil", [missing, blank])
def test_under_accumulation_the_other_batches_count_as_they_would_have(spoil):
    watched = run(Undropped(), DataLoader(table(BAD, spoil), 4), NanWatch(), accumulate_grad_batches=2)
    clean = in_batches(table(), index_batches(96, 4, BAD, lost=range(4)))
    assert_same(watched, bare := run(Undropped(), clean, accumulate_grad_batches=2))
    assert watched.lightning_module.seen == bare.lightning_module.seen


@pytest.mark.parametrize("options", [dict, fp16])
def test_a_micro_batch_with_nothing_left_counts_for_nothing(options):
    class Weighted(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch) * (batch_idx not in BAD or not self.knows)

    models = Weighted(knows=lambda: False), Weighted(knows=lambda: True)
    watched = run(models[0], DataLoader(table(BAD), 1), NanWatch(), accumulate_grad_batches=4, **options())
    skips = LambdaCallback(on_before_optimizer_step=lambda trainer, module, optimizer: skip(trainer, optimizer))

    def skip(trainer, optimizer):
        for parameter in optimizer.param_groups[0]["params"] if trainer.global_step in (0, 3) else ():
            parameter.grad = None

    assert_same(watched, run(models[1], DataLoader(table(), 1), skips, accumulate_grad_batches=4, **options()))


def test_a_stray_record_is_named_and_its_step_is_skipped_whole():
    watched = run(Scaled(), DataLoader(table([42]), 8), watch := NanWatch())
    assert_same(watched, run(Scaled(), in_batches(table(), index_batches(96, 8, lost=[5]))))
    (incident,) = watch.incidents
    assert (incident.outcome, incident.records, incident.samples) == ("skipped", (42,), (2,))
    assert "sample 42 is not finite in batch[0], column 1" in str(incident)


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize(
    "loading",
    [
        {"shuffle": True},
        {"shuffle": True, "num_workers": 2},
        {"sampler": WeightedRandomSampler(torch.arange(1.0, 97), 400)},
    ],
    ids=["shuffled", "workers", "weighted"],
)
def test_the_detector_alone_names_the_record_at_its_first_strike(spoil, loading):
    with pytest.raises(NonFiniteError) as raised:
        run(Scaled(), DataLoader(table([77], spoil), 16, **loading), NanDetector())
    assert raised.value.incident.records == (77,)
    assert [row["record"] for row in listed_records()] == ["77"]


def test_the_index_underneath_and_the_loader_are_given():
    class Two(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch["first"]) + self.loss(*batch["second"])

    joined = Subset(ConcatDataset([table(count=10), table([30])]), range(105, 9, -1))
    loaders = {"first": DataLoader(table(), 8), "second": DataLoader(joined, 8)}
    run(Two(), loaders, watch := NanWatch())
    assert "sample 65 of loader 'second' (index 30 of TensorDataset (part 1))" in watch.incidents[0].about_records
    (row,) = listed_records()
    assert (row["record"], row["loader"], row["index_underneath"], row["columns"]) == ("65", "second", "30", "1")


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": x, "y": y, "name": f"=row{at}"} for at, (x, y) in enumerate(table(BAD, blank)))


class ByKey(Undropped):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["x"], batch["y"])


def test_id_key_names_the_records_of_an_iterable_dataset_and_they_stay_text():
    run(ByKey(), DataLoader(Stream(), 8), own := SampleFilter(id_key="name"), watch := NanWatch(), max_epochs=2)
    assert own.records == list(watch.incidents[0].records) == sorted(f"=row{at}" for at in BAD)
    assert {row["record"] for row in listed_records()} == {f"'=row{at}" for at in BAD}
    assert watch.incidents[0].count == 4  # they held five samples, after which a blank one is known by its values


def test_without_id_key_an_iterable_dataset_is_filtered_and_the_report_says_why_nothing_is_named():
    finished = run(ByKey(), DataLoader(Stream(), 8), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.outcome, incident.records) == ("filtered", ()) and is_finite(finished.lightning_module)
    assert "an iterable dataset has no indices; set id_key" in incident.about_records


def test_rows_of_premade_batches_are_filtered_and_described():
    fit(Toy(), batches(put(NAN), bad=(1, 2, 4, 6)), watch := NanWatch())
    assert (watch.incidents[0].outcome, watch.incidents[0].records) == ("filtered", ())
    assert "row 2" in str(watch.incidents[0])
    assert "nan at 1" in watch.incidents[0].sample_values


def test_in_a_contrastive_loss_only_the_bad_record_is_named():
    def objective(model, x, y):
        codes = model.body(x) - model.body(torch.zeros(3))
        scores = codes @ codes.T / (x.norm(dim=1).mul(x.norm(dim=1)[:, None]))
        return F.cross_entropy(scores, torch.arange(len(x)))

    run(Toy(objective), DataLoader(table(BAD, blank), 16, shuffle=True), watch := NanWatch())
    assert [(each.records, each.outcome) for each in watch.incidents] == [(BAD, "filtered")]


def test_records_may_lie_along_the_second_axis():
    class TimeFirst(Undropped):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[0].T, batch[1].T)

    data = DataLoader(table(BAD[:6], blank), 3, collate_fn=lambda records: [each.T for each in by_hand(records)])
    run(TimeFirst(), data, watch := NanWatch())
    assert (watch.incidents[0].records, watch.incidents[0].outcome) == (BAD[:6], "filtered")


def test_a_nan_that_the_step_masks_does_not_make_a_record_guilty():
    def objective(model, x, y):
        return (model.body(x)[:, 1:] - y[:, 1:]).square().mean()

    data = table(BAD, lambda x, y: y[2:].fill_(NAN))
    data.tensors[1][::2, 0] = NAN
    run(Toy(objective), DataLoader(data, 8), own := SampleFilter(), NanWatch(), max_epochs=2)
    assert own.records == list(BAD)


def test_chance_is_not_pinned_on_a_record():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) * (torch.rand(len(x)).sum().frac() - 0.3).sqrt().clamp(max=1)

    run(Toy(objective), DataLoader(table(count=480), 16), own := SampleFilter(), NanWatch())
    assert own.records == []


def test_a_fault_of_the_whole_batch_is_not_pinned_on_a_record():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) * (x.abs() * 0 + 1400).half().sum().float()

    with pytest.raises(NonFiniteError) as raised:
        run(Toy(objective), DataLoader(table(count=480), 16), SampleFilter())
    assert raised.value.incident.records == ()


def test_a_record_that_fails_only_for_the_weights_is_left_out_for_that_step_alone():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + 0 * (model.gain * x[:, 0]).exp().mean()

    model = Toy(objective, gain=lambda: torch.nn.Parameter(torch.tensor(1.0)))
    run(model, DataLoader(table(BAD, lambda x, y: x.fill_(100)), 8), own := SampleFilter(), watch := NanWatch())
    assert (watch.incidents[0].outcome, watch.incidents[0].records, own.records) == ("filtered", (), [])


@pytest.mark.parametrize("spoil", [missing, blank])
def test_a_record_that_a_random_augmentation_spoils_is_not_banned(spoil):
    class Augmented(Dataset):
        data, generator = table(), torch.Generator().manual_seed(0)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            x, y = (each.clone() for each in self.data[index])
            if torch.rand((), generator=self.generator) < 0.04:
                spoil(x, y)
            return x, y

    run(Undropped(), DataLoader(Augmented(), 16), own := SampleFilter(), watch := NanWatch(), max_epochs=4)
    assert len(own.records) <= 1 and own.filtered_records > 8
    if spoil is missing:
        assert watch.incidents[0].records == tuple(own.records)
        assert "a random draw in the dataset's __getitem__" in watch.incidents[0].about_records


@pytest.mark.parametrize("spoil", [missing, blank])
def test_known_records_cost_no_second_run(spoil):
    sizes = counting(model := Undropped())
    afresh = LambdaCallback(on_train_epoch_start=lambda *_: sizes.clear())
    run(model, DataLoader(table(BAD, spoil), 8), own := SampleFilter(), afresh, max_epochs=2)
    assert sizes == [len(batch) for batch in index_batches(96, 8, BAD)]
    assert (own.records, own.filtered_records) == (list(BAD), 2 * len(BAD) - 2)


@pytest.mark.parametrize("spoil", [missing, blank])
def test_after_a_resume_they_cost_no_update(spoil):
    data = DataLoader(table(BAD, spoil), 8)
    run(Undropped(), data, NanWatch()).save_checkpoint("one.ckpt")
    resumed = run(Undropped(), data, own := SampleFilter(), NanDetector(), ckpt_path="one.ckpt", max_epochs=2)
    assert_same(resumed, run(Undropped(), data, SampleFilter(), max_epochs=2))
    assert (own.records, own.filtered_records) == (list(BAD), 2 * len(BAD) - 2)


def test_a_field_that_is_known_to_do_harm_is_screened():
    sizes = counting(model := Undropped())
    run(model, DataLoader(table(range(0, 960, 10), count=960), 16), watch := NanWatch())
    assert watch.incidents[0].count <= 4 and len(sizes) < 60 + 40
    assert watch.incidents[0].records == tuple(range(0, 960, 10))
    assert len(listed_records()) == 96


def test_another_dataset_does_not_inherit_the_bad_indices(caplog):
    watched = run(Undropped(), DataLoader(table(BAD), 8), own := SampleFilter())
    watched.fit_loop.max_epochs = 2
    watched.fit_loop._combined_loader = None
    watched.fit(watched.lightning_module, DataLoader(table(count=80), 8))
    assert own.records == [] and "sought afresh" in caplog.text
    run(Undropped(), DataLoader(table(BAD), 8), own)
    sizes = counting(model := Undropped())
    run(model, DataLoader(table(), 8), own)
    assert sizes == [8] * 12


@pytest.mark.parametrize("spoil", [missing, blank])
def test_above_max_share_it_stops_and_blames_the_data(spoil):
    data = DataLoader(table(range(0, 960, 3), spoil, count=960), 32, shuffle=True)
    with pytest.raises(NonFiniteError, match=r"max_share=0.1, so too many samples are bad"):
        run(Undropped(), data, SampleFilter(0.1))
    assert run(Undropped(), data, SampleFilter(0.5)).global_step == 30


def test_a_nan_loss_with_finite_gradients_never_ends_the_run():
    def objective(model, x, y):
        return F.cross_entropy(model.body(x), y[:, 0].long())

    data = table([at for at in range(384) if at % 4], lambda x, y: y.fill_(-100), count=384)
    finished = run(Toy(objective), DataLoader(data, 1), watch := NanWatch(), accumulate_grad_batches=8)
    assert (finished.global_step, watch.incidents[0].kind) == (48, "empty_reduction")


def normal(model, x, y):
    return -torch.distributions.Normal(model.body(x), 1.0).log_prob(y).mean()


def cholesky(model, x, y):
    codes = model.body(x)
    return torch.linalg.cholesky(codes.T @ codes + torch.eye(3)).diagonal().log().sum()


def matcher(model, x, y):
    cost = torch.cdist(model.body(x), y)
    rows, columns = pytest.importorskip("scipy.optimize").linear_sum_assignment(cost.detach().numpy())
    return cost[rows, columns].mean()


def asserting(model, x, y):
    loss = F.mse_loss(model.body(x), y)
    assert loss.isfinite()
    return loss


def in_backward(model, x, y):
    def check(gradient):
        assert gradient.isfinite().all()

    (scores := model.body(x)).register_hook(check)
    return F.mse_loss(scores, y)


@pytest.mark.parametrize("objective", [normal, cholesky, matcher, asserting, in_backward])
def test_a_step_that_raises_for_a_nan_is_skipped_and_then_filtered(objective):
    watched = run(Toy(objective), DataLoader(table(BAD), 8), watch := NanWatch())
    assert_same(watched, run(Toy(objective), in_batches(table(), index_batches(96, 8, BAD, lost=(0, 1)))))
    assert [(each.kind, each.records, each.outcome) for each in watch.incidents] == [("bad_data", BAD, "filtered")]


def test_any_other_exception_goes_on_untouched():
    def objective(model, x, y):
        if model.global_step == 7:
            raise KeyError("the user's own")
        return F.mse_loss(model.body(x), y)

    with pytest.raises(KeyError, match="the user's own") as raised:
        run(Toy(objective), DataLoader(table(BAD), 8), NanWatch())
    assert not hasattr(raised.value, "__notes__")


class Validated(Undropped):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.mse_loss(self.predict(batch[0]), batch[1]))

    test_step = validation_step


@pytest.mark.parametrize("spoil", [missing, blank])
@pytest.mark.parametrize("size", [1, 8])
def test_validation_leaves_bad_records_out_and_says_how_many(spoil, size, caplog):
    def validated(data, *callbacks):
        others = EarlyStopping("val_loss", patience=9), ModelCheckpoint(monitor="val_loss")
        options = {"max_epochs": 3, "enable_checkpointing": True, "num_sanity_val_steps": 2}
        return run(Validated(), DataLoader(table(), 16), *callbacks, *others, validation=data, **options)

    watched = validated(DataLoader(table((1, 20, 21), spoil, count=32), size), watch := NanWatch())
    bare = validated(in_batches(table(count=32), list(filter(None, index_batches(32, size, (1, 20, 21))))))
    assert watched.current_epoch == 3
    assert_same(watched, bare)
    assert (watch.incidents[-1].records, watch.incidents[-1].outcome) == ((1, 20, 21), "filtered")
    assert caplog.text.count("validation's values leave out 3 samples") == 1


def test_a_validation_step_that_raises_is_rescued():
    class Refusing(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", normal(self, *batch))

    finished = run(Refusing(), DataLoader(table(), 16), NanWatch(), validation=DataLoader(table([40]), 16))
    assert finished.callback_metrics["val_loss"].isfinite()


def test_validation_that_has_no_good_record_keeps_its_nan():
    data = DataLoader(table(range(16), count=16), 8)
    assert run(Validated(), DataLoader(table(), 16), NanWatch(), validation=data).callback_metrics["val_loss"].isnan()


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluation_outside_a_fit_is_named_and_never_altered(stage):
    (values,) = getattr(trainer(watch := NanWatch()), stage)(Validated(), DataLoader(table([40]), 16), verbose=False)
    assert values["val_loss"] != values["val_loss"]
    assert (watch.incidents[0].records, watch.incidents[0].outcome) == ((40,), "reported")


def test_it_is_announced_logged_listed_and_summed_up(caplog, capsys):
    options = {"logger": TensorBoardLogger(".", "run", 0), "log_every_n_steps": 1, "max_epochs": 2}
    with caplog.at_level(logging.WARNING):
        run(Undropped(), DataLoader(table(BAD, blank), 8), watch := NanWatch(), **options)
    assert watch.incidents[0].line == marked_line(Scaled)
    assert caplog.text.count("done    the step was taken again without 2 of its 8 samples") == 1
    assert "samples were left out of training 22 times; 12 are known to be bad" in caplog.text
    assert scalars("run/version_0", "nanwatch/filtered_records")[23] == 22
    assert [(int(row["record"]), int(row["first_step"])) for row in listed_records()] == [(at, at // 8) for at in BAD]
    assert cli.main(["show", "run"]) == 0
    assert "12 records are listed in" in capsys.readouterr().out


def test_without_the_filter_the_records_are_still_named():
    run(Undropped(), DataLoader(table(BAD[::3]), 8), detector := NanDetector(), skipper := StepSkipper())
    assert (detector.incidents[0].records, skipper.skipped_steps) == (BAD[::3], 4)


@pytest.mark.parametrize("arguments", [{"max_share": 25}, {"max_share": "a"}, {"id_key": 1.5}, {"id_key": True}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SampleFilter(**arguments)
