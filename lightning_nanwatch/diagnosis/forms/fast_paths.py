"""Keep torch's transformer layers on their fused path while a function mode of ours is active.

They leave it under any mode, and then give other bits, and values at padded positions where they gave zeros.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import activation, transformer

from lightning_nanwatch.base.patches import Patches


@contextlib.contextmanager
def kept_by(has_override: Callable[[Any], bool]) -> Iterator[None]:
    """The layers ask ``has_override`` in place of ``has_torch_function``.

    Only their own two files get another ``torch``. Dynamo knows the real function by its identity, and remembers it.
    """
    with Patches() as patches:
        for module in (activation, transformer):
            patches.set(module, "torch", _torch_with(has_override))
        yield


@functools.cache
def _torch_with(has_override: Callable[[Any], bool]) -> types.ModuleType:
    return _view_of(torch, overrides=_view_of(torch.overrides, has_torch_function=has_override))


def _view_of(module: types.ModuleType, **replaced: Any) -> types.ModuleType:
    view = types.ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=functools.partial(getattr, module))
    return view
