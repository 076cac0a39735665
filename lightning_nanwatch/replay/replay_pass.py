"""One pass through a recorded step, up to its first symptom."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.base.optimizers import named_gradients, parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.overflow_to_zero import OpLocation, OverflowProbe, OverflowToZeroMode
from lightning_nanwatch.diagnosis.replay_protocol import (
    Observer,
    Symptom,
    SymptomKind,
    previously_finite,
    symptom_label,
    symptoms,
)
from lightning_nanwatch.numerics.norms import exact_norm, sum_of_squares, total_of
from lightning_nanwatch.numerics.value_range import real_values
from lightning_nanwatch.replay import upcast
from lightning_nanwatch.replay.change import NO_CHANGE, Change
from lightning_nanwatch.replay.device_asserts import AssertedArguments
from lightning_nanwatch.replay.lockstep import Lockstep
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.upcast import PrecisionSetting, widened
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch
from lightning_nanwatch.state.write_journal import WriteJournal

OnUpdate = Callable[[Optimizer, Iterable[tuple[str, Tensor]]], None]
"""Is given each optimizer that would step, and its gradients by name."""


class Found(BaseException):
    """Ends a replay early, through any ``except Exception`` of the step's."""


class ReplayPass:
    """Runs the micro-batches, and is told by the loop of each loss, backward pass and update."""

    def __init__(
        self,
        loop: Loop,
        tracker: MutableStateTracker,
        ranks: Ranks,
        journal: WriteJournal,
        looking_for: SymptomKind | None,
        observer: Observer | None,
        change: Change,
        setting: PrecisionSetting | None,
        on_update: OnUpdate | None = None,
    ) -> None:
        self.losses: list[float] = []
        self.norm = self.buffer_norm = 0.0
        self.symptom: Symptom | None = None
        self.bad_names: frozenset[str] = frozenset()
        self.lockstep = Lockstep(ranks, observer, checks_sizes=change.is_uneven)
        self.norms: dict[str, float] | None = None
        self.modes: list[Callable[[], contextlib.AbstractContextManager[Any]]] = []
        """Each batch runs in a new one of each. They lie under the observer, which sees calls as written."""
        self.before_each_batch: Callable[[Patches], None] = lambda patches: None
        self._loop, self._tracker, self._ranks, self._journal = loop, tracker, ranks, journal
        self._looking_for, self._observer, self._on_update = looking_for, observer, on_update
        self._change, self._setting = change, setting
        self._widens = setting is not None and loop.precision.has_half_weights
        self._stand_ins: Mapping[Tensor, Tensor] = {}
        self._position = 0
        self._is_evaluation = False

    def suspect(self, suspicion: OverflowProbe) -> None:
        def on_call(sink: OpLocation, argument: Tensor, is_infinite: Tensor) -> None:
            if suspicion.fails and is_infinite:
                self.look("vanished", lambda: [(f"going into {sink[0]}", argument)])

        self.norms = None if suspicion.fails else {}
        self.modes.append(lambda: OverflowToZeroMode(on_call, suspicion))

    def play(
        self, patches: Patches, batches: Sequence[RecordedBatch], edit_batch: Callable[[int, Any], None] | None
    ) -> None:
        module = self._loop.module
        replacements = self._change.micro_batches or {}
        self._is_evaluation = batches[0].position.stage != "train"
        if self._widens:
            self._stand_ins = patches.enter_context(upcast.stand_in_parameters(module, widened))
        elif self._loop.traits.watches_gradients:
            self._stand_ins = patches.enter_context(upcast.stand_in_parameters(module, lambda same: same))
        for layer in upcast.modules_named(module, self._setting.modules if self._setting else ()):
            copies = patches.enter_context(upcast.stand_in_parameters(layer, widened))
            self._stand_ins = {**copies, **{key: copies.get(own, own) for key, own in self._stand_ins.items()}}
        before = batches[0].undo_point.tensors | batches[0].undo_point.copies()
        played = [position for position in range(len(batches)) if replacements.get(position, True) is not None]
        self._restore_first(batches[0])
        for self._position in played:
            recorded = batches[self._position]
            if self._position:
                self._restore_later(recorded)
            syncs = self._position == played[0] and self._ranks.size > 1
            with Patches() as local:
                self._loop.prepare(local, recorded, self, self._setting)
                for layer in self._change.in_eval_mode:
                    local.callback(setattr, layer, "training", layer.training)
                    layer.training = False
                if syncs:
                    self._ranks.barrier()
                    self._loop.sync_buffers()
                batch = self._batch(recorded, replacements.get(self._position), edit_batch)
                if self._observer:
                    self._observer.begin_batch(batch, recorded.undo_point.tensors)
                recorded.randomness.restore()
                self.before_each_batch(local)
                local.enter_context(self._journal)
                if redraw := (replacements.get(self._position) or recorded).redraw:
                    local.enter_context(redraw.applied())
                for mode in self.modes:
                    local.enter_context(mode())
                if self._observer:
                    local.enter_context(self._observer.watching())
                if self._tracker.devices and self._looking_for in ("argument", None):
                    local.enter_context(AssertedArguments(lambda named: self.look("argument", named.copy)))
                if self._ranks.has_peers:
                    local.enter_context(self.lockstep)
                self._loop.play(recorded, batch, self, last=self._position == played[-1])
                if recorded.position.stage == "train":
                    self.look("buffer", lambda: previously_finite(self._tracker.guarded_buffers(), before))

    def backward_begins(self, loss: Tensor) -> None:
        with self._paused():
            self.losses.append(total_of(loss))
        self.look("loss", lambda: [("loss", loss)])

    def update_begins(self, optimizer: Optimizer) -> None:
        self.look("gradient", lambda: self._gradients(optimizer))
        if self._on_update is not None:
            self._on_update(optimizer, self._gradients(optimizer))
        if self._looking_for == "spike":
            self.norm = max(self.norm, self._norm_of([grad for _, grad in self._gradients(optimizer)]))
            self.buffer_norm = self._norm_of(list(self._tracker.guarded_buffers().values()))
        if self.norms is not None:
            named = ((name, real_values(grad)) for name, grad in self._gradients(optimizer))
            self.norms |= {name: grad.float().norm().item() for name, grad in named if grad is not None}

    def look(self, kind: SymptomKind, tensors: Callable[[], Iterable[tuple[str, Tensor]]]) -> None:
        if self._looking_for == "spike" and kind == "loss" and self._is_evaluation:
            self.losses += [total_of(value) for _, value in tensors()]
        if self._looking_for not in (kind, None) or self.symptom:
            return
        with self._paused():
            found = list(symptoms(kind, tensors()))
            if not found:
                return
            self.symptom, tensor = found[0]
            self.bad_names = frozenset(symptom_label(bad, self._ranks.rank, self._position) for bad, _ in found)
            if self._observer:
                self._observer.found(tensor)
        if self._ranks.size == 1:  # else the other ranks need this one for their collectives
            raise Found

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with Patches() as patches:
            if self._observer:
                self._observer.begin_phase(name)
                patches.callback(self._observer.begin_phase, "forward")
            yield

    def _norm_of(self, tensors: list[Tensor]) -> float:
        """Infinite for a NaN."""
        squares = sum_of_squares(tensors, self._ranks.device)
        norm = math.sqrt(squares.item()) if squares.isfinite() else exact_norm(tensors, lambda own: own)
        return math.inf if math.isnan(norm) else norm

    def _restore_first(self, recorded: RecordedBatch) -> None:
        """Buffers that the change brings its own values for keep them."""
        buffers = recorded.undo_point.tensors.values()
        given = [(buffer, buffer.clone()) for buffer in buffers if buffer in self._change.weights]
        recorded.undo_point.restore()
        for buffer, values in given:
            buffer.data.copy_(values)

    def _restore_later(self, recorded: RecordedBatch) -> None:
        """It has what hooks did between two batches. Under a change, the first run's NaNs must not stay."""
        carried = None if self._change is NO_CHANGE else self._tracker.undo_point([], tensors=False)
        recorded.undo_point.restore()
        if carried is not None:
            carried.restore_non_finite()

    def _batch(
        self, recorded: RecordedBatch, replacement: MicroBatch | None, edit_batch: Callable[[int, Any], None] | None
    ) -> Any:
        convert = widened if self._widens else None
        if replacement is None:
            batch = recorded.copy.fresh(convert, whole=edit_batch is not None)
        else:
            batch = copy_nested(replacement.batch, convert)
        if edit_batch:
            edit_batch(self._position, batch)
        return batch

    def _gradients(self, optimizer: Optimizer) -> Iterable[tuple[str, Tensor]]:
        if not self._stand_ins:
            return named_gradients(self._tracker.parameters.items(), optimizer).items()
        owned = {self._stand_ins.get(parameter, parameter) for parameter in parameters_in(optimizer)}
        return [
            (name, param.grad)
            for name, param in self._loop.module.named_parameters()
            if param.grad is not None and (param in owned or self._loop.traits.keeps_update)
        ]

    def _paused(self) -> contextlib.AbstractContextManager[None]:
        return self._observer.paused() if self._observer else contextlib.nullcontext()
