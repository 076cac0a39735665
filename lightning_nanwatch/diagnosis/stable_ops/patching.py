"""Write confirmed repairs as edits to the source, and offer those only if the edited text does what the forms did."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import torch

from lightning_nanwatch.base.source_edit import SourceEdit
from lightning_nanwatch.diagnosis.replay_protocol import Outcome, Replay
from lightning_nanwatch.diagnosis.stable_ops.edited_code import edits_in_force
from lightning_nanwatch.diagnosis.stable_ops.mode import ATTENTION, ROUNDINGS, Trial
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair, edits_of
from lightning_nanwatch.diagnosis.stable_ops.source import ReplacedCall, Source, Unwritable
from lightning_nanwatch.diagnosis.stable_ops.source_edits import Edit
from lightning_nanwatch.diagnosis.stable_ops.table import FORMS
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident

Replaced = Mapping[Repair, set[ReplacedCall]]
_TOLERANCE = 0.02
"""For the loss and the gradient norm. Kernels need not be deterministic."""


def with_patches(replay: Replay, repairs: Iterable[Repair], culprit: Incident) -> tuple[Repair, ...]:
    """All of them get their edits, or none does. It holds replays, and gives the same on all ranks."""
    repairs = tuple(repairs)
    # A replay that looks for a spike runs to its end, and measures the gradients.
    expected = replay.run(looking_for="spike", repairs=repairs, trial=(trial := Trial()))
    replaced: dict[Repair, set[ReplacedCall]] = {}
    for other in replay.ranks.gather(trial):
        for key, calls in other.replaced.items():
            replaced.setdefault(other.repairs[key], set()).update(calls)
    written = replay.ranks.gather(tuple(_with_patch(repair, replaced, culprit) for repair in repairs))[0]
    edits = edits_of(written)
    return written if edits and _does_the_same(replay, repairs, edits, expected) else repairs


def _with_patch(repair: Repair, replaced: Replaced, culprit: Incident) -> Repair:
    """Repairs that share a line or a statement share its patch, which has the edits of all, those in force too."""
    if not (lines := {other: _lines_of(other, replaced, culprit) for other in replaced}).get(repair):
        return repair
    group = [repair]
    for member in group:
        group += [other for other in replaced if other not in group and lines[other] & lines[member]]
    written = _write({other: calls for other, calls in replaced.items() if other in group}, culprit)
    return dataclasses.replace(repair, patch=written[0], edits=written[1]) if written else repair


def _lines_of(repair: Repair, replaced: Replaced, culprit: Incident) -> set[tuple[str, int]]:
    """Empty if it has no edit."""
    if (written := _write({repair: replaced[repair]}, culprit)) is None:
        return set()
    edited = {(edit.file, line) for edit in written[1] for line in range(edit.line, edit.last_line + 1)}
    return edited | {(spot.file, spot.line) for spot in repair.spots}


def _write(replaced: Replaced, culprit: Incident) -> tuple[str, tuple[SourceEdit, ...]] | None:
    """The patch as a report shows it, and one edit for each file."""
    sources: dict[str, Source] = {}
    try:
        for repair, calls in replaced.items():
            # A line that runs in several dtypes gets the edit that is made last: of the narrowest call that failed.
            for call in sorted(calls, key=lambda c: (c.failed, -c.dtype.itemsize, str(c.dtype), c.site.file)):
                file = call.site.file
                source = sources.get(file) or sources.setdefault(file, Source(file, call.site.package))
                edit = Edit(source, source.find(call), call, repair)
                source.edits[edit.call.node] = functools.partial(FORMS[repair.form].write, edit)
        edits = tuple(source.edit(" ".join(repair.op for repair in replaced)) for source in sources.values())
    except (Unwritable, SyntaxError):
        return None
    patches = [sources[edit.file].patch(edit, culprit.line if edit.file == culprit.file else None) for edit in edits]
    return "\n".join(patches), edits


def _does_the_same(replay: Replay, repairs: tuple[Repair, ...], edits: Sequence[SourceEdit], expected: Outcome) -> bool:
    with edits_in_force(edits):
        outcome = replay.run(looking_for="spike")
    if replay.ranks.any(not _is_alike(outcome, expected, repairs)):
        return False
    if not replay.ranks.any(not expected.losses or not math.isfinite(sum(expected.losses) + expected.norm)):
        return True
    # An evaluation has no loss to compare, and another fault leaves none. The edits must then leave no other culprit.
    culprit = _culprit(replay, repairs)
    with edits_in_force(edits):
        return not replay.ranks.any(_culprit(replay, ()) != culprit)


def _is_alike(outcome: Outcome, expected: Outcome, repairs: Sequence[Repair]) -> bool:
    if (outcome.error is None) != (expected.error is None) or len(outcome.losses) != len(expected.losses):
        return False
    rounding = ROUNDINGS * max(torch.finfo(getattr(torch, repair.dtype)).eps for repair in repairs)
    has_other_dropout = any(repair.op == ATTENTION for repair in repairs)  # its edit leads to another kernel
    pairs = [(*pair, rounding) for pair in zip(outcome.losses, expected.losses, strict=True)]
    for one, other, absolute in [*pairs, (outcome.norm, expected.norm, 0.0)]:
        is_close = has_other_dropout or math.isclose(one, other, rel_tol=max(_TOLERANCE, rounding), abs_tol=absolute)
        if math.isfinite(other) and not (math.isfinite(one) and is_close):
            return False
    return True


def _culprit(replay: Replay, repairs: tuple[Repair, ...]) -> tuple[object, ...]:
    outcome = replay.run(observer=(tracer := Tracer(replay.module)), repairs=repairs)
    origin = None if outcome.finite else tracer.culprit()
    site = origin.value.site if origin and origin.value.kernel else None
    return outcome.finite, origin and origin.value.name, site and (site.op, site.file, site.line)
