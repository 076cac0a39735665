"""A step may fail on what it has drawn: a timestep, an augmentation, a window. Then no sample is bad. Draw again."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.graph import Draw
from lightning_nanwatch.diagnosis.other_faults import is_left_with_another_fault
from lightning_nanwatch.guard.clock import Backoff
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Analyzer, Policy
from lightning_nanwatch.guard.results import Failure, Plan, Priority
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.replay import at_a_line
from lightning_nanwatch.replay.budget import ReplayBudget
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.redraw import Redraw

MOST_DRAWS = 8
"""For one failed step. Each search that finds none doubles the number of failures that go unsearched."""
_NOT_THE_SAMPLES = "none is named: the same samples pass with other random numbers"


@dataclass
class _Culprit:
    failures: int = 0
    is_of_a_draw: bool = False
    searches: Backoff = field(default_factory=lambda: Backoff(1))


@dataclass(eq=False)
class DrawSearch(Analyzer):
    """Looks for random numbers with which the step is rid of its culprit."""

    is_used: bool
    """Whether some policy takes steps again with them. If not, one success is all that a report needs."""
    _culprits: dict[Hashable, _Culprit] = field(default_factory=dict)

    def analyze(self, failure: Failure, diagnoser: Diagnoser) -> Failure:
        incident, replay = failure.incident, failure.replay
        if replay is None or failure.onset is not None or failure.fault is None or replay.suspicion is not None:
            return failure
        if failure.awaits_repair or not (draws := diagnoser.draws(incident)):
            return failure
        culprit = self._culprits.get(incident.key) or _Culprit()
        if len(self._culprits) < CAPACITY:
            self._culprits[incident.key] = culprit
        culprit.failures += 1
        change = None
        if not culprit.is_of_a_draw or self.is_used and failure.may_retry:
            if culprit.failures < culprit.searches.due_at:
                return failure
            # A search that saves an update is not to starve the others. Its own limit is for each step.
            change = _search(
                replace(replay, budget=ReplayBudget()) if culprit.is_of_a_draw else replay, incident, draws
            )
            if change is None:
                culprit.searches.postpone(culprit.failures)
                return failure
            culprit.is_of_a_draw, culprit.searches = True, _Culprit().searches
        incident = replace(incident, draw=listed(draws, most=3), about_records=_NOT_THE_SAMPLES)
        return replace(failure, incident=incident, redraw=change)


@dataclass(eq=False)
class DrawAgain(Policy):
    priority = Priority.FILTER
    filters_validation: bool
    """True within a fit. Any other evaluation is never altered."""
    _is_retrying: bool = False

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan]:
        if failure.redraw is None or not failure.may_retry or skip_plan is not None and skip_plan.tolerates:
            return
        if not failure.is_evaluation:
            action = "the step was taken again with other random numbers"
            yield Plan("redrawn", action, failure.redraw, True, self._begin_retry, retries=True)
        elif self.filters_validation and failure.incident.stage in ("validate", "sanity_check"):
            yield Plan(
                "redrawn", "this batch was run again with other random numbers", failure.redraw, True, None, True
            )

    def idle_for(self, step: int) -> float:
        return 0 if self._is_retrying else math.inf

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        if recorded.redraw is not None:
            patches.enter_context(recorded.redraw.applied())

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self._is_retrying = False

    def _begin_retry(self) -> None:
        self._is_retrying = True


def _search(replay: Replay, culprit: Incident, draws: tuple[Draw, ...]) -> Change | None:
    """In a large batch some row draws badly every time, so the rows that have drawn well keep their numbers."""
    redraws = [_first_redraw(replay, recorded, draws) for recorded in replay.batches]
    for _ in range(min(MOST_DRAWS, replay.budget.left)):
        batches = [replace(recorded, redraw=own) for recorded, own in zip(replay.batches, redraws, strict=True)]
        trial = replace(replay, batches=batches)
        outcome = trial.run()
        rows = [()] * len(batches) if outcome.finite else [_bad_rows(trial, culprit, at) for at in range(len(batches))]
        has_rows = replay.ranks.any(any(rows))
        if outcome.finite or not has_rows and not outcome.error and _has_only_other_faults(trial, culprit):
            return Change(micro_batches={at: recorded.again() for at, recorded in enumerate(batches)})
        is_stuck = any(
            len(own.rounds) > 1 and own.rounds[-2:] == (bad, bad) for own, bad in zip(redraws, rows, strict=True)
        )
        if has_rows and not replay.ranks.any(is_stuck):
            redraws = [
                replace(own, rounds=(*own.rounds, bad)) if bad else own for own, bad in zip(redraws, rows, strict=True)
            ]
        else:
            redraws = [replace(own, attempt=own.attempt + 1, rounds=()) for own in redraws]
    return None


def _has_only_other_faults(trial: Replay, culprit: Incident) -> bool:
    """A look at the culprit's line is cheaper than a trace, and is mostly enough."""
    is_still_there = culprit.phase == "forward" and at_a_line.fails_at_the_line(trial, culprit)
    return not is_still_there and is_left_with_another_fault(trial, culprit, may_move=False)


def _first_redraw(replay: Replay, recorded: RecordedBatch, draws: tuple[Draw, ...]) -> Redraw:
    attributes = (value for module in replay.module.modules() for value in vars(module).values())
    generators = tuple(value for value in attributes if isinstance(value, torch.Generator))
    attempt = recorded.redraw.attempt + 1 if recorded.redraw else 0
    devices, size = (replay.ranks.device, *replay.tracker.devices), recorded.samples and recorded.samples.size
    return Redraw(recorded.randomness, attempt, draws, tuple(dict.fromkeys(devices)), generators, size)


def _bad_rows(trial: Replay, culprit: Incident, at: int) -> tuple[int, ...]:
    redraw = trial.batches[at].redraw
    if redraw is None or not redraw.size or trial.loop.traits.shards_the_model:
        return ()
    is_of_torch = not all(draw.is_on_the_host for draw in redraw.draws)
    return tuple(at_a_line.bad_rows_at(trial, culprit, at).get(0, ())) if is_of_torch else ()
