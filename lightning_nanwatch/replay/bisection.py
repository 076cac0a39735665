"""Tell a step's bad samples from its good ones, by running it with some of them, and name the bad ones.

One sample makes every row of a batch norm or a contrastive loss NaN, so samples are tested by leaving out. To test one,
it is swapped into a subset that trains without NaN. If the step now fails, the sample is bad. So neither chance nor a
fault of the batch as a whole is pinned on a sample.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from torch import Tensor

from lightning_nanwatch.data.bad_samples import BadSample, KnownBadSamples
from lightning_nanwatch.data.batch_samples import ExtremeField, NonFiniteField
from lightning_nanwatch.data.fingerprints import Pattern
from lightning_nanwatch.data.sample_id import SampleId
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Symptom, SymptomKind
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay import at_a_line
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.lockstep import UNEQUAL_SIZES
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition, Subsets
from lightning_nanwatch.state.recorded_batch import RecordedBatch

T = TypeVar("T")
Positions = Sequence[SamplePosition]
MOST_TRIALS = 120
"""For one step. A trial that fails ends at its first non-finite loss, and most have few samples."""
_SMALLEST_BATCH = 2  # batch norm raises on less
_Naming = tuple[SampleId, bool, int | None]
_BY_CHANCE = (
    "none is named: fetched again, the same samples are finite. Look for a random draw in the dataset's __getitem__ or "
    "its transforms, such as an augmentation or a sampled window"
)
_UNMATCHED = "the batch was changed after the loader gave it, and its rows could not be matched to the dataset's"


class StepSamples:
    """What all ranks know of the samples in a failed step. Making one, and asking about contents, hold collectives."""

    def __init__(self, replay: Replay, incident: Incident, known: KnownBadSamples) -> None:
        self.replay, self.known, self.subsets = replay, known, Subsets(replay)
        self.positions = self.subsets.positions
        self.failed_before: set[SamplePosition] = set()
        self.flaws: dict[SamplePosition, tuple[NonFiniteField, ...]] = {}
        """Only if the culprit is in the batch."""
        why = None
        for at, recorded in enumerate(replay.batches):
            if recorded.is_placeholder:
                continue
            if recorded.samples is None:
                why = "the loop was not given its dataloader"
                continue
            why, batch = why or recorded.samples.why_unknown, recorded.copy.batch
            still_bad = known.still_bad(recorded.samples, batch).items()
            self.failed_before |= {SamplePosition(replay.rank, at, row) for row, is_bad in still_bad if is_bad}
            found = recorded.samples.non_finite(batch) if incident.phase == "input" else {}
            self.flaws |= {SamplePosition(replay.rank, at, row): flaws for row, flaws in found.items()}
        for failed, flaws, other_why in reversed(replay.gather((self.failed_before, self.flaws, why))):
            self.failed_before, self.flaws, why = self.failed_before | failed, self.flaws | flaws, other_why or why
        self.why_no_ids = why
        self.why_unnamed = f"unknown: {why or _UNMATCHED}"

    def all_but(self, positions: Positions) -> list[SamplePosition]:
        gone = set(positions)
        return [position for position in self.positions if position not in gone]

    def flaw_in(self, position: SamplePosition, field: str | None) -> NonFiniteField | None:
        return next((flaw for flaw in self.flaws.get(position, ()) if flaw.field == field), None)

    def extreme(self, usual: Mapping[str, float]) -> dict[SamplePosition, ExtremeField]:
        """Those whose own values are far larger than the others'."""
        return self._ask(self.positions, lambda _, recorded, __: recorded.samples.extreme(recorded.copy.batch, usual))

    @functools.cached_property
    def patterns(self) -> dict[SamplePosition, list[Pattern]]:
        return self._ask(self.positions, lambda _, recorded, __: recorded.samples.patterns(recorded.copy.batch))

    def learn_patterns(self, bad: Positions, incident: Incident) -> None:
        """Of samples whose fault is their own. The others may yet fail, as a step shows one fault at a time."""
        of_others = {found for at in self.patterns.keys() - set(bad) for found in self.patterns[at]}
        for pattern in [found for at in bad for found in self.patterns.get(at, ())]:
            self.known.patterns.failed_with(pattern, incident.key, others_hold_it=pattern in of_others)

    def preview(self, position: SamplePosition) -> str | None:
        """A few of its values."""
        found = self._ask([position], lambda _, recorded, rows: recorded.samples.previews(recorded.copy.batch, rows))
        return found.get(position) or None

    def name(self, bad: Positions, incident: Incident) -> dict[SamplePosition, BadSample]:
        """Those that can be named. Any that are the same when fetched again become known: that was no chance."""

        def look(at: int, recorded: RecordedBatch, rows: list[int]) -> dict[int, _Naming | None]:
            samples, batch = recorded.samples, recorded.copy.batch
            ids = samples.named(batch, rows)
            new = {row: found for row, found in ids.items() if (self.replay.rank, at, row) not in self.failed_before}
            lasting = samples.reproducible(batch, new) if new else []
            fingerprints = samples.fingerprints(batch, lasting)
            by_chance = new.keys() - lasting if incident.phase == "input" else ()
            answers = {row: (found, row in lasting, fingerprints.get(row)) for row, found in ids.items()}
            return {row: None if row in by_chance else answer for row, answer in answers.items()}

        named = {}
        for position, answer in self._ask(bad, look).items():
            if answer is None:
                self.why_unnamed = _BY_CHANCE
                continue
            sample_id, is_lasting, fingerprint = answer
            if is_lasting:
                self.known.add(sample_id, fingerprint)
            flaw = self.flaw_in(position, incident.tensor)
            where = (flaw.field, flaw.columns) if flaw else ()
            named[position] = BadSample(sample_id, stage_of(incident), incident.culprit, incident.step, *where)
        return named

    def _ask(
        self, positions: Positions, ask: Callable[[int, RecordedBatch, list[int]], Mapping[int, T]]
    ) -> dict[SamplePosition, T]:
        """Each rank is asked about its own, batch by batch, and all get all the answers."""
        own, rank = dict[SamplePosition, T](), self.replay.rank
        for at, recorded in enumerate(self.replay.batches):
            if rows := [position.row for position in positions if position[:2] == (rank, at)]:
                own |= {SamplePosition(rank, at, row): answer for row, answer in ask(at, recorded, rows).items()}
        merged = {position: answer for answers in self.replay.gather(own) for position, answer in answers.items()}
        return {position: merged[position] for position in sorted(merged)}


def stage_of(incident: Incident) -> str:
    """The sanity check runs on the samples of validation."""
    return "validate" if incident.stage == "sanity_check" else incident.stage


@dataclass
class Trials:
    """Replays of one step with some of its samples."""

    samples: StepSamples
    symptom: Symptom
    weights: Mapping[Tensor, Tensor] = field(default_factory=dict)
    highest_norm: float = math.inf
    """A trial also fails by a gradient norm above this."""
    most: int = MOST_TRIALS
    count: int = 0
    _passed: set[frozenset[SamplePosition]] = field(default_factory=set)

    @property
    def left(self) -> int:
        return min(self.most - self.count, self.samples.replay.budget.left)

    def fails(self, kept: Positions) -> bool | None:
        """Whether it fails as the step did. ``None`` for any other exception: it cannot take such a batch."""
        if frozenset(kept) in self._passed:
            return False
        outcome = self._run(kept)
        if outcome.finite:
            self._passed.add(frozenset(kept))
            return False
        raised_alike = self.symptom.kind == "exception" and (outcome.error or "").startswith(self.symptom.name)
        return True if outcome.symptom is not None or raised_alike and self.is_plain(kept) else None

    def is_finite(self, kept: Positions) -> bool:
        return self.fails(kept) is False

    def fails_as(self, culprit: Incident, kept: Positions) -> bool:
        """Whether they fail at this culprit's line. Where that cannot be told, they are taken to."""
        change = self.change(kept)[0] if culprit.file else None
        return change is None or at_a_line.fails_at_the_line(self.samples.replay, culprit, change)

    def fails_by_repeats(self, kept: Positions) -> bool:
        """Whether they are finite unless some are repeated to fill the batch, as a distance of 0 between two is not."""
        replay = self.samples.replay
        if not replay.ranks.any(any(recorded.samples and recorded.samples.keeps_size for recorded in replay.batches)):
            return False
        batches = [
            replace(recorded, samples=recorded.samples and recorded.samples.without_repeats())
            for recorded in replay.batches
        ]
        subsets = Subsets(replace(replay, batches=batches))
        change = subsets.change(subsets.arranged(kept, evenly=True))
        return change is not None and replay.run(change=change).finite

    def is_plain(self, kept: Positions) -> bool:
        """Whether a step of these samples needs no trial to show that it runs."""
        sizes, had = (Counter(position[:2] for position in group) for group in (kept, self.samples.positions))
        return bool(kept) and all(size >= min(_SMALLEST_BATCH, had[batch]) for batch, size in sizes.items())

    def change(self, kept: Positions) -> tuple[Change | None, int]:
        """What the step is taken again under, and how many samples that keeps."""
        rows = self.samples.subsets.arranged(kept, evenly=self.samples.known.sizes_may_differ is False)
        return self.samples.subsets.change(rows), sum(map(len, rows.values()))

    def _run(self, kept: Positions) -> Outcome:
        self.count += 1
        replay, subsets, known = self.samples.replay, self.samples.subsets, self.samples.known
        if (change := self.change(kept)[0]) is None:
            return Outcome(error="such a batch cannot be made")
        looking_for: SymptomKind | None = "spike" if self.symptom.kind == "spike" else None
        outcome = replay.run(looking_for=looking_for, change=replace(change, weights=self.weights))
        if outcome.finite and outcome.norm > self.highest_norm:
            return Outcome(self.symptom)
        if outcome.error == UNEQUAL_SIZES and known.sizes_may_differ is not False:
            known.sizes_may_differ = False
            return self._run(kept)
        is_axis_in_doubt = not subsets.axis_choice and not self._passed and any(replay.gather(subsets.has_choices))
        if outcome.error and is_axis_in_doubt:
            subsets.axis_choice = 1
            return self._run(kept)
        if outcome.finite and change.is_uneven and known.sizes_may_differ is None:
            known.sizes_may_differ = True
        return outcome


class Bisection(NamedTuple):
    good: list[SamplePosition]
    bad: list[SamplePosition]
    finite_subset: list[SamplePosition]
    """Good ones that were seen to be finite together."""


def bisect_samples(
    trials: Trials,
    suspects: Positions,
    others: Positions,
    is_known: Callable[[SamplePosition], bool] = lambda position: False,
    on_result: Callable[[SamplePosition, bool], None] = lambda position, failed: None,
) -> Bisection:
    """A sample that ``is_known`` to be bad needs no trial."""
    are_all_suspected = bool(suspects and others) and trials.is_finite(others)
    subset = list(others) if are_all_suspected else _some_good(trials, others or suspects)
    if not subset:
        return Bisection([], [], [])
    good, bad, postponed = list[SamplePosition](), list[SamplePosition](), set[SamplePosition]()

    def note(group: Positions, failed: bool) -> None:
        (bad if failed else good).extend(group)
        for position in group:
            on_result(position, failed)

    note(subset, False)
    tried = set(subset)
    pending = [[position for position in group if position not in tried] for group in (others, suspects)]
    if are_all_suspected:  # most of them will be bad, so halving would only add trials
        pending = [[position] for position in reversed(suspects)]
    while pending and trials.left > 0:
        group = pending.pop()
        bad += (known := list(filter(is_known, group)))
        group = sorted(set(group).difference(known))
        if len(group) > 1 and trials.is_finite([*group, *subset]):
            subset = subset + group
            note(group, False)
        elif len(group) > 1:
            pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        elif group and not trials.is_plain(kept := swapped_in(group[0], subset)) and group[0] not in postponed:
            postponed.add(group[0])
            pending.insert(0, group)  # the subset may have others of its batch later
        elif group and (failed := trials.fails(kept)) is not None:
            note(group, failed)
    return Bisection(sorted(good), sorted(bad), subset)


def swapped_in(suspect: SamplePosition, subset: Positions) -> list[SamplePosition]:
    """So that the step has the same shapes, and draws the same random numbers, as when it was finite."""
    replaced = next((position for position in subset if position[:2] == suspect[:2]), None)
    return [suspect, *(position for position in subset if position != replaced)]


def _some_good(trials: Trials, positions: Positions) -> list[SamplePosition]:
    """Ever smaller selections of pairs, spread over the ranks and the loaders, until one is finite."""
    batches = [list(group) for _, group in itertools.groupby(positions, key=lambda position: position[:2])]
    pairs = [batch[at : at + 2] for batch in batches for at in range(0, max(len(batch) - 1, 1), 2)]
    if len(pairs) == 1:
        pairs = [[position] for position in positions]
    stride = 2
    while stride < 2 * len(pairs) and len(pairs) > 1 and trials.left > 0:
        for start in range(min(stride, len(pairs), 6 if stride >= len(pairs) else 2)):
            if trials.is_finite(kept := [position for pair in pairs[start::stride] for position in pair]):
                return kept
        stride *= 2
    return []
