"""What a diagnosis needs from whoever can run the failed step again, and what such a replay reports."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.stable_ops.mode import Trial
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.numerics.value_range import non_finite_kind

SymptomKind = Literal["loss", "gradient", "buffer", "output", "exception", "spike", "unchecked", "vanished", "argument"]


@dataclass(frozen=True)
class Symptom:
    """The non-finite value that a check saw, or the exception that ended the step."""

    kind: SymptomKind
    name: str
    worst: str = "nan"

    def __str__(self) -> str:
        value = "NaN" if self.worst == "nan" else "Inf"
        names = {"exception": self.name, "gradient": f"{value} gradient", "spike": f"Spike in the {self.name}"}
        names["unchecked"] = "A step that could not be checked"
        return names.get(self.kind, f"{value} {self.name}")


def symptoms(kind: SymptomKind, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Symptom, Tensor]]:
    for name, tensor in tensors:
        worst = non_finite_kind(tensor)
        if worst and not (worst == "-inf" and kind in ("buffer", "output")):  # there it is a mask or a log-probability
            yield Symptom(kind, name, worst), tensor


def symptom_label(symptom: Symptom, rank: int, micro_batch: int) -> str:
    """Gradients are named alike on all ranks, which share them."""
    return f"the loss of batch {micro_batch} on rank {rank}" if symptom.name == "loss" else symptom.name


def previously_finite(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return [(name, buffer) for name, buffer in now.items() if name not in before or not non_finite_kind(before[name])]


@dataclass(frozen=True)
class Outcome:
    """How one replay ended: its first symptom or error, on any rank."""

    symptom: Symptom | None = None
    error: str | None = None  # the type, place and message of the exception, if the step raised
    losses: tuple[float, ...] = ()
    written: frozenset[str] = frozenset()  # the parameters that the step itself wrote
    dtypes: frozenset[torch.dtype] = frozenset()  # of the tensors that it made
    non_finite: frozenset[str] = frozenset()  # the symptom_label of each non-finite tensor of the symptom's kind
    raised_here: bool = False  # the error is this rank's own
    needs_peers: bool = False  # it ended at a collective, in a replay that the other ranks took no part in
    norm: float = 0.0  # when looking for a spike, the largest gradient norm on any rank; infinite for a NaN
    buffer_norm: float = 0.0  # likewise, of the buffers that a step may change
    norms: Mapping[str, float] = field(default_factory=dict)  # of this rank's gradients, if they were asked for
    is_refused: bool = False  # the step may not be run again, for the reason in error

    @property
    def finite(self) -> bool:
        return self.symptom is None and self.error is None


class Observer(Protocol):
    """Watches, or alters, the operators of a replay. It is ``paused`` during the replay's own bookkeeping.

    ``found`` is given the symptom. Around a collective, ``received`` gets what ``sending`` returned on each rank.
    """

    def watching(self) -> AbstractContextManager[None]: ...
    def paused(self) -> AbstractContextManager[None]: ...
    def begin_batch(self, batch: Any, state: dict[str, Tensor], /) -> None: ...
    def begin_phase(self, phase: str, /) -> None: ...
    def found(self, tensor: Tensor, /) -> None: ...
    def sending(self, inputs: list[Tensor], /) -> Any: ...
    def received(self, outputs: list[Tensor], sent: list[Any], kernel: str, /) -> None: ...


class Replay(Protocol):
    """A failed step that can be run again without side effects. With several ranks, all of them run every replay."""

    @property
    def ranks(self) -> Ranks: ...
    @property
    def module(self) -> nn.Module: ...
    @property
    def wider_dtypes(self) -> tuple[torch.dtype, ...]: ...
    @property
    def half_modules(self) -> tuple[str, ...]:
        """The submodules that have 16-bit weights in a model that has not, if they can be widened."""

    @property
    def batch_indices(self) -> tuple[int, ...]: ...
    def mark_unrepeatable(self, how: str, /) -> None: ...

    def run(
        self,
        *,
        looking_for: SymptomKind | None = None,
        observer: Observer | None = None,
        dtype: torch.dtype | None = None,
        modules: tuple[str, ...] = (),
        edit_batch: Callable[[int, Any], None] | None = None,
        repairs: tuple[Repair, ...] = (),
        trial: Trial | None = None,
    ) -> Outcome:
        """``modules`` run with float32 weights, and ``repairs`` are added to those of the run.

        ``edit_batch`` gets the index and a copy of each micro-batch.
        """
