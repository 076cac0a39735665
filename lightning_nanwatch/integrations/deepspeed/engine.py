"""The check under DeepSpeed, which keeps the gradients to itself and tells of them only after its own step."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from torch.optim import Optimizer

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard.check import CheckResult
from lightning_nanwatch.guard.driver import StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import Fault, Update, Verdict
from lightning_nanwatch.integrations.deepspeed import internals
from lightning_nanwatch.integrations.lightning.flavours import is_a
from lightning_nanwatch.integrations.lightning.internals import position_of
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.state import training_state

training_state.FRAMEWORK_PACKAGES.add("deepspeed")


def is_used(strategy: object) -> bool:
    return is_a(strategy, "DeepSpeedStrategy")


def traits(strategy: Any) -> dict[str, Any]:
    """The fields of ``Traits`` in which it differs from DDP."""
    is_sharded, keeps = bool(strategy.zero_stage_3), {"keeps_weights": True, "keeps_update": True}
    return {"name": "DeepSpeed", "shards_the_model": is_sharded, "watches_gradients": True, **keeps}


def restore_scale(strategy: Any, state: dict[str, Any]) -> None:
    internals.load_scaler_state(strategy.model, state)


class _BeforeStep(NamedTuple):
    verdict: Verdict
    result: CheckResult
    scaler_state: dict[str, Any]
    scale: float | None
    parameter_norms: dict[str, float]


class EngineUpdates:
    def __init__(self, trainer: Trainer, guard: Guard, driver: StepDriver) -> None:
        self._trainer, self._guard, self._driver = trainer, guard, driver
        self._engine: Any = trainer.strategy.model
        self._veto, self._can_veto = Patches(), True
        self._before: _BeforeStep | None = None
        self.has_ended: bool | None = False
        """Whether the optimizer step is over."""

    def install(self, patches: Patches) -> None:
        wrap(patches, self._trainer, "trainer.strategy.optimizer_step", torch.compiler.disable(self._optimizer_step))
        if not self._guard.drops_updates:
            return
        internals.prepare(patches, self._engine)
        if missing := internals.missing_for_veto(self._engine):
            self._can_veto = False
            self._guard.reporter.notice(
                f"a bad step cannot be skipped, and may reach the weights: {type(self._engine.optimizer).__name__} of "
                f"this DeepSpeed release has no {', '.join(missing)}."
            )

    def gradients_changed(self) -> None:
        self.has_ended = False

    def clip(self, clip: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Before ``engine.step()``, which is called on every micro-batch."""
        engine, guard = self._engine, self._guard
        if self._driver.is_running and engine.is_gradient_accumulation_boundary():
            self.has_ended = True
            visible = () if internals.checks_gradients(engine) else guard.loop.module.named_parameters()
            gradients = {name: param.grad for name, param in visible if param.grad is not None}
            verdict, result = guard.before_update(None, None, gradients)
            if verdict.drop and self._can_veto:
                internals.veto(self._veto, engine)
            if result is not None:
                norms = guard.hooks.first("wants_norms") and guard.reporter.attempt(
                    "logging gradient norms", self._norms
                )
                scaler_state, scale = internals.scaler_state(engine), internals.loss_scale(engine)
                self._before = _BeforeStep(verdict, result, scaler_state, scale, norms or {})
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
            verdict = dataclasses.replace(verdict, drop=False)
            guard.reporter.notice(f"{type(engine.optimizer).__name__} applied a step that it was told to skip.")
        overflowed = internals.overflowed(engine) and not verdict.drop
        if overflowed and verdict.fault is None and guard.detects:
            symptom = Symptom("gradient", "the model", "inf")
            verdict = Verdict(overflow=Fault(symptom, trainer.global_step, scaler_state=before.scaler_state))
        norm = engine.get_global_grad_norm() if internals.checks_gradients(engine) else before.result.norm
        norm = math.nan if overflowed or verdict.drop or norm is None else float(norm)
        loss = (before.result.loss or 0.0) / trainer.accumulate_grad_batches
        position, finite = (
            position_of(trainer, "train", trainer.fit_loop.epoch_loop.batch_idx),
            math.isfinite(loss + norm),
        )
        update = Update(optimizer, 0, position, loss, norm, finite, before.scale, 1.0, False, before.parameter_norms)
        guard.engine_has_stepped(update, verdict)

    def _norms(self) -> dict[str, float]:
        """One parameter is gathered at a time. Without ZeRO, float16 reports a scale that is not that of ``.grad``."""
        if self._engine.fp16_enabled() and not self._engine.zero_optimization():
            return {}
        named, scale = self._guard.loop.module.named_parameters(), internals.loss_scale(self._engine) or 1.0
        gradients = ((name, internals.full_gradient(param)) for name, param in named if param.requires_grad)
        return {name: grad.double().norm().item() / scale for name, grad in gradients if grad is not None}
