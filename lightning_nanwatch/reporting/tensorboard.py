"""What only TensorBoard gets: the dashboard, text, pictures and histograms. ``writer`` is a ``SummaryWriter``."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightning_nanwatch.base import torch_internals
from lightning_nanwatch.reporting.console import code_block

DASHBOARD = {
    "1. Is it healthy?": {
        "Gradient norm, and its peak between two points": r"nanwatch/grad_norm(_max)?$",
        "Least headroom in bits (0 overflows, capped at 20)": r"nanwatch/(val_)?headroom$",
        "Loss scale (should not keep falling)": r"nanwatch/loss_scale$",
        "Largest attention logit (should level off)": r"nanwatch/attention_logit$",
    },
    "2. Which layer is worst?": {
        "Largest activation by layer (hover for names)": r"nanwatch\.activation_max/",
        "Largest weight by parameter": r"nanwatch\.weight_max/",
        "Largest update over weight": r"nanwatch/update_ratio$",
        "Share of gradients that float16 would lose": r"nanwatch/gradient_underflow$",
    },
    "3. What did NanWatch do?": {
        "Skipped steps": r"nanwatch/skipped_steps$",
        "Samples left out": r"nanwatch/(val_)?filtered_records$",
        "Precision fallback (1 once it has switched)": r"nanwatch/fallback$",
        "Repaired lines": r"nanwatch/repairs$",
    },
    "4. Is the learning rate too high?": {
        "Rollbacks": r"nanwatch/rollbacks$",
        "Spikes in the loss or the gradient norm": r"nanwatch/spikes$",
        "Cap on the learning rate": r"nanwatch/rate_ceiling$",
        "Share of steps that were clipped": r"nanwatch/clip_rate$",
    },
}


def add_dashboard(writer: Any) -> None:
    # TensorBoard matches these from the start of a tag, where a logger may have put a prefix.
    layout = {
        question: {title: ["Multiline", [f"(.*-)?{tags}"]] for title, tags in charts.items()}
        for question, charts in DASHBOARD.items()
    }
    writer.add_custom_scalars(layout)


def add_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    """One event for all, where ``add_scalar`` would write one for each."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    summary = Summary()
    for tag, value in values.items():
        summary.value.add(tag=tag, simple_value=value)
    torch_internals.file_writer_of(writer).add_summary(summary, step)


def add_text(writer: Any, tag: str, text: str, step: int) -> None:
    writer.add_text(tag, code_block(text), step)


def add_histogram(writer: Any, tag: str, lowest: int, counts: Sequence[float], step: int) -> None:
    """Bins of width 1, from ``lowest``."""
    middles = np.arange(len(counts)) + lowest + 0.5
    moments = [float(np.dot(counts, middles**power)) for power in range(3)]
    limits = (middles + 0.5).tolist()
    writer.add_histogram_raw(tag, lowest, limits[-1], *moments, limits, list(counts), step)
