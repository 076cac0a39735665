"""The check under DeepSpeed, which keeps the gradients to itself and tells of them only after its own step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.check import Reading
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.verdicts import Fault, Verdict
from lightning_nanwatch.integrations.deepspeed import internals
from lightning_nanwatch.integrations.lightning.internals import place_of
from lightning_nanwatch.integrations.lightning.patch_table import wrap


@dataclasses.dataclass(frozen=True)
class _BeforeStep:
    verdict: Verdict
    reading: Reading
    scaler_state: dict[str, Any]
    scale: float | None
    parameter_norms: dict[str, float]


class EngineUpdates:
    def __init__(self, trainer: Trainer, guard: Guard) -> None:
        self.is_watching = False
        """Whether a guarded batch is running."""
        self._trainer, self._guard = trainer, guard
        self._engine: Any = trainer.strategy.model
        self._veto, self._can_veto = Patches(), True
        self._before: _BeforeStep | None = None
        self.has_ended: bool | None = False

    def install(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.strategy.optimizer_step", torch.compiler.disable(self._optimizer_step))
        if not self._guard.crew.detects or not self._guard.crew.drops():
            return
        internals.prepare(patches, self._engine)
        if missing := internals.missing_for_veto(self._engine):
            self._can_veto = False
            self._guard.reporter.notice(
                f"a bad step cannot be skipped, and may reach the weights: {type(self._engine.optimizer).__name__} of "
                f"this DeepSpeed release has no {', '.join(missing)}."
            )

    def install_in_plugin(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.precision_plugin._clip_gradients", torch.compiler.disable(self._clip))

    def gradients_changed(self) -> None:
        self.has_ended = False

    def _clip(self, clip: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Before ``engine.step()``, which is called on every micro-batch."""
        engine = self._engine
        if self.is_watching and engine.is_gradient_accumulation_boundary():
            self.has_ended = True
            visible = () if internals.checks_gradients(engine) else self._trainer.lightning_module.named_parameters()
            gradients = {name: each.grad for name, each in visible if each.grad is not None}
            verdict, reading = self._guard.before_update(None, None, gradients)
            if verdict.drop and self._can_veto:
                internals.veto(self._veto, engine)
            if reading is not None:
                wanted = self._guard.crew.wants_norms()
                norms = self._guard.reporter.attempt("logging gradient norms", self._norms) if wanted else None
                scale = internals.loss_scale(engine)
                self._before = _BeforeStep(verdict, reading, internals.scaler_state(engine), scale, norms or {})
        clip(*args, **kwargs)

    def _optimizer_step(self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with self._veto:
            output = step(optimizer, *args, **kwargs)
        before, self._before = self._before, None
        if before is not None:
            self._after_step(before, optimizer)
        return output

    def _after_step(self, before: _BeforeStep, optimizer: Optimizer) -> None:
        guard, engine, trainer, verdict = self._guard, self._engine, self._trainer, before.verdict
        if verdict.drop and not (self._can_veto and internals.heeded_veto(engine)):
            guard.overrule(verdict := dataclasses.replace(verdict, drop=False))
            guard.reporter.notice(f"{type(engine.optimizer).__name__} applied a step that it was told to skip.")
        overflowed = internals.overflowed(engine) and not verdict.drop
        if overflowed and verdict.fault is None and guard.crew.detects:
            fault = Fault(
                Symptom("gradient", "the model", "inf"), trainer.global_step, scaler_state=before.scaler_state
            )
            guard.overrule(Verdict(overflow=fault))
        norm = engine.get_global_grad_norm() if internals.checks_gradients(engine) else before.reading.norm
        norm = math.nan if overflowed or verdict.drop or norm is None else float(norm)
        loss = (before.reading.loss or 0.0) / trainer.accumulate_grad_batches
        place = place_of(trainer, "train", trainer.fit_loop.epoch_loop.batch_idx)
        finite = math.isfinite(loss + norm)
        update = Update(optimizer, 0, place, loss, norm, before.scale, 1.0, False, before.parameter_norms, finite)
        guard.crew.tell("before_update", update)

    def _norms(self) -> dict[str, float]:
        """One parameter is gathered at a time. Without ZeRO, float16 reports a scale that is not that of ``.grad``."""
        if self._engine.fp16_enabled() and not self._engine.zero_optimization():
            return {}
        norms, scale = {}, internals.loss_scale(self._engine) or 1.0
        for name, parameter in self._trainer.lightning_module.named_parameters():
            gradient = internals.full_gradient(parameter) if parameter.requires_grad else None
            if gradient is not None:
                norms[name] = gradient.double().norm().item() / scale
        return norms
