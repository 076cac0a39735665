"""A mean over nothing is routine in some steps. In every step, it is a mistake in the data or the model."""

from dataclasses import dataclass

from lightning_nanwatch.guard.plugins import Findings
from lightning_nanwatch.incident import Incident, listed
from lightning_nanwatch.monitors.avoided_faults import LEAST_FAILURES
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.summary import Finding


@dataclass(eq=False)
class EmptySelections(Findings):
    ledger: Ledger

    def findings(self) -> list[Finding]:
        entries = self.ledger.incidents
        return [self._judge(entry) for entry in entries if (entry.stage, entry.kind) == ("train", "empty_reduction")]

    def _judge(self, entry: Incident) -> Finding:
        topic, steps = f"empty {entry.culprit} {entry.line}", self.ledger.totals.steps
        if entry.count < max(steps, LEAST_FAILURES) or entry.outcome == "filtered":
            return Finding("cleared", topic=topic)
        selector = listed(entry.emptied_by, most=3) or "its mask"
        text = f"the {entry.op} at {entry.file}:{entry.line} had nothing to reduce in every step of {steps}"
        advice = (
            f"find out why nothing is selected by {selector}; an eps or a floor under the count would only hide that"
        )
        return Finding("doubt", f"{text}: nothing is ever selected by {selector}", topic, advice=advice)
