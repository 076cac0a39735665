"""Which values of a validation, test or prediction step are watched."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.diagnosis.replay_protocol import SymptomKind
from lightning_nanwatch.guard.evaluation_check import Values
from lightning_nanwatch.integrations.lightning.flavours import is_a


def monitored_names(trainer: Trainer) -> set[str]:
    """What checkpoints, early stopping and plateau schedulers read."""
    readers = [each for each in trainer.callbacks if is_a(each, "EarlyStopping", "ModelCheckpoint")]  # type: ignore[attr-defined]
    return {each.monitor for each in (*readers, *trainer.lr_scheduler_configs) if each.monitor}


def is_watched(name: str, monitored: set[str]) -> bool:
    return "loss" in name.lower() or name in monitored or f"{name}_epoch" in monitored


class WatchedValues:
    """Collects them while one step runs. Other values, such as a per-class precision, may well be NaN."""

    def __init__(self, trainer: Trainer, hook: str) -> None:
        self.kind: SymptomKind = "output" if hook == "predict_step" else "loss"
        self.values: list[tuple[str, Tensor]] = []
        self.metrics: set[str] = set()
        """The names under which torchmetrics were logged. Their states stay NaN after the step that spoiled them."""
        self._monitored = monitored_names(trainer)

    def on_logged(self, name: str, value: Tensor | Metric) -> None:
        if not is_watched(name, self._monitored):
            return
        if isinstance(value, Tensor):
            self.values.append((name, value))
            return
        # A state that starts as an infinity is a running minimum or maximum.
        sums = [state for state in value.metric_state.values() if isinstance(state, Tensor)]
        self.values += [(name, state.nan_to_num(float("nan"), 0.0, 0.0)) for state in sums if state.is_floating_point()]
        self.metrics.add(name)

    def on_returned(self, output: Any) -> None:
        if self.kind == "output":
            self.values += tensors_in(output, "prediction")
        elif isinstance(output, Tensor) and output.numel() == 1:
            self.values.append(("loss", output))
        elif isinstance(output, Mapping):
            tensors = [(str(key), value) for key, value in output.items() if isinstance(value, Tensor)]
            self.values += [(name, value) for name, value in tensors if is_watched(name, self._monitored)]

    def collected(self) -> Values:
        return Values(self.kind, self.values, self.metrics)
