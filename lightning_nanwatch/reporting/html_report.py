"""Lay out ``report.html``: the summary, the curves and the incidents, on one page without scripts or other files."""

import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2
import numpy as np

from lightning_nanwatch.base.text import printable
from lightning_nanwatch.incident import WIDTH, Incident
from lightning_nanwatch.reporting.axes import Axis, step_axis, value_axis
from lightning_nanwatch.reporting.curves import Curve, Marks, RunCurves
from lightning_nanwatch.reporting.incident_files import folder_name, incident_id
from lightning_nanwatch.summary import MEANINGS, RunSummary

FILE_NAME = "report.html"
_REPORT_CHARACTERS = 150_000
"""For all incidents together. With escapes and markup, a character takes up to 6 bytes."""
_SUMMARY_CHARACTERS = 40_000
_PATCH_CHARACTERS = 20_000
_PIN_DISTANCE = 6
"""In percent of the width. Closer numbers would cover each other on a phone."""
_OUTCOMES = {
    "skipped": "step skipped",
    "filtered": "samples left out",
    "repaired": "line repaired",
    "fallback": "precision changed",
    "eps_raised": "eps raised",
    "rolled_back": "rolled back",
    "reported": "reported only",
    "stopped": "run stopped",
    "raised": "run ended",
}
_MOST_LINES = 10
"""Of one remedy across a chart. More would hide the curve, and are short marks like those of skipped steps."""
_LASTING = ("filtered", "repaired", "fallback", "eps_raised", "rolled_back")


@dataclass(frozen=True)
class _Chart:
    title: str
    note: str
    ticks: Sequence[tuple[float, str]]
    """Each with its distance from the top, in percent."""
    paths: Sequence[str]


@dataclass(frozen=True)
class _Row:
    """Of the timeline: one incident with one outcome."""

    number: int
    culprit: str
    outcome: str
    marks: Marks
    path: str

    @property
    def color(self) -> str:
        if self.outcome in ("stopped", "raised"):
            return "ended"
        return "remedy" if self.outcome in _LASTING else "fault"

    @property
    def crosses_the_charts(self) -> bool:
        return self.color != "fault" and len(self.marks.steps) <= _MOST_LINES


def render(summary: RunSummary, incidents: Sequence[Incident], run: RunCurves, patch: bytes = b"") -> str:
    marks = _marks_by_number(incidents, run)
    marked = [step for own in marks.values() for step in own.steps]
    steps = np.concatenate([curve.steps for curve in run.curves.values()] + [np.array(marked, np.int64)])
    axis = step_axis(int(steps.min()), int(steps.max())) if len(steps) else step_axis(0, 1)
    rows = [
        _Row(number, incidents[number - 1].culprit, outcome, own, _ticks_path(axis, own.steps))
        for (number, outcome), own in marks.items()
    ]
    sentences = len(summary.reasons) + len(summary.next_steps) + len(summary.details)
    return _template().render(
        summary=summary,
        meaning=MEANINGS[summary.status],
        sentence_length=_SUMMARY_CHARACTERS // max(sentences, 1),
        charts=list(_charts(run, axis)),
        step_ticks=[(float(axis.percent(step)), label) for step, label in axis.ticks],
        rollbacks=[axis.percent(np.array(span)).clip(0, 100).tolist() for span in run.rollbacks],
        rows=rows,
        pins=_pins(rows, axis),
        outcomes=_OUTCOMES,
        incidents=[(entry, folder_name(entry), _sections(entry, len(incidents))) for entry in incidents],
        patch=_shown(patch.decode(errors="replace").replace("\r\n", "\n"), _PATCH_CHARACTERS).split("\n")[:-1][:400],
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(shown=_shown, with_code=_with_code)
    return environment.from_string(resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"))


def _shown(text: str, most: int = 200) -> str:
    text = printable(text, keep="\n\t")
    return text if len(text) <= most else f"{text[:most]}..."


def _with_code(text: str) -> list[tuple[str, bool]]:
    """The parts of a sentence, and whether each is code.

    >>> _with_code("Run git apply 'a b/fixes.patch' in `/src`.")
    [('Run ', False), ("git apply 'a b/fixes.patch'", True), (' in ', False), ('/src', True), ('.', False)]
    """
    parts = re.split(r"`([^`]*)`|(git apply [^`]*?fixes\.patch'?)", text)
    return [(part, index % 3 > 0) for index, part in enumerate(parts) if part]


def _marks_by_number(incidents: Sequence[Incident], run: RunCurves) -> dict[tuple[int, str], Marks]:
    """An incident that has none, as one from before a resume, is marked where it first came."""
    found: dict[tuple[int, str], Marks] = {}
    for number, incident in enumerate(incidents, 1):
        name, latest = incident_id(incident), incident.outcome or "reported"
        own = {outcome or latest: marks for (other, outcome), marks in run.marks.items() if other == name}
        own = own or {latest: Marks((incident.step,), incident.count)}
        found |= {(number, outcome): marks for outcome, marks in own.items()}
    return found


def _charts(run: RunCurves, steps: Axis) -> Iterator[_Chart]:
    highest, lowest = run.curves["highest_lr"], run.curves["lowest_lr"]
    lrs = [highest] if np.array_equal(highest.values, lowest.values) else [highest, lowest]
    charts = {"Loss": [run.curves["loss"]], "Gradient norm": [run.curves["norm"]], "Learning rate": lrs}
    for title, curves in charts.items():
        if not len(values := np.concatenate([curve.values for curve in curves])):
            continue
        axis = value_axis(values, may_be_log=curves is not lrs or len(lrs) > 1)
        notes = ["highest and lowest parameter group"] if len(curves) > 1 else []
        notes += ["log scale"] if axis.is_log else []
        ticks = [(100 - float(axis.percent(value)), label) for value, label in axis.ticks]
        yield _Chart(title, ", ".join(notes), ticks, [_line_path(curve, steps, axis) for curve in curves])


def _line_path(curve: Curve, steps: Axis, values: Axis) -> str:
    points = zip(steps.percent(curve.steps).tolist(), (100 - values.percent(curve.values)).tolist(), strict=True)
    return "M" + " ".join(f"{x:.2f},{y:.1f}" for x, y in points) + "h0"  # which makes a dot of a single point


def _ticks_path(axis: Axis, steps: Sequence[int]) -> str:
    return "".join(dict.fromkeys(f"M{x:.1f},0V100" for x in axis.percent(np.array(steps)).tolist()))


def _pins(rows: Sequence[_Row], axis: Axis) -> list[tuple[float, list[int]]]:
    """The numbers of the incidents, where each first came. Neighbours share a label."""
    first_steps: dict[int, int] = {}
    for row in rows:
        first_steps[row.number] = min(*row.marks.steps, first_steps.get(row.number, row.marks.steps[0]))
    pins: list[tuple[float, list[int]]] = []
    for number in sorted(first_steps, key=first_steps.__getitem__):
        x = float(axis.percent(first_steps[number]))
        if not pins or x - pins[-1][0] >= _PIN_DISTANCE:
            pins.append((x, []))
        pins[-1][1].append(number)
    return pins


def _sections(incident: Incident, incident_count: int) -> list[tuple[str, str]]:
    """Those of the console's report. The browser wraps the prose anew."""
    texts = {
        label: "\n".join(lines) if label in ("where", "patch") else _unwrapped(lines)
        for label, lines in incident.sections().items()
        if lines
    }
    place = f"{incident.file}:{incident.line}"
    texts["where"] = texts["where"].replace(f"{place}   ", f"{place}\n", 1)
    most = _REPORT_CHARACTERS // incident_count
    if sum(len(printable(text)) for text in texts.values()) > most:
        most //= len(texts)
    return [(label, _shown(text, most)) for label, text in texts.items()]


def _unwrapped(lines: Sequence[str]) -> str:
    r"""A line on which the next word would have fitted ends a paragraph.

    >>> _unwrapped(["3 and 5", "a" * 99, "b", "c"])[-6:]
    'aa b\nc'
    """
    pairs = itertools.pairwise(lines)
    ends = ["\n" if len(line) + len(following.partition(" ")[0]) < WIDTH else " " for line, following in pairs]
    return "".join(line + end for line, end in zip(lines, [*ends, ""], strict=True))
