"""Statistics of many layers' tensors, gathered over a step in a form that can be reduced over ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.numerics.norms import widest_float
from lightning_nanwatch.numerics.sampling import SAMPLE, as_rows, sample

FLOAT16_SMALLEST = 2.0**-24
LOWEST_EXPONENT, HIGHEST_EXPONENT = -40, 24
"""The ends of the histogram of exponents. Anything beyond is counted in the last bin on that side."""
_BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT
_MOST_COUNTED = 16_384
_MASK_SHARE = 0.99  # finfo.min, with a score added to it, is still a mask


class Reading(NamedTuple):
    """What is kept of one tensor. It waits for no device."""

    sample: Tensor
    whole: Tensor | None = None
    """For a tensor that is larger than its sample: its peak, RMS, count of usable values and of non-finite ones."""


class LayerStatistics(NamedTuple):
    peak: float
    """The largest finite magnitude, masks aside."""
    rms: float
    non_finite: float
    headroom: float
    """Bits between the peak and the end of the dtype."""
    underflow: float
    """The share of the nonzero values that float16 would round to zero."""


def take_reading(values: Tensor) -> Reading:
    """``values`` are detached, real and dense."""
    if values.numel() <= SAMPLE:
        return Reading(values.clone())
    if values.is_cpu:  # where looking at a result is free, the usual case takes two passes
        low, high = (each.item() for each in values.aminmax())
        if _is_ordinary(low, high, values.dtype):
            flat = values.reshape(-1).float()
            rms = math.sqrt(torch.dot(flat, flat).item() / len(flat))
            return Reading(
                sample(values).clone(), torch.tensor([max(-low, high), rms, len(flat), 0], dtype=torch.float32)
            )
    return Reading(sample(values).clone(), _summarise(values.reshape(1, -1))[0][0])


def _is_ordinary(low: float, high: float, dtype: torch.dtype) -> bool:
    """Whether this range has no mask, nothing non-finite, and no square that float32 cannot sum."""
    return low > torch.finfo(dtype).min * _MASK_SHARE and max(-low, high) < 1e15


def _summarise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the four numbers of ``Reading.whole``; and the magnitudes, with 0 for what is not usable."""
    if rows.is_cpu and _is_ordinary(rows.min().item(), rows.max().item(), rows.dtype):
        magnitudes, length = rows.abs().float(), rows.shape[1]
        peak = magnitudes.amax(1)
        if peak[peak > 0].ge(1e-15).all():
            rms = torch.linalg.vector_norm(magnitudes, dim=1) / math.sqrt(length)
            return torch.stack([peak, rms, torch.full_like(peak, length), torch.zeros_like(peak)], 1), magnitudes
    finite = rows.abs() < math.inf
    usable = finite & (rows > torch.finfo(rows.dtype).min * _MASK_SHARE)
    magnitudes = rows.abs().where(usable, 0).float()
    peak, count = magnitudes.amax(1), usable.count_nonzero(1).float()
    # Scaled by the peak, the squares can neither overflow nor all vanish.
    norm = torch.linalg.vector_norm(magnitudes / peak.clamp_min(1e-37)[:, None], dim=1)
    rms = peak * (norm / count.clamp_min(1).sqrt())
    return torch.stack([peak, rms, count, (rows.shape[1] - finite.count_nonzero(1)).float()], 1), magnitudes


class Statistics:
    """One entry for each of ``layers``."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.device = device
        self.maxima = torch.zeros(2, layers, dtype=widest_float(device), device=device)
        """Two rows: each layer's peak, and the share of the dtype's range that it takes. Of ranks, the largest."""
        self.totals = self.maxima.new_zeros(6 * layers + _BINS)
        """``sums``, and then ``exponents``. Of ranks, the sum."""

    @property
    def sums(self) -> Tensor:
        """By layer: squares, usable and non-finite values; of the sample, nonzero and underflowing ones; readings."""
        return self.totals[:-_BINS].view(-1, 6)

    @property
    def exponents(self) -> Tensor:
        return self.totals[-_BINS:]

    def update(self, readings: Sequence[tuple[int, Reading]]) -> None:
        """Each reading comes with its layer's index."""
        for positions, rows in as_rows([reading.sample for _, reading in readings], self.device):
            layers = torch.tensor([readings[position][0] for position in positions], device=self.device)
            summary, magnitudes = _summarise(rows)
            wholes = {row: readings[position][1].whole for row, position in enumerate(positions)}
            if larger := {row: whole.to(self.device) for row, whole in wholes.items() if whole is not None}:
                summary[list(larger)] = torch.stack(list(larger.values()))
            peak, rms, count, non_finite = summary.to(self.maxima.dtype).unbind(1)
            nonzero = magnitudes.sign().sum(1)
            underflow = nonzero - torch.nn.functional.threshold(magnitudes, FLOAT16_SMALLEST / 2, 0).sign_().sum(1)
            sums = [rms.square() * count, count, non_finite, nonzero, underflow, torch.ones_like(count)]
            self.sums.index_add_(0, layers, torch.stack([each.to(self.sums.dtype) for each in sums], 1))
            self.maxima[0].scatter_reduce_(0, layers, peak, "amax")
            self.maxima[1].scatter_reduce_(0, layers, peak / torch.finfo(rows.dtype).max, "amax")
            self.exponents.add_(_exponent_counts(magnitudes))

    def add_exponents(self, rows: Tensor) -> None:
        """To the histogram alone."""
        self.exponents.add_(_exponent_counts(rows.abs().float().nan_to_num_(0, 0)))

    def read(self) -> tuple[dict[int, LayerStatistics], list[float]]:
        """The layers that had a reading, and the histogram of exponents, in one host read."""
        squares, count, non_finite, nonzero, underflow, readings = self.sums.unbind(1)
        rms, lost = (squares / count.clamp_min(1)).sqrt(), underflow / nonzero.clamp_min(1)
        table = torch.stack([self.maxima[0], rms, non_finite, -self.maxima[1].log2(), lost, readings], 1)
        table, histogram = torch.cat([table.flatten(), self.exponents]).cpu().split([table.numel(), _BINS])
        table = table.view(-1, 6)
        seen = table[:, 5].nonzero().flatten()
        layers = map(LayerStatistics._make, table[seen, :5].tolist())
        return dict(zip(seen.tolist(), layers, strict=True)), histogram.tolist()


def _exponent_counts(magnitudes: Tensor) -> Tensor:
    """Of every few values, weighted to stand for all, if there are many."""
    stride = magnitudes.numel() // _MOST_COUNTED | 1
    # A float32's bits above the 23rd are its exponent plus 127. Zero and subnormal numbers have none there.
    exponents = magnitudes.flatten()[::stride].contiguous().view(torch.int32) >> 23
    if exponents.is_cpu:
        counts = torch.bincount(exponents, minlength=256)
    else:  # bincount is refused on CUDA when deterministic algorithms are asked for
        counts = exponents.new_zeros(256).index_add_(0, exponents, torch.ones_like(exponents))
    low, high = 127 + LOWEST_EXPONENT, 127 + HIGHEST_EXPONENT - 1
    return torch.cat([counts[1 : low + 1].sum()[None], counts[low + 1 : high], counts[high:].sum()[None]]) * stride
