"""Move a run that has outgrown its 16-bit dtype to a wider one, without a restart."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import StatefulCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.integrations.lightning.session import Session
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.numerics.value_range import HALF_DTYPES
from lightning_nanwatch.remedies.precision import Fallen, WiderPrecision
from lightning_nanwatch.remedies.skip import Skip, Skips
from lightning_nanwatch.replay.upcast import Setting, wider_than


class PrecisionFallback(StatefulCallback):
    """Switch precision in mid-run, when steps fail in 16 bits and are finite when replayed wider.

    If only evaluation fails, evaluation alone goes wider. True float16 with an eps that it cannot hold gets float32
    master weights before the first update.

    Args:
        to: ``"bf16"``, ``"fp32"``, ``"layers"`` (float32 for the guilty module and its namesakes), or ``"auto"``: the
            first of bf16, layers and fp32 that a replay confirms. Where the choice does not work, fp32 is next.
        patience: How many such steps it takes.
        window: Within how many steps.
    """

    _KEPT_IN_STATE = ("_fallen",)

    def __init__(
        self, *, to: Literal["auto", "bf16", "fp32", "layers"] = "auto", patience: int = 2, window: int = 100
    ) -> None:
        arguments.one_of("to", to, ("auto", "bf16", "fp32", "layers"))
        arguments.integer("patience", patience, least=1)
        arguments.integer("window", window, least=patience)
        self.to, self.patience, self.window = to, int(patience), int(window)
        self._forget()

    def _why_not(self, session: Setup) -> str | None:
        precision = session.loop.precision
        return None if precision.setting.dtype == torch.float32 else precision.why_fixed

    def _bring(self, session: Setup) -> None:
        if session.loop.precision.setting.dtype != torch.float32:
            session.reporter.counters.append(lambda: {"nanwatch/fallback": float(self._fallen.training is not None)})
        self.resume(session)

    def _join(self, guard: Guard, stage: str, *, asked_for: bool) -> None:
        fallen, settings = self._fallen, (self.to, self.patience, self.window)
        wider = WiderPrecision(guard.loop, guard.all_ranks, guard.take_precaution, fallen, *settings)
        guard.crew.add(wider, first=True)  # the others are to see the weights that it makes
        guard.account.settings.append(lambda: f"training runs in {fallen.training}" if fallen.training else None)
        guard.account.settings.append(lambda: f"evaluation runs in {fallen.evaluation}" if fallen.evaluation else None)
        # Without a StepSkipper, a 16-bit run still skips, as its scaler would.
        guard.crew.add(Skip(Skips(), stands_in=lambda: wider.is_narrow or fallen.training is not None))

    def resume(self, session: Setup) -> None:
        """Bring a loop that has the original configuration to where this callback had got."""
        precision, setting, evaluation = session.loop.precision, self._fallen.training, self._fallen.evaluation
        if precision.why_fixed:
            return
        if setting and setting.dtype in (precision.setting.dtype, *wider_than(precision.setting.dtype)):
            configured = precision.name
            precision.switch(setting)
            if configured != str(setting):
                session.reporter.say_once(
                    str(setting), f"NanWatch: this run fell back from {configured} earlier, and continues in {setting}."
                )
        if evaluation and evaluation.dtype in wider_than(precision.setting.dtype):
            precision.evaluation = evaluation
            session.reporter.say_once("evaluation", f"NanWatch: evaluation continues in {evaluation}.")

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Before the plugin casts the model, and with the checkpoint at hand in case it was made in 16 bits."""
        if state := checkpoint["callbacks"].get(self.state_key):
            self.load_state_dict(state)
            rounded = any(parameter.dtype in HALF_DTYPES for parameter in pl_module.parameters())
            self.resume(Session.of(trainer, is_running=True))
            if rounded and self._fallen.training:
                pl_module.load_state_dict(checkpoint.get("current_model_state", checkpoint["state_dict"]), strict=False)

    def _forget(self) -> None:
        self._fallen = Fallen()

    def _state(self) -> dict[str, Any]:
        return _as_state(self._fallen)

    def _load(self, state: Mapping[str, Any]) -> None:
        training, evaluation = state.get("precision"), state.get("evaluation")
        self._fallen.training = Setting.named(training, state.get("layers", ())) if training else None
        self._fallen.evaluation = Setting.named(evaluation) if evaluation else None

    def _from_unversioned_pickle(self, attributes: dict[str, Any]) -> dict[str, Any]:
        if "_training" not in attributes:
            return {}
        for name in ("_evidence", "_steps", "_no_trials_until", "_skipper"):
            del attributes[name]
        return _as_state(Fallen(attributes.pop("_training"), attributes.pop("_evaluation")))


def _as_state(fallen: Fallen) -> dict[str, Any]:
    return {
        "precision": fallen.training and fallen.training.precision,
        "layers": list(fallen.training.layers if fallen.training else ()),
        "evaluation": fallen.evaluation and fallen.evaluation.precision,
    }
