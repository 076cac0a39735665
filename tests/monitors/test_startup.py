import contextlib
import functools
import warnings

import pytest
import torch
from kit import Toy, batches, fit, fp16
from torch import nn, optim

from lightning_nanwatch import NanDetector, NanWatch


def warnings_of(model, *, raises=None, **options):
    with warnings.catch_warnings(record=True) as caught, pytest.raises(raises) if raises else contextlib.nullcontext():
        warnings.simplefilter("always")
        fit(model, batches(count=25), NanDetector(), **options)
    return [str(warning.message) for warning in caught if "NanWatch" in str(warning.message)]


def warm_up(interval):
    def make(parameters):
        optimizer = optim.Adam(parameters)
        return [optimizer], [
            {"scheduler": optim.lr_scheduler.LambdaLR(optimizer, lambda n: n / 100), "interval": interval}
        ]

    return make


def test_a_model_that_casts_itself():
    model = Toy(lambda model, x, y: model.body.half()(x.half()).float().mean(), functools.partial(optim.SGD, lr=0.1))
    (warning,) = warnings_of(model)
    assert "body.0.weight changed from float32 to float16" in warning


def test_half_parameters_under_mixed_precision():
    (warning,) = warnings_of(Toy().half(), raises=ValueError, **fp16())
    assert "expects float32 parameters" in warning


def test_a_learning_rate_that_stays_at_zero_but_not_a_warm_up():
    (warning,) = warnings_of(Toy(optimizer=warm_up("epoch")))
    assert "'interval': 'step'" in warning
    assert not warnings_of(Toy(optimizer=warm_up("step")))


def test_weights_that_never_move():
    (warning,) = warnings_of(Toy(lambda model, x, y: model.body(x).detach().requires_grad_().mean()))
    assert "No weight has moved" in warning


def test_trainable_parameters_without_an_optimizer_but_not_frozen_ones():
    model = Toy(head=lambda: nn.Linear(3, 3))
    model.make_optimizer = lambda _: optim.Adam(model.body.parameters())
    (warning,) = warnings_of(model)
    assert "head.weight and head.bias" in warning
    model.head.requires_grad_(False)
    assert not warnings_of(model)


@pytest.mark.parametrize("options", [dict, fp16])
def test_an_override_that_never_calls_its_closure_ends_in_lightnings_own_error(options):
    class Forgetful(Toy):
        def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
            torch.zeros(())

    with pytest.raises(Exception, match="The closure hasn't been executed"):
        fit(Forgetful(), batches(), NanWatch(), **options())
