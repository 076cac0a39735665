"""Name a buffer that is spoiled where no step's check sees it: by a hook, in an evaluation, or by a cast."""

import math

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.listener import Listener
from lightning_nanwatch.guard.policy import is_sampled, next_sampled
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import non_finite_kind, number, real_values
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_FLOAT16_END = torch.finfo(torch.float16).max
_NOUNS = {"validate": "validation", "sanity_check": "sanity check", "predict": "prediction"}


class SpoiledBuffers(Listener):
    """It looks on sampled steps, around each evaluation, after a failed step and at the end, with one read each."""

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self._loop, self._reporter = loop, reporter
        self._is_evaluating = False
        self._peaks: dict[str, float] = {}
        """The largest magnitude of each buffer that was finite at the last look."""
        self._last = ""
        """When that was."""
        self._told: set[str] = set()
        self._untold: list[str] = []

    def idle_for(self, number: int) -> float:
        return next_sampled(number) - number

    def before_step(self, record: RecordedBatch) -> None:
        if is_sampled(record.number):
            self._together(f"the start of step {record.place.step}")

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        if record.place.stage != "train" and not self._is_evaluating:  # a rank may have no batch, and so not come here
            self._is_evaluating = True
            self._look(f"the start of {self._evaluation(record.place.stage)}")

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        if not passed:
            self._together(f"step {record.place.step}")

    def evaluation_ended(self, stage: str) -> None:
        self._is_evaluating = False
        self._together(f"the end of {self._evaluation(stage)}")

    def training_ended(self) -> None:
        self._look(f"the end of training at step {self._loop.step}")
        self._tell([self._untold])

    def _evaluation(self, stage: str) -> str:
        return f"the {_NOUNS.get(stage, stage)} at step {self._loop.step}"

    def _together(self, now: str) -> None:
        self._reporter.attempt("checking the buffers", self._look, now)
        self._tell(self._loop.ranks.gather(self._untold))

    def _tell(self, everyones: list[list[str]]) -> None:
        self._untold = []
        for message in next(filter(None, everyones), []):
            self._reporter.notice(message)

    def _look(self, now: str) -> None:
        named = ((name, real_values(each)) for name, each in self._loop.module.named_buffers())
        buffers = {name: each for name, each in named if each is not None and each.numel()}
        peaks = dict(zip(buffers, _peaks(list(buffers.values()), self._loop.ranks.device), strict=True))
        news = [name for name in self._peaks if not math.isfinite(peaks.get(name, 0)) and name not in self._told]
        if spoiled := [name for name in news if self._is_harm(name, buffers[name])]:
            self._told.update(spoiled)
            self._untold.append(self._message(spoiled, non_finite_kind(buffers[spoiled[0]]), now))
        self._peaks, self._last = {name: peak for name, peak in peaks.items() if math.isfinite(peak)}, now

    def _is_harm(self, name: str, buffer: Tensor) -> bool:
        """An infinity is often meant: in a mask, or in a running minimum that is reset."""
        owner = self._loop.module.get_submodule(name.rpartition(".")[0])
        return (
            non_finite_kind(buffer) == "nan" or self._peaks[name] > _FLOAT16_END or torch_internals.is_norm_layer(owner)
        )

    def _message(self, names: list[str], worst: str | None, now: str) -> str:
        message = f"the buffer {names[0]} became {worst} between {self._last} and {now}"
        if worst != "nan" and self._peaks[names[0]] > _FLOAT16_END:
            message += f"; it had reached {number(self._peaks[names[0]])}, which a cast to float16 would not survive"
        return message + (f". So did {listed(names[1:], most=3)}." if names[1:] else ".")


def _peaks(tensors: list[Tensor], device: torch.device) -> list[float]:
    if not tensors:
        return []
    norms = torch_internals.foreach_norm(tensors, math.inf, None)
    return torch.stack([each.float().to(device) for each in norms]).tolist()
