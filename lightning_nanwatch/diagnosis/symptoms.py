"""Which of a step's tensors really are non-finite."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from lightning_nanwatch.diagnosis.protocols import Symptom, SymptomKind
from lightning_nanwatch.numerics.spans import worst_of


def symptoms(kind: SymptomKind, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Symptom, Tensor]]:
    """In a buffer or a prediction, -inf is a mask or a log-probability."""
    for name, tensor in tensors:
        worst = worst_of(tensor)
        if worst and not (worst == "-inf" and kind in ("buffer", "output")):
            yield Symptom(kind, name, worst), tensor


def spoiled_buffers(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The buffers that were not already non-finite ``before``."""
    return [(name, buffer) for name, buffer in now.items() if name not in before or not worst_of(before[name])]
