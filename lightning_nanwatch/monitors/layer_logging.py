"""Take the readings of sampled steps, and hand their statistics to the loggers.

The ranks meet only when a logged step or a validation loop ends, and then whatever has failed on any of them.
"""

import functools
from collections.abc import Sequence

from lightning_nanwatch.base.optimizers import parameters_in
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.guard.listener import Listener, Update
from lightning_nanwatch.incident import listed
from lightning_nanwatch.monitors import attention, probes
from lightning_nanwatch.monitors.pooling import Attempt
from lightning_nanwatch.monitors.readings import Readings
from lightning_nanwatch.monitors.weight_statistics import WeightReading, WeightTable
from lightning_nanwatch.numerics import eps as eps_rules
from lightning_nanwatch.numerics.statistics import LayerStatistics, Reading, Statistics
from lightning_nanwatch.replay.loop import Loop
from lightning_nanwatch.replay.replayer import Replayer
from lightning_nanwatch.reporting.early_warning import EarlyWarning
from lightning_nanwatch.reporting.layer_curves import LayerCurves
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.record import Record
from lightning_nanwatch.state.survey import Survey

_VALIDATION_INTERVAL = 50
_ATTENTION_RETRY = 20


class LayerLogging(Listener):
    def __init__(
        self,
        loop: Loop,
        survey: Survey,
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
        self._statistics = {kind: Statistics(size, self._ranks.device) for kind, size in sizes.items()}
        self._statistics["validation"] = Statistics(len(modules), self._ranks.device)
        self._updates = WeightTable(parameters, self._ranks.device)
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
        self._reporter.dashboard()

    def before_batch(self, record: Record, patches: Patches) -> None:
        training = record.place.stage == "train"
        interval = self._every_n_steps or _VALIDATION_INTERVAL
        if not (self._reporter.is_logged(self._every_n_steps) if training else record.place.batch_idx % interval == 0):
            return
        if not training and (record.place.stage != "validate" or not self._logs):
            return
        readings, replay = self._training if training else self._validation, None
        if self._compiled and self._replayer and (training or self._ranks.size == 1):
            replay = None if self._replayer.obstacle([record]) else self._replayer.of([record])
        self._in_side_pass = replay is not None
        if replay is not None:
            with Patches() as own:
                readings.attempt()(self._attach, own, readings, set())
                readings.attempt()(self._ranks.together, lambda: replay.run(looking_for="exception"))
            return
        if self._compiled and not self._replayer:
            self._attempt(self._explain_gaps, self._compiled)
        readings.attempt()(self._attach, patches, readings, self._compiled)

    def before_update(self, update: Update) -> None:
        self._gradient_scale = 1.0 if self._in_side_pass else update.loss_scale or 1.0
        self._weights = None
        if self._reporter.is_logged(self._every_n_steps) and update.finite and self._logs and update.has_gradients:
            self._weights = self._training.attempt("weights", "updates")(self._read_weights, update)

    def after_update(self, update: Update) -> None:
        weights, self._weights = self._weights, None
        if weights is not None:
            self._training.attempt("weights", "updates")(self._finish_weights, weights)
            self._attempt(self._log_eps, update)

    def after_step(self, record: Record, *, passed: bool) -> None:
        self._weights = None
        if self._reporter.is_logged(self._every_n_steps):
            self._training.pool(self._log_step)

    def evaluation_ended(self, stage: str) -> None:
        if stage == "validate" and self._logs:
            self._validation.pool(lambda: self._curves.validation(self._read("validation", self._modules)[0]))

    def training_ended(self) -> None:
        self._weights = None
        self._attempt(lambda: self._curves.draw(last=True))

    def _attach(self, patches: Patches, readings: Readings, skipped: set[int]) -> None:
        readers = probes.Probes(self._survey.modules, self._modules, readings.attempt)
        if readings is self._validation:
            self._collect_later(patches, readings.attempt("activations"), "validation", readers.activations)
            readers.attach(patches, skipped, ())
            return
        self._order = readers.order
        self._collect_later(patches, readings.attempt("activations"), "activations", readers.activations)
        self._collect_later(patches, readings.attempt("gradients"), "gradients", readers.gradients)
        readers.attach(patches, skipped, self._curves.with_gradients if self._logs else ())
        # Looking slows every operator, so a model that has shown no attention is looked at only now and then.
        looks = self._logs and not skipped and self._samples_without_attention % _ATTENTION_RETRY == 0
        if looks and attention.can_observe(self._survey.modules.values()):
            logits = attention.AttentionLogits(self._root, readings.attempt("attention"))
            patches.callback(readings.attempt("attention"), self._collect_logits, logits)
            logits.attach(patches)

    def _collect_later(self, patches: Patches, attempt: Attempt, kind: str, found: list[tuple[int, Reading]]) -> None:
        patches.callback(attempt, self._statistics[kind].update, found)

    def _collect_logits(self, logits: attention.AttentionLogits) -> None:
        positions = {name: index for index, name in enumerate(self._attending)}
        self._statistics["attention"].update(
            [(positions[name], each) for name, each in logits.readings if name in positions]
        )

    def _read_weights(self, update: Update) -> WeightReading:
        owned, named = set(map(id, parameters_in(update.optimizer))), self._survey.parameters
        chosen = {name: named[name] for name in self._parameters if id(named.get(name)) in owned}
        return WeightReading(chosen, self._ranks.device)

    def _finish_weights(self, weights: WeightReading) -> None:
        for _, rows in weights.before:
            self._statistics["weights"].add_exponents(rows)
        self._updates.add(weights)

    def _log_eps(self, update: Update) -> None:
        index, ratios = update.index, {}
        for position, group in enumerate(update.optimizer.param_groups):
            typical = eps_rules.typical_denominator(update.optimizer, group)
            if typical is not None and group["eps"]:
                ratios[f"nanwatch.sqrt_v_over_eps/optimizer{index}.group{position}"] = typical / group["eps"]
        self._reporter.scalars(ratios)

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
