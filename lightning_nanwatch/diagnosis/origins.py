"""The births in one traced replay, and the rules that tell a fault from a mask."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.diagnosis import blame
from lightning_nanwatch.diagnosis.blame import BORN, Labels
from lightning_nanwatch.diagnosis.evidence import fully_masked, has_word, measure
from lightning_nanwatch.diagnosis.graph import Evidence, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import Call
from lightning_nanwatch.diagnosis.step_inputs import Named
from lightning_nanwatch.numerics.value_range import (
    bad_rows,
    count_marked,
    count_non_finite,
    is_additive_mask,
    non_finite,
    real_values,
    span_where,
    worst_of,
)

PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
_MOST_CARRIERS = 12
_SUMS = frozenset({"sum", "mean", "linalg_vector_norm"})


class Origins:
    def __init__(self, excused: frozenset[str]) -> None:
        self.batch_size: int | None = None
        self.newest: list[Origin] = []
        """Those born in the call that the user's code is making."""
        self.senders: dict[int, tuple[int, int]] = {}
        """For the origins that were received, the rank that sent them and their number there."""
        self._all: list[Origin] = []
        self._excused = excused
        self._named: dict[tuple[int, str, bool], Origin] = {}

    def __getitem__(self, number: int) -> Origin:
        return self._all[number]

    def by_guilt(self, numbers: Iterable[int]) -> list[int]:
        """Faults before masks, then the earliest first."""
        return sorted(numbers, key=lambda n: (self._all[n].value.name in self._excused, self._all[n].meant, n))

    def born_in(self, value: Value) -> Origin | None:
        return next((origin for origin in self._all if origin.value is value), None)

    def settle(self, call: Call, position: int, value: Value, values: Tensor, labels: Labels) -> Labels:
        """Give the elements that this operator is to blame for an origin, and note all origins in ``value``."""
        present = blame.origins_in(labels, values)
        fed_by = None
        for number in sorted(present - {BORN}):
            misused = self._misused(self._all[number], call, values)
            if misused is not None and (misused := misused & (labels == number)).any():
                fed_by = fed_by or self._all[number]
                labels = torch.where(misused, BORN, labels).int()
        if fed_by or BORN in present:
            born = non_finite(values) & (labels == BORN)
            worst = span_where(born, values).worst or "nan"
            meant = not fed_by and worst != "nan" and blame.is_infinite_constant(call)
            counted = Evidence(worst, count_marked(born))
            evidence = counted if meant else measure(counted, call, position, values, born)
            origin = self._add(value, evidence, meant=meant)
            origin.fed_by = fed_by
            # A weight's gradient may have as many rows as the batch by chance.
            summed_over_batch = value.phase == "backward" and torch.Tag.pointwise not in call.func.tags
            if values.dim() and len(values) == self.batch_size and not summed_over_batch:
                origin.rows = tuple(born.reshape(len(born), -1).any(1).nonzero().flatten().tolist())
            elif not meant and value.phase == "forward" and not present - {BORN}:
                self.newest.append(origin)
            labels = origin.number if isinstance(labels, int) else labels.masked_fill_(born, origin.number)
            present = blame.origins_in(labels, values)
        value.origins = present
        return next(iter(present)) if len(present) == 1 else labels

    def passed(self, value: Value, *, shown: Iterable[int], hidden: Iterable[int]) -> None:
        """An operator of the forward pass has read the elements of these origins, and made ``value``."""
        for number in shown:
            if len(self._all[number].carried_by) < _MOST_CARRIERS:
                self._all[number].carried_by.append(value)
        for number in hidden:
            self._all[number].hidden_in = self._all[number].hidden_in or value

    def take_rows_from(self, result: Any) -> None:
        """``linear`` folds the batch into other dimensions, and only its own result has the samples as rows again."""
        has_rows = isinstance(result, Tensor) and result.dim() and not result.is_nested
        if has_rows and len(result) == self.batch_size and len(self.newest) == 1:
            self.newest[0].rows = bad_rows(result)
        self.newest.clear()

    def from_outside(self, value: Value, values: Tensor, named: Named | None) -> Labels:
        """Label elements that no traced operator wrote. NaN and infinities often mean different things there."""
        if named is None:
            meant = value.span.worst == "-inf" and (values.numel() == 1 or is_additive_mask(values))
            origin = self._add(value, Evidence(value.span.worst or "nan", count_non_finite(values)), meant=meant)
            value.origins = frozenset({origin.number})
            return origin.number
        whole = real_values(named.tensor)
        assert whole is not None
        has_rows = named.tensor.layout == torch.strided and not named.tensor.is_nested
        numbers, stored = {}, unexpanded(whole)
        is_mask = is_additive_mask(whole) and not (named.phase == "parameter" and named.tensor.requires_grad)
        for is_nan in (True, False):
            key = (value.batch if named.phase == "input" else 0, named.name, is_nan)
            part = stored.nan_to_num(float("nan"), 0.0, 0.0) if is_nan else stored.where(~stored.isnan(), 0.0)
            part = part.expand(whole.shape)
            if key not in self._named and (worst := worst_of(part)):
                origin = self._add(value, Evidence(worst, count_non_finite(part)), meant=is_mask)
                origin.rows, self._named[key] = bad_rows(part) if has_rows else (), origin
            if key in self._named:
                numbers[is_nan] = self._named[key].number
        if not numbers:  # the operator that reads it has overwritten it already
            numbers[True] = self._add(value, Evidence(value.span.worst or "nan", count_non_finite(values))).number
        value.origins = frozenset(numbers.values())
        if len(numbers) == 1:
            return next(iter(numbers.values()))
        return torch.where(values.isnan(), numbers[True], numbers[False]).int()

    def from_rank(self, value: Value, rank: int, number: int, *, meant: bool) -> int:
        origin = self._add(value, Evidence("nan", 0), meant=meant)
        self.senders[origin.number] = rank, number
        value.origins |= {origin.number}
        return origin.number

    def _add(self, value: Value, evidence: Evidence, *, meant: bool = False) -> Origin:
        self._all.append(Origin(len(self._all), value, evidence, meant))
        return self._all[-1]

    @staticmethod
    def _misused(origin: Origin, call: Call, values: Tensor) -> Tensor | None:
        """The elements for which this operator, and not the infinity that it was given, is at fault."""
        masked = fully_masked(call)
        if masked is not None and origin.value.kernel not in PRODUCTS:
            return masked & values.isnan()
        if not origin.meant:
            return None
        sums_up = call.kernel in _SUMS or has_word(call.kernel, "loss") or call.kernel in ("mm", "bmm")
        return non_finite(values) if sums_up else values.isnan()
