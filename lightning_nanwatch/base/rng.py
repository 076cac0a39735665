"""The state of the random generators at one moment."""

import contextlib
import ctypes
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

_TWISTER_BYTES = 625 * 4  # its key, and the position in it


class TorchRandomness:
    """torch's default generators on the CPU and on ``devices``, and any others."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> None:
        self._generators = {torch.default_generator: torch.default_generator.get_state()}
        self._devices: dict[torch.device, torch.Tensor] = {}
        for generator in generators:
            self._generators[generator] = generator.get_state()
        for device in devices:
            if device.type not in ("cpu", "meta"):
                self._devices[device] = _state_on(device)

    def restore(self) -> None:
        for generator, state in self._generators.items():
            generator.set_state(state)
        for device, state in self._devices.items():
            _set_state_on(device, state)

    def states(self) -> dict[str, torch.Tensor]:
        """The default generators', by the type of their device. Of several devices, the first's."""
        others = {device.type: state for device, state in reversed(self._devices.items())}
        return {"cpu": self._generators[torch.default_generator], **others}

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to this state for a while."""
        now = TorchRandomness(self._devices, self._generators)
        self.restore()
        try:
            yield
        finally:
            now.restore()


class Randomness:
    """The global generators of torch, NumPy and Python."""

    def __init__(self, *devices: torch.device, host: "HostStates | None" = None) -> None:
        self._torch = TorchRandomness(devices)
        self._numpy = np.random.get_state(legacy=False) if host is None else host.of_numpy()
        self._python = random.getstate() if host is None else host.of_python()

    def restore(self) -> None:
        self._torch.restore()
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def states(self) -> dict[str, Any]:
        return {"torch": self._torch.states(), "numpy": self._numpy, "python": self._python}

    @staticmethod
    def impose(states: dict[str, Any], device: torch.device) -> None:
        """Set the generators from another process's ``states()``."""
        torch.set_rng_state(states["torch"]["cpu"])
        if device.type != "cpu" and device.type in states["torch"]:
            _set_state_on(device, states["torch"][device.type])
        np.random.set_state(states["numpy"])
        random.setstate(states["python"])


class HostStates:
    """NumPy and Python copy their states word by word, which shows in a small model's step.

    Most steps leave both as they were, and a look at their memory tells that.
    """

    def __init__(self) -> None:
        self._generator: Any = None
        self._memory: Any = None
        self._bytes = b""
        self._state: Any = None
        self._python, self._python_memory = random.random.__self__, None  # type: ignore[attr-defined]
        self._python_mark: object = None
        self._python_state: Any = None
        if sys.implementation.name == "cpython":  # where an id is an address
            begins, ends = object.__basicsize__, random.Random.__mro__[1].__basicsize__
            self._python_memory = (ctypes.c_char * (ends - begins)).from_address(id(self._python) + begins)

    def of_python(self) -> Any:
        mark = None if self._python_memory is None else (self._python_memory.raw, self._python.gauss_next)
        if mark is None or mark != self._python_mark:
            self._python_mark, self._python_state = mark, random.getstate()
        return self._python_state

    def of_numpy(self) -> Any:
        generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if generator is not self._generator:
            self._generator, self._memory, self._state = generator, None, None
            if type(generator) is np.random.MT19937:
                self._memory = (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)
        now = None if self._memory is None else self._memory.raw
        # The second of a pair of normal numbers is handed out without a word of the state changing.
        if now is None or now != self._bytes or self._state is None or self._state["has_gauss"]:
            self._bytes, self._state = now or b"", np.random.get_state(legacy=False)
        return self._state


def _state_on(device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and device.index is not None and torch.cuda.is_initialized():
        return torch.cuda.default_generators[device.index].get_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state_on(device: torch.device, state: torch.Tensor) -> None:
    if device.type != "cuda":
        torch.get_device_module(device).set_rng_state(state, device)
        return
    torch.cuda.init()
    generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    # Set directly, it would have cuDNN seed its RNNs' dropout anew. This is another handle on the same state.
    generator.graphsafe_get_state().set_state(state)
