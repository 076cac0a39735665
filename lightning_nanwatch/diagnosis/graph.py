"""What a traced replay leaves behind: a graph of small records, and no tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from lightning_nanwatch.diagnosis.source_location import Site
from lightning_nanwatch.numerics.value_range import Span, dtype_name


@dataclass(frozen=True, slots=True)
class Operand:
    """A floating-point argument as the operator saw it."""

    maker: "Value"
    span: Span
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}{list(self.shape)} {self.span}"


@dataclass(frozen=True, slots=True)
class Dependence:
    """What an operator's results owe to the weights."""

    arguments: tuple[bool, ...] = ()
    """For each tensor that it reads, of any dtype, whether that descends from a parameter."""
    selects: bool = False
    """Whether such a tensor is a mask or an index, or has been left empty by one."""


@dataclass(eq=False, slots=True)
class Value:
    """One result of one operator, or a tensor that the step did not make."""

    phase: str
    """``"forward"``, ``"backward"`` or ``"optimizer"``; for a tensor from outside, what it is to the step."""
    batch: int
    """The position of the micro-batch."""
    dtype: torch.dtype
    span: Span
    kernel: str = ""
    site: Site | None = None
    name: str | None = None
    """The path of a tensor from outside."""
    operands: tuple[Operand, ...] = ()
    scalars: tuple[float, ...] = ()
    derivative_of: "Value | None" = None
    origins: frozenset[int] = frozenset()
    """Where its non-finite elements were born."""
    number: int = 0
    """That of the operator that made or first read it, counted from the start of the replay."""
    dependence: Dependence = Dependence()
    selected_by: "Value | None" = None
    """For ``x[p == 0] = ...``, the maker of ``p``."""

    @property
    def from_weights(self) -> bool:
        return any(self.dependence.arguments)

    def ancestors(self, through: frozenset[str], depth: int = 8) -> Iterator["Value"]:
        """The makers of its operands, nearest first, and theirs as long as the kernel is one of ``through``."""
        layer, seen = [self], {self}
        for _ in range(depth):
            makers = dict.fromkeys(operand.maker for value in layer for operand in value.operands)
            fresh = [maker for maker in makers if maker not in seen]
            seen.update(fresh)
            yield from fresh
            layer = [maker for maker in fresh if maker.kernel in through]


@dataclass(frozen=True)
class Evidence:
    """What was measured where a value was born, while the operator's arguments still existed."""

    worst: str
    count: int
    """How many elements were born."""
    arguments: tuple[float, ...] = ()
    """For an element-wise operator, its arguments at the first such element."""
    exact: float | None = None
    """The largest magnitude of those elements in a wider dtype, if there they are all finite."""
    too_few: str | None = None
    """Why a reduction had nothing to work on."""
    lengths: str | None = None
    """Which CTC target does not fit its input."""
    masked_rows: int = 0
    """How many rows of a softmax held nothing but -inf."""


@dataclass(eq=False)
class Origin:
    """The birth of some non-finite elements."""

    number: int
    value: Value
    evidence: Evidence
    meant: bool = False
    """An infinity that was written on purpose, as masks are."""
    fed_by: "Origin | None" = None
    """The infinity that this operator made harmful."""
    rows: tuple[int, ...] = ()
    carried_by: list[Value] = field(default_factory=list)
    """The first few results of the forward pass that showed these elements after their birth."""
    hidden_in: Value | None = None
    """The first result of the forward pass that no longer showed them."""
    sent_as: Value | None = None
    """The first value that carried these elements into a collective."""
