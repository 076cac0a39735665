"""The real DeepSpeed engine on two CPU ranks. Lightning insists on CUDA, so a subclass leaves that check out."""

import contextlib
import functools
import importlib.util
import logging.handlers
import os

import pytest
import torch
import torch.distributed.nn
import torch.nn.functional as F
from jobs import assert_equal, own_batches, spread
from kit import BAD, IS_THOROUGH, NAN, Toy, fit, marked_line, put, scalars
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lightning_nanwatch import AdamEpsTuner, NanWatch, NonFiniteError, PrecisionFallback, Rollback, StepSkipper

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed") and not os.environ.get("NANWATCH_REQUIRE_DEEPSPEED"),
    reason="needs the deepspeed extra",
)

BEHIND_THE_SCALER = {"power": 1, "bad": (BAD - 1, BAD)}
"""In float16, bad gradients are routine until the scale is 1. The first of these batches takes it there."""


class OnCpu(DeepSpeedStrategy):
    def __init__(self, **options):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
        super().__init__(process_group_backend="gloo", logging_batch_size_per_gpu=6, **options)

    @property
    def root_device(self):
        return torch.device("cpu", self.local_rank)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def contrastive(model, x, y):
    features = torch.cat(torch.distributed.nn.all_gather(model.body(x) + x))
    scores = features @ features.T  # here
    return F.cross_entropy(scores.float() / 10, torch.arange(len(scores)))


def loss_alone(model, x, y):
    return F.mse_loss(model.body(x), y) + y.log().mean()  # here


def singular(model, x, y):
    return (model.body(x) * (y + 1)).square().sqrt().mean()  # here


def too_steep(model, x, y):
    return model.body(x).float().mean() * 1e9  # here


def train(rank, name, spoil, *callbacks, stage=2, precision="16-mixed", power=4, without_bad=False, **options):
    model = Toy(globals()[name], functools.partial(torch.optim.Adam, lr=1e-2))
    bad = options.pop("bad", (BAD,))
    data = own_batches(rank, spoil, bad=bad, without_bad=without_bad, count=options.pop("count", 8))
    strategy = OnCpu(stage=stage, initial_scale_power=power, hysteresis=1)
    return fit(model, data, *callbacks, precision=precision, **spread(strategy), **options)


def weights(finished):
    from deepspeed.utils import safe_get_full_fp32_param

    whole = [(safe_get_full_fp32_param(each), each) for each in finished.lightning_module.parameters()]
    return [(own if full is None else full).detach().clone() for full, own in whole]


def skip_one(rank, name, **options):
    spoil = put(500.0) if name == "contrastive" else put(-1.0, into="y")
    watched = train(rank, name, spoil, watch := NanWatch(), **options)
    clean = train(rank, name, spoil, without_bad=True, **options)
    scales = [getattr(each.strategy.model.optimizer, "cur_scale", 1) for each in (watched, clean)]
    return watch.incidents, (weights(watched), scales[0]), (weights(clean), scales[1])


@pytest.mark.parametrize(
    ("objective", "op", "options"),
    [
        (contrastive, "matmul", {}),
        (loss_alone, "log", {}),
        (singular, "sqrt", BEHIND_THE_SCALER),
        (loss_alone, "log", {"stage": 1}),
        (singular, "sqrt", {"precision": "bf16-mixed"}),
        (singular, "sqrt", {"stage": 0, "precision": "32-true"}),
        (loss_alone, None, {"stage": 3}),
    ],
)
def test_a_fault_is_named_and_its_step_left_out(job, objective, op, options):
    results = job.run(skip_one, objective.__name__, **options)
    for incidents, watched, clean in results:
        assert incidents == results[0][0]
        assert_equal(watched, clean)
    (incident,) = results[0][0]
    assert (incident.step, incident.op, incident.outcome) == (BAD, op, "skipped")
    assert incident.line == (op and marked_line(objective))
    if objective is contrastive:
        assert (incident.kind, incident.finite_in) == ("overflow", ("bfloat16", "float32"))
    else:
        assert incident.rank == 1


def collapse(rank):
    with pytest.raises(NonFiniteError) as raised:
        train(rank, "too_steep", None, NanWatch(), count=30)
    with pytest.raises(Exception, match="loss scale already at minimum"):
        train(rank, "too_steep", None, count=30)
    return raised.value.incident


def test_a_collapsing_scale_is_explained_before_deepspeed_gives_up(job):
    incident, _ = job.run(collapse)
    assert incident.step == 4  # the scale has fallen from 2**4 to 1
    assert (incident.phase, incident.kind) == ("backward", "overflow")
    assert (incident.line, incident.finite_in) == (marked_line(too_steep), ("bfloat16", "float32"))
    assert os.path.exists("nanwatch/last-good.ckpt")


def healthy(rank):
    options = {"power": 19, "count": 24, "accumulate_grad_batches": 2, "log_every_n_steps": 4}
    watched = train(rank, "loss_alone", None, watch := NanWatch(), logger=TensorBoardLogger(".", "", 0), **options)
    return watch.incidents, weights(watched), weights(train(rank, "loss_alone", None, **options))


def test_a_healthy_run_is_bit_identical_and_logged(job):
    (incidents, watched, bare), _ = job.run(healthy)
    assert not incidents
    assert_equal(watched, bare)
    curve = functools.partial(scalars, "version_0")
    norms = [curve(f"nanwatch.grad_norm/body.{name}")[11] for name in ("0.weight", "0.bias", "2.weight", "2.bias")]
    assert 0.01 < curve("nanwatch/grad_norm")[11] == pytest.approx(torch.tensor(norms).norm().item(), rel=1e-2)
    assert curve("nanwatch/grad_norm")[11] < 10
    assert 1 < curve("nanwatch/loss_scale")[11] < 2**19
    assert 0 < curve("nanwatch.activation_max/body.1")[11] <= 1


def refusals(rank):
    messages = []
    for callback in (PrecisionFallback(), Rollback(), AdamEpsTuner(), StepSkipper(spike_sigma=6)):
        with pytest.raises(ValueError, match="does not work in this set-up") as raised:
            train(rank, "loss_alone", None, callback)
        messages.append(str(raised.value).split()[0])
    return messages


def test_what_deepspeed_cannot_do_is_refused_at_the_start(job):
    assert job.run(refusals)[0] == ["PrecisionFallback", "Rollback", "AdamEpsTuner", "StepSkipper"]


def plain(model, x, y):
    return F.mse_loss(model.body(x), y)


def spoil_one(rank, fault, **options):
    name = {"batch": "plain", "loss": "loss_alone", "gradient": "singular"}[fault]
    spoil = put(NAN) if fault == "batch" else put(-1.0, into="y")
    watched = train(rank, name, spoil, watch := NanWatch(), count=6, **options)
    clean = train(rank, name, spoil, count=6, without_bad=True, **options)
    return watch.incidents, weights(watched), weights(clean)


@pytest.mark.parametrize(
    ("stage", "precision", "fault"),
    [
        (stage, precision, fault)
        for stage in range(4)
        for row, precision in enumerate(["16-mixed", "bf16-mixed", "32-true"])
        for column, fault in enumerate(["batch", "loss", "gradient"])
        if IS_THOROUGH or (stage + row + column) % 3 == 0  # a third of them holds every pair of values
    ],
)
def test_a_step_that_is_reported_as_skipped_left_the_weights_alone(job, stage, precision, fault):
    if (stage, precision, fault) == (3, "16-mixed", "gradient"):
        pytest.skip("without a replay, this is the scaler's routine overflow")
    options = BEHIND_THE_SCALER if (precision, fault) == ("16-mixed", "gradient") else {}
    for incidents, watched, clean in job.run(spoil_one, fault, stage=stage, precision=precision, **options):
        assert [(each.step, each.count, each.outcome) for each in incidents] == [(BAD, 1, "skipped")]
        assert_equal(watched, clean)


def healthy_in_stage_3(rank, precision):
    options = {"stage": 3, "precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 0.1}
    watched = train(rank, "plain", None, watch := NanWatch(), **options)
    return watch.incidents, weights(watched), weights(train(rank, "plain", None, **options))


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true"])
def test_the_check_that_stage_3_is_given_changes_no_bit_of_a_healthy_run(job, precision):
    for incidents, watched, bare in job.run(healthy_in_stage_3, precision):
        assert not incidents
        assert_equal(watched, bare)


class OtherRelease(Callback):
    """Turns ZeRO 3's optimizer into one that makes its check elsewhere, and may no longer have the name for it."""

    def __init__(self, keeps_the_name):
        self.keeps_the_name = keeps_the_name

    def on_fit_start(self, trainer, module):
        optimizer = trainer.strategy.model.optimizer
        known, name = type(optimizer), "_overflow_check_and_loss_scale_update"
        hidden = set() if self.keeps_the_name else {name}

        class Moved(known):
            def __getattribute__(self, wanted):
                if wanted in hidden:
                    raise AttributeError(wanted)
                return super().__getattribute__(wanted)

            def step(self, closure=None):
                vars(self).pop(name, None)
                self.__class__ = known
                known.step(self, closure)
                self.__class__ = Moved

        optimizer.__class__ = Moved


def without_a_veto(rank, keeps_the_name):
    callbacks = OtherRelease(keeps_the_name), (watch := NanWatch())
    logging.getLogger("lightning_nanwatch").addHandler(heard := logging.handlers.BufferingHandler(100))
    with contextlib.suppress(NonFiniteError):
        train(rank, "loss_alone", put(-1.0, into="y"), *callbacks, stage=3, precision="bf16-mixed")
    logging.getLogger("lightning_nanwatch").removeHandler(heard)
    return watch.incidents, [record.getMessage() for record in heard.buffer]


@pytest.mark.parametrize(("keeps_the_name", "warning"), [(False, "cannot be skipped"), (True, "told to skip")])
def test_a_step_that_could_not_be_vetoed_is_not_reported_as_skipped(job, keeps_the_name, warning):
    ((incident,), said), _ = job.run(without_a_veto, keeps_the_name)
    assert any(warning in message for message in said)
    assert incident.outcome != "skipped"
    assert "untouched" not in incident.action
