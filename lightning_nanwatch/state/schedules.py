"""Copy and put back a scheduler or a scaler, without copying the optimizer or the model that it refers to."""

import copy
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.state.inventory import MACHINERY

_DEPTH = 8


class SavedSchedule:
    """A ``state_dict`` leaves out only the scheduler's own optimizer. One that holds another scheduler holds both."""

    def __init__(self, owner: Any, shared: dict[int, Any] | None = None) -> None:
        self.owner = owner
        self._shared = {} if shared is None else shared
        """What is referred to and not copied, as a memo for ``deepcopy``."""
        self._shared[id(owner)] = owner
        self._groups = len(groups := _groups_of(owner))
        self._shared |= {id(each): each for each in (groups, *groups)}
        self._inner: list[SavedSchedule] = []
        self._find_shared(state := state_of(owner), _DEPTH)
        self._state = copy.deepcopy(state, dict(self._shared))

    def restore(self) -> None:
        load(self.owner, copy.deepcopy(self._state, dict(self._shared)), self._groups)
        for inner in self._inner:
            inner.restore()

    def _find_shared(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._shared or type(value) is Tensor:
            return
        if isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                self._find_shared(item, depth - 1)
        elif isinstance(value, Optimizer | nn.Module | nn.Parameter | FunctionType | MethodType | ModuleType | type):
            self._shared[id(value)] = value
        elif hasattr(value, "optimizer") and hasattr(type(value), "load_state_dict"):
            self._inner.append(SavedSchedule(value, self._shared))
        elif type(value).__module__.partition(".")[0] in MACHINERY:
            self._shared[id(value)] = value
        elif hasattr(value, "__dict__"):
            self._find_shared(vars(value), depth - 1)


def state_of(owner: Any) -> dict[str, Any]:
    """Past any ``state_dict`` that has been set on the instance, which would be part of its own result."""
    method = getattr(type(owner), "state_dict", None)
    state = method(owner) if method else owner.state_dict()
    return {key: value for key, value in state.items() if key != "state_dict"}


def load(owner: Any, state: dict[str, Any], groups: int) -> None:
    """``state`` is from a time with so many parameter groups. Those that have been added keep their entries."""
    now = len(_groups_of(owner))
    owner.load_state_dict(_extended(state, state_of(owner), groups, now) if now > groups else state)


def _groups_of(owner: Any) -> list[dict[str, Any]]:
    return getattr(getattr(owner, "optimizer", None), "param_groups", [])


def _extended(old: Any, live: Any, groups_then: int, groups_now: int) -> Any:
    if type(old) is dict and type(live) is dict:
        return {key: _extended(value, live.get(key), groups_then, groups_now) for key, value in old.items()}
    if type(old) is not list or type(live) is not list:
        return old
    items = [_extended(*pair, groups_then, groups_now) for pair in zip(old, live, strict=False)]
    is_per_group = len(old) == groups_then and groups_then < len(live) <= groups_now
    return items + (live if is_per_group else old)[len(items) :]
