"""Which module, operator and source line the running code belongs to.

The text of running code. Its file may have been edited since it was imported.
"""

import functools
import linecache
import os
import sys
import sysconfig
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.base import torch_internals

_IMPORTED_AT = time.time()


def line_of(code: CodeType, line: int) -> str | None:
    """``None`` if there is no source, or if it is no longer that of this code."""
    lines = _lines_of(code, code.co_filename)
    return lines[line - 1].strip() or None if 0 < line <= len(lines) else None


@functools.lru_cache(maxsize=1024)
def _lines_of(code: CodeType, file: str) -> list[str]:
    """``file`` is for the cache: the code of two files can be equal."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    # An import hook, such as pytest's or a type checker's, runs other code than the text compiles to.
    if not _may_be_edited(file) or any(_is_same(code, other) for other in _compiled("".join(lines), file)):
        return lines
    return []


def _may_be_edited(file: str) -> bool:
    """A notebook's cell has no file, and its text is kept as it ran."""
    return os.path.isfile(file) and max(os.path.getmtime(file), os.path.getctime(file)) >= _IMPORTED_AT


def _compiled(text: str, file: str) -> Iterator[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [compile(text, file, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return
    for code in found:
        yield code
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _is_same(one: CodeType, other: CodeType) -> bool:
    """Before Python 3.11, equal code may lie on other lines."""
    return one == other and list(one.co_lines()) == list(other.co_lines())


_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "contextlib")
_OURS = __name__.partition(".")[0]
_SPELLINGS = {
    **dict.fromkeys(["truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide", "divide"], "div"),
    **{prefix + name: name for prefix in "ir" for name in ("add", "sub", "mul", "pow", "matmul")},
    **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tanh", "cosh", "tan2")},
    "getitem": "index",
    "setitem": "index_put",
}
_COMPILES = {"OptimizeContext": True, "DisableContext": False}
"""The wrappers of ``torch.compile`` and ``torch.compiler.disable``, which stay on the stack when they do nothing."""
# What people write to reach these kernels, for code in which the spelling cannot be observed.
_USUAL_NAMES = {
    "addmm": "linear",
    "native_batch_norm": "batch_norm",
    "native_layer_norm": "layer_norm",
    "native_group_norm": "group_norm",
    "linalg_vector_norm": "norm",
    "nll_loss_forward": "nll_loss",
    "to_copy": "to",
    "lift_fresh": "tensor",
}


@dataclass(frozen=True)
class Site:
    """A place in the model and in the source."""

    op: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    caller: str | None = None
    recomputed: bool = False
    """Whether activation checkpointing is running the forward pass again."""
    in_derivative: bool = False
    """Whether this is the user's own code, called by autograd: a custom backward, or a hook."""
    package: str | None = None
    """The name under which ``file`` was imported."""
    compiled: bool = False
    """Whether ``torch.compile`` has this code when no replay is running it."""
    source: str | None = None
    """The text of the line, if the file still holds the code that runs."""

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({os.path.basename(self.file)}:{self.line})" if self.file else "")


@torch_internals.never_compiled
def spelling_of(func: Any) -> str:
    """The name of a function that a mode is given."""
    return spelling(getattr(func, "__name__", ""))


@functools.lru_cache(maxsize=4096)
@torch_internals.never_compiled
def spelling(name: str) -> str:
    """One name for the function, the method and the symbol.

    >>> spelling("__rtruediv__"), spelling("linalg_norm"), spelling("arccos_")
    ('div', 'norm', 'acos')
    """
    name = name.partition(".")[0].strip("_").lower().removeprefix("linalg_").removeprefix("special_")
    return _SPELLINGS.get(name, name)


class Spelling(TorchFunctionMode):
    """Knows the call that is running as the user wrote it: ``linear``, where the dispatcher says ``addmm``."""

    def __init__(self, on_result: Callable[[Any], None], on_export: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.name: str | None = None
        self._on_result, self._on_export = on_result, on_export

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = spelling_of(func)
        if name in ("numpy", "array", "tolist") and args:
            self._on_export(args[0])
        self.name = None if name in ("", "backward", "grad", "get") else name
        try:
            result = func(*args, **(kwargs or {}))
            self._on_result(result if self.name else None)
            return result
        finally:
            self.name = None


def outermost(play: Callable[..., None], *args: Any) -> None:
    """Call ``play``. Whatever called this is no part of the step, and no site is sought there."""
    play(*args)


class Locator:
    """Reads the site off the Python stack. Module hooks would do less, and would switch torch's fast paths off."""

    def __init__(self, root: nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}

    def here(self, spelled: str | None, kernel: str) -> Site:
        module = place = own = functional = imported_as = compiled = source = None
        recomputed = in_derivative = False
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code, package = frame.f_code, frame.f_globals.get("__name__") or ""
            if code is outermost.__code__:
                module = module or ""
                break
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._names.get(id(frame.f_locals.get("self")))
            if package.partition(".")[0] not in (*_FRAMEWORKS, _OURS):
                source = source if place else line_of(code, frame.f_lineno or 0)
                place, imported_as = place or (code.co_filename, frame.f_lineno), imported_as or package
                own = own or (None if is_installed(code.co_filename) else (code.co_filename, frame.f_lineno))
            elif place is None and package == "torch.nn.functional" and not code.co_name.startswith("_"):
                functional = code.co_name if hasattr(torch.nn.functional, code.co_name) else functional
            elif place is not None and compiled is None and package.endswith("dynamo.eval_frame"):
                compiled = _COMPILES.get(type(frame.f_locals.get("self")).__name__)
            elif package == "torch.utils.checkpoint" and code.co_name in ("recompute_fn", "backward"):
                recomputed = True
            elif package == "torch.autograd.graph" and code.co_name == "_engine_run_backward":
                in_derivative = place is not None and not recomputed
                break
            frame = frame.f_back
        file, line = place or (None, None)
        caller = f"{own[0]}:{own[1]}" if own and own != place else None
        op = spelled or functional or _USUAL_NAMES.get(kernel, kernel)
        return Site(op, module, file, line, caller, recomputed, in_derivative, imported_as, bool(compiled), source)


def users_frame() -> FrameType | None:
    """The innermost frame outside torch, Lightning and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_framework(frame.f_globals.get("__name__") or ""):
        frame = frame.f_back
    return frame


def own_line() -> str:
    """The innermost of the user's own code, or else of a library's, as ``train.py:12``."""
    frame, found = users_frame(), []
    while frame is not None and frame.f_code is not outermost.__code__:
        if not is_framework(frame.f_globals.get("__name__") or ""):
            found.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    found.sort(key=lambda place: is_installed(place[0]))
    return f"{os.path.basename(found[0][0])}:{found[0][1]}" if found else "an unknown line"


def is_framework(module: str) -> bool:
    """Whether it is of torch, Lightning or this package."""
    return module.partition(".")[0] in (*_FRAMEWORKS, _OURS)


def is_library(module: str, file: str) -> bool:
    return is_framework(module) or is_installed(file)


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    folders = file.replace("\\", "/").split("/")
    library = {"site-packages", "dist-packages", "transformers_modules"}.intersection(folders)
    return bool(library) or file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
