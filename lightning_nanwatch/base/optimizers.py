"""An optimizer's parameters, gradients and state, and the optimizers that it wraps."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, SGD, Adagrad, Optimizer

from lightning_nanwatch.base.patches import Patches


def parameters_in(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def gradients_in(optimizer: Optimizer) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for param in group["params"] if (grad := param.grad) is not None]


def named_gradients(parameters: Iterable[tuple[str, Tensor]], optimizer: Optimizer) -> dict[str, Tensor]:
    names = {id(parameter): name for name, parameter in parameters}
    return {
        names.get(id(parameter), f"parameter {index} of {type(optimizer).__name__}"): parameter.grad
        for index, parameter in enumerate(parameters_in(optimizer))
        if parameter.grad is not None
    }


def with_inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that do its work: the inner one of Lookahead, SAM or ZeRO, or several in a list."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            found += (item for item in items if isinstance(item, Optimizer) and id(item) not in map(id, found))
    return found


def inner_groups(optimizer: Optimizer, inner: Optimizer) -> list[tuple[int, dict[str, Any]]]:
    """The groups of ``inner``, each with the index of the group of ``optimizer`` whose work it does."""
    if inner is optimizer:
        return list(enumerate(optimizer.param_groups))
    indices = {id(param): index for index, group in enumerate(optimizer.param_groups) for param in group["params"]}
    # A shard may be empty, and a wrapper may give its optimizer float32 copies of the weights.
    is_parallel = len(inner.param_groups) == len(optimizer.param_groups) and inner in with_inner_optimizers(optimizer)
    found = []
    for own_index, group in enumerate(inner.param_groups):
        shared = {indices[id(param)] for param in group["params"] if id(param) in indices}
        found += [(index, group) for index in shared or ([own_index] if is_parallel else [])]
    return found


def reset_state(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Adagrad):
        optimizer.state.clear()
        return
    for state in optimizer.state.values():  # Adagrad makes its state in its constructor
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


def is_scheduler_of(scheduler: Any, optimizer: Optimizer) -> bool:
    """It may have been made for a wrapper that shows the same parameter groups, as accelerate's does."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return groups is not None and any(
        scheduler.optimizer is member or groups is getattr(member, "param_groups", None)
        for member in with_inner_optimizers(optimizer)
    )


def hold_schedulers(patches: Patches, schedulers: Iterable[Any]) -> None:
    for scheduler in schedulers:
        patches.set(scheduler, "step", lambda *args, **kwargs: None)


def has_line_search(optimizer: Optimizer | None) -> bool:
    """After its first closure it tries weights that it may reject by itself, so a failure there is left to it."""
    return isinstance(optimizer, LBFGS) and bool(optimizer.param_groups[0]["line_search_fn"])


def states_without_momentum(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    """The states in which fused SGD leaves a momentum buffer of arbitrary bits, if a scaler skips its first step."""
    sgds = [inner for inner in (with_inner_optimizers(optimizer) if optimizer else ()) if isinstance(inner, SGD)]
    groups = [(sgd, group) for sgd in sgds for group in sgd.param_groups if group["fused"] and group["momentum"]]
    states = [sgd.state[param] for sgd, group in groups for param in group["params"] if param.grad is not None]
    return [state for state in states if state.get("momentum_buffer") is None]
