"""Check: sum on the device, read once, and look closer only if a sum is not finite."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_nanwatch.base import errors, torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, named_gradients
from lightning_nanwatch.diagnosis.replay_protocol import Symptom, previously_finite, symptom_label, symptoms
from lightning_nanwatch.guard import dead_device
from lightning_nanwatch.guard.listener import Update
from lightning_nanwatch.guard.open_step import OpenStep
from lightning_nanwatch.guard.verdicts import Fault
from lightning_nanwatch.numerics.device_asserts import AssertFlags
from lightning_nanwatch.numerics.norms import SumOfSquares, exact_norm, plain_sum, total_of
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.early_writes import EarlyWrites
from lightning_nanwatch.state.mutable_state import MutableStateTracker

_SUMS = ("gradients", "buffers", "loss", "last update", "scale", "overflow")


class Reading(NamedTuple):
    loss: float | None
    norm: float
    update: Update | None
    fault: Fault | None = None
    doubts_last_update: bool = False
    """Whether the weights' sum after the update before this one is not finite."""


class Check:
    """It may not fail: where its sums do, it looks at each tensor, and where that fails too, the step has a fault."""

    def __init__(
        self,
        loop: Loop,
        survey: MutableStateTracker,
        early: EarlyWrites,
        reporter: Reporter,
        is_meant: Callable[[OpenStep], bool],
    ) -> None:
        """``is_meant`` tells whether the step wrote a buffer's infinity as a constant."""
        self._loop, self._ranks, self._survey, self._early = loop, loop.ranks, survey, early
        self._reporter, self._is_meant = reporter, is_meant
        self._summers: defaultdict[str, SumOfSquares] = defaultdict(lambda: SumOfSquares(loop.ranks.device))
        self.asserts = AssertFlags([], training=True)
        self._zero = plain_sum([], loop.ranks.device)

    def __call__(
        self,
        step: OpenStep,
        optimizer: Optimizer | None,
        scaler: GradScaler | None,
        last_update: Tensor | None,
        gradients: Mapping[str, Tensor] | None = None,
    ) -> Reading:
        """One collective and one host read. Without an optimizer, only the ``gradients`` that are given are seen."""
        if step.is_surveyed:
            self._summers.clear()
        try:
            own = self._sums(step, optimizer, scaler, last_update, gradients)
        except Exception as error:
            self._reporter.failed("summing a step", error)
            own = torch.full((len(_SUMS),), math.nan, device=self._ranks.device)
        read = dict(zip(_SUMS, (self._ranks.mean(own) if self._ranks.size > 1 else own).tolist(), strict=True))
        fault, suspects = None, set()
        if not math.isfinite(sum(read.values())):  # a sum overflows on finite values too, so that is no symptom yet
            suspects = {name for name, value in read.items() if not math.isfinite(value)}
        is_unscaled = scaler is not None and bool(torch_internals.overflow_flags(scaler, optimizer))
        if is_unscaled and "overflow" not in suspects:
            torch_internals.set_scaler_overflow(scaler, optimizer, overflow=read["overflow"] > 0)
        if suspects and suspects & {"gradients", "buffers", "loss"}:
            # A hook can spoil the gradients after the scaler has looked at them.
            skipping = None if is_unscaled and not read["overflow"] > 0 else scaler
            fault = self._fault_or_unchecked(step, optimizer, skipping, gradients)
        norm = math.sqrt(read["gradients"] * self._ranks.flat_shards)
        if "gradients" in suspects and optimizer is not None and not (fault and fault.bad_gradients):
            norm = self._reporter.attempt("summing a step", self._ranks.all_ranks, self._exact, optimizer) or math.nan
        loss, update = read["loss"] if step.losses else None, None
        if optimizer is not None:
            scale = (
                read["scale"] if scaler is not None and torch_internals.scale_on_device(scaler) is not None else None
            )
            scaled_by = 1.0 if is_unscaled else scale or 1.0
            optimizers = self._loop.optimizers
            index = optimizers.index(optimizer) if optimizer in optimizers else 0
            place, finite = step.records[-1].place, math.isfinite(norm + (loss or 0.0))
            update = Update(optimizer, index, place, loss, norm / scaled_by, scale, scaled_by, finite=finite)
        return Reading(loss, norm, update, fault, "last update" in suspects)

    def _sums(
        self,
        step: OpenStep,
        optimizer: Optimizer | None,
        scaler: GradScaler | None,
        last_update: Tensor | None,
        gradients: Mapping[str, Tensor] | None,
    ) -> Tensor:
        """Those of ``_SUMS``: the same number of them on every rank, whatever each has seen."""
        device, zero = self._ranks.device, self._zero
        scale = scaler and torch_internals.scale_on_device(scaler)
        flags = torch_internals.overflow_flags(scaler, optimizer) if scaler else []
        visible = list((gradients or {}).values()) if optimizer is None else gradients_in(optimizer)
        buffers = self._survey.guarded_buffers() | self._early.guarded
        losses = [*map(itemgetter(1), step.losses), *self.asserts.used.values()]
        found = (
            self._summers["gradients"](visible) if visible else zero,
            self._summers["buffers"](list(buffers.values())) if buffers else zero,
            plain_sum(losses, device) if losses else zero,
            zero if last_update is None else last_update,
            plain_sum([scale], device) if isinstance(scale, Tensor) else zero,
            plain_sum(flags, device) if flags else zero,
        )
        return torch.stack(found)

    def _exact(self, optimizer: Optimizer) -> float:
        return exact_norm(gradients_in(optimizer), self._ranks.mean) * math.sqrt(self._ranks.flat_shards)

    def _fault_or_unchecked(
        self, step: OpenStep, optimizer: Optimizer | None, scaler: GradScaler | None, given: Mapping[str, Tensor] | None
    ) -> Fault | None:
        try:
            return self._ranks.all_ranks(self._fault, step, optimizer, scaler, given)
        except Exception as error:
            if dead_device.is_assert(error):
                raise
            symptom = Symptom("unchecked", type(error).__name__)
            blank = step.records[-1].place.blank_incident(self._ranks, symptom, self._loop.step)
            cause = f"looking for non-finite values raised {errors.describe(error)}"
            return Fault(symptom, self._loop.step, incident=dataclasses.replace(blank, cause=cause))

    def _fault(
        self, step: OpenStep, optimizer: Optimizer | None, scaler: GradScaler | None, given: Mapping[str, Tensor] | None
    ) -> Fault | None:
        """``scaler`` is given if it will skip non-finite gradients by itself."""
        gradients = (given or {}) if optimizer is None else named_gradients(self._survey.parameters.items(), optimizer)
        everyone = self._ranks.gather((self._symptoms(step, gradients), step.raised))
        found = [(rank, *pair) for rank, (own, _) in enumerate(everyone) for pair in own]
        if not found:
            return None
        bad_gradients = tuple(dict.fromkeys(name for _, symptom, name in found if symptom.kind == "gradient"))
        bad_losses = frozenset(position for position, loss in step.losses if non_finite_kind(loss))
        for rank, (_, incident) in enumerate(everyone):
            if incident is not None:
                symptom = Symptom("exception", incident.symptom or "")
                found_so_far = Fault(symptom, self._loop.step, rank, frozenset(), bad_gradients)
                return dataclasses.replace(found_so_far, incident=incident, bad_losses=bad_losses)
        order = ["argument", "loss", *(["buffer", "gradient"] if scaler else ["gradient", "buffer"])]
        rank, symptom, _ = min(found, key=lambda each: order.index(each[1].kind))
        spoiled = frozenset(name for _, each, name in found if each.kind == symptom.kind)
        if all(each.kind == "buffer" and each.worst == "inf" for _, each, _ in found) and self._is_meant(step):
            self._survey.stop_guarding(set(spoiled))
            return None
        kinds = {symptom.kind for _, symptom, _ in found}
        is_harmless = optimizer is not None and kinds == {"loss"}
        # An automatic step whose update went past the optimizer is checked when the loop has counted it.
        is_counted = optimizer is None and not self._loop.traits.is_manual
        return Fault(
            symptom,
            step.records[-1].place.step if is_counted else self._loop.step,
            None if symptom.kind == "gradient" else rank,  # by now every rank has the bad gradients
            spoiled,
            bad_gradients,
            is_harmless,
            may_be_cleaned=bool(bad_gradients) and scaler is None and kinds <= {"loss", "gradient"},
            losses=tuple(total_of(loss) for _, loss in reversed(step.losses)) if step.updated else None,
            scaler_state=scaler.state_dict() if scaler is not None and symptom.kind == "gradient" else None,
            bad_losses=bad_losses,
        )

    def _symptoms(self, step: OpenStep, gradients: Mapping[str, Tensor]) -> list[tuple[Symptom, str]]:
        """Of the losses only the first, at which a replay ends."""
        before = step.records[0].state.copies() | step.weights.copies()
        losses = [(each, position) for position, loss in step.losses for each, _ in symptoms("loss", [("loss", loss)])]
        others = (
            *symptoms("argument", self.asserts.take()),
            *symptoms("gradient", gradients.items()),
            *symptoms("buffer", previously_finite(self._survey.guarded_buffers() | self._early.guarded, before)),
        )
        found = [*losses[:1], *((symptom, 0) for symptom, _ in others)]
        return [(symptom, symptom_label(symptom, self._ranks.rank, position)) for symptom, position in found]
