"""One run's snapshots: when to take one, which to keep, and in which order to try them."""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.base import memory
from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.guard.policy import FIRST_STEPS
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.time_series import Outliers
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.finite_state import FiniteStateCheck
from lightning_nanwatch.state.host_copies import Staging
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.snapshot import Snapshot
from lightning_nanwatch.state.training_state import Inventory

MOST_SNAPSHOTS = 3
SHORTEST_INTERVAL, LONGEST_INTERVAL = 20, 500
SHARE_OF_TIME, BYTES_A_SECOND, SECONDS_A_BATCH = 0.005, 20e9, 0.05
"""Snapshots may take this share of a run, at the speed of PCIe 4 and with a batch that is fast for a large model."""
SHARE_OF_FREE_MEMORY = 0.2
DOUBT_SIGMA = 8.0
"""A snapshot is in doubt if the loss just before or after it is this far above the usual..."""
DOUBT_GROWTH = 4.0
"""...or if the weights' norm has grown by this factor since the last trusted one."""
LONGEST_DOUBT = 1000
"""After this many steps, what was in doubt is taken for the new normal."""
REACH = 200
"""The oldest snapshot stays until another is this many steps old, for damage that nothing shows at first."""
_RECENT = 3


def interval_after(steps: int, size: float = 0, accumulation: int = 1) -> int:
    """Until the next snapshot, of ``size`` bytes. No clock is read, so the same run always goes back to the same step.

    >>> [interval_after(steps) for steps in (0, 20, 40, 80, 320, 640, 10**6)]
    [20, 20, 40, 80, 320, 500, 500]
    >>> interval_after(0, 13e9), interval_after(0, 13e9, accumulation=8)
    (2600, 325)
    """
    affordable = size / BYTES_A_SECOND / SHARE_OF_TIME / (SECONDS_A_BATCH * accumulation)
    return max(min(max(steps, SHORTEST_INTERVAL), LONGEST_INTERVAL), math.ceil(affordable))


@dataclass(eq=False)
class StoredSnapshot:
    snapshot: Snapshot
    norm: float
    in_doubt: bool
    was_restored: bool = False


class SnapshotStore(Listener):
    def __init__(
        self,
        loop: Loop,
        inventory: Inventory,
        survey: MutableStateTracker,
        soundness: FiniteStateCheck,
        reporter: Reporter,
        every_n_steps: int | None,
        budget: float | None,
        writes_early: Callable[[], bool],
    ) -> None:
        """``budget`` is in bytes, for the whole node. ``writes_early``: does a step move weights before its update?"""
        self._loop, self._ranks, self._inventory, self._survey = loop, loop.ranks, inventory, survey
        self._soundness, self._reporter, self._every_n_steps = soundness, reporter, every_n_steps
        for_node = SHARE_OF_FREE_MEMORY * memory.free_host_bytes() if budget is None else budget
        self._budget = for_node / loop.traits.ranks_on_node
        self._kept: list[StoredSnapshot] = []
        self._spare: list[Staging] = []
        self._writes_early = writes_early
        self._due_at, self._has_passed = 0, True
        self._copying: Staging | None = None
        self._outliers, self._losses = Outliers(DOUBT_SIGMA, LONGEST_DOUBT), deque[float](maxlen=_RECENT)

    @property
    def in_doubt(self) -> bool:
        """Whether the loss is far above what it used to be."""
        return bool(self._losses) and self._outliers.is_far("loss", statistics.median(self._losses))

    def in_order_of_trial(self) -> list[StoredSnapshot]:
        """Newest first, but what is in doubt or has been tried comes last, and of those the oldest first."""
        untried = [kept for kept in self._kept if not kept.in_doubt and not kept.was_restored]
        return untried[::-1] + [kept for kept in self._kept if kept not in untried]

    def before(self, step: int) -> StoredSnapshot | None:
        """The newest from no later than this step. One that is in doubt, only if there is no other."""
        early = [kept for kept in self._kept if kept.snapshot.step <= step]
        return max(early, key=lambda kept: (not kept.in_doubt, kept.snapshot.step), default=None)

    def weights_before(self, step: int) -> dict[Tensor, Tensor] | None:
        kept = self.before(step)
        return kept.snapshot.weights() if kept else None

    def take_soon(self) -> None:
        self._due_at = 0

    def restore(self, kept: StoredSnapshot) -> list[str]:
        """Returns what could not be put back, on any rank. A snapshot that fails its check is not offered again."""
        try:
            left, differing = self._ranks.all_ranks(self._restore, kept.snapshot)
            if differing:
                raise NoEffect(f"{listed(differing, most=3)} did not take the saved values")
            self.check_finite()
        except Exception:
            self._evict(kept)
            raise
        for later in self._kept[self._kept.index(kept) + 1 :]:
            self._evict(later)
        kept.was_restored = True
        self._losses.clear()
        return left

    def check_finite(self) -> None:
        """After any rollback."""
        if poison := self._soundness.poison_in_training():
            raise NoEffect(f"{listed(poison, most=3)} stayed non-finite")

    def _restore(self, saved: Snapshot) -> tuple[list[str], list[str]]:
        left = saved.restore()
        return self._ranks.union(left), self._ranks.union(saved.differences())

    def idle_for(self, number: int) -> float:
        return self._due_at - number if self._has_passed and self._copying is None else 0

    def before_step(self, record: RecordedBatch) -> None:
        """At the start of a step, the schedulers and any weight averaging have finished with the last."""
        if record.number >= self._due_at and self._has_passed:
            self._due_at = record.number + (self._every_n_steps or interval_after(record.number))  # also if it fails
            with self._inventory.standing_still():
                self._ranks.all_ranks(self._take, record.number)

    def after_backward(self) -> None:
        """From here on a hook may write to the weights, and the update will."""
        if self._copying is not None:
            self._copying.join()
            self._copying = None

    def before_update(self, update: Update) -> None:
        self.after_backward()

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        self.after_backward()
        self._has_passed = passed

    def saw_loss(self, loss: float) -> None:
        self._losses.append(loss)
        if self._outliers.add({"loss": loss}) and self.in_doubt:
            # The median of a few losses lags, so the damage may be in a snapshot that was taken just now.
            for kept in self._kept[1:]:
                kept.in_doubt |= self._loop.step - kept.snapshot.step < _RECENT

    def training_ended(self) -> None:
        self._free()  # an exception's traceback would keep them alive

    def _take(self, number: int) -> None:
        size, frozen = snapshot.size_of(self._inventory), snapshot.shared_size_of(self._inventory)
        shared = self._kept[-1].snapshot.shared() if self._kept else {}
        once = sum(part.nbytes for each in shared.values() for part in each.parts) if self._kept else frozen
        own_room = max(int((self._budget - once) // max(size - once, 1)), 0)
        rooms, sizes = zip(*self._ranks.gather((own_room, size - once)), strict=True)
        room = min(MOST_SNAPSHOTS, *rooms)
        self._due_at = number + (self._every_n_steps or interval_after(number, max(sizes), self._loop.accumulation))
        if not room:
            self._free()
            self._reporter.say_once(
                "no room",
                f"NanWatch: a snapshot ({size / 1e9:.2g} GB a process) does not fit in {self._budget / 1e9:.2g} GB, so "
                "Rollback will use the last good checkpoint instead. Raise max_host_gb to change that.",
            )
            return
        if self._soundness.poison_in_run(for_going_on=True):
            return
        step = self._loop.step
        norm = norms.norm([each for each in self._inventory.parameters().values() if not is_lazy(each)], self._ranks)
        trusted = [kept for kept in self._kept if not kept.in_doubt and step - kept.snapshot.step < LONGEST_DOUBT]
        doubt = self.in_doubt or bool(trusted) and norm > DOUBT_GROWTH * trusted[-1].norm > 0
        if doubt and room == 1 and self._kept:
            return
        while len(self._kept) >= room:
            self._evict(self._least_useful(step, doubt))
        counters = [*self._loop.schedulers, *filter(None, [self._loop.scaler])]
        attributes, staging = self._survey.undo_point([], tensors=False), self._staging(room, size - frozen)
        # Whether a step writes to its weights is learnt from the first few.
        overlaps = number >= FIRST_STEPS and not self._writes_early()
        self._copying = staging
        taken = Snapshot(step, self._inventory, counters, attributes, staging, shared, overlaps=overlaps)
        self._ranks.barrier()  # all ranks keep it, or none
        self._kept.append(StoredSnapshot(taken, norm, doubt))

    def _staging(self, room: int, size: int) -> Staging:
        """The memory for all snapshots is taken with the first, and passes from one that is evicted to the next."""
        pinned = any(device.type == "cuda" for device in self._survey.devices)
        del self._spare[room - len(self._kept) :]
        while len(self._spare) + len(self._kept) < room:
            self._spare.append(Staging(pinned=pinned))
            self._spare[-1].reserve(size if self._survey.devices else 0)
        self._spare[-1].reuse()
        return self._spare.pop()

    def _evict(self, kept: StoredSnapshot) -> None:
        self._kept.remove(kept)
        self._spare.append(kept.snapshot.staging)

    def _free(self) -> None:
        self._kept.clear()
        self._spare.clear()

    def _least_useful(self, step: int, next_in_doubt: bool) -> StoredSnapshot:
        """One in doubt goes first, so that the newest trusted one outlives any number of them."""
        kept = self._kept
        if doubted := [each for each in kept if each.in_doubt]:
            return doubted[0]
        if len(kept) == 1 or step - kept[1].snapshot.step >= REACH or next_in_doubt and len(kept) == 2:
            return kept[0]
        # The second is to become the oldest in its turn, once it is far enough from the first to be worth keeping.
        spaced = kept[1].snapshot.step - kept[0].snapshot.step >= REACH
        return kept[-1] if spaced and not next_in_doubt else kept[1]


class ShelfUpdates(Listener):
    """Tells the shelf of each loss, and of a new optimizer or parameter group, also while no snapshot is due."""

    def __init__(self, shelf: SnapshotStore, wake: Callable[[], None]) -> None:
        self._shelf, self._wake = shelf, wake
        self._layouts: dict[int, tuple[Optimizer, int]] = {}
        self._next_extra = 0

    def after_update(self, update: Update) -> None:
        if update.loss is not None and not update.index:
            self._shelf.saw_loss(update.loss)
        layout = update.optimizer, len(update.optimizer.param_groups)
        is_changed = update.index in self._layouts and self._layouts[update.index] != layout
        self._layouts[update.index] = layout
        if is_changed and update.place.step >= self._next_extra:  # no snapshot has the new state, or new weights
            self._next_extra = update.place.step + SHORTEST_INTERVAL
            self._shelf.take_soon()
            self._wake()
