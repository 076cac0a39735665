"""Whatever the model and the Trainer, a healthy run with NanWatch is the bare run, and NanWatch says nothing.

``NANWATCH_DRAWS=300`` runs that many draws. ``-k "seed-17-"`` picks one of them.
"""

import contextlib
import inspect
import logging.handlers
import os
import random
import warnings
from dataclasses import dataclass
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from healthy_draws import draw
from healthy_models import Averaging, Drawn, data
from jobs import spread
from kit import fit, fp16
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from lightning_nanwatch import NanWatch

DRAWS = [draw(seed) for seed in range(int(os.environ.get("NANWATCH_DRAWS", 30)))]
CHECKPOINTS = {
    "default": {},
    "every epoch": {"save_top_k": -1},
    "every 2 steps": {"save_top_k": -1, "every_n_train_steps": 2},
    "best and last": {"monitor": "loss_epoch", "save_last": True, "save_on_train_epoch_end": True},
    "weights only": {"save_weights_only": True},
    "on exception": {"save_on_exception": True},
}
VALIDATIONS = {"sanity check": {"num_sanity_val_steps": 2}, "interval": {"val_check_interval": 2}}
LEFT_OUT = (
    "NanWatch leaves PrecisionFallback out: it cannot replace HalfPrecision in mid-run. "
    "Choose a wider precision at the start."
)
"""The one thing that a healthy run is told: that a part of the protection is missing."""


class Tracker(Logger):
    name, version, save_dir = "project", "run", "tracked"

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows += [(step, tag, value) for tag, value in metrics.items() if not tag.startswith("nanwatch")]

    def log_hyperparams(self, params):
        pass


LOGGERS = {
    "none": lambda: False,
    "tensorboard": lambda: TensorBoardLogger("logs", version=0),
    "csv": lambda: CSVLogger("logs", version=0),
    "tracker": Tracker,
}


class History(pl.Callback):
    def __init__(self):
        self.logged = []

    def on_train_batch_end(self, trainer, *_):
        self.logged.append({name: value.clone() for name, value in trainer.callback_metrics.items()})


@dataclass
class Outcome:
    values: dict
    """All that the run left behind, by path."""
    said: list
    is_finite: bool


def options_for(drawn, rank):
    options = {"max_epochs": 2, "logger": LOGGERS[drawn.logger](), "log_every_n_steps": drawn.log_every_n_steps}
    options |= fp16(2.0**16) if drawn.precision == "fp16" else {"precision": drawn.precision}
    if not drawn.manual:
        options["accumulate_grad_batches"] = drawn.accumulation
    if drawn.clips:
        options["gradient_clip_val"] = 0.5
    if drawn.validation != "none":
        options |= {"validation": data(drawn, rank, 2)} | VALIDATIONS.get(drawn.validation, {})
    if drawn.strategy == "ddp":
        options |= spread("ddp", options.get("plugins", ()))
    if drawn.strategy == "fsdp2":
        options |= spread(pl.strategies.ModelParallelStrategy(2, 1, save_distributed_checkpoint=False))
    return options | {"enable_checkpointing": drawn.checkpoints != "none"}


def callbacks_for(drawn):
    callbacks = [Averaging()] if "average in a callback" in drawn.traits else []
    if drawn.checkpoints != "none":
        known = inspect.signature(ModelCheckpoint).parameters  # save_on_exception came with Lightning 2.5.3
        settings = {name: value for name, value in CHECKPOINTS[drawn.checkpoints].items() if name in known}
        callbacks.append(ModelCheckpoint(**settings))
    return callbacks


@contextlib.contextmanager
def listening():
    """Yields a list that gets our messages and warnings when the block ends."""
    said, logger, handler = [], logging.getLogger("lightning_nanwatch"), logging.handlers.BufferingHandler(1000)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield said
    finally:
        logger.removeHandler(handler)
    said += [record.getMessage() for record in handler.buffer]
    ours = f"{os.sep}lightning_nanwatch{os.sep}"
    said += [str(each.message) for each in caught if "NanWatch" in str(each.message) or ours in each.filename]


def leaves(value, path, folder):
    """Pairs of a path and something that ``==`` compares bit for bit. A shard stands for its whole tensor."""
    if isinstance(value, dict):
        yield f"{path} keys", [str(key).replace(folder, "") for key in value]
        for key, item in value.items():
            yield from leaves(item, f"{path}[{str(key).replace(folder, '')}]", folder)
    elif isinstance(value, list | tuple):
        yield from leaves(dict(enumerate(value)), path, folder)
    elif isinstance(value, torch.Tensor):
        own = local(value).detach()
        yield path, (own.dtype, own.shape, own.flatten().contiguous().view(torch.uint8).numpy().tobytes())
    else:
        yield path, repr(value).replace(folder, "")


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def train(rank, drawn, folder, *watch):
    model, history, callbacks = Drawn(drawn), History(), callbacks_for(drawn)
    options = options_for(drawn, rank) | {"default_root_dir": folder}
    with listening() as said:
        finished = fit(model, data(drawn, rank, 6), *watch, history, *callbacks, **options)
    next_numbers = [random.random(), np.random.rand()]
    if drawn.strategy != "single":
        torch.distributed.barrier()  # rank 0 may still be writing
    left = {
        "random state": [torch.get_rng_state(), next_numbers],
        "model": model.state_dict(),
        "average": getattr(model, "average", None),
        "callbacks": [each.state_dict() for each in callbacks],
        # ZeroRedundancyOptimizer keeps this rank's state in an optimizer of its own.
        "optimizers": [getattr(each, "optim", each).state_dict() for each in finished.optimizers],
        "precision": [finished.precision, finished.precision_plugin.state_dict()],
        "steps": finished.global_step,
        "logged": [history.logged, dict(finished.callback_metrics), getattr(finished.logger, "rows", None)],
        "checkpoints": {str(file): torch.load(file, weights_only=False) for file in sorted(Path().rglob("*.ckpt"))},
    }
    said += [f"made {path}" for path in Path().rglob("nanwatch")]
    is_finite = all(local(each).isfinite().all() for each in model.parameters())
    return Outcome(dict(leaves(left, "", folder)), said, is_finite)


def compare(rank, drawn):
    """What differs between the bare run and the watched one, and what was said in the latter."""
    outcomes, start = [], Path.cwd()
    for name, watch in (("bare", []), ("watched", [NanWatch()])):
        (folder := start / name).mkdir(exist_ok=True)
        os.chdir(folder)
        outcomes.append(train(rank, drawn, str(folder), *watch))
    os.chdir(start)
    bare, watched = outcomes
    assert bare.is_finite, "the draw is not healthy"
    paths = bare.values | watched.values
    return [path for path in paths if bare.values.get(path) != watched.values.get(path)], watched.said


@pytest.mark.parametrize("drawn", DRAWS, ids=lambda drawn: f"seed-{drawn.seed}-{drawn.strategy}")
def test_a_healthy_run_is_bit_identical_silent_and_has_the_same_checkpoints(job, drawn):
    print(drawn)
    if drawn.strategy == "fsdp2" and not hasattr(pl.strategies, "ModelParallelStrategy"):
        pytest.skip("needs Lightning 2.3")
    if drawn.seed % 50 == 49:  # each FSDP2 run leaves process groups behind, whose threads slow the later ones
        job.stop()
    ranks = [compare(0, drawn)] if drawn.strategy == "single" else job.run(compare, drawn)
    for rank, (differences, said) in enumerate(ranks):
        lacks_the_fallback = rank == 0 and drawn.strategy == "fsdp2" and drawn.precision == "bf16-true"
        assert (differences[:10], said) == ([], [LEFT_OUT] if lacks_the_fallback else []), drawn


def test_the_draws_hold_both_distributed_strategies_with_validation():
    assert {"ddp", "fsdp2"} <= {each.strategy for each in DRAWS if each.validation != "none"}
