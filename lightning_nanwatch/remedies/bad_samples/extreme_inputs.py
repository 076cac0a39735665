"""Samples whose inputs are finite, but so large that they swamp a step, as 1e30 or -99999 do."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.data import fingerprints
from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Symptom
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import JUMP, TrainingHistory
from lightning_nanwatch.guard.plugins import Analyzer, Detector, Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import (
    MAX_RETRIES,
    BadSamples,
    EvaluationContext,
    Failure,
    Fault,
    Plan,
    Update,
    as_outlier,
)
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.replay.bisection import StepSamples
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.summary import Finding

_REMEMBERED = 32
_LEAST_EFFECT = 2
"""A watched value of a validation has to be this many times larger with the samples than without them."""
_MOST_FRUITLESS = 8
"""So many more trials may show no effect than show one, before a field is taken to be meant as it is."""
_TRUSTED_AFTER = 3
_Field = tuple[int, str]
"""A dataloader's index, and the path of a tensor in its batches."""


class _ExtremeInputs(Detector):
    symptom: Symptom

    def __init__(self, diagnoser: Diagnoser, known: KnownBadSamples) -> None:
        self._diagnoser, self._known = diagnoser, known
        self._peaks: defaultdict[_Field, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))
        """Of recent batches."""
        self._fruitless: Counter[_Field] = Counter()

    def usual_peaks(self, dataloader_idx: int) -> dict[str, float]:
        """By field, the largest magnitude in a typical batch."""
        return {name: statistics.median_low(peaks) for (at, name), peaks in self._peaks.items() if at == dataloader_idx}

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

    def _confirmed(
        self,
        replay: Replay,
        fields: list[_Field],
        usual: Mapping[str, float],
        matters: Callable[[Outcome, Outcome], bool],
    ) -> tuple[Incident, BadSamples] | None:
        """``matters`` is given the step with the extreme samples and without them, until a field is trusted."""
        is_trusted = all(self._fruitless[field] <= -_TRUSTED_AFTER for field in fields)
        self._fruitless.update(fields)
        outlier = as_outlier(replay.batches[-1].position.blank_incident(replay.ranks, self.symptom), "")
        samples = StepSamples(replay, outlier, self._known)
        if not (extreme := samples.extreme(usual)):
            return None
        bad = list(extreme)
        kept = samples.all_but(bad)
        evenly = self._known.sizes_may_differ is not True and replay.ranks.size > 1
        rows = samples.subsets.arranged(kept, evenly=evenly)
        if (change := samples.subsets.change(rows)) is None and kept:
            return None
        if change is not None and not is_trusted:
            whole, without = replay.run(looking_for="spike"), replay.run(looking_for="spike", change=change)
            if whole.error or without.error or not replay.ranks.any(matters(whole, without)):
                return None
        self._fruitless.subtract(2 * fields)
        first = bad[0]
        own_rows = tuple(at.row for at in bad if at[:2] == first[:2])
        cause = (
            f"{extreme[first]} in row {listed(own_rows)}, which is over "
            f"{fingerprints.EXTREME:,} times as much as in the other samples"
        )
        incident = replace(
            outlier,
            cause=cause,
            tensor=extreme[first].field,
            samples=own_rows,
            rank=replay.gather(replay.ranks.rank)[first.rank],
            batch_idx=replay.batches[first.batch].position.batch_idx,
            sample_values=None if is_trusted else samples.preview(first),
        )
        named = tuple(
            replace(sample, field=extreme[at].field, columns=extreme[at].columns)
            for at, sample in samples.name(bad, incident).items()
        )
        if change is not None:
            samples.learn_patterns(bad, incident)
        size = len(samples.positions)
        found = BadSamples(named, size - sum(map(len, rows.values())), size, True, change, tuple(bad))
        return replace(incident, records=tuple(sample.id.value for sample in named)), found


class ExtremeValidationInputs(_ExtremeInputs):
    """It looks at every batch, with the read that checks its values."""

    symptom = Symptom("spike", "watched value")

    def values_to_read(self, values: dict[str, Tensor], recorded: RecordedBatch) -> dict[str, Tensor]:
        return values | _row_peaks(recorded)

    def detect_in_evaluation(
        self, recorded: RecordedBatch, values: Mapping[str, Tensor], context: EvaluationContext
    ) -> Failure | None:
        def matters(whole: Outcome, without: Outcome) -> bool:
            pairs = zip(whole.losses, without.losses, strict=False)
            return any(abs(before) > _LEAST_EFFECT * abs(after) for before, after in pairs)

        index = recorded.position.dataloader_idx
        fields = self._with_extreme_rows(index, values)
        replay = self._diagnoser.replay_of([recorded]) if fields and context.retries < MAX_RETRIES else None
        if replay is None or (found := self._confirmed(replay, fields, self.usual_peaks(index), matters)) is None:
            return None
        return Failure(
            found[0],
            Fault(self.symptom, recorded.position.step),
            [recorded],
            replay,
            may_retry=True,
            is_a_retry=context.retries > 0,
            evaluation=context,
            is_data_fault=True,
            bad_samples=found[1],
        )


class ExtremeTrainingInputs(_ExtremeInputs, Analyzer, Findings):
    """It looks at a step whose gradients have jumped, or whose buffers have: a batch norm hides such a sample."""

    symptom = Symptom("spike", "gradients or buffers")

    def __init__(
        self,
        diagnoser: Diagnoser,
        known: KnownBadSamples,
        history: TrainingHistory,
        current_step: Callable[[], OpenStep | None],
        reporter: Reporter,
        *,
        drops: bool,
    ) -> None:
        """Unless it ``drops`` such a step, for a filter to take it again, it only warns."""
        super().__init__(diagnoser, known)
        self._history, self._current_step, self._reporter, self._drops = history, current_step, reporter, drops
        self._bad: BadSamples | None = None
        self._trained_on: Incident | None = None

    def idle_for(self, step: int) -> float:
        return math.inf  # a jump ends the pause

    def objects_to(self, update: Update) -> Fault | None:
        step, history = self._current_step(), self._history
        has_jumped = update.norm > history.jump_norm or update.buffer_norm > history.jump_buffer_norm
        if step is None or not has_jumped or step.checks > 1 or not self._drops and self._trained_on:
            return None
        if (found := self._diagnoser.ranks.all_ranks(self._look, step.batches)) is None:
            return None
        incident, self._bad = found
        if self._drops and update.has_gradients:
            return Fault(self.symptom, incident.step, incident=incident)
        self._trained_on = incident
        self._reporter.warn_once(
            "outlier", f"at step {incident.step}, {incident.cause}. SampleFilter drops such samples."
        )
        return None

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        if failure.fault is None or failure.fault.symptom != self.symptom:
            return failure
        bad, self._bad = self._bad, None
        return replace(failure, bad_samples=bad, is_data_fault=True)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        """If there are too many to filter, the data is meant so."""
        if failure.fault is not None and failure.fault.symptom == self.symptom and not (plan and plan.retries):
            field = 0, failure.incident.tensor or ""
            is_whole = failure.bad_samples is not None and failure.bad_samples.change is None
            self._fruitless[field] = max(self._fruitless[field], 0) + (0 if is_whole else 2)

    def rolled_back(self) -> None:
        taken_back = self._history.taken_back
        if self._trained_on is not None and taken_back and taken_back[0].step <= self._trained_on.step:
            self._trained_on = None

    def findings(self) -> list[Finding]:
        if (incident := self._trained_on) is None:
            return []
        text = f"step {incident.step} trained on an outlier that swamped it: {quoted(incident.cause or '')}"
        return [Finding("doubt", text, "outlier", incident.step, incident.advice or "")]

    def _look(self, batches: Sequence[RecordedBatch]) -> tuple[Incident, BadSamples] | None:
        def matters(whole: Outcome, without: Outcome) -> bool:
            return whole.norm > JUMP * without.norm or whole.buffer_norm > JUMP * without.buffer_norm

        fields: list[_Field] = []
        for recorded in batches:
            if peaks := _row_peaks(recorded):
                fields += self._with_extreme_rows(0, dict(zip(peaks, to_host(list(peaks.values())), strict=True)))
        fields = list(dict.fromkeys(field for own in self._diagnoser.ranks.gather(fields) for field in own))
        if not fields or (replay := self._diagnoser.replay_of(batches)) is None:
            return None
        return self._confirmed(replay, fields, self.usual_peaks(0), matters)


def _row_peaks(recorded: RecordedBatch) -> dict[str, Tensor]:
    """A batch may refer to a large array that is none of its samples'."""
    samples = recorded.samples
    if samples is None or not samples.size:
        return {}
    return fingerprints.row_peaks(recorded.copy.batch, size=samples.common_size)
