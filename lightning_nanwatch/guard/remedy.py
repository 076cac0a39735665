"""What a remedy is: it looks at a failure and proposes plans, and does nothing itself."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch, RecordedBatch


@dataclass(frozen=True)
class Plan:
    outcome: str
    action: str
    change: Change | None = None
    """It is tried in a replay, if there can be one. The plan is passed over unless the step is finite with it."""
    is_proven: bool = False
    """Whether that has been done already."""
    adopt: Callable[[], str | None] | None = None
    """Called once the plan is chosen, for what the change does not cover. It may return a remark.

    It checks its own effect, and raises ``NoEffect`` on all ranks if there is none. The next plan then has its turn.
    """
    retries: bool = False
    """Whether the step is taken again, under the change."""
    mends: bool = False
    """Whether it removes the cause, so that earlier failures no longer count."""
    tolerates: str = ""
    """If later steps with the same symptoms do no harm, and are to be applied: what to say of them."""
    gives_up: bool = False
    may_go_on: str = ""
    """For a plan that ``gives_up`` only to call on the other remedies: what to say if none has anything to offer."""

    def adding(self, remark: str | None) -> "Plan":
        return dataclasses.replace(self, action=f"{self.action}; {remark}") if remark else self


@dataclass(frozen=True)
class Pass:
    """A remedy that has nothing to offer can still have something to say about the plan that is left."""

    otherwise: Plan


@dataclass(frozen=True)
class Objection:
    what: str
    cause: str
    kind: str = "spike"


class Remedy(Listener):
    """Override what you need."""

    rung: str | None = None
    """Its place in ``decide.LADDER``. Without one it only takes precautions, and is not asked about failures."""
    holds_schedulers = filters_validation = False

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        """The best first. ``otherwise`` is the skipper's plan, and ``refusals`` grows by why each was passed over."""
        return iter(())

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        """The plan that was chosen, whoever proposed it."""

    def screened(self, place: BatchPosition, portion: MicroBatch) -> MicroBatch:
        """What is to run in place of a training batch. Each rank answers alone."""
        return portion

    def objects_to(self, update: Update) -> Objection | None:
        """A reason to drop an update whose loss and gradients are finite."""
        return None

    def tolerates_bad_loss(self) -> bool:
        """Whether an update goes on if its loss alone is non-finite."""
        return False

    def mend(self, record: RecordedBatch, error: Exception) -> Plan | None:
        """If the exception is this remedy's own doing, what lets the batch start again."""
        return None
