"""Find the module, operator and source line that the running code belongs to."""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from lightning_nanwatch.base import torch_internals

_IMPORTED_AT = time.time()
_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "contextlib")
_OURS = __name__.partition(".")[0]
_SYNONYMS = {
    **dict.fromkeys(["truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide", "divide"], "div"),
    **{prefix + name: name for prefix in "ir" for name in ("add", "sub", "mul", "pow", "matmul")},
    **{f"arc{name}": f"a{name}" for name in ("cos", "sin", "tanh", "cosh", "tan2")},
    "getitem": "index",
    "setitem": "index_put",
}
# What people write to reach these kernels, for code in which the call itself cannot be observed.
_USUAL_NAMES = {"addmm": "linear", "nll_loss_forward": "nll_loss", "to_copy": "to", "lift_fresh": "tensor"}
_USUAL_NAMES |= {f"native_{name}": name for name in ("batch_norm", "layer_norm", "group_norm")}
_USUAL_NAMES["linalg_vector_norm"] = "norm"
# The wrappers of torch.compile and torch.compiler.disable, which stay on the stack when they do nothing.
_COMPILES = {"OptimizeContext": True, "DisableContext": False}


@dataclass
class Site:
    op: str
    module: str | None = None
    file: str | None = None
    line: int | None = None
    caller: str | None = None
    recomputed: bool = False  # activation checkpointing is running the forward pass again
    in_derivative: bool = False  # the user's own code, called by autograd: a custom backward, or a hook
    package: str | None = None  # the name under which the file was imported
    compiled: bool = False  # torch.compile has this code when no replay is running it
    source: str | None = None  # the text of the line, if the file still holds the code that runs

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({os.path.basename(self.file)}:{self.line})" if self.file else "")


@functools.lru_cache(maxsize=4096)
@torch_internals.never_compiled
def op_name(name: str) -> str:
    """One name for the function, the method and the symbol: ``div`` for ``__rtruediv__``, ``acos`` for ``arccos_``."""
    name = name.partition(".")[0].strip("_").lower().removeprefix("linalg_").removeprefix("special_")
    return _SYNONYMS.get(name, name)


def run_as_step(play: Callable[..., None], *args: Any) -> None:
    """Call ``play``. Whatever called this is no part of the step, and no site is sought there."""
    play(*args)


class Locator:
    """Reads the site off the Python stack. Module hooks would do less, and would switch torch's fast paths off."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._names = {id(module): name for name, module in root.named_modules()}

    def here(self, op: str | None, kernel: str) -> Site:
        site = Site(_USUAL_NAMES.get(kernel, kernel))
        own_code = compiled = None
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            code, package = frame.f_code, package_of(frame)
            if code is run_as_step.__code__:
                site.module = site.module or ""
                break
            if site.module is None and code.co_argcount and code.co_varnames[0] == "self":
                site.module = self._names.get(id(frame.f_locals.get("self")))
            if not is_framework(package):
                if site.file is None:
                    lines = _current_lines(code, code.co_filename)
                    site.file, site.line, site.package = code.co_filename, line, package
                    site.source = lines[line - 1].strip() or None if 0 < (line or 0) <= len(lines) else None
                if own_code is None and not is_installed(code.co_filename):
                    own_code = f"{code.co_filename}:{line}"
            elif site.file is None and package == "torch.nn.functional" and not code.co_name.startswith("_"):
                site.op = code.co_name if hasattr(torch.nn.functional, code.co_name) else site.op
            elif site.file is not None and compiled is None and package.endswith("dynamo.eval_frame"):
                compiled = _COMPILES.get(type(frame.f_locals.get("self")).__name__)
            elif package == "torch.utils.checkpoint" and code.co_name in ("recompute_fn", "backward"):
                site.recomputed = True
            elif package == "torch.autograd.graph" and code.co_name == "_engine_run_backward":
                site.in_derivative = site.file is not None and not site.recomputed
                break
        site.op = op or site.op
        site.caller = None if own_code == f"{site.file}:{site.line}" else own_code
        site.compiled = bool(compiled)
        return site


@functools.lru_cache(maxsize=1024)
def _current_lines(code: CodeType, file: str) -> list[str]:
    """Empty if the file no longer holds this code. ``file`` is for the cache: the code of two files can be equal."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    # A notebook's cell has no file. An import hook, such as pytest's, runs other code than the text compiles to.
    if not os.path.isfile(file) or max(os.path.getmtime(file), os.path.getctime(file)) < _IMPORTED_AT:
        return lines
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = [compile("".join(lines), file, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for other in found:
        if other == code and list(other.co_lines()) == list(code.co_lines()):  # before 3.11, == ignores the lines
            return lines
        found += [constant for constant in other.co_consts if isinstance(constant, CodeType)]
    return []


def users_frame() -> FrameType | None:
    """The innermost frame outside torch, Lightning and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_framework(frame.f_globals.get("__name__") or ""):
        frame = frame.f_back
    return frame


def users_line() -> str:
    """The innermost line of the user's own code, or else of a library's, as ``train.py:12``."""
    frames = (frame for frame, _ in traceback.walk_stack(users_frame() or sys._getframe()))
    in_step = itertools.takewhile(lambda frame: frame.f_code is not run_as_step.__code__, frames)
    found = [(frame.f_code.co_filename, frame.f_lineno) for frame in in_step if not is_framework(package_of(frame))]
    found.sort(key=lambda place: is_installed(place[0]))
    return f"{os.path.basename(found[0][0])}:{found[0][1]}" if found else "an unknown line"


def package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_framework(module: str) -> bool:
    return module.partition(".")[0] in (*_FRAMEWORKS, _OURS)


def is_library(module: str, file: str) -> bool:
    return is_framework(module) or is_installed(file)


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    library = {"site-packages", "dist-packages", "transformers_modules"} & set(file.replace("\\", "/").split("/"))
    return bool(library) or file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
