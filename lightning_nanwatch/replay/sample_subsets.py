"""Which records go wrong at a known culprit's line, by a replay that ends there. It is a hint, and not a proof.

The ``Change`` under which a recorded step has only some of its records, on all ranks together.
"""

import contextlib
import dataclasses
import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.diagnosis.source_location import outermost
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import non_finite, real_values, worst_of
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.replay_pass import Found
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch


class SamplePosition(NamedTuple):
    """Where a record stands in a step."""

    rank: int
    batch: int
    row: int


Kept = dict[tuple[int, int], list[int]]
"""The positions that stay, by rank and batch. A batch with none has no entry."""


def without(
    transfer: Callable[[Any], Any], batch: Any, contents: BatchSamples, gone: Collection[int]
) -> list[MicroBatch]:
    """The batch that never held these records. There are several if the axis of the records is in doubt."""
    less = contents.less(gone)
    return [
        MicroBatch(transfer(each.batch) if each.collated_anew else each.batch, less)
        for each in contents.without(batch, gone)
    ]


def recorded_without(replay: Replay, record: RecordedBatch, gone: Collection[int]) -> list[MicroBatch]:
    """The same, of a recorded batch. There is none if a transfer hook would reach outside."""

    def transfer(batch: Any) -> Any:
        moved = []
        with Confinement().entered():
            outermost(lambda: moved.append(replay.loop.transfer(batch, record.position.dataloader_idx)))
        return moved[0]

    try:
        return without(transfer, record.copy.fresh(), record.samples, gone)
    except Refused:
        return []


class Subsets:
    """Making one, and each of its methods, holds collectives."""

    def __init__(self, replay: Replay) -> None:
        self.axis_choice = 0
        """Which to take, where a batch can be cut in several ways."""
        self.has_choices = False
        self._replay = replay
        own = [0 if each.is_placeholder else each.samples and each.samples.size for each in replay.batches]
        self._sizes = replay.gather(own)
        self.positions: list[SamplePosition] = []
        """Empty unless every rank knows how many records each of its batches has."""
        if None not in itertools.chain(*self._sizes):
            batches = [(rank, at, size) for rank, sizes in enumerate(self._sizes) for at, size in enumerate(sizes)]
            self.positions = [
                SamplePosition(rank, at, position) for rank, at, size in batches for position in range(size)
            ]

    def arranged(self, spots: Sequence[SamplePosition], *, evenly: bool) -> Kept:
        """``evenly`` drops the last of ``spots`` where a rank would have more than another."""
        kept: Kept = defaultdict(list)
        for spot in spots:
            kept[spot.rank, spot.batch].append(spot.row)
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
        return Change(micro_batches=portions, is_uneven=len(sizes) > len({at for at, _ in sizes}))

    def _portion(self, at: int, positions: Sequence[int]) -> MicroBatch | None:
        record = self._replay.batches[at]
        gone = set(range(record.samples.size)).difference(positions)
        if not gone:
            return MicroBatch(record.copy.fresh(), record.samples)
        choices = recorded_without(self._replay, record, gone)
        self.has_choices |= len(choices) > 1
        return choices[min(self.axis_choice, len(choices) - 1)] if choices else None

    def _stand_ins(self, kept: Kept, made: dict[int, Any]) -> dict[int, MicroBatch]:
        """A batch with nothing left still has to run, for its collectives and for the update. Another's runs in it."""
        replay = self._replay

        def donor(rank: int, at: int) -> tuple[int, int]:
            alike = sorted(each for each in kept if each[1] == at) or sorted(kept, key=lambda each: each[::-1])
            own = rank, alike[0][1]
            return own if own in kept else alike[0]

        everywhere = itertools.product(range(len(self._sizes)), range(len(replay.batches)))
        donors = {empty: donor(*empty) for empty in everywhere if empty not in kept}
        batches = {(replay.rank, at): portion.batch for at, portion in made.items()}
        if lent := {giver for (rank, _), giver in donors.items() if giver[0] != rank}:
            offered = {each: copy_nested(batches[each], lambda it: it.cpu()) for each in lent if each in batches}
            for each, batch in itertools.chain(*map(dict.items, replay.gather(offered))):
                batches.setdefault(each, copy_nested(batch, lambda it: it.to(replay.ranks.device)))
        return {
            at: MicroBatch(copy_nested(batches[giver]), is_placeholder=True)
            for (rank, at), giver in donors.items()
            if rank == replay.rank
        }


AXES = (0, 1)


def bad_rows_at(replay: Replay, culprit: Incident, at: int) -> dict[int, list[int]]:
    """The positions in this rank's batch ``at``, for each axis along which the records may lie. No collective runs."""
    spotter = _Spotter(culprit, replay.batches[at].samples.size)
    others = dict.fromkeys(set(range(len(replay.batches))) - {at})
    dataclasses.replace(replay, ranks=replay.ranks.alone()).run(observer=spotter, change=Change(micro_batches=others))
    return spotter.positions


def fails_at_the_line(replay: Replay, culprit: Incident, change: Change) -> bool:
    """Whether the step, so changed, has a non-finite value at the culprit's line on any rank."""
    spotter = _Spotter(culprit, None)
    replay.run(observer=spotter, change=change)
    return any(replay.gather(spotter.has_failed))


class _Spotter(torch_internals.DispatchMode):
    """An ``Observer``. It reads no tensor but those that are made at the culprit's line, or in its backward pass."""

    def __init__(self, culprit: Incident, size: int | None) -> None:
        """Given the ``size`` of the batch, it ends the replay once it has found their positions."""
        super().__init__()
        self.has_failed = False
        self.positions: dict[int, list[int]] = {}
        self._culprit, self._size = culprit, size

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self:
            yield

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        pass

    def begin_phase(self, phase: str) -> None:
        pass

    def found(self, tensor: Tensor) -> None:
        pass

    def sending(self, tensors: list[Tensor]) -> None:
        pass

    def received(self, tensors: list[Tensor], parcels: list[Any], kernel: str) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        is_there = "c10d" not in func.namespace and torch_internals.writes_values(func) and self._is_at_the_culprit()
        for tensor in results if is_there and not torch_internals.is_faking() else ():
            if isinstance(tensor, Tensor) and worst_of(tensor):
                self.has_failed = True
                self.positions = _owners(tensor, self._size) if self._size else {}
                if self.positions:
                    raise Found
        return result

    def _is_at_the_culprit(self) -> bool:
        if self._culprit.phase == "backward":
            return torch_internals.running_node() is not None
        line, file = self._culprit.line, self._culprit.file
        return any(at == line and frame.f_code.co_filename == file for frame, at in traceback.walk_stack(None))


def _owners(tensor: Tensor, size: int) -> dict[int, list[int]]:
    """An axis counts if it has some records bad and others not. The first may have tokens or heads folded into it."""
    values = real_values(tensor)
    if values is None:
        return {}
    found = {}
    for axis in AXES:
        if axis < values.dim() and (values.shape[axis] == size or axis == 0 and len(values) % size == 0):
            bad = non_finite(values).movedim(axis, 0).reshape(size, -1).any(1)
            if not bad.all():
                found[axis] = bad.nonzero().flatten().tolist()
    return found
