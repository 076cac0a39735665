"""Notice targets outside their loss's range, such as masks of 255. The loss then has no floor, and nothing is NaN.

On sampled steps the loss's node is looked up in the autograd graph, which changes nothing about how the step runs.
Only targets that pass a gradient count: it is common to mark pixels with 255, and to mask their loss afterwards.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.text import quoted
from lightning_nanwatch.diagnosis.causes import suggestion
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import Clock, next_sampled
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Detector, Findings
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.norms import is_plain
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.summary import Finding

MARGIN = 0.5
"""Resampling takes a mask a little past its range, at no harm. A wrong label is off by 1 at least."""
_REPORTED = Plan("reported", "reported only, since every number is finite; training goes on as it is")


class _Loss(NamedTuple):
    op: str
    low: float
    high: float

    def is_outside(self, least: float, greatest: float) -> bool:
        return least < self.low - MARGIN or greatest > self.high + MARGIN


_LOSSES = {
    "BinaryCrossEntropyWithLogitsBackward0": _Loss("binary_cross_entropy_with_logits", 0, 1),
    "SoftMarginLossBackward0": _Loss("soft_margin_loss", -1, 1),
}
"""By the name of the node. The other losses with a range raise by themselves, or give NaN."""


@dataclass(eq=False)
class TargetRanges(Detector, Findings):
    clock: Clock
    diagnoser: Diagnoser
    reporter: Reporter
    _seen: list[tuple[_Loss, Tensor]] = field(default_factory=list)
    """In this step, the least and the greatest target that had a gradient."""
    _doubt: Finding | None = None

    def idle_for(self, step: int) -> float:
        return math.inf if self._doubt else next_sampled(step) - step

    def before_backward(self, loss: Tensor) -> None:
        if self._is_due:
            for node, known in _loss_nodes(loss):
                if (target := torch_internals.saved_target(node)) is not None and is_plain(target):
                    node.register_hook(partial(self._after_node, known, target.detach()))

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        seen, self._seen = self._seen, []
        found = self.diagnoser.ranks.all_ranks(self._examine, step, seen) if self._is_due else None
        return [found] if found else None

    def findings(self) -> list[Finding]:
        return [self._doubt] if self._doubt else []

    @property
    def _is_due(self) -> bool:
        return self._doubt is None and next_sampled(self.clock.step) == self.clock.step

    def _after_node(self, loss: _Loss, target: Tensor, gradients: Sequence[Tensor | None], _: object) -> None:
        if (gradient := gradients[0]) is not None and gradient.shape == target.shape and target.numel():
            self.reporter.attempt("checking the targets", self._measure, loss, target, gradient.detach())

    def _measure(self, loss: _Loss, target: Tensor, gradient: Tensor) -> None:
        if not torch_internals.is_fake_or_wrapped(gradient):
            self._seen.append((loss, torch.stack(target.where(gradient.abs() > 0, loss.low).aminmax())))

    def _examine(self, step: OpenStep, seen: list[tuple[_Loss, Tensor]]) -> Failure | None:
        ranks, ends = self.diagnoser.ranks, to_host([own for _, own in seen])
        measured = [(loss, float(own[0]), float(own[1])) for (loss, _), own in zip(seen, ends, strict=True)]
        outside = next(((loss, low, high) for loss, low, high in measured if loss.is_outside(low, high)), None)
        if (found := ranks.first(outside)) is None or not step.verdict.passed:
            return None
        loss, least, greatest = found
        blank = step.batches[-1].position.blank_incident(ranks, "Targets out of range")
        incident, fields = replace(blank, phase="input", op=loss.op, kind="bad_data"), ""
        if replay := self.diagnoser.replay_of(step.batches):
            incident, fields = ranks.first(_located(replay, loss, incident)) or (incident, fields)
        wanted, source = f"{loss.low:g} to {loss.high:g}", f" from {fields}" if fields else ""
        reach = quoted(number(least if least < loss.low - MARGIN else greatest))
        cause = f"{loss.op} takes targets from {wanted}, but those{source} reach {reach}"
        advice = f"bring {fields or 'the targets'} into that range: divide a mask by 255, and leave ignored labels out"
        self._doubt = Finding("doubt", f"{cause}, so the model is trained toward infinite scores", "targets")
        incident = replace(incident, cause=f"{cause}, so the loss has no floor", advice=suggestion(advice))
        return Failure(incident, default_plan=_REPORTED, ask_only=())


def _loss_nodes(loss: Tensor) -> Iterator[tuple[Any, _Loss]]:
    seen = {loss.grad_fn}
    for node in (queue := list(filter(None, seen))):
        if known := _LOSSES.get(node.name()):
            yield node, known
        new = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= new
        queue += new


def _located(replay: Replay, loss: _Loss, incident: Incident) -> tuple[Incident, str] | None:
    """With the line of the call, and the fields of the batch from which its targets come."""
    replay.run(looking_for="loss", observer=(tracer := Tracer(replay.module)))
    for call in tracer.operators():
        target = call.operands[1].range if call.kernel == loss.op and len(call.operands) > 1 else None
        if target is not None and loss.is_outside(target.low, target.high) and (site := call.site) is not None:
            fields = sorted(call.lineages[1].fields)
            place = {name: getattr(site, name) for name in ("module", "file", "line", "source", "caller")}
            return replace(incident, **place, tensor=fields[0] if len(fields) == 1 else None), listed(fields, most=3)
    return None
