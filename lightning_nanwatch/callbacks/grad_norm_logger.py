"""Log true gradient norms."""

import math
from collections.abc import Iterator
from typing import Literal

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.monitors import layer_shortlist
from lightning_nanwatch.monitors.gradient_norms import LoggedSteps, NormLogging
from lightning_nanwatch.replay.loop import Loop


class GradNormLogger(NanWatchCallback):
    """Log the total and per-parameter gradient norms, unscaled and before clipping, and GradScaler's loss scale.

    Args:
        every_n_steps: How often to log. By default, the Trainer's ``log_every_n_steps``.
        norm_type: The order of the norm: 1 or more, or ``inf``.
        include: Glob patterns for the parameters that get a curve, such as ``"encoder.*"``. The total covers all.
        exclude: Glob patterns for the parameters that get none.
        max_layers: About how many parameters get a curve, the largest norms always among them. ``None`` for all.
        per_layer: Which loggers get those curves: ``"all"``, or only ``"tensorboard"``.
    """

    per_layer: layer_shortlist.PerLayer = "all"  # for pickles from before this argument

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        norm_type: float | Literal["inf"] = 2.0,
        include: list[str] | str | None = None,
        exclude: list[str] | str | None = None,
        max_layers: int | None = 48,
        per_layer: layer_shortlist.PerLayer = "all",
    ) -> None:
        arguments.one_of("per_layer", per_layer, ("all", "tensorboard"))
        self.per_layer = per_layer
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.number("norm_type", math.inf if norm_type == "inf" else norm_type, least=1)
        arguments.integer("max_layers", max_layers, least=1, optional=True)
        self.every_n_steps, self.norm_type, self.max_layers = every_n_steps, float(norm_type), max_layers
        self.include = layer_shortlist.patterns("include", include)
        self.exclude = layer_shortlist.patterns("exclude", exclude)

    def _why_not(self, loop: Loop) -> str | None:
        traits = loop.traits
        if traits.keeps_update and self.norm_type != 2:
            return f"{traits.name} reports the 2-norm only. Set norm_type=2"
        return None

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        if stage != "fit":
            return
        if self.per_layer == "tensorboard":
            guard.reporter.keep_to_tensorboard("nanwatch.grad_norm/")
        names = layer_shortlist.select(list(guard.inventory.parameters()), self.include, self.exclude, "GradNormLogger")
        # Only rank 0 writes, so it may be the only one with a logger. The others' gradients are needed all the same.
        logs, names = guard.loop.ranks.gather((bool(guard.reporter.sink.loggers()), names))[0]
        if logs:
            yield (steps := LoggedSteps(guard.reporter, self.every_n_steps))
            parts = guard.loop, guard.tracker, guard.reporter, names, steps, self.norm_type, self.max_layers
            if monitor := guard.attempt("setting up a logger", NormLogging, *parts):
                yield monitor
