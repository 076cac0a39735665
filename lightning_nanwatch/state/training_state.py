"""Where a run keeps what it has learnt (model, optimizers, averages of the weights), and copies of its schedulers."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.nesting import leaves_in
from lightning_nanwatch.base.optimizers import with_inner_optimizers

_NOT_STATE = ("state", "param_groups", "defaults", "_all_state_dicts")
"""An optimizer's attributes that are no averages. The last is ZeRO's copy of all ranks' state."""
FRAMEWORK_PACKAGES = {"lightning", "pytorch_lightning", "lightning_nanwatch", "torch", "logging"}
"""Through objects of these packages, a search would reach the whole process. An engine's adapter adds its own."""
_HOLDER_DEPTH = 3
_ATOMS = frozenset({bool, int, float, str, type(None)})
T = TypeVar("T")
_SCHEDULE_DEPTH = 8


def _cached_walk(method: Callable[["Inventory"], T]) -> Callable[["Inventory"], T]:
    @functools.wraps(method)
    def cached(self: "Inventory") -> T:
        if self._cache is None:
            return method(self)
        if method not in self._cache:
            self._cache[method] = method(self)
        return self._cache[method]

    return cached


class Inventory:
    """Lists the tensors of a run's model, optimizers and weight averages."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]] = list,
        keepers: Callable[[], Mapping[str, object]] = dict,
        *,
        outside: Mapping[str, Tensor] | None = None,
        sharded: bool = False,
    ) -> None:
        """``keepers`` gives the objects beside the model that may keep an average of it, by name.

        The parameters ``outside`` the model count as its own.
        """
        self.module, self._optimizers, self._keepers = module, optimizers, keepers
        self._outside = dict(outside or {})
        self._shards: dict[str, Tensor] | None = None
        self._cache: dict[object, Any] | None = None
        if sharded:
            self.reshard()
            self._shards = dict(module.named_parameters())

    @contextlib.contextmanager
    def cached_walks(self) -> Iterator[None]:
        """While nothing changes, each walk is made once. In a model of many modules, one costs as much as a step."""
        self._cache = {}
        try:
            yield
        finally:
            self._cache = None

    @_cached_walk
    def parameters(self) -> dict[str, Tensor]:
        """After a pass without gradients, a sharded model shows gathered weights, whose memory it frees later."""
        return dict(self.module.named_parameters() if self._shards is None else self._shards) | self._outside

    def reshard(self) -> None:
        """Have FSDP2 drop its gathered weights, so that its next pass reads the shards."""
        for module in self.module.modules():
            if any(cls.__name__ == "FSDPModule" for cls in type(module).__mro__):
                module.reshard()  # type: ignore[operator]

    @_cached_walk
    def model_tensors(self) -> dict[str, Tensor]:
        named = (*self.parameters().items(), *self.module.named_buffers())
        return {name: tensor for name, tensor in named if not is_lazy(tensor)}

    def optimizers(self) -> list[Optimizer]:
        """Those of the loop and those that they wrap. Of several that share their state, the outermost."""
        members = [member for optimizer in self._optimizers() for member in with_inner_optimizers(optimizer)]
        return list({id(member.state): member for member in reversed(members)}.values())[::-1]

    @_cached_walk
    def moments(self) -> list[tuple[str, str | None, Tensor]]:
        """Each tensor of the optimizers' state, after its name and that of its parameter if it has one."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        found = []
        for optimizer in self.optimizers():
            for key, state in optimizer.state.items():
                owner = names.get(id(key))
                label = owner or (repr(key) if isinstance(key, str | int) else "a parameter")
                path = f"{type(optimizer).__name__}.state[{label}]"
                if type(state) is dict and {*map(type, state)} <= {str} and {*map(type, state.values())} <= {Tensor}:
                    found += [(f'{path}["{name}"]', owner, tensor) for name, tensor in state.items()]
                else:
                    leaves = leaves_in(state, path, most=None)
                    found += [(name, owner, leaf) for name, leaf in leaves if isinstance(leaf, Tensor)]
        return found

    @_cached_walk
    def owners(self) -> dict[str, dict[str, Any]]:
        """The attribute tables in which an average may be kept, by the prefix of its name."""
        tables = {f"{path}.".lstrip("."): vars(module) for path, module in self.module.named_modules()}
        tables |= {f"{name}.": vars(keeper) for name, keeper in self._keepers().items()}
        return tables | {f"optimizer{index}.": vars(optimizer) for index, optimizer in enumerate(self.optimizers())}

    def holders(self) -> dict[str, dict[str, Any]]:
        """The tables of ``owners``, and those of the plain objects in them, to which an average is often left."""
        found = dict(self.owners())
        level = dict(found)
        for _ in range(_HOLDER_DEPTH):
            values = (
                (f"{prefix}{key}.", value) for prefix, table in level.items() for key, value in user_attributes(table)
            )
            level = {prefix: vars(value) for prefix, value in values if _is_plain_object(value)}
            found |= level
        return found

    @_cached_walk
    def averages(self) -> dict[str, Tensor]:
        """Copies of the weights outside the model's own tables, as models or as plain tensors."""
        own = self.model_tensors()
        shapes = WeightShapes(self.parameters().values(), own.values())
        found: dict[str, Tensor] = {}
        inside = set(map(id, self.module.modules()))
        taken = set(map(_address, (*own.values(), *(moment for *_, moment in self.moments()))))
        for prefix, table in self.owners().items():
            for key, value in user_attributes(table):
                if key not in _NOT_STATE:
                    leaves = list(leaves_in(value, prefix + key, stop_at=_is_framework_object))
                    found |= _of_other_models(leaves, inside)
                    found |= shapes.like_weights({name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)})
        return {name: tensor for name, tensor in found.items() if not tensor.is_meta and _address(tensor) not in taken}


class WeightShapes:
    """Tells a copy of the weights from other tensors, by its shape."""

    def __init__(self, parameters: Iterable[Tensor], tensors: Iterable[Tensor]) -> None:
        weights = list(filterfalse(is_lazy, parameters))
        trainable = [param for param in weights if param.requires_grad]
        flat = {(sum(map(torch.numel, trainable)),), (sum(map(torch.numel, weights)),)}
        # A vector may have a bias's length by chance, as one value for each class has.
        matrices = {tuple(param.shape) for param in weights if param.dim() > 1}
        self._distinctive = (matrices or {tuple(param.shape) for param in weights}) | flat
        self._all = {tuple(tensor.shape) for tensor in tensors} | flat

    def like_weights(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Of the tensors that one attribute or one entry of a checkpoint holds, those that copy the model's."""
        plain = {
            name: tensor
            for name, tensor in tensors.items()
            if not (is_lazy(tensor) or tensor.is_nested or torch_internals.is_overwritten(tensor))
        }
        floats = [tensor for tensor in plain.values() if tensor.is_floating_point() and tensor.grad_fn is None]
        if not any(tensor.numel() > 1 and tuple(tensor.shape) in self._distinctive for tensor in floats):
            return {}
        return {name: tensor for name, tensor in plain.items() if tuple(tensor.shape) in self._all}


def user_attributes(table: dict[str, Any]) -> list[tuple[str, Any]]:
    """The attributes that may hold something, and are not what torch keeps in every module."""
    keys = filterfalse(torch_internals.MODULE_BOOKKEEPING.__contains__, table)
    return [(key, table[key]) for key in keys if type(table[key]) not in _ATOMS]


def _of_other_models(leaves: list[tuple[str, Any]], inside: set[int]) -> dict[str, Tensor]:
    models = [(path, leaf) for path, leaf in leaves if isinstance(leaf, nn.Module) and id(leaf) not in inside]
    named = [pair for path, model in models for pair in (*model.named_parameters(path), *model.named_buffers(path))]
    return {name: tensor for name, tensor in named if not is_lazy(tensor)}


def _is_framework_object(value: object) -> bool:
    return isinstance(value, Optimizer) or str(type(value).__module__).partition(".")[0] in FRAMEWORK_PACKAGES


def _is_plain_object(value: object) -> bool:
    has_table = type(getattr(value, "__dict__", None)) is dict
    return (
        has_table and not isinstance(value, nn.Module | ModuleType | FunctionType) and not _is_framework_object(value)
    )


def _address(tensor: Tensor) -> int:
    """A ``state_dict()`` that is kept without a copy holds the live weights, under other objects."""
    local = torch_internals.local(tensor)
    plain = type(local) in (Tensor, nn.Parameter) and local.layout == torch.strided and local.numel()
    return local.data_ptr() if plain else id(tensor)


class SavedSchedule:
    """A copy of a scheduler or a scaler, without the optimizer or the model that it refers to.

    A ``state_dict`` leaves out only the scheduler's own optimizer. One that holds another scheduler holds both.
    """

    def __init__(self, owner: Any, shared: dict[int, Any] | None = None) -> None:
        self.owner = owner
        self._shared = {} if shared is None else shared
        """What is referred to and not copied, as a memo for ``deepcopy``."""
        self._shared[id(owner)] = owner
        self._groups = len(groups := _groups_of(owner))
        self._shared |= {id(item): item for item in (groups, *groups)}
        self._inner: list[SavedSchedule] = []
        self._find_shared(state := state_of(owner), _SCHEDULE_DEPTH)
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
        elif type(value).__module__.partition(".")[0] in FRAMEWORK_PACKAGES:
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


@contextlib.contextmanager
def keeping_lr_tensors(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """A learning rate that is a tensor takes its new value in place: the user, or a captured graph, holds it."""
    held = [(optimizer, [group.get("lr") for group in optimizer.param_groups]) for optimizer in optimizers]
    yield
    for optimizer, lrs in held:
        for group, lr in zip(optimizer.param_groups, lrs, strict=False):
            if isinstance(lr, Tensor):
                lr.detach().fill_(float(group["lr"]))
                group["lr"] = lr
