"""Statistics of the weights, and of one update to them, without a copy of the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nanwatch.numerics.norms import partial_norms, widest_float
from lightning_nanwatch.numerics.packing import Packing
from lightning_nanwatch.numerics.sampling import SAMPLE, as_rows, sample
from lightning_nanwatch.numerics.spans import real_values


class WeightStatistics(NamedTuple):
    """By parameter name."""

    norms: dict[str, float]
    peaks: dict[str, float]
    update_ratios: dict[str, float]


class WeightTable:
    """What a step's updates did on this rank, with a column for each of ``names`` whether it was updated or not."""

    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        self.maxima = torch.zeros(2, len(names), dtype=widest_float(device), device=device)
        """Two rows: the peak, and whether the parameter was updated. Of ranks, the largest."""
        self.totals = self.maxima.new_zeros(3, len(names))
        """Partial squared norms: of the weight, and of a sample's update and its old value. Of ranks, the sum."""

    def add(self, reading: "WeightReading") -> None:
        columns = {name: index for index, name in enumerate(self._names)}
        into, measured = [columns[name] for name in reading.names], reading.finish()
        self.totals[:, into], self.maxima[0, into], self.maxima[1, into] = measured[:3], measured[3], 1.0

    def read(self, copies: float) -> WeightStatistics:
        """``copies`` is how many times the sum over the ranks has counted each weight."""
        rows = torch.cat([(self.totals / copies).sqrt(), self.maxima]).T.tolist()
        found = WeightStatistics({}, {}, {})
        for name, (norm, moved, size, peak, updated) in zip(self._names, rows, strict=True):
            if updated:
                found.norms[name], found.peaks[name] = norm, peak
                found.update_ratios[name] = moved / size if size else math.nan
        return found


class WeightReading:
    """Make it before the update, and ``finish`` it after. It holds the parameters, so it must not outlive the step."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self.names, self._parameters, self._device = list(parameters), list(parameters.values()), device
        self._packing = Packing(self._parameters, SAMPLE)
        self._sampled = self._packing.large + self._packing.unusual
        self.before = self._rows()
        """The small weights and samples of the others, as rows with their positions."""

    @torch.no_grad()
    def finish(self) -> Tensor:
        """The three rows of ``WeightTable.totals``, and the peaks."""
        device = self._device
        squares, moved, size, peaks = table = torch.zeros(4, len(self.names), dtype=widest_float(device), device=device)
        for (positions, old), (_, new) in zip(self.before, self._rows(), strict=True):
            index, old, new = torch.tensor(positions, device=device), old.to(size.dtype), new.to(size.dtype)
            moved[index], size[index] = (new - old).square().sum(1), old.square().sum(1)
            squares[index], peaks[index] = new.square().sum(1), new.abs().amax(1)
        if whole := [self._parameters[index] for index in self._sampled]:
            squares[self._sampled] = partial_norms(whole, 2, device)
            peaks[self._sampled] = partial_norms(whole, math.inf, device)
        return table

    @torch.no_grad()
    def _rows(self) -> list[tuple[list[int], Tensor]]:
        device = self._device
        values = {index: real_values(self._parameters[index]) for index in self._sampled}
        samples = {index: sample(each) for index, each in values.items() if each is not None}
        indices = list(samples)
        found = [([indices[each] for each in rows], matrix) for rows, matrix in as_rows(list(samples.values()), device)]
        return found + [(rows, matrix.to(device)) for rows, matrix in self._packing.matrices(self._parameters)]
