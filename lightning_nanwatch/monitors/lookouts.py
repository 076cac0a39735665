"""The listeners that come with any detector, for the faults that leave a step's loss and gradients finite."""

from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.remedy import Plan
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.monitors.silent_overflow import SilentOverflow
from lightning_nanwatch.monitors.spoiled_buffers import SpoiledBuffers

_REPORTED = Plan("reported", "reported only, since every number is finite; training goes on as it is")


def post_lookouts(guard: Guard) -> None:
    """Once the remedies have joined."""

    def respond(failure: Failure) -> None:
        remedies = [each for each in guard.crew.remedies if each.rung in ("precision", "repair")]
        applied = Decider(remedies, guard.loop.precision, guard.reporter).decide(failure, guard.loop.ranks) or _REPORTED
        guard.take_precaution(Plan(applied.outcome, applied.action, mends=applied.mends), failure.incident)

    if guard.crew.detects:
        # First, so that its mode lies under that of the repairs, and sees what they compute.
        guard.crew.add(SilentOverflow(guard.loop, guard.all_ranks, guard.reporter, respond), first=True)
        guard.crew.add(SpoiledBuffers(guard.loop, guard.reporter))
