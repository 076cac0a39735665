"""Notice a float16 overflow that ends in zeros, so that every number is finite and the model does not learn.

Only sampled steps are watched, as they run. A step is replayed only if an infinity went into a root or a denominator.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.overflow_to_zero import OpLocation, OverflowProbe, OverflowToZeroMode, outcomes_differ
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.clock import next_sampled
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.plugins import Detector
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.results import Failure, Fault, Plan, Priority
from lightning_nanwatch.numerics.host_transfer import to_host
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_EXAMINED_SIGHTINGS = (1, 8, 64, 512)
"""A call that was harmless, or was only reported, may stay so for the whole run."""
_MOST_EXAMINED = 4
"""Calls in one step."""
_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_REPORTED = Plan("reported", "reported only, since every number is finite; training goes on as it is")


class SilentOverflowDetector(Detector):
    runs_first = True  # so that its mode lies under that of the repairs, and sees what they compute

    def __init__(self, loop: Loop, diagnoser: Diagnoser, reporter: Reporter) -> None:
        self._loop, self._diagnoser, self._reporter = loop, diagnoser, reporter
        self._is_due = False
        self._watched: RecordedBatch | None = None
        self._flags: list[tuple[OpLocation, Tensor]] = []
        self._sightings: Counter[OpLocation] = Counter()

    def idle_for(self, step: int) -> float:
        return 0 if self._is_due else next_sampled(step) - step

    def before_step(self, recorded: RecordedBatch) -> None:
        is_sampled = next_sampled(recorded.number) == recorded.number
        self._is_due = is_sampled and self._loop.precision.setting.dtype == torch.float16
        self._watched, self._flags = None, []

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        if not self._is_due or self._watched is not None or recorded.position.stage != "train":
            return
        self._watched = recorded
        # A function mode would have compiled code compiled again, and take attention in eval mode off its fused path.
        if self._loop.traits.is_compiled or any(map(torch_internals.is_compiled, self._loop.module.modules())):
            return

        def without_the_mode(module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with torch_internals.without_function_mode(mode):
                return call(*args, **kwargs)

        on_error = partial(self._reporter.failed, "looking for an overflow")
        mode = patches.enter_context(
            OverflowToZeroMode(lambda call, _, flag: self._flags.append((call, flag)), None, on_error)
        )
        patches.enter_context(intercepting(lambda it: isinstance(it, _FUSABLE) and not it.training, without_the_mode))

    def detect(self, step: OpenStep) -> Sequence[Failure] | None:
        if not self._is_due:
            return None
        recorded, flags = self._watched or step.batches[-1], self._flags
        self._is_due, self._watched, self._flags = False, None, []
        return [found] if (found := self._loop.ranks.all_ranks(self._examine, recorded, flags)) else None

    def _examine(self, recorded: RecordedBatch, flags: list[tuple[OpLocation, Tensor]]) -> Failure | None:
        own = [call for (call, _), is_set in zip(flags, to_host([flag for _, flag in flags]), strict=True) if is_set]
        seen = list(dict.fromkeys(call for calls in self._loop.ranks.gather(own) for call in calls))
        self._sightings.update(seen)
        due = [call for call in seen if self._sightings[call] in _EXAMINED_SIGHTINGS][:_MOST_EXAMINED]
        replay = self._diagnoser.replay_of([recorded]) if due else None
        if replay is None or (call := next((call for call in due if _does_harm(replay, call)), None)) is None:
            return None
        op, file, line = call
        fault, replay = Fault(Symptom("vanished", f"going into {op}", "inf"), recorded.position.step), _at(replay, call)
        incident = self._diagnoser.diagnose([recorded], fault, replay)
        note = (
            f"the loss and the gradients are finite, but wrong: {op} ({os.path.basename(file)}:{line}) leads from the "
            "infinity to zeros, and a replay with a finite number in its place gave another loss or gradient"
        )
        incident, asked = replace(incident, notes=(note, *incident.notes)), (Priority.PRECISION, Priority.REPAIR)
        return Failure(incident, fault, [recorded], replay, default_plan=_REPORTED, ask_only=asked)


def _at(replay: Replay, call: OpLocation, **options: bool) -> Replay:
    return replace(replay, suspicion=OverflowProbe(frozenset({call}), **options))


def _does_harm(replay: Replay, call: OpLocation) -> bool:
    """Whether the infinity is an overflow, and not a mask's or a saturated exponential's, and changes the step."""
    _at(replay, call).run(looking_for="vanished", observer=(tracer := Tracer(replay.module)))
    origin = tracer.culprit()
    is_overflow = origin is not None and origin.evidence.exact is not None and not origin.value.kernel.startswith("exp")
    if not replay.ranks.any(is_overflow):
        return False
    as_it_is, bounded = _at(replay, call, fails=False).run(), _at(replay, call, fails=False, bounds=True).run()
    return replay.ranks.any(outcomes_differ(as_it_is, bounded))
