"""Keep a replay's collectives from hanging, and pass the origins of non-finite values between the ranks."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import Observer

UNEQUAL_SIZES = "a collective of the step needs batches of one size on all ranks"
_LEFT = "left"


class PeerLeft(BaseException):
    """Another rank's replay has ended or gone another way, so the next collective would never complete."""


class Lockstep(torch_internals.DispatchMode):
    """Before each collective the ranks exchange a word, and a rank whose replay has ended sends one last."""

    def __init__(self, ranks: Ranks, observer: Observer | None, *, checks_sizes: bool) -> None:
        """``checks_sizes`` is for a step whose batches may no longer be of one size."""
        super().__init__()
        self.trouble: str | None = None
        """Why the replay was cut short here."""
        self._ranks, self._observer, self._checks_sizes = ranks, observer, checks_sizes

    def leave(self) -> None:
        if self.trouble is None:
            self._ranks.gather(_LEFT)

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch_internals.is_collective(func):
            return func(*args, **kwargs)
        if self._ranks.size == 1:
            self.trouble = "the step holds a collective, and the other ranks are not replaying it"
            raise PeerLeft
        arguments = torch_internals.named_arguments(func, args, kwargs)
        outputs = [each for name, value in arguments.items() if "output" in name for each in _tensors(value)]
        inputs = [each for name, value in arguments.items() if "output" not in name for each in _tensors(value)]
        with torch_internals.no_modes():
            sizes = [tuple(each.shape) for each in inputs] if self._checks_sizes else None
            words: list[Any] = self._ranks.gather((sizes, self._observer and self._observer.sending(inputs)))
            if any(word == _LEFT for word in words):
                self.trouble = "another rank did not come to the step's next collective"
            elif any(word[0] != sizes for word in words):
                self.trouble = UNEQUAL_SIZES
            if self.trouble:
                raise PeerLeft
            parcels = [parcel for _, parcel in words]
            returned = func(*args, **kwargs)
            if self._observer:  # the outputs may still be in flight, and are not read
                self._observer.received(outputs or list(_tensors(returned)), parcels, torch_internals.kernel_name(func))
        return returned


def _tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in torch_internals.flatten(value)[0] if isinstance(leaf, Tensor))
