"""Find the few samples that account for nearly all of a step's gradient, and stop their like before they write."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.results import BadSamples, Failure, Fault, Plan, Update, as_outlier
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.time_series import Baseline
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.bisection import Bisection, StepSamples, Trials, bisect_samples
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay

SHARE = 0.9
"""Of the gradient's norm, which has to go with the outliers."""
FACTOR = 30
"""After an outlier, an update is stopped if its gradient norm is this many times the usual."""
_MOST_IN_A_ROW = 3
_MOST_OF_A_STEP = 0.25


def gradient_norm(replay: Replay, weights: Mapping[Tensor, Tensor]) -> float | None:
    outcome = replay.run(looking_for="spike", change=Change(weights=weights))
    return None if outcome.error else outcome.norm


def find_outliers(
    replay: Replay, weights: Mapping[Tensor, Tensor], norm: float, blank: Incident, known: KnownBadSamples
) -> tuple[Incident, BadSamples] | None:
    """``norm`` is that of the whole step with these weights."""
    samples = StepSamples(replay, blank, known)
    trials, size = Trials(samples, Symptom("spike", ""), weights, (1 - SHARE) * norm), len(samples.positions)
    extremes = samples.extreme({})
    good, bad, _ = (
        bisect_samples(trials, list(extremes), samples.all_but(list(extremes))) if size > 1 else Bisection([], [], [])
    )
    if not 0 < len(bad) <= max(_MOST_OF_A_STEP * size, 1) or not trials.is_finite(good):
        return None
    extreme = extremes.get(bad[0])
    blank = replace(as_outlier(blank, ""), tensor=extreme.field if extreme else None)
    named = samples.name(bad, blank)
    who = listed([named[at].id.describe() if at in named else "a sample" for at in bad], most=3)
    cause = f"over {SHARE:.0%} of that step's gradient, whose norm was {number(norm)}, came from {who}"
    if extreme is not None:
        cause += f". {extreme} there"
    incident = replace(
        blank,
        cause=cause,
        rank=replay.gather(replay.ranks.rank)[bad[0].rank],
        batch_idx=replay.batches[bad[0].batch].position.batch_idx,
        records=tuple(sample.id.value for sample in named.values()),
        sample_values=samples.preview(bad[0]),
        about_records=None if len(named) == len(bad) else samples.why_unnamed,
    )
    for at in named:
        if found := extremes.get(at):
            named[at] = replace(named[at], field=found.field, columns=found.columns)
    change, kept = trials.change(good)
    return incident, BadSamples(tuple(named.values()), size - kept, size, True, change, tuple(bad))


@dataclass
class OutlierState:
    """What outlives a run."""

    norm: float | None = None
    """The gradient norm of the smallest outlier so far."""


class OutlierDetector(Detector):
    """It is idle until an outlier has wrecked the weights."""

    def __init__(self, loop: Loop, state: OutlierState) -> None:
        self._loop, self._state = loop, state
        self._usual: defaultdict[int, Baseline] = defaultdict(Baseline)
        self._unexplained = 0

    def idle_for(self, step: int) -> float:
        return math.inf if self._state.norm is None else 0

    def objects_to(self, update: Update) -> Fault | None:
        if self._state.norm is None:
            return None
        usual = self._usual[update.index]
        limit = self._state.norm / FACTOR if math.isnan(usual.median) else FACTOR * usual.median
        if update.norm <= limit:
            self._unexplained = 0
        if update.norm <= limit or limit <= 0 or self._unexplained >= _MOST_IN_A_ROW:
            usual.add(update.norm)
            return None
        cause = f"the gradient norm was {number(update.norm)}, and has been limited to {number(limit)} since an outlier"
        symptom, step = Symptom("spike", "gradient norm"), self._loop.step
        return Fault(
            symptom, step, incident=as_outlier(update.position.blank_incident(self._loop.ranks, symptom, step), cause)
        )

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if failure.onset is None:
            # If no sample accounts for several running, the whole level has changed.
            self._unexplained += failure.incident.kind == "outlier" and failure.bad_samples is None
        elif failure.onset.outlier_norm is not None and plan is not None and plan.outcome == "rolled_back":
            self._state.norm = min(failure.onset.outlier_norm, self._state.norm or math.inf)
            self._usual.clear()
