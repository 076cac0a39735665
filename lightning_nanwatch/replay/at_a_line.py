"""Replays that look at, or overwrite, only what is computed at one source line. They cost less than a traced one."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import non_finite, non_finite_kind, real_values
from lightning_nanwatch.replay.budget import ReplayBudget
from lightning_nanwatch.replay.change import NO_CHANGE, Change
from lightning_nanwatch.replay.replay_pass import Found
from lightning_nanwatch.replay.replayer import Replay

AXES = (0, 1)
_FILLS = 0.5, 2.0


def bad_rows_at(replay: Replay, culprit: Incident, at: int) -> dict[int, list[int]]:
    """A hint and no proof: the rows of this rank's batch ``at``, for each axis that may run over the samples."""
    found: dict[int, list[int]] = {}

    def look(result: Tensor) -> None:
        found.update(_bad_rows(result, replay.batches[at].samples.size))
        if found:
            raise Found

    others = dict.fromkeys(set(range(len(replay.batches))) - {at})
    # No collective runs, and the ranks' budgets stay equal.
    local = dataclasses.replace(replay, ranks=replay.ranks.local(), budget=ReplayBudget())
    local.run(observer=_LineObserver(culprit, look), change=Change(micro_batches=others))
    return found


def fails_at_the_line(replay: Replay, culprit: Incident, change: Change = NO_CHANGE) -> bool:
    """Whether the step, so changed, makes a non-finite value at the culprit's line on any rank."""
    seen: list[bool] = []
    replay.run(observer=_LineObserver(culprit, lambda result: seen.append(True)), change=change)
    return replay.ranks.any(bool(seen))


def is_wholly_non_finite(replay: Replay, culprit: Incident) -> bool:
    """Whether no element is finite of what first fails at the culprit's line, on every rank."""
    seen: list[bool] = []

    def look(result: Tensor) -> None:
        if not seen and (values := real_values(result)) is not None:
            seen.append(bool(non_finite(values).all()))

    replay.run(looking_for="loss", observer=_LineObserver(culprit, look))
    return all(replay.gather(seen == [True]))


def is_switched_off(replay: Replay, culprit: Incident) -> bool:
    """Whether the loss is finite and the same, whichever numbers stand in for the culprit's non-finite values."""

    def losses_with(fill: float) -> Sequence[float] | None:
        def overwrite(result: Tensor) -> None:
            if (values := real_values(result)) is not None and 0 not in values.stride():
                values.nan_to_num_(fill, fill, fill)

        outcome = replay.run(looking_for="loss", observer=_LineObserver(culprit, overwrite))
        return outcome.losses if outcome.finite else None

    one, other = map(losses_with, _FILLS)
    return all(replay.gather(one is not None and one == other))


class _LineObserver(torch_internals.DispatchMode):
    """An ``Observer``. It reads no tensor but those at the culprit's line, or in its backward pass."""

    def __init__(self, culprit: Incident, on_failure: Callable[[Tensor], None]) -> None:
        """``on_failure`` is given each non-finite result, unless a NaN came into its operator from elsewhere."""
        super().__init__()
        self._culprit, self._on_failure = culprit, on_failure

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        return self

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        pass

    def begin_phase(self, phase: str) -> None:
        pass

    def found(self, tensor: Tensor) -> None:
        pass

    def sending(self, tensors: list[Tensor]) -> None:
        pass

    def received(self, tensors: list[Tensor], parcels: list[Any], kernel: str) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_there = "c10d" not in func.namespace and torch_internals.writes_values(func) and self._is_at_the_culprit()
        if not is_there or torch_internals.in_fake_mode():
            return func(*args, **kwargs)
        was_given_nan = any(isinstance(arg, Tensor) and non_finite_kind(arg) == "nan" for arg in args)
        result = func(*args, **kwargs)
        for tensor in () if was_given_nan else result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and non_finite_kind(tensor):
                self._on_failure(tensor)
        return result

    def _is_at_the_culprit(self) -> bool:
        if self._culprit.phase == "backward":
            return torch_internals.running_node() is not None
        line, file = self._culprit.line, self._culprit.file
        return any(at == line and frame.f_code.co_filename == file for frame, at in traceback.walk_stack(None))


def _bad_rows(tensor: Tensor, size: int) -> dict[int, list[int]]:
    """An axis counts if it has some samples bad and others not. The first may have tokens or heads folded into it."""
    values = real_values(tensor)
    if values is None:
        return {}
    found = {}
    for axis in AXES:
        if axis < values.dim() and (values.shape[axis] == size or axis == 0 and len(values) % size == 0):
            bad = non_finite(values).movedim(axis, 0).reshape(size, -1).any(1)
            if not bad.all():
                found[axis] = bad.nonzero().flatten().tolist()
    return found
