"""The tags of ``GradNormLogger``.

Gradient norms as they were before anything clipped them, kept on the device until they are logged.

What is reduced over the ranks depends only on what they share: the settings, and the updates that the step's check has
seen. A rank that could not measure something sends ``UNKNOWN`` in its place, and that number is not logged.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import gradients_in, parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Update
from lightning_nanwatch.monitors import layer_shortlist
from lightning_nanwatch.monitors.readings import UNKNOWN, Attempt, contribution
from lightning_nanwatch.numerics.host_transfer import HOST, to_host
from lightning_nanwatch.numerics.norms import combined, partial_norms, sum_of_squares
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_MOST_WAITING = 1000


@dataclass(slots=True)
class _Measurement:
    """Of one update. The tensors are this rank's partial norms, and ``None`` if it failed to get them."""

    checked: float
    """The 2-norm that the step's check read."""
    needs_own: bool
    """Whether that is not the norm to log."""
    own: Tensor | None = None
    needs_after: bool = False
    """Whether only the norm after the update can tell if it was clipped."""
    after: Tensor | None = None


@dataclass(frozen=True)
class _Parts:
    """This rank's partial norms of some parameters' gradients, which are known by their ids."""

    ids: list[int]
    norms: Tensor


@dataclass(frozen=True)
class Norms:
    total: float | None
    by_parameter: dict[str, float]
    largest_total: float | None
    """Since the last time, over the steps whose gradients were finite."""
    clip_rate: float | None


class GradientNorms:
    def __init__(
        self, loop: Loop, survey: MutableStateTracker, order: float, names: Sequence[str], attempt: Attempt
    ) -> None:
        """``names`` are the parameters that get a norm of their own, and are the same on every rank."""
        self._loop, self._survey, self._ranks, self._device = loop, survey, loop.ranks, loop.ranks.device
        self._order, self._names, self._attempt = order, names, attempt
        self._meeting_place = self._device if self._ranks.size > 1 else HOST
        clipping = loop.clipping
        # Gradients that may be clipped before the step's check sees them are measured after the backward pass.
        self.measures_early = clipping.may_be_early and not loop.traits.keeps_update and loop.ranks.flat_shards == 1
        self._limit, self.measures_after = clipping.limit, clipping.is_opaque
        self._after_backward: _Parts | None = None
        self._missed_backward = False
        self._step: list[_Measurement] = []
        self._steps: list[list[_Measurement]] = []
        self._parts: list[_Parts | None] = []
        self._given: dict[str, float] = {}
        self._largest, self._clipped, self._counted = -math.inf, 0.0, 0

    def after_backward(self) -> None:
        if self.measures_early and not self._loop.is_accumulating:
            self._missed_backward = True
            self._after_backward = self._measure(
                each for each in self._loop.module.parameters() if each.grad is not None
            )
            self._missed_backward = False

    def before_update(self, update: Update, by_parameter: bool) -> None:
        if not update.finite:
            return
        needs_own = update.has_gradients and (self.measures_early or self._order != 2 or by_parameter)
        self._step.append(measurement := _Measurement(update.norm, needs_own))
        self._given = dict(update.parameter_norms)
        measured = self._attempt(self._partial_norms, update) if needs_own else None
        if needs_own and by_parameter:
            self._parts.append(measured)
        if measured is not None:
            measurement.own = combined(measured.norms, self._order)

    def after_update(self, update: Update) -> None:
        if self.measures_after and update.finite and update.still_scaled_by == 1 and update.has_gradients:
            self._step[-1].needs_after = True
            self._step[-1].after = sum_of_squares(gradients_in(update.optimizer), self._device)

    def end_step(self) -> None:
        self._steps.append(self._step)
        self._step, self._after_backward, self._missed_backward = [], None, False
        if len(self._steps) > _MOST_WAITING:
            self._attempt(self._fetched, [])
            self._settle()

    def take(self) -> Norms:
        """The step that has just ended, and what has happened since the last call."""
        parts: list[_Parts | None] | None = self._parts
        given, self._parts, self._given = self._given, [], {}
        count = len(self._names)
        parts = self._attempt(self._fetched, parts)
        table = contribution(self._attempt, lambda: self._by_name(parts), 2 * count, self._meeting_place)
        pooled = self._ranks.whole_norms(table, self._order) if count else []
        total = self._settle()
        rows = zip(self._names, pooled[:count], pooled[count:], strict=True)
        by_parameter = given | {name: norm for name, norm, seen in rows if seen and math.isfinite(norm)}
        clips = bool(self._limit) or self.measures_after or self._clipped
        rate = self._clipped / self._counted if clips and self._counted else None
        taken = Norms(total, by_parameter, self._largest if self._counted else None, rate)
        self._largest, self._clipped, self._counted = -math.inf, 0.0, 0
        return taken

    def _measure(self, parameters: Iterable[Tensor]) -> _Parts:
        # Under tensor parallelism the sums are collectives, so they come before anything that may fail.
        gradients = {
            id(each): each.new_zeros(0) if each.grad is None else torch_internals.summed_over_ranks(each.grad)
            for each in parameters
        }
        return _Parts(list(gradients), partial_norms(list(gradients.values()), self._order, self._device))

    def _partial_norms(self, update: Update) -> _Parts | None:
        """Of the optimizer's gradients, unscaled."""
        if self._missed_backward:
            return None
        parameters = parameters_in(update.optimizer)
        owned = [each for each in parameters if each.grad is not None]
        if early := self._after_backward:
            positions = {key: index for index, key in enumerate(early.ids)}
            ids = [id(each) for each in owned if id(each) in positions]
            norms = early.norms
            if ids != early.ids:  # indexing with a list would upload it, and wait
                each = norms.unbind()
                norms = torch.stack([each[positions[key]] for key in ids]) if ids else norms[:0]
            return _Parts(ids, norms / self._power(update.loss_scale or 1.0))
        if self._ranks.flat_shards > 1:  # a rank has no gradient for a parameter that is outside its shard
            owned = [each for each in parameters if each.requires_grad]
        scaled = self._measure(owned)
        return _Parts(scaled.ids, scaled.norms / self._power(update.still_scaled_by))

    def _fetched(self, parts: list[_Parts | None]) -> list[_Parts | None]:
        """These on the host. The norms of the waiting steps come along, in the same transfer."""
        waiting = [each for step in self._steps for each in step]
        tensors = [each.norms for each in parts if each]
        tensors += [tensor for each in waiting for tensor in (each.own, each.after) if tensor is not None]
        arrived = iter(to_host(tensors))
        parts = [each and _Parts(each.ids, next(arrived)) for each in parts]
        for each in waiting:
            each.own, each.after = (None if tensor is None else next(arrived) for tensor in (each.own, each.after))
        return parts

    def _by_name(self, parts: list[_Parts | None] | None) -> Tensor:
        """Two rows: each name's partial norm, and whether this rank has a gradient for it."""
        named = self._survey.parameters
        columns = {id(named[name]): index for index, name in enumerate(self._names) if name in named}
        table = torch.zeros(2, len(self._names), dtype=torch.float64, device=HOST)
        for each in [None] if parts is None else parts:
            if each is None:
                return table.fill_(UNKNOWN)
            chosen = [position for position, key in enumerate(each.ids) if key in columns]
            into = [columns[each.ids[position]] for position in chosen]
            table[0, into], table[1, into] = each.norms[chosen].double(), 1.0
        return table

    def _settle(self) -> float | None:
        """Count the waiting steps, which have been fetched, and return the last one's total."""
        steps, self._steps, total = self._steps, [], None
        waiting = [each for step in steps for each in step]
        owns = iter(self._whole([each.own for each in waiting if each.needs_own], self._order))
        afters = iter(self._whole([each.after for each in waiting if each.needs_after], 2))
        for step in steps:
            totals = [next(owns) if each.needs_own else each.checked for each in step]
            ends = [next(afters) if each.needs_after else each.checked for each in step]
            total = _joint_norm(totals, self._order) if totals else None
            if total is not None:
                self._largest, self._counted = max(self._largest, total), self._counted + 1
                self._clipped += max(map(self._was_clipped, step, totals, ends))
        return total

    def _whole(self, parts: list[Tensor | None], order: float) -> list[float]:
        def stacked() -> Tensor:
            numbers = [UNKNOWN if each is None else each.item() for each in parts]
            return torch.tensor(numbers, dtype=torch.float64, device=HOST)

        if not parts:
            return []
        return self._ranks.whole_norms(contribution(self._attempt, stacked, len(parts), self._meeting_place), order)

    def _was_clipped(self, measurement: _Measurement, before: float, after: float) -> float:
        """1, 0 or ``UNKNOWN``."""
        limit, checked = self._limit, measurement.checked
        shows_hooks = self.measures_early and self._order == 2 and self._ranks.size == 1
        if not math.isfinite(after) or shows_hooks and not math.isfinite(before):
            return UNKNOWN
        by_lightning = bool(limit and not self.measures_after and checked > limit)
        return float(by_lightning or shows_hooks and before > checked * 1.001 or after < checked * 0.9999)

    def _power(self, value: float) -> float:
        return value if self._order == math.inf else value**self._order


def _joint_norm(norms: list[float], order: float) -> float:
    return max(norms) if order == math.inf or len(norms) == 1 else sum(each**order for each in norms) ** (1 / order)


_WORK = "logging gradient norms"


class LoggedSteps(Plugin):
    """Tells whether the running training batch is logged, without asking the loop on the batches between."""

    def __init__(self, reporter: Reporter, every_n_steps: int | None) -> None:
        self.is_logged = False
        self._reporter, self._every_n_steps = reporter, every_n_steps

    def idle_for(self, step: int) -> float:
        return 0 if self.is_logged else self._reporter.until_logged(self._every_n_steps)

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        if record.position.stage == "train":
            self.is_logged = self._reporter.is_logged(self._every_n_steps)


class NormLogging(Plugin):
    def __init__(
        self,
        loop: Loop,
        survey: MutableStateTracker,
        reporter: Reporter,
        names: Sequence[str],
        steps: LoggedSteps,
        norm_type: float,
        max_layers: int | None,
    ) -> None:
        self._reporter, self._names = reporter, names
        self._attempt = functools.partial(reporter.attempt, _WORK)
        self._norms = GradientNorms(loop, survey, norm_type, names, self._attempt)
        self._shortlist = layer_shortlist.Shortlist(max_layers)
        self._heat = HeatMap(names, worst_is_high=True)
        self._loss_scale: float | None = None
        self._steps = steps
        needed = {"after_backward": self._norms.measures_early, "after_update": self._norms.measures_after}
        self.ignores = [event for event, is_needed in needed.items() if not is_needed]
        self._reporter.dashboard()

    def after_backward(self) -> None:
        self._attempt(self._norms.after_backward)

    def wants_norms(self) -> bool:
        return self._steps.is_logged

    def before_update(self, update: Update) -> None:
        self._loss_scale = update.loss_scale
        try:
            self._norms.before_update(update, self._steps.is_logged)
        except Exception as error:
            self._reporter.failed(_WORK, error)

    def after_update(self, update: Update) -> None:
        self._attempt(self._norms.after_update, update)

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        self._norms.end_step()
        if self._steps.is_logged:
            self._attempt(self._log, self._norms.take())

    def training_ended(self) -> None:
        self._attempt(lambda: self._draw(last=True))

    def _log(self, norms: Norms) -> None:
        by_parameter = {name: norms.by_parameter[name] for name in self._names if name in norms.by_parameter}
        bits = {name: layer_shortlist.bits(norm) for name, norm in by_parameter.items()}
        self._reporter.scalars(
            {
                "nanwatch/grad_norm": norms.total,
                "nanwatch/grad_norm_max": norms.largest_total,
                "nanwatch/clip_rate": norms.clip_rate,
                "nanwatch/loss_scale": self._loss_scale,
                **{f"nanwatch.grad_norm/{name}": by_parameter[name] for name in self._shortlist.choose(bits)},
            }
        )
        if bits:
            self._heat.add(self._reporter.step(), {name: value * math.log10(2) for name, value in bits.items()})
        self._draw(last=False)

    def _draw(self, *, last: bool) -> None:
        if self._heat.is_due(last=last):
            top = math.ceil(self._heat.usual_peak()) + 1
            self._reporter.heat_map(
                "nanwatch/grad_norm_map", self._heat, Scale("Gradient norm", top - 6, top, "1e{:.0f}")
            )
