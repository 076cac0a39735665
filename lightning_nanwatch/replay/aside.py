"""Trace code that runs outside a step, on one rank: a transfer hook, a metric's ``compute``, an update."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.process_wide import shared
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis import advice
from lightning_nanwatch.diagnosis.finding import Finding
from lightning_nanwatch.diagnosis.journal import Journal
from lightning_nanwatch.diagnosis.protocols import Symptom
from lightning_nanwatch.diagnosis.randomness import Randomness
from lightning_nanwatch.diagnosis.sites import outermost
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.spans import worst_of
from lightning_nanwatch.replay import confinement
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.lockstep import Lockstep, PeerLeft
from lightning_nanwatch.replay.sandbox import quiet_and_eager


@dataclasses.dataclass(frozen=True)
class Aside:
    run: Callable[[], Any]
    symptom: Callable[[Any], Tensor | None]
    """Picks from what ``run`` returns the tensor that is to be explained. ``None`` if it did not go as it first had."""
    name: str
    """That tensor's."""
    batch: Any = None
    state: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """Other tensors that it reads, by name."""


def birth_in(aside: Aside, module: nn.Module, ranks: Ranks, blank: Incident) -> Incident | None:
    """``blank`` with the operator, line and cause. ``None`` unless the value is born there again, on a line of its own.

    What the code writes to older tensors is taken back. It is not run past a collective or a way out.
    """
    if confinement.obstacle():
        return None
    tracer, journal, returned = Tracer(module), Journal(), []
    tracer.begin_batch(aside.batch, dict(aside.state))
    with Patches() as patches:
        patches.callback(Randomness(ranks.device).restore)
        patches.callback(journal.take_back)
        patches.enter_context(shared("replay", quiet_and_eager()))
        try:
            lockstep = Lockstep(ranks.alone(), None, checks_sizes=False)
            with Confinement(module.modules()).entered(), journal, tracer.watching(), lockstep:
                outermost(lambda: returned.append(aside.run()))
        except (Exception, PeerLeft, Refused):
            return None
        if (tensor := aside.symptom(returned[0])) is None or not (worst := worst_of(tensor)):
            return None
        tracer.found(tensor)
    origin = tracer.culprit()
    if tracer.failure or origin is None or not origin.value.kernel or not origin.value.site:
        return None
    finding = Finding(tracer, origin, Symptom("output", aside.name, worst), frozenset())
    found = finding.explained(finding.located(blank, (0,), module))
    found = dataclasses.replace(found, batch_idx=blank.batch_idx, advice=advice.suggestion(found.advice))
    return found if found.file else None
