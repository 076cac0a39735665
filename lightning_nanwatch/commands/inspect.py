"""``nanwatch inspect``: what is non-finite, or nearly so, in a checkpoint."""

import math

import torch

from lightning_nanwatch.base.text import printable
from lightning_nanwatch.commands.checkpoint_formats import stored_tensors
from lightning_nanwatch.numerics.time_series import LOW_HEADROOM
from lightning_nanwatch.numerics.value_range import count_non_finite, dtype_name, number, real_values, span_of


def inspect(path: str) -> int:
    seen = faults = 0
    for stored in stored_tensors(path):
        name, dtype = printable(stored.name), dtype_name(stored.tensor.dtype)
        # float8 has few kernels, and is scaled to fill its range on purpose.
        is_float8 = dtype.startswith("float8")
        if (values := real_values(stored.tensor.float() if is_float8 else stored.tensor)) is None:
            continue
        span, limit = span_of(values), torch.finfo(values.dtype).max
        seen, faults = seen + 1, faults + bool(span.worst)
        if span.worst:
            print(f"non-finite  {name} ({dtype}): {count_non_finite(values):,} of {values.numel():,} values; {span}")
        elif span.peak > limit / 2**LOW_HEADROOM:
            bits = math.log2(limit / span.peak)
            print(f"near limit  {name} ({dtype}): reaches {number(span.peak)}, {bits:.1f} bits left")
        elif stored.is_weight and not is_float8 and span.peak > torch.finfo(torch.float16).max / 2**LOW_HEADROOM:
            print(f"near limit  {name} ({dtype}): reaches {number(span.peak)}, and float16 ends at 65,504")
    print(f"{seen:,} tensors of floats, {faults:,} of them non-finite")
    return int(bool(faults))
