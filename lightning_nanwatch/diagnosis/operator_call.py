"""One call of one operator: repeat it with other arguments, and measure why its result is non-finite."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import map_stored
from lightning_nanwatch.base.rng import TorchRngState
from lightning_nanwatch.diagnosis.graph import Evidence
from lightning_nanwatch.numerics.norms import widest_float
from lightning_nanwatch.numerics.value_range import Piece, pieces_of, range_where, real_values

VARIANCES = frozenset({"std", "var", "std_mean", "var_mean"})
_IGNORES_SELF = frozenset({"copy", "fill", "zero", "normal", "uniform", "bernoulli", "exponential", "random"})


class Call:
    """Make it before the operator runs: it keeps what the operator is about to overwrite or draw."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func = func
        self.kernel = torch_internals.kernel_name(func)
        self.is_pointwise = torch.Tag.pointwise in func.tags
        self.written = list(torch_internals.written_by(func, args, kwargs))
        self.live, self._rebuild = torch_internals.flatten((args, kwargs))
        self.leaves = [leaf.clone() if _is_among(leaf, self.written) else leaf for leaf in self.live]
        self.scalars = tuple(leaf for leaf in self.live if isinstance(leaf, float))
        self.tensors = [leaf for leaf in self.live if isinstance(leaf, Tensor)]
        unread = torch_internals.leaves(kwargs.get("out"))
        is_template = func.namespace == "aten" and (self.kernel.endswith("_like") or self.kernel.startswith("new_"))
        if self.kernel in _IGNORES_SELF and self.written or is_template:
            unread += args[:1]
        self.read = {i: x for i, x in enumerate(self.live) if isinstance(x, Tensor) and not _is_among(x, unread)}
        self._rng = None
        if torch.Tag.nondeterministic_seeded in func.tags:
            generators = [leaf for leaf in self.live if isinstance(leaf, torch.Generator)]
            devices = [leaf for leaf in self.live if isinstance(leaf, torch.device)]  # randint is given no tensor
            self._rng = TorchRngState([*devices, *(tensor.device for tensor in self.tensors)], generators)

    @property
    def arguments(self) -> dict[str, Any]:
        return torch_internals.named_arguments(self.func, *self._rebuild(self.leaves))

    def has_drawn(self) -> bool:
        """After the operator has run. Attention is tagged as random even when it has no dropout."""
        if self._rng is None:
            return False
        then, now = self._rng, TorchRngState(self._rng.devices, self._rng.generators)
        states = zip(*([*rng.generators.values(), *rng.devices.values()] for rng in (then, now)), strict=True)
        return not all(torch.equal(*pair) for pair in states)

    def pieces(self, shape: torch.Size) -> list[Piece]:
        """Of a result of this shape. It stays whole unless each piece follows from the same piece of the operands."""
        is_separable = self.is_pointwise and self._rng is None
        return pieces_of(shape) if is_separable and all(_broadcasts_to(shape, x) for x in self.tensors) else [()]

    def cut(self, shape: torch.Size, piece: Piece) -> "Call":
        part = copy.copy(self)
        part.leaves = [cut(leaf, shape, piece) for leaf in self.leaves]
        return part

    def repeat(self, change: Callable[[int, Any], Any], result: int, shape: torch.Size) -> Tensor | None:
        """One result, when each argument goes through ``change`` with its index. ``None`` if that fails."""
        results = self.results_with(change)
        values = real_values(results[result]) if results is not None and result < len(results) else None
        return values if values is not None and values.shape == shape else None

    def results_with(self, change: Callable[[int, Any], Any]) -> list[Tensor] | None:
        """Likewise, all of them."""
        rng_now = self._rng and TorchRngState(self._rng.devices, self._rng.generators)
        try:
            leaves = [change(index, leaf) for index, leaf in enumerate(self.leaves)]
            for index, live in enumerate(self.live):
                if _is_among(live, self.written) and leaves[index] is self.leaves[index]:
                    leaves[index] = leaves[index].clone()
            args, kwargs = self._rebuild(leaves)
            if self._rng:
                self._rng.restore()
            written = list(torch_internals.written_by(self.func, args, kwargs))
            return results_of(self.func(*args, **kwargs), written)
        except Exception:  # a custom operator refuses a dtype in any way that it likes
            return None
        finally:
            if rng_now:
                rng_now.restore()


def results_of(returned: Any, written: list[Tensor]) -> list[Tensor]:
    """Every tensor that an operator produced or overwrote."""
    found = [leaf for leaf in torch_internals.leaves(returned) if isinstance(leaf, Tensor)]
    return found + [tensor for tensor in written if not _is_among(tensor, found)]


def cut(operand: Any, shape: torch.Size, piece: Piece) -> Any:
    """A tensor without dimensions stays one, since it has another weight in the choice of the result's dtype."""
    return operand.expand(shape)[piece] if piece and isinstance(operand, Tensor) and operand.dim() else operand


def _is_among(leaf: Any, others: list[Any]) -> bool:
    return id(leaf) in map(id, others)


def _broadcasts_to(shape: torch.Size, leaf: Tensor) -> bool:
    if leaf.layout != torch.strided or leaf.is_nested or leaf.is_complex() or leaf.dim() > len(shape):
        return False
    return all(own in (1, length) for own, length in zip(reversed(leaf.shape), reversed(shape), strict=False))


def measure(evidence: Evidence, call: Call, result: int, values: Tensor, new: Tensor) -> None:
    """Fill in the evidence. ``new`` marks the new non-finite elements in the ``values`` of that result of the call."""
    if call.is_pointwise and not any(tensor.is_complex() or tensor.layout != torch.strided for tensor in call.tensors):
        shape = new.shape or (1,)
        first = tuple(map(int, torch.unravel_index(new.flatten().byte().argmax(), shape)))
        at_first = [leaf.expand(shape)[first] if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        evidence.arguments = tuple(float(leaf) for leaf in at_first if isinstance(leaf, Tensor | float | int))
    marked = [piece for piece in call.pieces(new.shape) if new[piece].any()]
    peaks = [_widened_peak(call.cut(new.shape, piece), result, values.dtype, new[piece]) for piece in marked]
    evidence.exact = None if None in peaks else max(filter(None, peaks), default=0.0)
    evidence.empty_reduction = _why_empty(call, values)
    evidence.divides_by_a_number = isinstance(call.arguments.get("other"), int | float)
    if call.kernel in ("ctc_loss", "cudnn_ctc_loss", "miopen_ctc_loss") and new.dim() == 1:
        evidence.ctc_lengths = _ctc_mismatch(call.arguments, int(new.nonzero()[0]))
    if (masked := fully_masked_rows(call)) is not None:
        evidence.masked_rows = int(masked.sum())


def fully_masked_rows(call: Call) -> Tensor | None:
    if call.kernel not in ("softmax", "log_softmax", "masked_softmax"):
        return None
    arguments = call.arguments
    hidden: Tensor = arguments["self"] == -math.inf
    if call.kernel == "masked_softmax" and arguments["mask"].shape == hidden.shape:
        hidden |= arguments["mask"]
    return hidden.all(-1 if arguments["dim"] is None else arguments["dim"], keepdim=True)


def _widened_peak(call: Call, result: int, dtype: torch.dtype, new: Tensor) -> float | None:
    def widen(_: int, leaf: Any) -> Any:
        if new.is_cpu and isinstance(leaf, Tensor | torch.device):
            leaf = leaf.cpu() if isinstance(leaf, Tensor) else new.device
        if isinstance(leaf, Tensor) and leaf.is_floating_point():
            return map_stored(leaf, lambda stored: stored.to(wider))
        return wider if isinstance(leaf, torch.dtype) and leaf.is_floating_point else leaf

    if call.func.namespace != "aten" and not new.is_cpu:
        return None  # a custom kernel that does not check its dtypes would read out of bounds
    for wider in (torch.float32, torch.float64) if dtype.itemsize < 4 else (torch.float64,):
        if wider.itemsize > widest_float(new.device).itemsize:
            new = new.cpu()
        values = call.repeat(widen, result, new.shape)
        if values is not None and not (found := range_where(new, values)).worst:
            return found.peak
    return None


def _why_empty(call: Call, result: Tensor) -> str | None:
    arguments = call.arguments
    if not isinstance(data := arguments.get("self"), Tensor):
        return None
    if not data.numel():
        return f"its input is empty (shape {list(data.shape)})"
    count, correction = data.numel() // result.numel(), arguments.get("correction")
    if call.kernel in VARIANCES and count <= (1 if correction is None else correction):
        return f"it was taken over {counted(count, 'value')}, which leaves no degree of freedom"
    if call.kernel in ("nll_loss_forward", "nll_loss2d_forward"):
        target, ignored = arguments["target"], arguments["ignore_index"]
        if not (classes := target[target != ignored]).numel():
            return f"all {target.numel()} targets are ignore_index ({ignored}), so the mean divides by zero"
        if arguments["weight"] is not None and not arguments["weight"][classes].any():
            return "every class in this batch has weight 0, so the mean divides by zero"
    return "every value is NaN" if call.kernel in ("nanmean", "nanmedian", "nanquantile") else None


def _ctc_mismatch(arguments: dict[str, Any], row: int) -> str | None:
    frames, lengths = (torch.as_tensor(arguments[name]).tolist() for name in ("input_lengths", "target_lengths"))
    targets = arguments["targets"]
    labels = (targets[row] if targets.dim() == 2 else targets[sum(lengths[:row]) :])[: lengths[row]]
    needed = lengths[row] + int((labels[1:] == labels[:-1]).sum())  # a blank has to part repeated labels
    message = f"sample {row} has {frames[row]} input frames, and its {lengths[row]} labels need at least {needed}"
    return message if needed > frames[row] else None


def has_word(kernel: str, *words: str) -> bool:
    """``native_layer_norm`` has the word ``norm``, and ``log_normal`` has not."""
    return not set(kernel.split("_")).isdisjoint(words)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
