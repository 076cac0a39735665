"""Follow every tensor of a traced replay, masks and indices too, back to the weights, the batch and random draws."""

import pickle
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn

from lightning_nanwatch.base import nesting, torch_internals
from lightning_nanwatch.diagnosis.graph import Draw, Lineage, Value
from lightning_nanwatch.diagnosis.operator_call import Call
from lightning_nanwatch.diagnosis.source_location import Site

_UNKNOWN, _OF_WEIGHTS = Lineage(), Lineage(from_weights=True)
_COPIES = ("to_copy", "clone")


class Lineages:
    """They are kept by storage, so that views share them."""

    def __init__(self) -> None:
        self._by_storage = WeakKeyDictionary[UntypedStorage, Lineage]()

    def of(self, tensor: Tensor) -> Lineage:
        found = next(filter(None, map(self._by_storage.get, storages([tensor]))), _UNKNOWN)
        return replace(found, from_weights=True) if isinstance(tensor, nn.Parameter) else found

    def add_weights(self, tensors: Iterable[Tensor], *, with_data: bool = False) -> None:
        """``with_data``: they are no weights, but were made out of sight, perhaps from weights and samples both."""
        added = replace(_OF_WEIGHTS, from_data=True) if with_data else _OF_WEIGHTS
        for storage in storages(tensors):
            known = self._by_storage.get(storage)
            self._by_storage[storage] = added if known is None else Lineage.joined([known, added])

    def add_batch(self, batch: Any) -> None:
        for name, tensor in nesting.tensors_in(batch, "batch"):
            own = Lineage(fields=frozenset({name}), from_data=True, maker=name)
            own = own if tensor.numel() else replace(own, emptied_by=own)
            for storage in storages([tensor]):
                # The fields of a batch may be slices of one table, and then neither is known to be the one.
                other = self._by_storage.get(storage)
                self._by_storage[storage] = own if other is None else Lineage.joined([own, other])

    def follow(self, call: Call, site: Site, results: list[Tensor], test: Value | None) -> tuple[Lineage, ...]:
        """Returns those of the tensors that were read. ``test`` is the call, if it read floating-point numbers."""
        inputs = list(call.read.values())
        read = tuple(map(self.of, inputs))
        made = Lineage.joined([*read, *map(self.of, call.written)])
        made = replace(made, maker=site, kernel=call.kernel)
        if call.kernel in _COPIES and read:
            made = replace(made, maker=read[0].maker, kernel=read[0].kernel)
        if call.has_drawn():
            made = replace(made, draws=made.draws | {Draw(site.op, site.file, site.line)})
        for result in results:
            own = made
            if call.kernel == "lift_fresh" and result.dim():  # as when the step tokenises its batch itself
                own = replace(own, from_data=True)
            if not result.numel():
                own = replace(own, emptied_by=_emptied_by(inputs, read))
            if not is_numeric(result):
                own = replace(own, test=test or last_test(read))
            self._by_storage.update(dict.fromkeys(storages([result]), own))
        return read


class HostDraws:
    """Python's and NumPy's draws pass no dispatcher. All that shows is their state, when the next operator runs."""

    def __init__(self) -> None:
        self.found: dict[str, Draw] = {}
        """The first of each generator."""
        self._states: dict[str, object] = {}
        self._line: tuple[str | None, int | None] | None = None

    def begin(self) -> None:
        self._states, self._line = _host_states(), None

    def look(self, site: Site) -> None:
        if (line := (site.file, site.line)) != self._line:
            self._line = line
            for name, state in _host_states().items():
                if state != self._states.get(name, state):
                    self.found.setdefault(name, Draw(name, *line, is_on_the_host=True))


def last_test(lineages: Sequence[Lineage]) -> Value | None:
    return next((lineage.test for lineage in lineages if lineage.test is not None), None)


def weights_select(inputs: Iterable[Tensor], lineages: Sequence[Lineage]) -> bool:
    """Whether a mask or an index that comes of the weights is among these, or has left one of them empty."""
    return any(
        lineage.from_weights and not is_numeric(tensor) or lineage.emptied_by and lineage.emptied_by.from_weights
        for tensor, lineage in zip(inputs, lineages, strict=True)
    )


def is_numeric(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    parts = [part for t in tensors if not nn.parameter.is_lazy(t) for part in torch_internals.parts_of(t)]
    return [part.untyped_storage() for part in parts if part.layout == torch.strided and not part.is_nested]


def _emptied_by(inputs: Sequence[Tensor], lineages: Sequence[Lineage]) -> Lineage:
    earlier = next((lineage.emptied_by for lineage in lineages if lineage.emptied_by is not None), None)
    selectors = [lineage for tensor, lineage in zip(inputs, lineages, strict=True) if not is_numeric(tensor)]
    return earlier or Lineage.joined(selectors)


def _host_states() -> dict[str, object]:
    # NumPy's is a nested dict with arrays, which == cannot compare.
    return {"random": random.getstate(), "numpy.random": pickle.dumps(np.random.get_state(legacy=False))}
