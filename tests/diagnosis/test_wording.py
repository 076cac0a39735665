"""How reports spell numbers, lists, operators and exceptions."""

import pytest

from lightning_nanwatch.base.errors import describe
from lightning_nanwatch.base.text import is_absolute_path
from lightning_nanwatch.diagnosis.operator_call import counted, has_word
from lightning_nanwatch.diagnosis.source_location import op_name
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import number


def test_numbers_are_short():
    assert list(map(number, [65504.0, 1.3e5, 0.123456, 1e-8])) == ["65,504", "1.3e5", "0.123", "1e-8"]


def test_a_count_agrees_with_its_noun():
    assert [counted(1, "row"), counted(1200, "row")] == ["1 row", "1,200 rows"]


def test_a_long_list_is_cut_short():
    assert listed([1, 2, 3]) == "1, 2 and 3"
    assert listed(range(20), most=2) == "0, 1 and 18 more"


def test_an_operator_has_one_name_however_it_is_written():
    assert list(map(op_name, ["__rtruediv__", "linalg_norm", "arccos_"])) == ["div", "norm", "acos"]


def test_a_kernel_is_recognised_by_whole_words():
    assert has_word("native_layer_norm", "norm")
    assert not has_word("log_normal", "norm")


def test_only_an_absolute_path_is_taken_for_one():
    assert list(map(is_absolute_path, ["/data/7.png", "data/7.png", 7])) == [True, False, False]


def test_an_exception_is_described_without_the_data_in_its_message():
    def parse(text):
        raise ValueError(f"cannot parse {text} as a date")

    with pytest.raises(ValueError, match="Ann") as raised:
        parse("Ann's diagnosis")
    assert describe(raised.value) == "ValueError: `cannot parse ... as a date`"
