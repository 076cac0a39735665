"""Say which layer is about to overflow, once.

The tags of ``NumericsLogger``.
"""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from lightning_nanwatch.monitors import layer_shortlist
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
        self._modules, self._validated, self._attending, self._parameters = (
            layer_shortlist.Shortlist(max_layers) for _ in "1234"
        )
        self._heat = HeatMap(modules, worst_is_high=False)
        self.with_gradients: set[str] | None = None
        """The modules whose gradients are worth reading: those that have curves. ``None`` if all do."""
        if max_layers is not None and len(modules) > max_layers:
            self.with_gradients = set(modules[:: math.ceil(len(modules) / max(max_layers // 3, 1))])
        self._histograms: Mapping[str, Sequence[float]] = {}

    def training(self, activations: Layers, gradients: Layers, loss_scale: float) -> None:
        """``gradients`` are as the backward pass had them, and so multiplied by the loss scale."""
        chosen = self._modules.choose(_badness(activations))
        self.with_gradients = self.with_gradients and set(chosen) or self.with_gradients
        values = _activation_tags(activations, chosen, "")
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
        self._reporter.scalars(values)
        if activations:
            self._heat.add(self._reporter.step(), {name: layer.headroom for name, layer in activations.items()})

    def validation(self, activations: Layers) -> None:
        self._reporter.scalars(_activation_tags(activations, self._validated.choose(_badness(activations)), "val_"))

    def attention(self, logits: Layers) -> None:
        chosen = self._attending.choose({name: layer_shortlist.bits(layer.peak) for name, layer in logits.items()})
        values = {f"nanwatch.attention_logit/{name or 'model'}": logits[name].peak for name in chosen}
        self._reporter.scalars(
            {"nanwatch/attention_logit": max((e.peak for e in logits.values()), default=None), **values}
        )

    def weights(self, norms: Mapping[str, float], peaks: Mapping[str, float], ratios: Mapping[str, float]) -> None:
        chosen = self._parameters.choose({name: layer_shortlist.bits(peak) for name, peak in peaks.items()})
        kinds = {"weight_norm": norms, "weight_max": peaks, "update_ratio": ratios}
        values = {f"nanwatch.{kind}/{name}": column[name] for name in chosen for kind, column in kinds.items()}
        largest = max(filter(math.isfinite, ratios.values()), default=None)
        self._reporter.scalars({"nanwatch/update_ratio": largest, **values})

    def exponents(self, histograms: Mapping[str, Sequence[float]]) -> None:
        self._histograms = {name: counts for name, counts in histograms.items() if any(counts)}
        for name, counts in self._histograms.items():
            self._reporter.histogram(f"nanwatch.log2 (float16 holds -24 to 16)/{name}", LOWEST_EXPONENT, counts)

    def draw(self, *, last: bool) -> None:
        if not self._heat.is_due(last=last):
            return
        # A float32 model has over a hundred bits everywhere. Calm colours then show the range that it does use.
        smallest = int(self._heat.smallest())
        least = smallest if smallest > _PLENTY else 0
        scale = Scale("Headroom: bits left before an overflow", least + _SHOWN_BITS, least, is_all_well=least > 0)
        self._reporter.heat_map("nanwatch/headroom_map", self._heat, scale)
        self._reporter.exponents("nanwatch/exponents", self._histograms)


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
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._history: deque[tuple[int, dict[str, float]]] = deque(maxlen=max(time_series.WINDOWS))
        self._warned: set[str] = set()

    def observe(self, step: int, layers: Mapping[str, LayerStatistics], ranking: Mapping[str, int]) -> None:
        """``ranking`` settles ties: the lower wins. A layer that has overflowed already is the detector's business."""
        headrooms = {name: layer.headroom for name, layer in layers.items()}
        self._history.append((step, headrooms))
        # Layers drift together. Another one is news only if it is clearly worse than those that were named.
        bar = min(
            (headrooms[name] - 1 for name in self._warned if name in headrooms), default=time_series.WATCHED_HEADROOM
        )
        close = [name for name, bits in headrooms.items() if bits < bar and not layers[name].non_finite]
        for name in sorted(close, key=lambda name: (round(headrooms[name], 3), ranking.get(name, 0))):
            points = [(then, bits[name]) for then, bits in self._history if name in bits]
            if forecast := time_series.forecast([then for then, _ in points], [bits for _, bits in points]):
                self._warned.add(name)
                self._reporter.notice(_message(name, step, layers[name], forecast))
                return


def _message(name: str, step: int, layer: LayerStatistics, forecast: time_series.Forecast) -> str:
    if forecast.steps_left is None:
        outlook = "It is not growing steadily, but any step with larger values will overflow"
    else:
        outlook = f"At this rate it overflows in about {float(f'{forecast.steps_left:.2g}'):,.0f} steps"
    return (
        f"{name} is heading for an overflow. At step {step} its output reaches {number(layer.peak)}, which leaves "
        f"{forecast.headroom:.1f} bits of headroom. {outlook}. Normalise its input, decay its weights, "
        "or use bf16-mixed."
    )
