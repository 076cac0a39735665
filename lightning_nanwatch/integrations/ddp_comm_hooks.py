"""Undo what a failed step did to the state of DDP's communication hook.

PowerSGD adds each step's compression error to the next step's gradients, so one NaN would fail every later step.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.base.nesting import attributes_of
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.integrations import internals
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.state.undo_point import UndoPoint

_DEPTH = 4
_CONTAINERS = (dict, list, tuple)
_NOT_THE_HOOKS = (nn.Module, nn.Parameter, Optimizer, type)


def guard_comm_hooks(guard: Guard, wrapper: Callable[[], DistributedDataParallel | None]) -> None:
    """``wrapper`` is asked at each step, since a hook may be registered late and a precision fallback rebuilds it."""
    if guard.rescues and wrapper() is not None:
        guard.add(_UndoHookState(wrapper, guard.loop.ranks, guard.reporter))


class _SavedState:
    def __init__(self, states: list[Any], copies_large: Callable[[str, Tensor], bool]) -> None:
        self.point = UndoPoint([], copies_large)
        self._attributes: list[tuple[object, dict[str, Any]]] = []
        for name, part in _parts(states):
            if isinstance(part, (Tensor, *_CONTAINERS)):
                self.point.add(name, part, whole=True, depth=_DEPTH)  # at this depth it looks no further by itself
            else:
                self._attributes.append((part, attributes_of(part)))
        self.point.seal()

    def restore(self) -> None:
        self.point.restore()
        for owner, attributes in self._attributes:
            for name, value in attributes_of(owner).items():
                if name not in attributes:
                    delattr(owner, name)
                elif value is not attributes[name]:
                    setattr(owner, name, attributes[name])


class _UndoHookState(Plugin):
    """It keeps the state from the start of the run and from before the present step.

    A large tensor is copied only if steps write to it in place. PowerSGD replaces its error buffers instead.
    """

    def __init__(self, wrapper: Callable[[], DistributedDataParallel | None], ranks: Ranks, reporter: Reporter) -> None:
        self._wrapper, self._ranks, self._reporter = wrapper, ranks, reporter
        self._last_wrapper = wrapper()
        self._at_start: _SavedState | None = None
        self._before_step: _SavedState | None = None
        self._seen: set[str] = set()
        self._written: set[str] = set()

    def before_step(self, recorded: RecordedBatch) -> None:
        self._follow_the_wrapper()
        if states := self._states():
            self._at_start = self._at_start or _SavedState(states, lambda name, tensor: True)
            self._before_step = _SavedState(states, lambda name, _: name in self._written or name not in self._seen)

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        if failure.is_evaluation:
            return
        if plan is not None and plan.outcome == "rolled_back":
            self._reset()  # it holds what was left of the diverged gradients
        elif failure.is_dropped and self._before_step is not None:
            self._before_step.restore()
        self._follow_the_wrapper()

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        saved, self._before_step = self._before_step, None
        if saved is None:
            return
        if passed:
            self._seen = set(saved.point.tensors)
            self._written |= saved.point.changed_large()
        elif self._ranks.any(self._is_non_finite()):  # as after an overflow that the GradScaler skips by itself
            saved.restore()

    def _follow_the_wrapper(self) -> None:
        """A new wrapper has other buckets, in another dtype."""
        if self._wrapper() is not self._last_wrapper:
            self._last_wrapper = self._wrapper()
            self._reset()

    def _reset(self) -> None:
        if self._at_start is not None:
            self._at_start.restore()
            self._before_step = self._at_start
            self._reporter.action("the state of DDP's communication hook is set back to what it was at the start.")

    def _is_non_finite(self) -> bool:
        return any(isinstance(part, Tensor) and non_finite_kind(part) for _, part in _parts(self._states()))

    def _states(self) -> list[Any]:
        """A hook that is a method may keep its state in its own object. A process group has none to be seen."""
        wrapper = self._wrapper()
        hooks = [] if wrapper is None else internals.communication_hooks(wrapper)
        owners = [owner for hook, state in hooks for owner in (state, getattr(hook, "__self__", None))]
        return [owner for owner in owners if isinstance(owner, (Tensor, *_CONTAINERS)) or _is_an_object(owner)]


def _parts(value: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The tensors, containers and objects that a state is made of."""
    children: Any
    if isinstance(value, _NOT_THE_HOOKS) or depth > _DEPTH:
        return
    if isinstance(value, Tensor):
        children = ()
    elif isinstance(value, _CONTAINERS):
        children = value.items() if isinstance(value, dict) else enumerate(value)
    elif _is_an_object(value):
        children = attributes_of(value).items()
    else:
        return
    yield name, value
    for key, child in children:
        yield from _parts(child, f"{name}[{key!r}]", depth + 1)


def _is_an_object(value: object) -> bool:
    """The Trainer and the logger that a state may refer to are not part of it."""
    library = type(value).__module__.partition(".")[0]
    is_foreign = library in ("builtins", "logging") or "lightning" in library or isinstance(value, _NOT_THE_HOOKS)
    return not is_foreign and bool(attributes_of(value))
