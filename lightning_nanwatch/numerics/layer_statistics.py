"""Statistics of many layers' tensors, gathered on the host over a step, in a form that can be reduced over ranks.

What is kept of one activation or gradient. On an accelerator it takes few launches, no wait and no large copy.

Small samples of many tensors, laid out so that a few calls reduce them all.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.numerics.norms import Packing
from lightning_nanwatch.numerics.value_range import pieces_of

SAMPLE = 2048
"""A tensor with more elements is represented by this many, evenly spaced."""
_THINNING = 7


def sample(values: Tensor) -> Tensor:
    """``values`` itself, or a strided selection. Either may be a view."""
    count = values.numel()
    if count <= SAMPLE:
        return values
    if (flat := as_vector(values)) is None:
        return sample(_thinned(values).contiguous())
    stride = count // SAMPLE
    # A stride that shares a factor with the width would keep meeting the same few channels.
    while stride > 1 and (stride % 2 == 0 or stride % 3 == 0 or stride % 5 == 0):
        stride -= 1
    return flat.as_strided((SAMPLE,), (stride,))


def as_vector(values: Tensor) -> Tensor | None:
    """A view of all elements in the order of memory, if they lie there without gaps or repeats."""
    if values.is_contiguous():
        return values.view(-1)
    ordered = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else None


def as_rows(samples: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Samples of one shape and dtype as the rows of one new matrix, with their positions in ``samples``."""
    return Packing(samples, sys.maxsize).matrices(samples)


def _thinned(values: Tensor) -> Tensor:
    """A view that is small enough to copy."""
    while values.numel() > _THINNING * SAMPLE:
        longest = max(range(values.dim()), key=values.size)
        values = values[(*[slice(None)] * longest, slice(None, None, _THINNING))]
    return values


COPIED_WHOLE = 4 * SAMPLE
"""An accelerator copies a tensor of up to so many elements, which is one launch, and leaves the rest to the host."""
_MOST_ROWS = 256
_MOST_PIECES, _LEAST_PIECE = 32, 2**15
_MASK_SHARE = 0.99  # finfo.min, with a score added to it, is still a mask
_LARGEST, _SMALLEST = 1e15, 1e-15  # float32 can sum the squares of anything between


class Summary(NamedTuple):
    peak: float
    """The largest usable magnitude. A value is usable if it is finite and no mask."""
    rms: float
    usable: float
    non_finite: float


class Reading(NamedTuple):
    sample: Tensor
    whole: Summary | None = None
    """For a tensor that is larger than its sample."""
    reduced: tuple[Tensor, ...] = ()
    """In its place on an accelerator: each row's least value, greatest value and norm, or each piece's summary."""
    size: int = 0
    is_signed: bool = True
    """False if only values above zero count."""
    is_ordinary: bool = True
    """False if the tensor held something that only a ``thorough`` reading can see past."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.sample, *self.reduced

    def arrived(self, tensors: list[Tensor]) -> "Reading":
        """The finished reading, from its ``tensors`` on the host."""
        values, *reduced = tensors
        if not reduced:
            return self if self.sample.is_cpu else take_reading(values, is_signed=self.is_signed)
        values = values if self.is_signed else values.clamp_min(0)
        if len(reduced) == 1:
            return Reading(values, _pooled([Summary(*row) for row in reduced[0].tolist()]))
        rows = list(zip(*(each.flatten().tolist() for each in reduced), strict=True))
        if not self.is_signed:
            rows = [(0.0, max(high, 0.0), 0.0) for _, high, _ in rows]
        return _of_rows(values, rows, self.size)


def take_reading(values: Tensor, *, thorough: bool = False, is_signed: bool = True) -> Reading:
    """``values`` are detached, real and dense. Looking past masks and NaN costs an accelerator a ``thorough`` one."""
    size = values.numel()
    if values.is_cpu:
        values = values if is_signed else values.clamp_min(0)
        return Reading(sample(values).clone(), _on_the_host(values) if size > SAMPLE else None)
    if size <= COPIED_WHOLE:
        return Reading(values.clone(), is_signed=is_signed)
    if thorough:
        parts = [values[each] for each in pieces_of(values.shape, max(size // _MOST_PIECES, _LEAST_PIECE))]
        summaries = [_summarised((each if is_signed else each.clamp_min(0)).reshape(1, -1))[0] for each in parts]
        return Reading(sample(values).clone(), None, (torch.cat(summaries),), size, is_signed)
    flat, wide = as_vector(values), torch.promote_types(values.dtype, torch.float32)
    if flat is None:
        reduced = values.amin(), values.amax(), torch.linalg.vector_norm(values, dtype=wide)
    else:  # with a row for each sample, one that has gone bad hides nothing of the others
        rows = flat.view(len(values) if len(values) <= _MOST_ROWS else math.gcd(len(values), _MOST_ROWS), -1)
        reduced = *rows.aminmax(dim=1), torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return Reading(sample(values).clone(), None, reduced, size, is_signed)


def summarise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """On the host: for each row, the numbers of a ``Summary``; and the magnitudes, with 0 for what is not usable."""
    low, high = rows.aminmax()
    if _is_ordinary(low.item(), high.item(), rows.dtype):
        magnitudes, length = rows.abs().float(), rows.shape[1]
        peaks = magnitudes.amax(1).tolist()
        if not any(0 < peak < _SMALLEST for peak in peaks):
            norms = torch.linalg.vector_norm(magnitudes, dim=1).tolist()
            table = [(peak, norm / math.sqrt(length), length, 0) for peak, norm in zip(peaks, norms, strict=True)]
            return torch.tensor(table, dtype=torch.float64, device="cpu"), magnitudes
    return _summarised(rows)


def _summarised(rows: Tensor) -> tuple[Tensor, Tensor]:
    finite = rows.abs() < math.inf
    usable = finite & (rows > torch.finfo(rows.dtype).min * _MASK_SHARE)
    magnitudes = rows.abs().where(usable, 0).float()
    peak, count = magnitudes.amax(1), usable.sum(1, dtype=torch.int32).float()
    # Scaled by the peak, the squares can neither overflow nor all vanish.
    norm = torch.linalg.vector_norm(magnitudes / peak.clamp_min(1e-37)[:, None], dim=1)
    rms = peak * (norm / count.clamp_min(1).sqrt())
    return torch.stack([peak, rms, count, (~finite).sum(1, dtype=torch.int32).float()], 1), magnitudes


def _is_ordinary(low: float, high: float, dtype: torch.dtype) -> bool:
    """Whether this range has no mask, nothing non-finite, and no square that float32 cannot sum."""
    return low > torch.finfo(dtype).min * _MASK_SHARE and low > -_LARGEST and high < _LARGEST


def _on_the_host(values: Tensor) -> Summary:
    """Where looking at a result is free, the usual case takes two passes."""
    if (stored := unexpanded(values)).numel() < values.numel():
        found, repeats = _on_the_host(stored), values.numel() // stored.numel()
        return found._replace(usable=found.usable * repeats, non_finite=found.non_finite * repeats)
    low, high = (each.item() for each in values.aminmax())
    if _is_ordinary(low, high, values.dtype) and not 0 < max(-low, high) < _SMALLEST:
        flat = as_vector(values)
        flat = (values.reshape(-1) if flat is None else flat).float()
        return Summary(max(-low, high), math.sqrt(torch.dot(flat, flat).item() / len(flat)), len(flat), 0)
    parts = [values[piece].reshape(1, -1) for piece in pieces_of(values.shape)]
    return _pooled([Summary(*_summarised(each)[0][0].tolist()) for each in parts])


def _of_rows(values: Tensor, rows: list[tuple[float, ...]], size: int) -> Reading:
    """The sample's ``values`` stand in for what the rows' extremes and norms cannot tell."""
    length, dtype = size / len(rows), values.dtype
    peak = max((max(-low, high) for low, high, _ in rows if _is_ordinary(low, high, dtype)), default=0.0)
    if all(_is_ordinary(low, high, dtype) for low, high, _ in rows) and not 0 < peak < _SMALLEST:
        return Reading(values, Summary(peak, math.hypot(*(norm for *_, norm in rows)) / math.sqrt(size), size, 0))
    seen, share = Summary(*_summarised(values.reshape(1, -1))[0][0].tolist()), size / values.numel()
    ends = [abs(end) for row in rows for end in row[:2] if torch.finfo(dtype).min * _MASK_SHARE < end < math.inf]
    spoiled = sum(not math.isfinite(low) or not math.isfinite(high) for low, high, _ in rows)
    non_finite = min(max(round(seen.non_finite * share), spoiled), spoiled * length)
    whole = Summary(max([seen.peak, *ends]), seen.rms, seen.usable * share, non_finite)
    return Reading(values, whole, is_ordinary=False)


def _pooled(parts: list[Summary]) -> Summary:
    usable = sum(each.usable for each in parts)
    rms = math.hypot(*(each.rms * math.sqrt(each.usable / max(usable, 1)) for each in parts))
    return Summary(max(each.peak for each in parts), rms, usable, sum(each.non_finite for each in parts))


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
