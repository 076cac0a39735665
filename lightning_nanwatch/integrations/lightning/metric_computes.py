"""Find the line at which a torchmetric's ``compute`` gave an evaluation a non-finite value."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.loop import TrainerLoop
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.outside_the_step import Aside, birth_in

MOST_METRICS = 256
_Computed = dict[int, tuple[Metric, dict[str, Any]]]
_LISTENING = threading.local()


class MetricComputes:
    """Keeps the states from which metrics are computed when an evaluation ends: they may be reset right afterwards."""

    def __init__(self, loop: TrainerLoop, patches: Patches) -> None:
        self._loop, self._trainer = loop, loop.trainer
        self._computed: _Computed = {}
        self._window = patches.enter_context(Patches())
        wrap(patches, self._trainer, "trainer._logger_connector.epoch_end_reached", self._epoch_end_reached)
        wrap(patches, self._trainer, "trainer._logger_connector.on_batch_start", self._batch_start)

    def forget(self) -> None:
        self._window.close()
        self._computed.clear()

    def birth_of(self, name: str, blank: Incident) -> Incident | None:
        """``name`` is that of a logged value that is not finite."""
        self._window.close()
        logged = internals.logged_metrics(self._trainer)
        if name in logged:
            computed = self._computed.get(id(logged[name]))
            return self._traced(*computed, name, blank) if computed else None
        others = [pair for key, pair in self._computed.items() if key not in set(map(id, logged.values()))]
        found = list(filter(None, (self._traced(*pair, name, blank) for pair in others)))
        if len(found) != 1:
            return None
        note = f"{name} was logged as a number, and this is the only metric that computed a non-finite one"
        return dataclasses.replace(found[0], notes=(*found[0].notes, note))

    def _epoch_end_reached(self, reached: Callable[[], None]) -> None:
        reached()
        if self._trainer.evaluating and getattr(_LISTENING, "computed", None) is None:
            self._window.enter_context(shared("metrics", _keeping_states()))
            self._window.callback(setattr, _LISTENING, "computed", None)
            _LISTENING.computed = self._computed

    def _batch_start(self, batch_start: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._window.close()  # another dataloader follows
        batch_start(*args, **kwargs)

    def _traced(self, metric: Metric, states: dict[str, Any], name: str, blank: Incident) -> Incident | None:
        twin = object.__new__(type(metric))
        vars(twin).update(vars(metric) | states)
        named = {key: each for key, each in states.items() if isinstance(each, Tensor)}
        aside = Aside(functools.partial(type(metric).compute, twin), _first_bad_number, name, state=named)
        born = birth_in(aside, nn.Module(), self._loop.ranks, blank)
        if born is None:
            return None
        path = next((path for path, each in self._loop.module.named_modules() if each is metric), None)
        cause = f"in {type(metric).__name__}.compute, after steps that were all finite, {born.cause}"
        return dataclasses.replace(born, module=path, cause=cause)


@contextlib.contextmanager
def _keeping_states() -> Iterator[None]:
    """``compute`` ends by calling ``unsync``, while the states are still those of all ranks together."""
    original = Metric.unsync

    @functools.wraps(original)
    def unsync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        computed: _Computed | None = getattr(_LISTENING, "computed", None)
        if computed is not None and len(computed) < MOST_METRICS:
            states = metric.metric_state.items()
            computed[id(metric)] = metric, {key: list(each) if isinstance(each, list) else each for key, each in states}
        original(metric, *args, **kwargs)

    Metric.unsync = unsync  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Metric.unsync = original  # type: ignore[method-assign]


def _first_bad_number(result: Any) -> Tensor | None:
    return next((each for _, each in tensors_in(result) if non_finite_kind(each)), None)
