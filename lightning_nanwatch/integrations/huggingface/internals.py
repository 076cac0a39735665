"""The private names of transformers and TRL that this package reads, beside those in the table of patches."""

import os
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_nanwatch.state.undo_point import UndoPoint

METHODS = (
    *("_prepare_for_training", "_run_epoch", "_finalize_training", "get_resumed_dataloader", "get_batch_samples"),
    *("_clip_grad_norm", "_get_grad_norm", "_maybe_log_save_evaluate", "_get_num_items_in_batch", "_get_output_dir"),
    *("_save_checkpoint", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state"),
    *("_load_from_checkpoint", "_load_optimizer_and_scheduler"),
)
"""Those of ``transformers.Trainer`` that the adapter cannot do without."""
LOOP_METHODS = ("_inner_training_loop", "_run_epoch")
PREPARES_INPUTS = "_prepare_inputs"


def overriders(trainer: Any, method: str) -> list[type]:
    """The classes outside transformers that define it."""
    classes = type(trainer).__mro__
    return [cls for cls in classes if method in vars(cls) and not cls.__module__.startswith("transformers.")]


def batch_size(trainer: Any) -> int:
    return int(trainer._train_batch_size)


def running_loss(trainer: Any) -> Tensor:
    """The sum since the Trainer last logged. It is written in place."""
    return trainer._tr_loss


def count_tokens(trainer: Any, batches: list[Any]) -> Any:
    """Over all ranks, if the Trainer averages so."""
    return trainer._get_num_items_in_batch(batches, trainer.args.device)


def clip_gradients(trainer: Any, model: nn.Module) -> Any:
    """Returns their norm before that."""
    norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
    return trainer._get_grad_norm(model, grad_norm=norm)


def save_metrics(trainer: Any) -> Callable[[], None]:
    """TRL's ``compute_loss`` adds to the metrics and the tokens that it will log. Returns what takes that back."""
    point, tokens = UndoPoint([], None), getattr(trainer, "_total_train_tokens", None)
    point.add("metrics", getattr(trainer, "_metrics", None))

    def restore() -> None:
        point.restore()
        if tokens is not None:
            trainer._total_train_tokens = tokens

    return restore


def checkpoint_folder(trainer: Any, trial: Any) -> str:
    """Of the one that is about to be written."""
    return os.path.join(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")


def write_checkpoint(trainer: Any, folder: str) -> None:
    """One that ``train`` can resume from. It is not uploaded, and no other is deleted for it."""
    trainer.save_model(folder, _internal_call=True)
    trainer._save_optimizer_and_scheduler(folder)
    trainer._save_scaler(folder)
    trainer._save_rng_state(folder)
    if trainer.args.should_save:
        trainer.state.save_to_json(os.path.join(folder, "trainer_state.json"))


def load_weights_and_optimizer(trainer: Any, folder: str) -> None:
    trainer._load_from_checkpoint(folder)
    trainer._load_optimizer_and_scheduler(folder)
