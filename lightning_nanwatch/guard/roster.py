"""What all ranks know of the records in a failed step."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_nanwatch.data.part import Flaw
from lightning_nanwatch.data.record_id import RecordId
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.subsets import Spot
from lightning_nanwatch.reporting.record_list import Entry


@dataclass(frozen=True)
class Roster:
    replay: Replay
    incident: Incident
    spots: Sequence[Spot]
    ids: dict[Spot, RecordId]
    flaws: dict[Spot, tuple[Flaw, ...]]
    """Only if the culprit is in the batch."""
    why_unknown: str | None

    @classmethod
    def gathered(cls, replay: Replay, incident: Incident, spots: Sequence[Spot]) -> "Roster":
        ids: dict[Spot, RecordId] = {}
        flaws: dict[Spot, tuple[Flaw, ...]] = {}
        why = None
        for at, record in enumerate(replay.records):
            if record.weightless:
                continue
            if record.contents is None:
                why = "the loop was not given its dataloader"
                continue
            why = why or record.contents.why_unknown
            ids |= {Spot(replay.rank, at, position): each for position, each in enumerate(record.contents.ids() or ())}
            found = record.contents.non_finite(record.copy.batch) if incident.phase == "input" else {}
            flaws |= {Spot(replay.rank, at, position): each for position, each in found.items()}
        for other_ids, other_flaws, other_why in reversed(replay.gather((ids, flaws, why))):
            ids, flaws, why = ids | other_ids, flaws | other_flaws, other_why or why
        return cls(replay, incident, spots, ids, flaws, why)

    @property
    def stage(self) -> str:
        return "validate" if self.incident.stage == "sanity_check" else self.incident.stage

    def all_but(self, spots: Sequence[Spot]) -> list[Spot]:
        gone = set(spots)
        return [spot for spot in self.spots if spot not in gone]

    def own_flaw(self, spot: Spot) -> Flaw | None:
        """The one in the culprit's field."""
        return next((flaw for flaw in self.flaws.get(spot, ()) if flaw.field == self.incident.tensor), None)

    def fitting(self, spots: Sequence[Spot]) -> list[Spot]:
        """Those that can have struck as this culprit."""
        return [spot for spot in spots if self.incident.phase != "input" or self.own_flaw(spot)]

    def entry(self, spot: Spot) -> Entry:
        flaw, incident = self.own_flaw(spot), self.incident
        where = (flaw.field, flaw.columns) if flaw else ()
        return Entry(self.ids[spot], self.stage, incident.culprit, incident.step, *where)

    def lasting(self, spots: Sequence[Spot]) -> list[Spot]:
        """Those that come the same when they are fetched again, and so did not fail by a random augmentation."""
        own, rank = [], self.replay.rank
        for at, record in enumerate(self.replay.records):
            if flaws := {spot.position: self.own_flaw(spot) for spot in spots if spot[:2] == (rank, at)}:
                own += [Spot(rank, at, each) for each in record.contents.coming_again(record.copy.batch, flaws)]
        return [spot for each in self.replay.gather(own) for spot in each]


def described(entry: Entry) -> str | None:
    """What a record's bare id does not tell."""
    record = entry.record
    if entry.field is None:
        return f"the first is {record.describe()}" if record.underneath or record.loader is not None else None
    noun = "column" if len(entry.columns) == 1 else "columns"
    columns = f", {noun} {listed(entry.columns)}" if entry.columns else ""
    return f"{record.describe()} is not finite in {entry.field}{columns}"
