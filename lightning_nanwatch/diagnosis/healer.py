"""Tell whether non-finite values are what makes a step raise."""

from typing import Any

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored, tensors_in
from lightning_nanwatch.diagnosis.blame import HARMLESS
from lightning_nanwatch.diagnosis.protocols import Outcome, Replay
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.numerics.spans import real_values, worst_of


def healed_outcome(replay: Replay) -> Outcome | None:
    """How the step ends when it meets finite values only. ``None`` if it raises as before, or does not raise again."""
    again = replay.run(looking_for="exception")
    if (error := again.error) is None or again.is_void:
        return None
    healed = replay.run(looking_for="exception", observer=_Healer(replay.module), edit_batch=_heal_batch)
    return None if healed.error == error else healed


def _heal_batch(position: int, batch: Any) -> None:
    """The step may hand it to NumPy before any operator has read it."""
    for _, tensor in tensors_in(batch):
        if worst_of(tensor) and (values := real_values(tensor)) is not None and 0 not in values.stride():
            values.nan_to_num_(HARMLESS, HARMLESS, HARMLESS)


class _Healer(Tracer):
    """An ``Observer`` under which no operator reads or returns a non-finite number.

    A value is healed where it is born. What follows from it is then as in any step: a covariance stays positive
    definite, which a matrix whose NaNs were replaced is not.
    """

    def found(self, tensor: Tensor) -> None:
        pass

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or not torch_internals.writes_values(func):
            return func(*args, **kwargs)
        written = list(torch_internals.written_by(func, args, kwargs))
        leaves, rebuild = torch_internals.flatten((args, kwargs))
        args, kwargs = rebuild([leaf if any(leaf is each for each in written) else _healed(leaf) for leaf in leaves])
        returned = func(*args, **kwargs)
        for result in torch_internals.flatten(returned)[0]:
            if isinstance(result, Tensor) and worst_of(result) and (values := real_values(result)) is not None:
                values.nan_to_num_(HARMLESS, HARMLESS, HARMLESS)
        return returned


def _healed(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor) or not worst_of(leaf):
        return leaf
    return map_stored(leaf, lambda values: values.nan_to_num(HARMLESS, HARMLESS, HARMLESS))
