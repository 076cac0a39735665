"""A value that arrives through a collective is received, not born. This links it to its birth on another rank."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.diagnosis.blame import Labels
from lightning_nanwatch.diagnosis.graph import Value
from lightning_nanwatch.diagnosis.origins import Origins

MOST_LABELS = 2**20
_FINITE = -1


@dataclass(frozen=True, eq=False)
class Parcel:
    """What a rank says about the non-finite elements that it is about to send."""

    origins: dict[int, bool]
    """Their numbers on that rank, the guiltiest first, and whether each is a mask."""
    labels: Tensor | None
    """The origin of each element, unless there are too many."""

    @classmethod
    def of(cls, parts: Sequence[tuple[Tensor, Labels | None]], origins: dict[int, bool]) -> "Parcel":
        if sum(values.numel() for values, _ in parts) > MOST_LABELS:
            return cls(origins, None)
        flat = [torch.where(values.isfinite(), _FINITE, _FINITE if own is None else own) for values, own in parts]
        return cls(origins, torch.cat([each.flatten().int().cpu() for each in flat]))


def received_labels(
    outputs: Sequence[Tensor], parcels: Sequence[Parcel | None], origins: Origins, value: Value, kernel: str
) -> list[Labels | None]:
    """The labels of a collective's outputs. Where ranks are mixed, as in a sum, the lowest is blamed."""
    senders = {rank: parcel for rank, parcel in enumerate(parcels) if parcel is not None}
    if not senders:
        return [None] * len(outputs)
    local = {
        (rank, number): origins.from_rank(value, rank, number, meant=meant)
        for rank, parcel in senders.items()
        for number, meant in parcel.origins.items()
    }
    first = origins.by_guilt(local.values())[0]
    total = sum(each.numel() for each in outputs)
    if len(local) == 1 or total > MOST_LABELS * len(parcels):
        return [first] * len(outputs)
    flat = torch.full((total,), first, dtype=torch.int32)
    for rank, parcel in reversed(senders.items()):
        if parcel.labels is None:
            continue
        gathered = "gather" in kernel and len(parcel.labels) * len(parcels) == total
        if gathered or len(parcel.labels) == total and "to_all" not in kernel and "toall" not in kernel:
            part = flat.view(len(parcels), -1)[rank] if gathered else flat
            for number in parcel.origins:
                part[parcel.labels == number] = local[rank, number]
    pieces = flat.split([each.numel() for each in outputs])
    return [piece.view(each.shape).to(each.device) for piece, each in zip(pieces, outputs, strict=True)]


def births(culprits: Sequence[int | None], senders: Sequence[dict[int, tuple[int, int]]]) -> list[tuple[int, int]]:
    """Follow each rank's culprit back to the rank and number of its birth. The lowest rank comes first.

    >>> births([4, 9], [{4: (1, 2)}, {9: (1, 2)}])
    [(1, 2)]
    """
    found = set()
    for rank, number in enumerate(culprits):
        while number is not None and number in senders[rank]:
            rank, number = senders[rank][number]
        if number is not None:
            found.add((rank, number))
    return sorted(found)
