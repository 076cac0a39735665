"""Save and restore the state of the random number generators."""

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

_WARM_UP = 32
_CHECK_EVERY = 256


class TorchRngState:
    """torch's default generators on the CPU and on ``devices``, and any other ``generators``."""

    def __init__(self, devices: Iterable[torch.device], generators: Iterable[torch.Generator] = ()) -> None:
        self.generators = {torch.default_generator: torch.default_generator.get_state()}
        self.devices: dict[torch.device, torch.Tensor] = {}
        for generator in generators:
            self.generators[generator] = generator.get_state()
        for device in devices:
            if device.type == "cuda" and device.index is not None and torch.cuda.is_initialized():
                self.devices[device] = torch.cuda.default_generators[device.index].get_state()
            elif device.type not in ("cpu", "meta"):
                self.devices[device] = torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        for generator, state in self.generators.items():
            generator.set_state(state)
        for device, state in self.devices.items():
            _set_device_state(device, state)


class HostRngCache:
    """NumPy's and Python's states take 40 to 125 µs to copy, and most runs draw from neither.

    They are copied for the first batches, and for every batch once they have been seen to change. Until then the last
    copy is reused, and is checked from time to time and before it is restored.
    """

    restored: "HostRngCache | None" = None  # the cache whose outdated copy the generators were last set to

    def __init__(self) -> None:
        self.state = _host_state()
        self.newer: tuple[Any, Any] | None = None  # the first state that differed from it
        self.is_drawn_from = False  # whether a replay has drawn from the outdated copy
        self._calls = 0

    def is_reusable(self) -> bool:
        self._calls += 1
        if self._calls == 1:
            self.state = _host_state()  # set-up may have drawn, once
        elif self._calls % _CHECK_EVERY == _WARM_UP:
            self.check()
        return self.newer is None and self._calls >= _WARM_UP

    def check(self) -> None:
        if self.newer is None and not _is_current(self.state):
            self.newer = _host_state()


class RngState:
    """The global generators of torch, NumPy and Python."""

    def __init__(self, *devices: torch.device, host: HostRngCache | None = None) -> None:
        self._torch = TorchRngState(devices)
        self._cache = host if host is not None and host.is_reusable() else None
        self._host = _host_state() if self._cache is None else self._cache.state

    def restore(self) -> None:
        if self._cache is not None:
            self._cache.check()
            self._host = self._cache.state
        HostRngCache.restored = self._cache if self._cache and self._cache.newer else None
        self._torch.restore()
        np.random.set_state(self._host[0])
        random.setstate(self._host[1])

    def states(self) -> dict[str, Any]:
        """As they are stored: torch's by device type, and of several devices the first."""
        devices = {device.type: state for device, state in reversed(self._torch.devices.items())}
        cpu = self._torch.generators[torch.default_generator]
        return {"torch": {"cpu": cpu, **devices}, "numpy": self._host[0], "python": self._host[1]}

    @staticmethod
    def load(states: dict[str, Any], device: torch.device) -> None:
        """Set the generators from another process's ``states()``."""
        torch.set_rng_state(states["torch"]["cpu"])
        if device.type != "cpu" and device.type in states["torch"]:
            _set_device_state(device, states["torch"][device.type])
        np.random.set_state(states["numpy"])
        random.setstate(states["python"])


def may_have_drawn_other_numbers() -> bool:
    """After a replay: whether it drew from an outdated copy, and did not end where the step had."""
    cache = HostRngCache.restored
    if cache is None or cache.newer is None:
        return False
    if not _is_current(cache.state):
        cache.is_drawn_from = True
        return not _is_current(cache.newer)
    if not cache.is_drawn_from:  # it was not the step that drew, so a retry must not rewind the generators
        cache.state = cache.newer
    return False


def _host_state() -> tuple[Any, Any]:
    return np.random.get_state(legacy=False), random.getstate()


def _is_current(state: tuple[Any, Any]) -> bool:
    # NumPy's is a nested dict with arrays, which == cannot compare.
    return state[1] == random.getstate() and pickle.dumps(state[0]) == pickle.dumps(np.random.get_state(legacy=False))


def _set_device_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type != "cuda":
        torch.get_device_module(device).set_rng_state(state, device)
        return
    torch.cuda.init()
    generator = torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    # Set directly, it would have cuDNN seed its RNNs' dropout anew. This is another handle on the same state.
    generator.graphsafe_get_state().set_state(state)
