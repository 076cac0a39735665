import math

import pytest
import torch

from lightning_nanwatch.numerics.norms import sum_of_squares
from lightning_nanwatch.numerics.value_range import ValueRange, non_finite, non_finite_kind, range_of

CPU = torch.device("cpu")


def assorted():
    generator = torch.Generator().manual_seed(0)
    dense = [torch.randn(shape, generator=generator) * 100 for shape in [(), (0,), (3,), (5, 7), (200, 100)]]
    repeated = torch.sparse_coo_tensor([[1, 1, 2]], [1.0, 2.0, 3.0], (4,))
    return [*dense, dense[3].T, dense[4].half(), dense[2].bfloat16(), dense[2].double(), dense[3] * 1j, repeated]


def test_the_sum_of_squares_is_that_of_float64():
    exact = sum(each.to_dense().abs().double().square().sum() for each in assorted())
    assert sum_of_squares(assorted(), CPU).item() == pytest.approx(exact.item(), rel=1e-5)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("index", [0, *range(2, 10)])
def test_one_bad_element_anywhere_shows(index, value):
    tensors = assorted()
    tensors[index] = tensors[index].clone()
    tensors[index][(-1,) * tensors[index].dim()] = value
    assert not sum_of_squares(tensors, CPU).isfinite()
    assert non_finite_kind(tensors[index]) == str(value)


def test_a_mask_does_not_hide_the_finite_range():
    span = range_of(torch.tensor([-math.inf, -3.0, 2.0, math.nan]))
    assert (span.low, span.high, span.peak, span.worst) == (-3, 2, 3, "nan")


@pytest.mark.parametrize("shape", [(5_000_001,), (1, 7, 700_001), (3_000, 2_000)])
def test_a_tensor_that_is_read_in_pieces_is_read_whole(shape):
    values = torch.zeros(shape)
    values.view(-1)[[0, 1, -2, -1]] = torch.tensor([-3.0, math.inf, 9.0, math.nan])
    assert range_of(values) == ValueRange(-3, 9, "nan")
    assert torch.equal(non_finite(values), ~values.isfinite())
