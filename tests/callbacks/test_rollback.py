import functools
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, fit, fp16, is_finite, put
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim

from lightning_nanwatch import NanDetector, NanWatch, NonFiniteError, Rollback, StepSkipper
from lightning_nanwatch.base import memory
from lightning_nanwatch.state.snapshot import Snapshot


class Faulty(optim.Adam):
    """Does something to its first parameter after the calls that are listed. No rollback reaches its count."""

    def __init__(self, parameters, calls=(), harm=lambda weight: weight.fill_(NAN)):
        super().__init__(parameters, 1e-2)
        self.calls, self.harm, self.count = calls, harm, 0

    def step(self, closure=None):
        self.count += 1
        loss = super().step(closure)
        if self.count - 1 in self.calls:
            self.harm(self.param_groups[0]["params"][0].data)
        return loss


def faulty(*calls, **options):
    return functools.partial(Faulty, calls=calls, **options)


def learnable(count=300):
    return [(x, x.flip(1).sin() + 0.1 * (y - 1)) for x, y in batches(count=count)]


def error_of(model):
    return sum(F.mse_loss(model.body(x), y).item() for x, y in learnable(20)) / 20


@functools.cache
def undisturbed():
    fit(model := Toy(), learnable())
    return error_of(model)


@pytest.mark.parametrize("ballast", [1, 400])
def test_an_optimizer_that_writes_nan_once(ballast):
    def make():
        return Toy(optimizer=faulty(70), ballast=lambda: nn.Linear(ballast, ballast).requires_grad_(False))

    fit(bare := make(), learnable())
    fit(model := make(), learnable(), watch := NanWatch())
    assert not is_finite(bare)
    assert error_of(model) < 2 * undisturbed()
    assert [each.outcome for each in watch.incidents] == ["rolled_back"]


def test_one_huge_finite_update_that_leads_to_nan_fifty_steps_later():
    def make():
        def objective(model, x, y):  # a rare feature, harmless until the weights are large
            rare = model.body[0](x).abs().exp().mean() * 1e-9 if model.global_step >= 150 else 0
            return F.mse_loss(model.body(x), y) + rare

        return Toy(objective, faulty(100, harm=lambda weight: weight.mul_(-300)))

    fit(bare := make(), learnable())
    fit(model := make(), learnable(), watch := NanWatch(), rollback := Rollback(every_n_steps=10))
    assert not is_finite(bare)
    assert error_of(model) < 2 * undisturbed()
    assert rollback.rollbacks == 1
    assert 90 <= int(watch.incidents[0].action.partition("rolled back to step ")[2].split()[0]) <= 100


def test_a_snapshot_that_carries_damage_which_the_loss_does_not_show_is_passed_over():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + (model.gain.exp().sum() * 1e-30 if model.global_step >= 26 else 0)

    model = Toy(objective, gain=lambda: nn.Parameter(torch.zeros(2)))
    model.make_optimizer = faulty(14, harm=lambda gain: gain.fill_(500))
    fit(model, learnable(35), watch := NanWatch(), StepSkipper(max_consecutive=2), Rollback(every_n_steps=10))
    assert "rolled back to step 10 " in watch.incidents[0].action


def test_a_second_failure_soon_after_goes_further_back():
    fit(Toy(optimizer=faulty(24, 26)), learnable(30), watch := NanWatch(), Rollback(every_n_steps=10))
    assert "rolled back to step 10 (2 of 3)" in watch.incidents[0].action


def test_a_burst_of_corrupt_labels_is_skipped_with_spike_sigma():
    data = learnable()
    for _, y in data[280:286]:
        y.add_(1000)
    make = functools.partial(Toy, optimizer=functools.partial(optim.SGD, lr=0.05))
    fit(clean := make(), learnable())
    fit(bare := make(), data, counting := StepSkipper())
    fit(model := make(), data, skipper := StepSkipper(spike_sigma=6), detector := NanDetector())
    assert error_of(model) < 1.3 * error_of(clean) < error_of(bare) / 10
    assert 6 <= skipper.skipped_steps <= 8
    assert (counting.skipped_steps, counting.spikes >= 6) == (0, True)
    assert {each.kind for each in detector.incidents} == {"spike"}


def test_a_lasting_change_of_level_is_accepted_and_nan_does_not_blind_the_baseline():
    data = batches(put(NAN), bad=[20], count=100)
    for _, y in data[40:]:
        y.add_(50)
    model = Toy(optimizer=functools.partial(optim.SGD, lr=1e-4))
    fit(model, data, skipper := StepSkipper(spike_sigma=6, max_consecutive=5))
    assert (skipper.spikes, skipper.skipped_steps) == (5, 6)


@pytest.mark.parametrize("room", [None, 0])
def test_everything_goes_back_and_the_data_goes_on(room, capsys):
    def run(data, calls, *callbacks):
        def optimizers(parameters):
            optimizer = Faulty(parameters, calls)
            return [optimizer], [{"scheduler": optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]

        model = Toy(
            lambda model, x, y: F.mse_loss(model.body(model.norm(x)), y), optimizers, norm=lambda: nn.BatchNorm1d(3)
        )
        saving = ModelCheckpoint(every_n_train_steps=10)
        return fit(model, data, *callbacks, saving, enable_checkpointing=True, **fp16(growth_interval=4))

    data = learnable(19)
    watched = run(data, [13], Rollback(every_n_steps=10, max_host_gb=room))
    clean = run(data[:10] + data[15:], [])  # the NaN of update 13 is seen with the check of step 14
    assert capsys.readouterr().err.count("last good checkpoint") == (room == 0)
    for part in (lambda made: made.model, lambda made: made.optimizers[0], lambda made: made.scaler):
        torch.testing.assert_close(*(numbers(part(each).state_dict()) for each in (watched, clean)), rtol=0, atol=0)


def numbers(state):
    return state if "param_groups" not in state else [state["state"], state["param_groups"][0]["lr"]]


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("room", [None, 0])
def test_averaged_weights_go_back_too(room):
    callbacks = pl.callbacks.EMAWeightAveraging(decay=0.5), ModelCheckpoint(every_n_train_steps=5)
    rollback = Rollback(every_n_steps=5, max_host_gb=room)
    fit(model := Toy(optimizer=faulty(7)), learnable(12), *callbacks, rollback, enable_checkpointing=True)
    assert is_finite(model)


def test_after_max_rollbacks_it_stops_and_names_a_checkpoint_that_resumes():
    with pytest.raises(NonFiniteError, match="max_rollbacks") as raised:
        fit(
            Toy(optimizer=faulty(*range(12, 99))), learnable(40), NanWatch(), Rollback(every_n_steps=5, max_rollbacks=2)
        )
    path = raised.value.incident.action.rpartition(" is in ")[2]
    fit(model := Toy(), learnable(40), NanWatch(), rollback := Rollback(), ckpt_path=path)
    assert (is_finite(model), rollback.rollbacks) == (True, 2)


@pytest.mark.parametrize("without", [[], ["Rollback"]])
@pytest.mark.parametrize("at", [9, 12])
def test_checkpoints_stay_clean_even_of_a_nan_that_no_batch_reads(without, at):
    class Poison(pl.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == at:
                module.table.weight.data[-1] = NAN

    model = Toy(
        lambda model, x, y: F.mse_loss(model.body(x + model.table.weight[0]), y), table=lambda: nn.Embedding(50_000, 3)
    )
    saving = ModelCheckpoint("saved", every_n_train_steps=5, save_last=True)
    fit(model, learnable(20), Poison(), saving, NanWatch(without=without), enable_checkpointing=True)
    stored = [torch.load(file) for file in Path("saved").iterdir()]
    assert [each["global_step"] for each in stored] == [at // 5 * 5 if without else 20] * 2
    assert all(tensor.isfinite().all() for each in stored for tensor in each["state_dict"].values())
    assert "_save_last_checkpoint" not in vars(saving)


def test_snapshots_are_bounded_and_gone_after_the_run():
    import gc

    def alive():
        gc.collect()
        return sum(type(each) is Snapshot for each in gc.get_objects())

    counts = []
    counting = pl.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: counts.append(alive()))
    for budget in (None, 2e-6):  # one snapshot is about 900 bytes
        fit(Toy(), learnable(20), Rollback(every_n_steps=2, max_host_gb=budget), counting)
    assert (counts, alive()) == ([3, 2], 0)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ["memory.max", "memory.current", "inactive_file"]),
        ("4:memory:/job", "memory/job", ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"]),
    ],
)
def test_free_memory_respects_the_cgroup(tmp_path, line, folder, names):
    group = f"sys/fs/cgroup/{folder}"
    texts = {"proc/meminfo": "MemAvailable: 900 kB", "proc/self/cgroup": line, f"{group}/memory.stat": f"{names[2]} 50"}
    for name, text in (texts | {f"{group}/{names[0]}": "1000", f"{group}/{names[1]}": "700"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_host_bytes(tmp_path) == 350
