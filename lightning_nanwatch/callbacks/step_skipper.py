"""Drop a bad step, and know when to give up."""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.remedies.skip.policy import CONSECUTIVE, SkipState, SkipStep
from lightning_nanwatch.remedies.skip.spikes import SpikeDetector
from lightning_nanwatch.replay.loop import Loop


class StepSkipper(NanWatchCallback):
    """Skip an optimizer step whose loss, gradients or buffers hold NaN or Inf, and undo what it changed.

    Args:
        max_consecutive: Give up at this many failed steps in a row, or when more than half of the recent steps have
            failed. By default it depends on the cause: bad batches may go on for much longer than bad weights.
        spike_sigma: Also skip loss spikes: steps whose loss or gradient norm is this many robust standard deviations
            above its recent median, such as 6. A level that lasts is accepted. By default spikes are only counted.
        hold_schedulers: Keep learning-rate schedulers from advancing on a skipped step.

    Attributes:
        skipped_steps: How many steps have been skipped, resumed runs included.
        spikes: How many spikes there have been, skipped or not.
    """

    _KEPT_IN_STATE = ("_skips",)

    def __init__(
        self, *, max_consecutive: int | None = None, spike_sigma: float | None = None, hold_schedulers: bool = False
    ) -> None:
        arguments.integer("max_consecutive", max_consecutive, least=1, optional=True)
        arguments.number("spike_sigma", spike_sigma, least=1, optional=True)
        arguments.boolean("hold_schedulers", hold_schedulers)
        self.max_consecutive, self.hold_schedulers = max_consecutive and int(max_consecutive), hold_schedulers
        self.spike_sigma = spike_sigma
        self._reset()

    @property
    def skipped_steps(self) -> int:
        return self._skips.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, count: int) -> None:
        self._skips.skipped_steps = count

    @property
    def spikes(self) -> int:
        return self._skips.spikes

    @spikes.setter
    def spikes(self, count: int) -> None:
        self._skips.spikes = count

    def _why_not(self, loop: Loop) -> str | None:
        traits = loop.traits
        if traits.keeps_update and (self.spike_sigma or self.hold_schedulers):
            return (
                f"{traits.name} measures its gradients and steps its scheduler within its own update. "
                "Leave spike_sigma and hold_schedulers out"
            )
        return None

    def _options(self) -> dict[str, Any]:
        return {"rescues": True}

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        yield SkipStep(self._skips, self.max_consecutive, holds_schedulers=self.hold_schedulers)
        yield SpikeDetector(guard.loop, self._skips, self.spike_sigma, self.max_consecutive or CONSECUTIVE)

    def _reset(self) -> None:
        self._skips = SkipState()

    def _has_acted(self) -> bool:
        return self.skipped_steps > 0

    def _state(self) -> dict[str, Any]:
        tolerance = {"applies_bad_losses": True} if self._skips.applies_bad_losses else {}
        return {"skipped_steps": self.skipped_steps, "spikes": self.spikes, **tolerance}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.skipped_steps, self.spikes = state.get("skipped_steps", 0), state.get("spikes", 0)
        self._skips.applies_bad_losses = state.get("applies_bad_losses", False)
