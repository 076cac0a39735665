"""What can be said about a failed step without running it again."""

import dataclasses
from collections.abc import Collection

from torch import nn

from lightning_nanwatch.diagnosis import causes
from lightning_nanwatch.diagnosis.advice import suggestion
from lightning_nanwatch.diagnosis.diagnose import unknown
from lightning_nanwatch.diagnosis.outside import Named, owner_of
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.spans import bad_rows, count_non_finite, is_additive_mask, worst_of


def suspects(tensors: list[Named], harmless: Collection[str] = ()) -> list[Named]:
    """The non-finite tensors, without masks and without those that were non-finite in healthy steps too."""
    return [
        named
        for named in tensors
        if named.name not in harmless and worst_of(named.tensor) and not is_additive_mask(named.tensor)
    ]


def inspect(module: nn.Module, found: list[tuple[int, Named]], blank: Incident, why: str) -> Incident:
    """``found`` holds the suspects, each with its batch index. ``why`` is the reason that there is no replay."""
    if not found:
        return unknown(blank, f"the batch, parameters and buffers show nothing unusual, and {why}")
    batch_idx, named = found[0]
    rows, worst = bad_rows(named.tensor), worst_of(named.tensor) or "nan"
    count = count_non_finite(named.tensor)
    explanation = causes.outside_tensor(named.phase, named.name, named.tensor.dtype, worst, count, rows)
    return dataclasses.replace(
        blank,
        batch_idx=batch_idx,
        phase=named.phase,
        tensor=named.name,
        module=None if named.phase == "input" else owner_of(module, named.name),
        samples=rows if named.phase == "input" else (),
        kind=explanation.kind,
        cause=explanation.cause,
        advice=suggestion(explanation.advice),
        notes=(*blank.notes, f"found by inspection, which cannot show that it reached the symptom: {why}"),
    )
