"""Find and mend Adam state that was loaded broken: second moments of 0, under first moments that are not.

That is what is left of state that was stored in float16. The first update then divides by eps alone, and the jump
looks like a learning rate that is too high.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.errors import NoEffect
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.diagnosis.operator_call import counted
from lightning_nanwatch.guard.clock import FIRST_STEPS
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.numerics.norms import is_plain
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.training_state import Inventory
from lightning_nanwatch.summary import Finding

_ADVICE = "store the optimizer state in float32 or bfloat16, or resume from the weights alone with a new optimizer"
_MENDED = "those second moments were estimated from the first moments; nothing else was changed"
_REPORTED = "reported only; the first updates may be far too large, whatever the learning rate"


class _Moments(NamedTuple):
    name: str
    optimizer: Optimizer
    first: Tensor
    second: Tensor
    betas: tuple[float, float]
    eps: float

    def lost(self) -> Tensor:
        """Where the update would be larger than any sequence of gradients makes it, with the usual betas."""
        return (self.second <= 0) & (self.first.abs() > self.eps / math.sqrt(1 - self.betas[1]))

    def mend(self) -> None:
        """With the second moment of gradients that are noise, which errs toward small updates."""
        estimate = self.first.square() * ((1 + self.betas[0]) / (1 - self.betas[0]))
        self.second.copy_(estimate.where(self.second <= 0, self.second))


@dataclass(eq=False)
class BrokenOptimizerState(Findings):
    runs_first = True  # a snapshot is to hold the mended state
    loop: Loop
    inventory: Inventory
    respond: Callable[[Failure], object]
    mends: bool
    _finding: Finding | None = None

    def idle_for(self, step: int) -> float:
        return math.inf if step else 0

    def before_step(self, recorded: RecordedBatch) -> None:
        if not recorded.number and not self.loop.traits.keeps_weights:
            self.loop.ranks.all_ranks(self._check, recorded)

    def findings(self) -> list[Finding]:
        return [self._finding] if self._finding else []

    def advice_for_divergence(self, onset: int) -> str | None:
        """For one that began with the updates from the broken state, at whatever learning rate."""
        doubt = self._finding if self._finding is not None and self._finding.kind == "doubt" else None
        if doubt is None or onset >= (doubt.since or 0) + FIRST_STEPS:
            return None
        return f"it began with the first updates from the broken optimizer state, so {_ADVICE}"

    def _check(self, recorded: RecordedBatch) -> None:
        ranks, broken = self.loop.ranks, self._broken()
        own = [(moments.name, type(moments.optimizer).__name__, count) for moments, count in broken]
        if not (found := ranks.first(own or None)):
            return
        (name, optimizer, _), count = found[0], sum(count for *_, count in found)
        cause = (
            f"the optimizer state was broken before the first update: exp_avg_sq is 0 for {counted(count, 'weight')} "
            f"in {counted(len(found), 'tensor')}, where exp_avg is not, so {optimizer} would divide by its eps alone. "
            "State that was stored in float16 looks like this"
        )
        incident = replace(
            recorded.position.blank_incident(ranks, "Broken optimizer state"),
            phase="setup",
            module=owner_of(self.loop.module, name),
            op=optimizer.lower(),
            tensor=name,
            kind="bad_state",
            cause=cause,
            advice=_ADVICE,
        )
        self._finding = Finding("doubt", cause, "optimizer state", recorded.position.step, _ADVICE)
        plan = Plan("repaired", _MENDED, apply=partial(self._mend, [moments for moments, _ in broken]))
        self.respond(Failure(incident, default_plan=plan if self.mends else Plan("reported", _REPORTED), ask_only=()))

    @torch.no_grad()
    def _mend(self, broken: list[_Moments]) -> None:
        for moments in broken:
            moments.mend()
        if self.loop.ranks.any(bool(self._broken())):
            raise NoEffect("the second moments could not be set, and are still 0")
        self._finding = Finding("changed", "the optimizer's lost second moments were estimated")

    def _broken(self) -> list[tuple[_Moments, int]]:
        every = list(self._moments())
        counts = map(int, to_host([moments.lost().sum() for moments in every]))
        return [(moments, count) for moments, count in zip(every, counts, strict=True) if count]

    def _moments(self) -> Iterator[_Moments]:
        names = {id(param): name for name, param in self.inventory.parameters().items()}
        for optimizer in self.inventory.optimizers():
            for group in optimizer.param_groups:
                for param in filter(optimizer.state.__contains__, group["params"]):
                    if moments := _moments_of(names.get(id(param), "a parameter"), optimizer, group, param):
                        yield moments


def _moments_of(name: str, optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> _Moments | None:
    """Of Adam, and of whatever keeps its state alike. Zeros in float16 state are a matter of its eps."""
    state, betas, eps = optimizer.state[param], tuple(map(float, group.get("betas") or ())), group.get("eps")
    if len(betas) != 2 or max(betas) >= 1 or not isinstance(eps, float) or not isinstance(state, dict):
        return None
    if "exp_avg" not in state or "exp_avg_sq" not in state:
        return None
    first, second = torch_internals.local(state["exp_avg"]), torch_internals.local(state["exp_avg_sq"])
    is_alike = is_plain(first) and is_plain(second) and first.shape == second.shape
    return _Moments(name, optimizer, first, second, betas, eps) if is_alike and second.dtype != torch.float16 else None
