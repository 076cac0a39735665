"""Log each layer's numerics, and warn before an overflow."""

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch import arguments
from lightning_nanwatch.flavours import Callback
from lightning_nanwatch.reporting import series
from lightning_nanwatch.step.guard import Guard
from lightning_nanwatch.step.layer_logging import LayerLogging
from lightning_nanwatch.step.probes import observable_modules


class NumericsLogger(Callback):
    """On sampled steps, log activations and their gradients, attention logits, weights, updates and Adam's state.

    It warns once when a layer's headroom is under 2 bits or is shrinking steadily, also without a logger.

    Args:
        every_n_steps: How often to sample. By default, the Trainer's ``log_every_n_steps``.
        include: Glob patterns for the modules and parameters to watch.
        exclude: Glob patterns for those to leave out.
        max_layers: About how many modules, and how many parameters, get curves, the worst always among them.
            ``None`` for all.
        side_pass: Get a compiled model's activations by running each sampled batch once more, uncompiled.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        include: list[str] | str | None = None,
        exclude: list[str] | str | None = None,
        max_layers: int | None = 48,
        side_pass: bool = False,
    ) -> None:
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.integer("max_layers", max_layers, least=1, optional=True)
        arguments.boolean("side_pass", side_pass)
        self.every_n_steps, self.max_layers, self.side_pass = every_n_steps, max_layers, side_pass
        self.include, self.exclude = series.patterns("include", include), series.patterns("exclude", exclude)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        Guard.of(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Not earlier: ``configure_model`` may make the modules."""
        run = Guard.of(trainer).started(trainer)
        if self.side_pass and not run.settings.replay:
            raise ValueError(
                "NumericsLogger(side_pass=True) runs steps twice, which NanDetector(replay=False) forbids."
            )
        modules, parameters = observable_modules(pl_module), [name for name, _ in pl_module.named_parameters()]
        chosen = set(series.select([*modules, *parameters], self.include, self.exclude, "NumericsLogger"))
        modules, parameters = ([name for name in names if name in chosen] for names in (modules, parameters))
        # Only rank 0 writes, so it may be the only one with a logger. The others' readings are needed all the same.
        logs, modules, parameters = run.ranks.gather((bool(trainer.loggers), modules, parameters))[0]
        run.add_listener(
            lambda: LayerLogging(
                run, modules, parameters, self.every_n_steps, self.max_layers, side_pass=self.side_pass, logs=logs
            )
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "validate":
            self.on_train_start(trainer, pl_module)
