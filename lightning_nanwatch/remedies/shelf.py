"""One run's snapshots: when to take one, which to keep, and in which order to try them."""

import statistics
from collections import deque
from dataclasses import dataclass

from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nanwatch.base import memory
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.numerics import sums
from lightning_nanwatch.numerics.baseline import Outliers
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state import snapshot
from lightning_nanwatch.state.changing_state import Survey
from lightning_nanwatch.state.inventory import Inventory
from lightning_nanwatch.state.record import Record
from lightning_nanwatch.state.snapshot import Snapshot
from lightning_nanwatch.state.soundness import Soundness

MOST_SNAPSHOTS = 3
SHORTEST_INTERVAL, LONGEST_INTERVAL = 20, 500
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


def interval_after(steps: int) -> int:
    """Until the next snapshot. It hangs on nothing but the count, so the same run always goes back to the same step.

    >>> [interval_after(steps) for steps in (0, 20, 40, 80, 320, 640, 10**6)]
    [20, 20, 40, 80, 320, 500, 500]
    """
    return min(max(steps, SHORTEST_INTERVAL), LONGEST_INTERVAL)


@dataclass(eq=False)
class Kept:
    snapshot: Snapshot
    norm: float
    in_doubt: bool
    was_restored: bool = False


class Shelf(Listener):
    def __init__(
        self,
        loop: Loop,
        inventory: Inventory,
        survey: Survey,
        soundness: Soundness,
        reporter: Reporter,
        every_n_steps: int | None,
        budget: float | None,
    ) -> None:
        """``budget`` is in bytes, for the whole node."""
        self._loop, self._ranks, self._inventory, self._survey = loop, loop.ranks, inventory, survey
        self._soundness, self._reporter, self._every_n_steps = soundness, reporter, every_n_steps
        for_node = SHARE_OF_FREE_MEMORY * memory.free_host_bytes() if budget is None else budget
        self._budget = for_node / loop.traits.ranks_on_node
        self._kept: list[Kept] = []
        self._steps, self._due_at, self._has_passed = 0, 0, True
        self._outliers, self._losses = Outliers(DOUBT_SIGMA, LONGEST_DOUBT), deque[float](maxlen=_RECENT)

    @property
    def in_doubt(self) -> bool:
        """Whether the loss is far above what it used to be."""
        return bool(self._losses) and self._outliers.is_far("loss", statistics.median(self._losses))

    def in_order_of_trial(self) -> list[Kept]:
        """Newest first, but what is in doubt or has been tried comes last, and of those the oldest first."""
        untried = [kept for kept in self._kept if not kept.in_doubt and not kept.was_restored]
        return untried[::-1] + [kept for kept in self._kept if kept not in untried]

    def before(self, step: int) -> Kept | None:
        """The newest from no later than this step. One that is in doubt, only if there is no other."""
        early = [kept for kept in self._kept if kept.snapshot.step <= step]
        return max(early, key=lambda kept: (not kept.in_doubt, kept.snapshot.step), default=None)

    def weights_before(self, step: int) -> dict[Tensor, Tensor] | None:
        kept = self.before(step)
        return kept.snapshot.weights() if kept else None

    def take_soon(self) -> None:
        self._due_at = self._steps

    def restore(self, kept: Kept) -> list[str]:
        """Returns what could not be put back, on any rank."""
        del self._kept[self._kept.index(kept) + 1 :]
        kept.was_restored = True
        self._losses.clear()
        return list(dict.fromkeys(name for left in self._ranks.gather(kept.snapshot.restore()) for name in left))

    def before_step(self, record: Record) -> None:
        """At the start of a step, the schedulers and any weight averaging have finished with the last."""
        if self._steps >= self._due_at and self._has_passed:
            self._due_at = self._steps + (self._every_n_steps or interval_after(self._steps))
            with self._inventory.standing_still():
                self._ranks.together(self._take)

    def before_update(self, update: Update) -> None:
        if update.loss is None or not update.finite or update.index:
            return
        self._losses.append(update.loss)
        if self._outliers.add({"loss": update.loss}) and self.in_doubt:
            # The median of a few losses lags, so the damage may be in a snapshot that was taken just now.
            for kept in self._kept[1:]:
                kept.in_doubt |= self._loop.step - kept.snapshot.step < _RECENT

    def after_step(self, record: Record, *, passed: bool) -> None:
        self._steps, self._has_passed = self._steps + 1, passed

    def training_ended(self) -> None:
        self._kept.clear()  # an exception's traceback would keep them alive

    def _take(self) -> None:
        size, frozen = snapshot.size_of(self._inventory), snapshot.shared_size_of(self._inventory)
        shared = self._kept[-1].snapshot.shared() if self._kept else {}
        once = sum(part.nbytes for each in shared.values() for part in each.parts) if self._kept else frozen
        room = min(MOST_SNAPSHOTS, *self._ranks.gather(max(int((self._budget - once) // max(size - once, 1)), 0)))
        if not room:
            self._kept.clear()
            self._reporter.say_once(
                "no room",
                f"NanWatch: a snapshot ({size / 1e9:.2g} GB a process) does not fit in {self._budget / 1e9:.2g} GB, so "
                "Rollback will use the last good checkpoint instead. Raise max_host_gb to change that.",
            )
            return
        if self._soundness.poison_in_run(for_going_on=True):
            return
        step = self._loop.step
        norm = sums.norm([each for each in self._inventory.parameters().values() if not is_lazy(each)], self._ranks)
        trusted = [kept for kept in self._kept if not kept.in_doubt and step - kept.snapshot.step < LONGEST_DOUBT]
        doubt = self.in_doubt or bool(trusted) and norm > DOUBT_GROWTH * trusted[-1].norm > 0
        if doubt and room == 1 and self._kept:
            return
        while len(self._kept) >= room:
            self._kept.remove(self._least_useful(step, doubt))
        counters = [*self._loop.schedulers, *filter(None, [self._loop.scaler])]
        taken = Snapshot(step, self._inventory, counters, self._survey.undo_point([], tensors=False), shared)
        self._ranks.meet()  # all ranks keep it, or none
        self._kept.append(Kept(taken, norm, doubt))

    def _least_useful(self, step: int, next_in_doubt: bool) -> Kept:
        """One in doubt goes first, so that the newest trusted one outlives any number of them."""
        kept = self._kept
        if doubted := [each for each in kept if each.in_doubt]:
            return doubted[0]
        if len(kept) == 1 or step - kept[1].snapshot.step >= REACH or next_in_doubt and len(kept) == 2:
            return kept[0]
        # The second is to become the oldest in its turn, once it is far enough from the first to be worth keeping.
        spaced = kept[1].snapshot.step - kept[0].snapshot.step >= REACH
        return kept[-1] if spaced and not next_in_doubt else kept[1]
