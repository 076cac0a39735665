"""A loss that raises on one rank, ``join``, and communication hooks that keep state."""

import contextlib
import inspect

import pytest
import torch
import torch.distributed as dist
from jobs import Started, assert_equal, own_batches, spread, weights_of
from kit import NAN, Toy, fit, put, seed
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from lightning_nanwatch import LoopWatch, NanWatch, StepSkipper
from lightning_nanwatch.base.ranks import Ranks

needs_several_calls = pytest.mark.skipif(
    "preserve_version_counter" not in inspect.getsource(DistributedDataParallel),
    reason="in this torch a second call of the wrapper breaks a batch norm's backward pass, also in a bare loop",
)


def wrapped(width=12, **options):
    Fabric(accelerator="cpu", plugins=[Started()], devices=2, strategy="ddp").launch()
    seed()
    layers = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3)
    return DistributedDataParallel(nn.Sequential(*layers), **options)


def two_views_and_a_teacher(model, raises_at):
    """It calls the wrapper three times, the last without gradients, and checks the target at one point."""

    def loss_fn(batch):
        x, y = batch

        def check(point):
            if point == raises_at and not y.isfinite().all():
                raise ValueError("the target is damaged")

        check(0)
        views = model(torch.cat([x, x.flip(1)]))
        check(1)
        with torch.no_grad():
            first = model(x)
        check(2)
        with torch.no_grad():
            second = model(-x)
        check(3)
        return (views[:6] - y).square().mean() + (views[6:] - first - second).square().mean()

    return loss_fn


def raising(rank, raises_at, bad, options):
    results = []
    for without_bad in (False, True):
        model = wrapped(**options)
        with LoopWatch(model, torch.optim.SGD(model.parameters(), 0.05), callbacks=[StepSkipper()]) as watch:
            for batch in own_batches(rank, put(NAN, into="y"), bad=[bad], count=5, without_bad=without_bad):
                watch.step(two_views_and_a_teacher(model, raises_at[rank]), batch)
        results.append([param.detach() for param in model.parameters()])
    return results


@needs_several_calls
@pytest.mark.parametrize(
    ("raises_at", "bad", "options"),
    [(0, 0, {}), (0, 1, {}), (1, 0, {}), (1, 2, {"find_unused_parameters": True}), (2, 1, {}), (3, 3, {})],
)
def test_a_loss_that_raises_around_any_call_of_the_model_costs_that_step_alone(job, raises_at, bad, options):
    for skipped, never_had_it in job.run(raising, (None, raises_at), bad, options):
        assert_equal(skipped, never_had_it)


def raising_on_both(rank):
    model = wrapped()

    def loss_fn(batch):
        x, y = batch
        assert rank or y.isfinite().all()
        output = model(torch.cat([x, x]))
        assert y.isfinite().all()
        return (output[:6] - y).square().mean()

    with LoopWatch(model, torch.optim.SGD(model.parameters(), 0.05), callbacks=[StepSkipper()], accumulate=2) as watch:
        for batch in own_batches(rank, put(NAN, into="y"), bad=[2, 5], on=[0, 1]):
            watch.step(loss_fn, batch)
    return [param.detach() for param in model.parameters()], sum(incident.count for incident in watch.incidents)


def test_ranks_that_raise_at_different_points_of_an_accumulation_stay_in_step(job):
    zero, one = job.run(raising_on_both)
    assert_equal(zero[0], one[0])
    assert zero[1] == 2


def healthy(rank):
    results = []
    for is_watched in (True, False):
        model = wrapped()
        optimizer, loss_fn = torch.optim.SGD(model.parameters(), 0.05), two_views_and_a_teacher(model, None)
        with LoopWatch(model, optimizer) if is_watched else contextlib.nullcontext() as watch:
            for batch in own_batches(rank, count=4):
                if is_watched:
                    watch.step(loss_fn, batch)
                else:
                    optimizer.zero_grad()
                    loss_fn(batch).backward()
                    optimizer.step()
        results.append(model.state_dict())
    return results


@needs_several_calls
def test_a_healthy_loop_keeps_the_weights_and_buffers_of_every_rank(job):
    for watched, bare in job.run(healthy):
        assert_equal(watched, bare)


def joining(rank):
    model = wrapped()
    watch = LoopWatch(model, optimizer := torch.optim.SGD(model.parameters(), 0.05))
    with pytest.raises(ValueError, match=r"model\.join\(\)"), model.join():
        watch.step(lambda x: model(x).square().mean(), torch.rand(6, 3))
    with pytest.raises(ValueError, match=r"model\.join\(\)"), model.join():
        LoopWatch(model, optimizer)
    return watch.state_dict()["steps"]


def test_join_is_refused_before_any_step(job):
    assert job.run(joining) == [0, 0]


class Smoothing:
    """A hook whose state is one large tensor that it writes in place, and a count."""

    def __init__(self):
        self.average, self.count = None, 0

    def hook(self, state, bucket):
        if self.count == 1:  # the buckets have their final order from the second step on
            self.average = torch.zeros_like(bucket.buffer())
        if self.count:
            bucket.set_buffer(self.average.lerp_(bucket.buffer(), 1 / self.count).clone())
        self.count += 1
        return default_hooks.allreduce_hook(None, bucket)


def register(model, kind):
    if kind == "smoothing":
        model.register_comm_hook(None, Smoothing().hook)
    else:
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)


def hooked_loop(rank, kind, without_bad):
    register(model := wrapped(2000), kind)
    with LoopWatch(model, torch.optim.SGD(model.parameters(), 1e-4), callbacks=[StepSkipper()]) as watch:
        for batch in own_batches(rank, put(NAN), bad=[3, 6], without_bad=without_bad):
            watch.step(lambda batch: (model(batch[0]) - batch[1]).square().mean(), batch)
    return [param.detach() for param in model.parameters()]


def hooked_trainer(rank, kind, without_bad):
    hooking = LambdaCallback(on_train_start=lambda trainer, _: register(trainer.strategy.model, kind))
    data = own_batches(rank, put(NAN), without_bad=without_bad)
    return weights_of(fit(Toy(), data, StepSkipper(), hooking, **spread("ddp")))


@pytest.mark.parametrize(
    ("train", "kind"), [(hooked_loop, "PowerSGD"), (hooked_loop, "smoothing"), (hooked_trainer, "PowerSGD")]
)
def test_a_skipped_step_leaves_no_trace_in_a_communication_hook(job, train, kind):
    assert_equal(job.run(train, kind, False), job.run(train, kind, True))


def compressed(rank, trouble):
    register(model := wrapped(), "PowerSGD")
    optimizer = torch.optim.SGD(model.parameters(), 3.0 if trouble == "divergence" else 0.05, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**13, growth_interval=2)
    half = {"autocast": torch.float16, "scaler": scaler} if trouble == "overflow" else {}
    with LoopWatch(model, optimizer, callbacks=[NanWatch()], **half) as watch:
        for batch in own_batches(rank) * 8:
            loss = watch.step(lambda batch: (model(batch[0]) - batch[1]).square().mean(), batch)
    return loss.item(), [incident.outcome for incident in watch.incidents]


@pytest.mark.parametrize(("trouble", "outcomes"), [("divergence", ["rolled_back"]), ("overflow", [])])
def test_powersgd_goes_on_learning_after_a_rollback_and_after_a_routine_overflow(job, trouble, outcomes):
    (loss, seen), _ = job.run(compressed, trouble)
    assert seen == outcomes
    assert loss < 0.3


def gathering(rank):
    """There is no second GPU here, so the CPU plays an accelerator that has a current device."""
    wrapped()
    current, seen, gather = [0], [], dist.all_gather_object

    @contextlib.contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(torch.cpu, "device", select, raising=False)
        patches.setattr(dist, "all_gather_object", lambda *args: (seen.append(current[-1]), gather(*args)))
        gathered = Ranks(torch.device("cpu", rank), rank, 2).gather(rank)
    return gathered, seen, current


def test_objects_are_sent_from_the_models_device_and_the_current_one_stays(job):
    assert job.run(gathering) == [([0, 1], [0], [0]), ([0, 1], [1], [0])]
