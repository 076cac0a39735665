"""One call of a torch function as a function mode sees it, which can be made again with other arguments."""

import dataclasses
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_REFLECTED = frozenset({"__rsub__", "rsub", "__rpow__", "__rdiv__", "__rtruediv__"})
_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__ipow__", "__idiv__", "__itruediv__"})
_OVERRIDE_CHECKS = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")


@dataclass(frozen=True)
class Invocation:
    func: Callable[..., Any]
    op: str
    """As a site spells it."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Callable[..., Any], op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Invocation":
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {name: each for name, each in kwargs.items() if name != "input"}
        return cls(func, op, tuple(args), kwargs)

    def __call__(self, *first: Any) -> Any:
        """The result with these in place of the first arguments."""
        return self.func(*first, *self.args[len(first) :], **self.kwargs)

    @property
    def x(self) -> Tensor:
        return self.args[0]

    @property
    def takes_reals(self) -> bool:
        """Whether the first argument is an ordinary tensor of floats."""
        return bool(self.args) and is_real(self.args[0])

    @property
    def is_reflected(self) -> bool:
        """Whether the first argument is the right-hand side, as in ``1 - x``."""
        return self.func.__name__ in _REFLECTED

    @property
    def is_in_place(self) -> bool:
        name = self.func.__name__
        return name in _AUGMENTED or name.endswith("_") and not name.endswith("__")

    def out_of_place(self) -> "Invocation":
        return dataclasses.replace(self, func=getattr(Tensor, self.op), args=(self.x.clone(), *self.args[1:]))

    def argument(self, position: int, *names: str) -> Any:
        """``None`` if it was not given."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), None)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> Any:
        """The result when each tensor among the arguments goes through ``convert``."""

        def converted(value: Any) -> Any:
            return convert(value) if isinstance(value, Tensor) else value

        return self.func(*map(converted, self.args), **{name: converted(each) for name, each in self.kwargs.items()})

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]


def is_real(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_floating_point()
        and value.layout == torch.strided
        and not value.is_nested
    )


def opened(mode: TorchFunctionMode, func: Any, kinds: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of torch's Python functions so that ``mode`` sees the calls inside, which it otherwise does not."""
    if not isinstance(func, types.FunctionType) or any(each is not Tensor for each in kinds):
        return func(*args, **kwargs)
    with mode:
        if redispatch := getattr(torch.overrides, "redispatch_function", None):
            return redispatch(func, kinds, args, kwargs)
        return _without_override_checks(func)(*args, **kwargs)


@functools.lru_cache(maxsize=64)
def _without_override_checks(func: types.FunctionType) -> Callable[..., Any]:
    """For releases of torch that cannot redispatch: a copy that does not hand itself to the mode again."""
    names = func.__globals__ | dict.fromkeys(_OVERRIDE_CHECKS, lambda *_: False)
    copy = types.FunctionType(func.__code__, names, func.__name__, func.__defaults__, func.__closure__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy
