"""Raise on the host what would be a device-side assert, after which the process could not use its GPU again.

A replay may compute other values than the step did: an index of 999 is 1000 in bfloat16, and a NaN may get further.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.numerics import device_asserts
from lightning_nanwatch.numerics.value_range import count_marked

Arguments = dict[str, Any]


class HostSideAsserts(torch_internals.DispatchMode):
    """It lies under all other modes, and so also sees the operators that they run again with other values."""

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.namespace != "aten" or torch_internals.in_fake_mode():
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled() and torch_internals.is_composite(func):
            with self:
                return torch_internals.run_composite(func, args, kwargs)
        check = _CHECKS.get(torch_internals.kernel_name(func))
        if check is not None and args and _is_on_a_device(args[0]):
            with torch_internals.no_function_modes():
                args = device_asserts.with_safe_arguments(func, args)  # as in the step itself
                check(torch_internals.named_arguments(func, args, kwargs))
        return func(*args, **kwargs)


class AssertedArguments(torch_internals.DispatchMode):
    """Shows what goes into the operators that assert. It lies above the observer, which runs them on other values."""

    def __init__(self, show: Callable[[list[tuple[str, Tensor]]], None]) -> None:
        super().__init__()
        self._show = show

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_inference_mode_enabled() and torch_internals.is_composite(func):
            with self:
                return torch_internals.run_composite(func, args, kwargs)
        if asserted := device_asserts.asserted_arguments(func, args):
            self._show([(device_asserts.symptom_name(func), arg) for arg in asserted.values()])
        return func(*args, **kwargs)


def _is_on_a_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_cpu or value.is_meta or value.is_nested)


def _is_within(values: Tensor, low: float, high: float) -> bool:
    if not values.numel():
        return True
    least, greatest = torch.stack(values.detach().aminmax()).tolist()
    return low <= least and greatest <= high


def _index(index: Tensor, size: int, *, wraps: bool = False) -> None:
    if not _is_within(index, -size if wraps else 0, size - 1):
        raise IndexError(f"an index is out of range for a size of {size}")


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(what)


def _along_a_dimension(args: Arguments, *, wraps: bool = False) -> None:
    _index(args["index"], args["self"].size(args["dim"]) if args["self"].dim() else 1, wraps=wraps)


def _advanced_indexing(args: Arguments) -> None:
    dim = 0
    for index in args["indices"]:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        if index is not None and not is_mask:
            _index(index, args["self"].size(dim), wraps=True)
        dim += index.dim() if is_mask else 1


def _classes(args: Arguments) -> None:
    scores, target = args["self"], args["target"]
    counted = target.where(target != args["ignore_index"], 0) if "ignore_index" in args else target
    _index(counted, scores.size(min(scores.dim() - 1, 1)) if scores.dim() else 1)


def _probabilities(*arguments: Any) -> None:
    for values in filter(torch.is_tensor, arguments):
        _require(_is_within(values, 0, 1), "all probabilities should be between 0 and 1")


def _multinomial(args: Arguments) -> None:
    weights = args["self"]
    is_valid = _is_within(weights, 0, torch.finfo(weights.dtype).max) and bool((weights.amax(-1) > 0).all())
    _require(is_valid, "probability tensor contains either inf, nan or element < 0, or sums to 0")


def _unpooling(args: Arguments) -> None:
    _index(args["indices"], torch.Size(args["output_size"]).numel())


def _masked_scatter(args: Arguments) -> None:
    wanted = count_marked(torch.broadcast_tensors(args["mask"], args["self"])[0])
    _require(wanted <= args["source"].numel(), "the mask has more ones than the source has elements")


def _not_negative(args: Arguments, name: str) -> None:
    values = args[name]
    _require(not isinstance(values, Tensor) or _is_within(values, 0, torch.inf), f"{name} should not be negative")


_CHECKS: dict[str, Callable[[Arguments], None]] = {
    **dict.fromkeys(["index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put"], _advanced_indexing),
    **dict.fromkeys(["index_select", "index_add", "index_copy", "index_reduce", "gather"], _along_a_dimension),
    **dict.fromkeys(["scatter", "scatter_add", "scatter_reduce"], _along_a_dimension),
    "index_fill": lambda args: _along_a_dimension(args, wraps=True),
    **dict.fromkeys(["take", "put"], lambda args: _index(args["index"], args["self"].numel(), wraps=True)),
    **dict.fromkeys(
        ["embedding", "embedding_bag", "embedding_bag_forward_only"],
        lambda args: _index(args["indices"], len(args["weight"])),
    ),
    "embedding_renorm": lambda args: _index(args["indices"], len(args["self"]), wraps=True),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"], _classes),
    **dict.fromkeys(["max_unpool2d", "max_unpool3d"], _unpooling),
    "binary_cross_entropy": lambda args: _probabilities(args["self"], args["target"]),
    "bernoulli": lambda args: _probabilities(args.get("p", args["self"])),
    "multinomial": _multinomial,
    "poisson": lambda args: _not_negative(args, "self"),
    "repeat_interleave": lambda args: _not_negative(args, "repeats"),
    "masked_scatter": _masked_scatter,
    "assert_async": lambda args: _require(bool(args["self"]), args.get("assert_msg", "an assertion failed")),
}
