"""The tags of ``GradNormLogger``."""

import functools
import math
from collections.abc import Sequence

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.monitors.gradient_norms import GradientNorms, Norms
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting import series
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.changing_state import Survey
from lightning_nanwatch.state.record import Record

_WORK = "logging gradient norms"


class LoggedSteps(Listener):
    """Tells whether the running training batch is logged, without asking the loop on the batches between."""

    def __init__(self, reporter: Reporter, every_n_steps: int | None) -> None:
        self.is_logged = False
        self._reporter, self._every_n_steps = reporter, every_n_steps

    def idle_for(self, number: int) -> float:
        return 0 if self.is_logged else self._reporter.until_logged(self._every_n_steps)

    def before_batch(self, record: Record, patches: Patches) -> None:
        if record.place.stage == "train":
            self.is_logged = self._reporter.is_logged(self._every_n_steps)


class NormLogging(Listener):
    def __init__(
        self,
        loop: Loop,
        survey: Survey,
        reporter: Reporter,
        names: Sequence[str],
        steps: LoggedSteps,
        norm_type: float,
        max_layers: int | None,
    ) -> None:
        self._reporter, self._names = reporter, names
        self._attempt = functools.partial(reporter.attempt, _WORK)
        self._norms = GradientNorms(loop, survey, norm_type, names, self._attempt)
        self._shortlist = series.Shortlist(max_layers)
        self._heat = HeatMap(names, worst_is_high=True)
        self._loss_scale: float | None = None
        self._steps = steps
        needed = {"after_backward": self._norms.measures_early, "after_update": self._norms.measures_after}
        self.ignores = [event for event, is_needed in needed.items() if not is_needed]
        self._reporter.dashboard()

    def after_backward(self) -> None:
        self._attempt(self._norms.after_backward)

    def wants_norms(self) -> bool:
        return self._steps.is_logged

    def before_update(self, update: Update) -> None:
        self._loss_scale = update.loss_scale
        try:
            self._norms.before_update(update, self._steps.is_logged)
        except Exception as error:
            self._reporter.failed(_WORK, error)

    def after_update(self, update: Update) -> None:
        self._attempt(self._norms.after_update, update)

    def after_step(self, record: Record, *, passed: bool) -> None:
        self._norms.end_step()
        if self._steps.is_logged:
            self._attempt(self._log, self._norms.take())

    def training_ended(self) -> None:
        self._attempt(lambda: self._draw(last=True))

    def _log(self, norms: Norms) -> None:
        by_parameter = {name: norms.by_parameter[name] for name in self._names if name in norms.by_parameter}
        bits = {name: series.bits(norm) for name, norm in by_parameter.items()}
        self._reporter.scalars(
            {
                "nanwatch/grad_norm": norms.total,
                "nanwatch/grad_norm_max": norms.largest_total,
                "nanwatch/clip_rate": norms.clip_rate,
                "nanwatch/loss_scale": self._loss_scale,
                **{f"nanwatch.grad_norm/{name}": by_parameter[name] for name in self._shortlist.choose(bits)},
            }
        )
        if bits:
            self._heat.add(self._reporter.step(), {name: value * math.log10(2) for name, value in bits.items()})
        self._draw(last=False)

    def _draw(self, *, last: bool) -> None:
        if self._heat.is_due(last=last):
            top = math.ceil(self._heat.usual_peak()) + 1
            self._reporter.heat_map(
                "nanwatch/grad_norm_map", self._heat, Scale("Gradient norm", top - 6, top, "1e{:.0f}")
            )
