"""The states that a run can go back to: snapshots in host memory, and its last good checkpoints."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch.nn.parameter import is_lazy

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.time_series import Outliers
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.finite_state import FiniteStateCheck
from lightning_nanwatch.state.host_copies import Staging
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.snapshot import Snapshot
from lightning_nanwatch.state.training_state import Inventory, keeping_lr_tensors

MOST_SNAPSHOTS = 3
DOUBT_SIGMA = 8.0
"""A snapshot is in doubt if the loss just before or after it is this far above the usual..."""
DOUBT_GROWTH = 4.0
"""...or if the weights' norm has grown by this factor since the last trusted one."""
LONGEST_DOUBT = 1000
"""After this many steps, what was in doubt is taken for the new normal."""
OLDEST_STAYS = 200
"""The oldest snapshot stays until another is this many steps old, for damage that nothing shows at first."""
_RECENT = 3


@dataclass(eq=False)
class StoredSnapshot:
    snapshot: Snapshot
    norm: float
    in_doubt: bool
    was_restored: bool = False


@dataclass
class SnapshotStore:
    """Which snapshots to keep, and in which order to try them."""

    inventory: Inventory
    tracker: MutableStateTracker
    finite_check: FiniteStateCheck
    ranks: Ranks
    budget: float
    """In bytes, for this rank."""

    def __post_init__(self) -> None:
        self._stored: list[StoredSnapshot] = []
        self._spare: list[Staging] = []
        self._outliers = Outliers(DOUBT_SIGMA, LONGEST_DOUBT)
        self._losses = deque[float](maxlen=_RECENT)

    @property
    def in_doubt(self) -> bool:
        """Whether the loss is far above what it used to be."""
        return bool(self._losses) and self._outliers.is_far("loss", statistics.median(self._losses))

    def saw_loss(self, loss: float, step: int) -> None:
        self._losses.append(loss)
        if self._outliers.add({"loss": loss}) and self.in_doubt:
            # The median of a few losses lags, so the damage may be in a snapshot that was taken just now.
            for stored in self._stored[1:]:
                stored.in_doubt |= step - stored.snapshot.step < _RECENT

    def in_order_of_trial(self) -> list[StoredSnapshot]:
        """Newest first, but what is in doubt or has been tried comes last, and of those the oldest first."""
        untried = [stored for stored in self._stored if not stored.in_doubt and not stored.was_restored]
        return untried[::-1] + [stored for stored in self._stored if stored not in untried]

    def before(self, step: int) -> StoredSnapshot | None:
        """The newest from no later than this step. One that is in doubt, only if there is no other."""
        early = [stored for stored in self._stored if stored.snapshot.step <= step]
        return max(early, key=lambda stored: (not stored.in_doubt, stored.snapshot.step), default=None)

    def capacity(self) -> tuple[int, int]:
        """How many snapshots fit on every rank, and the most bytes that any has to copy for one."""
        size, once = snapshot.size_of(self.inventory), snapshot.shared_size_of(self.inventory)
        if self._stored:
            once = sum(part.nbytes for copy in self._stored[-1].snapshot.shared().values() for part in copy.parts)
        own = max(int((self.budget - once) // max(size - once, 1)), 0)
        rooms, sizes = zip(*self.ranks.gather((own, size - once)), strict=True)
        return min(MOST_SNAPSHOTS, *rooms), max(sizes)

    def take(self, step: int, counters: Sequence[Any], room: int, *, overlaps: bool) -> Staging | None:
        """Returns what has to be joined before the update. The arguments are those of a ``Snapshot``."""
        if self.finite_check.non_finite_in_run(for_training=True):
            return None
        norm = norms.norm([param for param in self.inventory.parameters().values() if not is_lazy(param)], self.ranks)
        trusted = [other for other in self._stored if not other.in_doubt and step - other.snapshot.step < LONGEST_DOUBT]
        doubt = self.in_doubt or bool(trusted) and norm > DOUBT_GROWTH * trusted[-1].norm > 0
        if doubt and room == 1 and self._stored:
            return None
        shared = self._stored[-1].snapshot.shared() if self._stored else {}
        while len(self._stored) >= room:
            self._evict(self._least_useful(step, doubt))
        attributes, staging = self.tracker.undo_point([], tensors=False), self._staging(room)
        taken = Snapshot(step, self.inventory, counters, attributes, staging, shared, overlaps=overlaps)
        self.ranks.barrier()  # all ranks keep it, or none
        self._stored.append(StoredSnapshot(taken, norm, doubt))
        return staging

    def restore(self, stored: StoredSnapshot) -> list[str]:
        """Returns what could not be put back, on any rank. A snapshot that fails its check is not offered again."""
        try:
            left = self.ranks.union(self.ranks.all_ranks(stored.snapshot.restore))
            if differing := self.ranks.union(self.ranks.all_ranks(stored.snapshot.differences)):
                raise NoEffect(f"{listed(differing, most=3)} did not take the saved values")
            self.check_finite()
        except Exception:
            self._evict(stored)
            raise
        for later in self._stored[self._stored.index(stored) + 1 :]:
            self._evict(later)
        stored.was_restored = True
        self._losses.clear()
        return left

    def check_finite(self) -> None:
        """After any rollback."""
        if non_finite := self.finite_check.non_finite_in_training():
            raise NoEffect(f"{listed(non_finite, most=3)} stayed non-finite")

    def free(self) -> None:
        self._stored.clear()
        self._spare.clear()

    def _staging(self, room: int) -> Staging:
        """The memory for all snapshots is taken with the first, and passes from one that is evicted to the next."""
        devices = self.tracker.devices
        del self._spare[room - len(self._stored) :]
        while len(self._spare) + len(self._stored) < room:
            self._spare.append(Staging(pinned=any(device.type == "cuda" for device in devices)))
            size = snapshot.size_of(self.inventory) - snapshot.shared_size_of(self.inventory) if devices else 0
            self._spare[-1].reserve(size)
        self._spare[-1].reuse()
        return self._spare.pop()

    def _evict(self, stored: StoredSnapshot) -> None:
        self._stored.remove(stored)
        self._spare.append(stored.snapshot.staging)

    def _least_useful(self, step: int, next_in_doubt: bool) -> StoredSnapshot:
        """One in doubt goes first, so that the newest trusted one outlives any number of them."""
        kept = self._stored
        if doubted := [stored for stored in kept if stored.in_doubt]:
            return doubted[0]
        if len(kept) == 1 or step - kept[1].snapshot.step >= OLDEST_STAYS or next_in_doubt and len(kept) == 2:
            return kept[0]
        # The second is to become the oldest in its turn, once it is far enough from the first to be worth keeping.
        spaced = kept[1].snapshot.step - kept[0].snapshot.step >= OLDEST_STAYS
        return kept[-1] if spaced and not next_in_doubt else kept[1]


@dataclass
class RollbackBudget:
    """It outlives a run."""

    limit: int
    used: int = 0

    @property
    def is_used_up(self) -> bool:
        return self.used >= self.limit

    @property
    def used_up(self) -> str:
        return f"all {self.limit} rollbacks are used up (max_rollbacks)"

    @property
    def next(self) -> str:
        return f"{self.used + 1} of {self.limit}"


class RestorePoint(NamedTuple):
    name: str
    step: int
    restore: Callable[[], str | None]
    """It may return a remark, and raises ``NoEffect`` if it fails. The state is then not offered again."""
    snapshot: Snapshot | None = None


@dataclass
class RestorePoints:
    store: SnapshotStore
    last_good: Callable[[float], tuple[str, int] | None]
    """The newest good checkpoint from no later than a step, and its own step."""
    load: Callable[[str], list[str]]
    on_restored: Callable[[int], None]
    _failed_files: set[tuple[str, int]] = field(default_factory=set)

    def before(self, step: int) -> RestorePoint | None:
        """The newest from no later than this step."""
        stored = self.store.before(step)
        return self._snapshot(stored) if stored else self._checkpoint(step)

    def in_order_of_trial(self) -> Iterator[RestorePoint]:
        yield from map(self._snapshot, self.store.in_order_of_trial())
        while not self.store.in_order_of_trial() and (point := self._checkpoint(math.inf)):
            yield point

    def _snapshot(self, stored: StoredSnapshot) -> RestorePoint:
        name, step = f"step {stored.snapshot.step}", stored.snapshot.step
        return RestorePoint(name, step, partial(self._restore, name, step, self.store.restore, stored), stored.snapshot)

    def _checkpoint(self, by: float) -> RestorePoint | None:
        found = self.last_good(by)
        while found is not None and found in self._failed_files:
            found = self.last_good(found[1] - 1)
        return None if found is None else RestorePoint(*found, partial(self._restore, *found, self._load, found))

    def _restore(self, name: str, step: int, restore: Callable[[Any], list[str]], source: object) -> str | None:
        try:
            left = restore(source)
        except Exception as error:  # a file may be unreadable, and a hook of the user's may raise
            why = str(error) if isinstance(error, NoEffect) else errors.describe(error)
            raise NoEffect(f"going back to {name} failed: {why}") from error
        self.on_restored(step)
        return f"it could not restore {listed(left, most=3)}" if left else None

    def _load(self, checkpoint: tuple[str, int]) -> list[str]:
        def read() -> list[str]:
            ranks.barrier()
            with keeping_lr_tensors(self.store.inventory.optimizers()):
                return self.load(checkpoint[0])

        ranks = self.store.ranks
        self._failed_files.add(checkpoint)
        left = ranks.union(ranks.all_ranks(read))
        self.store.check_finite()
        self._failed_files.remove(checkpoint)
        return left
