"""Tell an argument that rounding took past the edge of its domain from one that is simply wrong.

Measurements of an operator that has just given birth to a non-finite value.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import map_stored
from lightning_nanwatch.diagnosis.graph import Evidence, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import Call
from lightning_nanwatch.numerics.norms import widest_float
from lightning_nanwatch.numerics.value_range import real_values, span_where

SOFTMAXES = frozenset({"softmax", "log_softmax", "masked_softmax"})
SPREADS = frozenset({"std", "var", "std_mean", "var_mean"})


def has_word(kernel: str, *words: str) -> bool:
    """Whether one of these is a whole word of the kernel's name.

    >>> has_word("native_layer_norm", "norm"), has_word("log_normal", "norm")
    (True, False)
    """
    return not set(kernel.split("_")).isdisjoint(words)


def so_many(count: int, noun: str) -> str:
    """A count with its noun.

    >>> so_many(1, "row"), so_many(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def measure(counted: Evidence, call: Call, position: int, result: Tensor, born: Tensor) -> Evidence:
    """``born`` marks the new non-finite elements in ``result``, the real values of the call's result ``position``."""
    masked = fully_masked(call)
    return dataclasses.replace(
        counted,
        arguments=_arguments_at(call, born),
        exact=_exact(call, position, result.dtype, born),
        too_few=_too_few(call, result),
        lengths=_lengths(call, born),
        masked_rows=0 if masked is None else int(masked.sum()),
    )


def fully_masked(call: Call) -> Tensor | None:
    """For a softmax, which of its rows hold nothing but -inf."""
    if call.kernel not in SOFTMAXES:
        return None
    arguments = call.arguments
    hidden: Tensor = arguments["self"] == -math.inf
    if call.kernel == "masked_softmax" and arguments["mask"].shape == hidden.shape:
        hidden |= arguments["mask"]
    return hidden.all(-1 if arguments["dim"] is None else arguments["dim"], keepdim=True)


def _arguments_at(call: Call, born: Tensor) -> tuple[float, ...]:
    tensors = [leaf for leaf in call.leaves if isinstance(leaf, Tensor)]
    if torch.Tag.pointwise not in call.func.tags or any(t.is_complex() or t.layout != torch.strided for t in tensors):
        return ()
    first = tuple(int(index) for index in torch.unravel_index(born.flatten().byte().argmax(), born.shape or (1,)))
    return tuple(
        float(leaf.expand(born.shape or (1,))[first] if isinstance(leaf, Tensor) else leaf)
        for leaf in call.leaves
        if isinstance(leaf, Tensor | float | int)
    )


def _exact(call: Call, position: int, dtype: torch.dtype, born: Tensor) -> float | None:
    """The largest magnitude of the new elements in a wider dtype, if they are finite there."""
    marked = [piece for piece in call.pieces(born.shape) if born[piece].any()]
    peaks = [_widened_peak(call.cut(born.shape, piece), position, dtype, born[piece]) for piece in marked]
    return None if None in peaks else max(filter(None, peaks), default=0.0)


def _widened_peak(call: Call, position: int, dtype: torch.dtype, born: Tensor) -> float | None:
    if call.func.namespace != "aten" and not born.is_cpu:
        return None  # a custom kernel that does not check its dtypes would read out of bounds
    for wider in (torch.float32, torch.float64) if dtype.itemsize < 4 else (torch.float64,):
        if wider.itemsize > widest_float(born.device).itemsize:
            born = born.cpu()

        def widen(_: int, leaf: Any, wider: torch.dtype = wider, on_host: bool = born.is_cpu) -> Any:
            if on_host and isinstance(leaf, Tensor | torch.device):
                leaf = leaf.cpu() if isinstance(leaf, Tensor) else torch.device("cpu")
            if isinstance(leaf, Tensor) and leaf.is_floating_point():
                return map_stored(leaf, lambda stored: stored.to(wider))
            return wider if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

        results = call.repeat(widen)
        values = real_values(results[position]) if results else None
        if values is not None and values.shape == born.shape and not (span := span_where(born, values)).worst:
            return span.peak
    return None


def _too_few(call: Call, result: Tensor) -> str | None:
    arguments = call.arguments
    data = arguments.get("self")
    if not isinstance(data, Tensor):
        return None
    if not data.numel():
        return f"its input is empty (shape {list(data.shape)})"
    if call.kernel in SPREADS:
        correction = arguments.get("correction")
        count = data.numel() // result.numel()
        if count <= (1 if correction is None else correction):
            return f"it was taken over {so_many(count, 'value')}, which leaves no degree of freedom"
    if call.kernel in ("nll_loss_forward", "nll_loss2d_forward"):
        target, ignored = arguments["target"], arguments["ignore_index"]
        counted = target[target != ignored]
        if not counted.numel():
            return f"all {target.numel()} targets are ignore_index ({ignored}), so the mean divides by zero"
        if arguments["weight"] is not None and not arguments["weight"][counted].any():
            return "every class in this batch has weight 0, so the mean divides by zero"
    if call.kernel in ("nanmean", "nanmedian", "nanquantile"):
        return "every value is NaN"
    return None


def _lengths(call: Call, born: Tensor) -> str | None:
    if call.kernel not in ("ctc_loss", "cudnn_ctc_loss", "miopen_ctc_loss") or born.dim() != 1:
        return None
    arguments = call.arguments
    row = int(born.nonzero()[0])
    frames, wanted = (torch.as_tensor(arguments[name]).tolist() for name in ("input_lengths", "target_lengths"))
    targets = arguments["targets"]
    labels = (targets[row] if targets.dim() == 2 else targets[sum(wanted[:row]) :])[: wanted[row]]
    needed = wanted[row] + int((labels[1:] == labels[:-1]).sum())  # a blank has to part repeated labels
    if needed <= frames[row]:
        return None
    return f"sample {row} has {frames[row]} input frames, and its {wanted[row]} labels need at least {needed}"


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
