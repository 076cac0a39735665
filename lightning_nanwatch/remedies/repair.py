"""Use a stable form at a line for the rest of the run, once its culprit recurs and a replay has proven the form."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.diagnosis.diagnose import prove
from lightning_nanwatch.diagnosis.stable_ops import table
from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair, patch_of, superseded
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.remedies.repair_reach import Reach
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

STRIKES = 3
WINDOW = 100
MOST_REPAIRS = 32
_MOST_REFUTED = 3
"""How many proofs may fail at one line within ``WINDOW`` steps."""
_WHOLE_BATCHES = (
    "a repaired line may have been reached by a new way, which a replay would cover and this step did not; "
    "the repairs cover whole batches from now on"
)
_STAYS_COMPILED = (
    "a stable form is known, but the line is in compiled code, which a repair would have to run uncompiled; "
    "that is done only if skipping gets nowhere"
)


class StableForms(Remedy):
    rung = "repair"

    def __init__(self, repairs: list[Repair], reach: Reach, investigator: Diagnoser, reporter: Reporter) -> None:
        """``repairs`` are those in force. The list outlives the run, and is changed in place."""
        self._repairs, self._reach, self._investigator, self._reporter = repairs, reach, investigator, reporter
        self._strikes: deque[tuple[int, object]] = deque(maxlen=4 * WINDOW)
        self._refuted: deque[tuple[int, object]] = deque(maxlen=WINDOW)
        reach.start_afresh(repairs)

    def idle_for(self, number: int) -> float:
        return 0 if self._repairs else float("inf")

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        if not self._repairs:
            return
        if any(each.is_compiled for each in self._repairs):
            patches.enter_context(shared("uncompiled", _uncompiled()))
        mode = RepairMode(self._repairs, on_error=functools.partial(self._reporter.failed, "a repair"))
        if record.place.stage == "train":
            self._reach.enter(mode, patches)
        else:
            patches.enter_context(mode)

    def after_backward(self) -> None:
        if self._repairs:
            self._reach.after_backward()

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        if self._repairs and passed:
            self._reach.step_passed()

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        if failure.incident.kind == "not_reproduced" and not failure.is_evaluation and self._is_narrowed(failure):
            yield Plan("repaired", _WHOLE_BATCHES, adopt=self._reach.forbid, retries=failure.may_retry, mends=True)
        candidates = self._investigator.candidates(failure.incident)
        if not candidates or failure.replay is None or failure.is_evaluation or failure.is_damaged:
            return
        # One line serves all the layers of a class, and so the strikes of all count together.
        line, is_last_resort = candidates[0].spots[0], otherwise is None or otherwise.gives_up
        recurs = self._lately(self._strikes, line) + 1 >= STRIKES
        if not is_last_resort and (not recurs or self._lately(self._refuted, line) >= _MOST_REFUTED):
            return
        if otherwise is not None and not is_last_resort and candidates[0].is_compiled:
            yield Pass(otherwise.adding(_STAYS_COMPILED))
            return
        proven = prove(failure.replay, candidates, failure.incident)
        if not proven:
            self._refuted.append((self._investigator.clock, line))
        elif len(superseded(self._repairs, proven)) <= MOST_REPAIRS:
            adopt, action = functools.partial(self._adopt, proven), _action(failure, proven)
            yield Plan("repaired", action, Change(repairs=proven), True, adopt, retries=failure.may_retry, mends=True)
        elif otherwise is not None:
            yield Pass(otherwise.adding(f"no more than {MOST_REPAIRS} lines are repaired"))

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        candidates = self._investigator.candidates(failure.incident)
        if candidates and not failure.is_evaluation:
            self._strikes.append((self._investigator.clock, candidates[0].spots[0]))

    def _is_narrowed(self, failure: Failure) -> bool:
        """A replay has the repairs everywhere, and so would not fail where they were wrongly left out."""
        return bool(self._repairs) and failure.replay is not None and failure.replay.ranks.any(self._reach.is_narrowed)

    def _lately(self, events: deque[tuple[int, object]], line: object) -> int:
        """In how many recent steps before this one."""
        now = self._investigator.clock
        return len({step for step, each in events if each == line and 0 < now - step < WINDOW})

    def _adopt(self, proven: Sequence[Repair]) -> None:
        self._repairs[:] = superseded(self._repairs, proven)
        self._reach.start_afresh(self._repairs)


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """``set_stance`` takes effect when it is made, not when it is entered."""
    with torch.compiler.set_stance("force_eager"):
        yield


def _action(failure: Failure, proven: Sequence[Repair]) -> str:
    parts = [f"{proven[0].spots[0]} is repaired for the rest of the run: {table.describe_repairs(proven)}"]
    if failure.is_dropped:
        parts.append("This step was taken again" if failure.may_retry else f"This {failure.skipped}")
    if any(each.is_compiled for each in proven):
        parts.append("The line is in compiled code, so steps run uncompiled from now on")
    patch = patch_of(proven)
    parts.append(f"No file was changed; the edit to make is: {quoted(patch)}" if patch else "No file was changed")
    return ". ".join(parts)
