"""Keep a run's ``RunSummary`` current, from its incidents and from what the plugins have found."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_nanwatch.guard.clock import Backoff, Clock
from lightning_nanwatch.guard.history import TrainingHistory
from lightning_nanwatch.guard.plugins import HookRegistry
from lightning_nanwatch.guard.record import OpenStep
from lightning_nanwatch.guard.report import IncidentReporter
from lightning_nanwatch.guard.results import Failure, Plan
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.next_steps import next_steps
from lightning_nanwatch.reporting.patch_file import PatchFile
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.summary import Divergence, Finding, RunSummary, RunTotals, Status, sentence

SHORTEST_PAUSE, LONGEST_PAUSE = 8, 200
"""Once anything has happened, the model is measured and the summary written after pauses that grow so far."""
_GROWTH = 1.4
_SHOWN_INCIDENTS = 10
_WHAT = "the summary"


@dataclass(eq=False)
class Summarizer:
    loop: Loop
    hooks: HookRegistry
    history: TrainingHistory
    clock: Clock
    ledger: Ledger
    incidents: IncidentReporter
    reporter: Reporter

    def __post_init__(self) -> None:
        self.due_at = math.inf
        """The step after which ``measure`` is to be called. It is the same on all ranks."""
        self.epoch_end_due_at = math.inf
        """Likewise after an epoch's last batch, which may be the run's."""
        self.trains = False
        self._pauses = Backoff(SHORTEST_PAUSE, LONGEST_PAUSE)
        self._steps_before = self.totals.steps
        self._earlier_doubts = self.totals.doubts
        self._agreed: tuple[tuple[int, int], list[Finding]] | None = None
        """The findings of all ranks, and how many batches had run by then."""
        self._records_file: str | None = None
        self._patch = PatchFile()
        self._before_onset: tuple[int, str | None] = 0, None
        self._has_seen_the_start = self.loop.step == 0 or self.totals.first_loss is not None
        self.history.resume(self.totals.first_loss, self.totals.best_loss)

    @property
    def totals(self) -> RunTotals:
        return self.ledger.totals

    def begin_training(self) -> None:
        self.trains = True
        self._earlier_doubts = [pair for pair in self._earlier_doubts if pair[0].topic != "stopped"]

    def add(self, failure: Failure, plan: Plan | None, *, is_news: bool) -> None:
        """A training step's failure, once it has been reported. On all ranks."""
        totals, onset = self.totals, failure.onset
        totals.skipped_updates += failure.is_dropped and not (plan is not None and plan.retries)
        if onset is not None and not (plan is not None and plan.removes_cause):
            began = min(onset.step, totals.divergence.onset) if totals.divergence else onset.step
            totals.divergence = Divergence(began, onset.high_loss, onset.is_lost)
        if is_news:
            self._pauses.shorten()
        if is_news or self.due_at + LONGEST_PAUSE <= self.clock.step:  # the latter if no step has passed since
            self.due_at = self.clock.step
            self.refresh()

    def add_rollback(self, step: int, updates: int) -> None:
        totals = self.totals
        totals.rolled_back_updates += updates
        if totals.divergence is not None and step <= totals.divergence.onset:
            totals.divergence = None

    def measure(self, step: OpenStep) -> None:
        """After a step that has passed, on all ranks."""
        if self.ledger.summary.status != "healthy" and self.hooks.call_on_all_ranks(self.loop.ranks, "measure", step):
            self._pauses.shorten()
        self.refresh()
        if self.due_at < math.inf:
            self._pauses.postpone(self.clock.step)
            self.due_at, self.epoch_end_due_at = self._pauses.due_at, self.clock.step * _GROWTH

    def refresh(self) -> None:
        """On all ranks, which then have the same summary."""
        self.reporter.attempt(_WHAT, self.loop.ranks.all_ranks, self._agree)
        self.publish()

    def publish(self) -> None:
        """It holds no collective."""
        self.reporter.attempt(_WHAT, self._publish, None, False)

    def finish(self, error: BaseException | None) -> None:
        """It holds no collective."""
        if error is not None and self.reporter.sink.is_main:  # the ranks have not agreed on a step that raised
            self._patch = self.reporter.save_patch(self.ledger.incidents)
        self.reporter.attempt(_WHAT, self._publish, error, True)
        summary, ended_by = self.ledger.summary, self.incidents.ended_by
        is_told = not self.trains and (not self.reporter.has_news or ended_by is not None)
        self.reporter.finish(None if summary.status == "healthy" or is_told else summary)

    def _agree(self) -> None:
        files = self.reporter.records_file, self.reporter.save_patch(self.ledger.incidents)
        by_rank = self.loop.ranks.gather((self._own_findings(), self.reporter.has_news, files))
        self._records_file, self._patch = by_rank[0][2]
        doubts = [finding for findings, *_ in by_rank for finding in findings if finding.kind in ("failed", "doubt")]
        self._agreed = self._now, [*doubts, *(finding for finding in by_rank[0][0] if finding not in doubts)]
        if self.due_at == math.inf and (doubts or self.ledger.incidents or any(news for _, news, _ in by_rank)):
            self.due_at = self.clock.step
        if since := _in_doubt_since(doubts):
            found = self.loop.checkpoints.last_good(since)
            self._before_onset = since, found and found[0]

    @property
    def _now(self) -> tuple[int, int]:
        return self.clock.micro_batches, self.clock.evaluation_batches

    def _own_findings(self) -> list[Finding]:
        totals, history = self.totals, self.history
        totals.steps = self._steps_before + self.clock.step + 1
        if self._has_seen_the_start and not math.isnan(history.first):
            totals.first_loss, totals.best_loss = history.first, min(history.best, history.first)
        return [finding for own in self.hooks.call("findings") for finding in own]

    def _publish(self, error: BaseException | None, is_final: bool) -> None:
        is_agreed = self._agreed is not None and self._agreed[0] == self._now
        findings = self._agreed[1] if self._agreed is not None and is_agreed else self._own_findings()
        doubts, incidents = self._doubts(findings), self.ledger.incidents
        checkpoint = self._checkpoint(doubts)
        summary = RunSummary(checkpoint=checkpoint, is_final=is_final)
        if doubts or incidents or any(finding.kind != "cleared" for finding in findings) or self.reporter.has_news:
            records_file = self.reporter.records_file or self._records_file
            steps = next_steps(incidents, records_file, self._patch, self.reporter.terms, is_in_doubt=bool(doubts))
            steps += [doubt.advice for doubt in doubts if doubt.advice]
            if doubts and checkpoint:
                steps.append(f"resume from {checkpoint}, the last checkpoint to trust")
            summary = replace(
                summary,
                status=_status(doubts),
                reasons=tuple(sentence(doubt.text) for doubt in doubts),
                next_steps=tuple(dict.fromkeys(map(sentence, steps))),
                details=(*_incident_lines(incidents), *self._details(findings, error, is_final)),
            )
        if summary != self.ledger.summary:
            self.ledger.summary = summary
            if summary.status != "healthy" and (self.trains or self.reporter.has_news):
                self.reporter.save_summary(summary)

    def _doubts(self, findings: Sequence[Finding]) -> list[Finding]:
        """One from before a resume stands until its topic is measured again, or the run has become twice as long."""
        steps, by_topic = self.totals.steps, dict[str, tuple[Finding, int]]()
        if (culprit := self.incidents.ended_by) is not None:
            text = f"the run was stopped at step {self.loop.step}, by this: {culprit.headline}"
            by_topic["stopped"] = Finding("failed", text, "stopped", None), steps
        for kind in ("failed", "doubt", "cleared"):
            for finding in [finding for finding in findings if finding.kind == kind]:
                by_topic.setdefault(finding.topic, (finding, steps))
        for doubt, measured_at in self._earlier_doubts:
            if steps <= 2 * measured_at:
                by_topic.setdefault(doubt.topic, (doubt, measured_at))
        self.totals.doubts = [pair for pair in by_topic.values() if pair[0].kind != "cleared"]
        return sorted((doubt for doubt, _ in self.totals.doubts), key=lambda doubt: doubt.kind != "failed")

    def _checkpoint(self, doubts: Sequence[Finding]) -> str | None:
        if (since := _in_doubt_since(doubts)) is None:
            newest = self.incidents.last_good_file or self.loop.checkpoints.newest
            return newest if self.trains else self.ledger.summary.checkpoint
        return self._before_onset[1] if since == self._before_onset[0] else None

    def _details(self, findings: Sequence[Finding], error: BaseException | None, is_final: bool) -> list[str]:
        def texts(kind: str) -> list[str]:
            return [finding.text for finding in findings if finding.kind == kind]

        totals, history, lines = self.totals, self.history, texts("note")
        if records_file := self.reporter.records_file or self._records_file:
            lines.append(f"the samples are listed in {records_file}")
        if steps := totals.steps:
            lost = min(totals.skipped_updates + totals.rolled_back_updates, steps)
            lines.append(", and ".join([f"{lost} of {steps} updates were lost ({lost / steps:.1%})", *texts("lost")]))
        if not self.trains:
            return lines + [f"changed: {text}" for text in texts("changed")]
        if not math.isnan(level := history.level):
            first, best = number(history.first), number(min(level, history.best, history.first))
            verb, start = "ended" if is_final else "is", "at first" if self._has_seen_the_start else "at the resume"
            lines.append(f"the loss {verb} at {number(level)}, after {first} {start} and {best} at best")
        lines.append(f"changed: {'; '.join(texts('changed'))}" if texts("changed") else "no setting was changed")
        if self.incidents.ended_by is not None and self.incidents.has_stopped:
            lines.append("NanWatch ended the run")
        elif is_final:
            lines.append(f"the run ended with {type(error).__name__}" if error else "training finished")
        return lines


def _in_doubt_since(doubts: Sequence[Finding]) -> int | None:
    return min((doubt.since for doubt in doubts if doubt.since is not None), default=None)


def _status(doubts: Sequence[Finding]) -> Status:
    if any(doubt.kind == "failed" for doubt in doubts):
        return "failed"
    return "suspect" if doubts else "rescued"


def _incident_lines(incidents: Sequence[Incident]) -> list[str]:
    lines = [
        f"{entry.count} x {entry.culprit} ({entry.stage}, {entry.kind}), from step {entry.step}: {entry.outcome}"
        for entry in incidents[:_SHOWN_INCIDENTS]
    ]
    if more := len(incidents[_SHOWN_INCIDENTS:]):
        lines.append(f"and {more} more incidents")
    return lines
