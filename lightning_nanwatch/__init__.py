"""Find the operator, line and samples behind a NaN loss, and keep the run alive.

Start with ``NanWatch`` in Lightning, ``watch_hf_trainer`` for Hugging Face's Trainer, or ``LoopWatch`` in a plain loop.
"""

from lightning_nanwatch.integrations.lightning import flavours  # noqa: F401  (first, to see which Lightning is in use)

# isort: split
from lightning_nanwatch.callbacks.adam_eps_tuner import AdamEpsTuner
from lightning_nanwatch.callbacks.grad_norm_logger import GradNormLogger
from lightning_nanwatch.callbacks.hf_watch import watch_hf_trainer
from lightning_nanwatch.callbacks.loop_watch import LoopWatch
from lightning_nanwatch.callbacks.nan_detector import NanDetector
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.callbacks.numerics_logger import NumericsLogger
from lightning_nanwatch.callbacks.operator_repair import OperatorRepair
from lightning_nanwatch.callbacks.precision_fallback import PrecisionFallback
from lightning_nanwatch.callbacks.rollback import Rollback
from lightning_nanwatch.callbacks.sample_filter import SampleFilter
from lightning_nanwatch.callbacks.step_skipper import StepSkipper
from lightning_nanwatch.incident import Incident, NonFiniteError
from lightning_nanwatch.summary import RunSummary

__version__ = "0.3.0"

__all__ = [
    "AdamEpsTuner",
    "GradNormLogger",
    "Incident",
    "LoopWatch",
    "NanDetector",
    "NanWatch",
    "NonFiniteError",
    "NumericsLogger",
    "OperatorRepair",
    "PrecisionFallback",
    "Rollback",
    "RunSummary",
    "SampleFilter",
    "StepSkipper",
    "watch_hf_trainer",
]
