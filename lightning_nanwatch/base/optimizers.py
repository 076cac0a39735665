"""What an optimizer owns, and the optimizers that it wraps."""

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


def family(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that do its work: the inner one of Lookahead, SAM or ZeRO, or several in a list."""
    found = [optimizer]
    for member in found:
        for value in vars(member).values():
            for each in _few_items(value):
                if isinstance(each, Optimizer) and not any(each is known for known in found):
                    found.append(each)
    return found


def reset_state(optimizer: Optimizer) -> None:
    """As before its first step."""
    if not isinstance(optimizer, Adagrad):
        optimizer.state.clear()
        return
    for state in optimizer.state.values():  # Adagrad makes its state in its constructor
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])


def inner_groups(optimizer: Optimizer, member: Optimizer) -> list[tuple[int, dict[str, Any]]]:
    """The groups of ``member`` that do the work of ``optimizer``'s, each after the position of that one."""
    if member is optimizer:
        return list(enumerate(optimizer.param_groups))
    positions = {id(param): at for at, group in enumerate(optimizer.param_groups) for param in group["params"]}
    # A shard may be empty, and a wrapper may give its optimizer float32 copies of the weights.
    is_parallel = len(member.param_groups) == len(optimizer.param_groups) and member in family(optimizer)
    found = []
    for at, group in enumerate(member.param_groups):
        shared = {positions[id(param)] for param in group["params"] if id(param) in positions}
        found += [(position, group) for position in shared or ([at] if is_parallel else [])]
    return found


def hold_schedulers(patches: Patches, schedulers: Iterable[Any]) -> None:
    """Until ``patches`` close, their ``step`` does nothing."""
    for scheduler in schedulers:
        patches.set(scheduler, "step", lambda *args, **kwargs: None)


def _few_items(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else [value]


def has_a_line_search(optimizer: Optimizer | None) -> bool:
    """After its first closure it tries weights that it may reject by itself, so a failure there is left to it."""
    return isinstance(optimizer, LBFGS) and bool(optimizer.param_groups[0]["line_search_fn"])


def without_momentum(optimizer: Optimizer | None) -> list[dict[str, Any]]:
    """The states in which fused SGD leaves a momentum buffer of arbitrary bits, if a scaler skips its first step."""
    fused = [each for each in (family(optimizer) if optimizer else ()) if isinstance(each, SGD)]
    groups = [(each, group) for each in fused for group in each.param_groups if group["fused"] and group["momentum"]]
    states = [each.state[param] for each, group in groups for param in group["params"] if param.grad is not None]
    return [state for state in states if state.get("momentum_buffer") is None]
