"""A rollback follows a run whose model, optimizers and schedulers change, from a snapshot and from a checkpoint."""

import pytest
import torch
from kit import NAN, Toy, batches, fit, is_finite
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import optim
from torch.nn.utils import prune
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR, LRScheduler

from lightning_nanwatch import NanWatch, Rollback

from_either = pytest.mark.parametrize("room", [None, 0], ids=["snapshot", "checkpoint"])


class Spoiling(Toy):
    """The update of batch 7 writes NaN. Batch 8 shows it, and the run goes back to step 5."""

    spoils = True

    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        if self.spoils and self.global_step == 7:
            optimizer.param_groups[0]["params"][0].grad.mul_(NAN)


def assert_as_if_the_lost_batches_never_came(make, room, change=lambda trainer, module: None):
    """The change comes after the saved state. The other run has it at that state."""

    def changing(at):
        return LambdaCallback(
            on_train_batch_start=lambda trainer, module, _, index: index == at and change(trainer, module)
        )

    data, watch = batches(count=12), NanWatch()
    callbacks = watch, Rollback(every_n_steps=5, max_host_gb=room), ModelCheckpoint(every_n_train_steps=5)
    watched = fit(make(), data, changing(7), *callbacks, enable_checkpointing=True)
    assert [incident.outcome for incident in watch.incidents] == ["rolled_back"]
    (model := make()).spoils = False
    clean = fit(model, data[:5] + data[9:], changing(5))
    torch.testing.assert_close(watched.model.state_dict(), clean.model.state_dict(), rtol=0, atol=0)


def stepwise(optimizer, scheduler):
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@from_either
@pytest.mark.parametrize("kind", [optim.NAdam, optim.Adagrad])
def test_an_optimizer_that_is_newer_than_the_saved_state_starts_afresh(room, kind):
    def replace(trainer, module):
        module.make_optimizer = kind
        trainer.strategy.setup_optimizers(trainer)

    assert_as_if_the_lost_batches_never_came(Spoiling, room, replace)


@from_either
def test_a_scheduler_goes_back_and_keeps_an_added_group(room):
    def first_layer(parameters):
        optimizer = optim.Adam(list(parameters)[:2], 1e-2)
        return stepwise(optimizer, LambdaLR(optimizer, lambda step: 0.9**step))

    def add(trainer, module):
        trainer.optimizers[0].add_param_group({"params": module.body[2].parameters()})
        scheduler = trainer.lr_scheduler_configs[0].scheduler
        scheduler.base_lrs.append(1e-2)
        scheduler.lr_lambdas.append(lambda step: 1.0)
        module.zero_grad()

    def make():
        return Spoiling(optimizer=first_layer)

    assert_as_if_the_lost_batches_never_came(make, room, add)


@from_either
def test_a_weight_that_pruning_has_renamed_goes_back(room):
    def cut(trainer, module):
        prune.custom_from_mask(module.body[0], "weight", torch.arange(30).view(10, 3) % 2)

    assert_as_if_the_lost_batches_never_came(Spoiling, room, cut)


def test_a_new_group_brings_a_snapshot_that_holds_its_new_weights():
    def grow(trainer, module, batch, batch_idx):
        if batch_idx == 3:
            module.body.append(torch.nn.Linear(3, 3).to(module.device))
            trainer.optimizers[0].add_param_group({"params": module.body[-1].parameters()})
        if batch_idx == 5:
            module.body[-1].weight.data.fill_(NAN)

    fit(model := Toy(), batches(count=7), LambdaCallback(on_train_batch_start=grow), watch := NanWatch())
    assert "rolled back to step 4 " in watch.incidents[0].action
    assert is_finite(model)


class Delayed(LRScheduler):
    def __init__(self, optimizer):
        self.following = ExponentialLR(optimizer, 0.9)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.following.step()


@from_either
def test_a_scheduler_inside_another_goes_back_and_keeps_its_optimizer(room, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # for Lightning 2.2 to load a scheduler object

    def nested(parameters):
        return stepwise(optimizer := optim.Adam(parameters, 1e-2), Delayed(optimizer))

    assert_as_if_the_lost_batches_never_came(lambda: Spoiling(optimizer=nested), room)


def test_the_module_reads_a_checkpoint_before_it_is_loaded():
    class Packs(Spoiling):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {name: -value for name, value in checkpoint["state_dict"].items()}

        on_load_checkpoint = on_save_checkpoint

    assert_as_if_the_lost_batches_never_came(Packs, 0)
