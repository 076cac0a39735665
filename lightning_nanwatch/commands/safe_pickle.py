"""A ``pickle_module`` for ``torch.load`` that imports and calls nothing that the file names.

``weights_only=True`` refuses ordinary containers, such as a ``defaultdict``, even with their classes allowed. Here each
class or function becomes a ``Stub``, which only keeps what it is given.
"""

import functools
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.base.nesting import subscripts


class Stub:
    """An object as the pickle describes it. Its class has the original's name."""

    package = ""
    arguments: tuple[Any, ...]
    items: list[tuple[Any, Any]]
    state: Any

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "Stub":
        made = super().__new__(cls)
        made.arguments, made.items, made.state = (*args, *kwargs.values()), [], None
        return made

    def __call__(self, /, *args: Any, **kwargs: Any) -> "Stub":
        return Stub(*args, **kwargs)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items.append((key, value))

    def __repr__(self) -> str:
        match type(self).__name__, self.arguments:
            case "getattr", (type() as owner, str() as name):  # how early releases of Python 3.11 pickle an enum
                return f"{owner.__name__}.{name}"
        return f"{type(self).__name__}({', '.join(map(repr, self.arguments))})"

    def extend(self, values: Iterable[Any]) -> None:
        self.items += enumerate(values, len(self.items))


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if (package, name) == ("torch", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)
        if build := _BUILDERS.get((package, name)):
            # A pickle can set attributes on what it is handed, and torch's legacy loader writes a patch file for
            # anything that has source code and asks for one. A partial is a fresh object without source.
            return functools.partial(build)
        return type(name, (Stub,), {"package": package})


def load(file: IO[bytes], **options: Any) -> Any:
    return Unpickler(file, **options).load()


def tensors_under(root: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor and NumPy float array in what was loaded, at any depth, with the expression that leads to it."""
    pending = [(path, root)]
    seen = {}
    while pending:
        path, value = pending.pop()
        if (tensor := value if isinstance(value, Tensor) else _float_array(value)) is not None:
            yield path, tensor
        elif isinstance(value, dict | list | tuple | set | frozenset | Stub) and id(value) not in seen:
            seen[id(value)] = value
            pending += [(path + step, child) for step, child in reversed(_children(value))]


def _children(value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, Stub):
        return subscripts(value.items() if isinstance(value, dict) else enumerate(value))
    arguments = [("", value.arguments[0])] if len(value.arguments) == 1 else subscripts(enumerate(value.arguments))
    if value.package == "torch":  # a parameter, or a sparse or quantized tensor, made from plain tensors
        arguments = [("", tensor) for _, tensor in tensors_under(value.arguments, "")]
    return arguments + subscripts(value.items) + _attributes(value.state)


def _attributes(state: Any) -> list[tuple[str, Any]]:
    if isinstance(state, dict):
        return [(f".{name}", item) for name, item in state.items()]
    if isinstance(state, tuple):  # that of an object with slots is a pair of dicts
        return [child for part in state for child in _attributes(part)]
    return [("", state)]


def _float_array(value: Any) -> Tensor | None:
    if not isinstance(value, Stub) or value.package != "numpy":
        return None
    match type(value).__name__, value.arguments, value.state:
        case ("_frombuffer", (data, dtype, *_), _) | (_, _, (_, _, dtype, _, data, *_)) if isinstance(dtype, Stub):
            code, order = (dtype.arguments[0], dtype.state[1]) if isinstance(data, bytes | bytearray) else ("", "")
            if code in ("f2", "f4", "f8") and order in ("<", ">", "="):
                return torch.from_numpy(np.frombuffer(data, order + code).astype(code))
    return None


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(0, dtype=dtype or storage.dtype).set_(storage.untyped(), offset, size, stride)


def _tensor_subclass(build: Any, cls: Any, arguments: tuple[Any, ...], state: Any) -> Stub:
    """A wrapper, such as a ``DTensor``, has its values in its attributes."""
    made = Stub(build(*arguments))
    made.state = state
    return made


_BUILDERS: dict[tuple[str, str], Any] = {
    **dict.fromkeys([("torch", "_rebuild_tensor"), ("torch", "_rebuild_tensor_v2")], _tensor),
    ("torch", "_rebuild_tensor_v3"): lambda *args: _tensor(*args, dtype=args[6]),
    **dict.fromkeys([("torch", "_rebuild_from_type"), ("torch", "_rebuild_from_type_v2")], _tensor_subclass),
    ("_codecs", "encode"): lambda text, _: str.encode(text, "latin1"),  # how protocol 2 spells bytes
}
