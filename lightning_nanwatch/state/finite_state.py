"""The one test of whether a state is fit to keep: for snapshots, ``ModelCheckpoint``'s files and ``last-good.ckpt``.

A NaN counts wherever there was none at the start, except in a buffer that no step reads. An infinity counts in a
trainable weight and in a norm's running statistics. Elsewhere it is often meant: in a mask, an observer, a running
minimum.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import filterfalse, starmap
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.source_location import is_installed
from lightning_nanwatch.numerics import norms
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.state.training_state import Inventory, WeightShapes

_ROOTS = ("forward", "__call__", "training_step", "predict_step", "on_before_batch_transfer", "on_after_batch_transfer")
_BY_A_COMPUTED_NAME = frozenset({"getattr", "get_buffer", "buffers", "named_buffers", "_buffers", "state_dict"})
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_nanwatch", "builtins")
_MODEL_ENTRIES = ("state_dict", "current_model_state")
_OPTIMIZER_ENTRIES = ("optimizer_states", "optimizer_")


@dataclass(frozen=True)
class _Entry:
    name: str
    tensor: Tensor
    must_be_finite: bool = False
    in_model: bool = False
    """Whether the name is the model's own. The others are excused by their shape."""


class FiniteStateCheck:
    """Its methods return the names of the tensors that make a state unfit, on any rank."""

    def __init__(self, inventory: Inventory, ranks: Ranks) -> None:
        self._inventory, self._ranks = inventory, ranks
        self._culprits: set[str | None] = set()
        tensors = inventory.model_tensors()
        suspects = tensors.items() if norms.may_be_non_finite(tensors.values(), ranks.local()) else ()
        self._at_start = {name: kind for name, tensor in suspects if (kind := non_finite_kind(tensor))}
        self._shapes_at_start = {tensors[name].shape for name in self._at_start}

    def step_failed_on(self, tensor: str | None) -> None:
        """So it is read, whatever the code seems to say."""
        self._culprits.add(tensor)

    def non_finite_in_run(self, *, for_training: bool = False) -> list[str]:
        """``for_training`` adds infinite moments, which stop learning."""
        entries = self._of_model(self._inventory.model_tensors())
        for name, owner, moment in self._inventory.moments():
            entries.append(_Entry(name, moment, must_be_finite=for_training and owner is not None and moment.dim() > 0))
        entries += starmap(_Entry, self._inventory.averages().items())
        # A plain loop's next loss function may read any buffer.
        any_may_be_read = for_training and not hasattr(self._inventory.module, "training_step")
        return self._non_finite(entries, self._ranks, any_may_be_read=any_may_be_read)

    def non_finite_in_training(self) -> list[str]:
        """Only what the next update reads: weights and optimizer state."""
        entries = [entry for entry in self._of_model(self._inventory.parameters()) if not is_lazy(entry.tensor)]
        entries += [_Entry(name, moment) for name, _, moment in self._inventory.moments()]
        return self._non_finite(entries, self._ranks)

    def non_finite_in_checkpoint(self, checkpoint: Mapping[str, Any], ranks: Ranks | None = None) -> list[str]:
        """Outside the model and the optimizers only copies of the weights count: a logged NaN loss is history."""
        shapes = WeightShapes(self._inventory.parameters().values(), self._inventory.model_tensors().values())
        parts = {str(key): part for key, part in checkpoint.items() if key not in ("callbacks", "loops")}
        entries: list[_Entry] = []
        for key, part in (*parts.items(), *checkpoint.get("callbacks", {}).items()):
            if key in _MODEL_ENTRIES and isinstance(part, Mapping):
                entries += self._of_model({name: value for name, value in part.items() if isinstance(value, Tensor)})
                continue
            tensors = {name: leaf for name, leaf in leaves_in(part, key, most=None) if isinstance(leaf, Tensor)}
            chosen = tensors if key.startswith(_OPTIMIZER_ENTRIES) else shapes.like_weights(tensors)
            entries += starmap(_Entry, chosen.items())
        return self._non_finite(entries, ranks or self._ranks)

    def _of_model(self, tensors: Mapping[str, Tensor]) -> list[_Entry]:
        finite = {name for name, param in self._inventory.parameters().items() if param.requires_grad}
        for path, module in self._inventory.module.named_modules():
            if torch_internals.is_norm_layer(module):
                finite |= {name for name, _ in module.named_buffers(path)}
        return [_Entry(name, tensor, name in finite, in_model=True) for name, tensor in tensors.items()]

    def _non_finite(self, entries: list[_Entry], ranks: Ranks, *, any_may_be_read: bool = False) -> list[str]:
        suspects = entries if norms.may_be_non_finite([entry.tensor for entry in entries], self._ranks.local()) else []
        found = list(filter(self._counts, suspects))
        return ranks.union([entry.name for entry in (found if any_may_be_read else self._without_unread(found))])

    def _without_unread(self, found: list[_Entry]) -> list[_Entry]:
        """Drops each buffer that no step reads, such as the recall of each class, and its copies in averages."""
        buffers = {entry.name for entry in found if entry.in_model and not entry.must_be_finite}
        buffers -= {*self._inventory.parameters(), *self._culprits}
        if not buffers:
            return found
        unread = set(filterfalse(BufferUse(self._inventory.module).is_read, buffers))
        copies = tuple(ending for name in unread for ending in (f".{name}", f'"{name}"]', f'.{name}"]'))
        return [item for item in found if not (item.name in unread if item.in_model else item.name.endswith(copies))]

    def _counts(self, entry: _Entry) -> bool:
        kind = non_finite_kind(entry.tensor)
        if kind != "nan" and not (kind == "inf" and entry.must_be_finite):
            return False
        if entry.in_model:
            return self._at_start.get(entry.name) not in (kind, "nan")
        return entry.tensor.shape not in self._shapes_at_start


class BufferUse:
    """Whether a step's code refers to a buffer. A checkpoint may be due before any step has read its new values.

    It follows names from ``training_step`` and each ``forward``, through methods, functions and closures.
    Any object's attribute of the same name counts, so it errs towards "is read". An installed library's names count
    only for the buffers of its own classes.
    """

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._members: defaultdict[str, list[object]] = defaultdict(list)
        self._names = set(_ROOTS)
        self._by_package: defaultdict[str | None, set[str]] = defaultdict(set)
        """``None`` stands for all code that is not installed."""
        self._seen: dict[int, object] = {}
        self._computes_names: set[FunctionType] = set()
        self._pending: list[object] = list(root.modules())
        while self._pending:
            self._visit(self._pending.pop())

    def is_read(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        module = dict(self._root.named_modules(remove_duplicate=False)).get(owner)
        if module is None:
            return True
        classes = [cls for cls in type(module).__mro__ if cls is not nn.Module]
        packages = [None, *(_package(cls.__module__) for cls in (*classes, type(self._root)))]
        if any(name in self._by_package[package] for package in packages):
            return True
        methods = (member for cls in classes for member in vars(cls).values())
        return any(isinstance(method, FunctionType) and method in self._computes_names for method in methods)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if kind is FunctionType:
            self._follow(value)
        elif kind in (MethodType, staticmethod, classmethod):
            self._pending += [value.__func__, getattr(value, "__self__", None)]
        elif kind is property:
            self._pending.append(value.fget)
        elif kind is functools.partial:
            self._pending += [value.func, *value.args, *value.keywords.values()]
        elif kind in (list, tuple, dict):
            self._pending += filter(callable, value.values() if kind is dict else value)
        elif issubclass(kind, nn.Module):
            self._pending += [kind, *torch_internals.forward_hooks_of(value)]
            self._defer(vars(value))
        elif issubclass(kind, type):
            for cls in value.__mro__:
                self._defer({} if cls is nn.Module or _package(cls.__module__) in _FRAMEWORKS else vars(cls))
        elif kind is ModuleType:
            self._defer({} if _package(value.__name__) in (*_FRAMEWORKS, "torch") else vars(value))
        elif _package(kind.__module__) not in (*_FRAMEWORKS, "torch"):
            self._pending.append(kind)
            with contextlib.suppress(AttributeError):  # a proxy's own ``__getattr__`` may do anything
                self._defer(object.__getattribute__(value, "__dict__"))

    def _defer(self, members: Any) -> None:
        """They are visited once some code names them."""
        for name, member in list(members.items()):
            if name != "__init__":  # it names every buffer
                (self._pending if name in self._names else self._members[name]).append(member)

    def _follow(self, function: FunctionType) -> None:
        names = set(_names_in(function.__code__))
        if names & _BY_A_COMPUTED_NAME:
            self._computes_names.add(function)
        self._names |= names
        is_library = is_installed(function.__code__.co_filename)
        self._by_package[_package(function.__globals__.get("__name__")) if is_library else None] |= names
        for name in names:
            self._pending += [*self._members.pop(name, ()), function.__globals__.get(name)]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                self._pending.append(cell.cell_contents)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:
            yield from (text for text in (constant if type(constant) is tuple else [constant]) if isinstance(text, str))


def _package(module: object) -> str:
    return str(module).partition(".")[0]
