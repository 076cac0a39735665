"""Diagnose: which of the dataset's records a failed step is owed to, and the step without them."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from lightning_nanwatch.data.guilty import Guilty
from lightning_nanwatch.guard.hints import Hints
from lightning_nanwatch.guard.roster import Roster, described
from lightning_nanwatch.guard.sifting import Sifted, Trials, in_place_of_one, sift
from lightning_nanwatch.guard.verdicts import Failure, Fault, Guilt
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.subsets import Spot, Subsets
from lightning_nanwatch.reporting.ledger import CAPACITY

SHRINKING = 1 / 32
"""A fault is a record's own if it stays when the weights are this much smaller."""
LONGEST_PAUSE = 64
"""Each search that finds nothing doubles the number of strikes that go unsearched, up to this."""
_OF_THE_RECORD_ALONE = ("bad_data", "empty_reduction", "ctc_lengths", "masked_softmax")


@dataclass
class _Culprit:
    """What earlier searches have shown."""

    hints: Hints = field(default_factory=Hints)
    is_own: bool = True
    fruitless: int = 0
    pause: int = 0


class RecordSearch:
    def __init__(self) -> None:
        self.guilty: defaultdict[str, Guilty] = defaultdict(Guilty)
        """By stage. The sanity check's are those of ``"validate"``."""
        self._culprits: dict[tuple[object, ...], _Culprit] = {}

    def __call__(self, failure: Failure, replay: Replay) -> Failure:
        """With its ``guilt``, and the records in its incident. No trial is run unless ``failure.replay`` allows it."""
        incident, guilt = failure.incident, None
        if incident.phase not in ("input", "forward", "backward") or failure.fault is None:
            return failure
        subsets = Subsets(replay)
        roster = Roster.gathered(replay, incident, subsets.spots)
        if roster.spots and failure.replay is None:
            guilt = self._by_inspection(roster, None)
        elif roster.spots:
            trials = Trials(replay, subsets, failure.fault.symptom, self.guilty[roster.stage])
            guilt = self._of_the_known(roster, trials) or self._search(
                roster, trials, failure.fault, failure.is_a_retry
            )
        entries = guilt.entries if guilt else ()
        note = described(entries[0]) if entries else None
        if roster.why_unknown and (guilt or incident.samples):
            note = f"unknown: {roster.why_unknown}"
        incident = dataclasses.replace(
            incident, records=tuple(each.record.value for each in entries), about_records=note
        )
        return dataclasses.replace(failure, incident=incident, guilt=guilt)

    def _is_known(self, roster: Roster, spot: Spot) -> bool:
        guilty = self.guilty[roster.stage]
        return roster.ids.get(spot) in guilty.records or any(map(guilty.flaws.is_harmful, roster.flaws.get(spot, ())))

    def _of_the_known(self, roster: Roster, trials: Trials) -> Guilt | None:
        """If they account for it."""
        known = [spot for spot in roster.spots if self._is_known(roster, spot)]
        kept = roster.all_but(known)
        if not known or kept and not trials.is_finite(kept):
            return None
        return self._guilt(roster, roster.fitting(known), trials, kept, is_own=True)

    def _search(self, roster: Roster, trials: Trials, fault: Fault, is_a_retry: bool) -> Guilt | None:
        key, guilty = roster.incident.key, self.guilty[roster.stage]
        culprit = self._culprits.get(key) or _Culprit()
        if len(self._culprits) < CAPACITY:
            self._culprits[key] = culprit
        if culprit.pause:
            culprit.pause -= 1
            return None
        if roster.incident.phase == "input":
            hinted = sorted(spot for spot, flaws in roster.flaws.items() if not all(map(guilty.flaws.is_masked, flaws)))
        else:
            hinted = culprit.hints.suspects(roster, fault.bad_losses)
        others = roster.all_but(hinted)
        sizes_are_free = roster.replay.ranks.size == 1 or guilty.sizes_may_differ
        if culprit.hints.are_proven and hinted and not is_a_retry and sizes_are_free and trials.is_plain(others):
            return self._guilt(roster, hinted, trials, others, is_own=culprit.is_own)

        def judge(spot: Spot, failed: bool | None) -> bool:
            if failed and (flaw := roster.own_flaw(spot)):
                guilty.flaws.failed_with(flaw)
            elif failed is False:
                guilty.flaws.passed_with(roster.flaws.get(spot, ()))
            return failed is None and self._is_known(roster, spot)

        sifted = sift(trials, hinted, others, judge)
        culprit.hints.judge(sifted.guilty)
        if sifted.guilty:
            # One that was not hinted at may have failed at another line. It is named when it strikes by itself.
            named = roster.fitting([spot for spot in sifted.guilty if spot in hinted] or sifted.guilty)
            is_own = _is_own(roster, trials, sifted, named)
            culprit.fruitless, culprit.is_own = 0, culprit.is_own and is_own
            kept = sifted.innocent if trials.is_finite(sifted.innocent) else []
            return self._guilt(roster, named, trials, kept, is_own=is_own)
        guilt = None if sifted.innocent else self._by_inspection(roster, trials)
        if guilt is None:
            culprit.pause, culprit.fruitless = min(2**culprit.fruitless - 1, LONGEST_PAUSE), culprit.fruitless + 1
        return guilt

    def _by_inspection(self, roster: Roster, trials: Trials | None) -> Guilt | None:
        """With nothing to compare them with: the records that hold the bad input, or the step's only one."""
        named = [spot for spot in roster.spots if roster.own_flaw(spot)]
        if not named and len(roster.spots) > 1:
            return None
        is_own = trials is not None and roster.incident.kind in _OF_THE_RECORD_ALONE
        if trials is not None and not is_own and roster.stage != "train":  # there a wrong formula fails in every batch
            is_own = (weights := _shrunk(roster)) is not None and trials.fails(roster.spots, weights)
        return self._guilt(roster, named or roster.spots, None, [], is_own=is_own)

    def _guilt(
        self, roster: Roster, named: Sequence[Spot], trials: Trials | None, kept: Sequence[Spot], *, is_own: bool
    ) -> Guilt:
        change, count = trials.change(kept) if trials and kept else (None, len(roster.spots) - len(named))
        named = [spot for spot in named if spot in roster.ids]
        if not is_own and roster.incident.kind == "probability_underflow":
            named = []  # a sample that the model is very sure of has done nothing wrong
        lasting = roster.lasting(named) if is_own else []
        for spot in lasting:
            self.guilty[roster.stage].records.add(roster.ids[spot])
        return Guilt(tuple(map(roster.entry, named)), len(roster.spots) - count, len(roster.spots), is_own, change)


def _is_own(roster: Roster, trials: Trials, sifted: Sifted, named: Sequence[Spot]) -> bool:
    if roster.incident.kind in _OF_THE_RECORD_ALONE:
        return True
    weights = _shrunk(roster)
    is_usable = weights is not None and trials.is_finite(sifted.company, weights)
    return is_usable and all(trials.fails(in_place_of_one(spot, sifted.company), weights) for spot in named)


def _shrunk(roster: Roster) -> dict[Tensor, Tensor] | None:
    traits, parameters = roster.replay.loop.traits, roster.replay.module.parameters()
    if traits.shards_the_model or traits.keeps_weights:
        return None
    return {each: each.detach() * SHRINKING for each in parameters if each.requires_grad}
