"""The range of a tensor's values, and where it is non-finite. Large tensors are read in pieces, to save memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import unexpanded

MAX_ELEMENTS = 2**21
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, torch.float64, *HALF_DTYPES)
Piece = tuple[slice, ...]


def pieces_of(shape: Sequence[int], limit: int | None = None) -> list[Piece]:
    """Indices that together cover a tensor of this shape. They cut the outermost dimension that is long enough."""
    count = math.ceil(math.prod(shape) / (limit or MAX_ELEMENTS))
    if count <= 1:
        return [()]
    dim = next(dim for dim, length in enumerate(shape) if length >= min(count, max(shape)))
    step = math.ceil(shape[dim] / count)
    return [(*[slice(None)] * dim, slice(start, start + step)) for start in range(0, shape[dim], step)]


def real_values(tensor: Tensor) -> Tensor | None:
    """The tensor's floating-point numbers as a dense, real view. ``None`` if it has none that can be read."""
    if tensor.is_cuda and torch_internals.is_overwritten(tensor):
        return None
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if is_dense and tensor.dtype in FLOAT_DTYPES:
        return None if tensor.is_meta else tensor.detach()
    if torch.nn.parameter.is_lazy(tensor) or not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    if tensor.is_mkldnn or getattr(tensor, "quant_state", None) is not None:  # bitsandbytes packs codes into any dtype
        return None
    tensor = torch_internals.local(tensor)
    if torch_internals.is_wrapper(tensor):
        parts = torch_internals.parts_of(tensor)
        return real_values(parts[0]) if len(parts) == 1 and parts[0].shape == tensor.shape else None
    tensor = tensor.detach()
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = torch_internals.stored_values(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    return tensor if tensor.dtype in FLOAT_DTYPES else None


def real_values_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [values for values in map(real_values, tensors) if values is not None]


def floats_in(tensor: Tensor) -> list[Tensor]:
    """``real_values``, or a quantised tensor's scales, which are not finite if what they stand for is not."""
    if (values := real_values(tensor)) is not None:
        return [values]
    return real_values_of(torch_internals.parts_of(tensor)) if torch_internals.is_wrapper(tensor) else []


@dataclass(frozen=True, slots=True)
class ValueRange:
    """The smallest and largest finite value, and the worst other one: ``"nan"``, ``"inf"``, ``"-inf"`` or ``None``."""

    low: float = math.inf
    high: float = -math.inf
    worst: str | None = None

    @property
    def has_finite(self) -> bool:
        return self.low <= self.high

    @property
    def peak(self) -> float:
        return max(-self.low, self.high) if self.has_finite else 0.0

    def __str__(self) -> str:
        if not self.has_finite:
            return f"all {self.worst}" if self.worst else "empty"
        finite = number(self.low) if self.low == self.high else f"{number(self.low)} to {number(self.high)}"
        return f"{finite}, and {self.worst}" if self.worst else finite


def range_of(tensor: Tensor) -> ValueRange:
    values = real_values(tensor)
    if values is None or not values.numel():
        return ValueRange()
    values = unexpanded(values)
    low, high = _extremes(values)
    if worst := _worst([str(low), str(high)]):
        parts = [values[piece] for piece in pieces_of(values.shape)]
        low = min(part.nan_to_num(math.inf, math.inf, math.inf).min().item() for part in parts)
        high = max(part.nan_to_num(-math.inf, -math.inf, -math.inf).max().item() for part in parts)
    return ValueRange(low, high, worst)


def range_where(mask: Tensor, values: Tensor) -> ValueRange:
    """The range of the marked values and of 0. Indexing with the mask would take 8 bytes a dimension for each."""
    parts = [range_of(values[piece].where(mask[piece], 0.0)) for piece in pieces_of(values.shape)]
    worst = _worst([part.worst for part in parts])
    return ValueRange(min(0.0, *(part.low for part in parts)), max(0.0, *(part.high for part in parts)), worst)


def non_finite_kind(tensor: Tensor) -> str | None:
    """``"nan"``, else ``"inf"``, else ``"-inf"``, if the tensor holds one."""
    return _worst([str(end) for values in floats_in(tensor) if values.numel() for end in _extremes(values)])


def _extremes(values: Tensor) -> list[float]:
    # aminmax carries NaN through, is ten times faster than isfinite().all(), and unlike sum cannot overflow.
    return torch.stack(unexpanded(values).aminmax()).tolist()


def _worst(found: Collection[str | None]) -> str | None:
    return next(filter(found.__contains__, ("nan", "inf", "-inf")), None)


def non_finite(values: Tensor) -> Tensor:
    """``~values.isfinite()``, without the copy of all the values that torch makes for it."""
    if len(pieces := pieces_of(values.shape)) == 1:
        return ~values.isfinite()
    mask = torch.empty(values.shape, dtype=torch.bool, device=values.device)
    for piece in pieces:
        mask[piece] = ~values[piece].isfinite()
    return mask


def count_non_finite(tensor: Tensor) -> int:
    parts = [(unexpanded(values), values.numel()) for values in floats_in(tensor) if non_finite_kind(values)]
    return sum(count_marked(non_finite(stored)) * shown // stored.numel() for stored, shown in parts)


def count_marked(mask: Tensor) -> int:
    """In pieces, since on CUDA counting takes 8 temporary bytes an element."""
    return int(sum(mask[piece].count_nonzero() for piece in pieces_of(mask.shape, max(mask.numel() // 16, 2**15))))


def bad_rows(tensor: Tensor) -> tuple[int, ...]:
    tensor = torch_internals.local(tensor)
    if tensor.dim() == 0 or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return ()
    if torch_internals.is_wrapper(tensor):
        return () if (values := real_values(tensor)) is None else bad_rows(values)
    stored = unexpanded(tensor.detach())
    return tuple(non_finite(stored).reshape(len(stored), -1).any(1).expand(len(tensor)).nonzero().flatten().tolist())


def is_additive_mask(tensor: Tensor) -> bool:
    found = range_of(tensor)
    return found.worst == "-inf" and found.peak == 0


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number(value: float) -> str:
    """A number as reports print it: 65,504, 1.3e5, 0.123, 1e-8."""
    if 1000 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value + 0.0:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa
