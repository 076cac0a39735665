"""Report: fold an incident into the ledger, tell the user, and end the run if nothing else is left."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.guard.results import Failure, Plan, Stop
from lightning_nanwatch.incident import Incident, NonFiniteError, listed
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.replay.saved_steps import StepSaver
from lightning_nanwatch.reporting.incident_files import MOST_REPLAY_BYTES, MOST_REPLAYS
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.reporting.run_directory import RunDirectory
from lightning_nanwatch.state.finite_state import FiniteStateCheck

_MOST_UNSHARED = 10_000
_REPORTED = Plan("reported", "reported only: evaluation is never stopped, and its values are left as they are")


@dataclass(frozen=True)
class DetectorSettings:
    """``NanDetector``'s arguments. The defaults hold for the other callbacks when there is none."""

    on_incident: str = "raise"
    replay: bool = True
    save: str = "report"
    dirpath: str | None = None


@dataclass
class IncidentReporter:
    loop: Loop
    reporter: Reporter
    ledger: Ledger
    settings: DetectorSettings
    directory: RunDirectory
    finite_check: FiniteStateCheck

    def __post_init__(self) -> None:
        self.ended_by: Incident | None = None
        self.has_stopped = False
        """Whether it was we who ended the run, and not an exception of the step's own."""
        self.last_good_file: str | None = None
        self.was_news = False
        """Whether the last report had a new culprit or outcome."""
        self._ranks = self.loop.ranks
        self._capturer = StepSaver(self.loop.module) if self.settings.save == "replay" else None
        self._unshared: list[tuple[Incident, Plan]] = []
        self._unlisted: list[BadSample] = []
        self._told = {(incident.key, incident.outcome) for incident in self.ledger.incidents}

    def training(self, failure: Failure, plan: Plan | None) -> Stop | None:
        self.reporter.list_samples(self._note(failure))
        if plan is not None and not plan.gives_up:
            self.report(failure.incident, plan)
            return None
        said = [plan.action] if plan else []
        if plan is None and failure.undone is not None:
            said.append(f"the step was dropped, {failure.undone}")
        if self.settings.on_incident == "warn":
            said.append("training goes on, as on_incident='warn' asks")
            self.report(failure.incident, Plan("skipped" if failure.is_dropped else "reported", "; ".join(said)))
            return None
        said.append("training ends here")
        if plan and failure.onset is not None and not plan.removes_cause:
            said.append("the state is not saved as last-good.ckpt, for it comes from after the onset")
            if earlier := self.loop.checkpoints.last_good(failure.onset.step):
                said.append(f"the last checkpoint from before it is {earlier[0]}")
        elif plan and (saved := self.reporter.save_together(self._ranks, self._save_last_good)):
            said.append(saved)
        raises, self.has_stopped = self.settings.on_incident == "raise", True
        entry = self.report(
            failure.incident, Plan("raised" if raises else "stopped", "; ".join(said)), aloud=not raises
        )
        return Stop(NonFiniteError(entry) if raises else None)

    def filtered(self, samples: Sequence[tuple[Hashable, BadSample]]) -> None:
        """Samples that were left out before their step, each with its incident's key or with a NaN in its field."""
        incidents = [incident for incident in self.ledger.incidents if incident.stage == "train"]
        by_field = {incident.tensor: incident.key for incident in incidents if incident.kind == "bad_data"}
        for incident in incidents:
            own = [sample for key, sample in samples if (key or by_field.get(sample.field)) == incident.key]
            if own:
                self.reporter.keep(self.ledger.add_samples(incident, [sample.id.value for sample in own]))
                self.reporter.list_samples([replace(sample, culprit=incident.culprit) for sample in own])

    def evaluation(self, failure: Failure, plan: Plan | None) -> None:
        """Ranks may have different numbers of batches here, so they compare notes when the loop ends."""
        samples = self._note(failure)
        if self._ranks.size == 1:
            self.reporter.list_samples(samples)
            self.report(failure.incident, plan or _REPORTED)
        elif len(self._unshared) < _MOST_UNSHARED:
            self._unshared.append((failure.incident, _picklable(plan or _REPORTED)))
            self._unlisted += samples

    def evaluation_ended(self) -> None:
        by_rank = self._ranks.gather((self._unshared, self._unlisted))
        self._unshared, self._unlisted = [], []
        self.reporter.list_samples([sample for _, samples in by_rank for sample in samples])
        found = [pair for pairs, _ in by_rank for pair in pairs]
        # Where a step was to blame on some rank, the others have only seen its effect on the epoch's value.
        for incident, plan in [pair for pair in found if pair[0].batch_idx is not None] or found[:1]:
            self.report(incident, plan, is_local=True)

    def exception(self, failure: Failure, error: Exception) -> None:
        """For an exception that goes on. The other ranks know nothing of it."""
        self.reporter.list_samples(self._note(failure))
        plan = Plan("raised", "this step cannot be rescued, so its own exception goes on")
        notes_are_shown = hasattr(error, "add_note")  # from Python 3.11
        entry = self.report(failure.incident, plan, aloud=not notes_are_shown, is_local=True)
        vars(error).setdefault("__notes__", []).append(str(entry))

    def report(self, incident: Incident, plan: Plan, *, aloud: bool = True, is_local: bool = False) -> Incident:
        """Returns the ledger's entry. Unless it ``is_local``, all ranks take rank 0's."""
        if not is_local:
            incident, plan = self._ranks.gather((incident, _picklable(plan)))[0]
        is_new = not self.ledger.find(incident)
        advice = self.reporter.terms.reword(incident.advice)
        entry = self.ledger.add(replace(incident, outcome=plan.outcome, action=plan.action, advice=advice))
        is_decisive = plan.removes_cause or bool(plan.may_go_on) or entry.ends_the_run
        news = is_new or is_decisive or (entry.key, entry.outcome) not in self._told
        self.was_news, self.ended_by = news, entry if entry.ends_the_run else self.ended_by
        self._told = {told for told in self._told if told[0] in self.ledger} | {(entry.key, entry.outcome)}
        tell = partial(self.reporter.incident, news=news, aloud=aloud, alone=is_local and entry.ends_the_run)
        self.reporter.attempt("reporting", tell, entry, incident.step)
        return entry

    def retract(self, claim: str, instead: str) -> None:
        """A remedy's effect could be checked only later, and is not there. Reports lose the words from ``claim`` on."""
        self.reporter.notice(f"{instead}.")
        for entry in self.ledger.incidents:
            if entry.outcome and entry.action and claim in entry.action:
                still_true = entry.action.partition(claim)[0]
                plan = Plan(entry.outcome, still_true).adding(instead) if still_true else Plan("reported", instead)
                self.reporter.keep(self.ledger.amend(entry, plan.outcome, plan.action))

    def keep_for_replay(self, failure: Failure, replayer: Replayer) -> None:
        """With ``save="replay"``, take what a new culprit's step saw, before any remedy changes it."""
        reporter, files, incident = self.reporter, self.reporter.files, failure.incident
        if not self._capturer or not files or self.ledger.find(incident) or incident.rank != self._ranks.rank:
            return
        size = sum(param.numel() * param.element_size() for param in self.loop.module.parameters())
        obstacle = next(filter(None, (recorded.obstacle for recorded in failure.batches)), None)
        replay = replayer.of(failure.batches, failure.fault.weights if failure.fault else None)
        if self.loop.traits.shards_the_model or obstacle:
            reporter.notice(f"no replay is saved: {obstacle or 'the model is sharded'}.")
        elif reporter.attempt(SAVING, files.room_for_replay, size) is False:
            reporter.notice(f"no replay is saved beyond {MOST_REPLAYS} files or {MOST_REPLAY_BYTES / 1e9:g} GB.")
        elif payload := reporter.attempt("capturing a replay", self._capturer.capture, replay):
            reporter.attach_replay(incident, payload)

    def _note(self, failure: Failure) -> Sequence[BadSample]:
        """Returns the samples that it names."""
        self.finite_check.step_failed_on(failure.incident.tensor)
        return failure.bad_samples.named if failure.bad_samples else ()

    def _save_last_good(self) -> str | None:
        if non_finite := self.finite_check.non_finite_in_run():
            earlier = self.loop.checkpoints.last_good()
            where = f"; the last good checkpoint is {earlier[0]}" if earlier else ""
            return f"the state is not saved as last-good.ckpt, for the non-finite {listed(non_finite, most=3)}{where}"
        path = f"{self._ranks.first(None if self._ranks.rank else self.directory.claim())}/last-good.ckpt"
        is_written = self.loop.checkpoints.save(path, self.finite_check.non_finite_in_checkpoint)
        if not self._ranks.any(is_written):
            return None
        self.last_good_file = path
        return f"the last good state is in {path}"


def _picklable(plan: Plan) -> Plan:
    return replace(plan, change=None, apply=None)
