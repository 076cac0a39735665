import math

import by_hand
import digits
import fabric_loop
import pytest

from lightning_nanwatch import NanWatch


def test_the_demo_dies_bare_and_reaches_its_normal_accuracy_when_watched():
    quiet = {"enable_progress_bar": False}
    loss, accuracy = digits.train("bare", [], **quiet)
    assert math.isnan(loss)
    assert accuracy < 0.2
    _, normal = digits.train("clean", [], blank=False, **quiet)
    _, rescued = digits.train("watched", [watch := NanWatch()], **quiet)
    assert rescued > max(normal - 0.02, 0.95)
    assert list(watch.incidents[0].records) == digits.BLANK
    assert [(each.module, each.op, each.kind) for each in watch.incidents] == [
        ("standardize", "div", "division_by_zero")
    ]


@pytest.mark.parametrize("example", [by_hand, fabric_loop])
def test_the_loops_without_a_trainer_do_the_same(example):
    accuracy, (incident,) = example.main(epochs=4)
    assert accuracy > 0.93 and (incident.module, list(incident.records)) == ("standardize", digits.BLANK)
