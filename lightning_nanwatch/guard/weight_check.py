"""Find non-finite weights and optimizer state, and the update that wrote them. The weights are summed after each."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis import causes, update_causes
from lightning_nanwatch.diagnosis.causes import STARTS_AT_MINUS_INFINITY, suggestion
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.guard.clock import FIRST_STEPS, next_sampled
from lightning_nanwatch.guard.results import Failure, UndoResult, with_notes
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.norms import SumOfSquares
from lightning_nanwatch.numerics.value_range import (
    bad_rows,
    count_non_finite,
    non_finite_kind,
    range_of,
    real_values_of,
)
from lightning_nanwatch.replay import hooks_and_updates
from lightning_nanwatch.replay.hooks_and_updates import UpdateCopy
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.state.recorded_batch import BatchPosition
from lightning_nanwatch.state.training_state import Inventory

_READ_IN_PART = (nn.Embedding, nn.EmbeddingBag, nn.ParameterList, nn.ParameterDict)

_SQUARE_OVERFLOWS = math.sqrt(torch.finfo(torch.float32).max)
_HUGE = 1e10
"""No initialisation and no training gives a weight that is larger. Three in eight random bit patterns are."""


def looks_uninitialised(tensor: Tensor) -> bool:
    """A mask holds 0 and huge negative values, or -inf."""
    found = range_of(tensor)
    return found.worst in ("nan", "inf") or found.high > _HUGE or found.low < -_HUGE and found.high != 0


def _uninitialised(tensors: Mapping[str, Tensor], device: torch.device) -> list[str]:
    if norms.sum_of_squares(real_values_of(list(tensors.values())), device).item() < _HUGE**2:
        return []
    return [name for name, tensor in tensors.items() if looks_uninitialised(tensor)]


class NonFiniteWeights:
    """Which weights and optimizer state are non-finite, and since when."""

    def __init__(self, inventory: Inventory, ranks: Ranks, step: int) -> None:
        self._inventory, self._ranks = inventory, ranks
        self.counts: dict[str, int] = {}
        """By parameter, as of the last scan."""
        self.ids: set[int] = set()
        """Of those parameters."""
        self.in_state: set[str] = set()
        self._written_when: dict[str, str] = {}
        self._scanned_at: int | None = None
        self.at_start = ranks.union(self.scan(step) + _uninitialised(inventory.model_tensors(), ranks.device))
        """The parameters and buffers that were non-finite or huge before the first step."""
        self._counts_at_start = self.counts

    @property
    def have_appeared(self) -> bool:
        """Since the start, as of the last scan."""
        return any(count > self._counts_at_start.get(name, 0) for name, count in self.counts.items())

    def was_restored(self) -> None:
        self.counts, self._written_when, self.in_state = self._counts_at_start, {}, set()
        self.scan(self._scanned_at or 0)

    def scan(self, step: int, confirmed: "_Update | None" = None) -> list[str]:
        """The parameters with more non-finite values than at the last scan. At the first, -inf is taken as meant.

        ``confirmed`` is the last update after which its weights were seen to be finite.
        """
        named = {name: param for name, param in self._inventory.parameters().items() if not is_lazy(param)}
        is_suspicious = norms.may_be_non_finite(named.values(), self._ranks)
        counts = self._count({name: [param] for name, param in named.items()}) if is_suspicious else {}
        found = [name for name, count in counts.items() if count > self.counts.get(name, 0)]
        if self._scanned_at is None:
            found = [name for name in found if self._ranks.any(non_finite_kind(named[name]) in ("nan", "inf"))]
        else:
            for name in found:
                finite_at = confirmed.step if confirmed and confirmed.wrote(named[name]) else 0
                self._written_when[name] = f"it was written between steps {max(self._scanned_at, finite_at)} and {step}"
        self.ids = {id(named[name]) for name in counts if name in named}
        self.counts, self._scanned_at = counts, step
        return found

    def scan_state(self, optimizer: Optimizer) -> list[str]:
        """The parameters whose optimizer state has become non-finite."""
        if not norms.may_be_non_finite([moment for *_, moment in self._inventory.moments()], self._ranks):
            return []
        state = {
            name: list(update_causes.moments(optimizer, param).values())
            for name, param in self._inventory.parameters().items()
            if name not in self.in_state and name not in self.counts
        }
        found = list(self._count(state))
        self.in_state.update(found)
        return found

    def with_history(self, incident: Incident) -> Incident:
        """Add when a culprit parameter was written, as far as that is known."""
        if incident.phase != "parameter" or incident.tensor not in self._written_when:
            return incident
        advice = "check what writes to it: an update with too high a learning rate, a hook, or the step itself"
        return with_notes(replace(incident, advice=advice), self._written_when[incident.tensor])

    def _count(self, tensors: dict[str, list[Tensor]]) -> dict[str, int]:
        """The non-finite values under each name that has any, on all ranks together."""
        counts = Counter({name: sum(map(count_non_finite, group)) for name, group in tensors.items()})
        return dict(sum(self._ranks.gather(counts), Counter()))


class _Update(NamedTuple):
    optimizer: Optimizer
    position: BatchPosition
    step: int
    weights: Sequence[Tensor]
    """Those that had gradients, and were finite."""
    copy: UpdateCopy | None = None
    """What it started from, if it runs the user's own code."""

    def wrote(self, param: Tensor) -> bool:
        return any(param is weight for weight in self.weights)


class WeightCheck:
    def __init__(self, loop: Loop, inventory: Inventory, replayer: Replayer) -> None:
        """With ``replayer``, which works on this rank alone, a bad update in the user's code is traced to its line."""
        self._loop, self._ranks, self._inventory, self._replayer = loop, loop.ranks, inventory, replayer
        self.non_finite = NonFiniteWeights(inventory, loop.ranks, loop.step)
        self.unreported = [name for name in self.non_finite.at_start if name in self.non_finite.counts]
        """Non-finite parameters that no incident has named yet."""
        self.bad_updates: list[Failure] = []
        self.last_total: Tensor | None = None
        """The sum of squares of the weights after the last update. It is read with the next check, to spare a wait."""
        self._minus_infinite = self.non_finite.counts.keys() - self.unreported
        """Those that held -inf at the start, which is taken as meant until it does harm."""
        self._summers: defaultdict[int, SumOfSquares] = defaultdict(lambda: SumOfSquares(loop.ranks.device))
        self._next: _Update | None = None
        self._last: _Update | None = None
        self._confirmed: _Update | None = None
        self._position: BatchPosition | None = None
        self._applied = self._next_sampled = 0
        self._has_seen_a_bad_update = False
        self._copy_sizes: dict[int, float] = {}
        """By optimizer, as of the last sampled update. It is infinite if no copy is needed."""
        self._traceable: dict[int, tuple[UpdateCopy, Tensor]] = {}
        """By the id of a failure. They are traced once the update in which they were found is over."""

    def before_check(self, optimizer: Optimizer | None, position: BatchPosition) -> None:
        self._position, self._next = position, None
        if self._applied == self._next_sampled:
            self._summers.clear()
            self._copy_sizes.clear()
        if optimizer is not None:
            weights = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
            self._next = _Update(optimizer, position, self._loop.step, weights)
            if self._copy_sizes.get(id(optimizer)) != math.inf:
                with contextlib.suppress(Exception):  # that costs the line, and not the check
                    self._next = self._next._replace(copy=self._copy_of(optimizer))

    def after_check(self, doubts_last: bool) -> None:
        """The check has read ``last_total``. The device is waiting."""
        last, self._last, self.last_total = self._last, None, None
        if last is not None and doubts_last:
            self._ranks.all_ranks(self._examine, last, False)
        elif last is not None:
            self._confirmed = last
        if self._applied == self._next_sampled:
            self.unreported += self._ranks.all_ranks(self._scan, self._loop.step)

    def after_update(self, norm: float) -> None:
        """The update that was checked last had finite gradients of this norm, and has been applied."""
        update, self._next = self._next, None
        if update is None:
            return
        if ids := self.non_finite.ids:
            update = update._replace(weights=[param for param in update.weights if id(param) not in ids])
        self._applied += 1
        if self._applied > self._next_sampled:
            self._next_sampled = next_sampled(self._applied)
            self._ranks.all_ranks(self._examine, update, True)
        else:
            self._last = update  # also if the sum fails on this rank, since the others go by theirs
            self.last_total = self._summers[id(update.optimizer)](update.weights)
            if norm > _SQUARE_OVERFLOWS:  # Adam's second moment may be infinite, and its weights still finite
                self.last_total = self.last_total + math.inf

    def catch_up(self, thorough: bool) -> list[Failure]:
        """Look now at what the next check would have, since something else is about to read the weights."""
        self._read_last()
        if thorough:
            self.unreported += self._scan(self._loop.step)
        return self.take_failures()

    def earlier_damage(self) -> Failure | None:
        """The update that made the weights non-finite, if the step that failed is only its consequence."""
        self._read_last()
        damaging = [failure for failure in self.bad_updates if failure.is_damaged]
        self.bad_updates = [failure for failure in self.bad_updates if not failure.is_damaged]
        return next(iter([self._traced(failure) for failure in damaging]), None)

    def after_failure(self, incident: Incident, undone: UndoResult | None) -> tuple[Incident, bool]:
        """The incident with what is known of the weights, and whether the step has made them non-finite."""
        new, earlier = self._scan(self._loop.step), self.unreported
        by_others = [name for name in new if name not in undone.lost_weights] if undone else []
        self.unreported = [] if incident.phase in ("parameter", "optimizer") else earlier + by_others
        # An update by hand comes before the check, whose own scan of the weights may have found them already.
        is_damaged = len(new) > len(by_others) or undone is not None and not undone.lost_weights.isdisjoint(earlier)
        incident = self.non_finite.with_history(incident)
        name = incident.tensor or ""
        if name in self._minus_infinite and self._ranks.any(
            non_finite_kind(self._inventory.parameters()[name]) == "nan"
        ):
            note = "it started at -inf, which an update turns into NaN if it has weight decay"
            incident = with_notes(replace(incident, advice=suggestion(STARTS_AT_MINUS_INFINITY)), note)
        return incident, is_damaged

    def take_failures(self) -> list[Failure]:
        failures, self.bad_updates = list(map(self._traced, self.bad_updates)), []
        # A rollback may have come between.
        self.unreported = names = [name for name in self.unreported if name in self.non_finite.counts]
        if names and self._position is not None:
            self.unreported = []
            failures.append(Failure(_with_others(self._unread(names[0], self._position), names[1:])))
        return failures

    def _scan(self, step: int) -> list[str]:
        return self.non_finite.scan(step, self._confirmed)

    def _unread(self, name: str, position: BatchPosition) -> Incident:
        """The incident for a non-finite parameter that no step has failed on."""
        param = self._inventory.parameters()[name]
        worst, count = non_finite_kind(param), count_non_finite(param)
        explanation = causes.explain_bad_tensor("parameter", name, param.dtype, worst or "nan", count, bad_rows(param))
        incident = replace(
            position.blank_incident(self._ranks, _symptom(worst, "weights")),
            phase="parameter",
            module=owner_of(self._inventory.module, name),
            tensor=name,
            kind=explanation.kind,
            cause=explanation.cause,
            advice=explanation.advice,
            notes=("this step did not read those values",),
        )
        return self.non_finite.with_history(self._ranks.first(incident if worst else None) or incident)

    def _read_last(self) -> None:
        last, total, self._last, self.last_total = self._last, self.last_total, None, None
        if last is not None and self._ranks.any(total is None or bool(non_finite_kind(total))):
            self._examine(last, False)

    def _examine(self, update: _Update, just_now: bool) -> None:
        """``just_now``: the weights were scanned before the update, and nothing else has run since."""
        params, owned = self._inventory.parameters(), set(map(id, parameters_in(update.optimizer)))
        new = self._scan(update.step if just_now else self._loop.step)
        weights = [name for name in new if id(params[name]) in owned]
        if not just_now:
            weights = [name for name in weights if self._ranks.any(self._was_the_update(name, params[name], update))]
        self.unreported += [name for name in new if name not in weights]
        names = weights or self.non_finite.scan_state(update.optimizer)
        if not names:
            return
        name, param, module = names[0], params[names[0]], self._inventory.module
        symptom = _symptom(non_finite_kind(param), "weights" if weights else "optimizer state")
        blank = update.position.blank_incident(self._ranks, symptom, update.step)
        incident = update_causes.explain_update(module, name, param, update.optimizer, blank, just_now=just_now)
        incident = self._ranks.first(incident if incident.phase == "optimizer" else None) or incident
        self.bad_updates.append(Failure(_with_others(incident, names[1:]), is_damaged=bool(weights)))
        self._has_seen_a_bad_update = True
        if update.copy is not None and not update_causes.optimizer_evidence(param, update.optimizer):
            self._traceable = {id(self.bad_updates[-1]): (update.copy, param)}

    def _copy_of(self, optimizer: Optimizer) -> UpdateCopy | None:
        if id(optimizer) not in self._copy_sizes:
            traits = self._loop.traits
            is_custom = hooks_and_updates.is_custom(optimizer) or self._loop.clipping.is_custom
            is_wanted = (
                is_custom and self._replayer.is_allowed and not (traits.shards_the_model or traits.keeps_weights)
            )
            self._copy_sizes[id(optimizer)] = hooks_and_updates.size_of(optimizer) if is_wanted else math.inf
        is_likely = self._applied < FIRST_STEPS or self._has_seen_a_bad_update
        room = hooks_and_updates.MOST_BYTES if is_likely else hooks_and_updates.ALWAYS_BYTES
        return UpdateCopy(optimizer) if self._copy_sizes[id(optimizer)] <= room else None

    def _traced(self, failure: Failure) -> Failure:
        found = None
        if kept := self._traceable.pop(id(failure), None):
            with contextlib.suppress(Exception):
                found = kept[0].blame_update(failure.incident, kept[1], self._replayer.of([]))
        return replace(failure, incident=self._ranks.first(found) or failure.incident)

    def _was_the_update(self, name: str, param: Tensor, update: _Update) -> bool:
        """A value that was there before would have failed the step, unless it lay in a part that was not read."""
        if not update.wrote(param) or not non_finite_kind(param):
            return False
        owner = self._inventory.module.get_submodule(owner_of(self._inventory.module, name))
        is_dense = type(owner).__module__.startswith("torch.nn.") and not isinstance(owner, _READ_IN_PART)
        is_whole = count_non_finite(param) == torch_internals.local(param).numel()
        in_state = any(map(non_finite_kind, update_causes.moments(update.optimizer, param).values()))
        return is_dense or is_whole or in_state or bool(update_causes.optimizer_evidence(param, update.optimizer))


def _symptom(worst: str | None, what: str) -> str:
    return f"{'NaN' if worst == 'nan' else 'Inf'} {what}"


def _with_others(incident: Incident, others: list[str]) -> Incident:
    return with_notes(incident, f"the same holds for {listed(others, most=3)}") if others else incident
