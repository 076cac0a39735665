"""Keep NaN and infinity from the kernels that assert on them, after which the process could not use its GPU again.

Each of these operators gets a kernel of ours in torch's dispatcher, just before the device's own. So every call is
seen, also in compiled code, in TorchScript and in a branch that runs once, and no other operator costs anything.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import patches, torch_internals

_aten = torch.ops.aten
_ASSERTED_POSITIONS: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys([_aten.binary_cross_entropy.default, _aten.binary_cross_entropy.out], (0, 1)),
    **dict.fromkeys([_aten.multinomial.default, _aten.multinomial.out, _aten.poisson.default], (0,)),
    **dict.fromkeys([_aten.bernoulli.default, _aten.bernoulli.out], (0,)),
    **dict.fromkeys([_aten.bernoulli.Tensor, _aten.bernoulli_.Tensor], (1,)),
}
_SAFE = 0.5  # valid as a probability, a target, a weight and a rate
_FLAGS: dict[tuple[object, ...], Tensor] = {}  # never freed, since a CUDA graph may write to one
_WATCHING: dict[int, "AssertFlags"] = {}  # by thread


def asserted_arguments(op: Any, args: tuple[Any, ...]) -> dict[int, Tensor]:
    return {index: args[index] for index in _ASSERTED_POSITIONS.get(op, ()) if _is_on_a_device(args[index])}


def _is_on_a_device(arg: Any) -> bool:
    is_dense = isinstance(arg, Tensor) and arg.layout == torch.strided and not arg.is_nested and arg.is_floating_point()
    return is_dense and not (arg.is_cpu or arg.is_meta or torch_internals.is_fake_or_wrapped(arg))


def with_safe_arguments(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    unsafe = asserted_arguments(op, args)
    return tuple(arg.nan_to_num(_SAFE, _SAFE, _SAFE) if index in unsafe else arg for index, arg in enumerate(args))


def symptom_name(op: Any) -> str:
    return f"going into {torch_internals.kernel_name(op)}"


class AssertFlags:
    """A flag on the device for each operator: 0, or the non-finite value that was kept from its kernel."""

    def __init__(self, devices: list[torch.device], *, training: bool) -> None:
        self.has_devices = bool(devices)
        self.used: dict[tuple[str, torch.device], Tensor] = {}  # those of the operators that have been called
        self._flags: dict[tuple[str, torch.device], Tensor] = {}
        # Made now, since the first call may come while a CUDA graph is recorded, whose memory is not ours to keep.
        for name, device in itertools.product(dict.fromkeys(map(symptom_name, _ASSERTED_POSITIONS)), devices):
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
        keys = {index: (symptom_name(op), arg.device) for index, arg in asserted_arguments(op, args).items()}
        if not all(key in self._flags for key in keys.values()):
            return args
        safe = with_safe_arguments(op, args)
        for index, key in keys.items():
            self.used[key] = self._flags[key].add_((args[index] - safe[index]).sum())
        return safe


def intercepted() -> contextlib.AbstractContextManager[None]:
    """While this is entered, ``AssertFlags.watch`` has an effect."""
    kernels = {op: functools.partial(_kernel, op) for op in _ASSERTED_POSITIONS}
    return patches.shared("asserting operators", torch_internals.override_kernels(kernels))


def _kernel(op: Any, backend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    flags = _WATCHING.get(threading.get_ident())
    if flags is None and torch_internals.running_node() is not None:
        # An accelerator's backward pass, and so the recomputation of a checkpoint, has a thread of its own.
        flags = next(iter(list(_WATCHING.values())), None)
    return backend(*(args if flags is None else flags.safe_arguments(op, args)), **kwargs)
