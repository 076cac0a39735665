import pytest

from lightning_nanwatch.numerics import value_range


@pytest.fixture(autouse=True, params=["whole", "in pieces"])
def _also_as_large_tensors_are_traced(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(value_range, "MAX_ELEMENTS", 7)
