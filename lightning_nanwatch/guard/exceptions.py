"""A step that raises: whether a non-finite value is behind it, and what its exception is to say."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_nanwatch.base.nesting import leaves_in
from lightning_nanwatch.base.text import printable
from lightning_nanwatch.diagnosis.replay_protocol import Symptom
from lightning_nanwatch.guard import undo
from lightning_nanwatch.guard.diagnose import Diagnoser
from lightning_nanwatch.guard.history import TrainingHistory
from lightning_nanwatch.guard.plugins import HookRegistry
from lightning_nanwatch.guard.report import IncidentReporter
from lightning_nanwatch.guard.results import Failure, Fault, Retry
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.numerics.value_range import dtype_name, number
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_EXPLAINING = "explaining an exception"
_ASSERT_OPENING = "NanWatch: a device-side assert"
_SHOWN_STEPS = 5
_ASSERT_CAUSES = (
    "The usual causes are a label or an index out of range (embedding, cross_entropy, gather), and a NaN or a value "
    "outside 0 to 1 in binary_cross_entropy, multinomial or bernoulli. The traceback may point past the operator: "
    "run again with CUDA_LAUNCH_BLOCKING=1 to see it, or on a CPU, where NanWatch can also trace a NaN to its source."
)


@dataclass
class ExceptionHandler:
    """The other ranks know nothing of an exception, so all of this is done on one."""

    loop: Loop
    hooks: HookRegistry
    diagnoser: Diagnoser
    history: TrainingHistory
    incidents: IncidentReporter
    reporter: Reporter

    def is_fatal(self, error: Exception, batches: Sequence[RecordedBatch]) -> bool:
        """A device-side assert ends the process's use of its GPU. The exception gets a note of what the host knows."""
        if not is_device_assert(error):
            return False
        notes = vars(error).setdefault("__notes__", [])
        is_noted = any(note.startswith(_ASSERT_OPENING) for note in notes)
        if not is_noted and (note := self.reporter.attempt(_EXPLAINING, self._assert_note, batches[-1])):
            notes.append(note)
            self.reporter.say(note)  # Lightning's teardown raises the same error again, which buries this one
        return True

    def retry_if_ours(self, recorded: RecordedBatch, error: Exception) -> Retry | None:
        """If the exception is a remedy's own doing."""
        may_run_again = not self.loop.ranks.has_peers and not self.diagnoser.replayer.obstacle_here([recorded])
        if may_run_again and self.hooks.first("recover_from", error, recorded.position.stage):
            return undo.rewind([recorded])
        return None

    def explain(self, batches: Sequence[RecordedBatch], error: Exception) -> tuple[Incident | None, bool]:
        return self.reporter.attempt(_EXPLAINING, self.diagnoser.explain, batches, error) or (None, False)

    def annotate(self, incident: Incident | None, batches: Sequence[RecordedBatch], error: Exception) -> None:
        """For an exception that goes on."""
        if incident is None:
            return
        fault = Fault(Symptom("exception", type(error).__name__), incident.step)
        replay = None if self.loop.traits.shards_the_model else self.diagnoser.replay_of(batches)
        failure = self.hooks.analyze(Failure(incident, fault, batches, replay), self.diagnoser)
        self.reporter.attempt(SAVING, self.incidents.keep_for_replay, failure, self.diagnoser.replayer)
        self.reporter.attempt(_EXPLAINING, self.incidents.exception, failure, error)

    def _assert_note(self, recorded: RecordedBatch) -> str:
        """It reads nothing from the device."""
        at, recent = recorded.position, self.history.last(_SHOWN_STEPS)[::-1]
        lines = [
            f"{_ASSERT_OPENING} came to light at step {at.step} ({at.stage}, epoch {at.epoch}, batch {at.batch_idx}). "
            "The device cannot be used again in this process, so the step was not replayed."
        ]
        leaves = leaves_in(recorded.copy.kept, "batch")
        tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
        if shapes := [f"{name} ({dtype_name(tensor.dtype)}, {list(tensor.shape)})" for name, tensor in tensors]:
            lines.append(f"The step was given {listed(shapes, most=6)}.")
        if recent:
            losses = ", ".join(number(stats.loss) for stats in recent)
            norms = ", ".join(number(stats.norm) for stats in recent)
            lines.append(f"The updates before it were finite, with losses {losses} and gradient norms {norms}.")
        return "\n  ".join(map(printable, [*lines, _ASSERT_CAUSES]))


def is_device_assert(error: BaseException) -> bool:
    """Whether this exception, or one that it came of, reports one."""
    return "device-side assert" in str(error) or error.__context__ is not None and is_device_assert(error.__context__)
