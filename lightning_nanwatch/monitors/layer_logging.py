"""What ``NumericsLogger`` does on a logged step: read the layers and weights, and log their statistics.

The ranks communicate only when a logged step or a validation loop ends, and then whatever has failed on any of them.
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
from lightning_nanwatch.numerics.layer_statistics import LayerStatistics, Statistics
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
        tracker: MutableStateTracker,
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
        self._loop, self._tracker, self._reporter, self._replayer = loop, tracker, reporter, replayer
        self._modules, self._parameters, self._every_n_steps, self._logs = modules, parameters, every_n_steps, logs
        self._ranks = loop.ranks
        self._attempt = functools.partial(reporter.attempt, "logging the layers' statistics")
        self._attending = ["", *modules]
        self._statistics = {kind: Statistics(len(modules)) for kind in ("activations", "gradients", "validation")}
        self._statistics |= {"attention": Statistics(len(self._attending)), "weights": Statistics(1)}
        self._updates = WeightTable(parameters)
        kinds = ["activations", "gradients", "attention", "weights"] if logs else ["activations"]
        tables = {kind: self._statistics[kind] for kind in kinds}
        self._training = Readings({**tables, "updates": self._updates}, loop.ranks, self._attempt)
        self._validation = Readings({"activations": self._statistics["validation"]}, loop.ranks, self._attempt)
        self._curves = LayerCurves(reporter, modules, max_layers)
        self._warning = EarlyWarning(reporter)
        self._compiled = probes.compiled_modules(loop.module, whole=loop.traits.is_compiled)
        self._steps_without_attention = 0
        self._order: dict[int, None] = {}
        self._weights: WeightReading | None = None
        self._gradient_scale = 1.0
        self._knows_masks = loop.ranks.device.type == "cpu"
        self._is_logged = self._is_thorough = self._in_side_pass = False
        reporter.dashboard()

    def idle_for(self, step: int) -> float:
        return 0 if self._is_logged or not self._knows_masks else self._reporter.until_logged(self._every_n_steps)

    def before_batch(self, recorded: RecordedBatch, patches: Patches) -> None:
        position = recorded.position
        if is_training := position.stage == "train":
            is_due = self._is_logged = self._reporter.is_logged(self._every_n_steps)
            if not self._knows_masks:
                self._attempt(self._find_masks, patches)
        else:
            interval = self._every_n_steps or _VALIDATION_INTERVAL
            is_due = self._logs and position.stage == "validate" and position.batch_idx % interval == 0
        if not is_due:
            return
        readings = self._training if is_training else self._validation
        replayer = self._replayer if self._compiled and (is_training or self._ranks.size == 1) else None
        self._in_side_pass = replayer is not None and not replayer.obstacle([recorded])
        if replayer and self._in_side_pass:
            replay = replayer.of([recorded])
            with Patches() as side_patches:
                readings.attempt()(self._attach, side_patches, readings, set())
                readings.attempt()(self._ranks.all_ranks, lambda: replay.run(looking_for="exception"))
            return
        if self._compiled and not self._replayer:
            self._attempt(self._warn_of_compiled)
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
            self._log_eps(update)

    def after_step(self, recorded: RecordedBatch, *, passed: bool) -> None:
        self._weights = None
        if self._is_logged:
            self._training.reduce(self._log_step)

    def evaluation_ended(self, stage: str) -> None:
        if stage == "validate" and self._logs:
            self._validation.reduce(lambda: self._curves.validation(self._read("validation", self._modules)[0]))

    def training_ended(self) -> None:
        self._weights = None
        self._curves.draw(last=True)

    def _find_masks(self, patches: Patches) -> None:
        """Learn from the first batch which layers' outputs hold masks. An accelerator cannot tell that for free."""
        self._knows_masks = True
        unlogged = Statistics(len(self._modules))
        unlogged.unusual = self._statistics["activations"].unusual
        if self._is_logged:  # then there is nothing to go by, and all are read thoroughly
            self._is_thorough = True
            patches.callback(setattr, self, "_is_thorough", False)
        readings = Readings({}, self._ranks.local(), self._attempt)
        hooks = probes.LayerProbes(self._tracker.modules, self._modules, readings.attempt, lambda kind, layer: False)
        patches.callback(self._attempt, readings.transfer)
        patches.callback(self._attempt, readings.send_layers, hooks.activations, "activations", unlogged)
        hooks.attach(patches, self._compiled, ())

    def _is_unusual(self, kind: str, layer: int) -> bool:
        in_validation = kind == "activations" and layer in self._statistics["validation"].unusual
        return self._is_thorough or in_validation or layer in self._statistics[kind].unusual

    def _attach(self, patches: Patches, readings: Readings, skipped: set[int]) -> None:
        hooks = probes.LayerProbes(self._tracker.modules, self._modules, readings.attempt, self._is_unusual)
        send_afterwards = functools.partial(patches.callback, readings.attempt(), readings.send_layers)
        if readings is self._validation:
            send_afterwards(hooks.activations, "activations", self._statistics["validation"])
            hooks.attach(patches, skipped, ())
            return
        self._order = hooks.order
        send_afterwards(hooks.activations, "activations", self._statistics["activations"])
        send_afterwards(hooks.gradients, "gradients", self._statistics["gradients"])
        hooks.attach(patches, skipped, self._curves.with_gradients if self._logs else ())
        # A function mode slows every operator, so a model that has shown no attention gets one only now and then.
        is_due = self._logs and not skipped and self._steps_without_attention % _ATTENTION_RETRY == 0
        if is_due and probes.can_observe(self._tracker.modules.values()):
            logits = probes.AttentionLogits(self._loop.module, self._attending, readings.attempt("attention"))
            send_afterwards(logits.readings, "attention", self._statistics["attention"])
            logits.attach(patches)

    def _read_weights(self, update: Update) -> WeightReading:
        owned, named = set(map(id, parameters_in(update.optimizer))), self._tracker.parameters
        chosen = {name: named[name] for name in self._parameters if id(named.get(name)) in owned}
        return WeightReading(chosen, self._ranks.device)

    def _finish_weights(self, weights: WeightReading) -> None:
        def receive(tensors: list[Tensor]) -> None:
            for rows in weights.old_rows(tensors):
                self._statistics["weights"].add_exponents(rows)
            self._updates.add(weights.names, weights.measured(tensors))

        self._training.send(weights.finish(), self._training.attempt("weights", "updates"), receive)

    def _log_eps(self, update: Update) -> None:
        def receive(tag: str, denominator: eps_rules.Denominator | None, eps: float, samples: list[Tensor]) -> None:
            if typical := eps_rules.typical_of(denominator, samples):
                self._reporter.scalars({tag: typical / eps})

        for position, group in enumerate(update.optimizer.param_groups):
            if (samples := eps_rules.moment_samples(update.optimizer, group)) and group["eps"]:
                tag = f"nanwatch.sqrt_v_over_eps/optimizer{update.index}.group{position}"
                log = functools.partial(receive, tag, eps_rules.denominator_of(update.optimizer, group), group["eps"])
                self._training.send(samples, self._attempt, log)

    def _log_step(self) -> None:
        activations, activation_exponents = self._read("activations", self._modules)
        # Of layers that are equally bad, the first to finish is the source: the others pass its result on.
        ranking = {self._modules[index]: position for position, index in enumerate(self._order)}
        self._warning.observe(self._loop.step, activations, ranking)
        if not self._logs:
            return
        gradients, gradient_exponents = self._read("gradients", self._modules)
        logits, _ = self._read("attention", self._attending)
        _, weight_exponents = self._statistics["weights"].read()
        self._steps_without_attention = 0 if logits else self._steps_without_attention + 1
        weights = self._updates.read(self._ranks.size / self._ranks.flat_shards)
        self._curves.training(activations, gradients, self._gradient_scale, logits, weights)
        self._curves.exponents(
            {"activations": activation_exponents, "gradients": gradient_exponents, "weights": weight_exponents}
        )
        self._curves.draw(last=False)

    def _read(self, kind: str, names: Sequence[str]) -> tuple[dict[str, LayerStatistics], list[float]]:
        layers, histogram = self._statistics[kind].read()
        return {names[index]: statistics for index, statistics in layers.items()}, histogram

    def _warn_of_compiled(self) -> None:
        hidden = [name for name, module in self._loop.module.named_modules() if id(module) in self._compiled]
        what = "this model" if "" in hidden else listed(hidden, most=1)
        self._reporter.notice(
            f"activations of {what} are not logged, and get no early warning, because hooks do not fire in compiled "
            "code. Add NumericsLogger(side_pass=True) to get them from an uncompiled second pass on sampled steps."
        )
