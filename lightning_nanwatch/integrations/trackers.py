"""Reports and pictures for W&B and MLflow, through the clients that their loggers have. Neither is a dependency."""

import html
import importlib
from typing import Any

import numpy as np

from lightning_nanwatch.reporting.markdown import code_block
from lightning_nanwatch.reporting.sink import Tracker

_LONGEST_TITLE, _LONGEST_ALERT = 64, 4096  # W&B's limits
_LONGEST_TAG = 5000  # that of MLflow's oldest stores


class WeightsAndBiases(Tracker):
    def __init__(self, logger: Any) -> None:
        self._logger, self._wandb = logger, importlib.import_module("wandb")

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        self._logger.log_metrics({tag: self._wandb.Html(f"<pre>{html.escape(text)}</pre>")}, step)
        self._logger.experiment.summary[f"{tag}_text"] = text
        if is_urgent:  # it reaches Slack or e-mail, as Markdown
            title = f"NanWatch: {text.partition(':')[0]}"[:_LONGEST_TITLE]
            self._logger.experiment.alert(title, code_block(text[: _LONGEST_ALERT - 100]), "WARN")

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._logger.log_metrics({tag: self._wandb.Image(pixels)}, step)


class MLflow(Tracker):
    def __init__(self, logger: Any) -> None:
        self._client, self._run = logger.experiment, logger.run_id

    def report(self, tag: str, name: str, text: str, step: int, *, is_urgent: bool) -> None:
        self._client.log_text(self._run, text, f"nanwatch/{name}.txt")
        self._client.set_tag(self._run, tag, text[:_LONGEST_TAG])

    def picture(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self._client.log_image(self._run, pixels, f"{tag}.png")
