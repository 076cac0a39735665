"""Named by the pickles of release 0.1.0, and by its rescuers."""

from lightning_nanwatch.guard.remedy import Objection as Spike

__all__ = ["Spike", "SpikeFinder"]


class SpikeFinder:
    """A pickled ``StepSkipper`` holds some. They last for one run, and are dropped when it is loaded."""
