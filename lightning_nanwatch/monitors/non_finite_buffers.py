"""Name a buffer that becomes non-finite where no step's check sees it: in a hook, in an evaluation, or by a cast."""

import math

import torch
from torch import Tensor

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.clock import next_sampled
from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.incident import listed
from lightning_nanwatch.numerics.value_range import non_finite_kind, number, real_values
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch
from lightning_nanwatch.summary import Finding

_FLOAT16_MAX = torch.finfo(torch.float16).max
_NOUNS = {"validate": "validation", "sanity_check": "sanity check", "predict": "prediction"}


class NonFiniteBuffers(Findings):
    """Scans them on sampled steps, around each evaluation, after a failed step and at the end, with one read each."""

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self._loop, self._reporter = loop, reporter
        self._is_evaluating = False
        self._peaks: dict[str, float] = {}
        """The largest magnitude of each buffer that was finite at the last scan."""
        self._last_scan = ""
        self._reported: set[str] = set()
        self._unsent: list[str] = []

    def idle_for(self, step: int) -> float:
        return next_sampled(step) - step

    def before_step(self, recorded: RecordedBatch) -> None:
        if not self.idle_for(recorded.number):
            self._scan_all_ranks(f"the start of step {recorded.position.step}")

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        stage = recorded.position.stage
        if stage != "train" and not self._is_evaluating:  # a rank may have no batch, and so not come here
            self._is_evaluating = True
            self._scan(f"the start of the {_NOUNS.get(stage, stage)} at step {self._loop.step}")

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        if not passed:
            self._scan_all_ranks(f"step {recorded.position.step}")

    def evaluation_ended(self, stage: str) -> None:
        self._is_evaluating = False
        self._scan_all_ranks(f"the end of the {_NOUNS.get(stage, stage)} at step {self._loop.step}")

    def training_ended(self) -> None:
        self._scan(f"the end of training at step {self._loop.step}")
        self._warn(self._unsent)

    def findings(self) -> list[Finding]:
        if names := listed(sorted(self._reported - self._peaks.keys()), most=3):
            return [Finding("doubt", f"the model's buffers hold non-finite values, in {names}", "buffers")]
        return []

    def _scan_all_ranks(self, now: str) -> None:
        self._reporter.attempt("checking the buffers", self._scan, now)
        self._warn(self._loop.ranks.first(self._unsent or None) or [])

    def _warn(self, messages: list[str]) -> None:
        self._unsent = []
        for message in messages:
            self._reporter.notice(message)

    def _scan(self, now: str) -> None:
        named = ((name, real_values(buffer)) for name, buffer in self._loop.module.named_buffers())
        buffers = {name: values for name, values in named if values is not None and values.numel()}
        norms = torch_internals.foreach_norm(list(buffers.values()), math.inf, None) if buffers else []
        read = torch.stack([norm.float().to(self._loop.ranks.device) for norm in norms]).tolist() if norms else []
        peaks = dict(zip(buffers, read, strict=True))
        new = [name for name in self._peaks if not math.isfinite(peaks.get(name, 0)) and name not in self._reported]
        if bad := [name for name in new if self._is_harmful(name, buffers[name])]:
            self._reported.update(bad)
            worst = non_finite_kind(buffers[bad[0]])
            peak = self._peaks[bad[0]]
            message = f"the buffer {bad[0]} became {worst} between {self._last_scan} and {now}"
            if worst != "nan" and peak > _FLOAT16_MAX:
                message += f"; it had reached {number(peak)}, which a cast to float16 would not survive"
            self._unsent.append(message + (f". So did {listed(bad[1:], most=3)}." if bad[1:] else "."))
        self._peaks = {name: peak for name, peak in peaks.items() if math.isfinite(peak)}
        self._last_scan = now

    def _is_harmful(self, name: str, buffer: Tensor) -> bool:
        """An infinity is often meant: in a mask, or in a running minimum that is reset."""
        owner = self._loop.module.get_submodule(name.rpartition(".")[0])
        return (
            non_finite_kind(buffer) == "nan" or self._peaks[name] > _FLOAT16_MAX or torch_internals.is_norm_layer(owner)
        )
