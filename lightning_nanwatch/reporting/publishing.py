"""An incident as checkpoints, pickles and trackers get it: no source text, sample values, host or absolute paths."""

import dataclasses
import os
import re

from lightning_nanwatch.base.text import is_absolute_path, publishable
from lightning_nanwatch.incident import Incident

_OPERANDS = re.compile(r"\. Inputs?: .*", re.DOTALL)
_VALUE = re.compile(r"(?<![\w.\[:,-])(?<!step )(?<!row )(?!0(?![.,]?\d))-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)")
"""A number that is not 0, a position, or part of a name."""


def published(incident: Incident) -> Incident:
    """
    >>> cause = "log(-8,128) in body.0 is nan: it needs x > 0. Input: float32[6] -8,128 to 2"
    >>> shared = published(Incident(step=3, file="/home/ann/net.py", source="x.log()", cause=cause))
    >>> shared.file, shared.source, shared.cause
    ('net.py', None, 'log(#) in body.0 is nan: it needs x > 0')
    """

    def words(text: str | None) -> str | None:
        # Release 0.2.0 stored patches without marking them as quoted.
        return text and publishable(text.replace(incident.patch, "...") if incident.patch else text)

    cause = words(incident.cause and _OPERANDS.sub("", incident.cause))
    quotes_no_input = incident.phase in ("optimizer", "setup") or incident.kind == "spike" or _only_counts(incident)
    return dataclasses.replace(
        incident,
        host=None,
        source=None,
        patch=None,
        edits=(),
        sample_values=None,
        file=incident.file and os.path.basename(incident.file),
        caller=incident.caller and os.path.basename(incident.caller),
        records=tuple(sample_id for sample_id in incident.records if not is_absolute_path(sample_id)),
        about_records=words(incident.about_records),
        cause=cause if quotes_no_input else cause and _VALUE.sub("#", cause),
        notes=tuple(_VALUE.sub("#", publishable(note)) for note in incident.notes),
        advice=words(incident.advice),
        action=words(incident.action),
    )


def _only_counts(incident: Incident) -> bool:
    return incident.kind in ("bad_data", "bad_state") and incident.op is None


def restored(entry: Incident, saved: Incident) -> Incident:
    """A checkpoint's ``entry``, with what ``published`` took from it, from the same incident's file."""
    left_out = [sample_id for sample_id in saved.records if is_absolute_path(sample_id)]
    return dataclasses.replace(
        saved,
        count=entry.count,
        outcome=entry.outcome,
        action=saved.action if published(saved).action == entry.action else entry.action,
        records=(*entry.records, *left_out),
    )
