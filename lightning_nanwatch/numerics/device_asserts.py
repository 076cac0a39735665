"""Keep NaN and infinity from the kernels that assert on them, after which the process could not use its GPU again.

Each of these operators gets a kernel of ours in torch's dispatcher, just before the device's own. So every call is
seen, also in compiled code, in TorchScript and in a branch that runs once, and no other operator costs anything.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import shared

_aten = torch.ops.aten
ASSERTED_ARGUMENTS = {
    _aten.binary_cross_entropy.default: (0, 1),
    _aten.binary_cross_entropy.out: (0, 1),
    _aten.multinomial.default: (0,),
    _aten.multinomial.out: (0,),
    _aten.bernoulli.default: (0,),
    _aten.bernoulli.out: (0,),
    _aten.bernoulli.Tensor: (1,),
    _aten.bernoulli_.Tensor: (1,),
    _aten.poisson.default: (0,),
}
"""For each operator, the positions of the arguments that it asserts on."""
_SAFE = 0.5  # valid as a probability, a target, a weight and a rate

_FLAGS: dict[tuple[int, bool, str, torch.device], Tensor] = {}
"""By thread, training or evaluation, operator and device. They are never freed, since a CUDA graph may write to one."""
_WATCHING: dict[int, "AssertFlags"] = {}
"""By thread."""


def asserted_arguments(op: Any, args: tuple[Any, ...]) -> dict[int, Tensor]:
    """Those of this call that a device would assert on, by position."""
    given = {position: args[position] for position in ASSERTED_ARGUMENTS.get(op, ())}
    return {position: arg for position, arg in given.items() if _is_on_a_device(arg)}


def with_safe_arguments(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Finite elements keep their bits."""
    unsafe = asserted_arguments(op, args)
    return tuple(arg.nan_to_num(_SAFE, _SAFE, _SAFE) if at in unsafe else arg for at, arg in enumerate(args))


def symptom_name(op: Any) -> str:
    return f"going into {torch_internals.kernel_name(op)}"


class AssertFlags:
    """Notes on the device, without a wait, whether one of these operators was given a non-finite value."""

    def __init__(self, devices: list[torch.device], *, training: bool) -> None:
        self.has_devices = bool(devices)
        self.used: dict[tuple[str, torch.device], Tensor] = {}
        """The flags of the operators that have been called. A flag is 0, or the value that was kept from the kernel."""
        self._flags: dict[tuple[str, torch.device], Tensor] = {}
        # Made now, since the first call may come while a CUDA graph is recorded, whose memory is not ours to keep.
        for name in dict.fromkeys(map(symptom_name, ASSERTED_ARGUMENTS)):
            for device in devices:
                with torch.inference_mode(False):
                    flag = torch.zeros((), dtype=torch.float32, device=device)
                key = threading.get_ident(), training, name, flag.device
                self._flags[name, flag.device] = _FLAGS.setdefault(key, flag).zero_()

    def watch(self) -> Callable[[], object]:
        """This thread's calls are made safe and flagged, until the function that is returned is called."""
        _WATCHING[threading.get_ident()] = self
        return functools.partial(_WATCHING.pop, threading.get_ident(), None)

    def take(self) -> list[tuple[str, Tensor]]:
        """The flags by the names of their symptoms. They start again from 0."""
        taken = [(name, flag.clone()) for (name, _), flag in self.used.items()]
        for flag in self.used.values():
            flag.zero_()
        return taken

    def safe_arguments(self, op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        given = asserted_arguments(op, args)
        if not all((symptom_name(op), arg.device) in self._flags for arg in given.values()):
            return args
        safe = with_safe_arguments(op, args)
        for position, arg in given.items():
            key = symptom_name(op), arg.device
            self.used[key] = self._flags[key].add_((arg - safe[position]).sum())
        return safe


def intercepted() -> contextlib.AbstractContextManager[None]:
    """While this is entered, ``AssertFlags.watch`` has an effect."""
    kernels = {op: functools.partial(_kernel, op) for op in ASSERTED_ARGUMENTS}
    return shared("asserting operators", torch_internals.before_the_backend(kernels))


def _kernel(op: Any, backend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    flags = _WATCHING.get(threading.get_ident())
    if flags is None and torch_internals.running_node() is not None:
        # An accelerator's backward pass, and so the recomputation of a checkpoint, has a thread of its own.
        flags = next(iter(list(_WATCHING.values())), None)
    return backend(*(args if flags is None else flags.safe_arguments(op, args)), **kwargs)


def _is_on_a_device(arg: Any) -> bool:
    is_dense = isinstance(arg, Tensor) and arg.layout == torch.strided and not arg.is_nested
    return is_dense and arg.is_floating_point() and not (arg.is_cpu or arg.is_meta or torch_internals.is_stand_in(arg))
