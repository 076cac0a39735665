"""Diagnose: which of the dataset's records a failed step is owed to, and the step without them."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.diagnosis.causes import ZERO_KINDS
from lightning_nanwatch.guard.hints import Hints
from lightning_nanwatch.guard.roster import StepSamples, described, stage_of
from lightning_nanwatch.guard.sifting import Trials, in_place_of_one, sift
from lightning_nanwatch.guard.verdicts import BadSamples, Failure
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.norms import is_plain, sum_of_squares
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition, Subsets
from lightning_nanwatch.reporting.ledger import CAPACITY

DRAWS = 6
"""A zero is a sample's own if the sample fails, and the others do not, with so many sets of random weights."""
LONGEST_PAUSE = 64
"""Each search that finds nothing doubles the number of strikes that go unsearched, up to this."""


@dataclass
class _Culprit:
    """What earlier searches have shown."""

    hints: Hints = field(default_factory=Hints)
    fails_with_any_weights: bool | None = None
    """For a zero that has passed through the weights. ``None`` until that has been tried."""
    fruitless: int = 0
    pause: int = 0


class RecordSearch:
    def __init__(self) -> None:
        self.guilty: defaultdict[str, KnownBadSamples] = defaultdict(KnownBadSamples)
        """By stage. The sanity check's are those of ``"validate"``."""
        self._culprits: dict[tuple[object, ...], _Culprit] = {}

    def __call__(self, failure: Failure, replay: Replay, usual: Mapping[str, float]) -> Failure:
        """With its ``guilt``, and the records in its incident. No trial is run unless ``failure.replay`` allows it.

        ``usual`` is the largest magnitude that each field has in other batches, as far as that is known.
        """
        incident, guilt = failure.incident, None
        if incident.phase not in ("input", "forward", "backward") or failure.fault is None:
            return failure
        subsets, guilty = Subsets(replay), self.guilty[stage_of(incident)]
        roster = StepSamples.gathered(replay, incident, subsets.spots, guilty)
        culprit = self._culprit(incident)
        is_of_the_batch = failure.is_data_fault or bool(culprit.fails_with_any_weights)
        is_untried = not is_of_the_batch and incident.kind in ZERO_KINDS and culprit.fails_with_any_weights is None
        # Any other value that is computed from the weights is a sample's own only if that is far larger than the rest.
        may_be_bad = roster.spots if is_of_the_batch else roster.extreme(usual)
        search = _Search(roster, guilty, set(may_be_bad), is_untried)
        if roster.spots and failure.replay is None:
            guilt = search.by_inspection()
        elif may_be_bad or roster.spots and (is_untried or not failure.is_evaluation):
            trials = Trials(replay, subsets, failure.fault.symptom, guilty)
            guilt = search.of_the_known(trials) or search.by_trials(trials, culprit, failure)
        entries = guilt.entries if guilt else ()
        note = described(entries[0]) if entries else None
        if guilt is not None and not guilt.is_own and not failure.is_data_fault:
            note = "none is named: the failing value is computed from the weights, so it is not a sample's own"
        elif not entries and (guilt and guilt.is_own or incident.samples and roster.why_no_ids):
            note = roster.why_unnamed
        incident = dataclasses.replace(
            incident, records=tuple(dict.fromkeys(entry.record.value for entry in entries)), about_records=note
        )
        return dataclasses.replace(failure, incident=incident, guilt=guilt)

    def _culprit(self, incident: Incident) -> _Culprit:
        culprit = self._culprits.get(incident.key) or _Culprit()
        if len(self._culprits) < CAPACITY:
            self._culprits[incident.key] = culprit
        return culprit


@dataclass(frozen=True)
class _Search:
    """For one failed step."""

    roster: StepSamples
    guilty: KnownBadSamples
    may_be_bad: set[SamplePosition]
    """Any others that fail are good samples, on which the model does."""
    tries_other_weights: bool

    def of_the_known(self, trials: Trials) -> BadSamples | None:
        """If they account for it."""
        known = list(filter(self._is_known, self.roster.spots))
        kept = self.roster.all_but(known)
        if not known or kept and not trials.is_finite(kept):
            return None
        return self._guilt(self.roster.fitting(known), trials, kept, is_own=True)

    def by_trials(self, trials: Trials, culprit: _Culprit, failure: Failure) -> BadSamples | None:
        roster, guilty, incident = self.roster, self.guilty, self.roster.incident
        if culprit.pause:
            culprit.pause -= 1
            return None
        if incident.phase == "input":
            hinted = sorted(spot for spot, flaws in roster.flaws.items() if not all(map(guilty.flaws.is_masked, flaws)))
        else:
            hinted = culprit.hints.suspects(roster, failure.fault.bad_losses if failure.fault else ())
        others = roster.all_but(hinted)
        sizes_are_free = roster.replay.ranks.size == 1 or guilty.sizes_may_differ
        if (
            culprit.hints.are_proven
            and hinted
            and not failure.is_a_retry
            and sizes_are_free
            and trials.is_plain(others)
        ):
            return self._of_the_failing(hinted, trials, others)
        sifted = sift(trials, hinted, others, self._judge)
        culprit.hints.judge(sifted.guilty)
        if sifted.guilty:
            # One may have failed at another line. It is named when it strikes by itself.
            suspects = roster.fitting([spot for spot in sifted.guilty if spot in hinted] or sifted.guilty)
            if self.tries_other_weights:
                culprit.fails_with_any_weights = _fails_with_any_weights(roster, trials, suspects[0], sifted.company)
                self.may_be_bad.update(suspects if culprit.fails_with_any_weights else ())
            if incident.phase != "input" and len(suspects) > 1:
                suspects = [
                    spot
                    for spot in suspects
                    if spot in self.may_be_bad and trials.fails_as(incident, in_place_of_one(spot, sifted.company))
                ]
            culprit.fruitless = 0
            return self._of_the_failing(suspects, trials, sifted.innocent if trials.is_finite(sifted.innocent) else [])
        if failure.is_evaluation and not sifted.innocent and hinted and others:  # the model may fail on all the others
            is_rid_of_it = incident.phase == "input" or not trials.fails_as(incident, others)
            if is_rid_of_it and (failing := roster.fitting(hinted)):
                return self._of_the_failing(failing, trials, [])
        guilt = None if sifted.innocent else self.by_inspection()
        if guilt is None and not failure.is_evaluation:
            culprit.pause, culprit.fruitless = min(2**culprit.fruitless - 1, LONGEST_PAUSE), culprit.fruitless + 1
        return guilt

    def by_inspection(self) -> BadSamples | None:
        """With nothing to compare them with: the records that hold the bad input, or the step's only one."""
        if not self._flawed() and len(self.roster.spots) > 1:
            return None
        return self._of_the_failing(self._flawed() or self.roster.spots, None, [])

    def _flawed(self) -> list[SamplePosition]:
        return [spot for spot in self.roster.spots if self.roster.own_flaw(spot)]

    def _is_known(self, spot: SamplePosition) -> bool:
        return spot in self.roster.known or any(map(self.guilty.flaws.is_harmful, self.roster.flaws.get(spot, ())))

    def _judge(self, spot: SamplePosition, failed: bool | None) -> bool:
        if failed and (flaw := self.roster.own_flaw(spot)):
            self.guilty.flaws.failed_with(flaw)
        elif failed is False:
            self.guilty.flaws.passed_with(self.roster.flaws.get(spot, ()))
        return failed is None and self._is_known(spot)

    def _of_the_failing(
        self, failing: Sequence[SamplePosition], trials: Trials | None, kept: Sequence[SamplePosition]
    ) -> BadSamples:
        """Training goes on with those that are ``kept``. An evaluation keeps every sample that is not bad itself."""
        bad = [spot for spot in failing if spot in self.may_be_bad]
        if self.roster.stage != "train":
            kept = self.roster.all_but(bad) if bad else []
        return self._guilt(bad or failing, trials, kept, is_own=bool(bad))

    def _guilt(
        self, failing: Sequence[SamplePosition], trials: Trials | None, kept: Sequence[SamplePosition], *, is_own: bool
    ) -> BadSamples:
        size = len(self.roster.spots)
        change, count = trials.change(kept) if trials and kept else (None, size - len(failing))
        entries = self.roster.accuse(failing, self.guilty) if is_own else {}
        return BadSamples(tuple(entries.values()), size - count, size, is_own, change)


def _fails_with_any_weights(
    roster: StepSamples, trials: Trials, suspect: SamplePosition, company: Sequence[SamplePosition]
) -> bool:
    """New weights, since smaller ones would keep their signs, and with those the zeros that a ReLU makes."""
    loop, generator = roster.replay.loop, torch.Generator().manual_seed(0)
    if loop.traits.shards_the_model or loop.traits.keeps_weights:
        return False
    for _ in range(DRAWS):
        other = trials.with_weights(_random_weights(loop, generator))
        if not other.is_finite(company) or not other.verdict(in_place_of_one(suspect, company)):
            return False
    return True


def _random_weights(loop: Loop, generator: torch.Generator) -> dict[Tensor, Tensor]:
    """On the host, and of the size that the trainable weights have."""
    weights: dict[Tensor, Tensor] = {}
    for param in loop.module.parameters():
        if param.requires_grad and is_plain(param) and param.numel():
            size = math.sqrt(sum_of_squares([param], param.device).item() / param.numel())
            values = torch.randn(param.shape, generator=generator, device="cpu") * (size or 0.01)
            weights[param] = values.to(param.dtype)
    return weights
