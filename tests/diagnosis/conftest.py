import pytest

from lightning_nanwatch.numerics import value_range


@pytest.fixture(autouse=True, params=["whole", "in pieces"])
def _also_as_large_tensors_are_traced(request, monkeypatch):
    # A tensor that is large already would take minutes in pieces of 7.
    if request.param == "in pieces" and "a_large_batch" not in request.node.name:
        monkeypatch.setattr(value_range, "MAX_ELEMENTS", 7)
