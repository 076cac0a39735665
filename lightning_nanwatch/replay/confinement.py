"""Keep a replay from having effects outside the process, and see which objects outside the model it changes.

An audit hook sees files being opened or renamed, sockets and processes. A profile function sees the calls that are not
audited, such as a write to a file that is open already. Both stop the call before it has an effect. Most steps print or
log something, and are replayed all the same: those calls are made to do nothing.
"""

import builtins
import contextlib
import cProfile
import dis
import functools
import gc
import inspect
import io
import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from lightning_nanwatch.base import signals, torch_internals
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.diagnosis import source_location
from lightning_nanwatch.replay import internals
from lightning_nanwatch.state.undo_point import UndoPoint

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_STORES = {dis.opmap[name] for name in ("STORE_ATTR", "STORE_SUBSCR")}
_MUTATORS = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "clear", "add_"})
_MOST_CODES = 20_000
Watcher = Callable[["Confinement", FrameType], None]
_WATCHERS: dict[int, tuple[CodeType, Watcher | None]] = {}
_ACTIVE: dict[int, "Confinement"] = {}
"""By thread."""


class Refused(BaseException):
    """Ends a replay before a call that would get out, through any ``except Exception`` of the step's."""


def obstacle() -> str | None:
    """Python has one profile function for a thread, and not every profiler's can be put back."""
    owner = sys.getprofile()
    can_take_over = owner is None or isinstance(owner, cProfile.Profile) or callable(owner)
    return None if can_take_over else "a profiler is recording Python's calls, so a replay could not be kept inside"


class Confinement:
    """Enter it around the user's code. It refuses side effects, and restores the other objects that change."""

    def __init__(self, modules: Iterable[nn.Module] = (), *, stops: bool = True) -> None:
        """``modules`` are put back by others. Without ``stops`` a way out is only noted."""
        self.reason: str | None = None
        """Afterwards, what the code did to get out, and where."""
        self.changed: list[object] = []
        """Afterwards, the objects outside ``modules`` whose methods changed them. They have been put back."""
        self._modules, self._stops = {id(module): module for module in modules}, stops
        self._seen: dict[int, tuple[object, UndoPoint | None]] = {}
        self._patches = Patches()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """``Refused`` comes out of it."""
        _add_audit_hook()
        signals.hold()  # a handler would be confined too
        with self._patches as patches:
            patches.enter_context(shared("confinement", _process_wide()))
            patches.callback(self._put_back)
            patches.callback(_ACTIVE.pop, threading.get_ident())
            _ACTIVE[threading.get_ident()] = self
            owner = sys.getprofile()
            if isinstance(owner, cProfile.Profile):
                owner.disable()
            patches.callback(owner.enable if isinstance(owner, cProfile.Profile) else lambda: sys.setprofile(owner))
            sys.setprofile(self._profile)
            try:
                yield
            finally:
                sys.setprofile(None)

    def close_iterators(self, patches: Patches) -> None:
        """A ``for`` loop or ``islice`` draws from a module's iterator without a call that could be seen."""
        for module in self._modules.values() if self._stops else ():
            if not type(module).__module__.startswith("torch.nn."):
                for name, value in list(vars(module).items()):
                    draw = getattr(type(value), "__next__", None)
                    if draw and not isinstance(draw, FunctionType) and not isinstance(value, io.IOBase):
                        patches.set(module, name, iter(functools.partial(self.refuse, internals.DRAWS), ...))

    def refuse(self, what: str) -> None:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not source_location.run_as_step.__code__:
            if _module_of(frame).startswith(internals.KEEP_CACHES):
                return
            frame = frame.f_back
        self.reason = self.reason or f"{what} at {source_location.users_line()}"
        if self._stops:
            raise Refused

    def refuse_unless_new(self, what: str, target: object) -> None:
        is_inside = _is_new(target) and not isinstance(target, os.PathLike)
        if not is_inside and not any(target is stream for stream in _terminal_streams()):
            self.refuse(what)

    def keep(self, frame: FrameType) -> None:
        """Make an undo point of the ``self`` of a method that may change it."""
        target = frame.f_locals.get("self")
        if id(target) in self._seen or id(target) in self._modules or type(getattr(target, "__dict__", 0)) is not dict:
            return
        if _is_below_the_step(frame):
            return
        self._seen[id(target)] = target, None
        # Lightning's logged values are restored anyway.
        if not source_location.is_framework(type(target).__module__) and not _is_new(target):
            with torch_internals.no_modes():
                point = UndoPoint.of_objects([target])
            self._patches.enter_context(point.uncopied_arrays_read_only())
            self._seen[id(target)] = target, point

    def _put_back(self) -> None:
        for target, point in reversed(self._seen.values()):
            if point is not None and point.has_changed():
                self.changed.append(target)
                point.restore()

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if event == "c_call":
                # torch.save has been looked at as a whole. It is also how a tensor is pickled into memory.
                if function.__name__ in internals.C_FUNCTIONS and frame.f_globals is not vars(torch.serialization):
                    self._on_c_call(function)
            elif event == "call":
                watcher = (_WATCHERS.get(id(frame.f_code)) or _learn_watcher(frame))[1]
                if watcher is not None:
                    watcher(self, frame)
        except BaseException:
            self._profile_again(frame)
            raise

    def _on_c_call(self, function: Any) -> None:
        owner = function.__self__
        path = f"{function.__module__ or type(owner).__module__}.{function.__name__}"
        for kind, what in internals.C_FUNCTIONS[function.__name__]:
            if isinstance(kind, type) and isinstance(owner, kind):
                return self.refuse_unless_new(what, owner) if what else None
            if isinstance(kind, str) and what and path.startswith(kind):
                return self.refuse(what)

    def _profile_again(self, frame: FrameType) -> None:
        """Python takes off a profile function that raises, and the step's ``finally`` blocks have yet to run."""
        tracer, frames = sys.gettrace(), [(caller, caller.f_trace) for caller in (frame, frame.f_back) if caller]

        def once(*_: Any) -> None:
            for caller, trace in frames:
                caller.f_trace = trace
            sys.settrace(tracer)
            sys.setprofile(self._profile)

        for caller, _ in frames:
            caller.f_trace = once
        sys.settrace(once)


def _learn_watcher(frame: FrameType) -> tuple[CodeType, Watcher | None]:
    if len(_WATCHERS) > _MOST_CODES:
        _WATCHERS.clear()
    code = frame.f_code
    return _WATCHERS.setdefault(id(code), (code, _watcher_of(code, _module_of(frame))))


def _watcher_of(code: CodeType, module: str) -> Watcher | None:
    if (module, code.co_name) in internals.PYTHON_FUNCTIONS:
        what, argument = internals.PYTHON_FUNCTIONS[module, code.co_name]
        return lambda confined, frame: confined.refuse_unless_new(what, frame.f_locals.get(argument or ""))
    # An exception would end a generator for good.
    is_method = code.co_argcount and code.co_varnames[0] == "self" or "self" in code.co_freevars
    if not is_method or code.co_flags & inspect.CO_GENERATOR:
        return None
    if code.co_name == "__next__":
        return lambda confined, frame: confined.refuse_unless_new(internals.DRAWS, frame.f_locals.get("self"))
    is_own = not source_location.is_library(module, code.co_filename)
    if not is_own and not source_location.is_framework(module) and code.co_name in internals.OF_LIBRARIES:
        return functools.partial(_before_a_library_writes, internals.OF_LIBRARIES[code.co_name])
    may_change = (
        _may_write(code) if is_own else module.startswith("torchmetrics.") and code.co_name in internals.OF_METRICS
    )
    if code.co_name in ("step", "reset"):
        return functools.partial(_before_a_step, may_change)
    return Confinement.keep if may_change else None


def _before_a_library_writes(what: str, confinement: Confinement, frame: FrameType) -> None:
    """Stopped only at the file or socket, a compressor or a connection would be left in mid-write."""
    if not isinstance(target := frame.f_locals.get("self"), nn.Module):
        confinement.refuse_unless_new(what, target)


def _before_a_step(may_change: bool, confinement: Confinement, frame: FrameType) -> None:
    """An environment's simulator keeps its state where it cannot be put back."""
    if "action_space" in dir(target := frame.f_locals.get("self")) and not isinstance(target, nn.Module):
        confinement.refuse_unless_new(internals.ACTS, target)
    if may_change:
        confinement.keep(frame)


def _may_write(code: CodeType) -> bool:
    return not _STORES.isdisjoint(code.co_code[::2]) or not _MUTATORS.isdisjoint(code.co_names)


def _is_below_the_step(frame: FrameType | None) -> bool:
    """Whether it runs as a kernel or a finalizer, as a backend written in Python does. Its state has to stay."""
    while frame and not source_location.is_library(_module_of(frame), frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and _module_of(frame).startswith(internals.BELOW_THE_STEP)


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _is_new(target: object) -> bool:
    """Whether it was made in this replay, during which nothing leaves the garbage collector's youngest generation."""
    return gc.is_tracked(target) and id(target) in map(id, reversed(gc.get_objects(0)))


def _current() -> Confinement | None:
    if (own := _ACTIVE.get(threading.get_ident())) or torch_internals.running_node() is None:
        return own
    return [None, *_ACTIVE.values()][-1]  # an accelerator's backward pass has a thread of its own


@functools.cache
def _add_audit_hook() -> None:
    """It cannot be removed, so a run that never replays has none."""
    sys.addaudithook(_audit)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _ACTIVE or event not in internals.AUDIT_EVENTS or (confinement := _current()) is None:
        return
    if event == "open" and (not args[2] & _WRITING_FLAGS or args[0] == os.devnull):
        return
    if event == "os.kill" and args[0] == os.getpid() or event == "os.mkdir" and os.path.isdir(args[0]):
        return
    confinement.refuse(internals.AUDIT_EVENTS[event])


@contextlib.contextmanager
def _process_wide() -> Iterator[None]:
    with Patches() as patches:
        if gc.isenabled():  # it would also run other objects' finalizers, which close and delete files
            gc.disable()
            patches.callback(gc.enable)
        gc.collect(0)
        _silence(patches, _current)
        # A profile function is not shown the arguments of a function that is written in C.
        patches.set(builtins, "next", functools.partial(_next, next))
        patches.set(builtins, "print", functools.partial(_print, print))
        yield


def _next(real: Callable[..., Any], iterator: Any, *default: Any) -> Any:
    caller = sys._getframe(1)
    module = _module_of(caller)
    is_machinery = source_location.is_framework(module) or module.partition(".")[0] in sys.stdlib_module_names
    numbers_its_objects = type(iterator) is itertools.count and source_location.is_installed(caller.f_code.co_filename)
    if not is_machinery and not numbers_its_objects and (confinement := _current()):
        confinement.refuse_unless_new(internals.DRAWS, iterator)
    return real(iterator, *default)


def _print(real: Callable[..., None], *values: Any, **options: Any) -> None:
    if isinstance(options.get("file"), io.IOBase) and (confinement := _current()):
        confinement.refuse_unless_new(internals.WRITES, options["file"])
    real(*values, **options)


def _terminal_streams() -> list[Any]:
    streams = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return list({id(stream): stream for stream in streams if stream is not None}.values())


def _silence(patches: Patches, applies: Callable[[], object]) -> None:
    """Until ``patches`` close, for the calls during which ``applies()``. Other threads go on logging."""
    for stream in _terminal_streams():
        for name in ("write", "writelines"):
            if hasattr(stream, "__dict__") and hasattr(stream, name):
                patches.set(stream, name, _silenced(getattr(stream, name), applies, returns=0))
    for owner, name in dict.fromkeys([(logging.Logger, "callHandlers"), *_logging_functions()]):
        own = vars(owner)[name]
        patches.callback(setattr, owner, name, own)
        if isinstance(own, classmethod | staticmethod):
            setattr(owner, name, type(own)(_silenced(own.__func__, applies)))
        else:
            setattr(owner, name, _silenced(own, applies))


def _silenced(function: Callable[..., Any], applies: Callable[[], object], returns: Any = None) -> Callable[..., Any]:
    return lambda *args, **kwargs: returns if applies() else function(*args, **kwargs)


def _logging_functions() -> Iterator[tuple[Any, str]]:
    """Of the trackers and loggers that have been imported, each with the module or class that holds it."""
    owners: list[tuple[Any, re.Pattern[str]]] = []
    for name in internals.TRACKERS:
        if module := sys.modules.get(name):
            owners += [(owner, internals.LOGS) for owner in (module, *_classes_in(module, name, len(vars(module))))]
    for (package, name), pattern in internals.LOGGER_CLASSES.items():
        if base := getattr(sys.modules.get(package), name, None):
            owners += [(cls, pattern) for cls in _with_subclasses(base)]
    for owner, pattern in owners:
        for name in _names_matching(owner, pattern, len(vars(owner))):
            if type(vars(owner).get(name)) in (FunctionType, MethodType, classmethod, staticmethod):
                yield owner, name


@functools.lru_cache(maxsize=64)
def _classes_in(module: ModuleType, package: str, size: int) -> list[type]:
    """``size`` is how many names it has, so that a module which imports lazily is searched again when it grows."""
    return [cls for cls in vars(module).values() if issubclass(type(cls), type) and cls.__module__.startswith(package)]


@functools.lru_cache(maxsize=1024)
def _names_matching(owner: Any, pattern: re.Pattern[str], size: int) -> list[str]:
    return list(filter(pattern.fullmatch, vars(owner)))


def _with_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *(subclass for child in children for subclass in _with_subclasses(child))]
