"""Tell an argument that rounding took past the edge of its domain from one that is simply wrong."""

import torch

from lightning_nanwatch.diagnosis.graph import Origin, Value

_FROM_ZERO = dict.fromkeys(["log", "log2", "log10", "sqrt", "rsqrt", "pow"], (0.0, float("inf")))
_DOMAINS = {
    **_FROM_ZERO,
    **dict.fromkeys(["acos", "asin", "atanh", "erfinv"], (-1.0, 1.0)),
    "log1p": (-1.0, float("inf")),
    "acosh": (1.0, float("inf")),
    "logit": (0.0, 1.0),
}
_DIFFERENCES = frozenset({"add", "sub", "rsub", "addmm", "baddbmm"})
_KEEP_THE_ERROR = _DIFFERENCES | {"to_copy", "clone", "index", "gather", "mul", "div", "neg", "sum", "mean"}


def coarsest(value: Value) -> torch.dtype:
    """Of the dtypes that an operator's argument has lately been through."""
    dtypes = {value.dtype, *(each.dtype for each in value.ancestors(_KEEP_THE_ERROR, 4))}
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def slack(value: Value) -> float:
    """How far rounding can take the argument of this operator past its edge.

    A difference of two large numbers is as wrong as they are. Sums of many terms are kept in float32, and so add up
    their errors only where the result is float32 too.
    """
    dtype, scale = coarsest(value), 1.0
    if value.kernel in _FROM_ZERO and value.operands:
        differences = [each for each in value.ancestors(_KEEP_THE_ERROR, 4) if each.kernel in _DIFFERENCES]
        scale = max([min(value.operands[0].span.peak, 1.0), *map(_cancelled, differences)])
    return (4 if dtype.itemsize < 4 else 64) * torch.finfo(dtype).eps * scale


def farthest(value: Value) -> float | None:
    """The argument that lies farthest outside the operator's domain, if one does."""
    if value.kernel not in _DOMAINS or not value.operands or not value.operands[0].span.has_finite:
        return None
    (low, high), span = _DOMAINS[value.kernel], value.operands[0].span
    below, above = low - span.low, span.high - high
    if max(below, above) <= 0:
        return None
    return span.low if below > above else span.high


def is_far_outside(origin: Origin) -> bool:
    """Whether the value was born of an argument that rounding cannot account for."""
    value, argument = origin.value, farthest(origin.value)
    if argument is None or origin.evidence.worst != "nan" or value.phase == "backward":
        return False
    low, high = _DOMAINS[value.kernel]
    return max(low - argument, argument - high) > slack(value)


def source_of(value: Value) -> Value | None:
    """Where the operator's first argument came from: a named tensor, or the last operator on another line."""
    found = value.operands[0].maker if value.operands else None
    while found is not None and found.name is None and (_is_on_the_line_of(found, value) or found.kernel == "to_copy"):
        largest = max(found.operands, key=lambda operand: operand.span.peak, default=None)
        ends_or_leaves_the_weights = largest and (largest.maker.name is not None or not largest.maker.from_weights)
        if found.from_weights and len(found.operands) > 1 and ends_or_leaves_the_weights:
            break  # here the weights meet another tensor, and neither holds the result
        found = largest.maker if largest else None
    return found


def _is_on_the_line_of(one: Value, other: Value) -> bool:
    return bool(one.site and other.site and (one.site.file, one.site.line) == (other.site.file, other.site.line))


def _cancelled(difference: Value) -> float:
    """The size of what cancels in it, which takes two terms of that size."""
    peaks = [operand.span.peak for operand in difference.operands]
    if difference.kernel in ("addmm", "baddbmm"):
        return peaks[0] if peaks else 0.0
    return min(peaks) if len(peaks) > 1 else min([*peaks, *map(abs, difference.scalars or (1.0,))])
