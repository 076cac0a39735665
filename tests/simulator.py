"""An accelerator that is made of host memory and the CPU's kernels, and counts what a real one would be asked.

It stands on torch's PrivateUse1 backend, which a process cannot give back. So only a test run with
``NANWATCH_DEVICE=simulated`` imports it. It knows of launches, waits and bytes, and nothing of time.
"""

import contextlib
import ctypes
import functools
import math
import re
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import _pytree, backend_registration

NAME = "sim"
_BACKEND, _AUTOCAST = "PrivateUse1", "AutocastPrivateUse1"
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TORCH = Path(torch.__file__).parent
_ASSERT = "CUDA error: device-side assert triggered"
_FREE_OF_CHARGE = {"empty", "empty_strided", "_local_scalar_dense"}
_TAKE_INDEX_LISTS = {"index", "index_put_", "_index_put_impl_"}
_NEED_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_CHECK_ON_THE_DEVICE = _TAKE_INDEX_LISTS | {
    *("index_select", "index_add", "index_add_", "gather", "scatter", "scatter_", "scatter_add", "take"),
    *("nll_loss_forward", "binary_cross_entropy", "multinomial", "bernoulli_", "poisson", "_assert_async"),
}
aten = torch.ops.aten


@dataclass
class Card:
    behaves_as: str = "cuda"
    """Or ``"mps"``, which lacks float64 and some operators."""
    capacity: float = math.inf
    asserts_are_fatal: bool = False
    is_dead: bool = False
    launches: int = 0
    waits: int = 0
    transferred: int = 0
    allocated: int = 0
    peak: int = 0

    def start_counting(self):
        self.launches, self.waits, self.transferred, self.peak = 0, 0, 0, self.allocated

    def as_new(self, behaves_as):
        self.behaves_as, self.capacity, self.asserts_are_fatal, self.is_dead = behaves_as, math.inf, False, False

    def release(self, size):
        self.allocated -= size


card = Card()
_generators = [torch.Generator(), torch.Generator()]


class _Runtime(backend_registration._DummyBackendModule):
    """``torch.sim``, for two devices."""

    _initialized = True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        for generator in _generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=NAME):
        return _generators[torch.device(device).index or 0].get_state()

    def set_rng_state(self, state, device=NAME):
        _generators[torch.device(device).index or 0].set_state(state)

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        card.waits += 1


backend_registration._setup_privateuseone_for_python_backend(NAME, _Runtime())
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@contextlib.contextmanager
def unseen():
    """No mode, no autograd and no autocast learns of what is done inside."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
            yield


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def alias_on_host(tensor):
    """A CPU tensor on the same memory."""
    if not _is_here(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), torch.device("cpu"), own.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _adopt(result, index):
    """Hand a new CPU tensor's memory to a device, by changing the label on its DLPack capsule."""
    size = result.untyped_storage().nbytes()
    if card.behaves_as == "mps" and result.dtype in (torch.float64, torch.complex128):
        raise TypeError("the MPS framework doesn't support float64")
    if card.allocated + size > card.capacity:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes")
    everything = result.as_strided([size // result.element_size()], [1], 0) if size else result.new_empty(1)[:0]
    capsule, extension_device = torch._C._to_dlpack(everything), 12
    (ctypes.c_int32 * 2).from_address(_address_in(capsule, b"dltensor") + 8)[:] = extension_device, index
    geometry = result.shape, result.stride(), result.storage_offset()
    adopted = aten.as_strided.default.redispatch(_ON_CPU, torch._C._from_dlpack(capsule), *geometry)
    card.allocated += size
    card.peak = max(card.peak, card.allocated)
    weakref.finalize(adopted.untyped_storage(), card.release, size).atexit = False
    return adopted


def _move_into(tensor, values):
    new = _adopt(values, tensor.device.index)
    geometry = new.storage_offset(), new.shape, new.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_ON_CPU, tensor, new.untyped_storage(), *geometry)


@functools.cache
def _declarations():
    text = (_TORCH.parent / "torchgen/packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


@functools.cache
def _exists_on_mps(name):
    entry = _declarations().get(name)
    if entry and (delegate := re.search(r"structured_delegate: (\S+)", entry)):
        return _exists_on_mps(delegate[1])
    return entry is None or bool(re.search(r"\bMPS\b|Composite|ufunc", entry))


def _device_of(name, tensors, indices, kwargs):
    """As on CUDA, a number or an index may be on the host, and nothing else."""
    joins = name in ("cat", "stack") or name.startswith("_amp")
    exempt = {id(each) for each in tensors if each.is_cpu and not each.dim() and not joins} | set(map(id, indices))
    devices = {each.device for each in tensors if id(each) not in exempt}
    if len(devices) > 1 and not name.startswith(("_foreach", "_ctc_loss")):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(map(str, devices))}")
    return next((each.index or 0 for each in (*devices, kwargs.get("device")) if each and each.type == NAME), 0)


@contextlib.contextmanager
def _drawing_from(generator):
    kept = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(kept)


def _compute(operator, name, index, args, kwargs):
    # Python is handed a wrapped number as a number, which only another overload takes.
    declared = zip(args, operator._schema.arguments, strict=False)
    has_number = any(isinstance(each, int | float) and it.type == torch.TensorType.get() for each, it in declared)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    try:
        with _drawing_from(_generators[index]) if is_random else contextlib.nullcontext():
            return (operator.overloadpacket if has_number else operator)(*args, **kwargs)
    except (IndexError, RuntimeError):
        if not card.asserts_are_fatal or name not in _CHECK_ON_THE_DEVICE:
            raise
    card.is_dead = True
    raise torch.AcceleratorError(_ASSERT)


def _launch(operator, *args, **kwargs):
    name = operator.overloadpacket.__name__
    if card.is_dead:
        raise torch.AcceleratorError(_ASSERT)
    if card.behaves_as == "mps" and not _exists_on_mps(operator.name().removeprefix("aten::")):
        raise NotImplementedError(f"The operator '{operator.name()}' is not currently implemented for the MPS device.")
    with unseen():
        leaves, structure = _pytree.tree_flatten((args, kwargs))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        indices = [each for each in args[1] if each is not None] if name in _TAKE_INDEX_LISTS else []
        index = _device_of(name, tensors, [each for each in indices if each.is_cpu], kwargs)
        card.launches += name not in _FREE_OF_CHARGE
        card.waits += name in _NEED_THE_HOST or any(each.is_cpu or each.dtype == torch.bool for each in indices)
        aliases = {id(each): alias_on_host(each) for each in tensors}
        on_host = [torch.device("cpu") if isinstance(it, torch.device) else aliases.get(id(it), it) for it in leaves]
        result = _compute(operator, name, index, *_pytree.tree_unflatten(on_host, structure))
        for tensor in filter(_is_here, tensors):
            if aliases[id(tensor)].shape != tensor.shape:  # an ``out`` has grown
                _move_into(tensor, aliases[id(tensor)].clone())
        if name.startswith("_foreach") and result is not None:
            pairs = zip(result, next(each for each in args if isinstance(each, list)), strict=True)
            return [_adopt(new, old.device.index) if _is_here(old) else new for new, old in pairs]
        given = {id(aliases[id(each)]): each for each in tensors}
        return _pytree.tree_map_only(Tensor, lambda it: given[id(it)] if id(it) in given else _adopt(it, index), result)


def _copy(source, target, non_blocking=False):
    if card.is_dead:
        raise torch.AcceleratorError(_ASSERT)
    crosses = source.is_cpu or target.is_cpu
    card.launches += 1
    card.waits += crosses and not non_blocking
    card.transferred += target.nbytes if crosses else 0
    with unseen():
        alias_on_host(target).copy_(alias_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    if list(size) != list(tensor.shape):
        with unseen():
            _move_into(tensor, alias_on_host(tensor).clone().resize_(size, memory_format=memory_format))
    return tensor


def _count_nonzero(tensor, dim):
    """CUDA's, with its temporary of 8 bytes an element."""
    return tensor.ne(0).long().sum(dim or None)


def _foreach_norm(tensors, order=2, dtype=None):
    """One launch where CUDA has a fused kernel."""
    is_uniform = len({(each.device, each.dtype) for each in tensors}) == 1 and tensors[0].is_floating_point()
    if card.behaves_as == "cuda" and is_uniform and order in (1, 2, math.inf):
        return _launch(aten._foreach_norm.Scalar, tensors, order, dtype)
    widened = (each.double() if dtype == torch.float64 else each for each in tensors)
    return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in widened]


def _autocast(policy, operator, *args, **kwargs):
    def is_cast(value):
        return _is_here(value) and value.is_floating_point() and value.dtype != torch.float64

    excluded = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, _AUTOCAST))
    with torch._C._ExcludeDispatchKeyGuard(excluded), torch._C.DisableTorchFunction():
        has_float32 = any(is_cast(each) and each.dtype == torch.float32 for each in _pytree.tree_leaves(args))
        is_wide = policy.startswith("FP32") or policy == "PROMOTE" and has_float32
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype(NAME)
        args, kwargs = _pytree.tree_map(lambda each: each.to(dtype) if is_cast(each) else each, (args, kwargs))
        return operator(*args, **kwargs)


def _register_kernels(library):
    own = {
        "_copy_from": _copy,
        "resize_": _resize,
        "count_nonzero.dim_IntList": _count_nonzero,
        "_foreach_norm.Scalar": _foreach_norm,
    }
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        is_basic = has_kernel(qualified, "CPU") or base.startswith("_foreach")
        is_basic = is_basic or base in ("convolution", "convolution_backward")
        if namespace == "aten" and name in own:
            library.impl(name, own[name], _BACKEND)
        elif namespace == "aten" and is_basic and not has_kernel(qualified, "CompositeImplicitAutograd"):
            operator = getattr(getattr(aten, base), overload or "default")
            reads_nothing = operator.is_view or base in ("set_", "is_set_to")
            kernel = (operator.redispatch, _ON_CPU) if reads_nothing else (_launch, operator)
            library.impl(name, functools.partial(*kernel), _BACKEND)


def _register_autocast(library):
    """CUDA's lists, from the header that every wheel ships."""
    header = (_TORCH / "include/ATen/autocast_mode.h").read_text()
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        macro = header.partition(f"#define AT_FORALL_{policy}(_)")[2].partition("\n\n")[0]
        for base, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            operator = getattr(getattr(aten, base), overload or "default")
            library.impl(operator, functools.partial(_autocast, policy, operator), _AUTOCAST)


_libraries = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
_register_kernels(_libraries[0])
_register_autocast(_libraries[0])
_libraries[1].fallback(torch.library.fallthrough_kernel, _AUTOCAST)
__name__ = "torch._simulator"  # a diagnosis is to look past these frames, as it does past torch's
