"""Log each layer's numerics, and warn before an overflow."""

from collections.abc import Iterator
from functools import partial

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.monitors import layer_shortlist
from lightning_nanwatch.monitors.layer_curves import PER_LAYER_TAGS
from lightning_nanwatch.monitors.layer_logging import LayerLogging
from lightning_nanwatch.monitors.probes import observable_modules


class NumericsLogger(NanWatchCallback):
    """Log the size of each layer's activations, gradients, weights and updates, and warn before a layer overflows.

    It also logs attention logits and Adam's state. The warning comes without a logger too.

    Args:
        every_n_steps: How often to log. By default, the Trainer's ``log_every_n_steps``.
        include: Glob patterns for the modules and parameters to watch, such as ``"encoder.*"``.
        exclude: Glob patterns for those to leave out.
        max_layers: About how many modules, and how many parameters, get curves, the worst always among them.
            ``None`` for all.
        side_pass: For a model under ``torch.compile``: run each logged batch once more, uncompiled, to read its
            activations.
        per_layer: Which loggers get those curves: ``"all"``, or only ``"tensorboard"``.
    """

    per_layer: layer_shortlist.PerLayer = "all"  # for pickles from before this argument

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        include: list[str] | str | None = None,
        exclude: list[str] | str | None = None,
        max_layers: int | None = 48,
        side_pass: bool = False,
        per_layer: layer_shortlist.PerLayer = "all",
    ) -> None:
        arguments.one_of("per_layer", per_layer, ("all", "tensorboard"))
        self.per_layer = per_layer
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.integer("max_layers", max_layers, least=1, optional=True)
        arguments.boolean("side_pass", side_pass)
        self.every_n_steps, self.max_layers, self.side_pass = every_n_steps, max_layers, side_pass
        self.include = layer_shortlist.patterns("include", include)
        self.exclude = layer_shortlist.patterns("exclude", exclude)

    def _plugins(self, guard: Guard, stage: str, *, asked_for: bool) -> Iterator[Plugin]:
        if stage not in ("fit", "validate"):
            return
        if self.per_layer == "tensorboard":
            guard.reporter.keep_to_tensorboard(*PER_LAYER_TAGS)
        if self.side_pass and not guard.settings.replay:
            raise ValueError(
                "NumericsLogger(side_pass=True) runs steps twice, which NanDetector(replay=False) forbids."
            )
        loop, reporter = guard.loop, guard.reporter
        modules, parameters = observable_modules(loop.module), list(guard.inventory.parameters())
        chosen = set(layer_shortlist.select([*modules, *parameters], self.include, self.exclude, "NumericsLogger"))
        modules, parameters = ([name for name in names if name in chosen] for names in (modules, parameters))
        # Only rank 0 writes, so it may be the only one with a logger. The others' readings are needed all the same.
        logs, modules, parameters = loop.ranks.gather((bool(reporter.sink.loggers()), modules, parameters))[0]
        replayer = guard.diagnoser.replayer if self.side_pass else None
        parts = loop, guard.tracker, reporter, replayer, modules, parameters, self.every_n_steps, self.max_layers
        if monitor := guard.attempt("setting up a logger", partial(LayerLogging, logs=logs), *parts):
            yield monitor
