"""Every private name of torch that this package touches."""

import contextlib
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))  # the attributes that are torch's, and not the user's
CALL_OVERRIDE = "_compiled_call_impl"  # Module.__call__ calls this in place of plain_call, unless it is None
CALL_METHODS = ("__call__", "_call_impl")  # torch.compile(module) captures the first, and module.compile() the second
TRACES_DATA_DESCRIPTORS = torch.__version__ >= "2.9"  # older dynamo may take one for the attribute's value
_FLAGS = torch.tensor([0.0, 1.0], dtype=torch.float32, device="cpu").unbind()
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
concatenated: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors  # a view of a single tensor
foreach_norm: Callable[[list[Tensor], float, torch.dtype | None], Any] = torch._foreach_norm
no_function_modes = torch._C.DisableTorchFunction
innermost_function_mode = torch.overrides._get_current_function_mode
plain_call = operator.attrgetter("_call_impl")  # a module's forward, with its hooks
scale_on_device = operator.attrgetter("_scale")  # GradScaler.get_scale() would wait for the device
file_writer_of = operator.methodcaller("_get_file_writer")  # of a SummaryWriter

# Operators and modes


_SETS_PROFILE_CHEAPLY = sys.version_info < (3, 12)
"""Later, each change of the profile function has all code instrumented again."""


class DispatchMode(TorchDispatchMode):
    """Override ``operate``. It is given plain tensors, and a higher-order operator as one kernel."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            func = _AsKernel(func)
        elif any(map(_unwraps_itself, types)):
            return NotImplemented  # the operators on what is inside come back here
        profile = sys.getprofile()
        if not _SETS_PROFILE_CHEAPLY or not isinstance(profile, MethodType) or func.namespace != "aten":
            return self.operate(func, args, kwargs or {})
        sys.setprofile(None)  # a replay's, which triples the cost of Python. None of the step's own runs in here.
        try:
            return self.operate(func, args, kwargs or {})
        finally:
            sys.setprofile(profile)

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _AsKernel:
    """``flex_attention`` or ``cond``, with the attributes of an operator that writes to nothing."""

    namespace, is_view, tags = "higher_order", False, ()

    def __init__(self, op: Any) -> None:
        self._op = op
        self.overloadpacket = types.SimpleNamespace(__name__=op.name())
        self._schema = types.SimpleNamespace(name=op.name(), arguments=[], is_mutable=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Torch refuses to run some of them under any mode, and the one below would only hand it on.
        with _disable_current_modes():
            return self._op(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _unwraps_itself(cls: type) -> bool:
    """A sharded tensor, the result of a collective, or another library's wrapper, such as a quantised weight."""
    return cls.__name__ in ("DTensor", "AsyncCollectiveTensor") or cls.__module__.partition(".")[0] != "torch"


def flatten(tree: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The leaves of an operator's arguments, and a function that puts other leaves in their place."""
    leaves, spec = _pytree.tree_flatten(tree)
    return leaves, lambda others: _pytree.tree_unflatten(others, spec)


def kernel_name(func: Any) -> str:
    """``"add"`` for ``aten.add_.Tensor``, ``"softmax"`` for ``aten._softmax.default``."""
    return str(func.overloadpacket.__name__).strip("_")


def writes_values(func: Any) -> bool:
    return not func.is_view and not kernel_name(func).startswith(("empty", "new_empty", "resize"))


def named_arguments(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | {argument.name: value for argument, value in zip(schema, args, strict=False)} | kwargs


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    names = _written_names(func)
    if names == _RUNNING_STATISTICS and not named_arguments(func, args, kwargs).get("training", True):
        return
    for name in names:
        yield from filter(torch.is_tensor, leaves(named_arguments(func, args, kwargs).get(name)))


_RUNNING_STATISTICS = "running_mean", "running_var"


@functools.lru_cache(maxsize=4096)
def _written_names(func: Any) -> Collection[str]:
    schema = func._schema
    if schema.is_mutable:
        return [item.name for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name:
        return _RUNNING_STATISTICS  # these schemas do not declare that they change
    return ["dropout_state"] if schema.name == "aten::_cudnn_rnn" else []


def is_collective(func: Any) -> bool:
    is_c10d = func.namespace in ("c10d", "_c10d_functional", "_c10d_functional_autograd")
    return is_c10d and not func._schema.name.endswith(("wait_tensor", "_wrap_tensor_autograd"))


def is_composite(func: Any) -> bool:
    """Whether the operator is written in terms of others. Only inference mode lets one reach a dispatch mode."""
    return func.namespace == "aten" and bool(torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE))


def run_composite(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition. ``func.decompose`` prefers a Python one, whose arithmetic can differ."""
    return func._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def override_kernels(kernels: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Send each operator to its kernel, below autograd, autocast and all modes. That gets the backend's own first."""
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def call(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with no_function_modes():
            return kernels[op](functools.partial(op.redispatch, keys & below), *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in kernels:
            library.impl(op, torch.compiler.disable(functools.partial(call, op)), "BackendSelect", with_keyset=True)
        yield


def no_modes() -> contextlib.AbstractContextManager[Any]:
    """Also hides our operators from selective checkpointing, whose dispatch mode counts them."""
    return _no_modes() if torch._C._len_torch_dispatch_stack() else no_function_modes()


@contextlib.contextmanager
def _no_modes() -> Iterator[None]:
    with _disable_current_modes(), no_function_modes():
        yield


def without_function_mode(mode: Any) -> contextlib.AbstractContextManager[Any]:
    """Leave ``mode`` for a while, if it is the innermost."""
    return torch.overrides._pop_mode_temporarily() if innermost_function_mode() is mode else contextlib.nullcontext()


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


# Autograd, compilation and transforms


def newest_node_number() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return int(torch.autograd._get_sequence_nr()) - 1


def running_node() -> tuple[int, str] | None:
    """The sequence number and name of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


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


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """``set_stance`` takes effect when it is made, not when it is entered."""
    with torch.compiler.set_stance("force_eager"):
        yield


def saved_target(node: Any) -> Tensor | None:
    """That of a loss's node, unless it went through a hook: to read it would have a checkpoint computed again."""
    if hasattr(saved := node._raw_saved_target, "unpack_hook"):
        return node._saved_target if saved.unpack_hook is None else None
    try:  # an older torch tells of a hook only by refusing a second one
        saved.register_hooks(Tensor.detach, Tensor.detach)
    except RuntimeError:
        return None
    return node._saved_target


def is_compiled(module: nn.Module) -> bool:
    """Whether the module, its ``forward`` or a function that it keeps has been through ``torch.compile``."""
    if vars(module).get(CALL_OVERRIDE) is not None or "_orig_mod" in module._modules:
        return True
    functions = [inspect.getattr_static(type(module), "forward"), *filter(callable, vars(module).values())]
    return any(hasattr(f, "_torchdynamo_orig_callable") and not hasattr(f, "_torchdynamo_disable") for f in functions)


def in_fake_mode() -> bool:
    """As when DTensor works out shapes with tensors that have no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_exporting() -> bool:
    """Whether ``torch.jit.trace`` or ``torch.export`` would write our operators into the user's program."""
    return torch.jit.is_tracing() or hasattr(torch.compiler, "is_exporting") and torch.compiler.is_exporting()


def is_transforming() -> bool:
    """Whether tensors now stand for others: under ``vmap``, ``grad`` and their relatives, or in any tracing."""
    has_proxies = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return has_proxies or torch._C._functorch.peek_interpreter_stack() is not None or is_exporting() or in_fake_mode()


def is_fake_or_wrapped(tensor: Tensor) -> bool:
    """Whether the tensor is fake, or is a transform's wrapper, as are the gradients of ``is_grads_batched=True``."""
    functorch = torch._C._functorch
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return is_fake or functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


# Tensors


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. It misses those through ``.data``, and inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Collection[Tensor]) -> list[int]:
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:  # some were made in inference mode
        return list(map(version, tensors))


def stored_values(tensor: Tensor) -> Tensor:
    """The values that a sparse tensor stores, without coalescing it."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def summed_over_ranks(tensor: Any) -> Tensor:
    """A DTensor of which each rank holds a summand, as tensor parallelism leaves some gradients, added up."""
    return tensor.full_tensor() if any(place.is_partial() for place in getattr(tensor, "placements", ())) else tensor


def shard_count(tensor: Any) -> int:
    placements = enumerate(getattr(tensor, "placements", ()))
    return math.prod(tensor.device_mesh.size(axis) for axis, place in placements if not place.is_replicate())


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it has no memory of its own, and stands for the tensors inside it, as a quantised weight does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested


def parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors in whose memory this rank keeps ``tensor``: itself, its shard, or its codes and scales."""
    if type(tensor) is Tensor or not is_wrapper(tensor := local(tensor)):
        return [tensor]
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # what is inside may still be in flight
        return parts_of(tensor.trigger_wait())  # type: ignore[attr-defined]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    return [part for name in names if isinstance(inner := getattr(tensor, name), Tensor) for part in parts_of(inner)]


def is_overwritten(tensor: Tensor) -> bool:
    """Whether it is an output of a CUDA graph that has run again since. Reading it would raise."""
    try:
        tensor.data_ptr()
    except RuntimeError as error:
        return "CUDAGraphs" in str(error)
    return False


# Modules, optimizers and GradScaler


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's own parameters. TorchScript's is in C++, and a copy does for in-place writes."""
    return module._parameters if isinstance(module._parameters, dict) else dict(module._parameters.items())


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers if isinstance(module._buffers, dict) else dict(module._buffers.items())


def forward_hooks_of(module: nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def is_norm_layer(module: nn.Module) -> bool:
    """Whether it is a batch or instance norm, whose buffers are running statistics."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def takes_step_hooks(optimizer: Any) -> bool:
    """False for wrappers that derive from ``Optimizer`` without calling its constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def step_pre_hooks(optimizer: Any) -> list[Any]:
    return list(getattr(optimizer, "_optimizer_step_pre_hooks", {}).values())


def overflow_flags(scaler: Any, optimizer: Any) -> list[Tensor]:
    """What ``unscale_`` found in this optimizer's gradients. There are none while they are still scaled."""
    return list(scaler._per_optimizer_states.get(id(optimizer), {}).get("found_inf_per_device", {}).values())


def set_scaler_overflow(scaler: Any, optimizer: Any, *, overflow: bool) -> None:
    """Its flags have been read with everything else, so that it need not wait for the device a second time."""
    if type(scaler) is torch.amp.GradScaler and not getattr(optimizer, "_step_supports_amp_scaling", False):
        # The scaler uploads it without waiting, and MPS may read it after it has been freed. A CPU's writes to it.
        flag = _FLAGS[overflow].clone() if scaler._scale.is_cpu else _FLAGS[overflow]  # type: ignore[union-attr]
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {flag.device: flag}


def forget_scaler_step(scaler: Any) -> None:
    """End a step without ``update()``, which would change the scale or count toward its growth."""
    scaler._per_optimizer_states.clear()
