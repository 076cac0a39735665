"""Validation samples whose inputs are finite, but so large that they swamp a watched value, as 1e30 or -99999 do."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from lightning_nanwatch.data import fingerprints
from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.results import MAX_RETRIES, BadSamples, EvaluationContext, Failure, Fault, as_outlier
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.bisection import StepSamples
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_SYMPTOM = Symptom("spike", "watched value")
_REMEMBERED = 32
_LEAST_EFFECT = 2
"""A watched value has to be this many times larger with the samples than without them."""
_MOST_FRUITLESS = 8
"""So many more trials may show no effect than show one, before a field is taken to be meant as it is."""
_Field = tuple[int, str]
"""A dataloader's index, and the path of a tensor in its batches."""


class ExtremeInputDetector(Detector):
    def __init__(self, diagnoser: Diagnoser, known: KnownBadSamples) -> None:
        self._diagnoser, self._known = diagnoser, known
        self._peaks: defaultdict[_Field, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        """Of recent batches."""
        self._fruitless: Counter[_Field] = Counter()

    def usual_peaks(self, dataloader_idx: int) -> dict[str, float]:
        """By field, the largest magnitude in a typical batch."""
        return {name: statistics.median_low(peaks) for (at, name), peaks in self._peaks.items() if at == dataloader_idx}

    def values_to_read(self, values: dict[str, Tensor], recorded: RecordedBatch) -> dict[str, Tensor]:
        return values if recorded.samples is None else values | fingerprints.row_peaks(recorded.copy.batch)

    def detect_in_evaluation(
        self, recorded: RecordedBatch, values: Mapping[str, Tensor], context: EvaluationContext
    ) -> Failure | None:
        """``None`` unless a replay without the extreme samples shows that they matter."""
        position, index = recorded.position, recorded.position.dataloader_idx
        fields = self._with_extreme_rows(index, values)
        replay = self._diagnoser.replay_of([recorded]) if fields and context.retries < MAX_RETRIES else None
        if replay is None:
            return None
        self._fruitless.update(fields)
        outlier = as_outlier(position.blank_incident(replay.ranks, _SYMPTOM), "")
        samples = StepSamples(replay, outlier, self._known)
        extreme = recorded.samples.extreme(recorded.copy.batch, self.usual_peaks(index)) if samples.positions else {}
        if not (bad := [at for at in samples.positions if at.row in extreme]):
            return None
        kept = samples.all_but(bad)
        change = samples.subsets.change(samples.subsets.arranged(kept, evenly=False))
        if kept and (change is None or not _matters(replay, change)):
            return None
        self._fruitless.subtract(2 * fields)
        name, peak = extreme[bad[0].row]
        cause = (
            f"{name} reaches {number(peak)} in row {listed(sorted(extreme))}, which is over "
            f"{fingerprints.EXTREME:,} times as much as in the other samples"
        )
        incident = replace(outlier, cause=cause, tensor=name, samples=tuple(sorted(extreme)))
        named = tuple(replace(sample, field=name) for sample in samples.name(bad, incident).values())
        return Failure(
            replace(incident, records=tuple(sample.id.value for sample in named)),
            Fault(_SYMPTOM, position.step),
            [recorded],
            replay,
            may_retry=True,
            is_a_retry=context.retries > 0,
            evaluation=context,
            is_data_fault=True,
            bad_samples=BadSamples(named, len(bad), len(samples.positions), True, change),
        )

    def _with_extreme_rows(self, dataloader_idx: int, row_peaks: Mapping[str, Tensor]) -> list[_Field]:
        usual, found = self.usual_peaks(dataloader_idx) if row_peaks else {}, []
        for name, peaks in row_peaks.items():
            finite = peaks[peaks.isfinite()]
            median, peak = (finite.median().item(), finite.max().item()) if len(finite) else (0.0, 0.0)
            may_have_one = peak > fingerprints.EXTREME * (usual.get(name) or median)  # most need no look at each row
            if not may_have_one or not fingerprints.extreme_rows(finite.tolist(), usual.get(name, 0)):
                self._peaks[dataloader_idx, name].append(peak)
            elif self._fruitless[dataloader_idx, name] < _MOST_FRUITLESS:
                found.append((dataloader_idx, name))
        return found


def _matters(replay: Replay, change: Change) -> bool:
    whole, without = replay.run(looking_for="spike"), replay.run(looking_for="spike", change=change)
    pairs = () if without.error else zip(whole.losses, without.losses, strict=False)
    return any(abs(before) > _LEAST_EFFECT * abs(after) for before, after in pairs)
