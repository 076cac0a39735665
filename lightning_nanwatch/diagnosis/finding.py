"""Put a culprit into words, on the rank where it was born."""

import dataclasses
import os

from torch import nn

from lightning_nanwatch.diagnosis import causes, dependence, proof, story
from lightning_nanwatch.diagnosis.forms.repair import Repair
from lightning_nanwatch.diagnosis.forms.signs import Scene
from lightning_nanwatch.diagnosis.graph import Origin, Value
from lightning_nanwatch.diagnosis.outside import owner_of
from lightning_nanwatch.diagnosis.protocols import Symptom
from lightning_nanwatch.diagnosis.sites import Site
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.diagnosis.unseen_kernels import CUSTOM_KERNEL
from lightning_nanwatch.incident import Incident, listed


class Finding:
    def __init__(self, tracer: Tracer, origin: Origin, symptom: Symptom, changed: frozenset[str]) -> None:
        """``changed`` names the tensors whose values from before the step are lost."""
        self.origin = origin
        self._tracer, self._symptom, self._changed = tracer, symptom, changed
        self._sent = tracer.culprit() is not origin
        self._carriers = story.carriers(origin, (origin.sent_as if self._sent else tracer.symptom) or origin.value)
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
            path=(*story.path(self._carriers), *via, end),
        )
        if is_state and value.name:
            return dataclasses.replace(incident, module=owner_of(module, value.name))
        return dataclasses.replace(incident, module=value.site.module) if value.site else incident

    def explained(self, incident: Incident) -> Incident:
        if incident.phase == "unknown":
            return incident
        scene, explanation = self._read(incident.finite_in)
        origin, forward, notes = scene.clues.origin, scene.forward, list(incident.notes)
        if explanation.kind == "overflow" and (jump := story.first_jump(origin.value)):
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
        return proof.candidates(self._read(finite_in)[0])

    def is_of_the_batch(self) -> bool:
        """Whether the failing value owes nothing to the weights."""
        scene, explanation = self._read(())
        return dependence.is_of_the_batch(scene.clues.origin, scene.forward, explanation.kind)

    def fields(self) -> list[str] | None:
        """The tensors of the batch that the failing value descends from, nearest first, unless it is the model's."""
        if not self.is_of_the_batch() and self._read(())[1].kind not in dependence.AT_A_ZERO:
            return None
        return story.fields(self._tracer.forward_value(self.origin.value))

    @property
    def _is_in_own_derivative(self) -> bool:
        return self.origin.value.site is not None and self.origin.value.site.in_derivative

    def _read(self, finite_in: tuple[str, ...]) -> tuple[Scene, causes.Explanation]:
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
        return Scene(clues, explanation.kind, hidden), explanation


def _at(incident: Incident, site: Site | None) -> Incident:
    if site is None:
        return incident
    return dataclasses.replace(
        incident, module=site.module, op=site.op, file=site.file, line=site.line, source=site.source, caller=site.caller
    )


def _inputs(value: Value) -> str:
    operands = value.operands[:4]
    return f". Input{'s' * (len(operands) > 1)}: {'; '.join(map(str, operands))}" if operands else ""
