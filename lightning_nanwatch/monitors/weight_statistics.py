"""Statistics of the weights, and of one update to them, without a copy of the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanwatch.numerics.layer_statistics import SAMPLE, as_rows, sample
from lightning_nanwatch.numerics.norms import Packing, partial_norms
from lightning_nanwatch.numerics.value_range import real_values


class WeightStatistics(NamedTuple):
    norm: float
    peak: float
    update_ratio: float


class WeightTable:
    """What a step's updates did on this rank, with a column for each of ``names`` whether it was updated or not."""

    def __init__(self, names: Sequence[str]) -> None:
        self._columns = {name: index for index, name in enumerate(names)}
        self.maxima = np.zeros((2, len(names)))
        """Two rows: the peak, and whether the parameter was updated. Of ranks, the largest."""
        self.totals = np.zeros((3, len(names)))
        """Partial squared norms: of the weight, and of a sample's update and its old value. Of ranks, the sum."""

    def add(self, names: Sequence[str], measured: np.ndarray) -> None:
        into = [self._columns[name] for name in names]
        self.totals[:, into] = measured[:3]
        self.maxima[0, into] = measured[3]
        self.maxima[1, into] = 1.0

    def read(self, copies: float) -> dict[str, WeightStatistics]:
        """Of the updated parameters. ``copies`` is how many times the sum over the ranks has counted each weight."""
        rows = np.concatenate([np.sqrt(self.totals / copies), self.maxima]).T.tolist()
        return {
            name: WeightStatistics(norm, peak, moved / size if size else math.nan)
            for name, (norm, moved, size, peak, updated) in zip(self._columns, rows, strict=True)
            if updated
        }


class WeightReading:
    """Make it before the update, and ``finish`` it after. It holds the parameters until then."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        readable = {name: param for name, param in parameters.items() if _is_readable(param)}
        self.names = list(readable)
        self._parameters = list(readable.values())
        self._device = device
        self._packing = Packing(self._parameters, SAMPLE)
        self._sampled = self._packing.large + self._packing.unusual
        self._before = self._rows()
        self._positions = [positions for positions, _ in self._before]

    def finish(self) -> list[Tensor]:
        """What ``measured`` needs on the host."""
        whole = [self._parameters[index] for index in self._sampled]
        norms = [partial_norms(whole, order, self._device) for order in (2, math.inf)]
        tensors = [*norms, *(rows for _, rows in (*self._before, *self._rows()))]
        self._parameters = []
        self._before = []
        return tensors

    def old_rows(self, tensors: list[Tensor]) -> list[Tensor]:
        """The small weights and samples of the others, from before the update."""
        return tensors[2 : 2 + len(self._positions)]

    def measured(self, tensors: list[Tensor]) -> np.ndarray:
        """The three rows of ``WeightTable.totals``, and the peaks."""
        squares, moved, size, peaks = table = np.zeros((4, len(self.names)))
        after = tensors[2 + len(self._positions) :]
        for index, *rows in zip(self._positions, self.old_rows(tensors), after, strict=True):
            old, new = (matrix.double().numpy() for matrix in rows)
            with np.errstate(all="ignore"):
                moved[index], size[index], squares[index] = (np.einsum("ij,ij->i", x, x) for x in (new - old, old, new))
            peaks[index] = np.abs(new).max(1)
        squares[self._sampled], peaks[self._sampled] = tensors[0].numpy(), tensors[1].numpy()
        return table

    @torch.no_grad()
    def _rows(self) -> list[tuple[list[int], Tensor]]:
        values = {index: real_values(self._parameters[index]) for index in self._sampled}
        samples = {index: sample(tensor) for index, tensor in values.items() if tensor is not None}
        indices = list(samples)
        found = [([indices[row] for row in rows], matrix) for rows, matrix in as_rows(list(samples.values()))]
        return found + list(self._packing.matrices(self._parameters))


def _is_readable(parameter: Tensor) -> bool:
    """A quantised weight is not."""
    return type(parameter) is torch.nn.Parameter or real_values(parameter) is not None
