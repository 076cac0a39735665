"""The graph that a traced replay leaves behind, and the step's inputs at its leaves: batch, weights and buffers."""

import os
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.diagnosis.source_location import Site
from lightning_nanwatch.numerics.value_range import ValueRange, dtype_name, real_values


class Draw(NamedTuple):
    """The place at which a step takes random numbers."""

    op: str
    file: str | None
    line: int | None
    is_on_the_host: bool = False  # from Python or NumPy; the line is that of the next torch operator

    def __str__(self) -> str:
        place = f"{'at or before ' if self.is_on_the_host else ''}{os.path.basename(self.file or '')}:{self.line}"
        return f"{self.op} ({place})" if self.file else self.op


@dataclass(frozen=True, slots=True)
class Lineage:
    """What a tensor of any dtype descends from."""

    from_weights: bool = False
    from_data: bool = False  # from the batch, or from an array or a list that the step has made a tensor of
    fields: frozenset[str] = frozenset()  # of the batch
    draws: frozenset[Draw] = frozenset()
    maker: Site | str | None = None  # the last operator that was more than a copy, or its own name in the batch
    kernel: str = ""  # that operator's
    emptied_by: "Lineage | None" = None  # if it has no elements, that of the mask or the indices which left none
    test: "Value | None" = None  # for a mask, a count or a status, the call that read the numbers behind it

    @classmethod
    def joined(cls, parts: Sequence["Lineage"]) -> "Lineage":
        return cls(
            any(part.from_weights for part in parts),
            any(part.from_data for part in parts),
            frozenset().union(*(part.fields for part in parts)),
            frozenset().union(*(part.draws for part in parts)),
        )


@dataclass(frozen=True, slots=True)
class Operand:
    """A floating-point argument as the operator saw it."""

    producer: "Value"
    range: ValueRange
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)} {self.range}"


@dataclass(eq=False, slots=True)
class Value:
    """One result of one operator, or a tensor that the step did not make."""

    phase: str  # as in an Incident
    micro_batch: int
    number: int  # of the operator that made or first read it, counted from the start of the replay
    dtype: torch.dtype
    range: ValueRange
    kernel: str = ""
    site: Site | None = None
    derivative_of: "Value | None" = None
    operands: tuple[Operand, ...] = ()
    scalars: tuple[float, ...] = ()
    name: str | None = None  # the path of a tensor that the step did not make
    origins: frozenset[int] = frozenset()  # the numbers of the origins of its non-finite elements
    lineages: tuple[Lineage, ...] = ()  # of each tensor that was read, of any dtype
    weights_select: bool = False  # whether the weights make a mask or an index among those, or have left one empty
    selected_by: "Value | None" = None  # for x[p == 0] = ..., the producer of p

    @property
    def forward(self) -> "Value":
        """Itself, or the forward operator that it is a derivative of, through a double backward too."""
        return self if self.derivative_of is None else self.derivative_of.forward

    @property
    def from_weights(self) -> tuple[bool, ...]:
        return tuple(lineage.from_weights for lineage in self.lineages)

    @property
    def op(self) -> str | None:
        return self.site.op if self.site else None

    @property
    def largest_operand(self) -> Operand | None:
        return max(self.operands, key=lambda operand: operand.range.peak, default=None)

    def ancestors(self, through: Set[str] | None, depth: float = 8) -> Iterator["Value"]:
        """The producers of its operands, nearest first, and theirs if the kernel is in ``through``, or that is None."""
        layer, seen = [self], {self}
        while layer and depth > 0:
            depth -= 1
            producers = dict.fromkeys(operand.producer for value in layer for operand in value.operands)
            fresh = [producer for producer in producers if producer not in seen]
            seen.update(fresh)
            yield from fresh
            layer = [producer for producer in fresh if through is None or producer.kernel in through]


@dataclass(frozen=True)
class InputPattern:
    """Where the non-finite values of a field lie, if that is no matter of single samples."""

    mask: str | None = None  # the field, a mask or lengths, that leaves out exactly those positions
    columns: tuple[int, ...] = ()  # those that are non-finite in every sample
    dim: int = 1  # along which they are counted


@dataclass
class Evidence:
    """What was measured of new non-finite elements, while the operator's arguments still existed."""

    worst: str
    count: int
    arguments: tuple[float, ...] = ()  # of an elementwise operator, at the first such element
    exact: float | None = None  # their largest magnitude in a wider dtype, if there they are all finite
    empty_reduction: str | None = None  # why a reduction had nothing to work on
    ctc_lengths: str | None = None  # which CTC target does not fit its input
    masked_rows: int = 0  # how many rows of a softmax held nothing but -inf
    divides_by_a_number: bool = False  # the divisor is Python's, and no tensor
    pattern: InputPattern | None = None  # for a field of the batch


@dataclass(eq=False)
class Origin:
    """Where some non-finite elements first appeared."""

    number: int
    value: Value
    evidence: Evidence
    is_intended: bool = False  # an infinity that was written on purpose, as masks are
    misused_mask: "Origin | None" = None  # the infinity that this operator made harmful
    rows: tuple[int, ...] = ()
    carried_by: list[Value] = field(default_factory=list)  # the first few forward results that held these elements
    hidden_in: Value | None = None  # the first forward result that no longer held them
    sent_as: Value | None = None  # the first value that carried them into a collective


@dataclass(frozen=True)
class StepTensor:
    phase: str  # "input", "parameter" or "buffer"
    name: str
    tensor: Tensor


def named_tensors(module: nn.Module, batch: Any, state: dict[str, Tensor]) -> list[StepTensor]:
    """Those that hold floating-point numbers."""
    found = [StepTensor("input", path, tensor) for path, tensor in tensors_in(batch, "batch")]
    found += [StepTensor("parameter", name, parameter) for name, parameter in module.named_parameters()]
    found += [StepTensor("buffer", name, tensor) for name, tensor in state.items()]
    return [named for named in found if real_values(named.tensor) is not None]


def owner_of(module: nn.Module, name: str) -> str:
    """The innermost module on the path of a parameter, buffer or attribute."""
    return max((prefix for prefix, _ in module.named_modules() if name.startswith(prefix + ".")), key=len, default="")
