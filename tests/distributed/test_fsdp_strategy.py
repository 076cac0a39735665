"""The real FSDP wrapper on two CPU ranks. Lightning insists on CUDA, so a subclass names the CPU instead."""

import pytest
import torch
import torch.nn.functional as F
from jobs import assert_equal, own_batches, spread
from kit import BAD, Toy, fit, loader, marked_line, put, scalars, seed, trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import FSDPPrecision
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from lightning_nanwatch import NanWatch, Rollback


class OnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **self.kwargs)


def forward(model, x, y):
    return F.mse_loss(model.body(y.log()), x)  # here


def backward(model, x, y):
    return (model.body(x) * (y + 1)).square().sqrt().mean()  # here


def train(name, data, *callbacks, **options):
    made = trainer(*callbacks, **spread("ddp"), **options)
    strategy = OnCpu(
        made.accelerator,
        made.strategy.parallel_devices,
        made.strategy.cluster_environment,
        auto_wrap_policy={nn.Linear},
    )
    strategy.precision_plugin = FSDPPrecision("32-true")
    made._accelerator_connector.strategy = strategy
    seed()
    made.fit(Toy(globals()[name]), loader(data))
    return [each.detach().clone() for each in made.lightning_module.parameters()]


def skip_one(rank, name):
    watched = train(name, own_batches(rank, put(-1.0, into="y")), watch := NanWatch())
    return watch.incidents, watched, train(name, own_batches(rank, without_bad=True))


@pytest.mark.parametrize(("objective", "op"), [(forward, "log"), (backward, "sqrt")])
def test_a_fault_on_rank_1_is_named_and_left_out(job, objective, op):
    for (incident,), watched, clean in job.run(skip_one, objective.__name__):
        assert (incident.step, incident.rank, incident.op, incident.line) == (BAD, 1, op, marked_line(objective))
        assert_equal(watched, clean)


def logged(rank):
    train("forward", own_batches(0), NanWatch(), logger=TensorBoardLogger(".", "spread", 0), log_every_n_steps=4)
    with pytest.raises(ValueError, match="Rollback does not work in this set-up"):
        train("forward", own_batches(0), Rollback())


def test_logged_norms_are_those_of_one_process_and_rollback_is_refused(job):
    job.run(logged)
    fit(Toy(forward), own_batches(0), NanWatch(), logger=TensorBoardLogger(".", "single", 0), log_every_n_steps=4)
    for tag in ("/grad_norm", "/grad_norm_max", ".{}grad_norm/body.0.{}bias", ".{}weight_norm/body.2.{}weight"):
        wrapped = tag.format("", "_fsdp_wrapped_module.")
        single = scalars("single/version_0", "nanwatch" + tag.format("", ""))
        assert scalars("spread/version_0", f"nanwatch{wrapped}") == pytest.approx(single, rel=1e-4)
