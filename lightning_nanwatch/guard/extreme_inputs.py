"""Validation samples whose inputs are finite, but so large that they swamp a watched value, as 1e30 or -99999 do."""

import dataclasses
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping

from torch import Tensor

from lightning_nanwatch.data import fingerprints
from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard import outlier
from lightning_nanwatch.guard.roster import StepSamples
from lightning_nanwatch.guard.verdicts import BadSamples
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import Subsets

SYMPTOM = Symptom("spike", "watched value")
_REMEMBERED = 32
_LEAST_EFFECT = 2
"""A watched value has to be this many times larger with the samples than without them."""
_MOST_FRUITLESS = 8
"""So many more trials may show no effect than show one, before a field is taken to be meant as it is."""

Field = tuple[int, str]
"""A dataloader's index, and the path of a tensor in its batches."""


class ExtremeInputs:
    def __init__(self) -> None:
        self._peaks: defaultdict[Field, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        """Of recent batches."""
        self._fruitless: Counter[Field] = Counter()

    def usual(self, dataloader_idx: int) -> dict[str, float]:
        """By field, the largest magnitude in a typical batch."""
        own = {name: peaks for (index, name), peaks in self._peaks.items() if index == dataloader_idx and peaks}
        return {name: statistics.median_low(peaks) for name, peaks in own.items()}

    def suspects(self, dataloader_idx: int, peaks: Mapping[str, Tensor]) -> list[str]:
        """The fields that have an extreme row. ``peaks`` are a batch's ``row_peaks``, on the host."""
        usual, found = self.usual(dataloader_idx), []
        for name, values in peaks.items():
            finite = values[values.isfinite()]
            lower_half = finite.median().item() if len(finite) else 0.0
            peak = finite.max().item() if len(finite) else 0.0
            # Most batches are cleared without a look at each row.
            may_have_one = peak > fingerprints.EXTREME * (usual.get(name) or lower_half)
            if may_have_one and fingerprints.extreme_rows(finite.tolist(), usual.get(name, 0)):
                found += [name] if self._fruitless[dataloader_idx, name] < _MOST_FRUITLESS else []
            else:
                self._peaks[dataloader_idx, name].append(peak)
        return found

    def examine(self, replay: Replay, fields: list[str], guilty: KnownBadSamples) -> tuple[Incident, BadSamples] | None:
        """``None`` unless a replay without the extreme samples shows that they matter."""
        (record,), subsets = replay.records, Subsets(replay)
        index, blank = record.place.dataloader_idx, record.place.blank_incident(replay.ranks, SYMPTOM)
        extreme = record.contents.extreme(record.copy.batch, self.usual(index)) if subsets.spots else {}
        self._fruitless.update((index, name) for name in fields)
        if not extreme:
            return None
        named = [spot for spot in subsets.spots if spot.position in extreme]
        kept = [spot for spot in subsets.spots if spot.position not in extreme]
        change = subsets.change(subsets.arranged(kept, evenly=False))
        if kept and not _matters(replay, change):
            return None
        self._fruitless.subtract(2 * [(index, name) for name in fields])
        field, peak = extreme[named[0].position]
        cause = (
            f"{field} reaches {number(peak)} in row {listed(sorted(extreme))}, which is over "
            f"{fingerprints.EXTREME:,} times as much as in the other samples"
        )
        incident = dataclasses.replace(outlier.as_outlier(blank, cause), tensor=field, samples=tuple(sorted(extreme)))
        roster = StepSamples.gathered(replay, incident, subsets.spots, guilty)
        entries = tuple(dataclasses.replace(entry, field=field) for entry in roster.accuse(named, guilty).values())
        incident = dataclasses.replace(incident, records=tuple(entry.record.value for entry in entries))
        return incident, BadSamples(entries, len(named), len(subsets.spots), True, change)


def _matters(replay: Replay, change: Change | None) -> bool:
    if change is None:
        return False
    whole, without = replay.run(looking_for="spike"), replay.run(looking_for="spike", change=change)
    pairs = () if without.error else zip(whole.losses, without.losses, strict=False)
    return any(abs(before) > _LEAST_EFFECT * abs(after) for before, after in pairs)
