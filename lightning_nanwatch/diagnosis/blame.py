"""Label each non-finite element of a traced replay with its origin, and tell a fault from a mask.

No operator's data flow is written down here. To learn which inputs an output element depends on, the operator is
run again with the non-finite elements of all origins but one replaced by a harmless number.
"""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import unexpanded
from lightning_nanwatch.diagnosis.graph import Evidence, Origin, StepTensor, Value
from lightning_nanwatch.diagnosis.operator_call import Call, cut, fully_masked_rows, has_word, measure
from lightning_nanwatch.numerics import value_range
from lightning_nanwatch.numerics.value_range import count_non_finite, non_finite, non_finite_kind, real_values

HARMLESS = 0.5  # inside the domain of log, sqrt, acos, atanh and logit
_ALSO_HARMLESS = 1.5, 0.0  # for acosh and log(x - 0.5), and for a product that any other number would overflow
MATMULS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"})
_SUMS = frozenset({"sum", "mean", "linalg_vector_norm", "mm", "bmm"})
_NEW = -1  # the label of an element that no input accounts for
_MAX_SENT_LABELS = 2**20

Labels = int | Tensor  # the origin of a tensor's non-finite elements: one for all, or one for each


def origins_in(labels: Labels | None, values: Tensor) -> frozenset[int]:
    if isinstance(labels, Tensor):
        return frozenset(labels[non_finite(values)].unique().tolist())
    return frozenset(() if labels is None else [labels])


@dataclass(frozen=True)
class BadArgument:
    labels: Labels
    origins: frozenset[int]
    has_finite: bool


def label_result(call: Call, bad: dict[int, BadArgument], origins: list[int], result: int, values: Tensor) -> Labels:
    """Label the ``values`` of one result. Where several ``origins`` would each do the harm, the first is blamed."""
    if not origins:
        return _NEW
    if len(pieces := call.pieces(values.shape)) == 1:
        return _label_whole(call, bad, origins, result, values)
    # A rerun copies the operands and the result, which for an embedding's gradient is too much memory.
    labels: Labels | None = None
    for piece in (piece for piece in pieces if non_finite_kind(values[piece])):
        bad_part = {index: replace(arg, labels=cut(arg.labels, values.shape, piece)) for index, arg in bad.items()}
        own = _label_whole(call.cut(values.shape, piece), bad_part, origins, result, values[piece])
        if labels is None:
            labels = own if isinstance(own, int) else _NEW
        if isinstance(labels, int) and (isinstance(own, Tensor) or own != labels):
            labels = torch.full(values.shape, labels, dtype=torch.int32, device=values.device)
        if isinstance(labels, Tensor):
            labels[piece] = own
    return _NEW if labels is None else labels


def _label_whole(call: Call, bad: dict[int, BadArgument], origins: list[int], result: int, values: Tensor) -> Labels:
    def non_finite_with_only(kept: int | None, fill: float = HARMLESS) -> Tensor | None:
        again = call.repeat(lambda index, leaf: _filled(leaf, bad.get(index), kept, fill), result, values.shape)
        return None if again is None else non_finite(again)

    new = non_finite_with_only(None) if all(arg.has_finite for arg in bad.values()) else None
    for fill in _ALSO_HARMLESS:
        if new is not None and new.any():
            still_new = non_finite_with_only(None, fill)
            new = new & non_finite(values) & (True if still_new is None else still_new)
    if len(origins) == 1 and (new is None or not new.any()):
        return origins[0]
    labels = torch.full(values.shape, origins[-1], dtype=torch.int32, device=values.device)
    for origin in reversed(origins[:-1]):
        reached = non_finite_with_only(origin)
        labels[... if reached is None else reached] = origin
    return labels if new is None else labels.masked_fill_(new, _NEW)


def _filled(leaf: object, bad: BadArgument | None, kept: int | None, fill: float) -> object:
    """The argument with ``fill`` in place of its non-finite elements, except those of the origin ``kept``."""
    if bad is None or bad.origins == {kept}:
        return leaf
    if not isinstance(leaf, Tensor):
        return fill
    stored = leaf if kept in bad.origins else unexpanded(leaf)
    (values,) = value_range.real_values_of([filled := stored.clone()])
    if kept in bad.origins:
        values.masked_fill_(non_finite(values) & (bad.labels != kept), fill)
    else:
        values.nan_to_num_(fill, fill, fill)
    return filled if stored is leaf else filled.expand(leaf.shape)


class Provenance:
    """Who last wrote each storage, and its labels. Every view of a tensor shares them, and they die with it."""

    def __init__(self) -> None:
        # The flag says whether the producer's range describes all of the storage.
        self._entries = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Value, bool, Labels | None]]()

    def read(self, values: Tensor) -> tuple[Value | None, bool, Labels | None]:
        """The producer, whether these are exactly the elements that its range describes, and their labels."""
        producer, is_whole, labels = self._entries.get(values.untyped_storage(), (None, False, None))
        if isinstance(labels, Tensor):  # of another length if the storage was resized, or is read as another dtype
            labels = _view_like(values, labels) if len(labels) == _capacity(values) else int(labels.max())
        return producer, is_whole and _is_whole(values), labels

    def write(self, values: Tensor, producer: Value, labels: Labels | None, *, is_measured: bool = True) -> None:
        storage, is_whole = values.untyped_storage(), _is_whole(values)
        old = None if is_whole or storage not in self._entries else self._entries[storage][2]
        if labels is None:
            labels = old
        elif isinstance(labels, Tensor) or isinstance(old, Tensor) or old not in (None, labels):
            if not isinstance(old, Tensor) or len(old) != _capacity(values):
                start = old if isinstance(old, int) else int(torch.as_tensor(labels).max())
                old = torch.full((_capacity(values),), start, dtype=torch.int32, device=values.device)
            index = tuple(slice(None) if stride else slice(1) for stride in values.stride())  # expanded dimensions
            _view_like(values, old)[index] = labels[index] if isinstance(labels, Tensor) else labels
            labels = old
        self._entries[storage] = producer, is_whole and is_measured, labels


def _capacity(values: Tensor) -> int:
    return values.untyped_storage().nbytes() // values.element_size()


def _is_whole(values: Tensor) -> bool:
    return values.numel() == _capacity(values) and (values.is_contiguous() or 0 not in values.stride())


def _view_like(values: Tensor, labels: Tensor) -> Tensor:
    return labels.as_strided(values.shape, values.stride(), values.storage_offset())


@dataclass(frozen=True, eq=False)
class SentLabels:
    """What a rank says about the non-finite elements that it is about to send in a collective."""

    origins: dict[int, bool]  # their numbers on that rank, the most to blame first, and whether each is a mask
    labels: Tensor | None  # the origin of each element, unless there are too many


class Origins(list[Origin]):
    """All origins of one replay, by number."""

    def __init__(self, excused: frozenset[str]) -> None:
        self.batch_size: int | None = None
        self.newest: list[Origin] = []  # those of the call that the user's code is making
        self.senders: dict[int, tuple[int, int]] = {}  # for those that were received, their rank and number there
        self._excused = excused
        self._named: dict[tuple[int, str, bool], int] = {}

    def by_blame(self, numbers: Iterable[int]) -> list[int]:
        """Faults before masks, then the earliest first."""
        return sorted(numbers, key=lambda n: (self[n].value.name in self._excused, self[n].is_intended, n))

    def _add(self, value: Value, worst: str | None, count: int, *, is_intended: bool = False) -> Origin:
        self.append(origin := Origin(len(self), value, Evidence(worst or "nan", count), is_intended))
        value.origins |= {origin.number}
        return origin

    def from_operator(self, call: Call, result: int, value: Value, values: Tensor, labels: Labels) -> Labels:
        """Give the elements that this operator is to blame for an origin, and note all origins in ``value``."""
        present = origins_in(labels, values)
        misused_mask = None
        for number in sorted(present - {_NEW}):
            misused = _misused(self[number], call, values)
            if misused is not None and (misused := misused & (labels == number)).any():
                misused_mask = misused_mask or self[number]
                labels = torch.where(misused, _NEW, labels).int()
        if misused_mask or _NEW in present:
            new = non_finite(values) & (labels == _NEW)
            worst = value_range.range_where(new, values).worst
            is_intended = not misused_mask and worst in ("inf", "-inf") and any(map(math.isinf, call.scalars))
            origin = self._add(value, worst, value_range.count_marked(new), is_intended=is_intended)
            origin.misused_mask = misused_mask
            if not is_intended:
                measure(origin.evidence, call, result, values, new)
            # A weight's gradient may have as many rows as the batch by chance.
            if values.dim() and len(values) == self.batch_size and (value.phase != "backward" or call.is_pointwise):
                origin.rows = tuple(new.reshape(len(new), -1).any(1).nonzero().flatten().tolist())
            elif not is_intended and value.phase == "forward" and not present - {_NEW}:
                self.newest.append(origin)
            labels = origin.number if isinstance(labels, int) else labels.masked_fill_(new, origin.number)
            present = origins_in(labels, values)
        value.origins = present
        return next(iter(present)) if len(present) == 1 else labels

    def from_outside(self, value: Value, values: Tensor, named: StepTensor | None) -> Labels:
        """Label elements that no traced operator wrote. NaN and infinities often mean different things there."""
        if named is None or (whole := real_values(named.tensor)) is None:
            is_mask = value.range.worst == "-inf" and (values.numel() == 1 or value_range.is_additive_mask(values))
            return self._add(value, value.range.worst, count_non_finite(values), is_intended=is_mask).number
        has_rows = named.tensor.layout == torch.strided and not named.tensor.is_nested
        is_trainable = named.phase == "parameter" and named.tensor.requires_grad
        is_mask = value_range.is_additive_mask(whole) and not is_trainable
        stored = unexpanded(whole)
        numbers = []
        for is_nan in (True, False):
            key = (value.micro_batch if named.phase == "input" else 0, named.name, is_nan)
            part = stored.nan_to_num(math.nan, 0.0, 0.0) if is_nan else stored.where(~stored.isnan(), 0.0)
            if key not in self._named and (worst := non_finite_kind(part := part.expand(whole.shape))):
                origin = self._add(value, worst, count_non_finite(part), is_intended=is_mask)
                origin.rows = value_range.bad_rows(part) if has_rows else ()
                self._named[key] = origin.number
            if key in self._named:
                numbers.append(self._named[key])
        if not numbers:  # the operator that reads it has overwritten it already
            return self._add(value, value.range.worst, count_non_finite(values)).number
        value.origins = frozenset(numbers)
        return numbers[0] if len(numbers) == 1 else torch.where(values.isnan(), numbers[0], numbers[1]).int()

    def to_ranks(self, parts: list[tuple[Tensor, Value, Labels | None]]) -> SentLabels | None:
        sent = {number: producer for values, producer, labels in parts for number in origins_in(labels, values)}
        for number, producer in sent.items():
            self[number].sent_as = self[number].sent_as or producer
        is_mask = {number: self[number].is_intended for number in self.by_blame(sent)}
        if not sent or sum(values.numel() for values, _, _ in parts) > _MAX_SENT_LABELS:
            return SentLabels(is_mask, None) if sent else None
        labels = [torch.where(values.isfinite(), _NEW, _NEW if own is None else own) for values, _, own in parts]
        return SentLabels(is_mask, torch.cat([part.flatten().int().cpu() for part in labels]))

    def from_ranks(self, value: Value, outputs: list[Tensor], sent: list[SentLabels | None]) -> list[Labels | None]:
        """Label a collective's outputs. Where ranks are mixed, as in a sum, the lowest is blamed."""
        senders = {rank: message for rank, message in enumerate(sent) if message is not None}
        received = {}
        for rank, message in senders.items():
            for number, is_mask in message.origins.items():
                received[rank, number] = self._add(value, "nan", 0, is_intended=is_mask).number
                self.senders[received[rank, number]] = rank, number
        first = next(iter(self.by_blame(received.values())), None)
        sizes = [output.numel() for output in outputs]
        if first is None or len(received) == 1 or sum(sizes) > _MAX_SENT_LABELS * len(sent):
            return [first] * len(outputs)
        flat = torch.full((sum(sizes),), first, dtype=torch.int32)
        is_all_to_all = "to_all" in value.kernel or "toall" in value.kernel
        for (rank, number), own_number in reversed(received.items()):
            if (labels := senders[rank].labels) is None:
                continue
            if "gather" in value.kernel and len(labels) * len(sent) == len(flat):
                flat.view(len(sent), -1)[rank][labels == number] = own_number
            elif len(labels) == len(flat) and not is_all_to_all:
                flat[labels == number] = own_number
        return [part.view(out.shape).to(out.device) for part, out in zip(flat.split(sizes), outputs, strict=True)]


def _misused(origin: Origin, call: Call, values: Tensor) -> Tensor | None:
    """The elements for which this operator, and not the infinity that it was given, is at fault."""
    if (masked := fully_masked_rows(call)) is not None and origin.value.kernel not in MATMULS:
        return masked & values.isnan()
    if not origin.is_intended:
        return None
    return non_finite(values) if call.kernel in _SUMS or has_word(call.kernel, "loss") else values.isnan()
