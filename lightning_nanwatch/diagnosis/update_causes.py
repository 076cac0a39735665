"""Why an optimizer step wrote non-finite weights or optimizer state, as far as that can be told without a replay."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base.loop_terms import LIGHTNING
from lightning_nanwatch.base.optimizers import with_inner_optimizers
from lightning_nanwatch.diagnosis.causes import Explanation, suggestion
from lightning_nanwatch.diagnosis.graph import owner_of
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import count_non_finite, dtype_name, non_finite_kind, number, range_of


def explain_update(
    module: nn.Module, name: str, parameter: Tensor, optimizer: Optimizer, blank: Incident, *, just_now: bool
) -> Incident:
    """For a parameter that was finite before it. Only ``just_now`` are the gradient and learning rate the update's."""
    why = optimizer_evidence(parameter, optimizer) or _unexplained(parameter, optimizer, just_now)
    written = {name: parameter} | {f"its {key}": value for key, value in moments(optimizer, parameter).items()}
    for what, tensor in written.items():
        if worst := non_finite_kind(tensor):
            wrote = f"the update left {count_non_finite(tensor):,} of {tensor.numel():,} values of {what} {worst}"
            op = type(optimizer).__name__.lower()
            found = replace(blank, phase="optimizer", module=owner_of(module, name), op=op, tensor=name)
            return replace(found, kind=why.kind, cause=f"{wrote}: {why.cause}", advice=suggestion(why.advice))
    return blank  # another rank's shard has the values


def moments(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    states = (inner.state.get(parameter) for inner in with_inner_optimizers(optimizer))
    merged = {key: value for state in states if isinstance(state, dict) for key, value in state.items()}
    return {key: value for key, value in merged.items() if isinstance(value, Tensor) and value.shape == parameter.shape}


def optimizer_evidence(parameter: Tensor, optimizer: Optimizer) -> Explanation | None:
    """What in the optimizer's settings or state accounts for a non-finite parameter, if anything does."""
    group, state = _group(parameter, optimizer), moments(optimizer, parameter)
    kind, dtype = type(optimizer).__name__, dtype_name(parameter.dtype)
    for key, setting in group.items():
        if key != "params" and isinstance(setting, float | Tensor) and non_finite_kind(torch.as_tensor(setting)):
            return Explanation("constant", f"{kind}'s {key} is {float(setting)}", "check the scheduler that sets it")
    if isinstance(eps := group.get("eps"), float | int) and state and not torch.tensor(eps, dtype=parameter.dtype):
        advice = "give the optimizer an eps above 0, such as 1e-8"
        if eps and parameter.dtype.itemsize < 4:
            advice = "keep the parameters in float32 and use mixed precision; failing that, raise eps to 1e-3"
        cause = f"{kind}'s eps of {eps:g} is 0 in {dtype}, so it divides by zero wherever the second moment is 0"
        return Explanation("eps_underflow", cause, advice)
    for key, value in state.items():
        if non_finite_kind(value) in ("inf", "-inf"):
            cause = f"{kind}'s {key} is past the end of {dtype} at {number(torch.finfo(value.dtype).max)}"
            advice = f"clip the gradients ({LIGHTNING.clipping}), or scale the loss down"
            return Explanation("overflow", f"{cause}, so those weights no longer learn", advice)
    return None


def _unexplained(parameter: Tensor, optimizer: Optimizer, just_now: bool) -> Explanation:
    grad = None if parameter.grad is None or not just_now else range_of(parameter.grad)
    if grad is not None and grad.worst:
        cause = f"its gradient was finite before clipping and the update, and is {grad.worst} after them"
        advice = f"check {LIGHTNING.custom_clipping} and the optimizer for a division by a norm that can be zero"
        return Explanation("unknown", cause, advice)
    lr = float(_group(parameter, optimizer).get("lr") or math.nan)
    seen = f"the learning rate is {'' if just_now else 'now '}{number(lr)}"
    seen += f" and the gradient reaches {number(grad.peak)}" if grad else ", and the gradient was finite"
    if non_finite_kind(parameter) in ("inf", "-inf"):
        limit = f"{dtype_name(parameter.dtype)} ends at {number(torch.finfo(parameter.dtype).max)}"
        return Explanation("overflow", f"{seen}, and {limit}", "lower the learning rate, or clip the gradients")
    advice = f"check {type(optimizer).__name__}.step for a division by a zero norm or moment"
    return Explanation("unknown", seen, advice)


def _group(parameter: Tensor, optimizer: Optimizer) -> dict:
    return next(group for group in optimizer.param_groups if any(param is parameter for param in group["params"]))
