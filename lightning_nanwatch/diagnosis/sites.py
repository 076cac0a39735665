"""Which module, operator and source line the running code belongs to."""

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "contextlib")
_OURS = __name__.partition(".")[0]
_SPELLINGS = {
    **dict.fromkeys(["truediv", "itruediv", "rtruediv", "rdiv", "idiv", "true_divide", "divide"], "div"),
    **{prefix + name: name for prefix in "ir" for name in ("add", "sub", "mul", "pow", "matmul")},
    "getitem": "index",
    "setitem": "index_put",
}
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

    @property
    def source(self) -> str | None:
        return linecache.getline(self.file or "", self.line or 0).strip() or None

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return self.op + module + (f" ({os.path.basename(self.file)}:{self.line})" if self.file else "")


class Spelling(TorchFunctionMode):
    """Knows the call that is running as the user wrote it: ``linear``, where the dispatcher says ``addmm``."""

    def __init__(self, on_result: Callable[[Any], None], on_export: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self.name: str | None = None
        self._on_result, self._on_export = on_result, on_export

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0].strip("_").lower()
        name = name.removeprefix("linalg_").removeprefix("special_")
        if name in ("numpy", "array", "tolist") and args:
            self._on_export(args[0])
        self.name = None if name in ("", "backward", "grad", "get") else _SPELLINGS.get(name, name)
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
        module = place = own = functional = None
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
                place = place or (code.co_filename, frame.f_lineno)
                own = own or (None if _is_installed(code.co_filename) else (code.co_filename, frame.f_lineno))
            elif place is None and package == "torch.nn.functional" and not code.co_name.startswith("_"):
                functional = code.co_name if hasattr(torch.nn.functional, code.co_name) else functional
            elif package == "torch.utils.checkpoint" and code.co_name in ("recompute_fn", "backward"):
                recomputed = True
            elif package == "torch.autograd.graph" and code.co_name == "_engine_run_backward":
                in_derivative = place is not None and not recomputed
                break
            frame = frame.f_back
        file, line = place or (None, None)
        caller = f"{own[0]}:{own[1]}" if own and own != place else None
        op = spelled or functional or _USUAL_NAMES.get(kernel, kernel)
        return Site(op, module, file, line, caller, recomputed, in_derivative)


def users_frame() -> FrameType | None:
    """The innermost frame outside torch, Lightning and this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame.f_globals.get("__name__") or "").partition(".")[0] in (*_FRAMEWORKS, _OURS):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _is_installed(file: str) -> bool:
    folders = file.replace("\\", "/").split("/")
    library = {"site-packages", "dist-packages", "transformers_modules"}.intersection(folders)
    return bool(library) or file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
