"""Replay a step with only some of its samples, on all ranks together."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch

Kept = dict[tuple[int, int], list[int]]
"""The positions that stay, by rank and batch. A batch with none has no entry."""


class SamplePosition(NamedTuple):
    """Where a sample stands in a step."""

    rank: int
    batch: int
    row: int


def without(
    transfer: Callable[[Any], Any], batch: Any, samples: BatchSamples, dropped: Collection[int]
) -> list[MicroBatch]:
    """The batch without these samples. There are several if the axis of the samples is in doubt."""
    rest = samples.less(dropped)
    candidates = samples.without(batch, dropped)
    return [MicroBatch(transfer(made.batch) if made.collated_anew else made.batch, rest) for made in candidates]


def recorded_without(replay: Replay, recorded: RecordedBatch, dropped: Collection[int]) -> list[MicroBatch]:
    """The same, of a recorded batch. There is none if a transfer hook would reach outside."""

    def transfer(batch: Any) -> Any:
        moved = []
        with Confinement().entered():
            run_as_step(lambda: moved.append(replay.loop.transfer(batch, recorded.position.dataloader_idx)))
        return moved[0]

    try:
        return without(transfer, recorded.copy.fresh(), recorded.samples, dropped)
    except Refused:
        return []


class Subsets:
    """Makes the ``Change`` under which a step has only some samples. It, and each method, holds collectives."""

    def __init__(self, replay: Replay) -> None:
        self.axis_choice = 0
        """Which to take, where a batch can be cut in several ways."""
        self.has_choices = False
        self._replay = replay
        own = [0 if batch.is_placeholder else batch.samples and batch.samples.size for batch in replay.batches]
        self._sizes = replay.gather(own)
        self.positions: list[SamplePosition] = []
        """Empty unless every rank knows how many samples each of its batches has."""
        if None not in itertools.chain(*self._sizes):
            batches = [(rank, at, size) for rank, sizes in enumerate(self._sizes) for at, size in enumerate(sizes)]
            self.positions = [SamplePosition(rank, at, row) for rank, at, size in batches for row in range(size)]

    def arranged(self, positions: Sequence[SamplePosition], *, evenly: bool) -> Kept:
        """``evenly`` drops the last of ``positions`` where a rank would have more than another."""
        kept: Kept = defaultdict(list)
        for position in positions:
            kept[position.rank, position.batch].append(position.row)
        if not evenly:
            return dict(kept)
        fewest = {at: min(len(rows) for (_, other), rows in kept.items() if other == at) for _, at in kept}
        return {(rank, at): rows[: fewest[at]] for (rank, at), rows in kept.items()}

    def change(self, kept: Kept) -> Change | None:
        """``None`` if some batch cannot be made."""
        replay = self._replay
        made = {at: self._micro_batch(at, positions) for (rank, at), positions in kept.items() if rank == replay.rank}
        if not kept or any(replay.gather(None in made.values())):
            return None
        micro_batches = made | self._placeholders(kept, made)
        sizes = {(at, len(positions)) for (_, at), positions in kept.items()}
        return Change(micro_batches=micro_batches, is_uneven=len(sizes) > len({at for at, _ in sizes}))

    def _micro_batch(self, at: int, positions: Sequence[int]) -> MicroBatch | None:
        recorded = self._replay.batches[at]
        dropped = set(range(recorded.samples.size)).difference(positions)
        if not dropped:
            return MicroBatch(recorded.copy.fresh(), recorded.samples)
        choices = recorded_without(self._replay, recorded, dropped)
        self.has_choices |= len(choices) > 1
        return choices[min(self.axis_choice, len(choices) - 1)] if choices else None

    def _placeholders(self, kept: Kept, made: dict[int, Any]) -> dict[int, MicroBatch]:
        """A batch with nothing left still has to run, for its collectives and for the update. Another's runs in it."""
        replay = self._replay

        def donor(rank: int, at: int) -> tuple[int, int]:
            alike = sorted(key for key in kept if key[1] == at) or sorted(kept, key=lambda key: key[::-1])
            own = rank, alike[0][1]
            return own if own in kept else alike[0]

        everywhere = itertools.product(range(len(self._sizes)), range(len(replay.batches)))
        donors = {empty: donor(*empty) for empty in everywhere if empty not in kept}
        batches = {(replay.rank, at): micro_batch.batch for at, micro_batch in made.items()}
        if shared := {source for (rank, _), source in donors.items() if source[0] != rank}:
            offered = {key: copy_nested(batches[key], lambda tensor: tensor.cpu()) for key in shared if key in batches}
            for key, batch in itertools.chain(*map(dict.items, replay.gather(offered))):
                batches.setdefault(key, copy_nested(batch, lambda tensor: tensor.to(replay.ranks.device)))
        return {
            at: MicroBatch(copy_nested(batches[source]), is_placeholder=True)
            for (rank, at), source in donors.items()
            if rank == replay.rank
        }
