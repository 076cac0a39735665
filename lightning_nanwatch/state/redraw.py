"""Other random numbers for a micro-batch: all of them anew, and then again for the rows that still fail."""

import contextlib
import random
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.rng import RngState, TorchRngState
from lightning_nanwatch.diagnosis.graph import Draw
from lightning_nanwatch.diagnosis.source_location import users_frame

_ROW_BY_ROW = frozenset(
    {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "random", "uniform", "normal"}
    | {"bernoulli", "exponential", "poisson", "geometric", "standard_gamma", "multinomial"}
)
"""The kernels whose rows are drawn independently. Those of a permutation are not."""


@dataclass(frozen=True)
class Redraw:
    """It gives the same numbers each time that it is applied, so that a replay can confirm it."""

    start: RngState
    """From which the micro-batch first ran."""
    attempt: int
    draws: tuple[Draw, ...]
    devices: tuple[torch.device, ...] = ()
    generators: tuple[torch.Generator, ...] = ()
    """The model's own."""
    size: int | None = None
    """How many samples the micro-batch has."""
    rounds: tuple[tuple[int, ...], ...] = ()
    """The rows that are drawn a second time at the ``draws``, then those that are drawn a third time, and so on."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self.start.restore()
        _reseed(self.devices, self.generators, self.attempt)
        if any(draw.op == "random" and draw.is_on_the_host for draw in self.draws):
            random.seed(random.getrandbits(32) + self.attempt)
        if any(draw.op == "numpy.random" for draw in self.draws):
            np.random.seed(np.random.randint(2**30) + self.attempt)
        with Patches() as patches:
            if self.rounds:
                patches.enter_context(shared("uncompiled", torch_internals.uncompiled()))
                patches.enter_context(_RowsAgain(self))
            yield


class _RowsAgain(torch_internals.DispatchMode):
    """It leaves the generators as the first draw did, so that later draws stay what they were."""

    def __init__(self, redraw: Redraw) -> None:
        super().__init__()
        self._redraw = redraw
        self._lines = {(draw.file, draw.line) for draw in redraw.draws if not draw.is_on_the_host}

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        if not self._is_wanted(func, result):
            return result
        devices, generators = [result.device], list(filter(None, [kwargs.get("generator")]))
        after, merged = TorchRngState(devices, generators), result.clone()
        for number, rows in enumerate(self._redraw.rounds):
            _reseed(devices, generators, number)
            merged[list(rows)] = func(*args, **kwargs)[list(rows)]
        after.restore()
        return result.copy_(merged)

    def _is_wanted(self, func: Any, result: Any) -> bool:
        if (kernel := torch_internals.kernel_name(func)) not in _ROW_BY_ROW or not isinstance(result, Tensor):
            return False
        # A vector from multinomial may be drawn without replacement.
        has_rows = result.dim() > (kernel == "multinomial") and len(result) == self._redraw.size
        frame = users_frame() if has_rows else None
        return frame is not None and (frame.f_code.co_filename, frame.f_lineno) in self._lines


def _reseed(devices: Iterable[torch.device], generators: Iterable[torch.Generator], salt: int) -> None:
    """Each from its own state, so that ranks which drew alike still do, and no others.

    To skip some numbers would not do: the one that fails would only move to another row.
    """
    states = TorchRngState(devices, generators)
    for generator, state in states.generators.items():
        generator.manual_seed(zlib.crc32(state.numpy().tobytes(), salt))
    for device, state in states.devices.items():
        seed = zlib.crc32(state.numpy().tobytes(), salt)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        else:
            backend = torch.get_device_module(device)
            (getattr(backend, "manual_seed", None) or backend.manual_seed_all)(seed)
