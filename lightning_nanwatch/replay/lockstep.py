"""Keep a replay's collectives from hanging, and pass the origins of non-finite values between the ranks."""

from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import Observer

UNEQUAL_SIZES = "a collective of the step needs batches of one size on all ranks"
_LEFT = "left"


class PeerLeft(BaseException):
    """Another rank's replay has ended or gone another way, so the next collective would never complete."""


class Lockstep(torch_internals.DispatchMode):
    """Before each collective the ranks exchange a message, and a rank whose replay has ended sends one last."""

    def __init__(self, ranks: Ranks, observer: Observer | None, *, checks_sizes: bool) -> None:
        """``checks_sizes`` is for a step whose batches may no longer be of one size."""
        super().__init__()
        self.stop_reason: str | None = None
        """Why the replay was cut short here."""
        self._ranks, self._observer, self._checks_sizes = ranks, observer, checks_sizes

    def leave(self) -> None:
        if self.stop_reason is None:
            self._ranks.gather(_LEFT)

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch_internals.is_collective(func):
            return func(*args, **kwargs)
        if self._ranks.size == 1:
            self.stop_reason = "the step holds a collective, and the other ranks are not replaying it"
            raise PeerLeft
        arguments = torch_internals.named_arguments(func, args, kwargs)
        outputs = _tensors([value for name, value in arguments.items() if "output" in name])
        inputs = _tensors([value for name, value in arguments.items() if "output" not in name])
        with torch_internals.no_modes():
            sizes = [tuple(tensor.shape) for tensor in inputs] if self._checks_sizes else None
            messages: list[Any] = self._ranks.gather((sizes, self._observer and self._observer.sending(inputs)))
            if _LEFT in messages:
                self.stop_reason = "another rank did not come to the step's next collective"
            elif any(message[0] != sizes for message in messages):
                self.stop_reason = UNEQUAL_SIZES
            if self.stop_reason:
                raise PeerLeft
            origins = [origin for _, origin in messages]
            returned = func(*args, **kwargs)
            if self._observer:  # the outputs may still be in flight, and are not read
                self._observer.received(outputs or _tensors(returned), origins, torch_internals.kernel_name(func))
        return returned


def _tensors(value: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, torch_internals.leaves(value)))
