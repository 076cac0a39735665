"""Read activations, their gradients and attention logits, for one batch. Nothing is put on a module or on a tensor."""

import functools
import inspect
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.source_location import Locator
from lightning_nanwatch.monitors.readings import Attempt
from lightning_nanwatch.numerics.layer_statistics import Reading, take_reading
from lightning_nanwatch.numerics.value_range import real_values

_NOT_ACTIVATIONS = ('["past_key_values"]',)
_MOST_LOGITS = 2**22
"""Where logits have to be computed again, only as many samples and queries are taken as give about this many."""
_MOST_PIECES, _LEAST_PIECE = 8, 2**16
_SOFTMAXES = (F.softmax, torch.softmax, Tensor.softmax)
_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_WATCHED = frozenset({*_SOFTMAXES, F.scaled_dot_product_attention, F.multi_head_attention_forward})


def observable_modules(root: nn.Module) -> list[str]:
    skipped = Metric, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule
    return [name for name, module in root.named_modules() if name and not isinstance(module, skipped)]


def compiled_modules(root: nn.Module, *, whole: bool) -> set[int]:
    """The ids of the modules that run inside compiled code, whose calls cannot be seen."""
    if whole:
        return set(map(id, root.modules()))
    return {id(inner) for module in root.modules() if torch_internals.is_compiled(module) for inner in module.modules()}


class LayerProbes:
    """Reads the output of each layer, and its gradient."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        names: Sequence[str],
        attempt: Callable[[str], Attempt],
        is_unusual: Callable[[str, int], bool],
    ) -> None:
        """Both functions are given the kind of reading, ``"activations"`` or ``"gradients"``, and one a layer."""
        self.activations: list[tuple[int, Reading]] = []
        self.gradients: list[tuple[int, Reading]] = []
        self.order: dict[int, None] = {}
        """The layers' indices, in the order in which they first finished."""
        self._modules, self._names, self._is_unusual = modules, names, is_unusual
        self._attempt_output, self._attempt_gradient = attempt("activations"), attempt("gradients")
        self._indices: dict[int, int] = {}
        self._handles: list[RemovableHandle] = []
        self._with_gradients: Collection[str] | None = None
        self._last: tuple[weakref.ref[Tensor], int, Reading, list[int]] | None = None

    def attach(self, patches: Patches, skipped: set[int], with_gradients: Collection[str] | None) -> None:
        """Gradients are read for the modules named in ``with_gradients``, or for all."""
        self._with_gradients = with_gradients
        indices = {id(self._modules[name]): index for index, name in enumerate(self._names) if name in self._modules}
        self._indices = {key: index for key, index in indices.items() if key not in skipped}
        if self._indices:
            patches.callback(self._remove_hooks)
            patches.enter_context(intercepting(lambda module: id(module) in self._indices, self._call))

    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if not torch_internals.is_transforming():
            with torch_internals.no_modes():
                self._attempt_output(self._read_output, self._indices[id(module)], output)
        return output

    def _read_output(self, index: int, output: Any) -> None:
        recomputed = torch_internals.running_node() is not None
        tensors = [("", output)] if isinstance(output, Tensor) else tensors_in(output)
        for path, tensor in tensors:
            if path.startswith(_NOT_ACTIVATIONS) or isinstance(tensor, nn.Parameter):
                continue
            version = torch_internals.version(tensor)
            last = self._last
            if last and last[0]() is tensor and last[1] == version and not tensor.is_inference():
                reading = last[2]  # a container returns what its last layer did
                layers = last[3]
            elif (values := _readable(tensor)) is not None:
                reading, layers = take_reading(values, thorough=self._is_unusual("activations", index)), []
                self._last = weakref.ref(tensor), version, reading, layers
            else:
                continue
            if self._with_gradients is None or self._names[index] in self._with_gradients:
                if not layers and tensor.grad_fn is not None:
                    # On the graph, since a hook on a tensor that the module keeps makes torch.save warn.
                    hook = functools.partial(self._on_gradients, layers, tensor.output_nr)
                    self._handles.append(tensor.grad_fn.register_prehook(hook))
                layers.append(index)
            if not recomputed:
                self.order.setdefault(index)
                self.activations.append((index, reading))

    def _on_gradients(self, layers: list[int], position: int, gradients: Sequence[Tensor | None]) -> None:
        if not torch.compiler.is_compiling() and not torch_internals.is_transforming():
            with torch_internals.no_modes():
                self._attempt_gradient(self._read_gradient, layers, gradients[position])

    def _read_gradient(self, layers: list[int], gradient: Tensor | None) -> None:
        if gradient is not None and (values := _readable(gradient)) is not None:
            reading = take_reading(values, thorough=self._is_unusual("gradients", layers[0]))
            self.gradients += [(index, reading) for index in layers]

    def _remove_hooks(self) -> None:
        """A tensor that the module keeps holds its graph, and so would hold the hooks."""
        while self._handles:
            self._handles.pop().remove()


def _readable(tensor: Tensor) -> Tensor | None:
    values = None if torch_internals.is_fake_or_wrapped(tensor) else real_values(tensor)
    return values if values is not None and values.numel() else None


def can_observe(modules: Iterable[nn.Module]) -> bool:
    """A function mode would take attention that is in eval mode off its fused path, and so change its bits."""
    return not any(isinstance(module, nn.MultiheadAttention) and not module.training for module in modules)


def _may_be_fused(module: nn.Module) -> bool:
    return isinstance(module, _FUSABLE) and not module.training


class AttentionLogits(TorchFunctionMode):
    """Reads attention logits, which are no module's output."""

    def __init__(self, root: nn.Module, names: Sequence[str], attempt: Attempt) -> None:
        super().__init__()
        self.readings: list[tuple[int, Reading]] = []
        """With the index in ``names`` of the module that attended."""
        self._root, self._attempt = root, attempt
        self._indices = {name: index for index, name in enumerate(names)}
        self._locator: Locator | None = None

    def attach(self, patches: Patches) -> None:
        patches.enter_context(self)
        # ``can_observe`` cannot know of a module that the step itself copies, or puts in eval mode.
        patches.enter_context(intercepting(_may_be_fused, self._call_unobserved))

    def _call_unobserved(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with torch_internals.without_function_mode(self):
            return call(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not torch.compiler.is_compiling() and func in _WATCHED and not torch_internals.is_transforming():
            with torch_internals.no_modes():
                self._attempt(self._read, func, args, kwargs)
        return result

    def _read(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        first = args[0] if args else kwargs.get("query", kwargs.get("input"))
        if type(first) is not Tensor or first.is_nested or first.is_meta or not first.numel():
            return
        self._locator = self._locator or Locator(self._root)
        name = self._locator.here(None, "").module or ""
        if name not in self._indices:
            return
        with torch.no_grad(), torch.autocast(first.device.type, enabled=False):
            if func is F.scaled_dot_product_attention:
                logits = _products(first, args[1] if len(args) > 1 else kwargs["key"], kwargs.get("scale"))
            elif func is F.multi_head_attention_forward:
                logits = _multi_head(**inspect.signature(func).bind(*args, **kwargs).arguments)
            elif first.dim() > 1 and _is_attention(f"{name} {type(self._root.get_submodule(name)).__name__}"):
                logits = iter([first.detach()])
            else:
                return
            # Masks of -1e4 or -1e9 are common here, and only the positive side can overflow a softmax.
            self.readings += [(self._indices[name], take_reading(piece, is_signed=False)) for piece in logits]


def _is_attention(names: str) -> bool:
    """Whether a module's name or class says that it attends.

    >>> [_is_attention(name) for name in ("self_attn", "CrossAtt", "att2", "FlattenHead", "attribute_classifier")]
    [True, True, True, False, False]
    """
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", names).lower()
    return bool(re.search(r"attenti|attend|attn|(?<![a-z])att(en)?(?![a-z])", words))


def _products(query: Tensor, key: Tensor, scale: float | None) -> Iterator[Tensor]:
    """In pieces, since fused attention never has all its logits in memory."""
    count = query.numel() // query.shape[-1] * key.shape[-2]
    query = query[..., :: max(math.ceil(count / _MOST_LOGITS), 1), :]
    if query.dim() > 3 and key.shape[-3] not in (1, query.shape[-3]):  # grouped queries share their keys
        query = query.unflatten(-3, (key.shape[-3], -1)).flatten(-3, -2)
    pieces = 1 if query.is_cpu else min(math.ceil(count / _LEAST_PIECE), _MOST_PIECES)
    keys, factor = key.float().mT, query.shape[-1] ** -0.5 if scale is None else scale
    for part in query.chunk(max(pieces, 1), -2):
        yield (part.float() @ keys).mul_(factor)


def _multi_head(
    query: Tensor, key: Tensor, num_heads: int, in_proj_weight: Tensor | None, in_proj_bias: Tensor | None, **rest: Any
) -> Iterator[Tensor]:
    weights = [rest["q_proj_weight"], rest["k_proj_weight"]] if in_proj_weight is None else in_proj_weight.chunk(3)
    biases = [None, None] if in_proj_bias is None else in_proj_bias.float().chunk(3)
    rows = max(_MOST_LOGITS // (len(query) * len(key) * num_heads), 1)
    heads = []
    for tokens, weight, bias in zip((query, key), weights, biases, strict=False):
        tokens = tokens[:, :rows] if tokens.dim() == 3 else tokens[:, None]
        heads.append(F.linear(tokens.float(), weight.float(), bias).unflatten(-1, (num_heads, -1)).permute(1, 2, 0, 3))
    return _products(heads[0], heads[1], None)
