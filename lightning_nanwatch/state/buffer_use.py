"""Whether a step's code refers to a buffer. A checkpoint may be due before any step has run with its new values."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.diagnosis.sites import is_installed

_ROOTS = ("forward", "__call__", "training_step", "predict_step", "on_before_batch_transfer", "on_after_batch_transfer")
_BY_A_COMPUTED_NAME = frozenset({"getattr", "get_buffer", "buffers", "named_buffers", "_buffers", "state_dict"})
_FRAMEWORKS = ("lightning", "pytorch_lightning", "lightning_nanwatch", "builtins")


class BufferUse:
    """Follows names from ``training_step`` and each ``forward``, through methods, functions and closures.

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
            self._offer(vars(value))
        elif issubclass(kind, type):
            for cls in value.__mro__:
                self._offer({} if cls is nn.Module or _package(cls.__module__) in _FRAMEWORKS else vars(cls))
        elif kind is ModuleType:
            self._offer({} if _package(value.__name__) in (*_FRAMEWORKS, "torch") else vars(value))
        elif _package(kind.__module__) not in (*_FRAMEWORKS, "torch"):
            self._pending.append(kind)
            with contextlib.suppress(AttributeError):  # a proxy's own ``__getattr__`` may do anything
                self._offer(object.__getattribute__(value, "__dict__"))

    def _offer(self, members: Any) -> None:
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
