"""All of the callbacks in one."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_nanwatch.base import arguments
from lightning_nanwatch.callbacks.adam_eps_tuner import AdamEpsTuner
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.callbacks.grad_norm_logger import GradNormLogger
from lightning_nanwatch.callbacks.nan_detector import NanDetector
from lightning_nanwatch.callbacks.numerics_logger import NumericsLogger
from lightning_nanwatch.callbacks.operator_repair import OperatorRepair
from lightning_nanwatch.callbacks.precision_fallback import PrecisionFallback
from lightning_nanwatch.callbacks.rollback import Rollback
from lightning_nanwatch.callbacks.sample_filter import SampleFilter
from lightning_nanwatch.callbacks.step_skipper import StepSkipper
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.setup import Setup
from lightning_nanwatch.monitors.layer_shortlist import PerLayer
from lightning_nanwatch.summary import RunSummary


def _default_parts(per_layer: PerLayer = "all") -> list[NanWatchCallback]:
    return [
        NanDetector(),
        StepSkipper(),
        SampleFilter(),
        PrecisionFallback(),
        AdamEpsTuner(adapt=False),
        Rollback(),
        OperatorRepair(),
        GradNormLogger(per_layer=per_layer),
        NumericsLogger(per_layer=per_layer),
    ]


class NanWatch(NanWatchCallback):
    """Find the cause of a NaN, keep the run alive, and say whether the model can be trusted.

    It adds every callback of this package with its defaults. To change one, give the Trainer your own beside this.

    Args:
        without: The names of callbacks to leave out, such as ``["SampleFilter"]``.
        per_layer: Which loggers get a curve for each layer: ``"all"``, or only ``"tensorboard"``.
    """

    per_layer: PerLayer = "all"  # for pickles from before this argument

    def __init__(self, *, without: Sequence[str] | str = (), per_layer: PerLayer = "all") -> None:
        parts, self.per_layer = _default_parts(per_layer), per_layer
        given = without if isinstance(without, list | tuple | set | frozenset) else [without]
        self.without = tuple(part.__name__ if isinstance(part, type) else part for part in given)
        for name in self.without:
            arguments.one_of("each name in without", name, [type(part).__name__ for part in parts])
        self._parts = [part for part in parts if type(part).__name__ not in self.without]
        self._hosted: list[NanWatchCallback] = []
        self._detector = next((part for part in self._parts if isinstance(part, NanDetector)), NanDetector())

    @property
    def incidents(self) -> list[Incident]:
        """One for each operator or tensor that has made a step fail, oldest first."""
        return self._detector.incidents

    @property
    def summary(self) -> RunSummary:
        """Whether the model can be trusted, and what to change. It is current during the run, too."""
        return self._detector.summary

    def enter(self, run: Setup, stage: str, given: Sequence[object], *, is_new: bool) -> None:
        given = [*given, *run.hosted]
        self._hosted = [part for part in self._parts if not any(isinstance(other, type(part)) for other in given)]
        run.host(self._hosted)
        for part in self._hosted:
            part.enter(run, stage, given, is_new=is_new)
        self._detector = next(
            (part for part in (*given, *self._hosted) if isinstance(part, NanDetector)), self._detector
        )
        run.add(lambda: {"ledger": self._detector.ledger}, lambda guard: ())

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """Each part's state goes under its own name, so that a run can be resumed with the parts or with the whole."""
        for part in self._hosted:
            if state := part.state_dict():
                checkpoint["callbacks"].setdefault(part.state_key, state)
            part.on_save_checkpoint(trainer, pl_module, checkpoint)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        """A pickle from before some part existed gets it."""
        super().__setstate__(stored)
        had = {type(part) for part in self._parts}
        wanted = [part for part in _default_parts() if type(part).__name__ not in self.without]
        self._parts = [*self._parts, *(part for part in wanted if type(part) not in had)]
