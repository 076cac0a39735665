"""Log true gradient norms."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch import arguments
from lightning_nanwatch.flavours import Callback
from lightning_nanwatch.reporting import series
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.step.gradient_norms import GradientNorms, Norms
from lightning_nanwatch.step.guard import Guard
from lightning_nanwatch.step.listener import Listener, Update
from lightning_nanwatch.step.ranks import Ranks
from lightning_nanwatch.step.record import Record
from lightning_nanwatch.step.run import Run


class GradNormLogger(Callback):
    """Log the total and per-parameter gradient norms, unscaled and before clipping, with the loss scale.

    Args:
        every_n_steps: How often to log. By default, the Trainer's ``log_every_n_steps``.
        norm_type: The order of the norm: 1 or more, or ``inf``.
        include: Glob patterns for the parameters that get a curve. The total always covers all.
        exclude: Glob patterns for those that do not.
        max_layers: About how many parameters get a curve, the largest always among them. ``None`` for all.
    """

    def __init__(
        self,
        *,
        every_n_steps: int | None = None,
        norm_type: float | Literal["inf"] = 2.0,
        include: list[str] | str | None = None,
        exclude: list[str] | str | None = None,
        max_layers: int | None = 48,
    ) -> None:
        arguments.integer("every_n_steps", every_n_steps, least=1, optional=True)
        arguments.number("norm_type", math.inf if norm_type == "inf" else norm_type, least=1)
        arguments.integer("max_layers", max_layers, least=1, optional=True)
        self.every_n_steps, self.norm_type, self.max_layers = every_n_steps, float(norm_type), max_layers
        self.include, self.exclude = series.patterns("include", include), series.patterns("exclude", exclude)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = [name for name, _ in pl_module.named_parameters()]
        names = series.select(names, self.include, self.exclude, "GradNormLogger")
        run = Guard.of(trainer).started(trainer)
        # Only rank 0 writes, so it may be the only one with a logger. The others' gradients are needed all the same.
        logs, names = run.ranks.gather((bool(trainer.loggers), names))[0]
        if logs:
            run.add_listener(lambda: _Logging(run, self, names))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        guard = Guard.of(trainer)
        if self.norm_type != 2 and Ranks(trainer).uses_deepspeed:
            guard.refuse(self, "DeepSpeed reports the 2-norm only. Set norm_type=2")


class _Logging(Listener):
    def __init__(self, run: Run, settings: GradNormLogger, names: Sequence[str]) -> None:
        self._every_n_steps, self._names = settings.every_n_steps, names
        self._attempt = functools.partial(run.attempt, "logging gradient norms")
        self._norms = GradientNorms(run, settings.norm_type, names, self._attempt)
        self._shortlist = series.Shortlist(settings.max_layers)
        self._heat = HeatMap(names, worst_is_high=True)
        self._loss_scale: float | None = None
        run.reporter.dashboard()

    def after_backward(self, run: Run) -> None:
        self._attempt(self._norms.after_backward)

    def wants_norms(self, run: Run) -> bool:
        return run.is_logged(self._every_n_steps)

    def before_update(self, run: Run, update: Update) -> None:
        self._loss_scale = update.loss_scale
        self._attempt(lambda: self._norms.before_update(update, by_parameter=run.is_logged(self._every_n_steps)))

    def after_update(self, run: Run, update: Update) -> None:
        self._attempt(self._norms.after_update, update)

    def after_step(self, run: Run, record: Record, *, passed: bool) -> None:
        self._norms.end_step()
        if run.is_logged(self._every_n_steps):
            self._attempt(self._log, run, self._norms.take())

    def training_ended(self, run: Run) -> None:
        self._attempt(lambda: self._draw(run, last=True))

    def _log(self, run: Run, norms: Norms) -> None:
        by_parameter = {name: norms.by_parameter[name] for name in self._names if name in norms.by_parameter}
        bits = {name: series.bits(norm) for name, norm in by_parameter.items()}
        run.reporter.scalars(
            {
                "nanwatch/grad_norm": norms.total,
                "nanwatch/grad_norm_max": norms.largest_total,
                "nanwatch/clip_rate": norms.clip_rate,
                "nanwatch/loss_scale": self._loss_scale,
                **{f"nanwatch.grad_norm/{name}": by_parameter[name] for name in self._shortlist.choose(bits)},
            }
        )
        if bits:
            self._heat.add(run.reporter.step(), {name: value * math.log10(2) for name, value in bits.items()})
        self._draw(run, last=False)

    def _draw(self, run: Run, *, last: bool) -> None:
        if self._heat.is_due(last=last):
            top = math.ceil(self._heat.largest()) + 1
            run.reporter.heat_map(
                "nanwatch/grad_norm_map", self._heat, Scale("Gradient norm", top - 6, top, "1e{:.0f}")
            )
