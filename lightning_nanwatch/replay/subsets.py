"""The ``Change`` under which a recorded step has only some of its records, on all ranks together."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.data.contents import Contents
from lightning_nanwatch.diagnosis.sites import outermost
from lightning_nanwatch.replay.changes import Change
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.record import Portion, Record


class Spot(NamedTuple):
    """Where a record stands in a step."""

    rank: int
    batch: int
    position: int


Kept = dict[tuple[int, int], list[int]]
"""The positions that stay, by rank and batch. A batch with none has no entry."""


def without(transfer: Callable[[Any], Any], batch: Any, contents: Contents, gone: Collection[int]) -> list[Portion]:
    """The batch that never held these records. There are several if the axis of the records is in doubt."""
    less = contents.less(gone)
    return [
        Portion(transfer(each.batch) if each.collated_anew else each.batch, less)
        for each in contents.without(batch, gone)
    ]


def for_a_trial(replay: Replay, record: Record, gone: Collection[int]) -> list[Portion]:
    """The same, of a recorded batch. There is none if a transfer hook would reach outside."""

    def transfer(batch: Any) -> Any:
        moved = []
        with Confinement().entered():
            outermost(lambda: moved.append(replay.loop.transfer(batch, record.place.dataloader_idx)))
        return moved[0]

    try:
        return without(transfer, record.copy.fresh(), record.contents, gone)
    except Refused:
        return []


class Subsets:
    """Making one, and each of its methods, holds collectives."""

    def __init__(self, replay: Replay) -> None:
        self.axis_choice = 0
        """Which to take, where a batch can be cut in several ways."""
        self.has_choices = False
        self._replay = replay
        own = [0 if each.weightless else each.contents and each.contents.size for each in replay.records]
        self._sizes = replay.gather(own)
        self.spots: list[Spot] = []
        """Empty unless every rank knows how many records each of its batches has."""
        if None not in itertools.chain(*self._sizes):
            batches = [(rank, at, size) for rank, sizes in enumerate(self._sizes) for at, size in enumerate(sizes)]
            self.spots = [Spot(rank, at, position) for rank, at, size in batches for position in range(size)]

    def arranged(self, spots: Sequence[Spot], *, evenly: bool) -> Kept:
        """``evenly`` drops the last of ``spots`` where a rank would have more than another."""
        kept: Kept = defaultdict(list)
        for spot in spots:
            kept[spot.rank, spot.batch].append(spot.position)
        if not evenly:
            return dict(kept)
        fewest = {at: min(len(each) for (_, other), each in kept.items() if other == at) for _, at in kept}
        return {(rank, at): positions[: fewest[at]] for (rank, at), positions in kept.items()}

    def change(self, kept: Kept) -> Change | None:
        """``None`` if some batch cannot be made."""
        replay = self._replay
        made = {at: self._portion(at, positions) for (rank, at), positions in kept.items() if rank == replay.rank}
        if not kept or any(replay.gather(None in made.values())):
            return None
        portions = made | self._stand_ins(kept, made)
        sizes = {(at, len(positions)) for (_, at), positions in kept.items()}
        return Change(portions=portions, is_uneven=len(sizes) > len({at for at, _ in sizes}))

    def _portion(self, at: int, positions: Sequence[int]) -> Portion | None:
        record = self._replay.records[at]
        gone = set(range(record.contents.size)).difference(positions)
        if not gone:
            return Portion(record.copy.fresh(), record.contents)
        choices = for_a_trial(self._replay, record, gone)
        self.has_choices |= len(choices) > 1
        return choices[min(self.axis_choice, len(choices) - 1)] if choices else None

    def _stand_ins(self, kept: Kept, made: dict[int, Any]) -> dict[int, Portion]:
        """A batch with nothing left still has to run, for its collectives and for the update. Another's runs in it."""
        replay = self._replay

        def donor(rank: int, at: int) -> tuple[int, int]:
            alike = sorted(each for each in kept if each[1] == at) or sorted(kept, key=lambda each: each[::-1])
            own = rank, alike[0][1]
            return own if own in kept else alike[0]

        everywhere = itertools.product(range(len(self._sizes)), range(len(replay.records)))
        donors = {empty: donor(*empty) for empty in everywhere if empty not in kept}
        batches = {(replay.rank, at): portion.batch for at, portion in made.items()}
        if lent := {giver for (rank, _), giver in donors.items() if giver[0] != rank}:
            offered = {each: copy_nested(batches[each], lambda it: it.cpu()) for each in lent if each in batches}
            for each, batch in itertools.chain(*map(dict.items, replay.gather(offered))):
                batches.setdefault(each, copy_nested(batch, lambda it: it.to(replay.ranks.device)))
        return {
            at: Portion(copy_nested(batches[giver]), weightless=True)
            for (rank, at), giver in donors.items()
            if rank == replay.rank
        }
