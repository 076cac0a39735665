"""An accelerator reads tensors in other ways than the host, and has to come to the same numbers."""

import math

import hardware
import pytest
import torch
from kit import Toy, batches, fit, scalars
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_nanwatch import NanWatch
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.layer_statistics import take_reading
from lightning_nanwatch.numerics.norms import partial_norms

pytestmark = hardware.needs_a_device
LAYOUTS = {
    "contiguous": lambda values: values,
    "transposed": lambda values: values.mT,
    "sliced": lambda values: values[..., 1:],
    "expanded": lambda values: values[None].expand(2, -1, -1, -1),
}


def activations(dtype=torch.float32):
    values = torch.randn(10, 90, 100, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[7, 13, 57] = -77
    return values


def summary(values, layout="contiguous", **options):
    reading = take_reading(LAYOUTS[layout](values.to(hardware.TYPE)), **options)
    return reading.completed(to_host(reading.tensors)).whole


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_peak_and_the_rms_are_those_of_all_values(layout, dtype):
    exact = LAYOUTS[layout](activations(dtype)).double()
    found = summary(activations(dtype), layout)
    assert found.peak == 77 and found == pytest.approx(
        (77, exact.square().mean().sqrt().item(), exact.numel(), 0), rel=1e-4
    )


@pytest.mark.parametrize("value", [math.nan, -math.inf, torch.finfo(torch.float32).min])
def test_a_thorough_reading_sees_past_masks_and_nan(value):
    values = activations()
    values[:, :, :3] = value
    found = summary(values, thorough=True)
    assert (found.peak, found.non_finite) == (77, 0 if math.isfinite(value) else 2700)
    assert found == pytest.approx(take_reading(values).whole, rel=1e-4)


def test_one_nan_is_never_missed_and_hides_no_other_samples_peak():
    values = activations()
    values[2, 0, 1] = math.nan
    found = summary(values)
    assert (found.peak, found.non_finite) == (77, 1)


def test_tensors_of_any_kind_come_to_the_host_bit_for_bit():
    given = [torch.ones(3).half(), torch.tensor(2**40 + 1), torch.ones(0), torch.rand(2, 3).T, torch.tensor([True])]
    torch.testing.assert_close(to_host([each.to(hardware.TYPE) for each in given]), given, rtol=0, atol=0)


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_partial_norms_keep_their_order_over_dtypes_and_devices(order):
    given = [torch.full((4,), 2.0), torch.ones(0), torch.full((3,), -3.0).half(), torch.ones(5)]
    found = partial_norms(
        [*(each.to(hardware.TYPE) for each in given[:3]), given[3]], order, torch.device(hardware.TYPE)
    )
    expected = [2, 0, 3, 1] if order == math.inf else [4 * 2**order, 0, 3 * 3**order, 5]
    assert found.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("interval", [1, 3])
def test_a_masked_layer_is_logged_exactly_from_the_first_time_on(interval):
    class Masked(nn.Module):
        def forward(self, x):
            values = activations().to(x.device)
            values[:, :, 0] = -math.inf
            return values

    model = Toy(lambda model, x, y: model.body(x).mean() + model.masked(x).exp().mean(), masked=Masked)
    logger = TensorBoardLogger(".")
    fit(model, batches(count=3), NanWatch(), logger=logger, log_every_n_steps=interval, deterministic=True)
    torch.use_deterministic_algorithms(False)
    assert set(scalars(logger.log_dir, "nanwatch.activation_max/masked").values()) == {77}
    assert set(scalars(logger.log_dir, "nanwatch.activation_non_finite/masked").values()) == {900}
    assert len(scalars(logger.log_dir, "nanwatch.sqrt_v_over_eps/optimizer0.group0")) == 3 // interval
