import functools
import io
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, batches, events, fit, fp16, put, scalars
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from PIL import Image
from torch import nn, optim

from lightning_nanwatch import GradNormLogger


class Reference(Callback):
    """Norms in float64, from the gradients as the last backward pass of each step left them."""

    def __init__(self, order=2.0):
        self.order, self.steps = order, {}

    def on_after_backward(self, trainer, module):
        scale = trainer.scaler.get_scale() if trainer.scaler else 1
        gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
        self.steps.setdefault(trainer.fit_loop.epoch_loop._batches_that_stepped, {}).update(
            {name: each.to_dense().abs().double().norm(self.order).item() / scale for name, each in gradients.items()}
        )

    def total(self, step):
        return torch.tensor(list(self.steps[step].values()), dtype=torch.float64).norm(self.order).item()


class Unusual(Toy):
    """Sparse and complex gradients, and tied weights."""

    def __init__(self):
        super().__init__(optimizer=functools.partial(optim.SGD, lr=0.01), table=lambda: nn.Embedding(4, 3, sparse=True))
        self.phase, self.twin = nn.Parameter(torch.ones(3) * (1 + 2j)), nn.Linear(3, 10)
        self.twin.weight = self.body[0].weight

    def loss(self, x, y):
        h = self.body(x + self.table(torch.tensor([0, 1, 1, 1, 2, 0])))
        return (h * self.phase - y).abs().mean() + self.twin(x).square().mean()


class TwoOptimizers(Toy):
    """Clips by hand."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [optim.Adam(self.body[index].parameters()) for index in (0, 2)]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.zero_grad()
                self.manual_backward(self.loss(*batch))
                nn.utils.clip_grad_norm_(self.parameters(), 0.01)
                optimizer.step()


class ClipsInItsHook(Toy):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 0.01)


@pytest.mark.parametrize("order", [2.0, 1.0, math.inf])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Toy, lambda: {"gradient_clip_val": 0.01, "accumulate_grad_batches": 2}),
        (Toy, fp16),
        (functools.partial(Toy, optimizer=functools.partial(optim.AdamW, fused=True)), fp16),
        (
            functools.partial(
                Toy, lambda model, x, y: model.body(x).sum() * 1e25, functools.partial(optim.SGD, lr=1e-30)
            ),
            dict,
        ),
        (Unusual, dict),
        (TwoOptimizers, dict),
        (ClipsInItsHook, fp16),
    ],
)
def test_norms_are_unscaled_and_from_before_clipping(make, options, order):
    board, reference = TensorBoardLogger("."), Reference(order)
    logger = GradNormLogger(norm_type=order)
    fit(make(), batches(count=12), logger, reference, logger=board, log_every_n_steps=3, **options())
    logged = range(2, len(reference.steps), 3)
    largest = {step: max(reference.total(step - back) for back in range(3)) for step in logged}
    assert scalars(board.log_dir, "nanwatch/grad_norm") == pytest.approx({s: reference.total(s) for s in logged}, 1e-5)
    assert scalars(board.log_dir, "nanwatch/grad_norm_max") == pytest.approx(largest, 1e-5)
    for name in reference.steps[0]:
        expected = {step: reference.steps[step][name] for step in logged}
        assert scalars(board.log_dir, f"nanwatch.grad_norm/{name}") == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(
    ("make", "options", "rate"),
    [
        (Toy, {"gradient_clip_val": 20.0}, 0.25),
        (Toy, {"gradient_clip_val": 20.0, "gradient_clip_algorithm": "value"}, 0.25),
        (TwoOptimizers, {}, 1),
    ],
)
def test_how_often_clipping_bites(make, options, rate):
    board = TensorBoardLogger(".")
    fit(make(), batches(put(1e4, into="y"), bad=[1, 5]), GradNormLogger(every_n_steps=8), logger=board, **options)
    assert scalars(board.log_dir, "nanwatch/clip_rate") == {7: rate}


def test_the_loss_scale_is_logged_and_overflowed_steps_are_left_out():
    board = TensorBoardLogger(".")
    fit(Toy(), batches(), GradNormLogger(every_n_steps=1), logger=board, **fp16(2.0**19))
    scales, norms = scalars(board.log_dir, "nanwatch/loss_scale"), scalars(board.log_dir, "nanwatch/grad_norm")
    assert [scales[0], scales[1]] == [2**19, 2**18]
    assert sorted(norms)[:-1] == [step for step in range(7) if scales[step + 1] == scales[step]]


def test_alone_it_stops_nothing():
    assert fit(Toy(), batches(put(NAN)), GradNormLogger(every_n_steps=1), logger=CSVLogger(".")).global_step == 8


def test_every_logger_gets_the_scalars_and_the_progress_bar_none():
    loggers = [TensorBoardLogger("a"), TensorBoardLogger("b", prefix="run"), CSVLogger("c")]
    finished = fit(Toy(), batches(), GradNormLogger(every_n_steps=4), logger=loggers)
    assert scalars(loggers[0].log_dir, "nanwatch/grad_norm") == scalars(loggers[1].log_dir, "run-nanwatch/grad_norm")
    assert "nanwatch.grad_norm/body.0.bias" in Path(loggers[2].log_dir, "metrics.csv").read_text()
    assert finished.callback_metrics == finished.progress_bar_metrics == {}


def test_patterns_choose_the_curves_and_one_that_matches_nothing_suggests_names():
    board = TensorBoardLogger(".")
    fit(
        Toy(),
        batches(),
        GradNormLogger(every_n_steps=4, include=["body.0", "*2.bias"], exclude="*0.bias"),
        logger=board,
    )
    tags = {tag.partition("/")[2] for tag in events(board.log_dir).Tags()["scalars"] if tag.startswith("nanwatch.")}
    assert tags == {"body.0.weight", "body.2.bias"}
    with pytest.raises(ValueError, match="'bodi.0' matches nothing.*'body.0'"):
        fit(Toy(lambda model, x, y: F.mse_loss(x, y)), batches(), GradNormLogger(include="bodi.0"))


def test_one_blow_up_does_not_blank_the_rest_of_the_map():
    def earlier_steps(last_gain):
        model = Toy(lambda model, x, y: model.body(x).mean() * (last_gain if model.global_step == 7 else 1))
        finished = fit(model, batches(count=8), GradNormLogger(), logger=True, log_every_n_steps=1)
        drawn = events(finished.logger.log_dir).Images("nanwatch/grad_norm_map")[-1]
        picture = Image.open(io.BytesIO(drawn.encoded_image_string))
        return picture.crop((0, 0, picture.width // 2, picture.height)).tobytes()

    assert earlier_steps(1e12) == earlier_steps(1)
