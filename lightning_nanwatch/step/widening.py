"""Named by the pickles of release 0.1.0."""

from lightning_nanwatch.replay.upcast import PrecisionSetting

__all__ = ["PrecisionSetting"]
