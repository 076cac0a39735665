"""Which of a step's tensors really are non-finite.

What a diagnosis needs from whoever can run the failed step again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.stable_ops.trial import Trial
from lightning_nanwatch.numerics.value_range import worst_of

T = TypeVar("T")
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


@dataclass(frozen=True)
class Outcome:
    """How one replay ended: its first symptom or error, on any rank."""

    symptom: Symptom | None = None
    error: str | None = None
    """The type, place and message of the exception, if the step raised."""
    losses: tuple[float, ...] = ()
    written: frozenset[str] = frozenset()
    """The parameters that the step itself wrote."""
    dtypes: frozenset[torch.dtype] = frozenset()
    """Those of the tensors that it made."""
    spoiled: frozenset[str] = frozenset()
    """All tensors of the symptom's kind that were non-finite when it was found, as ``spoiled_name`` names them."""
    raised_here: bool = False
    """Whether the error is this rank's own."""
    needs_peers: bool = False
    """Whether it ended at a collective, in a replay that the other ranks took no part in."""
    norm: float = 0.0
    """If it was looking for a spike, the largest gradient norm on any rank. It is infinite for a NaN."""
    norms: Mapping[str, float] = field(default_factory=dict)
    """Those of this rank's gradients, by parameter, if the replay was to measure them."""
    is_void: bool = False
    """Whether the step may not be run again, for the reason in ``error``."""

    @property
    def finite(self) -> bool:
        return self.symptom is None and self.error is None


def spoiled_name(symptom: Symptom, rank: int, position: int) -> str:
    """``position`` is that of the micro-batch. Gradients are named alike on all ranks, which share them."""
    return f"the loss of batch {position} on rank {rank}" if symptom.name == "loss" else symptom.name


class Observer(Protocol):
    """Something that watches, or alters, the operators of a replay."""

    def watching(self) -> AbstractContextManager[None]:
        """Active while the step runs."""

    def paused(self) -> AbstractContextManager[None]:
        """Active during the replay's own bookkeeping."""

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        """A micro-batch is about to run. ``state`` holds the modules' buffers and other tensors, by name."""

    def begin_phase(self, phase: str) -> None:
        """What runs next belongs to this phase."""

    def found(self, tensor: Tensor) -> None:
        """This tensor is the symptom."""

    def sending(self, tensors: list[Tensor]) -> Any:
        """What the other ranks should know of a collective's inputs."""

    def received(self, tensors: list[Tensor], parcels: list[Any], kernel: str) -> None:
        """These are its outputs, and ``parcels`` is what ``sending`` gave on each rank."""


class Replay(Protocol):
    """A failed step that can be run again without a trace. With several ranks, all of them run every replay."""

    @property
    def rank(self) -> int:
        """This process's position in what ``gather`` returns."""

    def gather(self, item: T) -> list[T]: ...

    @property
    def module(self) -> nn.Module: ...

    @property
    def wider_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that are worth trying, narrowest first."""

    def went_another_way(self, how: str) -> None:
        """The step was run as it first ran, and came to another end."""

    def run(
        self,
        *,
        looking_for: SymptomKind | None = None,
        observer: Observer | None = None,
        dtype: torch.dtype | None = None,
        edit_batch: Callable[[int, Any], None] | None = None,
        repairs: tuple[Repair, ...] = (),
        trial: Trial | None = None,
    ) -> Outcome:
        """Run the step, looking for a symptom of that kind, or of any kind.

        ``edit_batch`` may change a copy of each micro-batch, which it gets with its position. ``repairs`` are
        put in force beside those of the run, and ``trial`` is told what the forms do.
        """


def symptoms(kind: SymptomKind, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Symptom, Tensor]]:
    """In a buffer or a prediction, -inf is a mask or a log-probability."""
    for name, tensor in tensors:
        worst = worst_of(tensor)
        if worst and not (worst == "-inf" and kind in ("buffer", "output")):
            yield Symptom(kind, name, worst), tensor


def spoiled_buffers(now: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    """The buffers that were not already non-finite ``before``."""
    return [(name, buffer) for name, buffer in now.items() if name not in before or not worst_of(before[name])]
