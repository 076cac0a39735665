"""Replay a step with only some of its samples, on all ranks together, and find the rows that are bad at a line."""

import contextlib
import dataclasses
import itertools
import traceback
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import non_finite, non_finite_kind, real_values
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.replay_pass import Found
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch

Kept = dict[tuple[int, int], list[int]]
"""The positions that stay, by rank and batch. A batch with none has no entry."""
AXES = (0, 1)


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


def bad_rows_at(replay: Replay, culprit: Incident, at: int) -> dict[int, list[int]]:
    """A hint and no proof: the rows of this rank's batch ``at``, for each axis that may run over the samples."""
    observer = _BadRowObserver(culprit, replay.batches[at].samples.size)
    others = dict.fromkeys(set(range(len(replay.batches))) - {at})
    local = dataclasses.replace(replay, ranks=replay.ranks.local())  # so no collective runs
    local.run(observer=observer, change=Change(micro_batches=others))
    return observer.positions


def fails_at_the_line(replay: Replay, culprit: Incident, change: Change) -> bool:
    """Whether the step, so changed, has a non-finite value at the culprit's line on any rank."""
    observer = _BadRowObserver(culprit, None)
    replay.run(observer=observer, change=change)
    return any(replay.gather(observer.has_failed))


class _BadRowObserver(torch_internals.DispatchMode):
    """An ``Observer``. It reads no tensor but those that are made at the culprit's line, or in its backward pass."""

    def __init__(self, culprit: Incident, size: int | None) -> None:
        """Given the ``size`` of the batch, it ends the replay once it has found their positions."""
        super().__init__()
        self.has_failed = False
        self.positions: dict[int, list[int]] = {}
        self._culprit, self._size = culprit, size

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return self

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
        for tensor in results if is_there and not torch_internals.in_fake_mode() else ():
            if isinstance(tensor, Tensor) and non_finite_kind(tensor):
                self.has_failed = True
                self.positions = _bad_rows(tensor, self._size) if self._size else {}
                if self.positions:
                    raise Found
        return result

    def _is_at_the_culprit(self) -> bool:
        if self._culprit.phase == "backward":
            return torch_internals.running_node() is not None
        line, file = self._culprit.line, self._culprit.file
        return any(at == line and frame.f_code.co_filename == file for frame, at in traceback.walk_stack(None))


def _bad_rows(tensor: Tensor, size: int) -> dict[int, list[int]]:
    """An axis counts if it has some samples bad and others not. The first may have tokens or heads folded into it."""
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
