"""Diagnose: whether a few records account for nearly all of a step's gradient, by replays of its halves."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.data.batch_samples import MOST_COLUMNS
from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.roster import StepSamples
from lightning_nanwatch.guard.sifting import Trials, sift
from lightning_nanwatch.guard.verdicts import BadSamples
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number, real_values
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition, Subsets, for_a_trial

SHARE = 0.9
"""Of the gradient's norm, which has to go with the outliers."""
_MOST_OF_A_STEP = 0.25
_EXTREME = 10
_ADVICE = "repair or remove this record: a sentinel for a missing value, or a wrong unit, looks like this"


@dataclass(frozen=True)
class Extreme:
    field: str
    columns: tuple[int, ...]
    peak: float
    usual: float


def norm_of(replay: Replay, weights: Mapping[Tensor, Tensor]) -> float | None:
    outcome = replay.run(looking_for="spike", change=Change(weights=weights))
    return None if outcome.error else outcome.norm


def find_outliers(
    replay: Replay, weights: Mapping[Tensor, Tensor], norm: float, blank: Incident, guilty: KnownBadSamples
) -> tuple[Incident, BadSamples] | None:
    """``norm`` is that of the whole step with these weights."""
    subsets = Subsets(replay)
    roster = StepSamples.gathered(replay, blank, subsets.spots, guilty)
    trials = Trials(replay, subsets, Symptom("spike", ""), guilty, weights, (1 - SHARE) * norm)
    sifted = sift(trials, [], roster.spots, lambda spot, failed: False) if len(roster.spots) > 1 else None
    if not sifted or not 0 < len(sifted.guilty) <= max(_MOST_OF_A_STEP * len(roster.spots), 1):
        return None
    if not trials.is_finite(sifted.innocent):
        return None
    extremes = {spot: replay.gather(_extreme(replay, spot))[spot.rank] for spot in sifted.guilty}
    first, extreme = next(iter(extremes.items()))
    blank = dataclasses.replace(as_outlier(blank, ""), tensor=extreme.field if extreme else None)
    named = dataclasses.replace(roster, incident=blank).accuse(sifted.guilty, guilty)
    who = listed([named[spot].record.describe() if spot in named else "a record" for spot in sifted.guilty], most=3)
    cause = f"over {SHARE:.0%} of that step's gradient, whose norm was {number(norm)}, came from {who}"
    if extreme is not None:
        columns = f", column {listed(extreme.columns)}," if extreme.columns else ""
        cause += f". {extreme.field}{columns} reaches {number(extreme.peak)} there, and {number(extreme.usual)} without"
    incident = dataclasses.replace(
        blank,
        cause=cause,
        rank=replay.gather(replay.ranks.rank)[first.rank],
        batch_idx=replay.records[first.batch].place.batch_idx,
        records=tuple(entry.record.value for entry in named.values()),
        about_records=None if len(named) == len(sifted.guilty) else roster.why_unnamed,
    )
    entries = [
        dataclasses.replace(entry, field=found.field, columns=found.columns) if (found := extremes[spot]) else entry
        for spot, entry in named.items()
    ]
    change, kept = trials.change(sifted.innocent)
    return incident, BadSamples(tuple(entries), len(roster.spots) - kept, len(roster.spots), True, change)


def as_outlier(blank: Incident, cause: str) -> Incident:
    return dataclasses.replace(blank, phase="input", kind="outlier", cause=cause, advice=_ADVICE, onset=blank.step)


def _extreme(replay: Replay, spot: SamplePosition) -> Extreme | None:
    """The field whose largest magnitude falls furthest when the record goes."""
    if spot.rank != replay.rank:
        return None
    record = replay.records[spot.batch]
    portions = for_a_trial(replay, record, [spot.position])
    others = [each.batch for each in portions] or [each.copy.batch for each in replay.records if each is not record]
    usual = _magnitudes(others[:1])
    found = []
    for name, values in _magnitudes([record.copy.batch]).items():
        if name in usual and (peak := values.max().item()) > _EXTREME * (level := usual[name].max().item()):
            is_extreme = (values > max(_EXTREME * level, peak / _EXTREME)).reshape(-1, values.shape[-1]).any(0)
            columns = is_extreme.nonzero().flatten()[:MOST_COLUMNS].tolist() if values.dim() > 1 else []
            found.append(Extreme(name, tuple(columns), peak, level))
    return max(found, key=lambda each: each.peak / (each.usual or 1e-30), default=None)


def _magnitudes(batches: Sequence[object]) -> dict[str, Tensor]:
    named = [pair for batch in batches for pair in tensors_in(batch, "batch")]
    floats = [(name, real_values(each)) for name, each in named if each.dim() and each.numel()]
    return {name: each.detach().abs().nan_to_num(0, 0) for name, each in floats if each is not None}
