"""Report: fold an incident into the ledger, tell the user, and end the run if nothing else is left."""

import dataclasses
from collections.abc import Sequence

from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.remedy import Plan
from lightning_nanwatch.guard.verdicts import Failure, Stop
from lightning_nanwatch.incident import Incident, NonFiniteError, listed
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replay
from lightning_nanwatch.replay.saved_steps import Capturer
from lightning_nanwatch.reporting.incident_files import MOST_REPLAY_BYTES, MOST_REPLAYS
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.records_csv import BadSample
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.reporting.run_directory import RunDirectory
from lightning_nanwatch.state.finite_state import FiniteStateCheck

_MOST_UNSHARED = 10_000
_REPORTED = Plan("reported", "reported only: evaluation is never stopped, and its values are left as they are")


class Announcer:
    def __init__(
        self,
        loop: Loop,
        reporter: Reporter,
        ledger: Ledger,
        policy: Policy,
        directory: RunDirectory,
        soundness: FiniteStateCheck,
    ) -> None:
        self._loop, self._ranks, self._reporter, self._ledger = loop, loop.ranks, reporter, ledger
        self._on_incident, self._directory, self._soundness = policy.on_incident, directory, soundness
        self._capturer = Capturer(loop.module) if policy.save == "replay" else None
        self._unshared: list[tuple[Incident, Plan]] = []
        self._unlisted: list[BadSample] = []
        self._told = {(each.key, each.outcome) for each in ledger.incidents}

    def training(self, failure: Failure, plan: Plan | None) -> Stop | None:
        self._reporter.log_counters()
        self._soundness.step_failed_on(failure.incident.tensor)
        self._list(failure)
        if plan is not None and not plan.gives_up:
            self.report(failure.incident, plan)
            return None
        said = [plan.action] if plan else []
        if plan is None and failure.undone is not None:
            said.append(f"the step was dropped, {failure.undone}")
        if self._on_incident == "warn":
            said.append("training goes on, as on_incident='warn' asks")
            self.report(failure.incident, Plan("skipped" if failure.is_dropped else "reported", "; ".join(said)))
            return None
        said.append("training ends here")
        if plan and failure.onset is not None and not plan.mends:
            earlier = self._loop.last_good(failure.onset.step)
            said.append("the state is not saved as last-good.ckpt, for it comes from after the onset")
            said += [f"the last checkpoint from before it is {earlier[0]}"] if earlier else []
        elif plan and (saved := self._reporter.save_together(self._ranks, self._save_last_good)):
            said.append(saved)
        raises = self._on_incident == "raise"
        entry = self.report(
            failure.incident, Plan("raised" if raises else "stopped", "; ".join(said)), aloud=not raises
        )
        return Stop(NonFiniteError(entry) if raises else None)

    def screened(self, entries: Sequence[BadSample]) -> None:
        """Records that were left out for a NaN in a field that is a known culprit. No step has failed on them."""
        culprits = {
            each.tensor: each for each in self._ledger.incidents if (each.stage, each.kind) == ("train", "bad_data")
        }
        for field, culprit in culprits.items():
            own = [dataclasses.replace(each, culprit=culprit.culprit) for each in entries if each.field == field]
            if own:
                self._reporter.keep(self._ledger.add_records(culprit, [each.record.value for each in own]))
                self._reporter.list_records(own)

    def evaluation(self, failure: Failure, plan: Plan | None) -> None:
        """Ranks may have different numbers of batches here, so they compare notes when the loop ends."""
        incident, words = failure.incident, _words(plan or _REPORTED)
        self._soundness.step_failed_on(incident.tensor)
        if self._ranks.size == 1:
            self._list(failure)
            self.report(incident, words)
        elif len(self._unshared) < _MOST_UNSHARED:
            self._unshared.append((incident, words))
            self._unlisted += failure.guilt.entries if failure.guilt else ()

    def evaluation_ended(self) -> None:
        everyone = self._ranks.gather((self._unshared, self._unlisted))
        self._unshared, self._unlisted = [], []
        self._reporter.list_records([entry for _, entries in everyone for entry in entries])
        found = [pair for pairs, _ in everyone for pair in pairs]
        # Where a step was to blame on some rank, the others have only seen its effect on the epoch's value.
        for incident, plan in [pair for pair in found if pair[0].batch_idx is not None] or found[:1]:
            self.report(incident, plan, alone=True)

    def exception(self, failure: Failure, error: Exception) -> None:
        """For an exception that goes on. The other ranks know nothing of it."""
        self._soundness.step_failed_on(failure.incident.tensor)
        self._list(failure)
        plan = Plan("raised", "this step cannot be rescued, so its own exception goes on")
        notes_are_shown = hasattr(error, "add_note")  # from Python 3.11
        entry = self.report(failure.incident, plan, aloud=not notes_are_shown, alone=True)
        vars(error).setdefault("__notes__", []).append(str(entry))

    def report(self, incident: Incident, plan: Plan, *, aloud: bool = True, alone: bool = False) -> Incident:
        """Returns the ledger's entry. Unless it is ``alone``, all ranks take rank 0's."""
        if not alone:
            incident, plan = self._ranks.gather((incident, _words(plan)))[0]
        earlier = self._ledger.find(incident)
        entry = self._ledger.add(dataclasses.replace(incident, outcome=plan.outcome, action=plan.action))
        news = (
            not earlier
            or plan.mends
            or bool(plan.may_go_on)
            or entry.ends_the_run
            or (entry.key, entry.outcome) not in self._told
        )
        self._told = {told for told in self._told if told[0] in self._ledger} | {(entry.key, entry.outcome)}
        is_own = alone and entry.ends_the_run
        self._reporter.attempt(
            "reporting",
            lambda: self._reporter.incident(entry, incident.step, news=news, aloud=aloud, alone=is_own),
        )
        return entry

    def retract(self, claim: str, instead: str) -> None:
        """A remedy's effect could be checked only later, and is not there. Reports lose the words from ``claim`` on."""
        self._reporter.notice(f"{instead}.")
        for entry in self._ledger.incidents:
            if entry.outcome and entry.action and claim in entry.action:
                still_true = entry.action.partition(claim)[0]
                plan = Plan(entry.outcome, still_true).adding(instead) if still_true else Plan("reported", instead)
                self._reporter.keep(self._ledger.amend(entry, plan.outcome, plan.action))

    def keep_for_replay(self, incident: Incident, replay: Replay) -> None:
        """With ``save="replay"``, take what a new culprit's step saw, before any remedy changes it."""
        reporter, files = self._reporter, self._reporter.files
        if not self._capturer or not files or self._ledger.find(incident) or incident.rank != self._ranks.rank:
            return
        size = sum(parameter.numel() * parameter.element_size() for parameter in self._loop.module.parameters())
        obstacle = next(filter(None, (record.obstacle for record in replay.batches)), None)
        if self._loop.traits.shards_the_model or obstacle:
            reporter.notice(f"no replay is saved: {obstacle or 'the model is sharded'}.")
        elif reporter.attempt(SAVING, files.room_for_replay, size) is False:
            reporter.notice(f"no replay is saved beyond {MOST_REPLAYS} files or {MOST_REPLAY_BYTES / 1e9:g} GB.")
        elif payload := reporter.attempt("capturing a replay", self._capturer.capture, replay):
            reporter.replays[incident.key] = payload

    def _list(self, failure: Failure) -> None:
        if failure.guilt is not None:
            self._reporter.list_records(failure.guilt.entries)

    def _save_last_good(self) -> str | None:
        if poison := self._soundness.poison_in_run():
            earlier = self._loop.last_good()
            where = f"; the last sound checkpoint is {earlier[0]}" if earlier else ""
            return f"the state is not saved as last-good.ckpt, for the non-finite {listed(poison, most=3)}{where}"
        directory = self._ranks.first(None if self._ranks.rank else self._directory.claim())
        path = f"{directory}/last-good.ckpt"
        if self._loop.save(path, self._soundness.poison_in_checkpoint):
            return f"the last good state is in {path}"
        return None


def _words(plan: Plan) -> Plan:
    """What can be sent to another rank."""
    return Plan(plan.outcome, plan.action, mends=plan.mends, may_go_on=plan.may_go_on)
