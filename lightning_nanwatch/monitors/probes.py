"""Read activations and their gradients, for one batch at a time. Nothing is put on a module or on a tensor."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.monitors.interception import intercepting
from lightning_nanwatch.monitors.pooling import Attempt
from lightning_nanwatch.numerics.reading import Reading, take_reading
from lightning_nanwatch.numerics.spans import real_values

_NOT_ACTIVATIONS = ('["past_key_values"]',)


def observable_modules(root: nn.Module) -> list[str]:
    skipped = Metric, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict, torch.jit.ScriptModule
    return [name for name, module in root.named_modules() if name and not isinstance(module, skipped)]


def compiled_modules(root: nn.Module, *, whole: bool) -> set[int]:
    """The ids of the modules that run inside compiled code, whose calls cannot be seen."""
    if whole:
        return set(map(id, root.modules()))
    return {id(inner) for module in root.modules() if torch_internals.is_compiled(module) for inner in module.modules()}


class Probes:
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
        found = ((index, self._modules.get(name)) for index, name in enumerate(self._names))
        self._indices = {id(each): index for index, each in found if each is not None and id(each) not in skipped}
        if self._indices:
            patches.callback(self._remove_hooks)
            patches.enter_context(intercepting(lambda module: id(module) in self._indices, self._call))

    def _call(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        if not torch_internals.is_transforming():
            with torch_internals.unobserved():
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
            with torch_internals.unobserved():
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
    values = None if torch_internals.is_stand_in(tensor) else real_values(tensor)
    return values if values is not None and values.numel() else None
