"""Try a failed step in wider dtypes, and with its 16-bit submodules in float32."""

from dataclasses import replace

import torch

from lightning_nanwatch.base.loop_terms import LIGHTNING
from lightning_nanwatch.diagnosis.other_faults import is_left_with_another_fault
from lightning_nanwatch.diagnosis.replay_protocol import Replay
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import dtype_name


def try_wider_dtypes(replay: Replay, incident: Incident, narrow: torch.dtype) -> Incident:
    """``narrow`` is the dtype in which the culprit failed."""
    is_half = narrow.itemsize < 4
    tried = {dtype: replay.run(dtype=dtype) for dtype in replay.wider_dtypes}
    finite_in = tuple(dtype_name(dtype) for dtype, run in tried.items() if run.finite)
    gone = [dtype for dtype, run in tried.items() if is_half and not run.finite]
    gone = [dtype for dtype in gone if is_left_with_another_fault(replay, incident, dtype=dtype)]
    failed = {dtype_name(dtype): run for dtype, run in tried.items() if not run.finite and dtype not in gone}
    raises_alike = [name for name, run in failed.items() if run.error and run.error.startswith(f"{incident.symptom} ")]
    errors = {name: run.error for name, run in failed.items() if run.error and name not in raises_alike}
    notes = [f"the step could not be tried in {name}: {error}" for name, error in errors.items()]
    fails_in = tuple(name for name, run in failed.items() if run.symptom or name in raises_alike)
    incident = replace(incident, finite_in=finite_in, gone_in=tuple(map(dtype_name, gone)))
    widened = _modules_to_widen(replay, incident) if is_half else ()
    # Where the step chooses the culprit's dtype itself, a wider replay that fails is no test of the wider dtype.
    if is_half and (widest := failed.get("float32")) and widest.symptom and narrow in widest.dtypes:
        notes += (
            [] if widened else [f"the step casts to {dtype_name(narrow)} itself, so no precision setting widens it"]
        )
        fails_in = ()
    return replace(incident, fails_in=fails_in, widened=widened, notes=(*incident.notes, *notes))


def wider_setting(incident: Incident) -> str | None:
    """What the user is to set, for what has removed the fault."""
    if incident.cured_in:
        return f"set {LIGHTNING.bfloat16 if 'bfloat16' in incident.cured_in else LIGHTNING.float32}"
    if incident.widened:
        names = listed(incident.widened, most=3)
        return f"keep {names} in float32: load it with that dtype, and remove any .half() or .to() that casts it"
    return None


def _modules_to_widen(replay: Replay, incident: Incident) -> tuple[str, ...]:
    """The one that holds the culprit. If that is not enough, all: the next may overflow too, or take no float32."""
    every = replay.half_modules
    own = tuple(name for name in every if f"{incident.module}.".startswith(f"{name}."))
    for modules in dict.fromkeys(filter(None, [own, every if own or not incident.cured_in else ()])):
        if replay.run(modules=modules).finite or is_left_with_another_fault(replay, incident, modules=modules):
            return modules
    return ()
