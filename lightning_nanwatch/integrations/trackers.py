"""Reports and pictures for W&B and MLflow, through the clients that their loggers have. Neither is a dependency."""

import functools
import hashlib
import html
import importlib
import inspect
import itertools
import re
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_nanwatch.integrations import internals
from lightning_nanwatch.reporting.console import code_block
from lightning_nanwatch.reporting.loggers import Outbox, Tracker

MOST_WAITING_VALUES = 100_000
"""Of the numbers that MLflow has not taken yet. Beyond that, the oldest are dropped."""
_LONGEST_TITLE, _LONGEST_ALERT = 64, 4096  # W&B's limits
_LONGEST_TAG, _LONGEST_KEY, _MOST_IN_A_BATCH = 5000, 250, 1000  # MLflow's; the first is that of its oldest stores
_DIGEST = 8


class WeightsAndBiases(Tracker):
    def __init__(self, logger: Any) -> None:
        self.outbox = Outbox()
        self._logger, self._wandb = logger, importlib.import_module("wandb")
        self._run = logger.experiment  # it may start the run, which is not for another thread to do

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        self._log(tag, self._wandb.Html(f"<pre>{html.escape(text)}</pre>"), step)
        self._run.summary[f"{tag}_text"] = text
        if is_urgent:  # it reaches Slack or e-mail, as Markdown
            title = f"NanWatch: {text.partition(':')[0]}"[:_LONGEST_TITLE]
            self._run.alert(title, code_block(text[: _LONGEST_ALERT - 100]), "WARN")

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._log(tag, self._wandb.Image(pixels), step)

    def _log(self, tag: str, value: Any, step: int) -> None:
        # The logger's own attribute may be patched just now, for the training thread's row.
        type(self._logger).log_metrics(self._logger, {tag: value}, step)


class MLflow(Tracker):
    """Our numbers go in requests of their own: MLflow refuses a request whole, and its own queue joins several."""

    def __init__(self, logger: Any) -> None:
        self.outbox = Outbox()
        self._logger, self._entities = logger, importlib.import_module("mlflow.entities")
        self._values: deque[tuple[str, float, int, int]] = deque(maxlen=MOST_WAITING_VALUES)
        # In a plain loop the run may not exist yet, and two threads that asked for it at once would make two.
        self.outbox.post("run", lambda: logger.run_id)
        self.outbox.wait()

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        self._log_batch(tags=[self._entities.RunTag(tag, text[:_LONGEST_TAG])])
        self._logger.experiment.log_text(self._logger.run_id, text, f"nanwatch/{name}.txt")

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._logger.experiment.log_image(self._logger.run_id, pixels, f"{tag}.png")

    def post_scalars(self, values: Mapping[str, float], step: int) -> None:
        now = int(time.time() * 1000)
        self._values.extend([(tag, value, now, step) for tag, value in values.items()])
        self.outbox.post("scalars", self._send_scalars)

    def _send_scalars(self) -> None:
        taken = [self._values.popleft() for _ in range(min(len(self._values), _MOST_IN_A_BATCH))]
        if self._values:
            self.outbox.post("scalars", self._send_scalars)
        prefix = internals.key_prefix(self._logger)
        metrics = [(mlflow_key(prefix, tag), *rest) for tag, *rest in taken]
        self._log_batch(metrics=list(itertools.starmap(self._entities.Metric, metrics)))

    def _log_batch(self, **entries: Any) -> None:
        log_batch = self._logger.experiment.log_batch
        options = {"synchronous": True} if "synchronous" in inspect.signature(log_batch).parameters else {}
        log_batch(self._logger.run_id, **entries, **options)


@functools.lru_cache(maxsize=4096)
def mlflow_key(prefix: str, tag: str) -> str:
    """The tag, if MLflow takes it. Otherwise what is left of it, with a digest that keeps two layers apart.

    A file store keeps each key as a path, so a layer's name may hold no slash.

    >>> mlflow_key("", "nanwatch.grad_norm/body.0"), mlflow_key("", "nanwatch.grad_norm/enc//head/")
    ('nanwatch.grad_norm/body.0', 'nanwatch.grad_norm/enc_head_-e6648e7c')
    """
    family, slash, name = tag.partition("/")
    start = re.sub(r"[^\w/. -]+", "", f"{prefix}{family}{slash}", flags=re.ASCII)  # as Lightning's logger does
    plain = re.sub(r"[^\w. -]+", "_", name, flags=re.ASCII)
    if plain == name and (name.strip(".") or not slash) and len(start + name) <= _LONGEST_KEY:
        return start + name
    room = max(_LONGEST_KEY - len(start) - _DIGEST - 1, 1)
    return f"{start}{plain[-room:]}-{hashlib.sha256(name.encode()).hexdigest()[:_DIGEST]}"
