"""Put a culprit into words, on the rank where it was born.

What the graph says beyond the culprit: the way to the symptom, and where the magnitudes first grew.
"""

import dataclasses
import itertools
import os

from torch import nn

from lightning_nanwatch.diagnosis import causes, weight_dependence
from lightning_nanwatch.diagnosis.custom_kernels import CUSTOM_KERNEL
from lightning_nanwatch.diagnosis.graph import Origin, Value
from lightning_nanwatch.diagnosis.protocols import Symptom
from lightning_nanwatch.diagnosis.source_location import Site
from lightning_nanwatch.diagnosis.stable_ops import verify
from lightning_nanwatch.diagnosis.stable_ops.matchers import MatchContext
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.diagnosis.step_inputs import owner_of
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import number

_LONGEST_PATH = 7
_JUMP = 30.0
_COPIES = ("clone", "contiguous", "reshape", "flatten")


def carriers(origin: Origin, symptom: Value) -> list[Value]:
    """The values that held the origin's elements, from its birth to the symptom."""
    found = [symptom]
    while found[-1] is not origin.value:
        makers = [operand.maker for operand in found[-1].operands if operand.span.worst]
        carrying = [maker for maker in makers if origin.number in maker.origins] or makers
        found.append(carrying[0] if carrying else origin.value)
    return found[::-1]


def path(values: list[Value]) -> tuple[str, ...]:
    """A short account of ``values``: both ends, and the places where an infinity became NaN."""
    values = [values[0], *(value for value in values[1:] if _label(value) not in _COPIES)]
    steps = [(label, list(group)[-1].span.worst) for label, group in itertools.groupby(values, _label)]
    turns = [index for index in range(1, len(steps)) if steps[index][1] != steps[index - 1][1]]
    keep = range(len(steps)) if len(steps) <= _LONGEST_PATH else {0, 1, *turns[:3], len(steps) - 1}
    words: list[str] = []
    for index, (label, worst) in enumerate(steps):
        if index in keep:
            words.append(f"{label} ({worst})" if worst and (index == 0 or index in turns) else label)
        elif words[-1] != "...":
            words.append("...")
    return tuple(words)


def first_jump(culprit: Value) -> str | None:
    """Where the large values that reached the culprit came from, if not from the culprit itself."""
    value = max((operand.maker for operand in culprit.operands), key=lambda maker: maker.span.peak, default=None)
    if value is None or value.span.peak < _JUMP**2 / 10:
        return None
    floor, jump = value.span.peak / _JUMP, None
    while value.span.peak >= floor:
        if value.name is not None:
            large = value.span.peak > _JUMP**2
            return f"{value.name} already reaches {number(value.span.peak)}" if large else jump
        largest = max(value.operands, key=lambda operand: operand.span.peak, default=None)
        if largest is None:
            break
        if value.span.peak > _JUMP * largest.span.peak:
            before, after = number(largest.span.peak), number(value.span.peak)
            jump = f"the magnitude first jumped in {value.site}, from {before} to {after}"
        value = largest.maker
    return jump


def fields(value: Value) -> list[str]:
    """The tensors of the batch that a value descends from, nearest first."""
    found, seen = [value], {value}
    for each in found:
        fresh = dict.fromkeys(operand.maker for operand in each.operands if operand.maker not in seen)
        seen.update(fresh)
        found.extend(fresh)
    return list(dict.fromkeys(each.name for each in found if each.phase == "input" and each.name))


def _label(value: Value) -> str:
    if value.name is not None or value.site is None:
        return value.name or "unknown"
    return value.site.op + (" backward" if value.phase == "backward" else "")


class Finding:
    def __init__(self, tracer: Tracer, origin: Origin, symptom: Symptom, changed: frozenset[str]) -> None:
        """``changed`` names the tensors whose values from before the step are lost."""
        self.origin = origin
        self._tracer, self._symptom, self._changed = tracer, symptom, changed
        self._sent = tracer.culprit() is not origin
        self._carriers = carriers(origin, (origin.sent_as if self._sent else tracer.symptom) or origin.value)
        # A value that the forward pass hid returns through the derivative of some operator.
        self._returns = next((carrier for carrier in self._carriers if carrier.phase == "backward"), None)
        self._hidden = symptom.kind == "gradient" and self._returns not in (None, origin.value)

    def located(self, blank: Incident, batch_indices: tuple[int, ...], module: nn.Module) -> Incident:
        value, symptom = self.origin.value, self._symptom
        if value.name in self._changed:
            reason = f"the step wrote to {value.name}, which was not copied first, so its earlier values are unknown"
            return dataclasses.replace(blank, cause=reason)
        end = f"gradient of {symptom.name}" if symptom.kind == "gradient" else symptom.name
        is_state = value.phase in ("parameter", "buffer")
        site = value.site if value.kernel or value.site and value.site.op == CUSTOM_KERNEL else None
        if not value.kernel and self._hidden and self._returns:
            site = self._returns.site
        via = ["a collective"] if self._sent else []
        incident = dataclasses.replace(
            _at(blank, site),
            phase=value.phase,
            tensor=value.name,
            batch_idx=batch_indices[min(value.batch, len(batch_indices) - 1)],
            samples=() if is_state else self.origin.rows,
            path=(*path(self._carriers), *via, end),
        )
        if is_state and value.name:
            return dataclasses.replace(incident, module=owner_of(module, value.name))
        return dataclasses.replace(incident, module=value.site.module) if value.site else incident

    def explained(self, incident: Incident) -> Incident:
        if incident.phase == "unknown":
            return incident
        scene, explanation = self._read(incident.finite_in)
        origin, forward, notes = scene.clues.origin, scene.forward, list(incident.notes)
        if explanation.kind == "overflow" and (jump := first_jump(origin.value)):
            notes.append(jump)
        if parameter := causes.infinite_parameter(scene.clues):
            cause = f"{explanation.cause}; that goes back to the -inf in the parameter {parameter}"
            explanation = causes.Explanation(explanation.kind, cause, causes.STARTS_AT_MINUS_INFINITY)
            incident = dataclasses.replace(incident, tensor=parameter)
        if incident.file and incident.source is None and os.path.isfile(incident.file):
            notes.append("the file has been edited since it was imported, so its line is not quoted")
        if self._changed:
            notes.append(f"the step writes to {listed(sorted(self._changed))}, which the replay saw as it was left")
        cause = explanation.cause + _inputs(origin.value if self._is_in_own_derivative else forward)
        return dataclasses.replace(
            incident, kind=explanation.kind, cause=cause, advice=explanation.advice, notes=tuple(notes)
        )

    def candidates(self, finite_in: tuple[str, ...] = ()) -> tuple[Repair, ...]:
        """The stable forms that are worth a replay."""
        return verify.candidates(self._read(finite_in)[0])

    def is_of_the_batch(self) -> bool:
        """Whether the failing value owes nothing to the weights."""
        scene, explanation = self._read(())
        return weight_dependence.is_of_the_batch(scene.clues.origin, scene.forward, explanation.kind)

    def fields(self) -> list[str] | None:
        """The tensors of the batch that the failing value descends from, nearest first, unless it is the model's."""
        if not self.is_of_the_batch() and self._read(())[1].kind not in weight_dependence.AT_A_ZERO:
            return None
        return fields(self._tracer.forward_value(self.origin.value))

    @property
    def _is_in_own_derivative(self) -> bool:
        return self.origin.value.site is not None and self.origin.value.site.in_derivative

    def _read(self, finite_in: tuple[str, ...]) -> tuple[MatchContext, causes.Explanation]:
        origin, hidden, forward = self.origin, self._hidden, self._tracer.forward_value(self.origin.value)
        earlier = (
            None if forward is origin.value or self._is_in_own_derivative else self._tracer.origins.born_in(forward)
        )
        if earlier:
            origin, hidden = earlier, True  # the derivative fails where the value had failed unseen
        clues = causes.Clues(origin, forward, finite_in)
        explanation = causes.explain(clues)
        if hidden:
            explanation = causes.behind_a_mask(clues, explanation)
        return MatchContext(clues, explanation.kind, hidden), explanation


def _at(incident: Incident, site: Site | None) -> Incident:
    if site is None:
        return incident
    return dataclasses.replace(
        incident, module=site.module, op=site.op, file=site.file, line=site.line, source=site.source, caller=site.caller
    )


def _inputs(value: Value) -> str:
    operands = value.operands[:4]
    return f". Input{'s' * (len(operands) > 1)}: {'; '.join(map(str, operands))}" if operands else ""
