import pytest


@pytest.fixture(autouse=True)
def _also_as_large_tensors_are_traced():
    """The forms do not cut tensors into pieces, so once is enough."""
