"""Trace code that runs outside a step, on one rank: a transfer hook, a metric's ``compute``, an optimizer's update."""

import copy
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.loop_terms import LIGHTNING
from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.optimizers import parameters_in, with_inner_optimizers
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.base.rng import RngState, TorchRngState
from lightning_nanwatch.data.batch_samples import BatchSamples
from lightning_nanwatch.diagnosis import causes
from lightning_nanwatch.diagnosis.causes import UNTRIED
from lightning_nanwatch.diagnosis.culprit import Finding
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.source_location import run_as_step
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.norms import is_plain
from lightning_nanwatch.numerics.value_range import non_finite, non_finite_kind, number, range_of, real_values
from lightning_nanwatch.replay import confinement
from lightning_nanwatch.replay.confinement import Confinement, Refused
from lightning_nanwatch.replay.lockstep import Lockstep, PeerLeft
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sandbox import quiet_and_eager
from lightning_nanwatch.state.recorded_batch import BatchCopy, RecordedBatch
from lightning_nanwatch.state.undo_point import UndoPoint, refill_table
from lightning_nanwatch.state.write_journal import WriteJournal

ALWAYS_BYTES = 4 * 2**20
"""Of weights, gradients and state together. So little is copied before every update."""
MOST_BYTES = 256 * 2**20
"""So much before the first few, and before all that follow a bad one."""


@dataclass(frozen=True)
class TracedCall:
    """Code to run again, which has made a non-finite value."""

    run: Callable[[], Any]
    symptom: Callable[[Any], Tensor | None]
    """Picks from what ``run`` returns the tensor that is to be explained. ``None`` if it did not go as it first had."""
    name: str
    """That tensor's."""
    batch: Any = None
    state: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """Other tensors that it reads, by name."""


def trace_callable(call: TracedCall, module: nn.Module, ranks: Ranks, blank: Incident) -> Incident | None:
    """``blank`` with the operator, line and cause. ``None`` unless the value arises again, on a known line.

    What the code writes to older tensors is taken back. It is not run past a collective or a way out.
    """
    if confinement.obstacle():
        return None
    tracer, journal = Tracer(module), WriteJournal()
    returned = []
    tracer.begin_batch(call.batch, dict(call.state))
    with Patches() as patches:
        patches.callback(RngState(ranks.device).restore)
        patches.callback(journal.undo)
        patches.enter_context(shared("replay", quiet_and_eager()))
        try:
            lockstep = Lockstep(ranks.local(), None, checks_sizes=False)
            with Confinement(module.modules()).entered(), journal, tracer.watching(), lockstep:
                run_as_step(lambda: returned.append(call.run()))
        except (Exception, PeerLeft, Refused):
            return None
        if (tensor := call.symptom(returned[0])) is None or not (worst := non_finite_kind(tensor)):
            return None
        tracer.found(tensor)
    origin = tracer.culprit()
    if tracer.failure or origin is None or not origin.value.kernel or not origin.value.site:
        return None
    finding = Finding(tracer, origin, Symptom("output", call.name, worst), frozenset())
    found = finding.explained(finding.located(blank, (0,), module))
    found = dataclasses.replace(found, batch_idx=blank.batch_idx, advice=causes.suggestion(found.advice))
    return found if found.file else None


@dataclass(frozen=True)
class CollatedBatch:
    """A batch before the hooks had it."""

    copy: BatchCopy
    randomness: TorchRngState
    transfer: Callable[[Any], Any]


@dataclass(frozen=True)
class SamplesBeforeHooks(BatchSamples):
    collated: CollatedBatch | None = None


def blame_transfer(incident: Incident, replay: Replay) -> Incident | None:
    """``incident`` blames a tensor of this rank's batch, which may have been finite when the loader gave it."""
    recorded = next((other for other in replay.batches if other.position.batch_idx == incident.batch_idx), None)
    if recorded is None:
        return None
    return _blame_cast(incident, recorded) or _blame_hook(incident, recorded, replay)


def _blame_cast(incident: Incident, recorded: RecordedBatch) -> Incident | None:
    """In 16-true, Lightning casts each batch to float16."""
    cast = dict(tensors_in(recorded.copy.batch, "batch")).get(incident.tensor or "")
    if cast is None or cast.dtype != torch.float16 or not is_plain(cast) or recorded.samples is None:
        return None
    loaded = [source.batch for part in recorded.samples.parts for source in part.sources[:1]]
    finite = (tensor for _, tensor in tensors_in(loaded) if is_plain(tensor) and not non_finite_kind(tensor))
    if (given := next((tensor for tensor in finite if torch.equal(tensor.cpu().half(), cast.cpu())), None)) is None:
        return None
    no_line: dict[str, Any] = dict.fromkeys(["op", "module", "file", "line", "source", "caller"])
    cause = f"the loader gave {incident.tensor} finite, with values up to {number(range_of(given).peak)}"
    return dataclasses.replace(
        incident,
        **no_line,
        kind="overflow",
        cause=f"{cause}. It was then cast to float16, which ends at 65,504",
        advice=causes.suggestion(f"normalise {incident.tensor} in the dataset, or set {LIGHTNING.bfloat16}"),
        about_records="none is named: the samples are finite",
    )


def _blame_hook(incident: Incident, recorded: RecordedBatch, replay: Replay) -> Incident | None:
    """It stays a fault of the input, and gets the hook's line."""
    collated = recorded.samples.collated if isinstance(recorded.samples, SamplesBeforeHooks) else None
    if collated is None or not collated.copy.is_intact():
        return None
    batch, name = collated.copy.fresh(whole=True), incident.tensor or ""

    def run() -> Any:
        collated.randomness.restore()
        return collated.transfer(batch)

    with replay.sandbox().entered(recorded.undo_point, {}):
        call = TracedCall(run, lambda transferred: _if_same_non_finite(recorded, transferred, name), name, batch)
        traced = trace_callable(call, replay.module, replay.ranks, incident)
    if traced is None:
        return None
    note = f"the loader's batch was finite there: a transfer hook made {name} non-finite on its way to the step"
    kept: dict[str, Any] = {field: getattr(incident, field) for field in ("phase", "tensor", "samples")}
    return dataclasses.replace(traced, **kept, path=(*traced.path[:-1], *incident.path), notes=(*traced.notes, note))


def _if_same_non_finite(recorded: RecordedBatch, transferred: Any, name: str) -> Tensor | None:
    found = [dict(tensors_in(batch, "batch")).get(name) for batch in (recorded.copy.batch, transferred)]
    first, second = (None if tensor is None else real_values(tensor) for tensor in found)
    if first is None or second is None or first.shape != second.shape:
        return None
    return second if torch.equal(non_finite(first).cpu(), non_finite(second).cpu()) else None


def is_custom(optimizer: Optimizer) -> bool:
    """Torch's own optimizers are explained from their settings and state, without a copy."""
    return any(not type(member).step.__module__.startswith("torch.") for member in with_inner_optimizers(optimizer))


def size_of(optimizer: Optimizer) -> float:
    """In bytes. It is infinite if some tensor cannot be copied as plain numbers."""
    tensors = list(_tensors(optimizer))
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided for tensor in tensors)
    return sum(tensor.nbytes for tensor in tensors) if is_plain else float("inf")


class UpdateCopy:
    """What an update starts from, to trace a custom optimizer or clipping rule. Make it before clipping."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        members = list(with_inner_optimizers(optimizer))
        self._gradients = {param: id(param.grad) for param in parameters_in(optimizer) if param.grad is not None}
        self._states = [
            (member.state, {key: dict(old) if isinstance(old, dict) else old for key, old in member.state.items()})
            for member in members
        ]
        tables = [*map(vars, members), *(group for member in members for group in member.param_groups)]
        self._tables = [(table, dict(table)) for table in tables]
        groups: defaultdict[object, list[Tensor]] = defaultdict(list)
        for tensor in _tensors(optimizer):
            groups[tensor.dtype, tensor.device].append(tensor)
        with torch.no_grad():  # one operator for each dtype
            self._flat = [([(id(item), item.shape) for item in group], _joined(group)) for group in groups.values()]

    def blame_update(self, incident: Incident, parameter: Tensor, replay: Replay) -> Incident | None:
        """Trace the update. ``incident`` says that it made ``parameter`` or its state non-finite."""
        optimizer, loop = self._optimizer, replay.loop
        copies = self._copies()
        clipped = []
        weights = {param: copies[id(param)] for param in parameters_in(optimizer) if id(param) in copies}
        closure: Any = functools.partial(torch.zeros, ())  # the gradients are there already

        def run() -> None:
            loop.clip(optimizer)
            clipped.append(parameter.grad is not None and bool(non_finite_kind(parameter.grad)))
            type(optimizer).step(optimizer, closure)

        def first_non_finite(_: None) -> Tensor | None:
            states = [
                state
                for member in with_inner_optimizers(optimizer)
                if isinstance(state := member.state.get(parameter), dict)
            ]
            tensors = [parameter, *(moment for state in states for moment in filter(torch.is_tensor, state.values()))]
            return next(filter(non_finite_kind, tensors), None)

        with replay.sandbox().entered(UndoPoint([], None), weights) as patches:
            self._rewind(patches, copies)
            traced = trace_callable(
                TracedCall(run, first_non_finite, incident.tensor or ""), loop.module, loop.ranks, incident
            )
        if traced is None:
            return None
        where = "configure_gradient_clipping" if clipped[0] else f"{type(optimizer).__name__}.step"
        return dataclasses.replace(
            traced,
            phase="optimizer",
            module=incident.module,
            tensor=incident.tensor,
            cause=f"{(incident.cause or '').partition(': ')[0]}: in {where}, {traced.cause}",
            advice=traced.advice and traced.advice.replace(f"{UNTRIED}: ", f"{UNTRIED}: in {where}, "),
        )

    def _copies(self) -> dict[int, Tensor]:
        """By the id that each tensor had. Each has a storage of its own, by which the tracer tells them apart."""
        return {
            key: part.view(shape).clone()
            for shapes, flat in self._flat
            for (key, shape), part in zip(shapes, flat.split([shape.numel() for _, shape in shapes]), strict=True)
        }

    def _rewind(self, patches: Patches, copies: dict[int, Tensor]) -> None:
        def earlier(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: earlier(item) for key, item in value.items()}
            return copies.get(id(value), value) if isinstance(value, Tensor) else copy.copy(value)

        for parameter, key in self._gradients.items():
            parameter.grad = copies[key]
        tables: list[Any] = [*self._tables, *((table, earlier(then)) for table, then in self._states)]
        for table, then in tables:
            patches.callback(refill_table, table, dict(table))
            refill_table(table, then)


def _tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    for parameter in parameters_in(optimizer):
        if parameter.grad is not None:
            yield from (parameter, parameter.grad)
    for member in with_inner_optimizers(optimizer):
        for state in member.state.values():
            yield from filter(torch.is_tensor, state.values() if isinstance(state, dict) else [state])


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch_internals.concatenated(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()
