"""Put a traced culprit into an incident's words: its place, its path to the symptom, and its cause."""

import itertools
import math
import os
from dataclasses import replace

from torch import nn

from lightning_nanwatch.diagnosis import causes
from lightning_nanwatch.diagnosis.graph import Draw, Origin, Value, owner_of
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.tracer import CUSTOM_KERNEL, Tracer
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number

_MAX_PATH = 7
_JUMP = 30.0
_COPIES = ("clone", "contiguous", "reshape", "flatten")


class Finding:
    """Exists only on the rank where the value first appeared."""

    def __init__(self, tracer: Tracer, origin: Origin, symptom: Symptom, changed: frozenset[str]) -> None:
        """``changed`` names the tensors whose values from before the step are lost."""
        self.origin = origin
        self._tracer, self._symptom, self._changed = tracer, symptom, changed
        self._was_sent = tracer.culprit() is not origin
        self._carriers = [(origin.sent_as if self._was_sent else tracer.symptom) or origin.value]
        while self._carriers[-1] is not origin.value:
            producers = [operand.producer for operand in self._carriers[-1].operands if operand.range.worst]
            carrying = [producer for producer in producers if origin.number in producer.origins] or producers
            self._carriers.append(carrying[0] if carrying else origin.value)
        self._carriers.reverse()
        # A value that the forward pass hid returns through the derivative of some operator.
        self._returns_in = next((carrier for carrier in self._carriers if carrier.phase == "backward"), None)
        self._is_hidden = symptom.kind == "gradient" and self._returns_in not in (None, origin.value)
        self._in_own_derivative = origin.value.site is not None and origin.value.site.in_derivative

    def context(self, finite_in: tuple[str, ...] = ()) -> causes.MatchContext:
        forward = self.origin.value.forward
        if forward is not self.origin.value and not self._in_own_derivative:
            for earlier in self._tracer.origins:
                if earlier.value is forward:  # the derivative fails where the value had failed unseen
                    return causes.MatchContext(earlier, forward, finite_in, is_hidden=True)
        return causes.MatchContext(self.origin, forward, finite_in, is_hidden=self._is_hidden)

    def located(self, blank: Incident, batch_indices: tuple[int, ...], module: nn.Module) -> Incident:
        value, symptom = self.origin.value, self._symptom
        if value.name in self._changed:
            reason = f"the step wrote to {value.name}, which was not copied first, so its earlier values are unknown"
            return replace(blank, cause=reason)
        batch_idx = batch_indices[min(value.micro_batch, len(batch_indices) - 1)]
        via = ["a collective"] if self._was_sent else []
        end = f"gradient of {symptom.name}" if symptom.kind == "gradient" else symptom.name
        path = (*_path(self._carriers), *via, end)
        found = replace(blank, phase=value.phase, tensor=value.name, batch_idx=batch_idx, path=path)
        site = value.site if value.kernel or value.op == CUSTOM_KERNEL else None
        if not value.kernel and self._is_hidden and self._returns_in:
            site = self._returns_in.site
        if site is not None:
            found = replace(found, module=site.module, op=site.op, caller=site.caller)
            found = replace(found, file=site.file, line=site.line, source=site.source)
        if value.phase in ("parameter", "buffer") and value.name:
            return replace(found, module=owner_of(module, value.name), samples=())
        rows = self.origin.rows if self.context().has_rows_of_samples() else ()
        return replace(found, module=value.site.module if value.site else found.module, samples=rows)

    def explained(self, incident: Incident) -> Incident:
        if incident.phase == "unknown":
            return incident
        ctx = self.context(incident.cured_in or ("float32",) if incident.is_of_precision else ())
        kind, cause, advice = ctx.explanation.kind, ctx.explanation.cause, ctx.explanation.advice
        notes = list(incident.notes)
        if kind == "overflow" and (jump := _first_jump(ctx.value)):
            notes.append(jump)
        if parameter := ctx.infinite_parameter():
            cause += f"; that goes back to the -inf in the parameter {parameter}"
            advice = causes.STARTS_AT_MINUS_INFINITY
        if incident.file and incident.source is None and os.path.isfile(incident.file):
            notes.append("the file has been edited since it was imported, so its line is not quoted")
        if self._changed:
            notes.append(f"the step writes to {listed(sorted(self._changed))}, which the replay saw as it was left")
        if operands := (ctx.value if self._in_own_derivative else ctx.forward).operands[:4]:
            cause += f". {'Inputs' if len(operands) > 1 else 'Input'}: {'; '.join(map(str, operands))}"
        tensor = parameter or incident.tensor
        selection = ctx.selection()
        emptied_by = tuple(sorted(selection.fields)) if selection and not selection.from_weights else ()
        incident = replace(incident, about_records=ctx.explanation.about_records, emptied_by=emptied_by)
        return replace(incident, kind=kind, cause=cause, advice=advice, tensor=tensor, notes=tuple(notes))

    def draws(self) -> tuple[Draw, ...]:
        """The random numbers on which the failing value may depend."""
        if self.origin.value.name is not None:
            return ()
        return (*sorted(self.context().deciding().draws, key=str), *self._tracer.host_draws.found.values())

    def batch_fields(self) -> list[str] | None:
        """The tensors of the batch that the failing value descends from, nearest first, unless it is the model's."""
        ctx = self.context()
        if not ctx.is_independent_of_weights() and ctx.explanation.kind not in causes.ZERO_KINDS:
            return None
        if (selection := ctx.selection()) and selection.fields:
            return sorted(selection.fields)
        found = [ctx.forward, *ctx.forward.ancestors(None, math.inf)]
        return list(dict.fromkeys(value.name for value in found if value.phase == "input" and value.name))


def _path(values: list[Value]) -> list[str]:
    """A short account of ``values``: both ends, and the places where an infinity became NaN."""
    values = [values[0], *(value for value in values[1:] if _label(value) not in _COPIES)]
    steps = [(label, list(group)[-1].range.worst) for label, group in itertools.groupby(values, _label)]
    turns = [index for index in range(1, len(steps)) if steps[index][1] != steps[index - 1][1]]
    keep = range(len(steps)) if len(steps) <= _MAX_PATH else {0, 1, *turns[:3], len(steps) - 1}
    words: list[str] = []
    for index, (label, worst) in enumerate(steps):
        if index in keep:
            words.append(f"{label} ({worst})" if worst and (index == 0 or index in turns) else label)
        elif words[-1] != "...":
            words.append("...")
    return words


def _label(value: Value) -> str:
    if value.site is not None and value.site.in_derivative:
        return value.site.op
    return value.name or (f"{value.op} backward" if value.op and value.phase == "backward" else value.op) or "unknown"


def _first_jump(culprit: Value) -> str | None:
    """Where the large values that reached the culprit came from, if not from the culprit itself."""
    value = max((operand.producer for operand in culprit.operands), key=lambda v: v.range.peak, default=None)
    if value is None or value.range.peak < _JUMP**2 / 10:
        return None
    floor = value.range.peak / _JUMP
    jump = None
    while (peak := value.range.peak) >= floor:
        if value.name is not None and peak > _JUMP**2:
            return f"{value.name} already reaches {number(peak)}"
        if (largest := value.largest_operand) is None:
            break
        if peak > _JUMP * largest.range.peak:
            jump = f"the magnitude first jumped in {value.site}, from {number(largest.range.peak)} to {number(peak)}"
        value = largest.producer
    return jump
