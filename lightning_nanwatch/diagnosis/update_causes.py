"""Why an update wrote non-finite weights or optimizer state. This much is told without running it again."""

import dataclasses
import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base.optimizers import family
from lightning_nanwatch.diagnosis.advice import suggestion
from lightning_nanwatch.diagnosis.causes import Explanation
from lightning_nanwatch.diagnosis.step_inputs import owner_of
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import count_non_finite, dtype_name, number, span_of, worst_of


def explain_update(
    module: nn.Module, name: str, parameter: Tensor, optimizer: Optimizer, blank: Incident, *, just_now: bool
) -> Incident:
    """``name`` is a parameter that was finite, with its state and gradient, until ``optimizer`` updated it.

    Only ``just_now`` are the gradient and the learning rate still those of that update.
    """
    explanation = optimizer_evidence(parameter, optimizer) or _unexplained(parameter, optimizer, just_now)
    spoiled = {name: parameter} | {f"its {key}": value for key, value in moments(optimizer, parameter).items()}
    what, tensor = next(((what, tensor) for what, tensor in spoiled.items() if worst_of(tensor)), ("", None))
    if tensor is None:  # another rank's shard has the values
        return blank
    wrote = f"the update left {count_non_finite(tensor):,} of {tensor.numel():,} values of {what} {worst_of(tensor)}"
    return dataclasses.replace(
        blank,
        phase="optimizer",
        module=owner_of(module, name),
        op=type(optimizer).__name__.lower(),
        tensor=name,
        kind=explanation.kind,
        cause=f"{wrote}: {explanation.cause}",
        advice=suggestion(explanation.advice),
    )


def moments(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The tensors that the optimizer keeps for this parameter."""
    states = (member.state.get(parameter) for member in family(optimizer))
    state = {key: value for each in states if isinstance(each, dict) for key, value in each.items()}
    return {key: value for key, value in state.items() if isinstance(value, Tensor) and value.shape == parameter.shape}


def optimizer_evidence(parameter: Tensor, optimizer: Optimizer) -> Explanation | None:
    """What in the optimizer's settings or state accounts for a spoiled parameter, if anything does."""
    group = _group(parameter, optimizer)
    kind, dtype = type(optimizer).__name__, dtype_name(parameter.dtype)
    for key, setting in group.items():
        if key != "params" and isinstance(setting, float | Tensor) and worst_of(torch.as_tensor(setting)):
            return Explanation("constant", f"{kind}'s {key} is {float(setting)}", "check the scheduler that sets it")
    eps, state = group.get("eps"), moments(optimizer, parameter)
    if isinstance(eps, float | int) and state and not torch.tensor(eps, dtype=parameter.dtype).item():
        advice = "give the optimizer an eps above 0, such as 1e-8"
        if eps and parameter.dtype.itemsize < 4:
            advice = "keep the parameters in float32 and use mixed precision; failing that, raise eps to 1e-3"
        cause = f"{kind}'s eps of {eps:g} is 0 in {dtype}, so it divides by zero wherever the second moment is 0"
        return Explanation("eps_underflow", cause, advice)
    for key, value in state.items():
        if worst_of(value) and worst_of(value) != "nan":
            return Explanation(
                "overflow",
                f"{kind}'s {key} is past the end of {dtype} at {number(torch.finfo(value.dtype).max)}, "
                "so those weights no longer learn",
                "clip the gradients (gradient_clip_val), or scale the loss down",
            )
    return None


def _unexplained(parameter: Tensor, optimizer: Optimizer, just_now: bool) -> Explanation:
    rate = float(_group(parameter, optimizer).get("lr") or math.nan)
    gradient = None if parameter.grad is None or not just_now else span_of(parameter.grad)
    if gradient is not None and gradient.worst:
        return Explanation(
            "unknown",
            f"its gradient was finite before clipping and the update, and is {gradient.worst} after them",
            "check configure_gradient_clipping and the optimizer for a division by a norm that can be zero",
        )
    seen = f"the learning rate is {'' if just_now else 'now '}{number(rate)}"
    seen += f" and the gradient reaches {number(gradient.peak)}" if gradient else ", and the gradient was finite"
    if worst_of(parameter) in ("inf", "-inf"):
        limit = f"{dtype_name(parameter.dtype)} ends at {number(torch.finfo(parameter.dtype).max)}"
        return Explanation("overflow", f"{seen}, and {limit}", "lower the learning rate, or clip the gradients")
    return Explanation(
        "unknown", seen, f"check {type(optimizer).__name__}.step for a division by a zero norm or moment"
    )


def _group(parameter: Tensor, optimizer: Optimizer) -> dict:
    return next(group for group in optimizer.param_groups if any(each is parameter for each in group["params"]))
