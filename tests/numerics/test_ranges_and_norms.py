import math

import pytest
import torch

from lightning_nanwatch.base.nesting import tensors_in, unexpanded
from lightning_nanwatch.numerics import value_range
from lightning_nanwatch.numerics.eps import Denominator, bounding_eps
from lightning_nanwatch.numerics.norms import sum_of_squares
from lightning_nanwatch.numerics.value_range import ValueRange, non_finite, non_finite_kind, range_of

CPU = torch.device("cpu")


def assorted():
    generator = torch.Generator().manual_seed(0)
    dense = [torch.randn(shape, generator=generator) * 100 for shape in [(), (0,), (3,), (5, 7), (200, 100)]]
    repeated = torch.sparse_coo_tensor([[1, 1, 2]], [1.0, 2.0, 3.0], (4,))
    return [*dense, dense[3].T, dense[4].half(), dense[2].bfloat16(), dense[2].double(), dense[3] * 1j, repeated]


def test_the_sum_of_squares_is_that_of_float64():
    exact = sum(tensor.to_dense().abs().double().square().sum() for tensor in assorted())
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
    found = range_of(torch.tensor([-math.inf, -3.0, 2.0, math.nan]))
    assert (found.low, found.high, found.peak, found.worst) == (-3, 2, 3, "nan")


@pytest.mark.parametrize("shape", [(5_000_001,), (1, 7, 700_001), (3_000, 2_000)])
def test_a_tensor_that_is_read_in_pieces_is_read_whole(shape):
    values = torch.zeros(shape)
    values.view(-1)[[0, 1, -2, -1]] = torch.tensor([-3.0, math.inf, 9.0, math.nan])
    assert range_of(values) == ValueRange(-3, 9, "nan")
    assert torch.equal(non_finite(values), ~values.isfinite())


def test_squares_of_float16_are_summed_in_float32():
    assert sum_of_squares([torch.tensor([3.0]), torch.tensor([[300.0]]).half()], CPU).item() == 90009


def test_pieces_cut_the_outermost_dimension_that_is_long_enough():
    assert value_range.pieces_of([1, 4, 2**20]) == [(slice(None), slice(0, 2)), (slice(None), slice(2, 4))]
    assert value_range.pieces_of([3, 5]) == [()]


def test_a_range_names_what_is_not_finite():
    assert str(range_of(torch.tensor([-2.0, 5.0, -math.inf]))) == "-2 to 5, and -inf"
    marked = value_range.range_where(torch.tensor([True, False, True]), torch.tensor([2.0, math.nan, math.inf]))
    assert str(marked) == "0 to 2, and inf"


def test_an_expanded_tensor_is_read_as_it_is_stored():
    assert unexpanded(torch.ones(3).expand(100, 3)).shape == (1, 3)


def test_a_tensor_in_a_batch_is_found_with_its_path():
    assert [path for path, _ in tensors_in({"views": [torch.ones(1)], "id": "a"}, "batch")] == ['batch["views"][0]']


def test_the_eps_that_bounds_adams_updates_in_float16():
    assert bounding_eps(Denominator("exp_avg_sq", 0.999), torch.float16) == 0.0055
