"""A report quotes the line that ran, or none."""

import runpy
from pathlib import Path

import pytest
from kit import Toy, batches, diagnose

FORMULA = "def length(model, x, y):\n    return (model.body(x) * y).square().sum(1).sqrt().mean()\n"


@pytest.mark.parametrize(
    ("edited", "is_quoted"),
    [
        (FORMULA + "\nLATER = 1\n", True),
        (FORMULA.replace("mean", "amax"), False),
        ("def other(z):\n    return z.sqrt()\n" + FORMULA, False),
        ("def broken(:\n    pass\n", False),
    ],
    ids=["below", "the line", "above", "half-written"],
)
def test_after_an_edit_the_line_and_its_patch_are_given_only_if_the_function_is_the_same(edited, is_quoted):
    (file := Path("formula.py").resolve()).write_text(FORMULA)
    length = runpy.run_path(str(file))["length"]
    file.write_text(edited)
    incident = diagnose(Toy(length), batches(lambda x, y: y[2].zero_()))
    assert (incident.op, incident.line) == ("sqrt", 2)
    assert incident.source == (FORMULA.splitlines()[1].strip() if is_quoted else None)
    assert bool(incident.patch) == is_quoted
    assert ("has been edited" in str(incident)) != is_quoted
