"""One call of one operator, which can be repeated with other values in its arguments."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.rng import TorchRandomness
from lightning_nanwatch.numerics.value_range import Piece, pieces_of, real_values

_IGNORES_SELF = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential", "random"})


class Call:
    """Make it before the operator runs: it keeps what the operator is about to overwrite or draw."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.kernel = func, torch_internals.kernel_name(func)
        self.written = list(torch_internals.written_by(func, args, kwargs))
        self.live, self._rebuild = torch_internals.flatten((args, kwargs))
        self._overwritten = {id(tensor) for tensor in self.written}
        self.leaves = [leaf.clone() if id(leaf) in self._overwritten else leaf for leaf in self.live]
        unread = torch_internals.flatten(kwargs.get("out"))[0]
        is_template = func.namespace == "aten" and (self.kernel.endswith("_like") or self.kernel.startswith("new_"))
        if self.kernel in _IGNORES_SELF and self.written or is_template:
            unread += args[:1]
        read = [at for at, leaf in enumerate(self.live) if isinstance(leaf, Tensor) and id(leaf) not in map(id, unread)]
        self.read: list[Tensor] = [self.live[at] for at in read]
        """The tensors whose values the operator reads, of any dtype."""
        self.inputs = [at for at in read if real_values(self.live[at]) is not None]
        """The positions of the floating-point tensors that the operator reads."""
        self._randomness = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            devices = [leaf.device for leaf in self.live if isinstance(leaf, Tensor)]
            generators = [leaf for leaf in self.live if isinstance(leaf, torch.Generator)]
            self._randomness = TorchRandomness(devices, generators)

    @property
    def arguments(self) -> dict[str, Any]:
        return torch_internals.named_arguments(self.func, *self._rebuild(self.leaves))

    @property
    def scalars(self) -> tuple[float, ...]:
        return tuple(leaf for leaf in self.leaves if isinstance(leaf, float))

    def pieces(self, shape: torch.Size) -> list[Piece]:
        """Of a result of this shape. It stays whole unless each piece follows from the same piece of the operands."""
        tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        elementwise = torch.Tag.pointwise in self.func.tags and self._randomness is None
        return pieces_of(shape) if elementwise and all(_broadcasts_to(shape, each) for each in tensors) else [()]

    def cut(self, shape: torch.Size, piece: Piece) -> "Call":
        """The call that gives one of the ``pieces`` of a result of this shape."""
        part = copy.copy(self)
        part.leaves = [cut(leaf, shape, piece) for leaf in self.leaves]
        return part

    def results(self, returned: Any, written: list[Tensor]) -> list[Tensor]:
        """Every tensor that a run produced or overwrote."""
        found = [leaf for leaf in torch_internals.flatten(returned)[0] if isinstance(leaf, Tensor)]
        return found + [tensor for tensor in written if not any(tensor is other for other in found)]

    def repeat(self, change: Callable[[int, Any], Any]) -> list[Tensor] | None:
        """The results when each argument goes through ``change`` with its position. ``None`` if that raises."""
        try:
            leaves = [change(index, leaf) for index, leaf in enumerate(self.leaves)]
            for index, live in enumerate(self.live):
                if id(live) in self._overwritten and leaves[index] is self.leaves[index]:
                    leaves[index] = leaves[index].clone()
            args, kwargs = self._rebuild(leaves)
            with self._randomness.revisited() if self._randomness else contextlib.nullcontext():
                returned = self.func(*args, **kwargs)
            return self.results(returned, list(torch_internals.written_by(self.func, args, kwargs)))
        except Exception:  # a custom operator refuses a dtype in any way that it likes
            return None


def cut(operand: Any, shape: torch.Size, piece: Piece) -> Any:
    """A tensor without dimensions stays one, since it has another weight in the choice of the result's dtype."""
    return operand.expand(shape)[piece] if piece and isinstance(operand, Tensor) and operand.dim() else operand


def _broadcasts_to(shape: torch.Size, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex() or tensor.dim() > len(shape):
        return False
    return all(own in (1, length) for own, length in zip(reversed(tensor.shape), reversed(shape), strict=False))
