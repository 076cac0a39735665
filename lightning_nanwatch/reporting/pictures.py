"""Heat maps and histograms as labelled pictures. Imported only when one is drawn."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from lightning_nanwatch.numerics.layer_statistics import HIGHEST_EXPONENT, LOWEST_EXPONENT
from lightning_nanwatch.reporting.heat_map import HeatMap, Scale

_MOST_ROWS = 40
_LONGEST_LABEL = 36
_PLOT_WIDTH = 260  # TensorBoard shows a picture 350 pixels wide until it is clicked
_CALM_TO_ALARMING = np.array([(247, 251, 240), (199, 228, 190), (253, 212, 110), (238, 120, 50), (160, 12, 35)])
_CALM = np.array([(247, 251, 240), (199, 228, 190), (116, 180, 140)])
_INK, _NO_DATA, _DANGER, _BAR = (30, 30, 30), (215, 215, 215), (252, 225, 222), (52, 101, 164)


class _Canvas:
    def __init__(self, width: int, height: int, title: str) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)
        self.font = ImageFont.load_default(14)
        self.draw.text((width / 2, 16), title, _INK, ImageFont.load_default(16), anchor="mm")

    def text(self, x: float, y: float, text: str, anchor: str = "mm") -> None:
        self.draw.text((x, y), " ".join(text.split()), _INK, self.font, anchor=anchor)

    def number(self, left: float, y: float, text: str) -> None:
        """With a minus sign that survives shrinking, which the font's hyphen does not."""
        before, minus, after = text.partition("-")
        self.text(left, y, before, "lm")
        if minus:
            left += self.font.getlength(before)
            self.draw.line((left - 1, y, left + 4, y), _INK, 2)
            self.text(left + 6, y, after, "lm")

    def paste(self, colours: np.ndarray, box: tuple[int, int, int, int]) -> None:
        size = box[2] - box[0], box[3] - box[1]
        self.image.paste(Image.fromarray(colours).resize(size, Image.Resampling.NEAREST), box[:2])
        self.draw.rectangle(box, outline=_INK)


def heat_map(data: HeatMap, scale: Scale) -> np.ndarray:
    """Layers from top to bottom, steps from left to right. In a large model a row is the worst of a few layers."""
    labels, values = _bands(data)
    palette = _CALM if scale.is_all_well else _CALM_TO_ALARMING
    row = 16 if len(labels) > 12 else 26
    left, top = 24 + 7 * max(map(len, labels)), 52
    right, bottom = left + _PLOT_WIDTH, top + row * len(labels)
    canvas = _Canvas(right + 72, bottom + 48, scale.title)
    canvas.paste(_colours((values - scale.calm) / (scale.alarming - scale.calm), palette), (left, top, right, bottom))
    canvas.text(left - 8, top - 12, "layer", "rm")
    for index, label in enumerate(labels):
        canvas.text(left - 8, top + row * (index + 0.5), label, "rm")
    for column in np.unique(np.linspace(0, len(data.steps) - 1, 5).round().astype(int)):
        x = left + _PLOT_WIDTH * (column + 0.5) / len(data.steps)
        canvas.draw.line((x, bottom, x, bottom + 4), _INK)
        canvas.text(x, bottom + 14, f"{data.steps[column]:,}")
    canvas.text((left + right) / 2, bottom + 34, "step")
    canvas.paste(_colours(np.linspace(1, 0, 64)[:, None], palette), (right + 14, top, right + 28, bottom))
    for share in (0, 0.5, 1) if len(labels) > 1 else (0, 1):
        value = scale.alarming + share * (scale.calm - scale.alarming)
        canvas.number(right + 34, top + share * (bottom - top), scale.unit.format(value))
    return np.array(canvas.image)


def exponents(histograms: Mapping[str, Sequence[float]]) -> np.ndarray:
    """One histogram under the other, with what float16 cannot hold shaded."""
    left, top, height, bar = 14, 56, 74, 5  # not shrunk at 350 pixels, which would cost the minus signs
    bottom = top + height * len(histograms)

    def x_of(exponent: float) -> float:
        return left + bar * (exponent - LOWEST_EXPONENT)

    canvas = _Canvas(int(x_of(HIGHEST_EXPONENT)) + 14, bottom + 48, "Magnitudes against the range of float16")
    for low, high, label in ((LOWEST_EXPONENT, -25, "to 0"), (16, HIGHEST_EXPONENT, "to inf")):
        canvas.draw.rectangle((x_of(low), top, x_of(high), bottom), _DANGER)
        canvas.text((x_of(low) + x_of(high)) / 2, top - 12, label)
    canvas.draw.rectangle((x_of(-25), top, x_of(-14), bottom), (253, 244, 215))
    canvas.text(x_of(-19.5), top - 12, "inexact")
    for index, (name, counts) in enumerate(histograms.items()):
        base = top + height * (index + 1)
        canvas.text(left + 2, base - height + 12, name, "lm")
        for exponent, count in enumerate(counts, LOWEST_EXPONENT):
            if count:  # the root keeps a few outliers visible, and they are what overflows
                tall = max((height - 10) * math.sqrt(count / max(counts)), 2)
                canvas.draw.rectangle((x_of(exponent) + 1, base - tall, x_of(exponent + 1) - 1, base), _BAR)
        canvas.draw.line((left, base, x_of(HIGHEST_EXPONENT), base), _INK)
    for exponent in range(LOWEST_EXPONENT, HIGHEST_EXPONENT + 1, 8):
        canvas.draw.line((x_of(exponent), bottom, x_of(exponent), bottom + 4), _INK)
        canvas.number(x_of(exponent) - canvas.font.getlength(str(exponent)) / 2, bottom + 14, str(exponent))
    canvas.text(x_of(-8), bottom + 34, "log2 of the magnitude (height: root of the count)")
    return np.array(canvas.image)


def _bands(data: HeatMap) -> tuple[list[str], np.ndarray]:
    values = np.stack(data.columns, 1)
    seen = np.flatnonzero(~np.isnan(values).all(1))
    labels, rows = [], []
    for band in np.array_split(seen, min(len(seen), _MOST_ROWS)) if len(seen) else [np.arange(1)]:
        worst_by_layer = data.worst.reduce(values[band], 1)
        name = data.names[band[np.argmax(worst_by_layer == data.worst.reduce(worst_by_layer))]]
        name = name if len(name) <= _LONGEST_LABEL else "..." + name[3 - _LONGEST_LABEL :]
        labels.append(name + (f" (+{len(band) - 1})" if len(band) > 1 else ""))
        rows.append(data.worst.reduce(values[band], 0))
    return labels, np.stack(rows)


def _colours(shares: np.ndarray, palette: np.ndarray) -> np.ndarray:
    stops = np.linspace(0, 1, len(palette))
    channels = [np.interp(np.nan_to_num(shares), stops, channel) for channel in palette.T]
    return np.where(np.isnan(shares)[..., None], _NO_DATA, np.stack(channels, -1)).astype(np.uint8)
