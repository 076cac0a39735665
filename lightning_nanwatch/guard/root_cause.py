"""Diagnose: whether the weights have grown into a failure, since when, and whether one record began it."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from lightning_nanwatch.data.guilty import KnownBadSamples
from lightning_nanwatch.guard import outlier
from lightning_nanwatch.guard.flight import JUMP, Point, Rates, TrainingHistory
from lightning_nanwatch.guard.growth import GROWN, Growth
from lightning_nanwatch.guard.rate_trial import Group, groups_at_fault
from lightning_nanwatch.guard.safe_rates import described, safe_rates
from lightning_nanwatch.guard.verdicts import Failure, Onset
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.time_series import SMOOTHING, Rise, rise_in
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer

_WRECKED = 4
"""Growth that is evidence by itself, for a blow-up too sudden to show in the loss."""
_NUDGED, _LEAP = 1.25, 2
_SHRUNK = 1000
"""A spike that is this much smaller with earlier weights was the weights' doing."""
_UNMISTAKABLE = 100
"""In margins: a rise that needs no replay, where there can be none."""
_SHOWN_LOSSES = 6
Weights = Mapping[Tensor, Tensor]


class DivergenceAnalyzer:
    def __init__(
        self, loop: Loop, flight: TrainingHistory, replayer: Replayer, guilty: Callable[[], KnownBadSamples]
    ) -> None:
        self.weights_before: Callable[[int], Weights | None] = lambda step: None
        """Those of a snapshot from no later than this step, if someone keeps any."""
        self._loop, self._flight, self._replayer, self._guilty = loop, flight, replayer, guilty
        self._cleared: int | None = None
        self._usual_norm = math.inf
        self._unhealed: tuple[int, float] | None = None
        """Of a finite divergence that was only reported: its last calm step, and a loss that is high for it."""

    def of_a_failure(self, failure: Failure) -> Failure:
        """The same failure, unless it is a divergence or an outlier's doing."""
        points = list(self._flight.points)
        if not points or failure.incident.phase in ("input", "buffer", "setup") or failure.incident.kind == "spike":
            return failure
        if points[-1].step == self._cleared:  # no update since the last look
            return failure
        rise = rise_in([point.loss for point in points], self._flight.first)
        found = self._explained(failure, points, rise, _growth_before_a_failure(points, rise))
        self._cleared = None if found else points[-1].step
        return found or failure

    def of_a_rise(self, failure: Failure, rise: Rise, needs_growth: float) -> Failure | None:
        """For a step that was finite, whose records ``failure`` holds."""
        found = self._explained(failure, list(self._flight.points), rise, needs_growth)
        if found is not None and found.onset is not None:
            self._unhealed = found.onset.calm_step, rise.calm + rise.margin
        return found

    def of_a_dead_end(self, failure: Failure, since: int) -> Failure | None:
        """On probation: the weights have leapt since that position among the points, and nothing has been learnt."""
        points = list(self._flight.points)
        growth = Growth.measured(self._loop, self._flight, points[since].step)
        if growth is None or growth.factor < _LEAP:
            return None
        onset = self._onset(failure, points, since, since, growth)
        incident = _divergence(failure.incident, self._loop, points[since:], None, growth, onset)
        return dataclasses.replace(failure, incident=incident, onset=onset)

    def start_afresh(self) -> None:
        self._cleared = self._unhealed = None

    def of_a_spike(self, failure: Failure) -> Failure:
        """For a step that was dropped as an outlier's like."""
        norm = None if failure.replay is None else outlier.norm_of(failure.replay, {})
        if failure.replay is None or norm is None:
            return failure
        found = outlier.find_outliers(failure.replay, {}, norm, failure.incident, self._guilty())
        return failure if found is None else dataclasses.replace(failure, incident=found[0], guilt=found[1])

    def _explained(
        self, failure: Failure, points: list[Point], rise: Rise | None, needs_growth: float
    ) -> Failure | None:
        at = _onset_among(points, rise)
        calm_at = min(at, rise.calm_at) if rise else at
        growth = Growth.measured(self._loop, self._flight, points[at].step)
        if growth is None or (growth.factor if rise else growth.of_the_whole) < needs_growth:
            return None
        if math.isinf(growth.factor) and not _is_unmistakable(points, rise):  # anything may have written a NaN
            return None
        if not growth.could_be_the_updates([point for point in points if point.step >= growth.since]):
            return None
        weights = self._earlier_weights(points[calm_at].step, growth)
        if not self._are_at_fault(failure, weights, points, rise, growth):
            return None
        footnote = _footnote(failure.incident)
        if weights and (found := self._outlier(failure, weights, points[at:])):
            incident = dataclasses.replace(found.incident, notes=(*found.incident.notes, *footnote))
            began = found.incident.onset or 0
            norm = next(point.norm for point in points if point.step == began)
            return dataclasses.replace(found, incident=incident, onset=Onset(began, began, {}, outlier_norm=norm))
        onset = self._onset(failure, points, at, calm_at, growth)
        incident = _divergence(failure.incident, self._loop, points[at:], rise, growth, onset)
        return dataclasses.replace(failure, incident=dataclasses.replace(incident, notes=footnote), onset=onset)

    def _onset(self, failure: Failure, points: list[Point], at: int, calm_at: int, growth: Growth) -> Onset:
        self._usual_norm = min(self._usual_norm, statistics.median_low(point.norm for point in points[: at + 1]))
        calm, at_onset = points[calm_at], _highest_rates(points[at : at + 2])
        trial = functools.partial(self._groups_at_fault, failure, calm.step, growth)
        rates = safe_rates(self._loop.optimizers, points[: calm_at + 1], at_onset, self._usual_norm, growth, trial)
        highest = max((at_onset.get(key, 0.0) for key in rates or at_onset), default=0.0)
        if self._unhealed is not None and calm.loss > self._unhealed[1]:  # that one has gone on ever since
            return Onset(points[at].step, min(self._unhealed[0], calm.step), rates, highest)
        return Onset(points[at].step, calm.step, rates, highest)

    def _groups_at_fault(
        self, failure: Failure, step: int, growth: Growth, rates: Rates, caps: Rates, suspects: Sequence[Group]
    ) -> set[Group] | None:
        records = failure.records
        weights = self._earlier_weights(step, growth)
        if weights is None or self._loop.ranks.any(not records) or self._replayer.obstacle(records):
            return None
        replay, first = self._replayer.of(records), self._flight.first
        try:
            return self._loop.ranks.all_ranks(groups_at_fault, replay, weights, rates, caps, suspects, first)
        except Exception:  # not every optimizer can be copied, or run on the host
            return None

    def _earlier_weights(self, step: int, growth: Growth) -> Weights | None:
        if self._loop.traits.shards_the_model:
            return None
        return self.weights_before(step) or growth.stand_ins(self._loop)

    def _are_at_fault(
        self, failure: Failure, weights: Weights | None, points: list[Point], rise: Rise | None, growth: Growth
    ) -> bool:
        """If earlier weights do as badly on this batch, it is the data, the task or a formula that has changed."""
        now = statistics.median_low(point.loss for point in points[-3:]) if failure.fault is None else points[-1].loss
        if not weights or failure.replay is None:
            is_plain = _is_unmistakable(points, rise)
            return growth.factor > (GROWN if is_plain else _UNMISTAKABLE) and (is_plain or failure.fault is not None)
        outcome = failure.replay.run(change=Change(weights=weights))
        then = statistics.fmean(failure.replay.gather(sum(outcome.losses)))
        if not outcome.finite or rise is None:
            return outcome.finite
        return then - rise.calm < (now - rise.calm) / 2 or growth.factor > _WRECKED and failure.fault is not None

    def _outlier(self, failure: Failure, weights: Weights, points: Sequence[Point]) -> Failure | None:
        steps = [point.step for point in points[:3]]
        for spike in [spike for spike in self._flight.spikes if spike.step in steps]:
            if self._loop.ranks.any(not spike.records) or self._replayer.obstacle(spike.records):
                continue
            replay = self._replayer.of(spike.records)
            norm = outlier.norm_of(replay, weights)
            usual = outlier.norm_of(failure.replay, weights) if failure.replay else None
            if norm is None or norm < spike.norm / _SHRUNK:
                continue
            blank = spike.records[0].place.blank_incident(self._loop.ranks, failure.incident.symptom)
            if found := outlier.find_outliers(replay, weights, norm, blank, self._guilty()):
                incident, guilt = found[0], dataclasses.replace(found[1], change=None)
            elif usual is not None and norm > JUMP * usual:
                cause = (
                    f"with earlier weights, that step's gradient norm is {number(norm)}, and another's {number(usual)}"
                )
                incident, guilt = outlier.as_outlier(blank, cause), None
            else:
                continue
            incident = dataclasses.replace(incident, step=failure.incident.step)
            return dataclasses.replace(failure, incident=incident, guilt=guilt)
        return None


def _growth_before_a_failure(points: Sequence[Point], rise: Rise | None) -> float:
    """How much is needed. One high loss may be a hard batch."""
    if rise is None:
        return _WRECKED
    return 0 if len(points) - rise.begins_at >= SMOOTHING or _is_unmistakable(points, rise) else _NUDGED


def _highest_rates(points: Sequence[Point]) -> Rates:
    keys = dict.fromkeys(key for point in points for key in point.rates)
    return {key: max(point.rates.get(key, -math.inf) for point in points) for key in keys}


def _is_unmistakable(points: Sequence[Point], rise: Rise | None) -> bool:
    return rise is not None and points[-1].loss - rise.calm > _UNMISTAKABLE * rise.margin


def _onset_among(points: Sequence[Point], rise: Rise | None) -> int:
    """The update before the first high loss, or an earlier one if the gradients were already growing."""
    at = len(points) - 1 if rise is None else rise.begins_at - 1
    usual = statistics.median_low(point.norm for point in points[: at + 1][-32:])
    while at > 0 and points[at - 1].norm > 3 * usual:
        at -= 1
    return at


def _footnote(last: Incident) -> tuple[str, ...]:
    if last.phase == "unknown":
        return ()
    line = f" at {last.file}:{last.line}" if last.file else ""
    return (f"what gave way in the end was {last.culprit}{line}",)


def _divergence(
    last: Incident, loop: Loop, points: Sequence[Point], rise: Rise | None, growth: Growth, onset: Onset
) -> Incident:
    shown = [number(point.loss) for point in points]
    shown = shown if len(shown) <= _SHOWN_LOSSES else [*shown[: _SHOWN_LOSSES - 2], "...", shown[-1]]
    cause = f"from step {onset.step}, at a learning rate of {onset.rate:.3g}, the loss went {', '.join(shown)}"
    if rise is not None:
        cause += f", after {number(rise.calm)} at its best"
    if growth.first_to_grow:
        grown = [f"{name} ({number(factor)} x)" for name, factor in growth.first_to_grow[:3]]
        cause += f". The first weights to grow were {listed(grown)}"
    advised = onset.ceilings and described(onset.ceilings, loop.optimizers)
    advice = f"start the next run with a peak learning rate of {advised}" if advised else "lower the learning rate"
    position = {name: getattr(last, name) for name in ("step", "ranks", "epoch", "batch_idx", "symptom")}
    return Incident(
        **position,
        phase="optimizer",
        op=type(loop.optimizers[0]).__name__.lower(),
        kind="divergence",
        onset=onset.step,
        cause=cause,
        advice=f"{advice}; a longer warm-up or gradient_clip_val may allow more",
    )
