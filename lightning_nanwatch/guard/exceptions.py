"""A step that raises: whether a non-finite value is behind it, and what its exception is to say."""

from collections.abc import Sequence

from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard import dead_device
from lightning_nanwatch.guard.announce import Announcer
from lightning_nanwatch.guard.assemble_failure import FailureBuilder
from lightning_nanwatch.guard.crew import HookRegistry
from lightning_nanwatch.guard.decide import Decider
from lightning_nanwatch.guard.flight import TrainingHistory
from lightning_nanwatch.guard.investigate import Diagnoser
from lightning_nanwatch.guard.verdicts import Failure, Fault, Retry
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import MicroBatch, RecordedBatch


class Exceptions:
    """The other ranks know nothing of an exception, so all of this is done alone."""

    def __init__(
        self,
        loop: Loop,
        crew: HookRegistry,
        alone: Diagnoser,
        examiner: FailureBuilder,
        decider: Decider,
        flight: TrainingHistory,
        announcer: Announcer,
        reporter: Reporter,
    ) -> None:
        self._loop, self._crew, self._alone, self._examiner, self._decider = loop, crew, alone, examiner, decider
        self._flight, self._announcer, self._reporter, self._attempt = flight, announcer, reporter, reporter.attempt

    def is_fatal(self, error: Exception, records: Sequence[RecordedBatch]) -> bool:
        """Whether the device is lost. The exception then gets a note of what the host knows."""
        if not dead_device.is_assert(error):
            return False
        note = self._attempt("explaining an exception", dead_device.add_note, error, records, self._flight.points)
        if note:  # Lightning's teardown raises the same error again, which buries this one
            self._reporter.say(note)
        return True

    def mend(self, record: RecordedBatch, error: Exception) -> Retry | None:
        """If the exception is a remedy's own doing."""
        may_run_again = not self._loop.ranks.has_peers and not self._alone.replayer.obstacle_here([record])
        plan = self._crew.mend(record, error) if may_run_again else None
        if plan is None:
            return None
        self._reporter.action(self._decider.apply(plan, to_evaluation=record.place.stage != "train").action)
        record.rewind()
        return Retry([(record, MicroBatch(record.copy.fresh(), record.contents))])

    def explain(self, records: Sequence[RecordedBatch], error: Exception) -> tuple[Incident | None, bool]:
        return self._attempt("explaining an exception", self._alone.explain, records, error) or (None, False)

    def let_go(self, incident: Incident | None, records: Sequence[RecordedBatch], error: Exception) -> None:
        if incident is None:
            return
        fault = Fault(Symptom("exception", type(error).__name__), incident.step)
        replay = self._alone.replayer.of(records)
        may_replay = not self._alone.replayer.obstacle(records) and not self._loop.traits.shards_the_model
        failure = Failure(incident, fault=fault, records=records, replay=replay if may_replay else None)
        failure = self._examiner.with_records(self._alone, failure)
        self._attempt("saving an incident", self._announcer.keep_for_replay, incident, replay)
        self._attempt("explaining an exception", self._announcer.exception, failure, error)
