"""Statistics of the layers' activations and gradients over a step, in a form that can be reduced over ranks.

On an accelerator, reading a tensor takes few launches, no wait and no large copy. The rest is done on the host.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.numerics.norms import Packing
from lightning_nanwatch.numerics.value_range import pieces_of

SAMPLE = 2048  # a tensor with more elements is represented by this many, evenly spaced
LOWEST_EXPONENT, HIGHEST_EXPONENT = -40, 24  # of the histogram, whose outer bins also count anything beyond
_BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT
_THINNING = 7
_MAX_ROWS = 256
_MAX_PIECES, _MIN_PIECE = 32, 2**15
_MAX_COUNTED = 16_384
_MASK_SHARE = 0.99  # finfo.min, with a score added to it, is still a mask
_LARGEST, _SMALLEST = 1e15, 1e-15  # float32 can sum the squares of anything between
_FLOAT16_ZERO = 2.0**-25  # float16 rounds anything up to this to 0


def sample(values: Tensor) -> Tensor:
    """``values`` itself, or a strided selection. Either may be a view."""
    if values.numel() <= SAMPLE:
        return values
    if (flat := _as_vector(values)) is None:
        while values.numel() > _THINNING * SAMPLE:  # until it is small enough to copy
            longest = max(range(values.dim()), key=values.size)
            values = values[(*[slice(None)] * longest, slice(None, None, _THINNING))]
        return sample(values.contiguous())
    stride = len(flat) // SAMPLE
    while math.gcd(stride, 2 * 3 * 5) > 1:  # a factor shared with the width would keep meeting the same few channels
        stride -= 1
    return flat.as_strided((SAMPLE,), (stride,))


def _as_vector(values: Tensor) -> Tensor | None:
    """A view of all elements in the order of memory, if they lie there without gaps or repeats."""
    if not values.is_contiguous():
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    return values.view(-1) if values.is_contiguous() else None


def as_rows(samples: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
    """Samples of one shape and dtype as the rows of one new matrix, with their indices in ``samples``."""
    return Packing(samples, math.inf).matrices(samples)


class Summary(NamedTuple):
    peak: float  # of the usable values: those that are finite, and no mask
    rms: float
    usable: float
    non_finite: float


class Reading(NamedTuple):
    """What is kept of one activation or gradient."""

    sample: Tensor
    whole: Summary | None = None  # for a tensor that is larger than its sample
    reduced: tuple[Tensor, ...] = ()  # in its place on an accelerator: each row's min, max and norm, or summaries
    size: int = 0
    is_signed: bool = True  # False if only values above zero count
    is_ordinary: bool = True  # False if the tensor held something that only a thorough reading can see past

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.sample, *self.reduced

    def completed(self, tensors: list[Tensor]) -> "Reading":
        values, *reduced = tensors
        if not reduced:
            return self if self.sample.is_cpu else take_reading(values, is_signed=self.is_signed)
        values = values if self.is_signed else values.clamp_min(0)
        if len(reduced) == 1:
            return Reading(values, _pooled(reduced[0]))
        rows = list(zip(*(column.flatten().tolist() for column in reduced), strict=True))
        if not self.is_signed:
            rows = [(0.0, max(high, 0.0), 0.0) for _, high, _ in rows]
        return _from_rows(values, rows, self.size)


def take_reading(values: Tensor, *, thorough: bool = False, is_signed: bool = True) -> Reading:
    """``values`` are detached, real and dense. Looking past masks and NaN costs an accelerator a ``thorough`` one."""
    size = values.numel()
    if values.is_cpu:
        values = values if is_signed else values.clamp_min(0)
        return Reading(sample(values).clone(), _host_summary(values) if size > SAMPLE else None)
    if size <= 4 * SAMPLE:  # a copy is one launch, and leaves the rest to the host
        return Reading(values.clone(), is_signed=is_signed)
    wide = torch.promote_types(values.dtype, torch.float32)
    reduced: tuple[Tensor, ...]
    if thorough:
        parts = [values[piece] for piece in pieces_of(values.shape, max(size // _MAX_PIECES, _MIN_PIECE))]
        reduced = (torch.cat([_summary(part if is_signed else part.clamp_min(0)) for part in parts]),)
    elif (flat := _as_vector(values)) is None:
        reduced = values.amin(), values.amax(), torch.linalg.vector_norm(values, dtype=wide)
    else:  # with a row for each sample, a bad one hides nothing of the others
        rows = flat.view(len(values) if len(values) <= _MAX_ROWS else math.gcd(len(values), _MAX_ROWS), -1)
        reduced = *rows.aminmax(dim=1), torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return Reading(sample(values).clone(), None, reduced, size, is_signed)


def _is_ordinary(low: float, high: float, dtype: torch.dtype) -> bool:
    """Whether this range has no mask, nothing non-finite, and no square that float32 cannot sum."""
    return low > torch.finfo(dtype).min * _MASK_SHARE and low > -_LARGEST and high < _LARGEST


def _row_summaries(rows: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the numbers of a ``Summary``; and the magnitudes, with 0 for what is not usable."""
    finite = rows.abs() < math.inf
    usable = finite & (rows > torch.finfo(rows.dtype).min * _MASK_SHARE)
    magnitudes = rows.abs().where(usable, 0).float()
    peak, count = magnitudes.amax(1), usable.sum(1, dtype=torch.int32).float()
    # Scaled by the peak, the squares can neither overflow nor all vanish.
    norm = torch.linalg.vector_norm(magnitudes / peak.clamp_min(1e-37)[:, None], dim=1)
    rms = peak * (norm / count.clamp_min(1).sqrt())
    return torch.stack([peak, rms, count, (~finite).sum(1, dtype=torch.int32).float()], 1), magnitudes


def _summary(values: Tensor) -> Tensor:
    return _row_summaries(values.reshape(1, -1))[0]


def _host_row_summaries(rows: Tensor) -> tuple[list[Sequence[float]], Tensor]:
    low, high = rows.aminmax()
    if _is_ordinary(low.item(), high.item(), rows.dtype):
        magnitudes, length = rows.abs().float(), rows.shape[1]
        peaks = magnitudes.amax(1).tolist()
        if not any(0 < peak < _SMALLEST for peak in peaks):
            norms = torch.linalg.vector_norm(magnitudes, dim=1).tolist()
            return [(p, norm / math.sqrt(length), length, 0) for p, norm in zip(peaks, norms, strict=True)], magnitudes
    table, magnitudes = _row_summaries(rows)
    return table.tolist(), magnitudes


def _host_summary(values: Tensor) -> Summary:
    """Where looking at a result is free, the usual case takes two passes."""
    if (stored := unexpanded(values)).numel() < values.numel():
        found, repeats = _host_summary(stored), values.numel() // stored.numel()
        return found._replace(usable=found.usable * repeats, non_finite=found.non_finite * repeats)
    low, high = map(float, values.aminmax())
    if _is_ordinary(low, high, values.dtype) and not 0 < max(-low, high) < _SMALLEST:
        flat = (values.reshape(-1) if (view := _as_vector(values)) is None else view).float()
        return Summary(max(-low, high), math.sqrt(torch.dot(flat, flat).item() / len(flat)), len(flat), 0)
    return _pooled(torch.cat([_summary(values[piece]) for piece in pieces_of(values.shape)]))


def _from_rows(values: Tensor, rows: list[tuple[float, ...]], size: int) -> Reading:
    """The sampled ``values`` fill in what the rows' extremes and norms cannot tell."""
    ends = [abs(end) for row in rows for end in row[:2] if torch.finfo(values.dtype).min * _MASK_SHARE < end < math.inf]
    if all(_is_ordinary(low, high, values.dtype) for low, high, _ in rows) and not 0 < max(ends) < _SMALLEST:
        return Reading(values, Summary(max(ends), math.hypot(*(norm for *_, norm in rows)) / math.sqrt(size), size, 0))
    seen, share = Summary(*_summary(values)[0].tolist()), size / values.numel()
    bad_rows = sum(not math.isfinite(low) or not math.isfinite(high) for low, high, _ in rows)
    non_finite = min(max(round(seen.non_finite * share), bad_rows), bad_rows * size / len(rows))
    whole = Summary(max([seen.peak, *ends]), seen.rms, seen.usable * share, non_finite)
    return Reading(values, whole, is_ordinary=False)


def _pooled(summaries: Tensor) -> Summary:
    parts = [Summary(*row) for row in summaries.tolist()]
    usable = sum(part.usable for part in parts)
    rms = math.hypot(*(part.rms * math.sqrt(part.usable / max(usable, 1)) for part in parts))
    return Summary(max(part.peak for part in parts), rms, usable, sum(part.non_finite for part in parts))


class LayerStatistics(NamedTuple):
    peak: float  # the largest finite magnitude, masks aside
    rms: float
    non_finite: float
    headroom: float  # bits between the peak and the dtype's largest number
    underflow: float  # the share of the nonzero values that float16 would round to zero


class Statistics:
    """Accumulates readings by layer. Over ranks, ``maxima`` are reduced by their maximum and ``totals`` are summed."""

    def __init__(self, layers: int) -> None:
        self.maxima = np.zeros((2, layers))  # each layer's peak, and the share of the dtype's range that it takes
        self.totals = np.zeros(6 * layers + _BINS)  # six sums for each layer, and then the histogram of exponents
        self.unusual: set[int] = set()  # the layers that have needed a thorough reading

    def update(self, readings: Sequence[tuple[int, Reading]]) -> None:
        """Each reading is complete, and comes with its layer's index."""
        self.unusual.update(layer for layer, reading in readings if not reading.is_ordinary)
        for indices, rows in as_rows([reading.sample for _, reading in readings]):
            layers = [readings[index][0] for index in indices]
            of_samples, found = _host_row_summaries(rows)
            table = [readings[index][1].whole or own for index, own in zip(indices, of_samples, strict=True)]
            peak, rms, count, non_finite = np.array(table, dtype=float).T
            magnitudes = found.numpy()
            nonzero = (magnitudes > 0).sum(1)
            underflow = nonzero - (magnitudes > _FLOAT16_ZERO).sum(1)
            sums = np.array([rms * rms * count, count, non_finite, nonzero, underflow, np.ones_like(count)])
            np.add.at(self.totals[:-_BINS].reshape(-1, 6), layers, sums.T)
            np.maximum.at(self.maxima.T, layers, np.array([peak, peak / torch.finfo(rows.dtype).max]).T)
            self._count_exponents(magnitudes)

    def add_exponents(self, rows: Tensor) -> None:
        self._count_exponents(rows.abs().float().nan_to_num_(0, 0).numpy())

    def read(self) -> tuple[dict[int, LayerStatistics], list[float]]:
        """The layers that had a reading, and the histogram of exponents."""
        layers = {}
        table = zip(self.totals[:-_BINS].reshape(-1, 6).tolist(), *self.maxima.tolist(), strict=True)
        for index, ((squares, count, non_finite, nonzero, underflow, readings), peak, share) in enumerate(table):
            if readings:
                rms = math.sqrt(squares / max(count, 1))
                headroom = -math.log2(share) if share else math.inf
                layers[index] = LayerStatistics(peak, rms, non_finite, headroom, underflow / max(nonzero, 1))
        return layers, self.totals[-_BINS:].tolist()

    def _count_exponents(self, magnitudes: np.ndarray) -> None:
        stride = magnitudes.size // _MAX_COUNTED | 1
        # A float32's bits above the 23rd are its exponent plus 127. Zero and subnormal numbers have none there.
        counts = np.bincount(magnitudes.reshape(-1).view(np.int32)[::stride] >> 23, minlength=256) * stride
        low, high = 127 + LOWEST_EXPONENT, 127 + HIGHEST_EXPONENT - 1
        self.totals[-_BINS:] += [counts[1 : low + 1].sum(), *counts[low + 1 : high].tolist(), counts[high:].sum()]
