"""Every private name of torch that this package touches."""

import contextlib
import functools
import inspect
import math
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has, which are torch's and not the user's."""
_FLAGS = torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu").unbind()
_VERSION = operator.attrgetter("_version")


class DispatchMode(TorchDispatchMode):
    """Override ``operate``. It is given plain tensors, and a higher-order operator as one kernel."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            func = _AsKernel(func)
        elif any(map(_unwraps_itself, types)):
            return NotImplemented  # the operators on what is inside come back here
        return self.operate(func, args, kwargs or {})

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _AsKernel:
    """``flex_attention`` or ``cond``, with the attributes of an operator that writes to nothing."""

    namespace, is_view, tags = "higher_order", False, ()

    def __init__(self, operator: Any) -> None:
        self._operator, name = operator, operator.name()
        self.overloadpacket = types.SimpleNamespace(__name__=name)
        self._schema = types.SimpleNamespace(name=name, arguments=[], is_mutable=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Torch refuses to run some of them under any mode, and the one below would only hand it on.
        with _disable_current_modes():
            return self._operator(*args, **kwargs)


def _unwraps_itself(cls: type) -> bool:
    """A sharded tensor, the result of a collective, or another library's wrapper, such as a quantised weight."""
    return cls.__name__ in ("DTensor", "AsyncCollectiveTensor") or cls.__module__.partition(".")[0] != "torch"


leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of an operator's arguments, and a function that puts other leaves in their place."""
    leaves, spec = _pytree.tree_flatten(tree)
    return leaves, lambda others: _pytree.tree_unflatten(others, spec)


def kernel_name(func: Any) -> str:
    """``"add"`` for ``aten.add_.Tensor``, ``"softmax"`` for ``aten._softmax.default``."""
    return str(func.overloadpacket.__name__).strip("_")


def writes_values(func: Any) -> bool:
    """Neither a view, nor an allocation that leaves its memory as it was."""
    return not func.is_view and not kernel_name(func).startswith(("empty", "new_empty", "resize"))


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operator's arguments by the names in its schema, defaults included."""
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """The tensors that an operator overwrites."""
    names = []
    if func._schema.is_mutable:
        names = [item.name for item in func._schema.arguments if item.alias_info and item.alias_info.is_write]
    elif "batch_norm" in func._schema.name and "backward" not in func._schema.name:
        # These schemas do not declare that the running statistics change.
        names = ["running_mean", "running_var"] if named_arguments(func, args, kwargs).get("training", True) else []
    elif func._schema.name == "aten::_cudnn_rnn":
        names = ["dropout_state"]
    for name in names:
        value = named_arguments(func, args, kwargs).get(name)
        yield from (item for item in (value if isinstance(value, list | tuple) else [value]) if torch.is_tensor(item))


def is_faking() -> bool:
    """Whether DTensor is working out shapes with tensors that have no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_collective(func: Any) -> bool:
    if func.namespace not in ("c10d", "_c10d_functional", "_c10d_functional_autograd"):
        return False
    return not func._schema.name.endswith(("wait_tensor", "_wrap_tensor_autograd"))


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    with _disable_current_modes(), no_function_modes():
        yield


no_function_modes = torch._C.DisableTorchFunction


def summed_over_ranks(tensor: Tensor) -> Tensor:
    """A DTensor of which each rank holds a summand, as tensor parallelism leaves some gradients, added up."""
    partial = any(each.is_partial() for each in getattr(tensor, "placements", ()))
    return tensor.full_tensor() if partial else tensor  # type: ignore[attr-defined]


def is_composite(func: Any) -> bool:
    """Whether the operator is written in terms of others. Only inference mode lets one reach a dispatch mode."""
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return func.namespace == "aten" and bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), composite))


def run_composite(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition. ``func.decompose`` prefers a Python one, whose arithmetic can differ."""
    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch.autograd._get_sequence_nr()) - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. It misses those through ``.data``, and inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a sparse tensor stores, without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters."""
    return _table(module._parameters)


def forward_hooks_of(module: nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own buffers."""
    return _table(module._buffers)


def _table(table: Any) -> dict[str, Any]:
    """TorchScript keeps its tables in C++. A copy does for tensors that are written in place."""
    return table if isinstance(table, dict) else dict(table.items())


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has no memory of its own, and stands for the tensors inside it, as a quantised weight does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors in whose memory this rank keeps ``tensor``: itself, its shard, or its codes and scales."""
    if type(tensor) is Tensor:
        return [tensor]
    tensor = local(tensor)
    if not is_wrapper(tensor):
        return [tensor]
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # what is inside may still be in flight
        return parts_of(tensor.trigger_wait())  # type: ignore[attr-defined]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    inner = [getattr(tensor, name) for name in names]
    return [part for each in inner if isinstance(each, Tensor) for part in parts_of(each)]


def shard_count(tensor: Tensor) -> int:
    """Into how many different parts a DTensor is cut."""
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(axis) for axis, each in placements if not each.is_replicate())  # type: ignore[attr-defined]


def is_compiled(module: nn.Module) -> bool:
    """Whether the module, its ``forward`` or a function that it keeps has been through ``torch.compile``."""
    own = vars(module)
    if own.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules:
        return True
    functions = [inspect.getattr_static(type(module), "forward"), *(each for each in own.values() if callable(each))]
    return any(
        hasattr(each, "_torchdynamo_orig_callable") and not hasattr(each, "_torchdynamo_disable") for each in functions
    )


def file_writer_of(summary_writer: Any) -> Any:
    return summary_writer._get_file_writer()


def scale_on_device(scaler: Any) -> Tensor | None:
    """``get_scale()`` would wait for the device."""
    return scaler._scale


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """What ``unscale_`` found in this optimizer's gradients. There are none while they are still scaled."""
    return list(scaler._per_optimizer_states.get(id(optimizer), {}).get("found_inf_per_device", {}).values())


def tell_scaler(scaler: Any, optimizer: Any, *, overflow: bool) -> None:
    """Its flags have been read with everything else, so that it need not wait for the device a second time."""
    if type(scaler) is torch.amp.GradScaler and not getattr(optimizer, "_step_supports_amp_scaling", False):
        # The scaler uploads it without waiting, and MPS may read it after it has been let go of. A CPU's writes to it.
        flag = _FLAGS[overflow].clone() if scaler._scale.is_cpu else _FLAGS[overflow]  # type: ignore[union-attr]
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {flag.device: flag}


def takes_step_hooks(optimizer: Any) -> bool:
    """False for wrappers that derive from ``Optimizer`` without calling its constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def step_pre_hooks(optimizer: Any) -> list[Any]:
    return list(optimizer._optimizer_step_pre_hooks.values()) if takes_step_hooks(optimizer) else []


def forget_scaler_step(scaler: Any) -> None:
    """End a step without ``update()``, which would change the scale or count toward its growth."""
    scaler._per_optimizer_states.clear()


def foreach_norm(tensors: list[Tensor], order: float, dtype: torch.dtype | None) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


concatenated: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors
"""All elements in one vector, in one call. It is a view if there is only one tensor."""

CALL_OVERRIDE = "_compiled_call_impl"
"""``Module.__call__`` calls this attribute in place of ``plain_call``, unless it is ``None``."""

TRACES_DATA_DESCRIPTORS = torch.__version__ >= "2.9"
"""An older dynamo may take a descriptor that has ``__set__`` for the attribute's value."""

CALL_METHODS = ("__call__", "_call_impl")
"""``torch.compile(module)`` keeps the first as it was then, and ``module.compile()`` the second."""


def plain_call(module: nn.Module) -> Callable[..., Any]:
    """The module's ``forward`` with its hooks."""
    return module._call_impl


def never_compiled(function: Callable[..., Any]) -> Any:
    """Dynamo may inline the function, but makes no graph for it alone. Unlike ``disable``, it costs nothing."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


@never_compiled
def in_compiled_code() -> bool:
    """Also between two graphs of a compiled function, where dynamo would compile whatever is called."""
    if torch.compiler.is_compiling():
        return True
    callback = torch._C._dynamo.eval_frame.set_eval_frame(None)
    torch._C._dynamo.eval_frame.set_eval_frame(callback)
    return callback is not None


def is_recording() -> bool:
    """Whether ``torch.jit.trace`` or ``torch.export`` would write our operators into the user's program."""
    return torch.jit.is_tracing() or hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def is_transforming() -> bool:
    """Whether tensors now stand for others: under ``vmap``, ``grad`` and their relatives, or in any tracing."""
    return (
        torch._C._functorch.peek_interpreter_stack() is not None
        or is_recording()
        or is_faking()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def is_stand_in(tensor: Tensor) -> bool:
    """Whether the tensor is fake, or is a transform's wrapper, as are the gradients of ``is_grads_batched=True``."""
    functorch = torch._C._functorch
    return (
        isinstance(tensor, torch._subclasses.FakeTensor)
        or functorch.is_functorch_wrapped_tensor(tensor)
        or functorch.is_legacy_batchedtensor(tensor)
    )


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """``no_modes``, for less where there is no dispatch mode. Selective checkpointing has one that counts operators."""
    return no_modes() if torch._C._len_torch_dispatch_stack() else no_function_modes()


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()


def without_function_mode(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Leave ``mode`` for a while, if it is the innermost."""
    innermost = innermost_function_mode() is mode
    return torch.overrides._pop_mode_temporarily() if innermost else contextlib.nullcontext()


@contextlib.contextmanager
def dispatch_flags_kept() -> Iterator[None]:
    """Modes are per thread, but these flags are not, and modes that end out of order in two threads leave them set."""
    module = torch.utils._python_dispatch
    flags = {name: value for name, value in vars(module).items() if name.startswith("_is_in_") and value is False}
    try:
        yield
    finally:
        vars(module).update(flags)
        if "_is_in_any_mode_without_ignore_compile_internals" in flags:
            module.set_is_in_mode_without_ignore_compile_internals(False)


def versions(tensors: Collection[Tensor]) -> list[int]:
    try:
        return list(map(_VERSION, tensors))
    except RuntimeError:  # some were made in inference mode
        return list(map(version, tensors))


def is_norm_layer(module: nn.Module) -> bool:
    """Whether it is a batch or instance norm, whose buffers are running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


@contextlib.contextmanager
def before_the_backend(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Each operator goes to its kernel, below autograd, autocast and all modes. That gets the backend's own first."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def call(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            return kernels[op](functools.partial(op.redispatch, keys & below), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in kernels:
            library.impl(op, torch.compiler.disable(functools.partial(call, op)), "BackendSelect", with_keyset=True)
        yield


def is_overwritten(tensor: Tensor) -> bool:
    """Whether it is an output of a CUDA graph that has run again since. Reading it would raise."""
    try:
        tensor.data_ptr()
    except RuntimeError as error:
        return "CUDAGraphs" in str(error)
    return False
