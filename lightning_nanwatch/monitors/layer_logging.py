"""Take the readings of sampled steps, and hand their statistics to the loggers.

The ranks meet only when a logged step or a validation loop ends, and then whatever has failed on any of them.
"""

import functools
from collections.abc import Sequence

from torch import Tensor

from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.plugins import Plugin
from lightning_nanwatch.guard.results import Update
from lightning_nanwatch.incident import listed
from lightning_nanwatch.monitors import probes
from lightning_nanwatch.monitors.layer_curves import EarlyWarning, LayerCurves
from lightning_nanwatch.monitors.readings import Readings
from lightning_nanwatch.monitors.weight_statistics import WeightReading, WeightTable
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.numerics.layer_statistics import LayerStatistics, Reading, Statistics
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.mutable_state import MutableStateTracker
from lightning_nanwatch.state.recorded_batch import RecordedBatch

_VALIDATION_INTERVAL = 50
_ATTENTION_RETRY = 20


class LayerLogging(Plugin):
    def __init__(
        self,
        loop: Loop,
        survey: MutableStateTracker,
        reporter: Reporter,
        replayer: Replayer | None,
        modules: Sequence[str],
        parameters: Sequence[str],
        every_n_steps: int | None,
        max_layers: int | None,
        *,
        logs: bool,
    ) -> None:
        """``logs`` is whether there is a logger to write to. It and the names are the same on every rank.

        With a ``replayer``, compiled modules are read in a side pass.
        """
        self._loop, self._ranks, self._survey, self._reporter = loop, loop.ranks, survey, reporter
        self._root, self._modules, self._parameters = loop.module, modules, parameters
        self._every_n_steps, self._replayer, self._logs = every_n_steps, replayer, logs
        self._attending = ["", *modules]
        self._attempt = functools.partial(reporter.attempt, "logging the layers' statistics")
        sizes = {
            "activations": len(modules),
            "gradients": len(modules),
            "attention": len(self._attending),
            "weights": 1,
        }
        self._statistics = {kind: Statistics(size) for kind, size in sizes.items()}
        self._statistics["validation"] = Statistics(len(modules))
        self._updates = WeightTable(parameters)
        tables = {kind: self._statistics[kind] for kind in (sizes if logs else ["activations"])}
        self._training = Readings({**tables, "updates": self._updates}, self._ranks, self._attempt)
        self._validation = Readings({"activations": self._statistics["validation"]}, self._ranks, self._attempt)
        self._curves = LayerCurves(self._reporter, modules, max_layers)
        self._warning = EarlyWarning(self._reporter)
        self._compiled = probes.compiled_modules(self._root, whole=loop.traits.is_compiled)
        self._samples_without_attention = 0
        self._order: dict[int, None] = {}
        self._weights: WeightReading | None = None
        self._gradient_scale, self._in_side_pass = 1.0, False
        self._is_scouted = self._ranks.device.type == "cpu"
        self._is_logged = self._is_thorough = False
        self._reporter.dashboard()

    def idle_for(self, step: int) -> float:
        return 0 if self._is_logged or not self._is_scouted else self._reporter.until_logged(self._every_n_steps)

    def before_batch(self, record: RecordedBatch, patches: Patches) -> None:
        training = record.position.stage == "train"
        if training:
            self._is_logged = self._reporter.is_logged(self._every_n_steps)
            if not self._is_scouted:
                self._attempt(self._scout, patches)
            if not self._is_logged:
                return
        elif record.position.batch_idx % (self._every_n_steps or _VALIDATION_INTERVAL):
            return
        if not training and (record.position.stage != "validate" or not self._logs):
            return
        readings, replay = self._training if training else self._validation, None
        if self._compiled and self._replayer and (training or self._ranks.size == 1):
            replay = None if self._replayer.obstacle([record]) else self._replayer.of([record])
        self._in_side_pass = replay is not None
        if replay is not None:
            with Patches() as own:
                readings.attempt()(self._attach, own, readings, set())
                readings.attempt()(self._ranks.all_ranks, lambda: replay.run(looking_for="exception"))
            return
        if self._compiled and not self._replayer:
            self._attempt(self._explain_gaps, self._compiled)
        readings.attempt()(self._attach, patches, readings, self._compiled)

    def before_update(self, update: Update) -> None:
        self._gradient_scale = 1.0 if self._in_side_pass else update.loss_scale or 1.0
        self._weights = None
        if self._is_logged and update.finite and self._logs and update.has_gradients:
            self._weights = self._training.attempt("weights", "updates")(self._read_weights, update)

    def after_update(self, update: Update) -> None:
        weights, self._weights = self._weights, None
        if weights is not None:
            self._training.attempt("weights", "updates")(self._finish_weights, weights)
            self._attempt(self._log_eps, update)

    def after_step(self, record: RecordedBatch, *, passed: bool) -> None:
        self._weights = None
        if self._is_logged:
            self._training.pool(self._log_step)

    def evaluation_ended(self, stage: str) -> None:
        if stage == "validate" and self._logs:
            self._validation.pool(lambda: self._curves.validation(self._read("validation", self._modules)[0]))

    def training_ended(self) -> None:
        self._weights = None
        self._attempt(lambda: self._curves.draw(last=True))

    def _scout(self, patches: Patches) -> None:
        """Learn from the first batch which layers' outputs hold masks. An accelerator cannot tell that for free."""
        self._is_scouted = True
        unlogged = Statistics(len(self._modules))
        unlogged.unusual = self._statistics["activations"].unusual
        if self._is_logged:  # then there is nothing to go by, and all are read thoroughly
            self._is_thorough = True
            patches.callback(setattr, self, "_is_thorough", False)
        readings = Readings({}, self._ranks.alone(), self._attempt)
        readers = probes.Probes(self._survey.modules, self._modules, readings.attempt, lambda kind, layer: False)
        patches.callback(self._attempt, readings.courier.deliver)
        self._collect_later(patches, readings, "activations", unlogged, readers.activations)
        readers.attach(patches, self._compiled, ())

    def _is_unusual(self, kind: str, layer: int) -> bool:
        in_validation = kind == "activations" and layer in self._statistics["validation"].unusual
        return self._is_thorough or in_validation or layer in self._statistics[kind].unusual

    def _attach(self, patches: Patches, readings: Readings, skipped: set[int]) -> None:
        readers = probes.Probes(self._survey.modules, self._modules, readings.attempt, self._is_unusual)
        if readings is self._validation:
            self._collect_later(patches, readings, "activations", self._statistics["validation"], readers.activations)
            readers.attach(patches, skipped, ())
            return
        self._order = readers.order
        self._collect_later(patches, readings, "activations", self._statistics["activations"], readers.activations)
        self._collect_later(patches, readings, "gradients", self._statistics["gradients"], readers.gradients)
        readers.attach(patches, skipped, self._curves.with_gradients if self._logs else ())
        # Looking slows every operator, so a model that has shown no attention is looked at only now and then.
        looks = self._logs and not skipped and self._samples_without_attention % _ATTENTION_RETRY == 0
        if looks and probes.can_observe(self._survey.modules.values()):
            logits = probes.AttentionLogits(self._root, readings.attempt("attention"))
            patches.callback(readings.attempt("attention"), self._collect_logits, logits)
            logits.attach(patches)

    def _collect_later(
        self, patches: Patches, readings: Readings, kind: str, into: Statistics, found: list[tuple[int, Reading]]
    ) -> None:
        patches.callback(readings.attempt(), readings.courier.send_readings, found, readings.attempt(kind), into.update)

    def _collect_logits(self, logits: probes.AttentionLogits) -> None:
        positions = {name: index for index, name in enumerate(self._attending)}
        found = [(positions[name], each) for name, each in logits.readings if name in positions]
        attempt, update = self._training.attempt("attention"), self._statistics["attention"].update
        self._training.attempt()(self._training.courier.send_readings, found, attempt, update)

    def _read_weights(self, update: Update) -> WeightReading:
        owned, named = set(map(id, parameters_in(update.optimizer))), self._survey.parameters
        chosen = {name: named[name] for name in self._parameters if id(named.get(name)) in owned}
        return WeightReading(chosen, self._ranks.device)

    def _finish_weights(self, weights: WeightReading) -> None:
        def receive(tensors: list[Tensor]) -> None:
            for rows in weights.old_rows(tensors):
                self._statistics["weights"].add_exponents(rows)
            self._updates.add(weights.names, weights.measured(tensors))

        attempt = self._training.attempt("weights", "updates")
        self._training.attempt()(self._training.courier.send, weights.finish(), attempt, receive)

    def _log_eps(self, update: Update) -> None:
        def receive(tag: str, denominator: eps_rules.Denominator | None, eps: float, samples: list[Tensor]) -> None:
            if typical := eps_rules.typical_of(denominator, samples):
                self._reporter.scalars({tag: typical / eps})

        for position, group in enumerate(update.optimizer.param_groups):
            if (samples := eps_rules.moment_samples(update.optimizer, group)) and group["eps"]:
                tag = f"nanwatch.sqrt_v_over_eps/optimizer{update.index}.group{position}"
                log = functools.partial(receive, tag, eps_rules.denominator_of(update.optimizer, group), group["eps"])
                self._training.attempt()(self._training.courier.send, samples, self._attempt, log)

    def _log_step(self) -> None:
        activations, histogram = self._read("activations", self._modules)
        # Of layers that are equally bad, the first to finish is the source: the others pass its result on.
        ranking = {self._modules[index]: position for position, index in enumerate(self._order)}
        self._warning.observe(self._loop.step, activations, ranking)
        if not self._logs:
            return
        gradients, of_gradients = self._read("gradients", self._modules)
        logits, weights = self._read("attention", self._attending)[0], self._statistics["weights"].read()[1]
        self._samples_without_attention = 0 if logits else self._samples_without_attention + 1
        if (updates := self._updates.read(self._ranks.size / self._ranks.flat_shards)).norms:
            self._curves.weights(*updates)
        self._curves.training(activations, gradients, self._gradient_scale)
        self._curves.attention(logits)
        self._curves.exponents({"activations": histogram, "gradients": of_gradients, "weights": weights})
        self._curves.draw(last=False)

    def _read(self, kind: str, names: Sequence[str]) -> tuple[dict[str, LayerStatistics], list[float]]:
        layers, histogram = self._statistics[kind].read()
        return {names[index]: statistics for index, statistics in layers.items()}, histogram

    def _explain_gaps(self, compiled: set[int]) -> None:
        hidden = [name for name, module in self._root.named_modules() if id(module) in compiled]
        what = "this model" if "" in hidden else listed(hidden, most=1)
        self._reporter.notice(
            f"activations of {what} are not logged, and get no early warning, because hooks do not fire in compiled "
            "code. Add NumericsLogger(side_pass=True) to get them from an uncompiled second pass on sampled steps."
        )
