"""Release 0.1.0's ``Record``, as far as it tells of the batch. ``state/recorded_batch.py`` has today's."""

from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.replay.loop import HOOKS
from lightning_nanwatch.state import recorded_batch


@dataclass(frozen=True)
class Record:
    hook: str
    stage: str
    arguments: tuple[Any, ...]
    epoch: int
    batch_idx: int
    dataloader_idx: int

    @classmethod
    def of(cls, record: recorded_batch.RecordedBatch) -> "Record":
        place, arguments = record.position, (record.copy.batch, *record.args)
        return cls(HOOKS[place.stage], place.stage, arguments, place.epoch, place.batch_idx, place.dataloader_idx)
