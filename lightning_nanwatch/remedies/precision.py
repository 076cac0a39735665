"""Go to a wider precision, when steps fail in 16 bits and are finite when replayed wider."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from lightning_nanwatch.base import errors
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.remedy import Pass, Plan, Remedy
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.remedies.layer_search import with_guilty_layers
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import HOOKS, Loop
from lightning_nanwatch.replay.upcast import Setting
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_FLOAT16, _BFLOAT16, _FLOAT32 = map(Setting, (torch.float16, torch.bfloat16, torch.float32))


@dataclass
class Fallen:
    """Where a run has got to. It outlives the run."""

    training: Setting | None = None
    evaluation: Setting | None = None


class WiderPrecision(Remedy):
    rung = "precision"

    def __init__(
        self,
        loop: Loop,
        investigator: Diagnoser,
        take_precaution: Callable[[Plan, Incident | None], None],
        fallen: Fallen,
        to: str,
        patience: int,
        window: int,
    ) -> None:
        self._loop, self._precision, self._investigator = loop, loop.precision, investigator
        self._take_precaution, self._fallen = take_precaution, fallen
        self._to, self._patience, self._window = to, patience, window
        self._evidence: list[int] = []
        self._no_trials_until = 0

    @property
    def is_narrow(self) -> bool:
        return self._precision.setting.dtype != torch.float32

    def propose(self, failure: Failure, otherwise: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Pass]:
        if failure.is_evaluation:
            yield from self._for_evaluation(failure)
            return
        if failure.fault is not None and failure.fault.symptom.kind == "vanished":
            # At once, since only sampled steps are looked at, and no skip would help.
            for setting, is_proven in self._candidates(failure, []) if failure.incident.finite_in else ():
                action = f"training goes on in {setting}"
                yield Plan("fallback", action, Change(setting), is_proven, self._note_training, mends=True)
            return
        if otherwise is None or not self.is_narrow or not failure.is_dropped or failure.is_damaged:
            return
        incident = failure.incident
        if "float32" in incident.fails_in or incident.phase in ("input", "parameter", "buffer"):
            yield Pass(otherwise.adding("this is no precision problem, so the precision stays"))
        # Without replays, the evidence is a scale that has collapsed, or would have if the scaler had seen these steps.
        # An infinite loss whose gradients are finite may be an overflow too, and is about to be let through for good.
        is_infinite = failure.replay is None and failure.fault is not None and failure.fault.symptom.worst != "nan"
        is_last_chance = otherwise.gives_up or is_infinite and bool(otherwise.tolerates)
        collapsed = failure.replay is None and (failure.is_at_lowest_scale or is_last_chance)
        if incident.phase == "unknown" and not collapsed:
            return
        now = self._investigator.clock
        self._evidence = [*(step for step in self._evidence if now - step < self._window), now]
        if not is_last_chance and (len(self._evidence) < self._patience or now < self._no_trials_until):
            return
        own_refusals: list[str] = []
        for setting, is_proven in self._candidates(failure, own_refusals):
            action = f"{failure.skipped}; training goes on in {setting}"
            if failure.replay is None and incident.phase == "unknown":
                action += " (not confirmed, since nothing may be replayed)"
            yield Plan("fallback", action, Change(setting), is_proven, self._note_training, mends=True)
        self._no_trials_until = now + self._window
        reasons = "; ".join([*refusals, *own_refusals])
        yield Pass(otherwise.adding(f"the run stays in {self._precision.name}, as nothing wider works ({reasons})"))

    def mend(self, record: RecordedBatch, error: Exception) -> Plan | None:
        """A step can reach code that our bfloat16 breaks only later: another branch, or ``.numpy()`` in validation."""
        evaluating = record.place.stage != "train"
        ours = self._precision.evaluation if evaluating and self._precision.evaluation else self._fallen.training
        if ours is None or ours.dtype != torch.bfloat16 or "bfloat16" not in str(error).lower():
            return None
        part, note = ("evaluation", self._note_evaluation) if evaluating else ("training", self._note_training)
        why = errors.describe(error)
        action = f"{HOOKS[record.place.stage]} does not run in bfloat16 ({why}), so {part} goes on in {_FLOAT32}."
        return Plan("fallback", action, Change(_FLOAT32), adopt=note)

    def idle_for(self, number: int) -> float:
        return math.inf if number else 0

    def before_step(self, record: RecordedBatch) -> None:
        if not record.number and self._precision.name == "16-true" and self._has_unsafe_eps():
            self._loop.ranks.all_ranks(self._take_master_weights, record)

    def evaluation_ended(self, stage: str) -> None:
        """Each rank has decided alone, and all go on in the widest that any needed."""
        if self.is_narrow:
            chosen = [each for each in self._loop.ranks.gather(self._precision.evaluation) if each is not None]
            self._precision.evaluation = max(chosen, key=lambda each: each.dtype.itemsize, default=None)
            self._fallen.evaluation = self._precision.evaluation or self._fallen.evaluation

    def _candidates(self, failure: Failure, refusals: list[str]) -> Iterator[tuple[Setting, bool]]:
        """The most wanted first, each with whether a replay has confirmed it."""
        current = self._precision.setting
        if not self._precision.master_weights_fit():
            refusals.append("float32 master weights would not fit in memory")
            return
        wants_bfloat16 = self._to == "bf16" or self._to == "auto" and self._precision.has_native_bfloat16
        if current.dtype == torch.float16 and wants_bfloat16:
            yield _BFLOAT16, False
        wants_layers = self._to == "layers" or self._to == "auto" and current.dtype == torch.float16
        if wants_layers and failure.replay is not None:
            if setting := with_guilty_layers(failure.replay, current, failure.incident.module):
                yield setting, True
            refusals.append("no small set of layers in float32 is enough")
        yield _FLOAT32, False

    def _for_evaluation(self, failure: Failure) -> Iterator[Plan]:
        """At once, since one such batch spoils the epoch's value, and a wider evaluation costs training nothing."""
        wanted = [_BFLOAT16] if self._to in ("auto", "bf16") and self._precision.has_native_bfloat16 else []
        finite = [getattr(torch, name) for name in failure.incident.finite_in]
        for setting in (*wanted, _FLOAT32) if failure.may_retry else ():
            if setting.dtype in finite:
                action = f"this batch was run again in {setting}, as evaluation is from now on; training is unchanged"
                yield Plan("fallback", action, Change(setting), True, self._note_evaluation, retries=True, mends=True)

    def _take_master_weights(self, record: RecordedBatch) -> None:
        replay = self._investigator.replay_of([record])
        runs = (each for each in (_FLOAT16, _FLOAT32) if not replay or replay.run(change=Change(each)).error is None)
        setting = next(runs, None) if self._precision.master_weights_fit() else None
        if setting is None:
            action = "float32 master weights do not fit in memory, so the run stays in 16-true."
            self._take_precaution(Plan("reported", action), None)
            return
        incident = dataclasses.replace(
            record.place.blank_incident(self._loop.ranks, "Unsafe eps"),
            phase="setup",
            op=type(self._loop.optimizers[0]).__name__.lower(),
            kind="eps_underflow",
            cause="in 16-true the optimizer's state is float16, which holds neither its eps nor small second moments",
            advice="set precision='16-mixed' or 'bf16-mixed'",
        )
        action = f"weights moved to float32; training runs in {setting}"
        self._take_precaution(Plan("fallback", action, Change(setting), adopt=self._note_training), incident)

    def _has_unsafe_eps(self) -> bool:
        groups = [(optimizer, group) for optimizer in self._loop.optimizers for group in optimizer.param_groups]
        guards = [(group, eps_rules.denominator_of(optimizer, group)) for optimizer, group in groups]
        return any(each and not eps_rules.can_hold(group["eps"], each, torch.float16) for group, each in guards)

    def _note_training(self) -> None:
        self._fallen.training, self._fallen.evaluation = self._precision.setting, self._precision.evaluation
        self._evidence.clear()

    def _note_evaluation(self) -> None:
        self._fallen.evaluation = self._precision.evaluation
