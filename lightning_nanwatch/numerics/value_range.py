"""The range of a tensor's values, and whether any of them is not finite.

Cut a large tensor up, so that the temporaries of an elementwise job stay small beside it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import unexpanded

MOST_ELEMENTS = 2**21

Piece = tuple[slice, ...]


def pieces_of(shape: Sequence[int], most: int = MOST_ELEMENTS) -> list[Piece]:
    """Indices that together cover a tensor of this shape. They cut the outermost dimension that is long enough.

    >>> pieces_of([1, 4, 2**20]) == [(slice(None), slice(0, 2)), (slice(None), slice(2, 4))], pieces_of([3, 5])
    (True, [()])
    """
    count = math.ceil(math.prod(shape) / most)
    if count <= 1:
        return [()]
    dim = next(dim for dim, length in enumerate(shape) if length >= min(count, max(shape)))
    step = math.ceil(shape[dim] / count)
    return [(*[slice(None)] * dim, slice(start, start + step)) for start in range(0, shape[dim], step)]


HALVES = (torch.float16, torch.bfloat16)
_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BY_GRAVITY = ("nan", "inf", "-inf")


@dataclass(frozen=True, slots=True)
class Span:
    """The smallest and largest finite value, and the worst other one: ``"nan"``, ``"inf"``, ``"-inf"`` or ``None``."""

    low: float = math.inf
    high: float = -math.inf
    worst: str | None = None

    @property
    def has_finite(self) -> bool:
        return self.low <= self.high

    @property
    def peak(self) -> float:
        """The largest finite magnitude."""
        return max(-self.low, self.high) if self.has_finite else 0.0

    def __str__(self) -> str:
        if not self.has_finite:
            return f"all {self.worst}" if self.worst else "empty"
        finite = number(self.low) if self.low == self.high else f"{number(self.low)} to {number(self.high)}"
        return f"{finite}, and {self.worst}" if self.worst else finite


def real_values(tensor: Tensor) -> Tensor | None:
    """The tensor's floating-point numbers as a dense, real view. ``None`` if it has none that can be read."""
    if tensor.is_cuda and torch_internals.is_overwritten(tensor):
        return None
    if type(tensor) is Tensor and tensor.dtype in _READABLE and tensor.layout is torch.strided:
        usual = not tensor.is_nested and not tensor.is_meta
        if usual:
            return tensor.detach()
    if torch.nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    if getattr(tensor, "quant_state", None) is not None:  # bitsandbytes packs 4-bit codes into any dtype
        return None
    tensor = torch_internals.local(tensor)
    if torch_internals.is_wrapper(tensor):
        parts = torch_internals.parts_of(tensor)
        return real_values(parts[0]) if len(parts) == 1 and parts[0].shape == tensor.shape else None
    tensor = tensor.detach()
    if tensor.is_nested or tensor.layout != torch.strided:
        if tensor.is_mkldnn:
            return None
        tensor = torch_internals.stored_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in _READABLE else None


def floats_in(tensor: Tensor) -> list[Tensor]:
    """``real_values``, or a quantised tensor's scales, which are not finite if what they stand for is not."""
    if (values := real_values(tensor)) is not None:
        return [values]
    parts = torch_internals.parts_of(tensor) if torch_internals.is_wrapper(tensor) else []
    return [values for part in parts if (values := real_values(part)) is not None]


def worst_of(tensor: Tensor) -> str | None:
    """``"nan"``, else ``"inf"``, else ``"-inf"``, if the tensor holds one."""
    found = [_worst(*_extremes(values)) for values in floats_in(tensor) if values.numel()]
    return next((each for each in _BY_GRAVITY if each in found), None)


def span_of(tensor: Tensor) -> Span:
    """The span of a tensor of floats.

    >>> print(span_of(torch.tensor([-2.0, 5.0, -math.inf])))
    -2 to 5, and -inf
    """
    values = real_values(tensor)
    if values is None or not values.numel():
        return Span()
    values = unexpanded(values)
    low, high = _extremes(values)
    worst = _worst(low, high)
    if worst:
        parts = [values[piece] for piece in pieces_of(values.shape)]
        low = min(part.nan_to_num(math.inf, math.inf, math.inf).min().item() for part in parts)
        high = max(part.nan_to_num(-math.inf, -math.inf, -math.inf).max().item() for part in parts)
    return Span(low, high, worst)


def span_where(mask: Tensor, values: Tensor) -> Span:
    """The span of the marked values and of 0. Indexing with the mask would take 8 bytes a dimension for each.

    >>> print(span_where(torch.tensor([True, False, True]), torch.tensor([2.0, math.nan, math.inf])))
    0 to 2, and inf
    """
    spans = [span_of(values[piece].where(mask[piece], 0.0)) for piece in pieces_of(values.shape)]
    worst = next((each for each in _BY_GRAVITY if any(span.worst == each for span in spans)), None)
    return Span(min(0.0, *(span.low for span in spans)), max(0.0, *(span.high for span in spans)), worst)


def non_finite(values: Tensor) -> Tensor:
    """``~values.isfinite()``, without the copy of all the values that torch makes for it."""
    if len(pieces := pieces_of(values.shape)) == 1:
        return ~values.isfinite()
    mask = torch.empty(values.shape, dtype=torch.bool, device=values.device)
    for piece in pieces:
        mask[piece] = ~values[piece].isfinite()
    return mask


def count_non_finite(tensor: Tensor) -> int:
    parts = [(unexpanded(values), values.numel()) for values in floats_in(tensor) if worst_of(values)]
    return sum(count_marked(non_finite(stored)) * shown // stored.numel() for stored, shown in parts)


def count_marked(mask: Tensor) -> int:
    """In pieces, since on CUDA counting takes 8 temporary bytes an element."""
    return int(sum(mask[piece].count_nonzero() for piece in pieces_of(mask.shape, max(mask.numel() // 16, 2**15))))


def bad_rows(tensor: Tensor) -> tuple[int, ...]:
    """The indices along the first dimension that hold a non-finite value."""
    tensor = torch_internals.local(tensor)
    if tensor.dim() == 0 or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return ()
    if torch_internals.is_wrapper(tensor):
        return () if (values := real_values(tensor)) is None else bad_rows(values)
    stored = unexpanded(tensor.detach())
    return tuple(non_finite(stored).reshape(len(stored), -1).any(1).expand(len(tensor)).nonzero().flatten().tolist())


def is_additive_mask(tensor: Tensor) -> bool:
    """Whether the tensor holds only 0 and -inf."""
    span = span_of(tensor)
    return span.worst == "-inf" and span.peak == 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number(value: float) -> str:
    """A number as reports print it.

    >>> number(65504.0), number(1.3e5), number(0.123456), number(1e-8)
    ('65,504', '1.3e5', '0.123', '1e-8')
    """
    if 1000 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value + 0.0:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _extremes(values: Tensor) -> tuple[float, float]:
    # aminmax carries NaN through, is ten times faster than isfinite().all(), and unlike sum cannot overflow.
    low, high = torch.stack(unexpanded(values).aminmax()).tolist()
    return low, high


def _worst(low: float, high: float) -> str | None:
    if math.isnan(low) or math.isnan(high):
        return "nan"
    if high == math.inf:
        return "inf"
    return "-inf" if low == -math.inf else None
