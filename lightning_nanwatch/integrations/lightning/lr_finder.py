"""Keep bad samples out of the learning rate finder's sweep, and let it diverge as it is meant to."""

import dataclasses
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.report import DetectorSettings
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.incident import listed
from lightning_nanwatch.integrations.lightning.loaders import Loaders
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.integrations.lightning.training import TrainingAdapter
from lightning_nanwatch.integrations.setup import RunOptions, standard_plugins
from lightning_nanwatch.remedies.bad_samples.policy import FilterSamples, FilterState, RecentShare
from lightning_nanwatch.remedies.skip.policy import SkipState, SkipStep
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.loggers import Sink
from lightning_nanwatch.reporting.reporter import Reporter


class _Nowhere(Sink):
    """A sweep's divergence is no incident."""

    step, is_main = 0, False


class _BadBatches(Plugin):
    def __init__(self) -> None:
        self.count = 0
        self.ids: dict[int | str, None] = {}
        self._was_skipped = False
        self._last_loss: Any = None

    def decided(self, failure: Failure, plan: Plan | None) -> None:
        is_bad = failure.is_data_fault or failure.bad_samples is not None and failure.bad_samples.is_own
        self.count += is_bad and not failure.is_a_retry
        self._was_skipped = is_bad and not (plan and plan.retries)
        self.ids |= dict.fromkeys(failure.incident.records if is_bad else ())

    def without_a_gap(self, run: Callable[..., Any], *args: Any) -> Any:
        """The finder averages the losses. A NaN would stay in its average, and a gap would look like a steep fall."""
        self._was_skipped = False
        output = run(*args)
        if self._was_skipped:
            return {} if self._last_loss is None else {**output, "loss": self._last_loss}
        self._last_loss = output.get("loss")
        return output


def guard_the_lr_finder(
    trainer: Trainer, loaders: Loaders, settings: DetectorSettings | None, patches: Patches, reporter: Reporter
) -> None:
    """Until ``patches`` close. It has a guard of its own, so that the fit afterwards inherits nothing."""
    loop, quiet, bad, state = TrainerLoop(trainer), Reporter(_Nowhere()), _BadBatches(), FilterState(is_active=True)
    loop.start()
    settings = dataclasses.replace(settings or DetectorSettings(), on_incident="warn", save="none")
    guard = Guard(loop, quiet, Ledger(), settings, "")
    guard.add(FilterSamples(loop, quiet, state, RecentShare(1.0), False), SkipStep(SkipState()), bad)
    options = RunOptions(guard.ledger, known_bad_samples=state.known, reports_finite_divergence=False)
    guard.add(*standard_plugins(guard, options, fits=False))

    def tell() -> None:
        if bad.count:
            which = f"the bad samples {listed(list(bad.ids))}" if bad.ids else "the bad samples"
            reporter.say(f"NanWatch: the learning rate finder went without {which}, in {bad.count} of its steps.")

    for close in (tell, signals.release, loop.precision.close):
        patches.callback(close)
    guard.intercept_asserts(patches)
    TrainingAdapter(loop, guard, loaders, patches, lambda: True)
    for kind in ("automatic", "manual"):
        wrap(patches, trainer, f"trainer.fit_loop.epoch_loop.{kind}_optimization.run", bad.without_a_gap)
