"""Named by the pickles of release 0.1.0."""


class SpikeFinder:
    """A pickled ``StepSkipper`` holds some. They last for one run, and are dropped when it is loaded."""
