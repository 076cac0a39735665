"""Notice a float16 overflow that ends in zeros, so that every number is finite and the model does not learn.

Only sampled steps are watched, as they run. A step is replayed only if an infinity went into a root or a denominator.
"""

import dataclasses
import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.module_calls import intercepting
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.diagnosis.overflow_to_zero import OpLocation, OverflowProbe, OverflowToZeroMode, outcomes_differ
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.diagnosis.tracer import Tracer
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.listener import Listener
from lightning_nanwatch.guard.policy import is_sampled, next_sampled
from lightning_nanwatch.guard.verdicts import Failure, Fault
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_EXAMINED_SIGHTINGS = (1, 8, 64, 512)
"""A call that was harmless, or was only reported, may stay so for the whole run."""
_MOST_SINKS = 4
"""That are examined in one step."""
_FUSABLE = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class SilentOverflow(Listener):
    def __init__(
        self, loop: Loop, investigator: Diagnoser, reporter: Reporter, respond: Callable[[Failure], None]
    ) -> None:
        self._loop, self._investigator, self._reporter, self._respond = loop, investigator, reporter, respond
        self._is_due = False
        self._record: RecordedBatch | None = None
        self._flags: list[tuple[OpLocation, Tensor]] = []
        self._sightings: Counter[OpLocation] = Counter()

    def idle_for(self, number: int) -> float:
        return 0 if self._is_due else next_sampled(number) - number

    def before_step(self, record: RecordedBatch) -> None:
        self._is_due = is_sampled(record.number) and self._loop.precision.setting.dtype == torch.float16
        self._record = None

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        if not self._is_due or self._record is not None or record.place.stage != "train":
            return
        self._record, self._flags = record, []
        # A function mode would have compiled code compiled again, and take attention in eval mode off its fused path.
        if self._loop.traits.is_compiled or any(map(torch_internals.is_compiled, self._loop.module.modules())):
            return
        on_error = functools.partial(self._reporter.failed, "looking for an overflow")
        mode = patches.enter_context(
            OverflowToZeroMode(lambda sink, _, flag: self._flags.append((sink, flag)), None, on_error)
        )
        is_fusable = lambda each: isinstance(each, _FUSABLE) and not each.training  # noqa: E731
        patches.enter_context(intercepting(is_fusable, functools.partial(_without, mode)))

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        if self._is_due:
            first, flags, self._is_due, self._record, self._flags = self._record, self._flags, False, None, []
            self._loop.ranks.all_ranks(self._examine, first or record, flags)

    def _examine(self, record: RecordedBatch, flags: list[tuple[OpLocation, Tensor]]) -> None:
        read = torch.stack([flag.to(self._loop.ranks.device) for _, flag in flags]).tolist() if flags else []
        own = [sink for (sink, _), is_set in zip(flags, read, strict=True) if is_set]
        seen = list(dict.fromkeys(sink for sinks in self._loop.ranks.gather(own) for sink in sinks))
        self._sightings.update(seen)
        due = [sink for sink in seen if self._sightings[sink] in _EXAMINED_SIGHTINGS][:_MOST_SINKS]
        replay = self._investigator.replay_of([record]) if due else None
        if replay is None:
            return
        if sink := next((sink for sink in due if _does_harm(replay, sink)), None):
            self._respond(
                self._failure(record, dataclasses.replace(replay, suspicion=OverflowProbe(frozenset({sink}))), sink)
            )

    def _failure(self, record: RecordedBatch, replay: Replay, sink: OpLocation) -> Failure:
        op, file, line = sink
        fault = Fault(Symptom("vanished", f"going into {op}", "inf"), record.place.step)
        incident = self._investigator.investigate([record], fault, replay)
        note = (
            f"the loss and the gradients are finite, but wrong: {op} ({os.path.basename(file)}:{line}) leads from the "
            "infinity to zeros, and a replay with a finite number in its place gave another loss or gradient"
        )
        incident = dataclasses.replace(incident, notes=(note, *incident.notes))
        return Failure(incident, fault=fault, records=[record], replay=replay)


def _does_harm(replay: Replay, sink: OpLocation) -> bool:
    """Whether the infinity is an overflow, and not a mask's or a saturated exponential's, and changes the step."""

    def under(**options: bool) -> Replay:
        return dataclasses.replace(replay, suspicion=OverflowProbe(frozenset({sink}), **options))

    under().run(looking_for="vanished", observer=(tracer := Tracer(replay.module)))
    origin = tracer.culprit()
    is_overflow = origin is not None and origin.evidence.exact is not None and not origin.value.kernel.startswith("exp")
    if not replay.ranks.any(is_overflow):
        return False
    return replay.ranks.any(outcomes_differ(under(fails=False).run(), under(fails=False, bounds=True).run()))


def _without(
    mode: OverflowToZeroMode, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch_internals.without_function_mode(mode):
        return call(*args, **kwargs)
