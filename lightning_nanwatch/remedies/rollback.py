"""Go back to a state known to be good, when the present one is non-finite or skipping gets nowhere."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.base import errors
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.spoiled_weights import WeightAudit
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.incident import listed
from lightning_nanwatch.remedies.shelf import SnapshotStore, StoredSnapshot
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import Loop


@dataclass
class Rollbacks:
    """What outlives a run."""

    count: int = 0


class GoBack(Remedy):
    rung = "rollback"

    def __init__(
        self,
        loop: Loop,
        audit: WeightAudit,
        shelf: SnapshotStore,
        rollbacks: Rollbacks,
        most: int,
        went_back_to: Callable[[int], None],
    ) -> None:
        self._loop, self._audit, self._shelf, self._rollbacks, self._most = loop, audit, shelf, rollbacks, most
        self._went_back_to = went_back_to
        self._failed_files: set[tuple[str, int]] = set()

    @property
    def is_used_up(self) -> bool:
        return self._rollbacks.count >= self._most

    @property
    def used_up(self) -> str:
        return f"all {self._most} rollbacks are used up (max_rollbacks)"

    @property
    def next_count(self) -> str:
        return f"{self._rollbacks.count + 1} of {self._most}"

    def to_before(self, step: int) -> tuple[str, int, Callable[[], str | None]] | None:
        """The newest state from no later than this step: its name, its step, and what restores it."""
        if kept := self._shelf.before(step):
            return f"step {kept.snapshot.step}", kept.snapshot.step, functools.partial(self._restore, kept)
        if found := self._last_good(step):
            return *found, functools.partial(self._load, *found)
        return None

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        if failure.onset is not None:  # every state that is left comes from after it
            return
        stuck = otherwise.gives_up if otherwise else failure.is_dropped or failure.is_damaged
        spoiled = failure.is_damaged or self._audit.spoiled_since_start or failure.incident.phase == "optimizer"
        if failure.is_evaluation or not stuck and not spoiled:
            return
        why = [otherwise.action] if otherwise and stuck else []
        if not self.is_used_up:
            for target, change, restore in self._ways_back(failure):
                count = self.next_count
                action = "; ".join([*why, f"rolled back to {target} ({count}); training goes on with the next batch"])
                yield Plan("rolled_back", action, change, adopt=restore, mends=True)
            left = otherwise or Plan("reported", "nothing was skipped", gives_up=stuck)
            yield Pass(left.adding("no snapshot or checkpoint would help"))
        elif not stuck:
            yield Pass(otherwise or Plan("reported", "no rollback is left; training goes on"))
        else:
            action = "; ".join([*why, self.used_up])
            # It goes back once more, so that the last checkpoint holds a good state.
            for _, change, restore in self._ways_back(failure) if spoiled or self._shelf.in_doubt else ():
                yield Plan("skipped", action, change, adopt=restore, gives_up=True)
            yield Pass(Plan("skipped", action, gives_up=True))

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if plan is not None and plan.outcome == "rolled_back" and failure.onset is None:
            self._rollbacks.count += 1

    def _ways_back(self, failure: Failure) -> Iterator[tuple[str, Change | None, Callable[[], str | None]]]:
        """Each with what a replay has to confirm, where one can tell."""
        is_spoiled = self._audit.spoiled_since_start
        if (failure.is_data_fault or failure.incident.phase == "input") and not is_spoiled and not failure.is_damaged:
            return
        if failure.incident.tensor in self._audit.poisoned_at_start:
            return  # every earlier state holds it too
        is_in_the_pass = failure.is_dropped and failure.incident.phase in ("forward", "backward")
        can_tell = is_in_the_pass and failure.replay and not is_spoiled and not self._loop.traits.shards_the_model
        for kept in self._shelf.in_order_of_trial():
            change = Change(weights=kept.snapshot.weights()) if can_tell else None
            yield f"step {kept.snapshot.step}", change, functools.partial(self._restore, kept)
        # A state that fails its check is not offered again.
        while not self._shelf.in_order_of_trial() and (found := self._last_good()):
            yield found[0], None, functools.partial(self._load, *found)

    def _last_good(self, by: float = math.inf) -> tuple[str, int] | None:
        found = self._loop.last_good(by)
        while found in self._failed_files and found is not None:
            found = self._loop.last_good(found[1] - 1)
        return found

    def _restore(self, kept: StoredSnapshot) -> str | None:
        with _checked(f"step {kept.snapshot.step}"):
            left = self._shelf.restore(kept)
        self._went_back_to(kept.snapshot.step)
        return _remark(left)

    def _load(self, path: str, step: int) -> str | None:
        ranks = self._loop.ranks
        self._failed_files.add((path, step))
        with _checked(path):
            left = ranks.union(ranks.all_ranks(self._read, path))
            self._shelf.check_finite()
        self._failed_files.remove((path, step))
        self._went_back_to(step)
        return _remark(left)

    def _read(self, path: str) -> list[str]:
        self._loop.ranks.barrier()
        held = [[group.get("lr") for group in optimizer.param_groups] for optimizer in self._loop.optimizers]
        left = self._loop.load(path)
        for optimizer, rates in zip(self._loop.optimizers, held, strict=True):
            for group, rate in zip(optimizer.param_groups, rates, strict=False):
                if isinstance(rate, Tensor):  # load_state_dict has put another in its place
                    rate.detach().fill_(float(group["lr"]))
                    group["lr"] = rate
        return left


@contextlib.contextmanager
def _checked(target: str) -> Iterator[None]:
    """A file may be unreadable, and a hook of the user's may raise."""
    try:
        yield
    except Exception as error:
        why = str(error) if isinstance(error, errors.NoEffect) else errors.describe(error)
        raise errors.NoEffect(f"going back to {target} failed: {why}") from error


def _remark(left: list[str]) -> str | None:
    return f"it could not restore {listed(left, most=3)}" if left else None
