"""Tell the user: on the console, through the loop's loggers, and in files. A failure here never ends the run."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from lightning_nanwatch.base import errors
from lightning_nanwatch.base.loop_terms import LIGHTNING, LoopTerms
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.base.text import printable, publishable
from lightning_nanwatch.data.bad_samples import BadSample
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.reporting import console, tensorboard
from lightning_nanwatch.reporting.curves import RunCurves
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.reporting.incident_files import IncidentFiles, folder_name
from lightning_nanwatch.reporting.ledger import CAPACITY
from lightning_nanwatch.reporting.loggers import LoggerOutput, PendingRows, Sink, Tracker
from lightning_nanwatch.reporting.patch_file import PatchFile
from lightning_nanwatch.reporting.publishing import published
from lightning_nanwatch.reporting.summary_files import SummaryFiles
from lightning_nanwatch.summary import RunSummary

T = TypeVar("T")
SAVING = "saving an incident"
"""The one topic of all that is written to the run's directory, so that it fails with one warning."""
_PICTURE = "logging a picture"
_OUTPUT = (SAVING, "logging to", "writing to")
"""The errors of a disk or a logger hold no sample, and are shown whole."""


class Reporter:
    def __init__(self, sink: Sink, terms: LoopTerms = LIGHTNING) -> None:
        self.sink, self.terms = sink, terms
        self.files: IncidentFiles | None = None
        self.summary_files: SummaryFiles | None = None
        self.page_content: Callable[[], tuple[Sequence[Incident], RunCurves]] | None = None
        """Gives what report.html shows beside the summary."""
        self.records_file: str | None = None
        """The list of bad samples, once there is one. Only rank 0 knows it."""
        self.has_news = False
        """Whether there has been an incident or a warning that the summary has to speak of."""
        self._replays: dict[tuple[object, ...], dict[str, Any]] = {}
        self.rows = PendingRows()
        self._tensorboard_only: tuple[str, ...] = ()
        self._drawn: dict[str, tuple[Any, int]] = {}
        self._counted: tuple[int, dict[str, float]] | None = None
        self._has_dashboard = False
        self._painter: ThreadPoolExecutor | None = None
        self._said: set[str] = set()
        self._incidents: dict[tuple[object, ...], Incident] = {}

    def save_to(self, files: IncidentFiles) -> None:
        self.files, self.summary_files = files, SummaryFiles(files.directory, functools.partial(self.failed, SAVING))

    def save_summary(self, summary: RunSummary) -> None:
        if self.summary_files is not None and self.sink.is_main:
            self._flush_samples()
            self.attempt(SAVING, self.summary_files.write, summary)

    def save_patch(self, incidents: Sequence[Incident]) -> PatchFile:
        files = self.summary_files if self.sink.is_main else None
        return files and self.attempt(SAVING, files.write_patch, incidents) or PatchFile()

    def save_page(self) -> bool:
        """Off the training thread. Returns whether this rank has a summary to show."""
        files, content = self.summary_files, self.page_content
        if files is None or files.summary is None or content is None:
            return False
        self.attempt(SAVING, lambda: files.write_page(*content()))
        return True

    def earlier_curves(self) -> RunCurves | None:
        return self.summary_files.earlier_curves() if self.summary_files is not None and self.sink.is_main else None

    def attach_replay(self, incident: Incident, payload: dict[str, Any]) -> None:
        """It is saved with the incident, which is about to be reported."""
        self._replays[incident.key] = payload

    def keep_to_tensorboard(self, *prefixes: str) -> None:
        """Tags that begin so go to no other logger."""
        self._tensorboard_only += prefixes

    def step(self) -> int:
        return self.sink.axis

    def is_logged(self, every_n_steps: int | None) -> bool:
        """Whether the running training step is one of these. ``None`` means those on which the loop logs."""
        interval = every_n_steps or self.sink.every_n_steps
        return bool(interval) and (self.sink.step + 1) % interval == 0

    def until_logged(self, every_n_steps: int | None) -> float:
        """How many steps come before the next of those."""
        interval = every_n_steps or self.sink.every_n_steps
        return -(self.sink.step + 1) % interval if interval else math.inf

    def incident(self, entry: Incident, step: int, *, news: bool, aloud: bool, alone: bool) -> None:
        """In full if there is ``news``. A mere repeat gets one line, when its count reaches a power of two.

        ``alone``: only this rank knows of it, and so has to save it.
        """
        self.keep(entry)
        if not news and entry.count.bit_count() != 1:
            return
        self._save(entry, alone=alone)
        if aloud:
            repeat = f"NanWatch: {entry.culprit} again at step {step} ({entry.count} times so far): {entry.action}"
            self.say(str(entry) if news else printable(repeat))
        self.text("nanwatch/incident", str(entry))
        self.text("nanwatch/action", printable(f"{entry.culprit}: {entry.action}"))
        self._incident_to_trackers(entry, is_urgent=news)

    def keep(self, entry: Incident) -> None:
        """For the summary, and for the last word in its files."""
        self.has_news = True
        if len(self._incidents) < CAPACITY or entry.key in self._incidents:
            self._incidents[entry.key] = entry

    def list_samples(self, samples: Sequence[BadSample]) -> None:
        files = self.files if samples and self.sink.is_main else None
        if files is not None and self.attempt(SAVING, lambda: files.records.append(samples) > 0):
            self.records_file = files.records.path

    def _flush_samples(self) -> None:
        if self.records_file is not None and self.files is not None:
            self.attempt(SAVING, self.files.records.flush)

    def action(self, message: str) -> None:
        """Announce something that was done without an incident."""
        message = printable(message, keep="\n\t")
        self.say(f"NanWatch: {message}")
        self.text("nanwatch/action", message)
        self._to_trackers("nanwatch/action", f"step-{self.step():07d}-action", message, is_urgent=False)

    def finish(self, summary: RunSummary | None = None) -> None:
        if self.save_page() and self.summary_files is not None:
            self.attempt(SAVING, self.summary_files.wait)
        self.page_content = None
        if self._painter is not None:
            self._painter.shutdown()
            self._painter = None
        self._send_pictures()
        self.flush()
        incidents, self._incidents = list(self._incidents.values()), {}
        for incident in incidents:
            self._save(incident)
            if incident.count.bit_count() != 1 or incident.records:  # it has changed since it was last sent
                self._incident_to_trackers(incident, is_urgent=False)
        self._flush_samples()
        if summary is not None:
            self.say(str(summary))
            self.text("nanwatch/summary", str(summary))
            self._to_trackers("nanwatch/summary", "summary", str(summary.published()), is_urgent=True)
        self.has_news = False
        for tracker in self.sink.trackers_in_use():
            if not tracker.outbox.close():
                name = type(tracker).__name__
                self.say(f"NanWatch: {name} does not answer, so some of our logs have not reached it.")
        self._report_tracker_errors()

    def log_counters(self, counters: dict[str, float]) -> None:
        if counters and (counted := (self.step(), counters)) != self._counted:
            self._counted = counted
            self.scalars(counters)

    def scalars(self, values: Mapping[str, float | None]) -> None:
        """Straight to the loggers: ``self.log`` would fill ``callback_metrics``, and be undone with a skipped step."""
        if not "".join(values).isprintable():
            values = {printable(tag): value for tag, value in values.items()}
        finite = {tag: value for tag, value in values.items() if value is not None and math.isfinite(value)}
        if not finite or not self.sink.is_main:
            return
        if self.rows.is_of_another_step(step := self.step()):
            self.flush()
        for output in self.sink.loggers():
            if output.is_tensorboard:
                self._log(output, step, finite)
            elif own := {tag: value for tag, value in finite.items() if not tag.startswith(self._tensorboard_only)}:
                self.rows.add(output, own, step)

    def flush(self) -> None:
        for row in self.rows.take_all():
            self._log(*row)
        self._report_tracker_errors()

    def text(self, tag: str, text: str) -> None:
        self._to_tensorboard(tensorboard.add_text, tag, text, self.step())

    def histogram(self, tag: str, lowest: int, counts: Sequence[float]) -> None:
        tag = tag if tag.isprintable() else printable(tag)
        self._to_tensorboard(tensorboard.add_histogram, tag, lowest, counts, self.step())

    def heat_map(self, tag: str, data: HeatMap, scale: Scale) -> None:
        frozen = data.frozen()
        self._draw(tag, lambda pictures: pictures.heat_map(frozen, scale))

    def exponents(self, tag: str, histograms: Mapping[str, Sequence[float]]) -> None:
        self._draw(tag, lambda pictures: pictures.exponents(histograms))

    def dashboard(self) -> None:
        if not self._has_dashboard:
            self._has_dashboard = True
            self._to_tensorboard(tensorboard.add_dashboard)

    def notice(self, message: str) -> None:
        """A warning, once, on the console and beside the curves."""
        if (message := printable(message)) not in self._said:
            self.say_once(message, f"NanWatch: {message}")
            self.text("nanwatch/warning", message)
            self._to_trackers("nanwatch/warning", f"step-{self.step():07d}-warning", message, is_urgent=True)

    def warn_once(self, topic: str, message: str) -> None:
        """Of something that the summary has to speak of."""
        self.has_news = True
        if topic not in self._said:
            self._said.add(topic)
            self.notice(message)

    def say(self, message: str) -> None:
        if self.sink.is_main:
            _say(message)

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self.say(printable(message))

    def attempt(self, what: str, work: Callable[..., T], *args: Any) -> T | None:
        """The result of ``work``, or ``None`` and one warning if it raises."""
        try:
            return work(*args)
        except Exception as error:
            self.failed(what, error)
            return None

    def failed(self, what: str, error: Exception) -> None:
        """On whichever rank it happened."""
        if what not in self._said:
            self._said.add(what)
            why = f"{type(error).__name__}: {error}" if what.startswith(_OUTPUT) else errors.describe(error)
            _say(printable(f"NanWatch: {what} failed, and the run goes on: {why}"))

    def save_together(self, ranks: Ranks, work: Callable[..., T], *args: Any) -> T | None:
        """``attempt``, for a file in the run's directory that all ranks take part in. Rank 0 warns for all."""
        try:
            return ranks.all_ranks(work, *args)
        except Exception as error:
            if self.sink.is_main:
                self.failed(SAVING, error)
            return None

    def _draw(self, tag: str, draw: Callable[[Any], Any]) -> None:
        """Off the training thread. ``finish`` waits for the pictures."""
        if not self.sink.is_main:
            return
        self._send_pictures()
        writers = self.attempt(_PICTURE, self.sink.tensorboard_writers) or []
        if self._trackers() or writers:
            self._painter = self._painter or ThreadPoolExecutor(1, "nanwatch-pictures")
            self._painter.submit(self.attempt, _PICTURE, self._paint, tag, draw, self.step(), writers)

    def _paint(self, tag: str, draw: Callable[[Any], Any], step: int, writers: list[Any]) -> None:
        from lightning_nanwatch.reporting import pictures  # so that Pillow is imported only now

        self._drawn[tag] = (pixels := draw(pictures)), step
        for writer in writers:
            writer.add_image(tag, pixels, step, dataformats="HWC")

    def _send_pictures(self) -> None:
        while self._drawn:
            tag, (pixels, step) = self._drawn.popitem()
            for tracker in self._trackers():
                self._post(tracker, tag, functools.partial(tracker.picture, tag, pixels, step))

    def _incident_to_trackers(self, incident: Incident, *, is_urgent: bool) -> None:
        self._to_trackers("nanwatch/incident", folder_name(incident), str(published(incident)), is_urgent=is_urgent)

    def _to_trackers(self, tag: str, name: str, text: str, *, is_urgent: bool) -> None:
        for tracker in self._trackers():
            report = functools.partial(tracker.report, tag, name, publishable(text), self.step(), is_urgent=is_urgent)
            self._post(tracker, (name, text), report)

    def _post(self, tracker: Tracker, key: Hashable, call: Callable[[], None]) -> None:
        self.attempt(f"logging to {type(tracker).__name__}", tracker.outbox.post, key, call)

    def _report_tracker_errors(self) -> None:
        for tracker in self.sink.trackers_in_use():
            if error := tracker.outbox.take_error():
                self.failed(f"logging to {type(tracker).__name__}", error)

    def _trackers(self) -> list[Tracker]:
        return (self.attempt("logging to a tracker", self.sink.trackers) if self.sink.is_main else None) or []

    def _log(self, output: LoggerOutput, step: int, values: Mapping[str, float]) -> None:
        self.attempt(f"logging to {type(output.logger).__name__}", output.log, values, step)

    def _to_tensorboard(self, write: Callable[..., None], *args: Any) -> None:
        writers = self.attempt("writing to TensorBoard", self.sink.tensorboard_writers) if self.sink.is_main else None
        for writer in writers or ():
            self.attempt("writing to TensorBoard", write, writer, *args)

    def _save(self, incident: Incident, *, alone: bool = False) -> None:
        if self.files is not None and (alone or self.sink.is_main):
            self.attempt(SAVING, self.files.write, incident)
        if self.files is not None and (payload := self._replays.pop(incident.key, None)):
            self.attempt(SAVING, self.files.write_replay, incident, payload)


def _say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a closed stream leaves nowhere to complain
        console.say(message)
