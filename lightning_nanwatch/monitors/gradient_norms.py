"""What ``GradNormLogger`` logs: gradient norms from before any clipping, kept on the device until they are logged.

What is reduced over the ranks depends only on what they share: the settings, and the updates that the step's check has
seen. A rank that could not measure something sends ``UNKNOWN`` instead, and that number is not logged.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Update
from lightning_nanwatch.monitors import layer_shortlist
from lightning_nanwatch.monitors.readings import UNKNOWN, collective_input
from lightning_nanwatch.numerics.host_transfer import HOST, to_host
from lightning_nanwatch.numerics.norms import combine_norms, partial_norms, sum_of_squares
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_MOST_WAITING = 1000


@dataclass(slots=True)
class _UpdateNorms:
    """Of one update. The tensors are this rank's partial norms, and ``None`` if it failed to get them."""

    checked: float
    """The 2-norm that the step's check read."""
    needs_before: bool = False
    """Whether that is not the norm to log."""
    before: Tensor | None = None
    needs_after: bool = False
    """Whether only the norm after the update can tell if it was clipped."""
    after: Tensor | None = None


class _PartialNorms(NamedTuple):
    """This rank's, of some parameters' gradients."""

    param_ids: list[int]
    norms: Tensor


class LoggedSteps(Plugin):
    """Tells whether the running training batch is logged, without asking the loop on the batches between."""

    def __init__(self, reporter: Reporter, every_n_steps: int | None) -> None:
        self.is_logged = False
        self._reporter, self._every_n_steps = reporter, every_n_steps

    def idle_for(self, step: int) -> float:
        return 0 if self.is_logged else self._reporter.until_logged(self._every_n_steps)

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        if recorded.position.stage == "train":
            self.is_logged = self._reporter.is_logged(self._every_n_steps)


class NormLogging(Plugin):
    def __init__(
        self,
        loop: Loop,
        tracker: MutableStateTracker,
        reporter: Reporter,
        names: Sequence[str],
        logged_steps: LoggedSteps,
        norm_type: float,
        max_layers: int | None,
    ) -> None:
        """``names`` are the parameters that get a norm of their own, and are the same on every rank."""
        self._loop, self._tracker, self._reporter, self._names = loop, tracker, reporter, names
        self._logged_steps, self._order = logged_steps, norm_type
        self._ranks = loop.ranks
        self._attempt = functools.partial(reporter.attempt, "logging gradient norms")
        self._shortlist = layer_shortlist.Shortlist(max_layers)
        self._heat_map = HeatMap(names, worst_is_high=True)
        self._clipping = clipping = loop.clipping
        # Gradients that may be clipped before the step's check sees them are measured after the backward pass.
        self._measures_early = clipping.may_be_early and not loop.traits.keeps_update and loop.ranks.flat_shards == 1
        needed = {"after_backward": self._measures_early, "after_update": clipping.is_opaque}
        self.ignores = [hook for hook, is_needed in needed.items() if not is_needed]

        self._early: _PartialNorms | None = None
        self._early_failed = False
        self._loss_scale: float | None = None
        self._step: list[_UpdateNorms] = []
        self._waiting: list[list[_UpdateNorms]] = []
        """The steps that have ended, and have not been counted yet."""
        self._by_update: list[_PartialNorms | None] = []
        self._from_engine: Mapping[str, float] = {}
        self._largest, self._clipped, self._counted = -math.inf, 0.0, 0
        """Since the last logged step, over the steps whose gradients were finite."""
        reporter.dashboard()

    def wants_norms(self) -> bool:
        return self._logged_steps.is_logged

    def after_backward(self) -> None:
        if not self._loop.is_accumulating:
            with_gradients = (param for param in self._loop.module.parameters() if param.grad is not None)
            self._early = self._attempt(self._measure, with_gradients)
            self._early_failed = self._early is None

    def before_update(self, update: Update) -> None:
        """The device is waiting. On most steps the check's own norm is all that is needed."""
        self._loss_scale = update.loss_scale
        if not update.finite:
            return
        self._step.append(norms := _UpdateNorms(update.norm))
        if is_logged := self._logged_steps.is_logged:
            self._from_engine = update.parameter_norms
        if update.has_gradients and (is_logged or self._measures_early or self._order != 2):
            norms.needs_before = True
            measured = self._attempt(self._unscaled_norms, update)
            if is_logged:
                self._by_update.append(measured)
            if measured is not None:
                norms.before = self._attempt(combine_norms, measured.norms, self._order)

    def after_update(self, update: Update) -> None:
        if update.finite and update.still_scaled_by == 1 and update.has_gradients:
            self._step[-1].needs_after = True
            self._step[-1].after = self._attempt(sum_of_squares, gradients_in(update.optimizer), self._ranks.device)

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self._waiting.append(self._step)
        self._step, self._early, self._early_failed = [], None, False
        if self._logged_steps.is_logged:
            self._log()
        elif len(self._waiting) > _MOST_WAITING:
            self._attempt(self._to_host, [])
            self._count_waiting()

    def training_ended(self) -> None:
        self._draw(last=True)

    def _measure(self, parameters: Iterable[Tensor]) -> _PartialNorms:
        # Under tensor parallelism the sums are collectives, so they come before anything that may fail.
        grads = {
            id(param): param.new_zeros(0) if param.grad is None else torch_internals.summed_over_ranks(param.grad)
            for param in parameters
        }
        return _PartialNorms(list(grads), partial_norms(list(grads.values()), self._order, self._ranks.device))

    def _unscaled_norms(self, update: Update) -> _PartialNorms | None:
        if self._early_failed:
            return None
        parameters = parameters_in(update.optimizer)
        owned = [param for param in parameters if param.grad is not None]
        if early := self._early:
            positions = {key: index for index, key in enumerate(early.param_ids)}
            ids = [id(param) for param in owned if id(param) in positions]
            norms, scale = early.norms, update.loss_scale or 1.0
            if ids != early.param_ids:  # indexing with a list would upload it, and wait
                scalars = norms.unbind()
                norms = torch.stack([scalars[positions[key]] for key in ids]) if ids else norms[:0]
        else:
            if self._ranks.flat_shards > 1:  # a rank has no gradient for a parameter that is outside its shard
                owned = [param for param in parameters if param.requires_grad]
            ids, norms = self._measure(owned)
            scale = update.still_scaled_by
        return _PartialNorms(ids, norms / (scale if self._order == math.inf else scale**self._order))

    def _log(self) -> None:
        by_update, from_engine = self._by_update, self._from_engine
        self._by_update, self._from_engine = [], {}
        on_host, count = self._attempt(self._to_host, by_update), len(self._names)
        reduced = self._over_ranks(lambda: self._by_name(on_host), 2 * count, self._order)
        total = self._count_waiting()
        largest, clipped, counted = self._largest, self._clipped, self._counted
        self._largest, self._clipped, self._counted = -math.inf, 0.0, 0

        rows = zip(self._names, reduced[:count], reduced[count:], strict=True)
        norms = {**from_engine, **{name: norm for name, norm, has_grad in rows if has_grad and math.isfinite(norm)}}
        bits = {name: layer_shortlist.bits(norms[name]) for name in self._names if name in norms}
        clips = self._clipping.limit or self._clipping.is_opaque or clipped
        self._reporter.scalars(
            {
                "nanwatch/grad_norm": total,
                "nanwatch/grad_norm_max": largest if counted else None,
                "nanwatch/clip_rate": clipped / counted if clips and counted else None,
                "nanwatch/loss_scale": self._loss_scale,
                **{f"nanwatch.grad_norm/{name}": norms[name] for name in self._shortlist.choose(bits)},
            }
        )
        if bits:
            self._heat_map.add(self._reporter.step(), {name: value * math.log10(2) for name, value in bits.items()})
        self._draw(last=False)

    def _to_host(self, by_update: list[_PartialNorms | None]) -> list[_PartialNorms | None]:
        """The norms of the waiting steps come along, in the same transfer."""
        waiting = [norms for step in self._waiting for norms in step if norms.needs_before or norms.needs_after]
        tensors = [partial.norms for partial in by_update if partial]
        tensors += [tensor for norms in waiting for tensor in (norms.before, norms.after) if tensor is not None]
        on_host = iter(to_host(tensors))
        by_update = [partial and _PartialNorms(partial.param_ids, next(on_host)) for partial in by_update]
        for norms in waiting:
            norms.before = None if norms.before is None else next(on_host)
            norms.after = None if norms.after is None else next(on_host)
        return by_update

    def _by_name(self, by_update: list[_PartialNorms | None] | None) -> Tensor:
        """Two rows: each name's partial norm, and whether this rank has a gradient for it."""
        named = self._tracker.parameters
        columns = {id(named[name]): index for index, name in enumerate(self._names) if name in named}
        table = np.zeros((2, len(self._names)))
        for partial in [None] if by_update is None else by_update:
            if partial is None:
                table.fill(UNKNOWN)
                break
            for key, norm in zip(partial.param_ids, partial.norms.tolist(), strict=True):
                if key in columns:
                    table[:, columns[key]] = norm, 1.0
        return torch.from_numpy(table)

    def _count_waiting(self) -> float | None:
        """Count the waiting steps, which are on the host, and return the last one's total norm."""
        steps, self._waiting = self._waiting, []
        updates = [norms for step in steps for norms in step]
        befores = iter(self._totals([norms.before for norms in updates if norms.needs_before], self._order))
        afters = iter(self._totals([norms.after for norms in updates if norms.needs_after], 2))
        total = None
        for step in steps:
            before = [next(befores) if norms.needs_before else norms.checked for norms in step]
            after = [next(afters) if norms.needs_after else norms.checked for norms in step]
            total = _joint_norm(before, self._order) if step else None
            if total is not None:
                self._largest = max(self._largest, total)
                self._clipped += max(map(self._was_clipped, step, before, after))
                self._counted += 1
        return total

    def _totals(self, partials: list[Tensor | None], order: float) -> list[float]:
        def stacked() -> Tensor:
            numbers = [UNKNOWN if partial is None else partial.item() for partial in partials]
            return torch.tensor(numbers, dtype=torch.float64, device=HOST)

        return self._over_ranks(stacked, len(partials), order)

    def _over_ranks(self, make: Callable[[], Tensor], length: int, order: float) -> list[float]:
        """The whole norms, of which ``make`` gives this rank's parts."""
        if not length:
            return []
        device = self._ranks.device if self._ranks.size > 1 else HOST
        return self._ranks.whole_norms(collective_input(self._attempt, make, length, device), order)

    def _was_clipped(self, norms: _UpdateNorms, before: float, after: float) -> float:
        """1, 0 or ``UNKNOWN``."""
        limit, checked = self._clipping.limit, norms.checked
        sees_hooks = self._measures_early and self._order == 2 and self._ranks.size == 1
        if not math.isfinite(after) or sees_hooks and not math.isfinite(before):
            return UNKNOWN
        by_lightning = bool(limit and not self._clipping.is_opaque and checked > limit)
        return float(by_lightning or sees_hooks and before > checked * 1.001 or after < checked * 0.9999)

    def _draw(self, *, last: bool) -> None:
        if self._heat_map.is_due(last=last):
            top = math.ceil(self._heat_map.usual_peak()) + 1
            scale = Scale("Gradient norm", top - 6, top, "1e{:.0f}")
            self._reporter.heat_map("nanwatch/grad_norm_map", self._heat_map, scale)


def _joint_norm(norms: list[float], order: float) -> float:
    return max(norms) if order == math.inf or len(norms) == 1 else sum(norm**order for norm in norms) ** (1 / order)
