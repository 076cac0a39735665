"""The same guard, for Hugging Face's Trainer."""

from collections.abc import Sequence
from typing import Any

from lightning_nanwatch.callbacks.base import NanWatchCallback, checked_callbacks
from lightning_nanwatch.callbacks.nan_watch import NanWatch
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.huggingface.session import Session
from lightning_nanwatch.summary import RunSummary


class HfWatch:
    """What ``watch_hf_trainer`` returns. The Trainer stays guarded whether or not you keep it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def incidents(self) -> list[Incident]:
        """One for each operator or tensor that has made a step fail, oldest first."""
        return self._session.ledger.incidents

    @property
    def summary(self) -> RunSummary:
        """Whether the model can be trusted, and what to change. It is current during the run, too."""
        return self._session.ledger.summary


def watch_hf_trainer(trainer: Any, callbacks: Sequence[NanWatchCallback] | None = None) -> HfWatch:
    """Add NanWatch to every later ``train``, ``evaluate`` and ``predict`` of a Hugging Face Trainer.

    Args:
        trainer: A ``transformers.Trainer``, or a subclass such as TRL's ``SFTTrainer``.
        callbacks: Callbacks of this package, as for Lightning's Trainer. By default ``[NanWatch()]``.

    Returns:
        An object with ``incidents`` and ``summary``.

    Raises:
        ValueError: If the set-up is not supported, as a sharded model is not. It says what to do instead.
    """
    return HfWatch(Session(trainer, checked_callbacks([NanWatch()] if callbacks is None else callbacks)))
