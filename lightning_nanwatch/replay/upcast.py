"""Run a step or single modules in a wider precision, without touching the live parameters or the precision plugin.

Nothing is put on a module that a copy or a file could take along. Its class gets methods that look the instance up,
and that dynamo can trace. Hooks will not do: one would have to leave the autocast context that another entered, which
cannot be compiled.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.optimizers import with_inner_optimizers
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import HALF_DTYPES, real_values

_DEVICE_TYPES: dict[int, str] = {}
"""By the id of each module that computes in float32."""
_PRECISIONS = {torch.float16: "16-mixed", torch.bfloat16: "bf16-mixed", torch.float32: "32-true"}


@dataclass(frozen=True)
class PrecisionSetting:
    """Float32 weights, and autocast to ``dtype`` everywhere but in ``layers``."""

    dtype: torch.dtype
    layers: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    """Those that the user had in 16 bits. They have float32 weights as well, and no autocast."""

    @property
    def precision(self) -> str:
        """As Lightning names it."""
        return _PRECISIONS[self.dtype]

    @classmethod
    def named(cls, precision: str, layers: Iterable[str] = (), modules: Iterable[str] = ()) -> "PrecisionSetting":
        dtype = next(dtype for dtype, name in _PRECISIONS.items() if name == precision)
        return cls(dtype, tuple(layers), tuple(modules))

    def with_modules(self, modules: Iterable[str]) -> "PrecisionSetting":
        return replace(self, modules=tuple(dict.fromkeys([*self.modules, *modules])))

    def is_wider_than(self, other: "PrecisionSetting") -> bool:
        has_more_modules = self.dtype == other.dtype and not set(self.modules) <= set(other.modules)
        return self.dtype in wider_than(other.dtype) or has_more_modules

    def __str__(self) -> str:
        parts = [f"float32 for {listed(self.layers, most=2)}"] if self.layers else []
        parts += [f"float32 weights in {listed(self.modules, most=2)}"] if self.modules else []
        return f"{self.precision} with {' and '.join(parts)}" if parts else self.precision

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, dtype=self.dtype, cache_enabled=False)


def wider_than(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    order = list(_PRECISIONS)
    return tuple(order[order.index(dtype) + 1 :])


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":  # by default, torch says yes to slow emulation too
        with torch.cuda.device(device):
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return True


def widened(tensor: Tensor) -> Tensor:
    is_quantised = getattr(tensor, "quant_state", None) is not None
    return tensor.float() if tensor.dtype in HALF_DTYPES and not is_quantised else tensor


def modules_named(root: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    modules = dict(root.named_modules()) if names else {}
    return [modules[name] for name in names if name in modules]


def half_modules(root: nn.Module, prefix: str = "") -> Iterator[str]:
    """The outermost submodules all of whose weights are plain 16-bit tensors."""
    for name, child in root.named_children():
        weights = [param for param in child.parameters() if not nn.parameter.is_lazy(param)]
        if weights and all(type(param) is nn.Parameter and param.dtype in HALF_DTYPES for param in weights):
            yield prefix + name
        else:
            yield from half_modules(child, f"{prefix}{name}.")


def widen_layers(patches: Patches, root: nn.Module, setting: PrecisionSetting, device: torch.device) -> None:
    """Its layers and modules compute in float32. Their results stay float32, since they may not fit anything less."""
    layers = modules_named(root, setting.layers)
    for module in modules_named(root, setting.modules):
        # A method such as encode() is no call of the module, and hands its 16-bit argument to the layers inside.
        layers += [module, *(layer for layer in module.modules() if torch_internals.parameters_of(layer))]
    for layer in dict.fromkeys(layers):
        patches.enter_context(in_float32(layer, device.type))


def widen_for_a_replay(patches: Patches, root: nn.Module, setting: PrecisionSetting, device: torch.device) -> None:
    """Until ``patches`` close. The stand-ins of the modules' parameters are the caller's."""
    widen_layers(patches, root, setting, device)
    for module in modules_named(root, setting.modules):
        patches.enter_context(wide_buffers(module))


def widen_weights(modules: Sequence[nn.Module], optimizers: Iterable[Optimizer]) -> bool:
    """For good, with their optimizer state. Returns whether a trainable weight was among them."""
    halves: set[Tensor] = set()
    if not modules:
        return False
    with torch.inference_mode(False):
        for module in modules:
            halves.update(param for param in module.parameters() if param.dtype in HALF_DTYPES)
            for own in map(vars, module.modules()):
                # Tensors that a step carried over, such as a hidden state, are in no module's tables.
                own.update({key: value.float() for key, value in own.items() if _is_half(value)})
            module.float()
        for optimizer in (member for outer in optimizers for member in with_inner_optimizers(outer)):
            for key, state in optimizer.state.items():
                if isinstance(state, dict) and not (isinstance(key, Tensor) and key.dtype in HALF_DTYPES):
                    state.update({name: value.float() for name, value in state.items() if _is_half(value)})
    return any(param.requires_grad for param in halves)


def _is_half(value: object) -> bool:
    return type(value) is Tensor and value.dtype in HALF_DTYPES


@contextlib.contextmanager
def in_float32(module: nn.Module, device_type: str) -> Iterator[None]:
    """Calls of the module get float32 arguments, and no autocast."""
    # A lazy module changes its class in its first call.
    classes = filter(None, (type(module), getattr(module, "cls_to_become", None)))
    with contextlib.ExitStack() as stack:
        stack.enter_context(shared(id(module), _registered(module, device_type)))
        for cls in classes:
            stack.enter_context(shared(id(cls), _patched_class(cls)))
        yield


@contextlib.contextmanager
def _registered(module: nn.Module, device_type: str) -> Iterator[None]:
    _DEVICE_TYPES[id(module)] = device_type
    try:
        yield
    finally:
        del _DEVICE_TYPES[id(module)]


@contextlib.contextmanager
def _patched_class(cls: type) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name in torch_internals.CALL_METHODS:
            own = vars(cls).get(name)
            setattr(cls, name, _widening_method(cls, name, own))
            undo.callback(functools.partial(setattr, cls, name, own) if own else functools.partial(delattr, cls, name))
        yield


def _widening_method(cls: Any, name: str, own: Callable[..., Any] | None) -> Callable[..., Any]:
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        # An inherited method is looked up each time, since torch.fx replaces it while it traces.
        call = getattr(super(cls, module), name) if own is None else functools.partial(own, module)
        if id(module) not in _DEVICE_TYPES or torch_internals.is_exporting():
            return call(*args, **kwargs)
        with torch.autocast(_DEVICE_TYPES[id(module)], enabled=False):
            return call(*map(_widened_argument, args), **{key: _widened_argument(arg) for key, arg in kwargs.items()})

    return method


def _widened_argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return widened(value)
    return apply_to_collection(value, Tensor, widened) if type(value) in (tuple, list, dict) else value


def wide_buffers(module: nn.Module) -> contextlib.AbstractContextManager[dict[Tensor, Tensor]]:
    """Bind float32 copies in place of the module's 16-bit buffers."""
    return _stand_ins([torch_internals.buffers_of(layer) for layer in module.modules()], widened)


def stand_in_parameters(
    module: nn.Module, convert: Callable[[Tensor], Tensor]
) -> contextlib.AbstractContextManager[dict[Tensor, Tensor]]:
    """Bind new parameters in place of the module's, and give each one's stand-in. They have no hooks."""
    tables = [torch_internals.parameters_of(layer) for layer in module.modules()]

    def stand_in(parameter: Tensor) -> Tensor:
        if not parameter.requires_grad and real_values(parameter) is None:  # it is quantised
            return parameter
        return nn.Parameter(convert(parameter.detach()), parameter.requires_grad)

    return _stand_ins(tables, stand_in)


@contextlib.contextmanager
def _stand_ins(tables: list[dict[str, Any]], make: Callable[[Tensor], Tensor]) -> Iterator[dict[Tensor, Tensor]]:
    slots = [(table, key, tensor) for table in tables for key, tensor in table.items() if tensor is not None]
    copies: dict[Tensor, Tensor] = {}
    try:
        for table, key, tensor in slots:
            if tensor not in copies:
                copies[tensor] = make(tensor)
            table[key] = copies[tensor]
        yield copies
    finally:
        for table, key, tensor in slots:
            table[key] = tensor
