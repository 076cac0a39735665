"""Watch every operator of a replay, and follow each non-finite element from its origin to the symptom."""

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from lightning_nanwatch.base import errors, nesting, rng, torch_internals
from lightning_nanwatch.diagnosis import bad_inputs, blame, graph, lineage
from lightning_nanwatch.diagnosis.blame import BadArgument, Labels, origins_in
from lightning_nanwatch.diagnosis.graph import Lineage, Operand, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import Call, results_of
from lightning_nanwatch.diagnosis.source_location import Locator, Site, op_name, package_of, users_frame
from lightning_nanwatch.numerics import value_range
from lightning_nanwatch.numerics.value_range import ValueRange, non_finite_kind, range_of, real_values, real_values_of

CUSTOM_KERNEL = "custom kernel"  # the operator's name for a kernel that the dispatcher never sees, such as Triton's
_NO_VALUES = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"})
_ALLOCATIONS = _NO_VALUES - {"resize", "set"} | {"zeros", "zeros_like", "new_zeros"}
_MAX_CARRIERS = 12
_MAX_CALLERS = 4


class Tracer(torch_internals.DispatchMode):
    """An ``Observer``. After the replay, ``culprit()`` is the origin of the symptom."""

    def __init__(self, module: nn.Module, *, names_ops: bool = True, excused: frozenset[str] = frozenset()) -> None:
        """``excused`` names tensors from outside that are blamed only if nothing else can be."""
        super().__init__()
        self.origins = blame.Origins(excused)
        self.symptom: Value | None = None  # if the step raised, the last non-finite value that it examined
        self.failure: str | None = None  # the tracer's own; the step runs on unwatched, as not every pass can be left
        self.drew_other_numbers = False
        self.host_draws = lineage.HostDraws()
        self.last_test: Value | None = None  # the call behind the last mask or status that was read, or that raised
        self.was_refused = False  # the last operator raised, and does not with other numbers in its arguments
        self.breakpoints: dict[int, Callable[[FrameType], None]] = {}  # called after the operator of that number
        self._module, self._names_ops = module, names_ops
        self._locator = Locator(module)
        self._namer = _OpNamer(self._on_user_result, self._on_export)
        self._provenance = blame.Provenance()
        self._lineages = lineage.Lineages()
        self._batch: dict[str, Tensor] = {}
        self._inputs: dict[int, list[graph.StepTensor]] = {}  # by address, which survives torch.from_numpy
        self._forward: dict[int, Value | None] = {}  # by autograd's sequence number
        self._allocations = WeakKeyDictionary[UntypedStorage, Value]()
        self._compared = WeakKeyDictionary[UntypedStorage, Value]()
        self._received: set[Value] = set()
        self._symptom_origins: frozenset[int] = frozenset()
        self._item_origin: int | None = None  # of the last non-finite number that left by .item()
        self._phase = "forward"
        self._micro_batch = -1
        self._calls = 0
        self._paused = self._done = False

    def culprit(self) -> Origin | None:
        return next((self.origins[number] for number in self.origins.by_blame(self._symptom_origins)), None)

    def operators(self) -> Iterator[Value]:
        """The first result of each operator that autograd has a node for."""
        return filter(None, self._forward.values())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.host_draws.begin()
        namer = self._namer if self._names_ops else contextlib.nullcontext()
        try:
            # Autograd numbers its nodes per thread, and a device's backward pass has a thread of its own.
            with torch.autograd.set_multithreading_enabled(False), self, namer:
                yield
        finally:
            self.drew_other_numbers |= rng.may_have_drawn_other_numbers()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        op = self._namer.op
        try:
            with self.paused():
                yield
        except Exception as error:
            self.failure = self.failure or errors.describe(error)
        finally:
            self._namer.op = op

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        self._inputs = {}
        for named in graph.named_tensors(self._module, batch, state):
            if (values := real_values(named.tensor)) is not None and values.numel():
                self._inputs.setdefault(values.untyped_storage().data_ptr(), []).append(named)
        self._batch = dict(nesting.tensors_in(batch, "batch"))
        self._lineages.add_weights(self._module.parameters())
        self._lineages.add_batch(batch)
        self._micro_batch += 1
        lengths = (len(tensor) for _, tensor in nesting.tensors_in(batch) if tensor.dim() and not tensor.is_nested)
        self.origins.batch_size = next(lengths, None)  # as Lightning takes it

    def begin_phase(self, phase: str) -> None:
        self._phase = phase

    def found(self, tensor: Tensor) -> None:
        self._on_export(tensor, is_symptom=True)

    def sending(self, tensors: list[Tensor]) -> blame.SentLabels | None:
        with self._own_work():
            read = [(values, *self._read(values, values, None, recheck=True)) for values in real_values_of(tensors)]
            return self.origins.to_ranks([(values, operand.producer, labels) for values, operand, labels in read])
        return None

    def received(self, tensors: list[Tensor], sent: list[Any], kernel: str) -> None:
        with self._own_work():
            if floats := real_values_of(tensors):
                value = self._value(self._phase, floats[0], ValueRange(), kernel, self._locator.here(None, kernel))
                value.lineages = (Lineage(True, True),)  # whatever the other ranks have sent is not this batch's own
                self._received.add(value)
                self._lineages.add_weights(floats, with_data=True)
                for values, labels in zip(floats, self.origins.from_ranks(value, floats, sent), strict=True):
                    self._provenance.write(values, value, labels, is_measured=False)

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or self.failure or torch_internals.in_fake_mode() or "c10d" in func.namespace:
            return func(*args, **kwargs)
        if torch_internals.is_composite(func):
            with self:
                return torch_internals.run_composite(func, args, kwargs)
        kernel = torch_internals.kernel_name(func)
        if kernel in _NO_VALUES or func.is_view and kernel != "lift_fresh":
            self._forward.setdefault(torch_internals.newest_node_number(), None)
            if args and isinstance(args[0], nn.Parameter):  # it may have been bound since the batch began
                self._lineages.add_weights(args[:1])
            returned = func(*args, **kwargs)
        elif kernel == "copy" and self._completes_a_collective(*args[:2]):
            return func(*args, **kwargs)
        else:
            returned = self._run_traced(func, args, kwargs)
        if kernel in _ALLOCATIONS:
            with self._own_work():
                self._note_allocation(returned)
        return returned

    def _completes_a_collective(self, target: Tensor, source: Any) -> bool:
        """Gloo fills some outputs only when they are waited for, from a tensor of its own."""
        if not self._received or not isinstance(source, Tensor):
            return False
        into, out_of = ([self._provenance.read(v)[0] for v in real_values_of([side])] for side in (target, source))
        return not any(out_of) and not self._received.isdisjoint(into)

    def _run_traced(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        op = self._namer.op
        self._calls += 1
        with self._own_work():
            call = Call(func, args, kwargs)
            site = self._locator.here(op, call.kernel)
            self.host_draws.look(site)
            self.was_refused = False
        if self.failure:
            return func(*args, **kwargs)
        try:
            returned = func(*args, **kwargs)
        except Exception:
            with self._own_work():
                self._note_call(call, site, [])
                self.was_refused = func.namespace == "aten" and call.results_with(_harmless) is not None
            raise
        with self._own_work():
            self._note_call(call, site, results_of(returned, call.written))
            if self._calls in self.breakpoints and (frame := users_frame()):
                self.breakpoints[self._calls](frame)
        return returned

    def _value(self, phase: str, values: Tensor, *fields: Any) -> Value:
        return Value(phase, self._micro_batch, self._calls, values.dtype, *fields)

    def _note_call(self, call: Call, site: Site, results: list[Tensor]) -> None:
        floats = {index: values for index, values in enumerate(map(real_values, results)) if values is not None}
        ranges = {index: range_of(values) for index, values in floats.items()}
        # Code that the dispatcher never sees can have written to an input since its range was taken.
        operands, bad = self._read_inputs(call, site, recheck=not results or any(r.worst for r in ranges.values()))
        origins = self.origins.by_blame({number for argument in bad.values() for number in argument.origins})
        # The operator raised on non-finite values, or turned them into booleans, indices or a Python number.
        # A factorisation returns a status beside its factor, and the error is raised from that alone.
        if origins and (not floats or len(floats) < len(results)) and not self._done:
            self.symptom = next((operand.producer for operand in operands if operand.range.worst), self.symptom)
            self._symptom_origins = frozenset(origins)
            if call.kernel == "local_scalar_dense":
                self._item_origin = origins[0]
        phase, derivative_of, site = self._place(site)
        test = None
        if operands and (not floats or len(floats) < len(results)):
            test = Value(phase, self._micro_batch, self._calls, operands[0].dtype, ValueRange(), call.kernel, site)
        lineages = self._lineages.follow(call, site, results, test)
        weights_select = lineage.weights_select(call.read.values(), lineages)
        if test is not None:
            test.operands, test.lineages = operands, lineages
        if not floats:
            self.last_test = test or lineage.last_test(lineages)
        if call.kernel == "eq" and len(operands) == 1:
            self._compared.update(dict.fromkeys(_masks_in(results), operands[0].producer))
        selected_by = next(map(self._compared.get, _masks_in(call.live)), None) if call.kernel == "index_put" else None
        shown: set[int] = set()
        for index, values in floats.items():
            value = self._value(phase, values, ranges[index], call.kernel, site, derivative_of, operands, call.scalars)
            value.lineages, value.weights_select, value.selected_by = lineages, weights_select, selected_by
            self._forward.setdefault(torch_internals.newest_node_number(), value)
            labels = None
            if value.range.worst:
                labels = blame.label_result(call, bad, origins, index, values)
                labels = self.origins.from_operator(call, index, value, values, labels)
                shown |= value.origins
            self._provenance.write(values, value, labels)
        for origin in (self.origins[number] for number in origins if floats and phase == "forward"):
            if origin.number not in shown:
                origin.hidden_in = origin.hidden_in or value
            elif len(origin.carried_by) < _MAX_CARRIERS:
                origin.carried_by.append(value)

    def _note_allocation(self, result: Tensor) -> None:
        """All that shows of a custom kernel is the allocation of its result, by code that holds its inputs."""
        if (values := real_values(result)) is None or not (in_scope := _tensors_in_scope()):
            return
        floats = [local for local in real_values_of(in_scope) if local.numel()]
        if any(self._lineages.of(local).from_weights for local in floats):
            self._lineages.add_weights([values], with_data=True)
        # An earlier result of the same kernel has not been written yet.
        known = [local for local in floats if self._provenance.read(local)[0] or self._input_at(local)]
        site = self._locator.here(CUSTOM_KERNEL, "")
        read = [(local, *self._read(local, local, site, recheck=False)) for local in known]
        phase, derivative_of, site = self._place(site)
        value = self._value(phase, values, ValueRange(), "", site, derivative_of, tuple(arg for _, arg, _ in read))
        value.origins = frozenset(number for local, _, labels in read for number in origins_in(labels, local))
        self._allocations[values.untyped_storage()] = value

    def _place(self, site: Site) -> tuple[str, Value | None, Site]:
        """The phase of the running operator, the forward operator whose derivative it computes, and its site."""
        if (node := torch_internals.running_node()) is None:
            return self._phase, None, site
        number, name = node
        if name.endswith("CopySlices"):  # made after the in-place operator that it wraps
            number = max((earlier for earlier in self._forward if earlier < number), default=number)
        forward = self._forward.get(number)
        first = forward and forward.site or Site(name.rpartition(":")[2].partition("Backward")[0].lower())
        if not site.recomputed and not site.in_derivative:
            return "backward", forward, first
        # The stack ends at autograd's engine. What lay beyond it is known from the forward pass.
        site = replace(site, module=first.module if site.module is None else site.module)
        if site.file is None:
            site = replace(site, file=first.file, line=first.line, caller=first.caller, package=first.package)
        return ("forward", None, site) if site.recomputed else ("backward", forward, site)

    def _read_inputs(self, call: Call, site: Site, recheck: bool) -> tuple[tuple[Operand, ...], dict[int, BadArgument]]:
        operands, bad = [], {}
        for index, tensor in call.read.items():
            if (live := real_values(tensor)) is None or (values := real_values(call.leaves[index])) is None:
                continue
            operand, labels = self._read(live, values, site, recheck=recheck, is_literal=call.kernel == "lift_fresh")
            operands.append(operand)
            if labels is not None:
                labels = labels.clone() if isinstance(labels, Tensor) and call.written else labels
                bad[index] = BadArgument(labels, origins_in(labels, values), operand.range.has_finite)
        # A number that left by .item() comes back as a Python scalar. An infinite one is more likely a mask's.
        for index, leaf in enumerate(call.leaves):
            if self._item_origin is not None and isinstance(leaf, float) and math.isnan(leaf):
                bad[index] = BadArgument(self._item_origin, frozenset({self._item_origin}), has_finite=False)
        return tuple(operands), bad

    def _read(
        self, live: Tensor, values: Tensor, reader: Site | None, *, recheck: bool, is_literal: bool = False
    ) -> tuple[Operand, Labels | None]:
        """``live`` says which tensor this is, and ``values`` what it held before the operator ran."""
        producer, is_as_made, labels = self._provenance.read(live)
        is_current = producer and is_as_made and (producer.range.worst or not recheck or not non_finite_kind(values))
        found = producer.range if producer and is_current else range_of(values)
        if producer and (labels is not None or not found.worst):
            return Operand(producer, found, values.dtype, tuple(values.shape)), labels if found.worst else None
        named = None
        if found.worst and (made := self._allocations.get(live.untyped_storage())):
            # A custom kernel that was given a fault passes it on. One that was given only masks has made its own.
            faults = [number for number in self.origins.by_blame(made.origins) if not self.origins[number].is_intended]
            producer = self._value(made.phase, values, found, "", made.site, made.derivative_of, made.operands)
            producer.origins = frozenset(faults[:1])
            labels = faults[0] if faults else None
        else:
            if named := self._input_at(live):
                producer = replace(self._value(named.phase, values, found), name=named.name)
            else:
                producer = self._value("forward", values, found, "lift_fresh" if is_literal else "", reader)
                labels = self._item_origin if is_literal and found.worst == "nan" and values.numel() == 1 else None
            producer.lineages = (self._lineages.of(live),)
        if found.worst and labels is None:
            count = len(self.origins)
            labels = self.origins.from_outside(producer, values, named)
            for origin in self.origins[count:] if named and named.phase == "input" else ():
                origin.evidence.pattern = bad_inputs.pattern_in(producer.name or "", self._batch)
        self._provenance.write(live, producer, labels)
        return Operand(producer, found, values.dtype, tuple(values.shape)), labels

    def _input_at(self, values: Tensor) -> graph.StepTensor | None:
        sharing = self._inputs.get(values.untyped_storage().data_ptr(), [])
        # A recurrent layer keeps all its weights in one storage.
        return min(sharing, key=lambda named: len(sharing) > 1 and not non_finite_kind(named.tensor), default=None)

    def _on_user_result(self, result: Any) -> None:
        """``linear`` folds the batch into other dimensions, and only its own result has the samples as rows again."""
        if not self._paused and (newest := self.origins.newest):
            with self._own_work():
                has_rows = isinstance(result, Tensor) and result.dim() and not result.is_nested
                if has_rows and len(result) == self.origins.batch_size and len(newest) == 1:
                    newest[0].rows = value_range.bad_rows(result)
                newest.clear()

    def _on_export(self, tensor: Tensor, *, is_symptom: bool = False) -> None:
        """Code outside torch, such as scipy's, is about to read the tensor, and may raise on it."""
        is_watching = not self._paused and not self._done
        with self._own_work():
            if is_symptom or is_watching and non_finite_kind(tensor):
                (values,) = real_values_of([tensor])
                operand, labels = self._read(values, values, None, recheck=True)
                self.symptom = operand.producer
                self._symptom_origins = origins_in(labels, values)
                self._done |= is_symptom


class _OpNamer(TorchFunctionMode):
    """Knows the running call as the user wrote it: ``linear``, where the dispatcher says ``addmm``."""

    def __init__(self, on_result: Callable[[Any], None], on_export: Callable[[Tensor], None]) -> None:
        super().__init__()
        self.op: str | None = None
        self._on_result, self._on_export = on_result, on_export

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = op_name(getattr(func, "__name__", ""))
        if op in ("numpy", "array", "tolist") and args:
            self._on_export(args[0])
        self.op = None if op in ("", "backward", "grad", "get") else op
        try:
            result = func(*args, **(kwargs or {}))
            self._on_result(result if self.op else None)
            return result
        finally:
            self.op = None


def _harmless(_: int, leaf: Any) -> Any:
    return torch.full_like(leaf, blame.HARMLESS) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _masks_in(leaves: Iterable[Any]) -> list[UntypedStorage]:
    return lineage.storages(leaf for leaf in leaves if type(leaf) is Tensor and leaf.dtype == torch.bool)


def _tensors_in_scope() -> list[Tensor]:
    """The tensors of the user's code that is running, and of its callers within one ``autograd.Function``."""
    if (user := users_frame()) is None:
        return []
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    if any(package_of(frame).startswith(("torch.nn.", "torch.autograd.graph")) for frame in stack[: stack.index(user)]):
        return []  # a function of torch's is allocating, and its kernels are all seen
    callers = stack[stack.index(user) :][: _MAX_CALLERS + 2]
    first_of_torch = next((frame for frame in callers if package_of(frame).partition(".")[0] == "torch"), user)
    in_a_function = package_of(first_of_torch) == "torch.autograd.function"
    frames = callers[: callers.index(first_of_torch)] if in_a_function else [user]
    values = [value for frame in frames for value in frame.f_locals.values()]
    values += [item for value in values if type(value) in (list, tuple) for item in value]
    return list({id(value): value for value in values if isinstance(value, Tensor)}.values())
