"""An object of the user's that a snapshot holds beside the model, such as an average of the weights."""

from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor


class StateOnHost:
    """Its ``state_dict`` is the owner's, off the accelerator. Some owners keep the very tensors that they load."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def state_dict(self) -> dict[str, Any]:
        return {"state": apply_to_collection(self._owner.state_dict(), Tensor, _Copy, allow_frozen=True)}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        self._owner.load_state_dict(apply_to_collection(stored["state"], _Copy, _Copy.on_device, allow_frozen=True))


class _Copy:
    def __init__(self, tensor: Tensor) -> None:
        self._device, self._values = tensor.device, tensor.detach().to("cpu", copy=True)

    def on_device(self) -> Tensor:
        return self._values.to(self._device, copy=True)
