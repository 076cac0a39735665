"""Every adapter of the step driver does what its ``Traits`` declare: skip, retry, stop, and report a divergence."""

import functools
from typing import NamedTuple

import pytest
import torch
from hugging_face import DictNet, language, needs_its_trainer, new_accelerator, on_digits, over_batches
from jobs import Started, assert_equal, own_batches, spread
from kit import BAD, NAN, Toy, fit, put
from lightning.fabric import Fabric
from retries import cleaning
from test_deepspeed_engine import OnCpu, weights
from test_deepspeed_engine import pytestmark as needs_deepspeed
from test_sharded_state import needs_fsdp2
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import LoopWatch, NanDetector, NonFiniteError, Rollback, StepSkipper, watch_hf_trainer
from lightning_nanwatch.callbacks.base import NanWatchCallback

LEAP = 40


def leap(step):
    return 1 if step < LEAP else 500


class Model(Toy):
    """Its learning rate leaps at step ``LEAP``. With Adam and a tanh the loss then stays high, and finite."""

    def forward(self, batch):
        return self.loss(*batch)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 2e-2)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, leap)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self(batch))
        self.optimizers().step()
        self.lr_schedulers().step()


class Declared(NanWatchCallback):
    def _plugins(self, guard, stage, *, asked_for):
        self.traits = guard.loop.traits
        return ()


def with_a_trainer(data, callbacks, model=Model, **options):
    return list(fit(model(), data, *callbacks, **options).lightning_module.parameters())


def with_deepspeed(data, callbacks, stage):
    return weights(fit(Model(), data, *callbacks, precision="32-true", **spread(OnCpu(stage=stage))))


def by_hand(data, callbacks, fabric=None, wrap=lambda model: model):
    (optimizer,), (config,) = (bare := Model()).configure_optimizers()
    model, optimizer = fabric.setup(bare, optimizer) if fabric else (wrap(bare), optimizer)
    with LoopWatch(model, optimizer, fabric=fabric, scheduler=config["scheduler"], callbacks=callbacks) as watch:
        for batch in data:
            watch.step(model, batch)
            if watch.should_stop:
                break
    return list(bare.parameters())


def by_hand_with_ddp(data, callbacks):
    Fabric(accelerator="cpu", plugins=[Started()], devices=2, strategy="ddp").launch()
    return by_hand(data, callbacks, wrap=DistributedDataParallel)


def with_two_optimizers(data, callbacks, shard=False):
    model = Model()
    if shard:
        Fabric(accelerator="cpu", plugins=[Started()], devices=2, strategy="ddp").launch()
        for module in (model.body[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    optimizers = [torch.optim.Adam(layer.parameters(), 2e-2) for layer in model.body[::2]]
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, leap) for optimizer in optimizers]
    with LoopWatch(model, optimizers, scheduler=schedulers, callbacks=callbacks) as watch:
        for batch in data:
            watch.step(model, batch)
            if watch.should_stop:
                break
    return [param.full_tensor() if shard else param for param in model.parameters()]


def with_accelerate(data, callbacks):
    (optimizer,), (config,) = (bare := Model()).configure_optimizers()
    accelerator = new_accelerator(step_scheduler_with_optimizer=False)  # or it would take a step for each rank
    model, optimizer, scheduler = accelerator.prepare(bare, optimizer, config["scheduler"])
    with LoopWatch(model, optimizer, accelerator=accelerator, scheduler=scheduler, callbacks=callbacks) as watch:
        for batch in data:
            with accelerator.accumulate(model):
                watch.step(model, batch)
            if watch.should_stop:
                break
    return list(bare.parameters())


def with_hugging_face(data, callbacks):
    (optimizer,), (config,) = (model := Model()).configure_optimizers()
    trainer = over_batches(model, optimizer, config["scheduler"], data)
    if callbacks:
        watch_hf_trainer(trainer, callbacks)
    trainer.train()
    assert isinstance(trainer.model_wrapped, DistributedDataParallel) == (trainer.args.world_size > 1)
    return list(model.parameters())


class Case(NamedTuple):
    train: object
    ranks: int = 1
    cannot: frozenset = frozenset()


ENGINE = frozenset({"retry", "roll_back"})
ADAPTERS = {
    "trainer": Case(with_a_trainer),
    "manual optimization": Case(functools.partial(with_a_trainer, model=Manual)),
    "plain loop": Case(by_hand),
    "fabric": Case(lambda *args: by_hand(*args, fabric=Fabric(accelerator="cpu"))),
    "two optimizers": Case(with_two_optimizers),
    "accelerate": Case(with_accelerate),
    "hugging face": Case(with_hugging_face),
    "two optimizers with fsdp2": Case(functools.partial(with_two_optimizers, shard=True), 2),
    "accelerate with ddp": Case(with_accelerate, 2),
    "hugging face with ddp": Case(with_hugging_face, 2),
    "trainer with ddp": Case(lambda *args: with_a_trainer(*args, **spread("ddp")), 2),
    "plain loop with ddp": Case(by_hand_with_ddp, 2),
    "deepspeed 0": Case(functools.partial(with_deepspeed, stage=0), 2, ENGINE),
    "deepspeed 2": Case(functools.partial(with_deepspeed, stage=2), 2, ENGINE),
    "deepspeed 3": Case(functools.partial(with_deepspeed, stage=3), 2, ENGINE | {"report_divergence"}),
}


def marks_of(name):
    needs = {"deepspeed": needs_deepspeed, "fsdp2": needs_fsdp2, "hugging face": needs_its_trainer}
    return [mark for word, mark in needs.items() if word in name]


@pytest.fixture(params=[pytest.param(name, marks=marks_of(name)) for name in ADAPTERS])
def hold(request, job):
    """Runs a check on each of the adapter's ranks."""
    name = request.param
    return lambda check: check(0, name) if ADAPTERS[name].ranks == 1 else job.run(check, name)


def data_for(rank, name, spoil=None, **options):
    return own_batches(rank, spoil, on=(ADAPTERS[name].ranks - 1,), **options)


def outcomes(detector):
    return [(incident.step, incident.outcome) for incident in detector.incidents]


def declares(rank, name):
    ADAPTERS[name].train(data_for(rank, name, count=1), [declared := Declared()])
    abilities = {"retry", "roll_back", "report_divergence"}
    assert {ability for ability in abilities if not getattr(declared.traits, f"can_{ability}")} == ADAPTERS[name].cannot


def test_it_declares_what_it_can_do(hold):
    hold(declares)


def skips(rank, name):
    train = ADAPTERS[name].train
    watched = train(data_for(rank, name, put(NAN)), [detector := NanDetector(), StepSkipper()])
    assert outcomes(detector) == [(BAD, "skipped")]
    assert_equal(watched, train(data_for(rank, name, without_bad=True), []))


def test_a_skipped_step_is_as_if_its_batch_had_never_come(hold):
    hold(skips)


def retries(rank, name):
    train, _, cannot = ADAPTERS[name]
    watched = train(data_for(rank, name, put(NAN)), [detector := NanDetector(), StepSkipper(), cleaning()])
    assert outcomes(detector) == [(BAD, "skipped" if "retry" in cannot else "fallback")]
    assert_equal(watched, train(data_for(rank, name, put(0.0), without_bad="retry" in cannot), []))


def test_a_retried_step_is_as_if_its_batch_had_been_good(hold):
    hold(retries)


def stops(rank, name):
    train = ADAPTERS[name].train
    watched = train(data_for(rank, name, put(NAN)), [detector := NanDetector(on_incident="stop")])
    assert outcomes(detector) == [(BAD, "stopped")]
    assert_equal(watched, train(data_for(rank, name, count=BAD), []))
    with pytest.raises(NonFiniteError, match=f"step {BAD}"):
        train(data_for(rank, name, put(NAN)), [NanDetector()])


def test_a_stop_comes_before_the_weights_are_touched(hold):
    hold(stops)


def diverges(rank, name):
    (train, _, cannot), data = ADAPTERS[name], data_for(rank, name, count=2 * LEAP)
    watched = train(data, [detector := NanDetector()])
    assert_equal(watched, train(data, []))
    found = [(incident.kind, incident.outcome, abs(incident.onset - LEAP) <= 2) for incident in detector.incidents]
    assert found == ([] if "report_divergence" in cannot else [("divergence", "reported", True)])

    callbacks = [detector := NanDetector(), Rollback(on_divergence="rollback")]
    if "roll_back" in cannot:
        with pytest.raises(ValueError, match="Rollback does not work in this set-up"):
            train(data, callbacks)
    else:
        assert max(weight.abs().max() for weight in train(data, callbacks)) < 10 < watched[0].abs().max()
        assert [incident.outcome for incident in detector.incidents] == ["rolled_back"]


def test_a_finite_divergence_is_reported_by_the_detector_alone_and_rolled_back_on_request(hold):
    hold(diverges)


# These two are here for the processes, which have imported transformers by now.


def counts_tokens(rank):
    bad = (1, 3, 9, 14, 16, 29, 34, 39, 44)
    watch = watch_hf_trainer(trainer := language(bad, gradient_accumulation_steps=1))
    trainer.train()
    mended = language(bad, without_bad=True, gradient_accumulation_steps=1)
    mended.train_dataset = mended.train_dataset[16:]
    mended.train()
    assert watch.incidents[0].records == bad
    torch.testing.assert_close(trainer.model.state_dict(), mended.model.state_dict())


@needs_its_trainer
def test_hugging_face_counts_the_tokens_that_are_left_on_all_ranks(job):
    job.run(counts_tokens)


def takes_master_weights(rank):
    model = DictNet(None).half()
    optimizers = torch.optim.AdamW(model.parameters(), 1e-2), None
    trainer = on_digits(None, model, optimizers=optimizers, eval_strategy="epoch", save_strategy="epoch")
    watch = watch_hf_trainer(trainer)
    trainer.train()
    assert [incident.outcome for incident in watch.incidents] == ["fallback"]
    return list(model.parameters())


@needs_its_trainer
def test_hugging_face_goes_on_reducing_gradients_after_it_has_widened_the_weights(job):
    assert_equal(*job.run(takes_master_weights))
