"""Which values of an evaluation are watched, and the line at which a torchmetric's ``compute`` made one non-finite."""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_nanwatch.base.nesting import tensors_in
from lightning_nanwatch.base.patches import Patches, shared
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.diagnosis.replay_protocol import SymptomKind
from lightning_nanwatch.guard.results import with_notes
from lightning_nanwatch.incident import Incident
from lightning_nanwatch.integrations.lightning import internals
from lightning_nanwatch.integrations.lightning.flavours import is_a
from lightning_nanwatch.integrations.lightning.patch_table import wrap
from lightning_nanwatch.numerics.value_range import non_finite_kind
from lightning_nanwatch.replay.hooks_and_updates import TracedCall, trace_callable

MOST_METRICS = 256
_Computed = dict[int, tuple[Metric, dict[str, Any]]]
_LISTENING = threading.local()
_LOSS_WORDS = {"mse", "rmse", "mae", "ce", "bce", "nll", "ppl", "perplexity", "elbo", "err", "error"}
_STAGE_WORDS = {"val", "valid", "validation", "dev", "eval", "test", "step", "epoch"}
_Value = TypeVar("_Value")


def _monitored_names(trainer: Trainer) -> set[str]:
    """What checkpoints, early stopping and plateau schedulers read."""
    readers: list[Any] = [
        one for one in internals.callbacks_of(trainer) if is_a(one, "EarlyStopping", "ModelCheckpoint")
    ]
    return {reader.monitor for reader in (*readers, *trainer.lr_scheduler_configs) if reader.monitor}


def _stands_for_a_loss(name: str) -> bool:
    """``val_mse`` does, and ``val_mse_class3`` does not."""
    words = re.findall(r"[^\W_]+", name.partition("/dataloader_idx_")[0].lower())
    return set(words) <= _LOSS_WORDS | _STAGE_WORDS


def _watched(values: list[tuple[str, _Value]], monitored: set[str]) -> list[tuple[str, _Value]]:
    """The monitored values, and those called a loss or, if there are none, those whose name stands for one."""
    losses = {name for name, _ in values if "loss" in name.lower()}
    names = monitored | (losses or {name for name, _ in values if _stands_for_a_loss(name)})
    return [(name, value) for name, value in values if name in names or f"{name}_epoch" in monitored]


class WatchedValues:
    """Collects them while one step runs. Other values, such as a per-class precision, may well be NaN."""

    def __init__(self, trainer: Trainer, hook: str) -> None:
        self.kind: SymptomKind = "output" if hook == "predict_step" else "loss"
        self.tensors: list[tuple[str, Tensor]] = []
        self.metrics: set[str] = set()
        """The names under which torchmetrics were logged. Their states stay NaN after the step that made them so."""
        self._monitored = _monitored_names(trainer)
        self._logged: list[tuple[str, Tensor | Metric]] = []

    def on_logged(self, name: str, value: Tensor | Metric) -> None:
        self._logged.append((name, value))

    def on_returned(self, output: Any) -> None:
        for name, value in _watched(self._logged, self._monitored):
            self._add(name, value)
        if self.kind == "output":
            self.tensors += tensors_in(output, "prediction")
        elif isinstance(output, Tensor) and output.numel() == 1:
            self.tensors.append(("loss", output))
        elif isinstance(output, Mapping):
            tensors = [(str(key), value) for key, value in output.items() if isinstance(value, Tensor)]
            self.tensors += _watched(tensors, self._monitored)

    def _add(self, name: str, value: Tensor | Metric) -> None:
        if isinstance(value, Tensor):
            self.tensors.append((name, value))
            return
        # A state that starts as an infinity is a running minimum or maximum.
        sums = [state for state in value.metric_state.values() if isinstance(state, Tensor)]
        self.tensors += [
            (name, state.nan_to_num(float("nan"), 0.0, 0.0)) for state in sums if state.is_floating_point()
        ]
        self.metrics.add(name)


def epoch_values(trainer: Trainer) -> list[tuple[str, Tensor]]:
    logged = internals.logged_in_this_loop(trainer).items()
    return _watched([(name, value) for name, value in logged if isinstance(value, Tensor)], _monitored_names(trainer))


class MetricStates:
    """Keeps the states from which metrics are computed when an evaluation ends: they may be reset right afterwards."""

    def __init__(self, trainer: Trainer, ranks: Ranks, patches: Patches) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._computed: _Computed = {}
        self._window = patches.enter_context(Patches())
        wrap(patches, self._trainer, "trainer._logger_connector.epoch_end_reached", self._epoch_end_reached)
        wrap(patches, self._trainer, "trainer._logger_connector.on_batch_start", self._batch_start)

    def forget(self) -> None:
        self._window.close()
        self._computed.clear()

    def trace(self, name: str, blank: Incident) -> Incident | None:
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
        return with_notes(found[0], note)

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
        as_it_was = object.__new__(type(metric))
        vars(as_it_was).update(vars(metric) | states)
        named = {key: state for key, state in states.items() if isinstance(state, Tensor)}
        aside = TracedCall(functools.partial(type(metric).compute, as_it_was), _first_bad_number, name, state=named)
        incident = trace_callable(aside, nn.Module(), self._ranks, blank)
        if incident is None:
            return None
        path = next((path for path, module in self._trainer.lightning_module.named_modules() if module is metric), None)
        cause = f"in {type(metric).__name__}.compute, after steps that were all finite, {incident.cause}"
        return dataclasses.replace(incident, module=path, cause=cause)


@contextlib.contextmanager
def _keeping_states() -> Iterator[None]:
    """``compute`` ends by calling ``unsync``, while the states are still those of all ranks together."""
    original = Metric.unsync

    @functools.wraps(original)
    def unsync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        computed: _Computed | None = getattr(_LISTENING, "computed", None)
        if computed is not None and len(computed) < MOST_METRICS:
            states = metric.metric_state.items()
            computed[id(metric)] = (
                metric,
                {key: list(state) if isinstance(state, list) else state for key, state in states},
            )
        original(metric, *args, **kwargs)

    Metric.unsync = unsync  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        Metric.unsync = original  # type: ignore[method-assign]


def _first_bad_number(result: Any) -> Tensor | None:
    return next((tensor for _, tensor in tensors_in(result) if non_finite_kind(tensor)), None)
