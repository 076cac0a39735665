"""Mistakes of set-up that make no NaN at first, or none at all. Each gets one warning with its fix."""

import math
import warnings

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_nanwatch.base.loop_terms import LoopTerms
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Update
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.norms import partial_norms
from lightning_nanwatch.numerics.value_range import dtype_name
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

UPDATES = 10
"""How many updates may pass without effect. A warm-up starts at a learning rate of 0, but does not stay there."""


class StartupChecks(Plugin):
    def __init__(self, loop: Loop, tracker: MutableStateTracker, terms: LoopTerms) -> None:
        self._loop, self._tracker, self._terms = loop, tracker, terms
        self._dtypes: dict[str, torch.dtype] | None = None
        self._first_norms: Tensor | None = None
        self._updates = 0
        self._has_nonzero_lr = False
        self._warned: set[str] = set()

    def idle_for(self, step: int) -> float:
        return math.inf if self._updates >= UPDATES else 0

    def before_step(self, recorded: RecordedBatch) -> None:
        if self._updates >= UPDATES:
            return
        parameters = self._tracker.parameters
        if self._dtypes is None:
            self._check_parameters({name: param for name, param in parameters.items() if param.requires_grad})
        self._dtypes = {name: parameter.dtype for name, parameter in parameters.items()}

    def before_update(self, update: Update) -> None:
        if self._updates >= UPDATES:
            return
        self._check_dtypes()
        if self._first_norms is None:
            self._first_norms = self._l1_norms()
        self._has_nonzero_lr |= any(
            group.get("lr") is None or group["lr"] != 0 for group in update.optimizer.param_groups
        )

    def after_update(self, update: Update) -> None:
        self._updates += 1
        if self._updates != UPDATES:
            return
        if not self._has_nonzero_lr:
            self._warn(
                "lr",
                f"The learning rate has been 0 for the first {UPDATES} updates. Check the optimizer's lr, and "
                f"{self._terms.warm_up}.",
            )
        elif self._first_norms is not None and torch.equal(self._first_norms, self._l1_norms()):
            self._warn(
                "still",
                f"No weight has moved in the first {UPDATES} updates. Check that the loss depends on the optimizer's "
                f"parameters (no detach, no model replaced after {self._terms.optimizer_setup}), and that the learning "
                "rate is not too small for their dtype.",
            )

    def _check_parameters(self, trainable: dict[str, Tensor]) -> None:
        halves = [name for name, parameter in trainable.items() if parameter.dtype == torch.float16]
        if halves and self._loop.precision.name.endswith("mixed"):
            self._warn(
                "half",
                f"Mixed precision expects float32 parameters, but these are float16: {listed(halves, most=3)}. Load "
                "the model in float32, or call .float() on it; autocast does the casting.",
            )
        owned = {id(parameter) for optimizer in self._loop.optimizers for parameter in parameters_in(optimizer)}
        if orphans := [name for name, parameter in trainable.items() if id(parameter) not in owned]:
            self._warn(
                "orphans",
                f"No optimizer owns these trainable parameters, so they will never learn: {listed(orphans, most=3)}. "
                f"Add them in {self._terms.optimizer_setup}, or freeze them with requires_grad_(False).",
            )

    def _check_dtypes(self) -> None:
        for name, parameter in self._tracker.parameters.items():
            before = (self._dtypes or {}).get(name, parameter.dtype)
            if before != parameter.dtype:
                self._warn(
                    "cast",
                    f"{name} changed from {dtype_name(before)} to {dtype_name(parameter.dtype)} during a step, and the "
                    "optimizer's state follows it. Remove the .half() or .to() call, and set "
                    f"{self._terms.mixed_precision}.",
                )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._warned and self._loop.ranks.rank == 0:
            self._warned.add(topic)
            warnings.warn(f"NanWatch: {message}", stacklevel=1)

    def _l1_norms(self) -> Tensor:
        """Each parameter's 1-norm, which any update changes. A copy of the weights would be too large."""
        trainable = [param for param in self._tracker.parameters.values() if param.requires_grad and not is_lazy(param)]
        return partial_norms(trainable, 1, self._loop.ranks.device)
