"""Move a run that has outgrown its 16-bit dtype to a wider one, without a restart."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.integrations.lightning.internals import session_of
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.numerics.value_range import HALF_DTYPES
from lightning_nanwatch.remedies.precision.fallback import FallbackState, WidenPrecision
from lightning_nanwatch.remedies.skip.policy import ImplicitSkip
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.upcast import PrecisionSetting, wider_than


class PrecisionFallback(NanWatchCallback):
    """Switch to a wider precision during the run, when steps fail in 16 bits and a replay in that precision is finite.

    A submodule that was cast to 16 bits, or loaded so, gets float32 weights if it overflows. If only evaluation fails,
    only evaluation switches. A float16 model whose optimizer's eps is too small for float16 gets float32 weights
    before the first update.

    Args:
        to: ``"bf16"``, ``"fp32"``, ``"layers"`` (float32 for the failing layer, and the same layer of other blocks),
            or ``"auto"``, the first of bf16, layers and fp32 that works. If the choice does not work, fp32 is next.
        patience: Switch after this many such steps.
        window: Count only those within this many steps.
    """

    _KEPT_IN_STATE = ("_fallback",)

    def __init__(
        self, *, to: Literal["auto", "bf16", "fp32", "layers"] = "auto", patience: int = 2, window: int = 100
    ) -> None:
        arguments.one_of("to", to, ("auto", "bf16", "fp32", "layers"))
        arguments.integer("patience", patience, least=1)
        arguments.integer("window", window, least=patience)
        self.to, self.patience, self.window = to, int(patience), int(window)
        self._reset()

    def _why_not(self, loop: Loop) -> str | None:
        return None if loop.precision.setting.dtype == torch.float32 else loop.precision.why_fixed

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        parts = guard.loop, guard.diagnoser, guard.reporter, guard.respond
        yield (policy := WidenPrecision(*parts, self._fallback, self.to, self.patience, self.window))
        yield ImplicitSkip(policy.may_be_needed)  # a 16-bit run still skips, as its GradScaler would

    def resume(self, run: Setup) -> None:
        """Bring a loop that has the original configuration to where this callback had got."""
        precision, setting, evaluation = run.loop.precision, self._fallback.training, self._fallback.evaluation
        if precision.why_fixed and not (setting and setting.modules or evaluation and evaluation.modules):
            return
        if setting and setting.dtype in (precision.setting.dtype, *wider_than(precision.setting.dtype)):
            configured = precision.name
            precision.switch(setting)
            if configured != str(setting):
                run.reporter.say_once(
                    str(setting), f"NanWatch: this run fell back from {configured} earlier, and continues in {setting}."
                )
        if evaluation and evaluation.is_wider_than(precision.setting):
            precision.evaluation = evaluation
            run.reporter.say_once("evaluation", f"NanWatch: evaluation continues in {evaluation}.")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Before the plugin casts the model, and with the checkpoint at hand in case it was made in 16 bits."""
        if state := checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict(state)
            rounded = any(parameter.dtype in HALF_DTYPES for parameter in pl_module.parameters())
            self.resume(session_of(trainer))
            if rounded and self._fallback.training:
                pl_module.load_state_dict(checkpoint.get("current_model_state", checkpoint["state_dict"]), strict=False)

    def _reset(self) -> None:
        self._fallback = FallbackState()

    def _state(self) -> dict[str, Any]:
        training, evaluation = self._fallback.training, self._fallback.evaluation
        widened = {"modules": training, "evaluation_modules": evaluation}
        return {
            "precision": training and training.precision,
            "layers": list(training.layers if training else ()),
            "evaluation": evaluation and evaluation.precision,
            **{key: list(setting.modules) for key, setting in widened.items() if setting and setting.modules},
        }

    def _load(self, state: Mapping[str, Any]) -> None:
        training, evaluation = state.get("precision"), state.get("evaluation")
        layers, modules, for_evaluation = (state.get(key, ()) for key in ("layers", "modules", "evaluation_modules"))
        self._fallback.training = PrecisionSetting.named(training, layers, modules) if training else None
        self._fallback.evaluation = PrecisionSetting.named(evaluation, (), for_evaluation) if evaluation else None
