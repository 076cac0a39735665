"""A Trainer's ``report_to`` as a ``Sink``, and the loss that the Trainer itself logs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_nanwatch.integrations.loggers import Loggers

_DEFAULT_INTERVAL = 50


class HfSink(Loggers):
    step = 0

    def __init__(self, trainer: Any) -> None:
        super().__init__(self._outlets)
        self._trainer, self.step = trainer, trainer.state.global_step
        self._integrations: dict[int, ReportTo] = {}

    @property
    def axis(self) -> int:
        """The Trainer logs a step when it has counted it, and an evaluation with the step before."""
        return self.step + 1 if self._trainer.model.training else self.step

    @property
    def every_n_steps(self) -> int:
        is_by_steps = self._trainer.args.logging_strategy == "steps"
        return int(self._trainer.state.logging_steps) if is_by_steps else _DEFAULT_INTERVAL

    @property
    def is_main(self) -> bool:
        return bool(self._trainer.is_world_process_zero())

    def _outlets(self) -> list[Any]:
        """TensorBoard's callback has a writer only while it is needed."""
        found: list[Any] = []
        for callback in self._trainer.callback_handler.callbacks:
            if hasattr(callback, "tb_writer"):
                found += filter(None, [callback.tb_writer])
            elif any(cls.__module__.startswith("transformers.integrations.") for cls in type(callback).__mro__):
                found.append(self._integrations.setdefault(id(callback), ReportTo(self._trainer, callback)))
        return found


@dataclass
class ReportTo:
    """Our values go to the callback alone. ``Trainer.log`` would also print them, and put them into checkpoints."""

    trainer: Any
    callback: Any

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        trainer = self.trainer
        self.callback.on_log(trainer.args, trainer.state, trainer.control, logs=dict(values), model=trainer.model)


class LoggedLoss:
    """The Trainer divides the sum of the losses by all steps, so a run in which every step fails would log 0.0."""

    def __init__(self) -> None:
        self._counts = {"loss": [0, 0], "train_loss": [0, 0]}
        """By key, since it was last logged: how many steps there were, and how many of them had a loss."""

    def count(self, *, has_a_loss: bool) -> None:
        for counts in self._counts.values():
            counts[0] += 1
            counts[1] += has_a_loss

    def log(self, log: Callable[..., None], logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        is_the_trainers = "learning_rate" in logs or "train_runtime" in logs  # a subclass may log a loss of its own
        for key in logs.keys() & self._counts if is_the_trainers else ():
            (steps, with_a_loss), self._counts[key] = self._counts[key], [0, 0]
            if with_a_loss < steps:
                logs[key] = logs[key] * steps / with_a_loss if with_a_loss else math.nan
        log(logs, *args, **kwargs)
