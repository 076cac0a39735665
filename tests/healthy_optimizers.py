"""Optimizers with the habits of well-known third-party ones."""

import functools

import torch
from torch.distributed.optim import ZeroRedundancyOptimizer


class OddState(torch.optim.SGD):
    """As MADGRAD does, it keeps state under a key that is no parameter."""

    def step(self, closure=None):
        loss = super().step(closure)
        self.state["k"] = self.state.get("k", torch.zeros(1, dtype=torch.long)) + 1
        return loss


class Lookahead(torch.optim.Optimizer):
    """Wraps another optimizer without calling ``Optimizer.__init__``, as timm's does."""

    def __init__(self, inner):
        self.inner, self.steps, self.slow = inner, 0, {}
        self.param_groups, self.defaults = inner.param_groups, inner.defaults

    @property
    def state(self):
        return self.inner.state

    def zero_grad(self, set_to_none=True):
        self.inner.zero_grad(set_to_none)

    def state_dict(self):
        return self.inner.state_dict() | {"slow": self.slow}

    def step(self, closure=None):
        loss = self.inner.step(closure)
        self.steps += 1
        if self.steps % 2 == 0:
            with torch.no_grad():
                for index, parameter in enumerate(self.param_groups[0]["params"]):
                    parameter.copy_(self.slow.setdefault(index, parameter.clone()).lerp_(parameter, 0.5))
        return loss


class ScheduleFree(torch.optim.Optimizer):
    """The weights stand at an average between steps, and are moved elsewhere for the closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        for parameter in parameters:
            parameter.lerp_(self.state[parameter].setdefault("z", parameter.clone()), 0.1)
        with torch.enable_grad():
            loss = closure and closure()
        for parameter in parameters:
            parameter.lerp_(self.state[parameter]["z"], 1 - 1 / 0.9)
            if parameter.grad is not None:
                parameter.lerp_(self.state[parameter]["z"].sub_(parameter.grad, alpha=self.defaults["lr"]), 0.5)
        return loss


class Sam(torch.optim.Optimizer):
    """Climbs along the gradients that it finds, and descends along those that the closure gives there."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-2})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is None:  # FSDP2 asks a stateless optimizer for an empty step before it is saved
            return None
        nudges = {each: 0.05 * each.grad for each in self.param_groups[0]["params"] if each.grad is not None}
        for parameter, nudge in nudges.items():
            parameter.add_(nudge)
        self.zero_grad()
        with torch.enable_grad():
            loss = closure()
        for parameter, nudge in nudges.items():
            parameter.sub_(nudge).sub_(parameter.grad, alpha=self.defaults["lr"])
        return loss


MAKERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.9),
    "adam": functools.partial(torch.optim.Adam, lr=1e-2),
    "fused": functools.partial(torch.optim.AdamW, lr=1e-2, fused=True),
    "odd state": functools.partial(OddState, lr=1e-2),
    "lookahead": lambda parameters: Lookahead(torch.optim.Adam(parameters, 1e-2)),
    "schedule-free": ScheduleFree,
    "sam": Sam,
    "zero": functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.Adam, lr=1e-2),
}
