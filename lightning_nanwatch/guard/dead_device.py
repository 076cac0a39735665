"""A device-side assert ends the process's use of its GPU. Nothing can be replayed, so say what the host still knows."""

import math
from collections.abc import Sequence

from torch import Tensor

from lightning_nanwatch.base.nesting import leaves_in
from lightning_nanwatch.base.text import printable
from lightning_nanwatch.guard.flight import Point
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import dtype_name, number
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_OPENING = "NanWatch: a device-side assert"
_SHOWN_STEPS = 5
_CAUSES = (
    "The usual causes are a label or an index out of range (embedding, cross_entropy, gather), and a NaN or a value "
    "outside 0 to 1 in binary_cross_entropy, multinomial or bernoulli. The traceback may point past the operator: "
    "run again with CUDA_LAUNCH_BLOCKING=1 to see it, or on a CPU, where NanWatch can also trace a NaN to its birth."
)


def is_assert(error: BaseException) -> bool:
    """Whether this exception, or one that it came of, reports such an assert."""
    return "device-side assert" in str(error) or error.__context__ is not None and is_assert(error.__context__)


def add_note(error: BaseException, records: Sequence[RecordedBatch], points: Sequence[Point]) -> str | None:
    """Returns the note, unless the exception had it already. It reads nothing from the device."""
    notes = vars(error).setdefault("__notes__", [])
    if any(note.startswith(_OPENING) for note in notes):
        return None
    place, recent = records[-1].position, list(points)[-_SHOWN_STEPS:]
    lines = [
        f"{_OPENING} came to light at step {place.step} ({place.stage}, epoch {place.epoch}, batch {place.batch_idx}). "
        "The device cannot be used again in this process, so the step was not replayed."
    ]
    tensors = [(name, each) for name, each in leaves_in(records[-1].copy.kept, "batch") if isinstance(each, Tensor)]
    if shapes := [
        f"{name} ({dtype_name(each.dtype)}, {list(each.shape)})" for name, each in tensors if not each.is_nested
    ]:
        lines.append(f"The step was given {listed(shapes, most=6)}.")
    if recent and math.isfinite(recent[-1].loss):
        losses, norms = (", ".join(number(getattr(each, field)) for each in recent) for field in ("loss", "norm"))
        lines.append(f"The updates before it were finite, with losses {losses} and gradient norms {norms}.")
    notes.append(note := "\n  ".join(map(printable, [*lines, _CAUSES])))
    return note
