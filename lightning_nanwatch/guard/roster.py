"""What all ranks know of the records in a failed step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.data.batch_samples import Flaw
from lightning_nanwatch.data.sample_id import SampleId
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.sample_subsets import SamplePosition
from lightning_nanwatch.reporting.records_csv import BadSample
from lightning_nanwatch.state.recorded_batch import RecordedBatch

T = TypeVar("T")
_UNMATCHED = "the batch was changed after the loader gave it, and its rows could not be matched to the dataset's"


@dataclass(frozen=True)
class StepSamples:
    replay: Replay
    incident: Incident
    spots: Sequence[SamplePosition]
    known: frozenset[SamplePosition]
    """Those that hold what has been seen to fail before."""
    flaws: dict[SamplePosition, tuple[Flaw, ...]]
    """Only if the culprit is in the batch."""
    why_no_ids: str | None

    @classmethod
    def gathered(
        cls, replay: Replay, incident: Incident, spots: Sequence[SamplePosition], guilty: KnownBadSamples
    ) -> "StepSamples":
        known: set[SamplePosition] = set()
        flaws: dict[SamplePosition, tuple[Flaw, ...]] = {}
        why = None
        for at, record in enumerate(replay.batches):
            if record.is_placeholder:
                continue
            if record.samples is None:
                why = "the loop was not given its dataloader"
                continue
            why = why or record.samples.why_unknown
            still_bad = guilty.still_bad(record.samples, record.copy.batch)
            known |= {SamplePosition(replay.rank, at, position) for position, is_bad in still_bad.items() if is_bad}
            found = record.samples.non_finite(record.copy.batch) if incident.phase == "input" else {}
            flaws |= {SamplePosition(replay.rank, at, position): each for position, each in found.items()}
        for other_known, other_flaws, other_why in reversed(replay.gather((known, flaws, why))):
            known, flaws, why = known | other_known, flaws | other_flaws, other_why or why
        return cls(replay, incident, spots, frozenset(known), flaws, why)

    @property
    def why_unnamed(self) -> str:
        return f"unknown: {self.why_no_ids or _UNMATCHED}"

    @property
    def stage(self) -> str:
        return stage_of(self.incident)

    def all_but(self, spots: Sequence[SamplePosition]) -> list[SamplePosition]:
        gone = set(spots)
        return [spot for spot in self.spots if spot not in gone]

    def own_flaw(self, spot: SamplePosition) -> Flaw | None:
        """The one in the culprit's field."""
        return next((flaw for flaw in self.flaws.get(spot, ()) if flaw.field == self.incident.tensor), None)

    def fitting(self, spots: Sequence[SamplePosition]) -> list[SamplePosition]:
        """Those that can have struck as this culprit."""
        return [spot for spot in spots if self.incident.phase != "input" or self.own_flaw(spot)]

    def extreme(self, usual: Mapping[str, float]) -> list[SamplePosition]:
        """Those whose own values are far larger than the others'. It holds a collective."""
        return list(self._asked(self.spots, lambda record, _: record.samples.extreme(record.copy.batch, usual)))

    def accuse(self, spots: Sequence[SamplePosition], guilty: KnownBadSamples) -> dict[SamplePosition, BadSample]:
        """Those of these bad samples that can be named. It holds a collective.

        ``guilty`` learns of those that come the same when they are fetched again, and so did not fail by chance.
        """

        def look(record: RecordedBatch, positions: list[int]) -> dict[int, tuple[SampleId, bool, int | None]]:
            contents, batch = record.samples, record.copy.batch
            ids, fingerprints = contents.named(batch, positions), contents.fingerprints(batch, positions)
            at = next(at for at, other in enumerate(self.replay.batches) if other is record)
            new = {
                row: found for row, found in ids.items() if SamplePosition(self.replay.rank, at, row) not in self.known
            }
            lasting = contents.coming_again(batch, new)
            return {row: (found, row in lasting, fingerprints.get(row)) for row, found in ids.items()}

        entries, incident = {}, self.incident
        for spot, (record, is_lasting, fingerprint) in self._asked(spots, look).items():
            if is_lasting:
                guilty.add(record, fingerprint)
            flaw = self.own_flaw(spot)
            where = (flaw.field, flaw.columns) if flaw else ()
            entries[spot] = BadSample(record, self.stage, incident.culprit, incident.step, *where)
        return entries

    def _asked(
        self, spots: Sequence[SamplePosition], ask: Callable[[RecordedBatch, list[int]], Mapping[int, T]]
    ) -> dict[SamplePosition, T]:
        """Each rank is asked about its own, batch by batch, and all get all the answers."""
        own, rank = dict[SamplePosition, T](), self.replay.rank
        for at, record in enumerate(self.replay.batches):
            if positions := [spot.position for spot in spots if spot[:2] == (rank, at)]:
                own |= {
                    SamplePosition(rank, at, position): answer for position, answer in ask(record, positions).items()
                }
        everyone = {spot: answer for answers in self.replay.gather(own) for spot, answer in answers.items()}
        return {spot: everyone[spot] for spot in sorted(everyone)}


def stage_of(incident: Incident) -> str:
    """The sanity check runs on the records of validation."""
    return "validate" if incident.stage == "sanity_check" else incident.stage


def described(entry: BadSample) -> str | None:
    """What a record's bare id does not tell."""
    record = entry.record
    if entry.field is None:
        return f"the first is {record.describe()}" if record.underneath or record.loader is not None else None
    noun = "column" if len(entry.columns) == 1 else "columns"
    columns = f", {noun} {listed(entry.columns)}" if entry.columns else ""
    return f"{record.describe()} is not finite in {entry.field}{columns}"
