"""Whether a failure comes of a divergence, since when, and whether one sample began it."""

import contextlib
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import JUMP, SMOOTHING, StepStats, TrainingHistory
from lightning_nanwatch.guard.plugins import Analyzer
from lightning_nanwatch.guard.results import Failure, GroupKey, LearningRates, Onset, as_outlier, with_notes
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.remedies.divergence.loss_rise import Rise, rise_in
from lightning_nanwatch.remedies.divergence.lr_cap import describe_lrs
from lightning_nanwatch.remedies.divergence.outliers import find_outliers, gradient_norm
from lightning_nanwatch.remedies.divergence.safe_lr import groups_at_fault, safe_lrs
from lightning_nanwatch.remedies.divergence.weight_growth import GROWN, Growth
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
_Weights = Mapping[Tensor, Tensor]


@dataclass(eq=False)
class DivergenceAnalyzer(Analyzer):
    loop: Loop
    history: TrainingHistory
    replayer: Replayer
    known: KnownBadSamples
    snapshot_before: Callable[[int], _Weights | None]
    """The weights from no later than a step, if someone keeps any."""
    _cleared: int | None = None
    _usual_norm: float = math.inf
    _unhealed: tuple[int, float] | None = None
    """Of a finite divergence that was only reported: its last good step, and a loss that is high for it."""

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        """The same failure, unless it is a divergence or an outlier's doing."""
        incident, steps = failure.incident, list(self.history.steps)
        if diagnoser.is_local or failure.fault is not None and failure.fault.is_harmless:
            return failure
        if incident.kind == "outlier":  # it was dropped as an earlier outlier's like
            replay, found = failure.replay, None
            if replay is not None and (norm := gradient_norm(replay, {})) is not None:
                found = find_outliers(replay, {}, norm, incident, self.known)
            return replace(failure, incident=found[0], bad_samples=found[1]) if found else failure
        if not steps or incident.phase in ("input", "buffer", "setup") or incident.kind == "spike":
            return failure
        if steps[-1].step == self._cleared:  # no update since the last look
            return failure
        rise = rise_in([stats.loss for stats in steps], self.history.first)
        explained = self._explain(failure, steps, rise, _growth_before_a_failure(steps, rise))
        self._cleared = None if explained else steps[-1].step
        return explained or failure

    def of_a_rise(self, failure: Failure, rise: Rise, needs_growth: float) -> Failure | None:
        """For a step that was finite."""
        found = self._explain(failure, list(self.history.steps), rise, needs_growth)
        if found is not None and found.onset is not None:
            self._unhealed = found.onset.best_step, rise.best + rise.margin
        return found

    def of_a_dead_end(self, failure: Failure, since: int) -> Failure | None:
        """After a cut: the weights have leapt since that position in the history, and nothing has been learnt."""
        steps = list(self.history.steps)
        growth = Growth.measure(self.loop, self.history, steps[since].step)
        if growth is None or growth.factor < _LEAP:
            return None
        onset = self._onset(failure, steps, since, since, growth)
        return replace(
            failure, incident=self._incident(failure.incident, steps[since:], None, growth, onset), onset=onset
        )

    def rolled_back(self) -> None:
        self._cleared = self._unhealed = None

    def _explain(
        self, failure: Failure, steps: list[StepStats], rise: Rise | None, needs_growth: float
    ) -> Failure | None:
        at = _onset_among(steps, rise)
        best_at = min(at, rise.best_at) if rise else at
        growth = Growth.measure(self.loop, self.history, steps[at].step)
        if growth is None or (growth.factor if rise else growth.overall) < needs_growth:
            return None
        if math.isinf(growth.factor) and not _is_unmistakable(steps, rise):  # anything may have written a NaN
            return None
        if not growth.could_be_the_updates([stats for stats in steps if stats.step >= growth.since]):
            return None
        weights = self._earlier_weights(steps[best_at].step, growth)
        if not self._are_weights_at_fault(failure, weights, steps, rise, growth):
            return None
        last = failure.incident
        line = f" at {last.file}:{last.line}" if last.file else ""
        notes = [] if last.phase == "unknown" else [f"the operator that failed in the end was {last.culprit}{line}"]
        if weights and (found := self._outlier(failure, weights, steps[at:])):
            began = found.incident.onset or 0
            onset = Onset(began, began, {}, outlier_norm=next(stats.norm for stats in steps if stats.step == began))
            return replace(found, incident=with_notes(found.incident, *notes), onset=onset)
        onset = self._onset(failure, steps, at, best_at, growth)
        return replace(
            failure, incident=with_notes(self._incident(last, steps[at:], rise, growth, onset), *notes), onset=onset
        )

    def _onset(self, failure: Failure, steps: list[StepStats], at: int, best_at: int, growth: Growth) -> Onset:
        def trial(lrs: LearningRates, caps: LearningRates, suspects: Sequence[GroupKey]) -> set[GroupKey] | None:
            weights, ranks = self._earlier_weights(best.step, growth), self.loop.ranks
            if weights is None or ranks.any(not failure.batches) or self.replayer.obstacle(failure.batches):
                return None
            replay = self.replayer.of(failure.batches)
            with contextlib.suppress(Exception):  # not every optimizer can be copied, or run on the host
                return ranks.all_ranks(groups_at_fault, replay, weights, lrs, caps, suspects, self.history.first)
            return None

        self._usual_norm = min(self._usual_norm, statistics.median_low(stats.norm for stats in steps[: at + 1]))
        best, around = steps[best_at], steps[at : at + 2]
        lrs = {key: max(other.lrs.get(key, -math.inf) for other in around) for stats in around for key in stats.lrs}
        caps = safe_lrs(self.loop.optimizers, steps[: best_at + 1], lrs, self._usual_norm, growth, trial)
        best_step = best.step
        if self._unhealed is not None and best.loss > self._unhealed[1]:  # that one has gone on ever since
            best_step = min(self._unhealed[0], best.step)
        return Onset(steps[at].step, best_step, caps, max((lrs.get(key, 0.0) for key in caps or lrs), default=0.0))

    def _earlier_weights(self, step: int, growth: Growth) -> _Weights | None:
        return None if self.loop.traits.shards_the_model else self.snapshot_before(step) or growth.stand_ins(self.loop)

    def _are_weights_at_fault(
        self, failure: Failure, weights: _Weights | None, steps: list[StepStats], rise: Rise | None, growth: Growth
    ) -> bool:
        """If earlier weights do as badly on this batch, it is the data, the task or a formula that has changed."""
        now = statistics.median_low(stats.loss for stats in steps[-3:]) if failure.fault is None else steps[-1].loss
        if not weights or failure.replay is None:
            is_plain = _is_unmistakable(steps, rise)
            return growth.factor > (GROWN if is_plain else _UNMISTAKABLE) and (is_plain or failure.fault is not None)
        outcome = failure.replay.run(change=Change(weights=weights))
        then = statistics.fmean(failure.replay.gather(sum(outcome.losses)))
        if not outcome.finite or rise is None:
            return outcome.finite
        return then - rise.best < (now - rise.best) / 2 or growth.factor > _WRECKED and failure.fault is not None

    def _outlier(self, failure: Failure, weights: _Weights, steps: Sequence[StepStats]) -> Failure | None:
        first_steps = [stats.step for stats in steps[:3]]
        for spike in [spike for spike in self.history.spikes if spike.step in first_steps]:
            if self.loop.ranks.any(not spike.batches) or self.replayer.obstacle(spike.batches):
                continue
            replay = self.replayer.of(spike.batches)
            norm = gradient_norm(replay, weights)
            usual = gradient_norm(failure.replay, weights) if failure.replay else None
            if norm is None or norm < spike.norm / _SHRUNK:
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
            advice=f"{advice}; a longer warm-up or gradient_clip_val may allow more",
        )


def _growth_before_a_failure(steps: Sequence[StepStats], rise: Rise | None) -> float:
    """How much is needed. One high loss may be a hard batch."""
    if rise is None:
        return _WRECKED
    return 0 if len(steps) - rise.begins_at >= SMOOTHING or _is_unmistakable(steps, rise) else _NUDGED


def _is_unmistakable(steps: Sequence[StepStats], rise: Rise | None) -> bool:
    return rise is not None and steps[-1].loss - rise.best > _UNMISTAKABLE * rise.margin


def _onset_among(steps: Sequence[StepStats], rise: Rise | None) -> int:
    """The update before the first high loss, or an earlier one if the gradients were already growing."""
    at = len(steps) - 1 if rise is None else rise.begins_at - 1
    usual = statistics.median_low(stats.norm for stats in steps[: at + 1][-32:])
    while at > 0 and steps[at - 1].norm > 3 * usual:
        at -= 1
    return at
