"""Tell a step's guilty records from its innocent ones, by running it with some of them.

One record spoils every row of a batch norm or a contrastive loss, so guilt is found by leaving out. A record is guilty
if a company that is finite fails when it takes the place of one of them. So neither chance nor a fault of the batch as
a whole is pinned on a record.
"""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Symptom
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay import sample_subsets
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.lockstep import UNEQUAL_SIZES
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition, Subsets

MOST_TRIALS = 120
"""For one step. A trial that fails ends at its first non-finite loss, and most have few records."""
_SMALLEST_BATCH = 2  # batch norm raises on less


class Trials:
    def __init__(
        self,
        replay: Replay,
        subsets: Subsets,
        symptom: Symptom,
        guilty: KnownBadSamples,
        weights: Mapping[Tensor, Tensor] | None = None,
        highest_norm: float = math.inf,
    ) -> None:
        """For a spike, a trial has these ``weights``, and fails by a gradient norm above ``highest_norm``."""
        self.left, self._weights, self._highest_norm = MOST_TRIALS, weights or {}, highest_norm
        self._replay, self._subsets, self._symptom, self._guilty = replay, subsets, symptom, guilty
        self._passed: set[frozenset[SamplePosition]] = set()

    def verdict(self, spots: Sequence[SamplePosition]) -> bool | None:
        """Whether it fails as the step did. ``None`` for any other exception: it cannot take such a batch."""
        if frozenset(spots) in self._passed:
            return False
        outcome = self._run(spots)
        if outcome.finite:
            self._passed.add(frozenset(spots))
            return False
        raised_alike = self._symptom.kind == "exception" and (outcome.error or "").startswith(self._symptom.name)
        return True if outcome.symptom is not None or raised_alike and self.is_plain(spots) else None

    def is_finite(self, spots: Sequence[SamplePosition]) -> bool:
        return self.verdict(spots) is False

    def with_weights(self, weights: Mapping[Tensor, Tensor]) -> "Trials":
        return Trials(self._replay, self._subsets, self._symptom, self._guilty, weights)

    def fails_as(self, culprit: Incident, spots: Sequence[SamplePosition]) -> bool:
        """Whether they fail at this culprit's line. Where that cannot be told, they are taken to."""
        change = self.change(spots)[0] if culprit.file else None
        return change is None or sample_subsets.fails_at_the_line(self._replay, culprit, change)

    def is_plain(self, spots: Sequence[SamplePosition]) -> bool:
        """Whether a step of these records needs no trial to show that it runs."""
        sizes = Counter(spot[:2] for spot in spots)
        had = Counter(spot[:2] for spot in self._subsets.spots)
        return bool(spots) and all(size >= min(_SMALLEST_BATCH, had[batch]) for batch, size in sizes.items())

    def change(self, spots: Sequence[SamplePosition]) -> tuple[Change | None, int]:
        """What the step is taken again under, and how many records that keeps."""
        kept = self._subsets.arranged(spots, evenly=self._guilty.sizes_may_differ is False)
        return self._subsets.change(kept), sum(map(len, kept.values()))

    def _run(self, spots: Sequence[SamplePosition]) -> Outcome:
        self.left -= 1
        subsets, guilty = self._subsets, self._guilty
        kept = subsets.arranged(spots, evenly=guilty.sizes_may_differ is False)
        if (change := subsets.change(kept)) is None:
            return Outcome(error="such a batch cannot be made")
        change = dataclasses.replace(change, weights=self._weights)
        outcome = self._replay.run(looking_for="spike" if self._symptom.kind == "spike" else None, change=change)
        if outcome.finite and outcome.norm > self._highest_norm:
            return Outcome(self._symptom)
        if outcome.error == UNEQUAL_SIZES and guilty.sizes_may_differ is not False:
            guilty.sizes_may_differ = False
            return self._run(spots)
        is_in_doubt = not subsets.axis_choice and not self._passed and any(self._replay.gather(subsets.has_choices))
        if outcome.error and is_in_doubt:
            subsets.axis_choice = 1
            return self._run(spots)
        if outcome.finite and change.is_uneven and guilty.sizes_may_differ is None:
            guilty.sizes_may_differ = True
        return outcome


@dataclass(frozen=True)
class Sifted:
    innocent: list[SamplePosition]
    guilty: list[SamplePosition]
    company: list[SamplePosition]
    """Innocent ones that were seen to be finite together."""


def sift(
    trials: Trials,
    hinted: Sequence[SamplePosition],
    others: Sequence[SamplePosition],
    judge: Callable[[SamplePosition, bool | None], bool],
) -> Sifted:
    """``judge(spot, failed)`` is told each verdict. With ``None`` it is asked whether the record needs no trial."""
    hints_suffice = bool(hinted and others) and trials.is_finite(others)
    innocent = list(others) if hints_suffice else _some_innocent(trials, others or hinted)
    if not innocent:
        return Sifted([], [], [])
    for spot in innocent:
        judge(spot, False)
    company, guilty, lonely = list(innocent), list[SamplePosition](), set[SamplePosition]()
    pending = [[spot for spot in group if spot not in company] for group in (others, hinted)]
    while pending and trials.left > 0:
        group = pending.pop()
        guilty += (condemned := [spot for spot in group if judge(spot, None)])
        group = [spot for spot in group if spot not in condemned]
        if len(group) > 1 and trials.is_finite([*group, *company]):
            innocent, company = innocent + group, company + group
            for spot in group:
                judge(spot, False)
        elif len(group) > 1:
            pending += [group[len(group) // 2 :], group[: len(group) // 2]]
        elif group and not trials.is_plain(lineup := in_place_of_one(group[0], company)) and group[0] not in lonely:
            lonely.add(group[0])
            pending.insert(0, group)  # its batch may have some company later
        elif group and (failed := trials.verdict(lineup)) is not None:
            judge(group[0], failed)
            (guilty if failed else innocent).extend(group)
    return Sifted(sorted(innocent), sorted(guilty), company)


def in_place_of_one(suspect: SamplePosition, company: Sequence[SamplePosition]) -> list[SamplePosition]:
    """So that the step has the same shapes, and draws the same random numbers, as when it was finite."""
    mate = next((spot for spot in company if spot[:2] == suspect[:2]), None)
    return [suspect, *(spot for spot in company if spot != mate)]


def _some_innocent(trials: Trials, spots: Sequence[SamplePosition]) -> list[SamplePosition]:
    """Ever smaller samples of pairs, spread over the ranks and the loaders, until one is finite."""
    batches = [list(group) for _, group in itertools.groupby(spots, key=lambda spot: spot[:2])]
    pairs = [batch[at : at + 2] for batch in batches for at in range(0, max(len(batch) - 1, 1), 2)]
    if len(pairs) == 1:
        pairs = [[spot] for spot in spots]
    stride = 2
    while stride < 2 * len(pairs) and len(pairs) > 1:
        for start in range(min(stride, len(pairs), 6 if stride >= len(pairs) else 2)):
            if trials.is_finite(sample := [spot for pair in pairs[start::stride] for spot in pair]):
                return sample
        stride *= 2
    return []
