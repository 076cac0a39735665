"""Try the stable forms that a failure calls for, in replays of its step."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from lightning_nanwatch.diagnosis import evidence
from lightning_nanwatch.diagnosis.protocols import Replay
from lightning_nanwatch.diagnosis.stable_ops.matchers import MatchContext
from lightning_nanwatch.diagnosis.stable_ops.repair import CallSite, Repair
from lightning_nanwatch.diagnosis.stable_ops.source import Replaced, Source, Unwritable
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.diagnosis.stable_ops.trial import Trial
from lightning_nanwatch.numerics.value_range import dtype_name

MOST_LINES = 4
"""How many lines of one step may need a form at once."""
MOST_TRIALS = 8

Line = tuple[str | None, int | None]
NextCandidates = Callable[[tuple[Repair, ...]], Sequence[Repair]]
"""Those of the culprit that the step fails on under these repairs."""


def candidates(scene: MatchContext) -> tuple[Repair, ...]:
    """The best first. Forms that would do the same are tried once."""
    found: dict[object, Repair] = {}
    for name, form in () if scene.is_hopeless else FORMS.items():
        for match in form.sign(scene):
            spots = [CallSite.of(value.site) for value in match.values]
            if None in spots:
                continue
            unique, dtype = tuple(dict.fromkeys(filter(None, spots))), dtype_name(evidence.coarsest(match.values[0]))
            is_compiled = any(value.site.compiled for value in match.values if value.site)
            found.setdefault((form.compute, unique), Repair(name, unique, dtype, match.slack, is_compiled))
    return tuple(found.values())


def prove(replay: Replay, first: Sequence[Repair], next_candidates: NextCandidates, line: Line) -> tuple[Repair, ...]:
    """The repairs with which the step is finite, each with its patch. There are none unless all of it is.

    A form counts only if it leaves what was finite at its line within rounding. ``line`` is the culprit's.
    """
    chosen: tuple[Repair, ...] = ()
    waiting, trials = first, 0
    while waiting and len(chosen) < MOST_LINES:
        sound = []
        for candidate in waiting[: MOST_TRIALS - trials]:
            repairs, trial, trials = (*chosen, candidate), Trial(), trials + 1
            outcome = replay.run(repairs=repairs, trial=trial)
            everyone = replay.gather((candidate.key in trial.disagrees, candidate.key in trial.replaced))
            if any(disagrees for disagrees, _ in everyone) or not any(was_used for _, was_used in everyone):
                continue
            if outcome.finite:
                return _with_patches(replay, repairs, trial, line)
            sound.append(candidate)
        if not sound:
            break
        chosen = (*chosen, sound[0])
        waiting = [each for each in next_candidates(chosen) if all(each.spots[0] != it.spots[0] for it in chosen)]
    return ()


def patch_of(repairs: Sequence[Repair]) -> str | None:
    """All of their edits, or none: a part would not have been tried."""
    patches = [each.patch for each in repairs]
    return "\n".join(dict.fromkeys(filter(None, patches))) if patches and None not in patches else None


def _with_patches(replay: Replay, repairs: Sequence[Repair], trial: Trial, line: Line) -> tuple[Repair, ...]:
    """Repairs that share a line share its patch, which has the edits of all."""
    everyone = replay.gather(trial.replaced)
    seen = {each: set().union(*(own.get(each.key, ()) for own in everyone)) for each in repairs}
    patches = [
        _written({other: seen[other] for other in repairs if _lines(other) & _lines(each)}, line) for each in repairs
    ]
    return tuple(
        dataclasses.replace(each, patch=patch) for each, patch in zip(repairs, replay.gather(patches)[0], strict=True)
    )


def _lines(repair: Repair) -> set[tuple[str, int]]:
    return {(spot.file, spot.line) for spot in repair.spots}


def _written(seen: dict[Repair, set[Replaced]], culprit: Line) -> str | None:
    sources: dict[str, Source] = {}
    try:
        for repair, calls in seen.items():
            for call in _narrowest(calls):
                file = call.spot.file
                source = sources.get(file) or sources.setdefault(file, Source(file, call.spot.package))
                written = source.find(call)
                source.edit(written.node, functools.partial(FORMS[repair.form].write, source, written, call, repair))
        return "\n".join(each.patch(culprit[1], is_culprits_file=file == culprit[0]) for file, each in sources.items())
    except (Unwritable, SyntaxError):
        return None


def _narrowest(calls: Iterable[Replaced]) -> list[Replaced]:
    """A line that runs in several dtypes gets the edit that is made last: that of the narrowest call that failed."""
    return sorted(calls, key=lambda call: (call.has_failed, -call.dtype.itemsize, str(call.dtype), call.spot.file))
