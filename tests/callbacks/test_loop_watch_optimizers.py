"""LoopWatch in the loops that people write: several optimizers, accelerate, averages, further results, evaluation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hugging_face import forget_accelerate, new_accelerator
from jobs import assert_equal
from kit import NAN, batches, is_finite, put, seed
from loops import BAD, Net, by_hand, loader_for, optimizer_for
from torch import nn
from torch.optim.lr_scheduler import LinearLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lightning_nanwatch import LoopWatch, NanWatch, Rollback, StepSkipper


@pytest.fixture(autouse=True)
def _leave_no_accelerator():
    yield
    forget_accelerate()


def matrices_and_biases(model):
    matrices, biases = ([param for param in model.parameters() if param.dim() == dims] for dims in (2, 1))
    return [getattr(torch.optim, "Muon", torch.optim.RMSprop)(matrices, 0.01), torch.optim.AdamW(biases, 0.01)]


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_optimizers_that_step_together_are_bit_identical(dtype):
    def parts():
        optimizers = matrices_and_biases(model := Net(None))
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=4, enabled=dtype is not None)
        return model, optimizers, [LinearLR(optimizer) for optimizer in optimizers], scaler

    bare, optimizers, schedulers, bare_scaler = parts()
    for batch in loader_for(None):
        bare.zero_grad()
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = bare(*batch)
        bare_scaler.scale(loss).backward()
        for optimizer in optimizers:
            bare_scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(bare.parameters(), 0.5)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            bare_scaler.step(optimizer)
            scheduler.step()
        bare_scaler.update()
    model, optimizers, schedulers, scaler = parts()
    with LoopWatch(model, optimizers, scheduler=schedulers, autocast=dtype, scaler=scaler, clip_norm=0.5) as watch:
        for batch in loader_for(None):
            watch.step(lambda batch: model(*batch), batch)
    assert_equal((model.state_dict(), scaler.state_dict()), (bare.state_dict(), bare_scaler.state_dict()))
    assert watch.summary.status == "healthy"


def test_if_only_the_last_optimizers_gradients_are_bad_none_steps():
    optimizers = matrices_and_biases(model := Net(None))
    before, bias = copy.deepcopy(model.state_dict()), model.layers[3].bias
    watch = LoopWatch(model, optimizers, callbacks=[StepSkipper()])
    watch.step(lambda batch: model(*batch) + (bias * 0).sqrt().sum(), next(iter(loader_for(None))))
    assert_equal(model.state_dict(), before)
    assert (watch.incidents[0].op, watch.incidents[0].action) == ("sqrt", "step skipped, weights untouched")


def gan(trouble, *, is_watched, epochs=2):
    seed()
    generator, critic = nn.Linear(8, 64), nn.Sequential(nn.Linear(64, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
    model, loader = nn.ModuleDict({"generator": generator, "critic": critic}), loader_for(trouble)
    optimizers = [torch.optim.Adam(part.parameters(), 3e-3) for part in (generator, critic)]
    schedulers = [LinearLR(optimizer, total_iters=100) for optimizer in optimizers]
    watch = LoopWatch(model, optimizers, scheduler=schedulers, dataloader=loader) if is_watched else None

    def critic_loss(batch):
        fake = generator(torch.randn(len(batch[0]), 8)).detach()
        return F.softplus(-critic(batch[0])).mean() + F.softplus(critic(fake)).mean()

    def generator_loss(noise):
        return 100 * F.softplus(-critic(generator(noise))).mean()

    for batch in (batch for _ in range(epochs) for batch in loader):
        turns = (generator_loss, torch.randn(32, 8)), (critic_loss, batch)
        for (loss_fn, given), optimizer, scheduler in zip(turns, optimizers, schedulers, strict=True):
            if watch:
                watch.step(loss_fn, given, optimizer=optimizer)
            else:
                optimizer.zero_grad()
                loss_fn(given).backward()
                optimizer.step()
                scheduler.step()
    if watch:
        watch.close()
    return model, watch


def test_optimizers_that_take_turns_are_bit_identical_and_their_losses_are_not_compared():
    model, watch = gan(None, is_watched=True, epochs=3)
    assert_equal(model.state_dict(), gan(None, is_watched=False, epochs=3)[0].state_dict())
    assert watch.summary.status == "healthy"


def test_optimizers_that_take_turns_on_a_batch_name_its_samples_and_its_place():
    model, watch = gan("missing values", is_watched=True)
    (incident,) = watch.incidents
    assert (list(incident.records), incident.outcome) == (BAD, "filtered")
    assert watch.state_dict()["batches"] == 40
    assert is_finite(model)


class Normalizer:
    def __init__(self):
        self.count, self.total = 0, torch.zeros(3)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_rollback_restores_outside_parameters_and_what_it_was_given_or_says_that_it_has_not(is_given, caplog):
    model, temperature, normalizer = nn.Linear(3, 3), torch.ones(1, requires_grad=True), Normalizer()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.01)
    callbacks = [NanWatch(), Rollback(every_n_steps=4)]
    watch = LoopWatch(model, optimizer, also_restore=[average, normalizer] if is_given else [], callbacks=callbacks)
    states = []
    for at, batch in enumerate(batches(count=7)):
        states.append(copy.deepcopy((temperature.detach(), average.state_dict(), normalizer.state_dict())))
        if at == 6:
            temperature.data.fill_(NAN)
        watch.step(lambda batch: F.mse_loss(model(batch[0]) / temperature, batch[1]), batch)
        if at < 6:
            average.update_parameters(model)
            normalizer.count += 1
            normalizer.total += batch[0].sum(0)
    assert "rolled back to step 4" in watch.incidents[0].action
    assert_equal(temperature.detach(), states[4][0])
    assert_equal((average.state_dict(), normalizer.state_dict()), states[4 if is_given else 6][1:])
    assert ("also_restore" in caplog.text) != is_given


def test_further_results_come_back_and_are_none_for_a_pass_that_raised():
    model = nn.Linear(3, 3)
    watch = LoopWatch(model, torch.optim.SGD(model.parameters(), 0.1), callbacks=[StepSkipper()])

    def loss_and_mean(batch):
        normal = torch.distributions.Normal(model(batch[0]), 1.0)
        return -normal.log_prob(batch[1]).mean(), normal.mean

    results = [watch.step(loss_and_mean, batch) for batch in batches(put(NAN), count=6)]
    assert [mean is None for _, mean in results] == [bool(loss.isnan()) for loss, _ in results]
    assert [mean is None for _, mean in results] == [False] * 4 + [True, False]


def test_an_evaluation_leaves_bad_samples_out_and_changes_nothing_in_training():
    def run(evaluates):
        optimizer, scheduler = optimizer_for(None, model := Net(None))
        with LoopWatch(model, optimizer, scheduler=scheduler) as watch:
            for at, batch in enumerate(loader_for(None)):
                watch.step(lambda batch: model.train()(*batch), batch)
                if evaluates and at == 10:
                    x, y = loader_for("missing values").dataset[:32]
                    loss = watch.evaluate(
                        lambda batch: F.cross_entropy(model.eval().layers(batch[0]), batch[1]), (x, y)
                    )
                    is_good = x.isfinite().all(1)
                    assert loss == F.cross_entropy(model.layers(x[is_good]), y[is_good])
                    assert not loss.requires_grad
        return model.state_dict(), watch.incidents

    weights, (incident,) = run(True)
    assert (incident.stage, incident.kind, incident.outcome) == ("validate", "bad_data", "filtered")
    assert_equal(weights, run(False)[0])


def test_an_evaluation_that_overflows_in_float16_runs_wider_from_then_on():
    model, scaler = nn.Linear(3, 3), torch.amp.GradScaler("cpu")
    watch = LoopWatch(model, torch.optim.SGD(model.parameters(), 0.1), autocast=torch.float16, scaler=scaler)
    outputs = [watch.evaluate(model, torch.full((2, 3), size)) for size in (1.0, 1e6, 1.0)]
    assert [output.dtype for output in outputs] == [torch.float16, torch.bfloat16, torch.bfloat16]
    assert outputs[1].isfinite().all()


def accelerated(trouble, *, is_watched, scale=128.0, **options):
    accelerator, bare = new_accelerator(**options), Net(trouble)
    if accelerator.scaler is not None:
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    model, optimizer, scheduler, loader = accelerator.prepare(bare, *optimizer_for(trouble, bare), loader_for(trouble))
    clip_norm = None if trouble else 0.5
    parts = {"accelerator": accelerator, "scheduler": scheduler, "dataloader": loader, "clip_norm": clip_norm}
    watch = LoopWatch(model, optimizer, **parts) if is_watched else None
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            if watch:
                watch.step(lambda batch: model(*batch), batch)
                continue
            accelerator.backward(model(*batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    if watch:
        watch.close()
    return bare, scheduler, accelerator, watch


@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_an_accelerate_loop_is_bit_identical(precision):
    """The 20 batches leave a short accumulation at the end of each epoch, and the scaler overflows at first."""
    options = {"mixed_precision": precision, "gradient_accumulation_steps": 3, "scale": 2.0**21}
    watched, bare = (accelerated(None, is_watched=is_watched, **options) for is_watched in (True, False))
    assert_equal(watched[0].state_dict(), bare[0].state_dict())
    assert watched[1].state_dict() == bare[1].state_dict()
    assert (bare[1].scheduler.last_epoch < 14) == (precision == "fp16")


@pytest.mark.parametrize("trouble", ["divergence", "overflow"])
def test_under_accelerate_a_trouble_ends_as_in_a_plain_loop(trouble):
    precision = "fp16" if trouble == "overflow" else "no"
    model, _, accelerator, watch = accelerated(trouble, is_watched=True, mixed_precision=precision)
    expected_model, expected = by_hand(trouble)
    assert [(one.records, one.outcome) for one in watch.incidents] == [(one.records, one.outcome) for one in expected]
    assert_equal(model.state_dict(), expected_model.state_dict())
    accelerator.save_state("state")
    new_accelerator(mixed_precision=precision).load_state("state")


def test_a_prepared_loader_with_its_own_collate_function_names_samples_after_they_were_moved():
    accelerator, model = new_accelerator(), Net(None)
    data = loader_for("missing values").dataset
    loader = torch.utils.data.DataLoader(data, 32, collate_fn=lambda rows: torch.utils.data.default_collate(rows))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.02), loader)
    watch = LoopWatch(model, optimizer, accelerator=accelerator, dataloader=loader)
    for x, y in loader:
        watch.step(lambda batch: model(*batch), (x.clone(), y.clone()))  # as a move to a GPU would
    assert list(watch.incidents[0].records) == BAD


def take_turns(watch, model, *optimizers):
    for optimizer in optimizers:
        watch.step(lambda batch: model(*batch), next(iter(loader_for(None))), optimizer=optimizer)


def prepared(model, optimizer, **options):
    accelerator = new_accelerator()
    return LoopWatch(*accelerator.prepare(model, optimizer), accelerator=accelerator, **options)


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (lambda m, a, b: LoopWatch(m, []), "no optimizer"),
        (lambda m, a, b: LoopWatch([m], a), "ModuleDict"),
        (lambda m, a, b: LoopWatch(m, [a, a]), "twice"),
        (lambda m, a, b: take_turns(LoopWatch(m, a), m, b), "one that LoopWatch was given"),
        (lambda m, a, b: take_turns(LoopWatch(m, [a, b], accumulate=2), m, a, b), "for another optimizer"),
        (lambda m, a, b: take_turns(LoopWatch(m, [a, b], scheduler=[LinearLR(a), LinearLR(b)][0]), m, a), "scheduler="),
        (lambda m, a, b: LoopWatch(m, a, also_restore=[torch.ones(1)]), "state_dict"),
        (lambda m, a, b: LoopWatch(m, a, accelerator="cpu"), "accelerate.Accelerator"),
        (lambda m, a, b: LoopWatch(m, a, accelerator=new_accelerator()), r"as accelerator.prepare\(\) has returned"),
        (lambda m, a, b: prepared(m, a, accumulate=2), "gradient_accumulation_steps"),
        (lambda m, a, b: prepared(m, a).step(m, None, update_now=True), "Leave update_now out"),
    ],
)
def test_a_mistake_is_named(mistake, named):
    with pytest.raises(ValueError, match=named):
        mistake(model := Net(None), *matrices_and_biases(model))
