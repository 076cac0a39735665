"""What the callbacks of one run ask for, and the guard that is made from that, whoever runs the loop."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from lightning_nanwatch.base import signals
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.data.bad_samples import KnownBadSamples
from lightning_nanwatch.diagnosis.stable_ops.repair import Repair
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.report import DetectorSettings
from lightning_nanwatch.monitors.avoided_faults import AvoidedFaults
from lightning_nanwatch.monitors.empty_selections import EmptySelections
from lightning_nanwatch.monitors.model_health import EvaluationHealth, ModelHealth
from lightning_nanwatch.monitors.non_finite_buffers import NonFiniteBuffers
from lightning_nanwatch.monitors.run_report import RunReport
from lightning_nanwatch.monitors.target_ranges import TargetRanges
from lightning_nanwatch.monitors.uninitialised_weights import UninitialisedWeights
from lightning_nanwatch.remedies.bad_samples.dropped import DroppedSamples
from lightning_nanwatch.remedies.bad_samples.extreme_inputs import ExtremeTrainingInputs, ExtremeValidationInputs
from lightning_nanwatch.remedies.bad_samples.search import SampleSearch
from lightning_nanwatch.remedies.divergence.analyzer import DivergenceAnalyzer
from lightning_nanwatch.remedies.divergence.detector import DivergenceDetector
from lightning_nanwatch.remedies.divergence.lr_cap import LrCap
from lightning_nanwatch.remedies.optimizer_state import BrokenOptimizerState
from lightning_nanwatch.remedies.precision.silent_overflow import SilentOverflowDetector
from lightning_nanwatch.remedies.redraw import DrawSearch
from lightning_nanwatch.remedies.skip.harmless_faults import HarmlessFaults
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.reporting import resuming
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.reporter import SAVING, Reporter
from lightning_nanwatch.state import saved_lr


@dataclass(frozen=True)
class RunOptions:
    """Each callback gives the fields that it has a say in."""

    ledger: Ledger
    detector: DetectorSettings | None = None
    rescues: bool = False
    """Whether some callback skips steps or leaves samples out."""
    id_key: str | int | None = None
    known_bad_samples: KnownBadSamples | None = None
    """Of training, if a callback filters them."""
    repairs: Sequence[Repair] = ()
    lr_cap: LrCap = field(default_factory=LrCap)
    reports_finite_divergence: bool = True


class Setup:
    def __init__(self, loop: Loop, reporter: Reporter, run_id: str) -> None:
        """``run_id`` holds unless the ledger continues an earlier run."""
        self.loop, self.reporter, self.run_id = loop, reporter, run_id
        self.hosted: list[Any] = []
        """The parts of ``NanWatch``, of which the loop does not know."""
        self._patches = Patches()
        """They come off when the run ends."""
        self._defaults = RunOptions(Ledger())
        self._options: list[Callable[[], Mapping[str, Any]]] = []
        self._plugins: list[Callable[[Guard], Iterable[Plugin]]] = []
        self._lowered_lrs: list[saved_lr.Edit] = []

    @property
    def options(self) -> RunOptions:
        """As they are now: a callback's state may yet be loaded."""
        fields = {name: value for own in self._options for name, value in own().items()}
        return replace(self._defaults, **fields)

    def add(self, options: Callable[[], Mapping[str, Any]], plugins: Callable[[Guard], Iterable[Plugin]]) -> None:
        """A callback's part in the run. Its ``plugins`` are made when the first loop starts."""
        self._options.append(options)
        self._plugins.append(plugins)

    def host(self, parts: Iterable[Any]) -> None:
        self.hosted += parts

    def resume_schedule(self, lowered: list[saved_lr.Edit]) -> None:
        """Take back what a cap did to the saved state, once the optimizers and the schedulers have loaded it."""
        self._lowered_lrs = lowered

    def make_guard(self, default_folder: Callable[[], str], *, fits: bool) -> Guard:
        loop, reporter, options, ranks = self.loop, self.reporter, self.options, self.loop.ranks
        ledger, folder = options.ledger, options.detector and options.detector.dirpath or default_folder()
        own = ledger.run_id or self.run_id, ledger.run_id is not None and bool(ledger.incidents)
        ledger.run_id, is_resumed = ranks.gather(own)[0]
        guard = Guard(loop, reporter, ledger, options.detector, folder, options.repairs)
        if is_resumed:
            whole = partial(resuming.whole_incidents, ledger.incidents)
            found = None if ranks.rank else reporter.attempt(SAVING, lambda: whole(guard.directory.earlier()))
            ledger.replace(ranks.first(found) or ledger.incidents)
        self._patches.callback(signals.release)
        for plugins in self._plugins:
            guard.add(*plugins(guard))
        guard.add(*standard_plugins(guard, options, fits=fits))
        if reporter.files is not None:
            guard.add(RunReport(loop, guard.history, guard.clock, ledger, reporter, fits=fits))
        if edits := saved_lr.reverse(self._lowered_lrs):
            reporter.attempt("resuming the schedule", saved_lr.apply, loop.optimizers, loop.schedulers, edits)
        known = (options.known_bad_samples or KnownBadSamples()).ids
        if fits and (is_resumed or known) and reporter.files is not None and ranks.rank == 0:
            earlier = ledger.incidents if is_resumed else []
            reporter.records_file = reporter.attempt(SAVING, resuming.carry_over, reporter.files, earlier, known)
        if fits:
            guard.summarizer.begin_training()
        if guard.detects:
            guard.add(SilentOverflowDetector(loop, guard.diagnoser, reporter), NonFiniteBuffers(loop, reporter))
        reporter.attempt("intercepting device-side asserts", guard.intercept_asserts, self._patches)
        return guard


def standard_plugins(guard: Guard, options: RunOptions, *, fits: bool) -> Iterator[Plugin]:
    """The analyzers and detectors that come with any callback that detects, so that each works alone."""
    if not guard.detects:
        return
    known = defaultdict(KnownBadSamples, train=options.known_bad_samples or KnownBadSamples())
    loop, history, filters = guard.loop, guard.history, options.known_bad_samples is not None
    if fits:
        yield ExtremeTrainingInputs(
            guard.diagnoser, known["train"], history, lambda: guard.step, guard.reporter, drops=filters
        )
    snapshots = partial(guard.hooks.first, "earlier_weights")
    yield (optimizer_state := BrokenOptimizerState(loop, guard.inventory, guard.respond, guard.rescues))
    parts = guard.diagnoser.replayer, known["train"], snapshots, optimizer_state.advice_for_divergence
    yield (divergence := DivergenceAnalyzer(loop, history, *parts))
    yield DivergenceDetector(divergence, guard.diagnoser, options.reports_finite_divergence)
    extreme_inputs = ExtremeValidationInputs(guard.local_diagnoser, known["validate"])
    yield from (UninitialisedWeights(guard.inventory, guard.weight_check.non_finite), DrawSearch(filters))
    yield SampleSearch(known, extreme_inputs.usual_peaks)
    if fits and filters:
        yield extreme_inputs
    yield EvaluationHealth(guard.ledger, history)
    if fits:
        yield ModelHealth(guard.ledger, history, guard.weight_check.non_finite, guard.diagnoser)
        yield from (AvoidedFaults(guard.ledger), DroppedSamples(loop.ranks, guard.clock))
        yield from (EmptySelections(guard.ledger), TargetRanges(guard.clock, guard.diagnoser, guard.reporter))
    if guard.rescues:
        yield HarmlessFaults(guard.loop, guard.tracker, guard.inventory)
