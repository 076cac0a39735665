"""Find which of the dataset's samples a step fails on, and the step without them."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch

from lightning_nanwatch.data.bad_samples import BadSample, KnownBadSamples
from lightning_nanwatch.diagnosis.causes import ZERO_KINDS
from lightning_nanwatch.guard.clock import Backoff
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Analyzer
from lightning_nanwatch.guard.results import BadSamples, Failure
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.norms import is_plain, sum_of_squares
from lightning_nanwatch.remedies.bad_samples.policy import FAILURES
from lightning_nanwatch.replay import at_a_line
from lightning_nanwatch.replay.bisection import Positions, StepSamples, Trials, bisect_samples, stage_of, swapped_in
from lightning_nanwatch.replay.change import random_weights
from lightning_nanwatch.replay.sample_subsets import SamplePosition
from lightning_nanwatch.reporting.ledger import CAPACITY

RANDOM_WEIGHTS = 6
"""A zero is a sample's own if the sample fails, and the others do not, with so many sets of random weights."""
LONGEST_PAUSE = 64
"""Each search that finds nothing doubles the number of failures that go unsearched, up to this."""
TRIALS_FOR_GOOD_SAMPLES = 40
"""Finding the good samples on which the model fails saves one update, and teaches nothing for the next."""
TRUSTED_AFTER = 3
"""After a hint has been exactly right so many times running, it is taken as it is, and the retry is the trial."""
_BY_LOSS, _BY_PATTERN = -1, -2
_ALL_HINTS = (*at_a_line.AXES, _BY_LOSS, _BY_PATTERN)


class _Hints:
    """Cheap guesses at one culprit's samples: an axis of the result at its line, a bad loss, or extreme values."""

    def __init__(self) -> None:
        self.streak = 0
        self._in_use: tuple[int, ...] = _ALL_HINTS
        self._last: dict[int, set[SamplePosition]] = {}

    def suspects(self, samples: StepSamples, incident: Incident, bad_losses: Collection[int]) -> list[SamplePosition]:
        """The fewest that any hint gives. It holds collectives."""
        replay = samples.replay
        own: dict[int, set[SamplePosition]] = {hint: set() for hint in self._in_use}
        here = [position for position in samples.positions if position.rank == replay.rank]
        if _BY_LOSS in own and len(replay.batches) * replay.ranks.size > 1:
            own[_BY_LOSS] = {position for position in here if position.batch in bad_losses}
        if _BY_PATTERN in own:
            extreme = [at for at, found in samples.patterns.items() if any(one.constant is None for one in found)]
            own[_BY_PATTERN] = set(extreme)
        if own.keys() & at_a_line.AXES and not replay.loop.traits.shards_the_model:
            for at in sorted({position.batch for position in here if position.row}):
                found = at_a_line.bad_rows_at(replay, incident, at) if at in bad_losses or not bad_losses else {}
                for axis in own.keys() & found:
                    own[axis].update(SamplePosition(replay.rank, at, row) for row in found[axis])
        by_rank = replay.gather(own)
        self._last = {hint: set().union(*(hints[hint] for hints in by_rank)) for hint in own}
        return min(map(sorted, filter(None, self._last.values())), key=len, default=[])

    def learn(self, bad: Positions) -> None:
        right = tuple(hint for hint, positions in self._last.items() if positions and positions == set(bad))
        cheap = tuple(hint for hint in right if hint == _BY_PATTERN)  # it needs no replay
        self._in_use, self._last = cheap or right or _ALL_HINTS, {}
        self.streak = self.streak + 1 if right else 0


@dataclass
class _Culprit:
    """What earlier searches have shown."""

    hints: _Hints = field(default_factory=_Hints)
    fails_with_any_weights: bool | None = None
    """For a zero that has passed through the weights. ``None`` until that has been tried."""
    has_preview: bool = False
    had_whole_step: bool = False
    """Whether every sample was bad the last time."""
    failures: int = 0
    searches: Backoff = field(default_factory=lambda: Backoff(FAILURES, LONGEST_PAUSE + 1))


@dataclass(eq=False)
class SampleSearch(Analyzer):
    known: Mapping[str, KnownBadSamples]
    """By stage."""
    usual_peaks: Callable[[int], Mapping[str, float]]
    """For an evaluation's dataloader, the largest magnitude that each field has in other batches."""
    _culprits: dict[Hashable, _Culprit] = field(default_factory=dict)

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """No trial is run unless ``failure.replay`` allows it."""
        incident, found = failure.incident, None
        if incident.kind in ("divergence", "outlier") or failure.fault is None:
            return failure
        failure = replace(failure, is_data_fault=diagnoser.is_data_fault(incident))
        if incident.phase not in ("input", "forward", "backward") or incident.draw:
            return failure
        replay = failure.replay or diagnoser.replayer.of(failure.batches)
        samples, culprit = StepSamples(replay, incident, self.known[stage_of(incident)]), self._culprit(incident)
        if failure.awaits_repair and not samples.patterns:
            return failure
        is_of_the_batch = failure.is_data_fault or bool(culprit.fails_with_any_weights)
        is_untried = not is_of_the_batch and incident.kind in ZERO_KINDS and culprit.fails_with_any_weights is None
        # Any other value that is computed from the weights is a sample's own only if that is far larger than the rest.
        usual = self.usual_peaks(failure.batches[0].position.dataloader_idx) if failure.is_evaluation else {}
        search = _Search(failure, samples, set(samples.positions if is_of_the_batch else samples.extreme(usual)))
        is_a_burst = culprit.had_whole_step and all(samples.flaw_in(at, incident.tensor) for at in samples.positions)
        if samples.positions and (failure.replay is None or is_a_burst):
            found = search.by_inspection()
        elif search.may_be_bad or samples.positions and (is_untried or not failure.is_evaluation):
            found = search.of_the_known() or search.by_trials(culprit, is_untried)
        if found is not None and found.is_own and found.change is not None and incident.phase != "input":
            samples.learn_patterns(found.positions, incident)
        culprit.had_whole_step = found is not None and found.left_out == found.size
        if incident.about_records is not None:  # the diagnosis has shown why no sample is to blame
            return replace(failure, bad_samples=found and replace(found, named=()))
        if found is not None and found.is_own and not culprit.has_preview:
            incident, culprit.has_preview = replace(incident, sample_values=samples.preview(found.positions[0])), True
        named = found.named if found else ()
        note = _describe(named[0]) if named else None
        if found is not None and not found.is_own and incident.kind == "overflow":
            note = "none is named: the value is too large for its dtype, and no sample is far larger than the others"
        elif found is not None and not found.is_own and not failure.is_data_fault:
            note = "none is named: the failing value is computed from the weights, so it is not a sample's own"
        elif not named and (found and found.is_own or incident.samples and samples.why_no_ids):
            note = samples.why_unnamed
        ids = tuple(dict.fromkeys(sample.id.value for sample in named))
        return replace(failure, incident=replace(incident, records=ids, about_records=note), bad_samples=found)

    def _culprit(self, incident: Incident) -> _Culprit:
        culprit = self._culprits.get(incident.key) or _Culprit()
        if len(self._culprits) < CAPACITY:
            self._culprits[incident.key] = culprit
        return culprit


class _Search:
    """For one failed step."""

    def __init__(self, failure: Failure, samples: StepSamples, may_be_bad: set[SamplePosition]) -> None:
        """Any others than those that ``may_be_bad`` are good samples, on which the model fails."""
        assert failure.fault is not None
        self.may_be_bad = may_be_bad
        self._failure, self._fault, self._incident = failure, failure.fault, failure.incident
        self._samples, self._flaws = samples, samples.known.flaws
        self._trials = Trials(samples, failure.fault.symptom)

    def of_the_known(self) -> BadSamples | None:
        """If they account for it."""
        known = list(filter(self._is_known, self._samples.positions))
        kept = self._samples.all_but(known)
        # A validation meets the same samples every time, and its retry is the trial.
        needs_trial = not self._failure.is_evaluation or self._failure.is_a_retry or not self._trials.is_plain(kept)
        if not known or kept and needs_trial and not self._trials.is_finite(kept):
            return None
        return self._result(self._fitting(known), kept, is_own=True)

    def by_trials(self, culprit: _Culprit, tries_other_weights: bool) -> BadSamples | None:
        samples, trials, incident, failure = self._samples, self._trials, self._incident, self._failure
        culprit.failures += 1
        if culprit.failures < culprit.searches.due_at:
            return None
        if incident.phase == "input":
            hinted = sorted(at for at, flaws in samples.flaws.items() if not all(map(self._flaws.is_masked, flaws)))
        else:
            hinted = culprit.hints.suspects(samples, incident, self._fault.bad_losses)
        others = samples.all_but(hinted)
        is_trusted = culprit.hints.streak >= TRUSTED_AFTER and not failure.is_a_retry
        sizes_are_free = samples.replay.ranks.size == 1 or samples.known.sizes_may_differ
        if hinted and (is_trusted or trials.left <= 0) and sizes_are_free and trials.is_plain(others):
            return self._without(hinted, others) if is_trusted else self._result(hinted, others, is_own=False)
        if hinted and others and (found := self._by_hint(culprit, hinted, others, tries_other_weights)):
            return found
        is_whole = incident.phase == "input" and not others and len(hinted) > 2
        if is_whole and all(trials.fails(pair) for pair in (hinted[:2], hinted[-2:])):
            return self.by_inspection()
        is_of_the_model = not tries_other_weights and len(self.may_be_bad) < len(samples.positions)
        if is_of_the_model:
            trials.most = min(trials.most, TRIALS_FOR_GOOD_SAMPLES + len(self.may_be_bad))
        good, bad, subset = bisect_samples(trials, hinted, others, self._is_known, self._learn)
        if is_of_the_model and trials.count >= trials.most and not failure.is_evaluation:
            culprit.searches.postpone_longest(culprit.failures)
        culprit.hints.learn(bad)
        if bad:
            # One may have failed at another line. It is named when it fails by itself.
            bad = self._fitting([at for at in bad if at in hinted] or bad)
            if tries_other_weights:
                culprit.fails_with_any_weights = self._fails_with_any_weights(bad[0], subset)
                self.may_be_bad.update(bad if culprit.fails_with_any_weights else ())
            if incident.phase != "input" and len(bad) > 1:
                bad = [at for at in bad if at in self.may_be_bad and trials.fails_as(incident, swapped_in(at, subset))]
            culprit.searches.shorten()
            return self._without(bad, good if trials.is_finite(good) else [])
        if failure.is_evaluation and not good and hinted and others:  # the model may fail on all the others
            is_rid_of_it = incident.phase == "input" or not trials.fails_as(incident, others)
            if is_rid_of_it and (failing := self._fitting(hinted)):
                return self._without(failing, [])
        found = None if good else self.by_inspection()
        if found is None and not failure.is_evaluation:
            culprit.searches.postpone(culprit.failures)
        return found

    def _by_hint(
        self, culprit: _Culprit, hinted: Positions, others: Positions, tries_other_weights: bool
    ) -> BadSamples | None:
        """Where no trial of single samples is needed or possible."""
        trials, incident = self._trials, self._incident
        if (others_fail := trials.fails(others)) is None:
            return None
        if not others_fail:
            if self.may_be_bad or tries_other_weights or self._failure.is_evaluation:
                return None
            culprit.hints.learn(hinted)
            return self._result(hinted, others, is_own=False)
        if trials.fails_by_repeats(others):
            return None
        # The others have a fault of their own, which the retry will meet. It is enough that this one is gone.
        if incident.phase == "input":
            in_the_field = self._fitting(hinted)
            return self._without(in_the_field, others) if in_the_field else None
        is_gone = incident.phase == "forward" and incident.file and not trials.fails_as(incident, others)
        return self._without(hinted, others) if is_gone else None

    def by_inspection(self) -> BadSamples | None:
        """With nothing to compare them with: the samples that hold the bad input, or the step's only one."""
        positions = self._samples.positions
        flawed = [at for at in positions if self._samples.flaw_in(at, self._incident.tensor)]
        return self._without(flawed or positions, [], can_retry=False) if flawed or len(positions) == 1 else None

    def _fitting(self, positions: Positions) -> list[SamplePosition]:
        """Those that can have failed as this culprit."""
        incident = self._incident
        return [at for at in positions if incident.phase != "input" or self._samples.flaw_in(at, incident.tensor)]

    def _is_known(self, at: SamplePosition) -> bool:
        return at in self._samples.failed_before or any(map(self._flaws.is_harmful, self._samples.flaws.get(at, ())))

    def _learn(self, at: SamplePosition, failed: bool) -> None:
        if not failed:
            self._flaws.passed_with(self._samples.flaws.get(at, ()))
        elif flaw := self._samples.flaw_in(at, self._incident.tensor):
            self._flaws.failed_with(flaw)

    def _without(self, failing: Positions, kept: Positions, *, can_retry: bool = True) -> BadSamples:
        """Training goes on with those that are ``kept``. An evaluation keeps every sample that is not bad itself."""
        bad = [at for at in failing if at in self.may_be_bad]
        if self._failure.is_evaluation and can_retry:
            kept = self._samples.all_but(bad) if bad else []
        return self._result(bad or failing, kept, is_own=bool(bad))

    def _result(self, failing: Positions, kept: Positions, *, is_own: bool) -> BadSamples:
        size = len(self._samples.positions)
        change, count = self._trials.change(kept) if kept else (None, size - len(failing))
        named = self._samples.name(failing, self._incident) if is_own else {}
        return BadSamples(tuple(named.values()), size - count, size, is_own, change, tuple(failing))

    def _fails_with_any_weights(self, suspect: SamplePosition, subset: Positions) -> bool:
        """New weights, since smaller ones would keep their signs, and with those the zeros that a ReLU makes."""
        loop, generator = self._samples.replay.loop, torch.Generator().manual_seed(0)
        if loop.traits.shards_the_model or loop.traits.keeps_weights:
            return False
        params = [
            param for param in loop.module.parameters() if param.requires_grad and is_plain(param) and param.numel()
        ]
        sizes = [math.sqrt(sum_of_squares([param], param.device).item() / param.numel()) or 0.01 for param in params]
        for _ in range(RANDOM_WEIGHTS):
            weights = random_weights(dict(zip(params, sizes, strict=True)), generator)
            trials = Trials(self._samples, self._fault.symptom, weights)
            if not trials.is_finite(subset) or not trials.fails(swapped_in(suspect, subset)):
                return False
        return True


def _describe(sample: BadSample) -> str | None:
    """What its bare id does not tell."""
    if sample.field is None:
        return f"the first is {sample.id.describe()}" if sample.id.underneath or sample.id.loader is not None else None
    noun = "column" if len(sample.columns) == 1 else "columns"
    columns = f", {noun} {listed(sample.columns)}" if sample.columns else ""
    return f"{sample.id.describe()} is not finite in {sample.field}{columns}"
