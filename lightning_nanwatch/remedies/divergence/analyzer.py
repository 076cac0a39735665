"""Whether a failure comes of a divergence, since when, and whether one sample began it."""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.base.loop_terms import LIGHTNING
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import JUMP, SMOOTHING, StepStats, TrainingHistory
from lightning_nanwatch.guard.plugins import Analyzer
from lightning_nanwatch.guard.results import Failure, GroupKey, LearningRates, Onset, as_outlier, with_notes
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.remedies.divergence.loss_rise import Rise, levels_of, rise_in
from lightning_nanwatch.remedies.divergence.lr_cap import describe_lrs
from lightning_nanwatch.remedies.divergence.outliers import find_outliers, gradient_norm
from lightning_nanwatch.remedies.divergence.safe_lr import groups_at_fault, safe_lrs
from lightning_nanwatch.remedies.divergence.weight_growth import GROWN, LEAPT, WRECKED, Growth
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer

_SHOWN_LOSSES = 6
_Weights = Mapping[Tensor, Tensor]


@dataclass(eq=False)
class DivergenceAnalyzer(Analyzer):
    loop: Loop
    history: TrainingHistory
    replayer: Replayer
    known: KnownBadSamples
    snapshot_before: Callable[[int], tuple[int, _Weights] | None]
    """The weights from no later than a step, and their own step, if someone keeps any."""
    other_advice: Callable[[int], str | None]
    """For a divergence from this step on, if it is known to have another cause than the learning rate."""

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """The same failure, unless it is a divergence or an outlier's doing."""
        incident, steps = failure.incident, list(self.history.steps)
        if diagnoser.is_local or failure.bad_samples is not None:
            return failure
        if incident.kind == "outlier":  # it was dropped as an earlier outlier's like
            replay, found = failure.replay, None
            if replay is not None and (norm := gradient_norm(replay, {})) is not None:
                found = find_outliers(replay, {}, norm, incident, self.known)
            return replace(failure, incident=found[0], bad_samples=found[1]) if found else failure
        if not steps or incident.kind == "spike" or diagnoser.is_data_fault(incident):
            return failure
        rise = rise_in([stats.loss for stats in steps], self.history.first)
        if failure.fault is not None and failure.fault.is_harmless:
            return self.of_wrecked_weights(failure, rise) or failure
        return self.of_a_rise(failure, rise, _growth_before_a_failure(rise), is_lost=True) or failure

    def of_a_rise(self, failure: Failure, rise: Rise | None, needs_growth: float, *, is_lost: bool) -> Failure | None:
        """If the weights have grown so much since the loss began to rise."""
        steps = list(self.history.steps)
        found = self._explain(failure, steps, rise, _onset_among(steps, rise), needs_growth)
        if found is None or found.onset is None or rise is None:
            return found
        return replace(found, onset=replace(found.onset, is_lost=is_lost))

    def of_wrecked_weights(self, failure: Failure, rise: Rise | None) -> Failure | None:
        """If they are many times the size of earlier ones that did as well. Their growth may have begun long before."""
        steps = list(self.history.steps)
        onset, levels = _onset_among(steps, rise), levels_of([stats.loss for stats in steps])
        now = math.inf if rise is None else self.history.level
        as_good = next((at for at, level in enumerate(levels[:onset]) if level <= now), onset)
        found = (self._explain(failure, steps, rise, since, WRECKED) for since in dict.fromkeys([onset, as_good]))
        return next(filter(None, found), None)

    def _explain(
        self, failure: Failure, steps: list[StepStats], rise: Rise | None, grown_since: int, needs_growth: float
    ) -> Failure | None:
        """``grown_since`` is a position among the ``steps``."""
        at = _onset_among(steps, rise)
        best_at = min(at, rise.best_at) if rise else at
        growth = Growth.measure(self.loop, self.history, steps[grown_since].step)
        if growth is None or (growth.factor if rise else growth.overall) < needs_growth:
            return None
        if math.isinf(growth.factor) and not (rise and rise.has_exploded):  # anything may have written a NaN
            return None
        if not self._since_the_last_loss(steps) and not growth.could_be_the_updates(
            [stats for stats in steps if stats.step >= growth.since], self.loop.optimizers
        ):
            return None
        good_step = steps[min(best_at, grown_since)].step
        taken_at, weights = self._earlier_weights(good_step, growth)
        if not self._are_weights_at_fault(failure, taken_at, weights, rise, growth):
            return None
        last = failure.incident
        line = f" at {last.file}:{last.line}" if last.file else ""
        notes = [] if last.phase == "unknown" else [f"the operator that failed in the end was {last.culprit}{line}"]
        if weights and (found := self._outlier(failure, taken_at or 0, weights, steps[at:])):
            began = found.incident.onset or 0
            onset = Onset(began, began, {}, outlier_norm=next(stats.norm for stats in steps if stats.step == began))
            return replace(found, incident=with_notes(found.incident, *notes), onset=onset)
        onset = self._onset(failure, steps, at, best_at, growth, weights)
        high_loss = rise.best + rise.margin if rise else -math.inf
        onset = replace(onset, best_step=min(onset.best_step, good_step), high_loss=high_loss)
        return replace(
            failure, incident=with_notes(self._incident(last, steps[at:], rise, growth, onset), *notes), onset=onset
        )

    def _onset(
        self, failure: Failure, steps: list[StepStats], at: int, best_at: int, growth: Growth, weights: _Weights
    ) -> Onset:
        def trial(lrs: LearningRates, caps: LearningRates, suspects: Sequence[GroupKey]) -> set[GroupKey] | None:
            ranks = self.loop.ranks
            if not weights or ranks.any(not failure.batches) or self.replayer.obstacle(failure.batches):
                return None
            replay = self.replayer.of(failure.batches)
            with contextlib.suppress(Exception):  # not every optimizer can be copied, or run on the host
                return ranks.all_ranks(groups_at_fault, replay, weights, lrs, caps, suspects, self.history.first)
            return None

        usual_norm = statistics.median_low(stats.norm for stats in steps[: at + 1])
        lrs = (self._since_the_last_loss(steps) or steps[at]).lrs
        caps = safe_lrs(self.loop.optimizers, steps[: best_at + 1], lrs, usual_norm, growth, trial)
        return Onset(
            steps[at].step, steps[best_at].step, caps, max((lrs.get(key, 0.0) for key in caps or lrs), default=0.0)
        )

    def _since_the_last_loss(self, steps: Sequence[StepStats]) -> StepStats | None:
        """The newest step, if the history lacks it and others for their loss."""
        newest = self.history.without_loss
        return newest if newest is not None and newest.step > steps[-1].step else None

    def _earlier_weights(self, step: int, growth: Growth) -> tuple[int | None, _Weights]:
        """With their step, unless they are stand-ins. A network that no optimizer trains is part of the task."""
        if self.loop.traits.shards_the_model:
            return None, {}
        if (found := self.snapshot_before(step)) is None:
            return None, growth.stand_ins(self.loop)
        trained = {param for optimizer in self.loop.optimizers for param in parameters_in(optimizer)}
        untrained = set(self.loop.module.parameters()) - trained
        return found[0], {tensor: values for tensor, values in found[1].items() if tensor not in untrained}

    def _are_weights_at_fault(
        self, failure: Failure, taken_at: int | None, weights: _Weights, rise: Rise | None, growth: Growth
    ) -> bool:
        """If earlier weights no longer do as they did, it is the data, the task or a formula that has changed."""
        if not weights or failure.replay is None:
            return growth.factor > (GROWN if rise and rise.has_exploded else WRECKED)
        outcome = failure.replay.run(
            looking_for="loss" if failure.fault is None else None, change=Change(weights=weights)
        )
        if not outcome.finite or rise is None:
            return outcome.finite
        steps = self.history.steps
        since = [stats.loss for stats in steps if taken_at is not None and stats.step >= taken_at]
        expected = self.history.first if taken_at is None else max(rise.best, *since[:1])
        now = self.history.level if failure.fault is None else steps[-1].loss
        return statistics.fmean(failure.replay.gather(sum(outcome.losses))) - expected < (now - rise.best) / 2

    def _outlier(
        self, failure: Failure, taken_at: int, weights: _Weights, steps: Sequence[StepStats]
    ) -> Failure | None:
        """A spike is its batch's doing only if it is one with the earlier weights too."""
        first_steps = [stats.step for stats in steps[:3]]
        spikes = [spike for spike in self.history.spikes if spike.step in first_steps]
        usual = gradient_norm(failure.replay, weights) if spikes and failure.replay else None
        for spike in spikes:
            if self.loop.ranks.any(not spike.batches) or self.replayer.obstacle(spike.batches):
                continue
            replay = self.replayer.of(spike.batches)
            norm = gradient_norm(replay, weights)
            then = [stats.norm for stats in self.history.steps if taken_at <= stats.step < spike.step][:SMOOTHING]
            if norm is None or norm <= JUMP * statistics.median_low(then or [usual or 0.0]):
                continue
            blank = spike.batches[0].position.blank_incident(self.loop.ranks, failure.incident.symptom)
            if found := find_outliers(replay, weights, norm, blank, self.known):
                incident, bad = found[0], replace(found[1], change=None)
            elif usual is not None and norm > JUMP * usual:
                cause = (
                    f"with earlier weights, that step's gradient norm is {number(norm)}, and another's {number(usual)}"
                )
                incident, bad = as_outlier(blank, cause), None
            else:
                continue
            return replace(failure, incident=replace(incident, step=failure.incident.step), bad_samples=bad)
        return None

    def _incident(
        self, last: Incident, steps: Sequence[StepStats], rise: Rise | None, growth: Growth, onset: Onset
    ) -> Incident:
        shown, optimizers = [number(stats.loss) for stats in steps], self.loop.optimizers
        shown = shown if len(shown) <= _SHOWN_LOSSES else [*shown[: _SHOWN_LOSSES - 2], "...", shown[-1]]
        cause = f"from step {onset.step}, at a learning rate of {onset.lr:.3g}, the loss went {', '.join(shown)}"
        if rise is not None:
            cause += f", after {number(rise.best)} at its best"
        if grown := [f"{name} ({number(factor)} x)" for name, factor in growth.first_to_grow[:3]]:
            cause += f". The first weights to grow were {listed(grown)}"
        advice = "lower the learning rate"
        if onset.lr_caps:
            advice = f"start the next run with a peak learning rate of {describe_lrs(onset.lr_caps, optimizers)}"
        return Incident(
            **{name: getattr(last, name) for name in ("step", "ranks", "epoch", "batch_idx", "symptom")},
            phase="optimizer",
            op=type(optimizers[0]).__name__.lower(),
            kind="divergence",
            onset=onset.step,
            cause=cause,
            advice=self.other_advice(onset.step)
            or f"{advice}; a longer warm-up or {LIGHTNING.clipping} may allow more",
        )


def _growth_before_a_failure(rise: Rise | None) -> float:
    """How much is needed. One high loss may be a hard batch."""
    if rise is None:
        return LEAPT
    return 0 if rise.has_exploded or rise.is_measured and rise.length >= SMOOTHING else GROWN


def _onset_among(steps: Sequence[StepStats], rise: Rise | None) -> int:
    """The update before the first high loss."""
    return len(steps) - 1 if rise is None else rise.begins_at - 1
