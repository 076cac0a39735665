"""Statistics of many layers' tensors, gathered on the host over a step, in a form that can be reduced over ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.numerics.reading import Reading, summarise
from lightning_nanwatch.numerics.sampling import as_rows

FLOAT16_SMALLEST = 2.0**-24
LOWEST_EXPONENT, HIGHEST_EXPONENT = -40, 24
"""The ends of the histogram of exponents. Anything beyond is counted in the last bin on that side."""
_BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT
_MOST_COUNTED = 16_384


class LayerStatistics(NamedTuple):
    peak: float
    """The largest finite magnitude, masks aside."""
    rms: float
    non_finite: float
    headroom: float
    """Bits between the peak and the end of the dtype."""
    underflow: float
    """The share of the nonzero values that float16 would round to zero."""


class Statistics:
    """One entry for each of ``layers``."""

    def __init__(self, layers: int) -> None:
        self.maxima = np.zeros((2, layers))
        """Two rows: each layer's peak, and the share of the dtype's range that it takes. Of ranks, the largest."""
        self.totals = np.zeros(6 * layers + _BINS)
        """``sums``, and then ``exponents``. Of ranks, the sum."""
        self.unusual: set[int] = set()
        """The layers that have needed a thorough reading."""

    @property
    def sums(self) -> np.ndarray:
        """By layer: squares, usable and non-finite values; of the sample, nonzero and underflowing ones; readings."""
        return self.totals[:-_BINS].reshape(-1, 6)

    def update(self, readings: Sequence[tuple[int, Reading]]) -> None:
        """Each reading has arrived on the host, and comes with its layer's index."""
        self.unusual.update(layer for layer, reading in readings if not reading.is_ordinary)
        for positions, rows in as_rows([reading.sample for _, reading in readings]):
            layers, wholes = zip(*((readings[at][0], readings[at][1].whole) for at in positions), strict=True)
            of_samples, found = summarise(rows)
            table = [whole or own for whole, own in zip(wholes, of_samples.tolist(), strict=True)]
            (peak, rms, count, non_finite), magnitudes = np.array(table).T, found.numpy()
            nonzero = (magnitudes > 0).sum(1)
            underflow = nonzero - (magnitudes > FLOAT16_SMALLEST / 2).sum(1)
            sums = np.array([rms * rms * count, count, non_finite, nonzero, underflow, np.ones_like(count)])
            np.add.at(self.sums, list(layers), sums.T)
            np.maximum.at(self.maxima.T, list(layers), np.array([peak, peak / torch.finfo(rows.dtype).max]).T)
            self._count_exponents(magnitudes)

    def add_exponents(self, rows: Tensor) -> None:
        """To the histogram alone."""
        self._count_exponents(rows.abs().float().nan_to_num_(0, 0).numpy())

    def read(self) -> tuple[dict[int, LayerStatistics], list[float]]:
        """The layers that had a reading, and the histogram of exponents."""
        layers, table = {}, zip(self.sums.tolist(), *self.maxima.tolist(), strict=True)
        for index, ((squares, count, non_finite, nonzero, underflow, readings), peak, share) in enumerate(table):
            if readings:
                rms, headroom = math.sqrt(squares / max(count, 1)), -math.log2(share) if share else math.inf
                layers[index] = LayerStatistics(peak, rms, non_finite, headroom, underflow / max(nonzero, 1))
        return layers, self.totals[-_BINS:].tolist()

    def _count_exponents(self, magnitudes: np.ndarray) -> None:
        """Of every few values, weighted to stand for all, if there are many."""
        stride = magnitudes.size // _MOST_COUNTED | 1
        # A float32's bits above the 23rd are its exponent plus 127. Zero and subnormal numbers have none there.
        counts = np.bincount(magnitudes.reshape(-1).view(np.int32)[::stride] >> 23, minlength=256) * stride
        low, high = 127 + LOWEST_EXPONENT, 127 + HIGHEST_EXPONENT - 1
        self.totals[-_BINS:] += [counts[1 : low + 1].sum(), *counts[low + 1 : high].tolist(), counts[high:].sum()]
