"""Undo whatever a replay writes to tensors that existed before it."""

import weakref
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals


class WriteJournal(torch_internals.DispatchMode):
    """Copies on write, so that weights which the step only reads are never copied."""

    def __init__(self, only: set[int] | None = None) -> None:
        """``only`` limits it to the storages at these addresses."""
        super().__init__()
        self._only = only
        self.dtypes: set[torch.dtype] = set()
        """The dtypes of the tensors that the replay made."""
        self._new_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._saved: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    @property
    def addresses(self) -> set[int]:
        """The addresses of the older storages that were written."""
        return {key[0] for key in self._saved}

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or torch_internals.in_fake_mode():
            return func(*args, **kwargs)
        written = list(torch_internals.written_by(func, args, kwargs))
        for tensor in filter(is_dense, written if torch.Tag.inplace_view not in func.tags else ()):
            storage = tensor.untyped_storage()
            key = (storage.data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride())
            protected = storage not in self._new_storages and (self._only is None or key[0] in self._only)
            if protected and key not in self._saved:
                self._saved[key] = tensor.detach(), tensor.clone()
        returned = func(*args, **kwargs)
        if not written:
            given = args[0].untyped_storage() if args and is_dense(args[0]) else None
            for result in returned if isinstance(returned, tuple | list) else [returned]:
                if is_dense(result) and (storage := result.untyped_storage()) is not given:
                    self._new_storages.add(storage)
                    self.dtypes.add(result.dtype)
        return returned

    def undo(self) -> None:
        for tensor, old in reversed(self._saved.values()):
            overwrite(tensor, old)
        self._saved.clear()


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Write without telling autograd, whichever mode the tensor was made in."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.data.copy_(values)


def is_dense(value: object) -> bool:
    """Whether it is a tensor whose values lie in one ordinary storage."""
    if type(value) is not Tensor and (not isinstance(value, Tensor) or torch_internals.is_wrapper(value)):
        return False
    return value.layout == torch.strided and not value.is_nested and not value.is_meta
