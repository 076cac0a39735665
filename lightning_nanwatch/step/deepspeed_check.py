"""The check under DeepSpeed, which keeps the gradients to itself and tells of them only after its own step."""

import math
from typing import Any, cast

from torch.optim import Optimizer

from lightning_nanwatch.diagnosis.replay import Symptom
from lightning_nanwatch.step import check, deepspeed_internals
from lightning_nanwatch.step.checking import find_symptoms
from lightning_nanwatch.step.investigation import FailedStep
from lightning_nanwatch.step.listener import Update
from lightning_nanwatch.step.patches import Patches
from lightning_nanwatch.step.run import Run
from lightning_nanwatch.step.window import Window


class DeepSpeedCheck:
    def __init__(self, run: Run) -> None:
        self._run, self._trainer = run, run.trainer
        self._engine = cast(Any, run.trainer.strategy.model)
        self._read: dict[str, float] | None = None
        self._scaler_state: dict[str, Any] = {}
        self._scale: float | None = None
        self._by_parameter: dict[str, float] = {}
        self._vetoes = run.detects and run.responder.drops_bad_steps
        if self._vetoes:
            deepspeed_internals.prepare(run.patches, self._engine)
        if self._vetoes and (missing := deepspeed_internals.missing_for_veto(self._engine)):
            self._vetoes = False
            run.reporter.notice(
                f"a bad step cannot be skipped, and may reach the weights: {type(self._engine.optimizer).__name__} of "
                f"this DeepSpeed release has no {', '.join(missing)}."
            )

    def before_step(self, window: Window, patches: Patches) -> None:
        """Before ``engine.step()``, which is called on every micro-batch. ``patches`` close after it."""
        run, engine, module = self._run, self._engine, self._trainer.lightning_module
        self._read = None
        if not engine.is_gradient_accumulation_boundary():
            return
        window.ended, losses, window.losses = True, window.losses, []
        visible = () if deepspeed_internals.checks_gradients(engine) else module.named_parameters()
        gradients = {name: each.grad for name, each in visible if each.grad is not None}
        buffers = run.survey.guarded_buffers()
        self._read = check.read(
            {"gradients": gradients.values(), "buffers": buffers.values()}, run.ranks, {"loss": losses}
        )
        self._scaler_state, self._scale = (
            deepspeed_internals.scaler_state(engine),
            deepspeed_internals.loss_scale(engine),
        )
        self._by_parameter = (
            self._parameter_norms() if any(each.wants_norms(run) for each in run.members.listeners) else {}
        )
        found = find_symptoms(run, window, losses, gradients, buffers) if check.suspicious(self._read) else {}
        if found and run.detects:
            symptom = min(found, key=lambda each: ["loss", "gradient", "buffer"].index(each.kind))
            window.failed = FailedStep(window.records, symptom, self._trainer.global_step, rank=found[symptom])
            window.dropped = self._vetoes
            if window.dropped:
                deepspeed_internals.veto(patches, engine)
        window.unwatched_failure = bool(found) and not run.detects

    def after_step(self, window: Window, optimizer: Optimizer) -> None:
        run, engine, read = self._run, self._engine, self._read
        if read is None:
            return
        if window.dropped and not deepspeed_internals.heeded_veto(engine):
            window.dropped = False
            run.reporter.notice(f"{type(engine.optimizer).__name__} applied a step that it was told to skip.")
        overflow = deepspeed_internals.overflowed(engine) and not window.dropped
        if overflow and window.failed is None and run.detects:
            failed = FailedStep(window.records, Symptom("gradient", "the model", "inf"), self._trainer.global_step)
            window.overflow = failed, self._scaler_state
        norm = (
            engine.get_global_grad_norm() if deepspeed_internals.checks_gradients(engine) else read["gradients"] ** 0.5
        )
        norm = math.nan if overflow or window.dropped or norm is None else float(norm)
        loss = read["loss"] / self._trainer.accumulate_grad_batches
        update = Update(optimizer, window.records[-1], loss, norm, self._scale, 1.0, False, self._by_parameter)
        run.tell(lambda each: each.before_update(run, update))

    def take_back_backoff(self, state: dict[str, Any]) -> None:
        deepspeed_internals.load_scaler_state(self._engine, state)

    def _parameter_norms(self) -> dict[str, float]:
        """One parameter is gathered at a time. Without ZeRO, float16 reports a scale that is not that of ``.grad``."""
        if self._engine.fp16_enabled() and not self._engine.zero_optimization():
            return {}
        norms = {}
        for name, parameter in self._trainer.lightning_module.named_parameters():
            gradient = deepspeed_internals.full_gradient(parameter) if parameter.requires_grad else None
            if gradient is not None:
                norms[name] = gradient.double().norm().item() / (self._scale or 1.0)
        return norms
