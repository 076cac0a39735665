"""``RunSummary``, which says whether a run's model can be trusted, and what a run keeps in order to give one."""

import dataclasses
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lightning_nanwatch.base.text import printable, publishable

Status = Literal["healthy", "rescued", "suspect", "failed"]
MEANINGS: dict[Status, str] = {
    "healthy": "Nothing went wrong.",
    "rescued": "Something went wrong, and no reason was found to doubt the model.",
    "suspect": "Check this model before you use it.",
    "failed": "The run was stopped, or its model is not usable.",
}


@dataclass(frozen=True)
class RunSummary:
    """Whether the model can be trusted, and what to change. ``str(summary)`` is what the console shows."""

    status: Status = "healthy"
    """``"rescued"``: something went wrong, but no reason was found to doubt the model. ``"suspect"``: there is one."""
    reasons: tuple[str, ...] = ()
    """Why it is suspect or failed."""
    next_steps: tuple[str, ...] = ()
    """For the next run, the most important first."""
    checkpoint: str | None = None
    """The path of the last checkpoint to trust."""
    details: tuple[str, ...] = ()
    """What happened: the incidents, what was lost, and what was changed."""
    is_final: bool = False
    """False while the run goes on, and for a job that was killed."""

    @property
    def is_flagged(self) -> bool:
        return self.status in ("suspect", "failed")

    def __str__(self) -> str:
        lines = [f"NanWatch summary: {self.status}{'' if self.is_final else ' so far'}. {MEANINGS[self.status]}"]
        numbered = [f"{number}. {step}" for number, step in enumerate(self.next_steps, 1)]
        for label, sentences in {"why": self.reasons, "next": numbered, "run": self.details}.items():
            wrapped = [line for sentence in sentences for line in _wrap(printable(sentence))]
            lines += [f"  {'' if index else label:<6}{line}" for index, line in enumerate(wrapped)]
        return "\n".join(lines)

    def published(self) -> "RunSummary":
        """As checkpoints and trackers get it: no source text, data values or absolute paths."""
        return replace(
            self,
            reasons=tuple(map(publishable, self.reasons)),
            next_steps=tuple(map(publishable, self.next_steps)),
            details=tuple(map(publishable, self.details)),
            checkpoint=self.checkpoint and publishable(self.checkpoint),
        )

    @classmethod
    def from_primitives(cls, stored: Mapping[str, Any]) -> "RunSummary":
        """The inverse of ``dataclasses.asdict``, also after a trip through JSON."""
        values: Any = {field.name: stored[field.name] for field in dataclasses.fields(cls)}
        return cls(**values | {name: tuple(values[name]) for name in ("reasons", "next_steps", "details")})


@dataclass(frozen=True)
class Finding:
    """One line for the summary. Data values and source text in it are ``quoted``."""

    kind: Literal["failed", "doubt", "cleared", "changed", "lost", "note"]
    """``"cleared"`` says that the topic was measured and is fine, whatever was found before a resume."""
    text: str = ""
    topic: str = ""
    """Of the first three kinds, the summary has one finding for each topic."""
    since: int | None = 0
    """Checkpoints from after this step are in doubt. ``None`` if they are fit to resume from."""
    advice: str = ""


@dataclass(frozen=True)
class Divergence:
    """One that no rollback has taken back."""

    onset: int
    high_loss: float
    """Above this, the loss has not come back."""
    is_lost: bool


@dataclass
class RunTotals:
    """What outlives a call of ``fit``, and a resume."""

    steps: int = 0
    skipped_updates: int = 0
    rolled_back_updates: int = 0
    first_loss: float | None = None
    """``None`` unless the run's first steps were seen."""
    best_loss: float | None = None
    divergence: Divergence | None = None
    doubts: list[tuple[Finding, int]] = field(default_factory=list)
    """Each with the number of steps at which it was last measured."""

    def to_primitives(self) -> dict[str, Any]:
        doubts = [
            (replace(doubt, text=publishable(doubt.text), advice=publishable(doubt.advice)), steps)
            for doubt, steps in self.doubts
        ]
        return dataclasses.asdict(replace(self, doubts=doubts))

    @classmethod
    def from_primitives(cls, stored: Mapping[str, Any]) -> "RunTotals":
        doubts = [(Finding(**doubt), steps) for doubt, steps in stored["doubts"]]
        divergence = stored["divergence"] and Divergence(**stored["divergence"])
        return replace(cls(**stored), divergence=divergence, doubts=doubts)


def sentence(text: str) -> str:
    """
    >>> sentence("the loss is flat"), sentence("net.0 is dead.")
    ('The loss is flat.', 'net.0 is dead.')
    """
    first_word = text.partition(" ")[0]
    return (text[0].upper() + text[1:] if first_word.isalpha() else text).removesuffix(".") + "."


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, 112, subsequent_indent="   ", break_long_words=False, break_on_hyphens=False)
