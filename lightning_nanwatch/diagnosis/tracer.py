"""Watch every operator of a replay, and follow each non-finite element from its birth."""

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import errors, torch_internals
from lightning_nanwatch.diagnosis import blame
from lightning_nanwatch.diagnosis.blame import Labels, Provenance, Taint
from lightning_nanwatch.diagnosis.collectives import Parcel, received_labels
from lightning_nanwatch.diagnosis.custom_kernels import CUSTOM_KERNEL, Allocation, Allocations, tensors_at_hand
from lightning_nanwatch.diagnosis.graph import Dependence, Operand, Origin, Value
from lightning_nanwatch.diagnosis.operator_call import Call
from lightning_nanwatch.diagnosis.origins import Origins
from lightning_nanwatch.diagnosis.source_location import Locator, Site, Spelling, users_frame
from lightning_nanwatch.diagnosis.step_inputs import Outside, batch_size_of, named_tensors
from lightning_nanwatch.diagnosis.weight_dependence import WeightFlow
from lightning_nanwatch.numerics.value_range import Span, real_values, span_of, worst_of

_NO_VALUES = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize", "set"})
_ALLOCATIONS = _NO_VALUES - {"resize", "set"} | {"zeros", "zeros_like", "new_zeros"}


class Tracer(torch_internals.DispatchMode):
    """An ``Observer``. After the replay, ``culprit()`` is the origin of the symptom."""

    def __init__(
        self,
        module: nn.Module,
        *,
        spelling: bool = True,
        excused: frozenset[str] = frozenset(),
        stop: tuple[int, Callable[[FrameType], None]] | None = None,
    ) -> None:
        """``excused`` names tensors from outside that are blamed only if nothing else can be.

        ``stop`` is an operator's number, and a function to call with the user's frame once that operator has run.
        """
        super().__init__()
        self.origins = Origins(excused)
        self.symptom: Value | None = None
        """The maker of the symptom. If the step raised, of the last non-finite tensor that it examined."""
        self.failure: str | None = None
        """A fault of the tracer's own. It then lets the step run on unwatched, since not every pass can be left."""
        self._symptom_origins: frozenset[int] = frozenset()
        self._module, self._stop, self._calls = module, stop, 0
        self._locator = Locator(module)
        self._spelling = Spelling(self._on_spelled_result, self._on_export)
        self._use_spelling = spelling
        self._provenance, self._weights = Provenance(), WeightFlow()
        self._outside = Outside([])
        self._forward: dict[int, Value | None] = {}
        self._allocations = Allocations()
        self._compared: weakref.WeakKeyDictionary[torch.UntypedStorage, Value] = weakref.WeakKeyDictionary()
        self._done = False
        self._received: set[Value] = set()
        self._number_read: Taint | None = None
        self._phase, self._batch, self._paused = "forward", -1, False

    def culprit(self) -> Origin | None:
        return next((self.origins[number] for number in self.origins.by_guilt(self._symptom_origins)), None)

    def forward_value(self, value: Value) -> Value:
        """The operator of the forward pass that ``value`` is a derivative of, through a double backward too."""
        while value.derivative_of is not None:
            value = value.derivative_of
        return value

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # Autograd numbers its nodes per thread, and a device's backward pass has a thread of its own.
        with torch.autograd.set_multithreading_enabled(False), self:
            with self._spelling if self._use_spelling else contextlib.nullcontext():
                yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def begin_batch(self, batch: Any, state: dict[str, Tensor]) -> None:
        self._outside = Outside(named_tensors(self._module, batch, state))
        self._weights.add(self._module.parameters())
        self._batch += 1
        self.origins.batch_size = batch_size_of(batch)

    def begin_phase(self, phase: str) -> None:
        self._phase = phase

    def found(self, tensor: Tensor) -> None:
        with self._own_work():
            self._take_for_symptom(tensor)
            self._done = True

    def _take_for_symptom(self, tensor: Tensor) -> None:
        values = real_values(tensor)
        assert values is not None
        operand, labels = self._read(values, values, None, recheck=True)
        assert labels is not None
        self.symptom, self._symptom_origins = operand.maker, blame.origins_in(labels, values)

    def sending(self, tensors: list[Tensor]) -> Parcel | None:
        with self._own_work():
            floats = [values for each in tensors if (values := real_values(each)) is not None]
            read = [(values, *self._read(values, values, None, recheck=True)) for values in floats]
            sent = {
                number: operand.maker
                for values, operand, labels in read
                if labels is not None
                for number in blame.origins_in(labels, values)
            }
            for number, maker in sent.items():
                self.origins[number].sent_as = self.origins[number].sent_as or maker
            meant = {number: self.origins[number].meant for number in self.origins.by_guilt(sent)}
            return Parcel.of([(values, labels) for values, _, labels in read], meant) if sent else None
        return None

    def received(self, tensors: list[Tensor], parcels: list[Any], kernel: str) -> None:
        with self._own_work():
            floats = [values for each in tensors if (values := real_values(each)) is not None]
            if floats:
                value = Value(
                    self._phase, self._batch, floats[0].dtype, Span(), kernel, self._locator.here(None, kernel)
                )
                self._received.add(value)
                value.dependence = Dependence((True,))  # whatever the other ranks have sent, it is not this batch's own
                self._weights.add(floats)
                labels = received_labels(floats, parcels, self.origins, value, kernel)
                for values, own in zip(floats, labels, strict=True):
                    self._provenance.write(values, value, own, measured=False)

    def operate(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._paused or self.failure or torch_internals.is_faking() or "c10d" in func.namespace:
            return func(*args, **kwargs)
        if torch_internals.is_composite(func):
            with self:
                return torch_internals.run_composite(func, args, kwargs)
        kernel = torch_internals.kernel_name(func)
        returned = self._traced(func, kernel, args, kwargs)
        if kernel in _ALLOCATIONS:
            with self._own_work():
                self._note_allocation(returned)
        return returned

    def _traced(self, func: Any, kernel: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kernel in _NO_VALUES or func.is_view and kernel != "lift_fresh":
            self._forward.setdefault(torch_internals.newest_node_number(), None)
            if args and isinstance(args[0], nn.Parameter):  # it may have been bound since the batch began
                self._weights.add(args[:1])
            return func(*args, **kwargs)
        if kernel == "copy" and self._completes_a_collective(*args[:2]):
            return func(*args, **kwargs)
        spelled, self._calls = self._spelling.name, self._calls + 1
        with self._own_work():
            call = Call(func, args, kwargs)
            site = self._locator.here(spelled, kernel)
        if self.failure:
            return func(*args, **kwargs)
        try:
            returned = func(*args, **kwargs)
        except Exception:
            with self._own_work():
                self._note(call, site, [])
            raise
        with self._own_work():
            self._note(call, site, call.results(returned, call.written))
            if self._stop and self._stop[0] == self._calls and (frame := users_frame()):
                self._stop[1](frame)
        return returned

    @contextlib.contextmanager
    def _own_work(self) -> Iterator[None]:
        spelled = self._spelling.name
        try:
            with self.paused():
                yield
        except Exception as error:
            self.failure = self.failure or errors.described(error)
        finally:
            self._spelling.name = spelled

    def _note(self, call: Call, site: Site, results: list[Tensor]) -> None:
        floats = [
            (index, values) for index, result in enumerate(results) if (values := real_values(result)) is not None
        ]
        spans = [span_of(values) for _, values in floats]
        # Code that the dispatcher never sees can have spoiled an input since its span was taken.
        operands, taints = self._read_inputs(call, site, recheck=not results or any(span.worst for span in spans))
        origins = frozenset().union(*(taint.origins for taint in taints))
        # A factorisation returns a status beside its factor, and the error is raised from that alone.
        if origins and (not floats or len(floats) < len(results)) and not self._done:
            self._note_examination(call, operands, taints, origins)
        phase, derivative_of, site = self._place(site)
        dependence = self._weights.follow(call, results)
        experiments = blame.Experiments(call, taints, self.origins.by_guilt(origins))
        shown: set[int] = set()
        selected_by = self._follow_masks(call, operands, results)
        for (index, values), span in zip(floats, spans, strict=True):
            value = Value(phase, self._batch, values.dtype, span, call.kernel, site, None, operands, call.scalars)
            value.derivative_of, value.number = derivative_of, self._calls
            value.dependence, value.selected_by = dependence, selected_by
            self._forward.setdefault(torch_internals.newest_node_number(), value)
            labels = None
            if span.worst:
                labels = self.origins.settle(call, index, value, values, experiments.labels(index, values))
                shown |= value.origins
            self._provenance.write(values, value, labels)
        if floats and phase == "forward":
            self.origins.passed(value, shown=origins & shown, hidden=origins - shown)

    def _follow_masks(self, call: Call, operands: tuple[Operand, ...], results: list[Tensor]) -> Value | None:
        """What was compared with a number to make the mask that this operator writes through."""
        if call.kernel == "eq" and len(operands) == 1:
            self._compared.update(dict.fromkeys(_masks_in(results), operands[0].maker))
        return next(map(self._compared.get, _masks_in(call.live)), None) if call.kernel == "index_put" else None

    def _note_allocation(self, result: Tensor) -> None:
        if (values := real_values(result)) is None or not (at_hand := tensors_at_hand()):
            return
        floats = [each for each in map(real_values, at_hand) if each is not None and each.numel()]
        # An earlier result of the same kernel has not been written yet.
        if any(map(self._weights.is_derived, floats)):
            self._weights.add([values])
        known = [each for each in floats if self._provenance.maker(each) or self._outside.find(each)]
        site = self._locator.here(CUSTOM_KERNEL, "")
        read = [(each, *self._read(each, each, site, recheck=False)) for each in known]
        origins = [blame.origins_in(labels, each) for each, _, labels in read if labels is not None]
        phase, derivative_of, site = self._place(site)
        operands = tuple(operand for _, operand, _ in read)
        self._allocations[values.untyped_storage()] = Allocation(
            site, phase, derivative_of, operands, frozenset().union(*origins)
        )

    def _written_unseen(self, allocation: Allocation, values: Tensor, span: Span) -> tuple[Value, Labels | None]:
        """A kernel that was given a fault passes it on. One that was given none, or only masks, has made its own."""
        maker = Value(allocation.phase, self._batch, values.dtype, span, "", allocation.site, None, allocation.operands)
        maker.derivative_of, maker.number = allocation.derivative_of, self._calls
        faults = [number for number in self.origins.by_guilt(allocation.origins) if not self.origins[number].meant]
        if not faults:
            return maker, None
        maker.origins = frozenset(faults[:1])
        return maker, faults[0]

    def _completes_a_collective(self, target: Tensor, source: Any) -> bool:
        """Gloo fills some outputs only when they are waited for, from a tensor of its own."""
        if not self._received or not isinstance(source, Tensor):
            return False
        makers = [
            values if values is None else self._provenance.maker(values)
            for values in map(real_values, (target, source))
        ]
        return makers[1] is None and makers[0] in self._received

    def _place(self, site: Site) -> tuple[str, Value | None, Site]:
        node = torch_internals.running_node()
        if node is None:
            return self._phase, None, site
        number, name = node
        if name.endswith("CopySlices"):  # made after the in-place operator that it wraps
            number = max((earlier for earlier in self._forward if earlier < number), default=number)
        forward = self._forward.get(number)
        first = forward and forward.site or Site(name.rpartition(":")[2].partition("Backward")[0].lower())
        if not site.recomputed and not site.in_derivative:
            return "backward", forward, first
        # The stack ends at autograd's engine. What lay beyond it is known from the forward pass.
        site = dataclasses.replace(site, module=first.module if site.module is None else site.module)
        if site.file is None:
            site = dataclasses.replace(
                site, file=first.file, line=first.line, caller=first.caller, package=first.package
            )
        return ("forward", None, site) if site.recomputed else ("backward", forward, site)

    def _read_inputs(self, call: Call, site: Site, *, recheck: bool) -> tuple[tuple[Operand, ...], list[Taint]]:
        operands, taints = [], []
        for position in call.inputs:
            live, values = real_values(call.live[position]), real_values(call.leaves[position])
            assert live is not None and values is not None
            operand, labels = self._read(live, values, site, recheck=recheck, fresh=call.kernel == "lift_fresh")
            operands.append(operand)
            if labels is not None:
                labels = labels.clone() if isinstance(labels, Tensor) and call.written else labels
                taints.append(Taint(position, labels, blame.origins_in(labels, values), not operand.span.has_finite))
        if self._number_read is not None:
            # A number that left by .item() comes back as a Python scalar. An infinite one is more likely a mask's.
            for position, leaf in enumerate(call.leaves):
                if isinstance(leaf, float) and math.isnan(leaf):
                    taints.append(dataclasses.replace(self._number_read, position=position))
        return tuple(operands), taints

    def _read(
        self, live: Tensor, values: Tensor, reader: Site | None, *, recheck: bool, fresh: bool = False
    ) -> tuple[Operand, Labels | None]:
        """``live`` says which tensor this is, and ``values`` what it held before the operator ran."""
        maker = self._provenance.maker(live)
        as_made = maker is not None and self._provenance.is_as_made(live)
        if maker is not None and as_made and (maker.span.worst or not recheck or not worst_of(values)):
            span = maker.span
        else:
            span = span_of(values)
        labels = self._provenance.labels(live) if span.worst else None
        allocation = self._allocations.get(live.untyped_storage()) if span.worst and labels is None else None
        if allocation is not None:
            maker, labels = self._written_unseen(allocation, values, span)
            labels = self.origins.from_outside(maker, values, None) if labels is None else labels
            self._provenance.write(live, maker, labels)
        elif maker is None or span.worst and labels is None:
            named = self._outside.find(live)
            maker = Value(named.phase if named else "forward", self._batch, values.dtype, span, number=self._calls)
            maker.name, maker.site = (named.name, None) if named else (None, reader)
            maker.dependence = Dependence((self._weights.is_derived(live),))
            maker.kernel = "lift_fresh" if fresh and not named else ""
            if span.worst and not named and fresh and values.numel() == 1 and self._number_read is not None:
                labels = self._number_read.labels if span.worst == "nan" else None
            if span.worst and labels is None:
                labels = self.origins.from_outside(maker, values, named)
            self._provenance.write(live, maker, labels)
        return Operand(maker, span, values.dtype, tuple(values.shape)), labels

    def _note_examination(
        self, call: Call, operands: tuple[Operand, ...], taints: list[Taint], origins: frozenset[int]
    ) -> None:
        """The operator raised on non-finite values, or turned them into booleans, indices or a Python number."""
        self.symptom = next((operand.maker for operand in operands if operand.span.worst), self.symptom)
        self._symptom_origins = origins
        if call.kernel == "local_scalar_dense":
            first = self.origins.by_guilt(origins)[0]
            self._number_read = Taint(0, first, frozenset({first}), total=True)

    def _on_spelled_result(self, result: Any) -> None:
        if not self._paused and self.origins.newest:
            with self._own_work():
                self.origins.take_rows_from(result)

    def _on_export(self, tensor: Tensor) -> None:
        """Code outside torch, such as scipy's, is about to read the tensor, and may raise on it."""
        if not self._paused and not self._done:
            with self._own_work():
                if worst_of(tensor):
                    self._take_for_symptom(tensor)


def _masks_in(leaves: Iterable[Any]) -> list[torch.UntypedStorage]:
    plain = (leaf for leaf in leaves if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested)
    return [leaf.untyped_storage() for leaf in plain if leaf.dtype == torch.bool]
