"""Guard an evaluation whose batches are handed over one at a time, each with the function that runs it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.driver import evaluate
from lightning_nanwatch.guard.evaluation import NamedTensors, StepValues
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.results import EvaluationContext
from lightning_nanwatch.integrations.plain.loop import PlainLoop
from lightning_nanwatch.integrations.plain.results import watched_in
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch


class Evaluation:
    """One loop over the data. No batch is left out whole, since the caller waits for its result."""

    def __init__(self, loop: PlainLoop, guard: Guard, stage: str, epoch: int, batches: float = math.inf) -> None:
        self._loop, self._guard, self._stage, self._epoch = loop, guard, stage, epoch
        self._context = EvaluationContext(batches=batches)
        self._count = 0
        self._total: Tensor | None = None

    def run(self, function: Callable[[Any], Any], micro_batch: MicroBatch) -> Any:
        """It holds no collective."""

        def run(batch: Any, patches: Patches) -> tuple[Any, StepValues]:
            output = self._loop.call(self._in_its_precision(patches, batch), function)
            return output, watched_in(output)

        position = BatchPosition(self._stage, self._loop.step, self._epoch, self._count)
        self._count += 1
        with torch.no_grad():
            result = evaluate(self._guard, position, micro_batch, (function,), self._context, run, lambda _: False)
            self._guard.reporter.attempt("checking an epoch's values", self._add, watched_in(result.output))
        return result.output

    def end(self) -> None:
        """On all ranks."""
        self._guard.evaluation.loop_ended(self._stage, self._mean_loss, lambda name, blank: None)
        self._guard.reporter.flush()

    def _add(self, values: StepValues) -> None:
        if values.kind == "loss":
            loss = values.tensors[0][1].detach().float()
            self._total = loss.clone() if self._total is None else self._total + loss

    def _mean_loss(self) -> NamedTensors:
        return [] if self._total is None else [("loss", self._total / self._count)]

    def _in_its_precision(self, patches: Patches, batch: Any) -> Any:
        precision, root = self._loop.precision, self._loop.module
        if (setting := precision.evaluation) is None:
            return batch
        is_half = precision.has_half_weights
        precision.override(patches, setting)
        for module in [root] if is_half else upcast.modules_named(root, setting.modules):
            patches.enter_context(upcast.stand_in_parameters(module, upcast.widened))
        return copy_nested(batch, upcast.widened) if is_half else batch
