"""Go to a wider precision, when steps fail in 16 bits and are finite when replayed wider."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.loop_terms import LIGHTNING
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.other_faults import is_another_fault
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import Backoff, RecentEvents
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Findings, Policy
from lightning_nanwatch.guard.results import Decline, Failure, Plan, Priority
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.numerics.value_range import HALF_DTYPES, dtype_name
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.loop import HOOKS, Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.upcast import PrecisionSetting, modules_named
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.summary import Finding

_FLOAT16, _BFLOAT16, _FLOAT32 = map(PrecisionSetting, (torch.float16, torch.bfloat16, torch.float32))
_MOST_LAYER_ROUNDS = 5


@dataclass
class FallbackState:
    """Where a run has got to. It outlives the run."""

    training: PrecisionSetting | None = None
    evaluation: PrecisionSetting | None = None


@dataclass(eq=False)
class WidenPrecision(Policy, Findings):
    priority = Priority.PRECISION
    runs_first = True  # the others are to see the weights that it makes
    loop: Loop
    diagnoser: Diagnoser
    reporter: Reporter
    respond: Callable[[Failure], object]
    state: FallbackState
    to: str
    patience: int
    window: int

    def __post_init__(self) -> None:
        self._precision = self.loop.precision
        self._failures = RecentEvents(self.window)
        self._trials = Backoff(self.window, self.window)

    def is_in_use(self) -> bool:
        return self._is_narrow or self.state.training is not None

    def may_be_needed(self) -> bool:
        return self.is_in_use() or bool(self._precision.half_modules())

    def propose(self, failure: Failure, skip_plan: Plan | None, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        if failure.is_evaluation:
            yield from self._for_evaluation(failure)
        elif failure.fault is not None and failure.fault.symptom.kind == "vanished":
            # At once, since only sampled steps are looked at, and no skip would help.
            yield from self._plans(failure, "training goes on in {}", []) if failure.incident.is_of_precision else ()
        elif skip_plan is not None and failure.is_dropped and not failure.is_damaged:
            can_help = self._is_narrow or failure.incident.widened
            yield from self._for_training(failure, skip_plan, refusals) if can_help else ()

    def recover_from(self, error: Exception, stage: str) -> bool:
        """A step can reach code that our bfloat16 breaks only later: another branch, or ``.numpy()`` in validation."""
        evaluating = stage != "train"
        ours = self._precision.evaluation if evaluating and self._precision.evaluation else self.state.training
        if ours is None or ours.dtype != torch.bfloat16 or "bfloat16" not in str(error).lower():
            return False
        self._precision.go_to(_FLOAT32, evaluation_only=evaluating)
        (self._note_evaluation if evaluating else self._note_training)()
        self.reporter.action(
            f"{HOOKS[stage]} does not run in bfloat16 ({errors.describe(error)}), "
            f"so {'evaluation' if evaluating else 'training'} goes on in {_FLOAT32}."
        )
        return True

    def idle_for(self, step: int) -> float:
        return math.inf if step and not self._precision.setting.modules else 0

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        if recorded.position.stage != "train":
            self._keep_modules_wide()

    def before_step(self, recorded: RecordedBatch) -> None:
        self._keep_modules_wide()
        if not recorded.number and self._precision.name == "16-true" and self._has_unsafe_eps():
            self.loop.ranks.all_ranks(self._take_master_weights, recorded)

    def evaluation_ended(self, stage: str) -> None:
        """Each rank has decided alone, and all go on in the widest that any needed."""
        if self.may_be_needed() and (chosen := [*filter(None, self.loop.ranks.gather(self._precision.evaluation))]):
            widest = max(chosen, key=lambda setting: setting.dtype.itemsize)
            modules = [name for setting in chosen for name in setting.modules]
            self._precision.evaluation = self.state.evaluation = widest.with_modules(modules)

    def counters(self) -> dict[str, float]:
        return {"nanwatch/fallback": float(self.state.training is not None)} if self.is_in_use() else {}

    def findings(self) -> list[Finding]:
        return [
            Finding("changed", f"{part} runs in {setting}") for part, setting in vars(self.state).items() if setting
        ]

    @property
    def _is_narrow(self) -> bool:
        return self._precision.setting.dtype != torch.float32

    def _for_training(self, failure: Failure, skip_plan: Plan, refusals: Sequence[str]) -> Iterator[Plan | Decline]:
        incident, fault, is_unconfirmed = failure.incident, failure.fault, failure.replay is None
        was_there_before = incident.phase in ("input", "parameter", "buffer") and not _is_of_the_cast(incident)
        if was_there_before or "float32" in incident.fails_in and not incident.widened:
            yield Decline(skip_plan.adding("this is no precision problem, so the precision stays"))
        # Without replays, the evidence is a scale that has collapsed, or would have if a GradScaler had seen the steps.
        # An infinite loss whose gradients are finite may be an overflow too, and is about to be let through for good.
        is_infinite = is_unconfirmed and fault is not None and fault.symptom.worst != "nan"
        is_last_chance = skip_plan.gives_up or is_infinite and bool(skip_plan.tolerates)
        is_at_scale_1 = fault is not None and fault.scaler_state is not None and fault.scaler_state["scale"] <= 1
        if incident.phase == "unknown" and not (is_unconfirmed and (is_at_scale_1 or is_last_chance)):
            return
        self._failures.add(now := self.diagnoser.now)
        if not is_last_chance and (len(self._failures.steps(now)) < self.patience or now < self._trials.due_at):
            return
        remark = " (not confirmed, since nothing may be replayed)" if incident.phase == "unknown" else ""
        own_refusals: list[str] = []
        yield from self._plans(failure, f"{failure.skipped}; training goes on in {{}}{remark}", own_refusals)
        self._trials.postpone(now)
        reasons = "; ".join([*refusals, *own_refusals])
        yield Decline(skip_plan.adding(f"the run stays in {self._precision.name}, as nothing wider works ({reasons})"))

    def _plans(self, failure: Failure, action: str, refusals: list[str]) -> Iterator[Plan]:
        """The most wanted first. The setting goes in place of the last ``{}`` in ``action``."""

        def plan(setting: PrecisionSetting, is_confirmed: bool = False) -> Plan:
            words = str(setting).join(action.rsplit("{}", 1))
            is_confirmed |= _is_of_the_cast(failure.incident)
            return Plan("fallback", words, Change(setting), is_confirmed, self._note_training, removes_cause=True)

        current = self._precision.setting
        if not self._precision.master_weights_fit():
            refusals.append("float32 master weights would not fit in memory")
            return
        is_float16 = current.dtype == torch.float16
        if is_float16 and (self.to == "bf16" or self.to == "auto" and self._precision.has_native_bfloat16):
            yield plan(_BFLOAT16)
        if failure.incident.widened:
            yield plan(current.with_modules(failure.incident.widened))
        if not self._is_narrow:
            return
        if (self.to == "layers" or self.to == "auto" and is_float16) and failure.replay is not None:
            if setting := _with_float32_layers(failure.replay, current, failure.incident):
                yield plan(setting, is_confirmed=True)
            refusals.append("no small set of layers in float32 is enough")
        yield plan(_FLOAT32)

    def _for_evaluation(self, failure: Failure) -> Iterator[Plan]:
        """At once, since one such batch ruins the epoch's value, and a wider evaluation costs training nothing."""
        wanted = [_BFLOAT16] if self.to in ("auto", "bf16") and self._precision.has_native_bfloat16 else []
        incident, current = failure.incident, self._precision.evaluation or self._precision.setting
        cures = [wide.with_modules(current.modules) for wide in (*wanted, _FLOAT32)]
        cures = [setting for setting in cures if dtype_name(setting.dtype) in incident.cured_in]
        cures += [current.with_modules(incident.widened)] if incident.widened else []
        for setting in cures if failure.may_retry else ():
            action = f"this batch was run again in {setting}, as evaluation is from now on; training is unchanged"
            yield Plan("fallback", action, Change(setting), True, self._note_evaluation, True, removes_cause=True)

    def _keep_modules_wide(self) -> None:
        """A hook of the user's may cast a widened module again, which would then refuse its float32 arguments."""
        setting = self._precision.setting
        modules = modules_named(self.loop.module, setting.modules)
        if any(param.dtype in HALF_DTYPES for module in modules for param in module.parameters()):
            self._precision.switch(setting)

    def _take_master_weights(self, recorded: RecordedBatch) -> None:
        replay = self.diagnoser.replay_of([recorded])
        runs = (wide for wide in (_FLOAT16, _FLOAT32) if not replay or replay.run(change=Change(wide)).error is None)
        setting = next(runs, None) if self._precision.master_weights_fit() else None
        if setting is None:
            self.reporter.action("float32 master weights do not fit in memory, so the run stays in 16-true.")
            return
        incident = replace(
            recorded.position.blank_incident(self.loop.ranks, "Unsafe eps"),
            phase="setup",
            op=type(self.loop.optimizers[0]).__name__.lower(),
            kind="eps_underflow",
            cause="in 16-true the optimizer's state is float16, which holds neither its eps nor small second moments",
            advice=f"set {LIGHTNING.mixed_precision}",
        )
        action = f"weights moved to float32; training runs in {setting}"
        plan = Plan("fallback", action, Change(setting), apply=self._note_training)
        self.respond(Failure(incident, default_plan=plan, ask_only=()))

    def _has_unsafe_eps(self) -> bool:
        groups = [(optimizer, group) for optimizer in self.loop.optimizers for group in optimizer.param_groups]
        found = [(group, eps_rules.denominator_of(optimizer, group)) for optimizer, group in groups]
        return any(form and not eps_rules.can_hold(group["eps"], form, torch.float16) for group, form in found)

    def _note_training(self) -> None:
        self.state.training, self.state.evaluation = self._precision.setting, self._precision.evaluation
        self._failures = RecentEvents(self.window)

    def _note_evaluation(self) -> None:
        self.state.evaluation = self._precision.evaluation


def _is_of_the_cast(incident: Incident) -> bool:
    """The batch has overflowed on its way to the step. A wider setting spares it that, though no replay can show it."""
    return incident.phase == "input" and incident.kind == "overflow" and incident.op is None


def _with_float32_layers(replay: Replay, current: PrecisionSetting, culprit: Incident) -> PrecisionSetting | None:
    """``current`` with enough layers in float32: the culprit's, and then whichever fails next."""
    root, layers, failing = replay.module, current.layers, culprit.module
    for _ in range(_MOST_LAYER_ROUNDS):
        while failing in layers:
            failing = failing.rpartition(".")[0]
        if not failing:
            break
        layers = (*layers, *(name for name in _namesakes(root, failing) if name not in layers))
        setting, tracer = PrecisionSetting(current.dtype, layers), Tracer(root)
        outcome = replay.run(change=Change(setting), observer=tracer)
        if outcome.finite or culprit.gone_in and is_another_fault(replay, culprit, tracer, outcome, may_move=True):
            return setting
        origin = tracer.culprit() if outcome.symptom else None
        failed_next = origin.value.site.module if origin and origin.value.site else None
        failing = replay.ranks.first(failed_next or None) or failing
    return None


def _namesakes(root: nn.Module, name: str) -> list[str]:
    """The modules of the same class whose names end as this one does. A number alone is no name.

    >>> block = lambda: nn.ModuleDict({"wi": nn.Linear(1, 1), "wo": nn.Linear(1, 1)})
    >>> _namesakes(nn.Sequential(block(), block()), "1.wo")
    ['0.wo', '1.wo']
    """
    parts = name.split(".")
    last_word = max((index for index, part in enumerate(parts) if not part.isdigit()), default=0)
    suffix, kind = ".".join(parts[last_word:]), type(root.get_submodule(name))
    return [path for path, module in root.named_modules() if f".{path}".endswith(f".{suffix}") and type(module) is kind]
