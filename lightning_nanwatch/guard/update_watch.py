"""Find the update that wrote a non-finite weight. The weights are summed after each, whatever the model's size."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.diagnosis import update_causes
from lightning_nanwatch.diagnosis.causes import STARTS_AT_MINUS_INFINITY, suggestion
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.guard.policy import FIRST_STEPS, next_sampled
from lightning_nanwatch.guard.spoiled_weights import WeightAudit
from lightning_nanwatch.guard.verdicts import Failure
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.norms import SumOfSquares
from lightning_nanwatch.numerics.value_range import count_non_finite, non_finite_kind
from lightning_nanwatch.replay import outside_the_step
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.outside_the_step import UpdateCopy
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.state.recorded_batch import BatchPosition
from lightning_nanwatch.state.training_state import Inventory

_READ_IN_PART = (nn.Embedding, nn.EmbeddingBag, nn.ParameterList, nn.ParameterDict)


class _Update(NamedTuple):
    optimizer: Optimizer
    place: BatchPosition
    step: int
    weights: Sequence[Tensor]
    """Those that had gradients, and were finite."""
    copy: UpdateCopy | None = None
    """What it started from, if it runs the user's own code."""


class UpdateWatch:
    def __init__(self, loop: Loop, inventory: Inventory, audit: WeightAudit, replayer: Replayer | None = None) -> None:
        """With a ``replayer`` that works alone, a bad update in the user's own code is traced to its line."""
        self._loop, self._ranks, self._inventory, self._audit = loop, loop.ranks, inventory, audit
        self._summers: defaultdict[int, SumOfSquares] = defaultdict(lambda: SumOfSquares(loop.ranks.device))
        self._found = list(audit.poisoned_at_start)
        """Spoiled parameters that no incident has named yet."""
        self._minus_infinite = {name for name in inventory.parameters() if audit.is_spoiled(name)} - set(self._found)
        """Those that held -inf at the start, which is taken as meant until it does harm."""
        self._failures: list[Failure] = []
        self._next: _Update | None = None
        self._last: _Update | None = None
        self.last_total: Tensor | None = None
        """The sum of squares of its weights just afterwards. It is read with the next check, which spares a wait."""
        self._place: BatchPosition | None = None
        self._applied, self._next_thorough, self._is_thorough = 0, 0, False
        self._replayer, self._has_seen_a_bad_update = replayer, False
        self._sizes: dict[int, float] = {}
        """Of each optimizer's copy, as of the last thorough look. It is infinite if none is needed."""
        self._traceable: dict[int, tuple[UpdateCopy, Tensor]] = {}
        """By the id of a failure. They are traced once the update in which they were found is over."""

    @property
    def has_news(self) -> bool:
        return bool(self._found or self._failures)

    def checked(self, optimizer: Optimizer | None, place: BatchPosition, doubts_last: bool) -> None:
        """Called before an update, when the check has read ``last_total``. The device is waiting."""
        last, self._last, self.last_total, self._next, self._place = self._last, None, None, None, place
        self._is_thorough = self._applied == self._next_thorough
        if last is not None and not doubts_last:
            self._audit.confirmed = last.step, last.weights
        elif last is not None:
            self._ranks.all_ranks(self._examine, last, False)
        if self._is_thorough:
            self._found += self._ranks.all_ranks(self._audit.newly_spoiled, self._loop.step)
            self._summers.clear()
            self._sizes.clear()
        if optimizer is not None:
            groups, spoiled = optimizer.param_groups, self._audit.spoiled_ids
            weights = [param for group in groups for param in group["params"] if param.grad is not None]
            if spoiled:
                weights = [param for param in weights if id(param) not in spoiled]
            self._next = _Update(optimizer, place, self._loop.step, weights)
            if self._sizes.get(id(optimizer)) != math.inf:
                with contextlib.suppress(Exception):  # that costs the line, and not the check
                    self._next = self._next._replace(copy=self._copy_for(optimizer))

    def applied(self) -> None:
        """The update that was checked last had finite gradients, and has been applied."""
        update, self._next = self._next, None
        if update is None:
            return
        self._applied += 1
        if self._is_thorough:
            self._next_thorough = next_sampled(self._applied)
            self._ranks.all_ranks(self._examine, update, True)
            return
        self._last = update  # also if the sum fails on this rank, since the others go by theirs
        self.last_total = self._summers[id(update.optimizer)](update.weights)

    def catch_up(self, thorough: bool) -> list[Failure]:
        """Look now at what the next check would have, since something else is about to read the weights."""
        self._read_last()
        if thorough:
            self._found += self._audit.newly_spoiled(self._loop.step)
        return self.failures()

    def earlier_damage(self) -> Failure | None:
        """The update that spoiled the weights, if the step that failed is only its consequence."""
        self._read_last()
        failures = [failure for failure in self._failures if failure.is_damaged]
        self._failures = [failure for failure in self._failures if not failure.is_damaged]
        return next(iter(self._traced(failures)), None)

    def after_failure(self, incident: Incident, *, dropped: bool, written: frozenset[str]) -> tuple[Incident, bool]:
        """The incident with what is known of the weights, and whether the step damaged them.

        ``written`` are those that a dropped step has written for good.
        """
        since, found_before = self._audit.newly_spoiled(self._loop.step), self._found
        by_others = [name for name in since if name not in written] if dropped else []
        self._found = [] if incident.phase in ("parameter", "optimizer") else self._found + by_others
        # An update by hand comes before the check, whose own look at the weights may have found them already.
        is_damaged = len(since) > len(by_others) or any(name in written for name in found_before)
        incident = self._audit.with_history(incident)
        if incident.tensor in self._minus_infinite and self._ranks.any(self._is_nan(incident.tensor)):
            note = "it started at -inf, which an update turns into NaN if it has weight decay"
            advice = suggestion(STARTS_AT_MINUS_INFINITY)
            incident = dataclasses.replace(incident, notes=(*incident.notes, note), advice=advice)
        return incident, is_damaged

    def failures(self) -> list[Failure]:
        """Those found since the last call."""
        failures, self._failures = self._traced(self._failures), []
        self._found = [name for name in self._found if self._audit.is_spoiled(name)]  # a rollback may have come between
        if self._found and self._place is not None:
            name, others, self._found = self._found[0], self._found[1:], []
            worst = non_finite_kind(self._inventory.parameters()[name])
            incident = self._audit.unread(name, self._place.blank_incident(self._ranks, _symptom(worst, "weights")))
            incident = self._ranks.first(incident if worst else None) or incident
            failures.append(Failure(_with_others(self._audit.with_history(incident), others)))
        return failures

    def _is_nan(self, name: str | None) -> bool:
        return non_finite_kind(self._inventory.parameters()[name or ""]) == "nan"

    def _read_last(self) -> None:
        last, total, self._last, self.last_total = self._last, self.last_total, None, None
        if last is not None and self._ranks.any(total is None or bool(non_finite_kind(total))):
            self._examine(last, False)

    def _examine(self, update: _Update, just_now: bool) -> None:
        """``just_now``: the weights were looked at before the update, and nothing else has run since."""
        parameters, owned = self._inventory.parameters(), set(map(id, parameters_in(update.optimizer)))
        spoiled = self._audit.newly_spoiled(update.step if just_now else self._loop.step)
        weights = [name for name in spoiled if id(parameters[name]) in owned]
        if not just_now:
            weights = [
                name for name in weights if self._ranks.any(self._was_the_update(name, parameters[name], update))
            ]
        self._found += [name for name in spoiled if name not in weights]
        names = weights or self._audit.newly_spoiled_state(update.optimizer)
        if names:
            name, parameter, module = names[0], parameters[names[0]], self._inventory.module
            symptom = _symptom(non_finite_kind(parameter), "weights" if weights else "optimizer state")
            blank = update.place.blank_incident(self._ranks, symptom, update.step)
            incident = update_causes.explain_update(module, name, parameter, update.optimizer, blank, just_now=just_now)
            incident = self._ranks.first(incident if incident.phase == "optimizer" else None) or incident
            self._failures.append(Failure(_with_others(incident, names[1:]), is_damaged=bool(weights)))
            self._has_seen_a_bad_update = True
            if update.copy is not None and not update_causes.optimizer_evidence(parameter, update.optimizer):
                self._traceable = {id(self._failures[-1]): (update.copy, parameter)}

    def _copy_for(self, optimizer: Optimizer) -> UpdateCopy | None:
        if id(optimizer) not in self._sizes:
            traits, is_custom = (
                self._loop.traits,
                outside_the_step.is_custom(optimizer) or self._loop.clipping.is_custom,
            )
            is_ours = not (traits.shards_the_model or traits.keeps_weights or traits.keeps_update)
            is_wanted = self._replayer is not None and self._replayer.is_allowed and is_custom and is_ours
            self._sizes[id(optimizer)] = outside_the_step.size_of(optimizer) if is_wanted else math.inf
        is_likely = self._applied < FIRST_STEPS or self._has_seen_a_bad_update
        room = outside_the_step.MOST_BYTES if is_likely else outside_the_step.ALWAYS_BYTES
        return UpdateCopy(optimizer) if self._sizes[id(optimizer)] <= room else None

    def _traced(self, failures: list[Failure]) -> list[Failure]:
        traced = []
        for failure in failures:
            found = None
            if (kept := self._traceable.pop(id(failure), None)) and self._replayer is not None:
                with contextlib.suppress(Exception):
                    found = kept[0].with_its_birth(failure.incident, kept[1], self._replayer.of([]))
            traced.append(dataclasses.replace(failure, incident=self._ranks.first(found) or failure.incident))
        return traced

    def _was_the_update(self, name: str, parameter: Tensor, update: _Update) -> bool:
        """A value that was there before would have spoiled the step, unless it lay in a part that was not read."""
        if not any(each is parameter for each in update.weights) or not non_finite_kind(parameter):
            return False
        owner = self._inventory.module.get_submodule(owner_of(self._inventory.module, name))
        is_dense = type(owner).__module__.startswith("torch.nn.") and not isinstance(owner, _READ_IN_PART)
        is_whole = count_non_finite(parameter) == torch_internals.local(parameter).numel()
        in_state = any(map(non_finite_kind, update_causes.moments(update.optimizer, parameter).values()))
        return is_dense or is_whole or in_state or bool(update_causes.optimizer_evidence(parameter, update.optimizer))


def _symptom(worst: str | None, what: str) -> str:
    return f"{'NaN' if worst == 'nan' else 'Inf'} {what}"


def _with_others(incident: Incident, others: list[str]) -> Incident:
    notes = [f"the same holds for {listed(others, most=3)}"] if others else []
    return dataclasses.replace(incident, notes=(*incident.notes, *notes))
