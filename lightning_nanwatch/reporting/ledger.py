"""A run's incidents, one entry for each culprit, with its totals and its summary."""

import dataclasses
import itertools
import os
import weakref
from collections.abc import Iterable
from typing import Any

from lightning_nanwatch.base.source_edit import SourceEdit
from lightning_nanwatch.data.sample_id import sort_key
from lightning_nanwatch.incident import NOT_REPLAYED, Incident
from lightning_nanwatch.summary import RunSummary, RunTotals

CAPACITY = 100
MOST_SAMPLES = 2_000
"""For each culprit. The list in the incident directory has the others."""
_KEPT_FIRST = 20  # the earliest incidents usually explain the later ones


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[tuple[object, ...], Incident] = {}
        self.address = _register(self)
        self.run_id: str | None = None
        """That of the run whose directory has the files. It outlives a call of ``fit``, and a resume."""
        self.totals, self.summary = RunTotals(), RunSummary()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles of release 0.1.0 hold a ledger."""
        self.replace(state["_entries"].values())
        self.address, self.run_id = _register(self), None
        self.totals, self.summary = RunTotals(), RunSummary()

    def clear(self) -> None:
        self.replace([])
        self.totals, self.summary = RunTotals(), RunSummary()

    def stand_in_for(self, address: tuple[int, int] | None) -> None:
        """A copy in a spawned process takes the original's address. Any other copy keeps its own."""
        if address is not None and address[0] == os.getppid():
            self.address = address

    def for_parent(self) -> object:
        """An object that, when it is unpickled where this ledger was made, brings the original up to date."""
        return _ParentUpdate(self.address, self.incidents, self.run_id, self.totals, self.summary)

    @property
    def incidents(self) -> list[Incident]:
        return list(self._entries.values())

    def find(self, incident: Incident) -> Incident | None:
        return self._entries.get(incident.key)

    def add(self, incident: Incident) -> Incident:
        """Enter a new culprit, or count a known one. Returns the entry."""
        if first := self.find(incident):
            assumed = [NOT_REPLAYED] if NOT_REPLAYED in incident.notes else []
            # A divergence may have been reported while it was finite, before any operator had failed.
            notes = first.notes or (incident.notes if incident.onset is not None else ())
            is_first_named = bool(incident.records) and not first.records
            incident = dataclasses.replace(
                first,
                count=first.count + 1,
                outcome=incident.outcome,
                action=incident.action,
                advice=incident.advice
                if incident.kind == "divergence"
                else first.advice,  # after a relapse, a lower lr
                notes=tuple(dict.fromkeys([*notes, *assumed])),
                about_records=incident.about_records if is_first_named else first.about_records,
                records=(*first.records, *incident.records),
                sample_values=first.sample_values or incident.sample_values,
                patch=first.patch or incident.patch,
                edits=first.edits or incident.edits,
                file=incident.file,  # an entry from a checkpoint has no folder and no source
                source=first.source or incident.source,
            )
        incident = dataclasses.replace(incident, records=_in_order(incident.records))
        self._entries[incident.key] = incident
        self._trim()
        return incident

    def add_samples(self, entry: Incident, sample_ids: Iterable[int | str]) -> Incident:
        """Add samples of a known culprit that were dropped before their step ran."""
        if len(entry.records) < MOST_SAMPLES:
            self._entries[entry.key] = dataclasses.replace(entry, records=_in_order([*entry.records, *sample_ids]))
        return self._entries[entry.key]

    def set_edits(self, incident: Incident, edits: tuple[SourceEdit, ...]) -> None:
        """A later replay has confirmed these for a known culprit."""
        if edits and (entry := self.find(incident)):
            self._entries[entry.key] = dataclasses.replace(entry, edits=edits)

    def amend(self, entry: Incident, outcome: str, action: str) -> Incident:
        self._entries[entry.key] = dataclasses.replace(entry, outcome=outcome, action=action)
        return self._entries[entry.key]

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def replace(self, incidents: Iterable[Incident]) -> None:
        self._entries = {incident.key: incident for incident in incidents}

    def merge(self, stored: Iterable[Incident]) -> None:
        """Take in a checkpoint's incidents, without losing later ones: ``test(ckpt_path="best")`` loads one too."""
        self._entries = {incident.key: incident for incident in stored} | self._entries
        self._trim()

    def _trim(self) -> None:
        for key in list(self._entries)[_KEPT_FIRST : _KEPT_FIRST + max(len(self._entries) - CAPACITY, 0)]:
            del self._entries[key]


def _in_order(sample_ids: Iterable[int | str]) -> tuple[int | str, ...]:
    return tuple(sorted(list(dict.fromkeys(sample_ids))[:MOST_SAMPLES], key=sort_key))


_LEDGERS: "weakref.WeakValueDictionary[tuple[int, int], Ledger]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


def _register(ledger: Ledger) -> tuple[int, int]:
    address = os.getpid(), next(_NUMBERS)
    _LEDGERS[address] = ledger
    return address


class _ParentUpdate:
    """``ddp_spawn`` returns no callback state, and gives the parent no hook in which to fetch any."""

    def __init__(self, *arguments: Any) -> None:
        # As a dataclass, Lightning would take it apart to look for tensors.
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _update_original, self._arguments


def _update_original(
    address: tuple[int, int], incidents: list[Incident], run_id: str | None, totals: RunTotals, summary: RunSummary
) -> None:
    if (ledger := _LEDGERS.get(address)) is not None:
        ledger.replace(incidents)
        ledger.run_id, ledger.totals, ledger.summary = run_id, totals, summary
