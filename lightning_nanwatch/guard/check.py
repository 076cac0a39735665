"""Check: sum on the device, read once, and look closer only if a sum is not finite."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base import errors, torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, named_gradients
from lightning_nanwatch.diagnosis.replay_protocol import Symptom, previously_finite, symptom_label, symptoms
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.exceptions import is_device_assert
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Fault, Update
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.numerics.norms import SumOfSquares, exact_norm, plain_sum, total_of
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.early_writes import EarlyWrites
from lightning_nanwatch.state.mutable_state import MutableStateTracker

_SUMS = ("gradients", "buffers", "loss", "last update", "scale", "overflow")
_SUMMING = "summing a step"


class CheckResult(NamedTuple):
    loss: float | None
    norm: float
    update: Update | None
    fault: Fault | None = None
    doubts_last_update: bool = False
    """Whether the weights' sum after the update before this one is not finite."""


class PendingUpdate(NamedTuple):
    optimizer: Optimizer | None
    position: int = 0
    """Of the optimizer, among the loop's."""
    scaler: GradScaler | None = None
    gradients: Mapping[str, Tensor] = {}
    """Without an optimizer, only these are seen."""


@dataclass
class Check:
    """It may not fail: where its sums do, it looks at each tensor, and where that fails too, the step has a fault."""

    loop: Loop
    tracker: MutableStateTracker
    early_writes: EarlyWrites
    diagnoser: Diagnoser
    asserts: AssertFlags
    reporter: Reporter

    def __post_init__(self) -> None:
        self._ranks = ranks = self.loop.ranks
        self._summers: defaultdict[str, SumOfSquares] = defaultdict(lambda: SumOfSquares(ranks.device))
        self._zero = plain_sum([], ranks.device)

    def __call__(self, step: OpenStep, pending: PendingUpdate, last_update: Tensor | None) -> CheckResult:
        """One collective and one host read."""
        ranks, (optimizer, index, scaler, _) = self._ranks, pending
        if step.is_sampled:
            self._summers.clear()
        flags = torch_internals.overflow_flags(scaler, optimizer) if scaler else []
        scale = scaler and torch_internals.scale_on_device(scaler)
        try:
            sums = self._sums(step, pending, last_update, scale, flags)
        except Exception as error:
            self.reporter.failed(_SUMMING, error)
            sums = torch.full((len(_SUMS),), math.nan, device=ranks.device)
        read = dict(zip(_SUMS, (ranks.mean(sums) if ranks.size > 1 else sums).tolist(), strict=True))
        if flags and math.isfinite(read["overflow"]):
            torch_internals.set_scaler_overflow(scaler, optimizer, overflow=read["overflow"] > 0)
        fault, norm = None, math.sqrt(read["gradients"] * ranks.flat_shards)
        if not math.isfinite(norm + read["buffers"] + read["loss"]):  # no symptom yet: a sum of finite values overflows
            # A hook can make gradients non-finite after the GradScaler has looked at them.
            is_skipped = not flags or read["overflow"] > 0
            fault = self._fault_or_unchecked(step, pending if is_skipped else pending._replace(scaler=None))
            if not math.isfinite(norm) and optimizer is not None and not (fault and fault.bad_gradients):
                norm = self.reporter.attempt(_SUMMING, ranks.all_ranks, self._exact_norm, optimizer) or math.nan
        loss, update = read["loss"] if step.losses else None, None
        if optimizer is not None:
            loss_scale = None if scale is None else read["scale"]
            scaled_by = 1.0 if flags else loss_scale or 1.0
            position, finite = step.batches[-1].position, math.isfinite(norm + (loss or 0.0))
            update = Update(
                optimizer,
                index,
                position,
                loss,
                norm / scaled_by,
                finite,
                loss_scale,
                scaled_by,
                buffer_norm=math.sqrt(read["buffers"]),
            )
        return CheckResult(loss, norm, update, fault, not math.isfinite(read["last update"]))

    def _sums(
        self, step: OpenStep, pending: PendingUpdate, last_update: Tensor | None, scale: object, flags: list[Tensor]
    ) -> Tensor:
        """Those of ``_SUMS``: the same number of them on every rank, whatever each has seen."""
        device, zero = self._ranks.device, self._zero
        gradients = list(pending.gradients.values()) if pending.optimizer is None else gradients_in(pending.optimizer)
        buffers = self.tracker.guarded_buffers() | self.early_writes.guarded
        losses = [*map(itemgetter(1), step.losses), *self.asserts.used.values()]
        sums = (
            self._summers["gradients"](gradients) if gradients else zero,
            self._summers["buffers"](list(buffers.values())) if buffers else zero,
            plain_sum(losses, device) if losses else zero,
            zero if last_update is None else last_update,
            plain_sum([scale], device) if isinstance(scale, Tensor) else zero,
            plain_sum(flags, device) if flags else zero,
        )
        return torch.stack(sums)

    def _exact_norm(self, optimizer: Optimizer) -> float:
        return exact_norm(gradients_in(optimizer), self._ranks.mean) * math.sqrt(self._ranks.flat_shards)

    def _fault_or_unchecked(self, step: OpenStep, pending: PendingUpdate) -> Fault | None:
        try:
            return self._ranks.all_ranks(self._fault, step, pending)
        except Exception as error:
            if is_device_assert(error):
                raise
            symptom = Symptom("unchecked", type(error).__name__)
            blank = step.batches[-1].position.blank_incident(self._ranks, symptom, self.loop.step)
            cause = f"looking for non-finite values raised {errors.describe(error)}"
            return Fault(symptom, self.loop.step, incident=replace(blank, cause=cause))

    def _fault(self, step: OpenStep, pending: PendingUpdate) -> Fault | None:
        """``pending`` has a GradScaler if that will skip non-finite gradients by itself."""
        optimizer, _, scaler, gradients = pending
        if optimizer is not None:
            gradients = named_gradients(self.tracker.parameters.items(), optimizer)
        by_rank = self._ranks.gather((self._symptoms(step, gradients), step.raised))
        found = [(rank, *pair) for rank, (own, _) in enumerate(by_rank) for pair in own]
        if not found:
            return None
        bad_gradients = tuple(dict.fromkeys(name for _, symptom, name in found if symptom.kind == "gradient"))
        bad_losses = frozenset(position for position, loss in step.losses if non_finite_kind(loss))
        for rank, (_, incident) in enumerate(by_rank):
            if incident is not None:
                symptom = Symptom("exception", incident.symptom or "")
                return Fault(symptom, self.loop.step, rank, frozenset(), bad_gradients, bad_losses, incident=incident)
        order = ["argument", "loss", *(["buffer", "gradient"] if scaler else ["gradient", "buffer"])]
        rank, symptom, _ = min(found, key=lambda entry: order.index(entry[1].kind))
        non_finite = frozenset(name for _, other, name in found if other.kind == symptom.kind)
        kinds = {other.kind for _, other, _ in found}
        is_infinite_buffer = kinds == {"buffer"} and all(other.worst == "inf" for _, other, _ in found)
        if is_infinite_buffer and self.diagnoser.is_constant_infinity(step.batches):
            self.tracker.stop_guarding(set(non_finite))
            return None
        # An automatic step whose update went past the optimizer is checked when the loop has counted it.
        is_counted = optimizer is None and not self.loop.traits.is_manual
        return Fault(
            symptom,
            step.batches[-1].position.step if is_counted else self.loop.step,
            None if symptom.kind == "gradient" else rank,  # by now every rank has the bad gradients
            non_finite,
            bad_gradients,
            bad_losses,
            is_harmless=optimizer is not None and kinds == {"loss"},
            may_be_cleaned=bool(bad_gradients) and scaler is None and kinds <= {"loss", "gradient"},
            losses=tuple(total_of(loss) for _, loss in reversed(step.losses)) if step.updated else None,
            scaler_state=scaler.state_dict() if scaler is not None and symptom.kind == "gradient" else None,
        )

    def _symptoms(self, step: OpenStep, gradients: Mapping[str, Tensor]) -> list[tuple[Symptom, str]]:
        """Of the losses only the first, at which a replay ends."""
        before = step.batches[0].undo_point.copies() | step.weights.copies()
        buffers = self.tracker.guarded_buffers() | self.early_writes.guarded
        losses = [(symptom, at) for at, loss in step.losses for symptom, _ in symptoms("loss", [("loss", loss)])]
        others = (
            *symptoms("argument", self.asserts.take()),
            *symptoms("gradient", gradients.items()),
            *symptoms("buffer", previously_finite(buffers, before)),
        )
        found = [*losses[:1], *((symptom, 0) for symptom, _ in others)]
        return [(symptom, symptom_label(symptom, self._ranks.rank, at)) for symptom, at in found]
