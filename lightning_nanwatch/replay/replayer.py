"""Whether a recorded step may be run again, and the ``Replay`` that runs it."""

import contextlib
import functools
import os
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import errors, signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import OutOfStep, Ranks
from lightning_nanwatch.diagnosis.other_faults import is_left_with_another_fault
from lightning_nanwatch.diagnosis.overflow_to_zero import OverflowProbe
from lightning_nanwatch.diagnosis.replay_protocol import Observer, Outcome, SymptomKind
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.diagnosis.stable_ops.mode import RepairMode, Trial
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair, superseded
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay import confinement, upcast
from lightning_nanwatch.replay.budget import ReplayBudget
from lightning_nanwatch.replay.change import NO_CHANGE, Change
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.lockstep import PeerLeft
from lightning_nanwatch.replay.loop import HOOKS, Loop
from lightning_nanwatch.replay.replay_pass import Found, OnUpdate, ReplayPass
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

T = TypeVar("T")
_OWN_FOLDERS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep


class Unrepeatable:
    """The hooks that a replay has shown to have side effects or to differ. They are not replayed again."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._reasons: dict[str, str] = {}

    def why(self, stage: str) -> str | None:
        return self._reasons.get(HOOKS[stage])

    def add(self, stage: str, what_it_does: str) -> None:
        if self.why(stage) is None:
            reason = self._reasons[HOOKS[stage]] = f"the step {what_it_does}, so it is not run again"
            self._say(f"{HOOKS[stage]}: {reason}. Its faults are looked for in the batch and the weights alone.")


@dataclass(eq=False)
class Replayer:
    loop: Loop
    tracker: MutableStateTracker
    unrepeatable: Unrepeatable | None
    """Without it the replays are not confined."""
    repairs: Sequence[Repair]
    """They are in force in every replay."""
    is_allowed: bool
    ranks: Ranks
    budget: ReplayBudget = field(default_factory=ReplayBudget)

    def obstacle_here(self, batches: Sequence[RecordedBatch]) -> str | None:
        """Why this rank cannot run these batches again."""
        traits = self.loop.traits
        if not self.is_allowed:
            return "replay=False forbids running the step again"
        if self.unrepeatable and (why := self.unrepeatable.why(batches[0].position.stage) or confinement.obstacle()):
            return why
        if traits.shards_the_model and (traits.keeps_update or batches[0].position.stage != "train"):
            return "a sharded model is replayed only in training, and not under ZeRO stage 3"
        if not all(recorded.copy.is_intact() for recorded in batches):
            return "the step has changed a part of its batch that was too large to copy"
        return next((recorded.obstacle for recorded in batches if recorded.obstacle), None)

    def obstacle(self, batches: Sequence[RecordedBatch]) -> str | None:
        """Ranks replay together or not at all."""
        return self.ranks.first(self.obstacle_here(batches))

    def of(self, batches: Sequence[RecordedBatch], weights: Mapping[Tensor, Tensor] | None = None) -> "Replay":
        """``weights`` are those that the step saw, if they have moved since."""
        return Replay(
            self.loop,
            self.tracker,
            self.ranks,
            batches,
            weights or {},
            tuple(self.repairs),
            self.unrepeatable,
            budget=self.budget,
        )


@dataclass(frozen=True)
class Replay:
    """It runs the user's step and backward hooks. No callback runs, no optimizer steps, no loss is scaled."""

    loop: Loop
    tracker: MutableStateTracker
    ranks: Ranks
    batches: Sequence[RecordedBatch]
    weights: Mapping[Tensor, Tensor]
    repairs: tuple[Repair, ...] = ()
    """Those that were in force when the step ran."""
    unrepeatable: Unrepeatable | None = None
    suspicion: OverflowProbe | None = None
    """The calls at which an infinity ends as a zero, in a step that is finite."""
    written: set[str] = field(default_factory=set)
    """The parameters that the step has been seen to write, in any run so far."""
    unrecorded: set[str] = field(default_factory=set)
    """Likewise the arrays and the objects outside the model that it changes, and of which ``batches`` have no copy."""
    budget: ReplayBudget = field(default_factory=ReplayBudget)

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks.size > 1 else 0

    def gather(self, item: T) -> list[T]:
        return self.ranks.gather(item)

    @property
    def module(self) -> nn.Module:
        return self.loop.module

    @property
    def half_modules(self) -> tuple[str, ...]:
        return self.loop.precision.half_modules()

    @property
    def batch_indices(self) -> tuple[int, ...]:
        return tuple(recorded.position.batch_idx for recorded in self.batches)

    @property
    def wider_dtypes(self) -> tuple[torch.dtype, ...]:
        precision = self.loop.precision
        return upcast.wider_than((self._own_setting or precision.setting).dtype) if precision.can_widen else ()

    @property
    def _own_setting(self) -> PrecisionSetting | None:
        return None if self.batches[0].position.stage == "train" else self.loop.precision.evaluation

    def sandbox(self) -> Sandbox:
        if self.unrepeatable is not None:
            signals.hold()
        return Sandbox(self.loop, self.tracker)

    def mark_unrepeatable(self, how: str) -> None:
        """On all of its ranks. Compiled code and repairs are not run in a replay as they are in the step."""
        if self.unrepeatable is not None and not (self.unrecorded or self.repairs or self.loop.traits.is_compiled):
            self.unrepeatable.add(self.batches[0].position.stage, f"did not repeat itself in a replay ({how})")

    def why_no_cure(self, culprit: Incident, change: Change) -> str | None:
        """``None`` if the change removes the culprit. Any other fault is diagnosed when a step next meets it."""
        outcome, may_move = self.run(change=change), bool(change.setting or change.weights)
        if outcome.finite or is_left_with_another_fault(self, culprit, may_move=may_move, change=change):
            return None
        return str(outcome.error or outcome.symptom)

    def run(
        self,
        *,
        looking_for: SymptomKind | None = None,
        observer: Observer | None = None,
        dtype: torch.dtype | None = None,
        modules: tuple[str, ...] = (),
        edit_batch: Callable[[int, Any], None] | None = None,
        change: Change = NO_CHANGE,
        repairs: tuple[Repair, ...] = (),
        trial: Trial | None = None,
        on_update: OnUpdate | None = None,
    ) -> Outcome:
        if dtype or repairs:
            change = Change(PrecisionSetting(dtype) if dtype else None, repairs=repairs)
        elif modules:
            change = Change((self._own_setting or self.loop.precision.setting).with_modules(modules))
        sandbox, first = self.sandbox(), self.batches[0]
        self.budget.spend()
        if self.unrepeatable and (why := self.ranks.first(self.unrepeatable.why(first.position.stage))):
            return Outcome(error=why, is_refused=True)
        confined = Confinement(self.tracker.modules.values(), stops=self.loop.traits.can_leave_a_pass)
        error = None
        arrays: list[str] = []
        setting = change.setting or self._own_setting
        replay_pass = ReplayPass(
            self.loop, self.tracker, self.ranks, sandbox.journal, looking_for, observer, change, setting, on_update
        )
        lockstep = replay_pass.lockstep
        if self.suspicion is not None:
            replay_pass.suspect(self.suspicion)
        if in_force := superseded(self.repairs, change.repairs):
            replay_pass.modes.append(functools.partial(RepairMode, in_force, trial))
        with torch.inference_mode(first.inference_mode), torch.set_grad_enabled(first.grad_enabled):
            with sandbox.entered(first.undo_point, {**self.weights, **change.weights}) as patches:
                is_whole = False
                try:
                    with self._confined(confined, replay_pass, patches):
                        run_as_step(replay_pass.play, patches, self.batches, edit_batch)
                    is_whole = True
                except (Found, PeerLeft, Refused):
                    pass
                except (Exception, SystemExit) as raised:
                    error, arrays = _described(raised), _arrays_behind(raised, first.undo_point.uncopied_arrays)
                finally:
                    can_go_on = is_whole or not self.loop.traits.shards_the_model or self.loop.recover()
                if not can_go_on and (error or self.ranks.size > 1):
                    raise OutOfStep(f"a replay left the sharded model in mid-pass: {error or lockstep.stop_reason}")
                lockstep.leave()
        dtypes = frozenset(sandbox.journal.dtypes)
        own = Outcome(replay_pass.symptom, error, (), sandbox.written, dtypes, replay_pass.bad_names)
        self.tracker.learn_arrays(arrays)
        unrecorded = self.tracker.learn_outside(filterfalse(first.undo_point.covers, confined.changed)).union(arrays)
        gathered = self.ranks.gather(
            (own, lockstep.stop_reason, (replay_pass.norm, replay_pass.buffer_norm), confined.reason, unrecorded)
        )
        outcomes, stop_reasons, norms, side_effects, unrecorded_anywhere = zip(*gathered, strict=True)
        self.written.update(*(outcome.written for outcome in outcomes))
        self.unrecorded.update(*unrecorded_anywhere)
        if self.unrepeatable and (reason := next(filter(None, side_effects), None)):
            self.unrepeatable.add(first.position.stage, reason)
            return Outcome(error=self.unrepeatable.why(first.position.stage), is_refused=True)
        return Outcome(
            next(filter(None, (outcome.symptom for outcome in outcomes)), None),
            next(filter(None, (*(outcome.error for outcome in outcomes), *stop_reasons)), None),
            tuple(replay_pass.losses),
            frozenset().union(*(outcome.written for outcome in outcomes)),
            frozenset().union(*(outcome.dtypes for outcome in outcomes)),
            frozenset().union(*(outcome.non_finite for outcome in outcomes)),
            norm=max(norm for norm, _ in norms),
            buffer_norm=max(norm for _, norm in norms),
            raised_here=error is not None,
            needs_peers=self.ranks.size == 1 and lockstep.stop_reason is not None,
            norms=replay_pass.norms or {},
        )

    def _confined(
        self, confined: Confinement, replay_pass: ReplayPass, patches: Patches
    ) -> contextlib.AbstractContextManager[None]:
        if self.unrepeatable is None:
            return contextlib.nullcontext()
        if outside := self.batches[0].outside:
            patches.callback(outside.retake().restore)
            outside.restore()
        patches.enter_context(self.batches[0].undo_point.uncopied_arrays_read_only())
        replay_pass.before_each_batch = confined.close_iterators
        return confined.entered()


def _arrays_behind(error: BaseException, read_only: Collection[str]) -> list[str]:
    """Those that the step has tried to write to: the ones that its code names, or else any."""
    if not isinstance(error, ValueError) or "read-only" not in str(error):
        return []
    named = {name for frame, _ in traceback.walk_tb(error.__traceback__) for name in frame.f_code.co_names}
    return [name for name in read_only if name.rpartition(".")[2] in named] or list(read_only)


def _described(error: BaseException) -> str:
    """One line, equal for two replays that raise the same error. The message's later lines often print tensors."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(_OWN_FOLDERS)]
    place = f" at {outside[-1].filename}:{outside[-1].lineno}" if outside else ""
    return errors.describe(error, place)
