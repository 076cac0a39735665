"""The tags that ``NumericsLogger`` logs, and its early warning of a layer that is about to overflow."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from lightning_nanwatch.base.loop_terms import LoopTerms
from lightning_nanwatch.monitors.layer_shortlist import Shortlist, bits
from lightning_nanwatch.monitors.weight_statistics import WeightStatistics
from lightning_nanwatch.numerics import time_series
from lightning_nanwatch.numerics.layer_statistics import LOWEST_EXPONENT, LayerStatistics
from lightning_nanwatch.numerics.value_range import number
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale
from lightning_nanwatch.reporting.reporter import Reporter

Layers = Mapping[str, LayerStatistics]
_FAMILIES = ("activation_", "val_", "headroom/", "gradient_", "attention_logit/", "weight_", "update_ratio/")
PER_LAYER_TAGS = tuple(f"nanwatch.{family}" for family in _FAMILIES)
_SHOWN_BITS = 16
_PLENTY = 20  # one step to the 110 bits of bfloat16 would flatten all that went before it on a chart


class LayerCurves:
    def __init__(self, reporter: Reporter, modules: Sequence[str], max_layers: int | None) -> None:
        self._reporter = reporter
        self._shortlists = defaultdict[str, Shortlist](lambda: Shortlist(max_layers))
        self._heat_map = HeatMap(modules, worst_is_high=False)
        self.with_gradients: set[str] | None = None
        """The modules whose gradients are worth reading: those that have curves. ``None`` if all do."""
        if max_layers is not None and len(modules) > max_layers:
            self.with_gradients = set(modules[:: math.ceil(len(modules) / max(max_layers // 3, 1))])
        self._histograms: Mapping[str, Sequence[float]] = {}

    def training(
        self,
        activations: Layers,
        gradients: Layers,
        loss_scale: float,
        logits: Layers,
        weights: Mapping[str, WeightStatistics],
    ) -> None:
        """``gradients`` are as the backward pass had them, and so multiplied by the loss scale."""
        chosen = self._shortlists["training"].choose(_badness(activations))
        if self.with_gradients and chosen:
            self.with_gradients = set(chosen)
        values = self._weight_tags(weights) | _activation_tags(activations, chosen, "")
        for name in filter(gradients.__contains__, chosen):
            layer = gradients[name]
            values |= {
                f"nanwatch.gradient_max/{name}": layer.peak / loss_scale,
                f"nanwatch.gradient_rms/{name}": layer.rms / loss_scale,
                f"nanwatch.gradient_non_finite/{name}": layer.non_finite,
                f"nanwatch.gradient_headroom/{name}": layer.headroom,
                f"nanwatch.gradient_underflow/{name}": layer.underflow,
            }
        values["nanwatch/gradient_underflow"] = max((layer.underflow for layer in gradients.values()), default=None)
        values["nanwatch/attention_logit"] = max((layer.peak for layer in logits.values()), default=None)
        for name in self._shortlists["attention"].choose({name: bits(layer.peak) for name, layer in logits.items()}):
            values[f"nanwatch.attention_logit/{name or 'model'}"] = logits[name].peak
        self._reporter.scalars(values)
        if activations:
            self._heat_map.add(self._reporter.step(), {name: layer.headroom for name, layer in activations.items()})

    def validation(self, activations: Layers) -> None:
        chosen = self._shortlists["validation"].choose(_badness(activations))
        self._reporter.scalars(_activation_tags(activations, chosen, "val_"))

    def exponents(self, histograms: Mapping[str, Sequence[float]]) -> None:
        self._histograms = {name: counts for name, counts in histograms.items() if any(counts)}
        for name, counts in self._histograms.items():
            self._reporter.histogram(f"nanwatch.log2 (float16 holds -24 to 16)/{name}", LOWEST_EXPONENT, counts)

    def draw(self, *, last: bool) -> None:
        if not self._heat_map.is_due(last=last):
            return
        # A float32 model has over a hundred bits everywhere. Calm colours then show the range that it does use.
        smallest = int(self._heat_map.smallest())
        least = smallest if smallest > _PLENTY else 0
        scale = Scale("Headroom: bits left before an overflow", least + _SHOWN_BITS, least, is_all_well=least > 0)
        self._reporter.heat_map("nanwatch/headroom_map", self._heat_map, scale)
        self._reporter.exponents("nanwatch/exponents", self._histograms)

    def _weight_tags(self, weights: Mapping[str, WeightStatistics]) -> dict[str, float | None]:
        ratios = (weight.update_ratio for weight in weights.values())
        values = {"nanwatch/update_ratio": max(filter(math.isfinite, ratios), default=None)}
        for name in self._shortlists["weights"].choose({name: bits(weight.peak) for name, weight in weights.items()}):
            values[f"nanwatch.weight_norm/{name}"] = weights[name].norm
            values[f"nanwatch.weight_max/{name}"] = weights[name].peak
            values[f"nanwatch.update_ratio/{name}"] = weights[name].update_ratio
        return values


def _badness(layers: Layers) -> dict[str, float]:
    return {name: -layer.headroom for name, layer in layers.items()}


def _activation_tags(layers: Layers, chosen: Sequence[str], stage: str) -> dict[str, float | None]:
    least = min((min(layer.headroom, _PLENTY) for layer in layers.values()), default=None)
    values: dict[str, float | None] = {f"nanwatch/{stage}headroom": least}
    for name in chosen:
        layer = layers[name]
        values |= {
            f"nanwatch.{stage}activation_max/{name}": layer.peak,
            f"nanwatch.{stage}activation_rms/{name}": layer.rms,
            f"nanwatch.{stage}activation_non_finite/{name}": layer.non_finite,
            f"nanwatch.{stage}activation_underflow/{name}": layer.underflow,
            f"nanwatch.{stage}headroom/{name}": layer.headroom,
        }
    return values


class EarlyWarning:
    """Says which layer is about to overflow, once."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._history: deque[tuple[int, dict[str, float]]] = deque(maxlen=max(time_series.WINDOWS))
        self._warned: set[str] = set()

    def observe(self, step: int, layers: Mapping[str, LayerStatistics], ranking: Mapping[str, int]) -> None:
        """``ranking`` settles ties: the lower wins. A layer that has overflowed already is the detector's business."""
        headrooms = {name: layer.headroom for name, layer in layers.items()}
        self._history.append((step, headrooms))
        # Layers drift together. Another one is news only if it is clearly worse than those that were named.
        threshold = min(
            (headrooms[name] - 1 for name in self._warned if name in headrooms), default=time_series.WATCHED_HEADROOM
        )
        close = [name for name in headrooms if headrooms[name] < threshold and not layers[name].non_finite]
        for name in sorted(close, key=lambda name: (round(headrooms[name], 3), ranking.get(name, 0))):
            points = [(then, earlier[name]) for then, earlier in self._history if name in earlier]
            if forecast := time_series.forecast([then for then, _ in points], [headroom for _, headroom in points]):
                self._warned.add(name)
                self._reporter.notice(_message(name, step, layers[name], forecast, self._reporter.terms))
                return


def _message(name: str, step: int, layer: LayerStatistics, forecast: time_series.Forecast, terms: LoopTerms) -> str:
    if forecast.steps_left is None:
        outlook = "It is not growing steadily, but any step with larger values will overflow"
    else:
        outlook = f"At this rate it overflows in about {float(f'{forecast.steps_left:.2g}'):,.0f} steps"
    return (
        f"{name} is heading for an overflow. At step {step} its output reaches {number(layer.peak)}, which leaves "
        f"{forecast.headroom:.1f} bits of headroom. {outlook}. Normalise its input, decay its weights, "
        f"or set {terms.bfloat16}."
    )
