"""Whether a recorded step may be run again, and the ``Replay`` that runs it."""

import functools
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.ranks import OutOfStep, Ranks
from lightning_nanwatch.diagnosis.forms.mode import Repairing
from lightning_nanwatch.diagnosis.forms.repair import Repair, superseded
from lightning_nanwatch.diagnosis.forms.trial import Trial
from lightning_nanwatch.diagnosis.protocols import Observer, Outcome, SymptomKind
from lightning_nanwatch.diagnosis.sites import outermost
from lightning_nanwatch.diagnosis.vanishing import Suspicion
from lightning_nanwatch.replay import widening
from lightning_nanwatch.replay.changes import NO_CHANGE, Change
from lightning_nanwatch.replay.lockstep import PeerLeft
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.sandbox import Sandbox
from lightning_nanwatch.replay.take import Found, OnUpdate, Take
from lightning_nanwatch.replay.widening import Setting
from lightning_nanwatch.state.changing_state import Survey
from lightning_nanwatch.state.record import Record

T = TypeVar("T")
_OWN_FOLDERS = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep


class Replayer:
    def __init__(self, loop: Loop, survey: Survey, ranks: Ranks, *, allowed: bool) -> None:
        self.ranks = ranks
        self.repairs: Sequence[Repair] = ()
        """Those that are in force, as they are in every replay."""
        self._loop, self._survey, self.is_allowed = loop, survey, allowed

    def obstacle_here(self, records: Sequence[Record]) -> str | None:
        """Why this rank cannot run these batches again."""
        traits = self._loop.traits
        if not self.is_allowed:
            return "replay=False forbids running the step again"
        if traits.shards_the_model and (traits.keeps_update or records[0].place.stage != "train"):
            return "a sharded model is replayed only in training, and not under ZeRO stage 3"
        if not all(record.copy.is_intact() for record in records):
            return "the step has changed a part of its batch that was too large to copy"
        return next((record.obstacle for record in records if record.obstacle), None)

    def obstacle(self, records: Sequence[Record]) -> str | None:
        """Ranks replay together or not at all."""
        return self.ranks.first(self.obstacle_here(records))

    def of(self, records: Sequence[Record], weights: Mapping[Tensor, Tensor] | None = None) -> "Replay":
        """``weights`` are those that the step saw, if they have moved since."""
        return Replay(self._loop, self._survey, self.ranks, records, weights or {}, tuple(self.repairs))


@dataclass(frozen=True)
class Replay:
    """It runs the user's step and backward hooks. No callback runs, no optimizer steps, no loss is scaled."""

    loop: Loop
    survey: Survey
    ranks: Ranks
    records: Sequence[Record]
    weights: Mapping[Tensor, Tensor]
    repairs: tuple[Repair, ...] = ()
    """Those that were in force when the step ran."""
    suspicion: Suspicion | None = None
    """The calls at which an infinity ends as a zero, in a step that is finite."""
    written: set[str] = field(default_factory=set)
    """The parameters that the step has been seen to write, in any run so far."""

    @property
    def rank(self) -> int:
        return self.ranks.rank if self.ranks.size > 1 else 0

    def gather(self, item: T) -> list[T]:
        return self.ranks.gather(item)

    @property
    def module(self) -> nn.Module:
        return self.loop.module

    @property
    def wider_dtypes(self) -> tuple[torch.dtype, ...]:
        precision = self.loop.precision
        return widening.wider_than((self._own_setting or precision.setting).dtype) if precision.can_widen else ()

    @property
    def _own_setting(self) -> Setting | None:
        return None if self.records[0].place.stage == "train" else self.loop.precision.evaluation

    def sandbox(self) -> Sandbox:
        return Sandbox(self.loop, self.survey)

    def run(
        self,
        *,
        looking_for: SymptomKind | None = None,
        observer: Observer | None = None,
        dtype: torch.dtype | None = None,
        edit_batch: Callable[[int, Any], None] | None = None,
        change: Change = NO_CHANGE,
        repairs: tuple[Repair, ...] = (),
        trial: Trial | None = None,
        on_update: OnUpdate | None = None,
    ) -> Outcome:
        if dtype or repairs:
            change = Change(Setting(dtype) if dtype else None, repairs=repairs)
        sandbox, first, error = self.sandbox(), self.records[0], None
        setting = change.setting or self._own_setting
        take = Take(
            self.loop, self.survey, self.ranks, sandbox.journal, looking_for, observer, change, setting, on_update
        )
        if self.suspicion is not None:
            take.suspect(self.suspicion)
        if in_force := superseded(self.repairs, change.repairs):
            take.modes.append(functools.partial(Repairing, in_force, trial))
        with torch.inference_mode(first.inference_mode), torch.set_grad_enabled(first.grad_enabled):
            with sandbox.entered(first.state, {**self.weights, **change.weights}) as patches:
                is_whole = False
                try:
                    outermost(take.play, patches, self.records, edit_batch)
                    is_whole = True
                except (Found, PeerLeft):
                    pass
                except Exception as raised:
                    error = _described(raised)
                finally:
                    can_go_on = is_whole or not self.loop.traits.shards_the_model or self.loop.recover()
                if not can_go_on and (error or self.ranks.size > 1):
                    raise OutOfStep(f"a replay left the sharded model in mid-pass: {error or take.lockstep.trouble}")
                take.lockstep.leave()
        own = Outcome(take.symptom, error, (), sandbox.written, frozenset(sandbox.journal.dtypes), take.spoiled)
        everyone, troubles, norms = zip(*self.ranks.gather((own, take.lockstep.trouble, take.norm)), strict=True)
        self.written.update(*(each.written for each in everyone))
        return Outcome(
            next(filter(None, (each.symptom for each in everyone)), None),
            next(filter(None, (*(each.error for each in everyone), *troubles)), None),
            tuple(take.losses),
            frozenset().union(*(each.written for each in everyone)),
            frozenset().union(*(each.dtypes for each in everyone)),
            frozenset().union(*(each.spoiled for each in everyone)),
            norm=max(norms),
            raised_here=error is not None,
            needs_peers=self.ranks.size == 1 and take.lockstep.trouble is not None,
            norms=take.norms or {},
        )


def _described(error: BaseException) -> str:
    """One line, equal for two replays that raise the same error. The message's later lines often print tensors."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(_OWN_FOLDERS)]
    place = f" at {outside[-1].filename}:{outside[-1].lineno}" if outside else ""
    return errors.described(error, place)
