"""No checkpoint holds poison, and no run ends without a checkpoint because of us."""

import inspect
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from kit import INF, NAN, Toy, batches, fit, put
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.ao.quantization import MinMaxObserver

from lightning_nanwatch import NanDetector, NanWatch, StepSkipper
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.integrations.lightning import checkpoints


def fit_saving(model, data, *callbacks, **options):
    return fit(model, data, *callbacks, enable_checkpointing=True, **options)


def files():
    """Whether each checkpoint holds a NaN, by name."""
    stored = {file.name: torch.load(file, weights_only=False) for file in Path().rglob("*.ckpt")}
    return {name: any(each.isnan().any() for _, each in tensors_in(stored[name], most=None)) for name in stored}


def at(index, act):
    return LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, now: now == index and act(trainer, module)
    )


class Averaging(pl.Callback):
    def setup(self, trainer, module, stage):
        self.average = [each.detach().clone() for each in module.body.parameters()]

    def state_dict(self):
        return {"average": self.average}


def with_spares():
    model = Toy(spare=lambda: nn.Linear(3, 3), norm=lambda: nn.BatchNorm1d(9000))
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(shadow=model.shadow)
    model.shadow = {name: each.detach().clone() for name, each in model.body.named_parameters()}
    return model


POISONS = {
    "spare.weight": lambda trainer, module: module.spare.weight.data.fill_(INF),
    "norm.running_var": lambda trainer, module: module.norm.running_var.fill_(INF),
    "extra": lambda trainer, module: trainer.optimizers[0].state[module.body[0].bias].update(extra=torch.tensor(NAN)),
    "average": lambda trainer, module: trainer.callbacks[0].average[1].fill_(NAN),
    "shadow": lambda trainer, module: module.shadow["2.weight"].fill_(NAN),
}


@pytest.mark.parametrize("name", POISONS)
def test_a_refusal_names_the_tensor_and_the_older_files_stay(name, caplog):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_last=True)
    fit_saving(with_spares(), batches(), Averaging(), at(4, POISONS[name]), StepSkipper(), saver)
    assert files() == {"step=4.ckpt": False, "last.ckpt": False}
    assert Path(saver.best_model_path).name == "step=4.ckpt" and torch.load(saver.last_model_path)["global_step"] == 4
    (refusal,) = [text for text in caplog.messages if "saves nothing" in text]
    assert name in refusal and torch.load(refusal.rpartition(" goes to ")[2].rstrip("."))["global_step"] == 8


@pytest.mark.parametrize(
    "settings", [{}, {"save_last": True, "save_top_k": 0}, {"every_n_train_steps": 3, "monitor": "step", "mode": "max"}]
)
def test_a_run_with_no_sound_state_still_ends_with_a_checkpoint_under_another_name(settings):
    saver = ModelCheckpoint("saved", **settings)
    fit_saving(with_spares(), batches(), Averaging(), at(0, POISONS["average"]), StepSkipper(), saver)
    assert files() == {"non-finite.ckpt": True}
    assert Path(saver.best_model_path).samefile("saved/non-finite.ckpt")


def test_a_run_that_resumed_from_elsewhere_has_a_checkpoint_of_its_own_too():
    fit(with_spares(), batches()).save_checkpoint("start.ckpt")
    poison, saver = at(0, POISONS["shadow"]), ModelCheckpoint("saved")
    fit_saving(with_spares(), batches(), poison, StepSkipper(), saver, ckpt_path="start.ckpt", max_epochs=2)
    assert torch.load(saver.best_model_path)["global_step"] == 16


def test_a_run_that_resumed_from_its_own_sound_file_keeps_that_as_its_best():
    fit_saving(with_spares(), batches(), earlier := ModelCheckpoint("saved", "{step}"))
    callbacks = [at(0, POISONS["shadow"]), StepSkipper(), saver := ModelCheckpoint("saved", "{step}")]
    fit_saving(with_spares(), batches(), *callbacks, ckpt_path=earlier.best_model_path, max_epochs=2)
    assert (files(), saver.best_model_path) == ({"step=8.ckpt": False}, earlier.best_model_path)


def test_once_the_state_is_sound_again_saving_goes_on_under_the_usual_names():
    heal = at(3, lambda trainer, module: module.shadow["2.weight"].zero_())
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2)
    fit_saving(with_spares(), batches(), at(0, POISONS["shadow"]), heal, StepSkipper(), saver)
    assert Path(saver.best_model_path).name == "step=8.ckpt" and not files()["step=8.ckpt"]


@pytest.mark.skipif(
    "save_on_exception" not in inspect.signature(ModelCheckpoint).parameters, reason="needs Lightning 2.5.3"
)
@pytest.mark.parametrize("is_poisoned", [False, True])
def test_save_on_exception_writes_a_sound_state_only(is_poisoned):
    def crash(trainer, module):
        if is_poisoned:
            module.body[0].bias.data.fill_(NAN)
        raise OSError("the data has gone")

    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_on_exception=True, save_last=True)
    with pytest.raises(OSError, match="has gone"):
        fit_saving(Toy(), batches(), at(5, crash), NanWatch(), saver)
    assert not any(files().values()) and ("step=5.ckpt" in files()) != is_poisoned
    assert torch.load("saved/last.ckpt")["global_step"] == (4 if is_poisoned else 5)


def test_lightnings_own_callback_for_exceptions_writes_no_poison_either():
    def crash(trainer, module):
        module.body[0].bias.data.fill_(NAN)
        raise OSError("the data has gone")

    with pytest.raises(OSError, match="has gone"):
        fit_saving(Toy(), batches(), at(5, crash), NanWatch(), pl.callbacks.OnExceptionCheckpoint("saved"))
    assert files() == {}


@pytest.mark.parametrize("name", ["spare.weight", "extra", "average"])
def test_last_good_passes_the_same_test_and_the_report_names_the_tensor(name):
    callbacks = Averaging(), at(2, POISONS[name]), StepSkipper(max_consecutive=2), NanDetector(on_incident="stop")
    fit(with_spares(), batches(put(NAN), bad=[4, 5]), *callbacks)
    (action,) = [each.action for each in callbacks[-1].incidents if each.outcome == "stopped"]
    assert files() == {} and name in action.partition("not saved")[2]


def test_observers_masks_and_a_best_score_of_infinity_are_no_poison(caplog):
    class Observed(Toy):
        def __init__(self):
            super().__init__(seen=MinMaxObserver, idle=MinMaxObserver)
            self.register_buffer("mask", torch.full((3, 3), -INF).triu(1))
            self.register_buffer("best", torch.tensor(1.0))

        def training_step(self, batch, batch_idx):
            if batch_idx == 5:
                self.best.fill_(INF)
            return self.loss(self.seen(batch[0]), batch[1])

        def on_train_epoch_end(self):
            self.seen.reset_min_max_vals()

    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit_saving(Observed(), batches(), watch := NanWatch(), saver, max_epochs=2)
    assert (sorted(files()), watch.incidents, "NanWatch" in caplog.text) == (
        ["epoch=0.ckpt", "epoch=1.ckpt"],
        [],
        False,
    )


def test_a_nan_that_marks_an_empty_slot_from_the_start_is_no_poison():
    model = Toy()
    model.register_buffer("thresholds", torch.full((4,), NAN))
    fit_saving(model, batches(), NanWatch(), ModelCheckpoint("saved", "{step}"))
    assert list(files()) == ["step=8.ckpt"]


def test_a_subclass_with_its_own_way_to_save_is_protected():
    class Renamed(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            Path(filepath).with_suffix(".done").touch()

    saver = Renamed("saved", "{step}", every_n_train_steps=4, save_top_k=-1)
    fit_saving(with_spares(), batches(), at(4, POISONS["shadow"]), StepSkipper(), saver)
    assert sorted(file.name for file in Path("saved").iterdir()) == ["step=4.ckpt", "step=4.done"]


def test_if_a_private_name_is_gone_it_says_that_the_protection_is_off(monkeypatch, caplog):
    monkeypatch.setattr(checkpoints, "_WRITE", "_as_an_older_release_named_it")
    fit_saving(Toy(), batches(), NanWatch(), ModelCheckpoint("saved", "{step}"))
    assert "has no _as_an_older_release_named_it" in caplog.text and "protection of its files is off" in caplog.text
    assert files() == {"step=8.ckpt": False}


def scaled(model, x):
    return x * model.statistic


class ByAComputedName(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain_0", torch.ones(3))

    def forward(self, x, level=0):
        return x * getattr(self, f"gain_{level}")


@pytest.mark.parametrize(
    ("name", "objective", "is_saved"),
    [
        ("statistic", lambda model, x, y: model.body(x).sum(), True),
        ("statistic", lambda model, x, y: model.body(scaled(model, x)).sum(), False),
        ("part.gain_0", lambda model, x, y: model.body(model.part(x)).sum(), False),
    ],
    ids=["unread", "read by a function", "read by a computed name"],
)
def test_a_nan_in_a_buffer_stops_checkpoints_only_if_a_step_reads_it(name, objective, is_saved):
    model = Toy(objective, part=ByAComputedName)
    model.register_buffer("statistic", torch.ones(3))
    model.on_train_epoch_end = lambda: model.get_buffer(name).fill_(NAN)
    model.on_save_checkpoint = lambda checkpoint: checkpoint.update(average=model.state_dict())
    fit_saving(model, batches(count=2), NanWatch(), ModelCheckpoint("saved", "{step}"))
    assert list(files()) == ["step=2.ckpt" if is_saved else "non-finite.ckpt"]
